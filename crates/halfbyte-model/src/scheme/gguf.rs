//! Quantized matrices as ggml's blocks.

use super::Scheme;
use halfbyte::format::{Blockwise, FloatType, GgmlType, Mxfp4, Nvfp4, Packed, PackedView, Q8_0};

/// GGUF joins four of NVFP4's blocks.
const NVFP4_JOINED: usize = 4;

/// How GGUF stores a scheme.
#[derive(Clone, Copy)]
pub(crate) struct GgufType {
    pub(crate) id: u32,
    /// The `general.file_type` of a model that is mostly in it.
    pub(crate) file_type: usize,
    pub(crate) block_len: usize,
    pub(crate) block_bytes: usize,
}

impl Scheme {
    pub(crate) fn in_gguf(self) -> Option<GgufType> {
        let ((id, file_type), block_len, block_bytes) = match self {
            Self::Nvfp4 => ((40, 39), NVFP4_JOINED * Nvfp4::BLOCK, 36),
            Self::Mxfp4 => ((39, 38), Mxfp4::BLOCK, 17),
            Self::Q8_0 => ((8, 7), Q8_0::BLOCK, Q8_0::BLOCK_BYTES),
            Self::Q4_0 => ((2, 2), Q8_0::BLOCK, Blockwise::Q4_0_BLOCK_BYTES),
            Self::Ggml(kind) => (ids(kind)?, kind.block_len(), kind.block_bytes()),
            Self::Blockwise(_) => return None,
        };
        Some(GgufType { id, file_type, block_len, block_bytes })
    }

    /// The blocks of `matrix`, and NVFP4's global scale.
    pub(crate) fn split_gguf(matrix: &Packed) -> (Vec<u8>, Option<f32>) {
        match matrix.view() {
            PackedView::Nvfp4(matrix) => {
                let blocks = join(matrix.scales(), NVFP4_JOINED, matrix.codes(), Nvfp4::BLOCK);
                (blocks, Some(matrix.global_scale()))
            }
            PackedView::Mxfp4(matrix) => {
                (join(matrix.scales(), 1, matrix.codes(), Mxfp4::BLOCK), None)
            }
            PackedView::Q8_0(matrix) => (matrix.as_bytes().into(), None),
            PackedView::Ggml(matrix) => (matrix.as_bytes().into(), None),
            PackedView::Blockwise(matrix) => {
                (matrix.to_q4_0().expect("the layout holds only Q4_0"), None)
            }
        }
    }

    /// The inverse of [`split_gguf`](Self::split_gguf), under a global scale of one.
    pub(crate) fn join_gguf(
        self,
        shape: (usize, usize),
        blocks: &[u8],
    ) -> halfbyte::Result<Packed> {
        let parts = match self {
            Self::Nvfp4 => {
                let [codes, scales] = separate(blocks, NVFP4_JOINED, Nvfp4::BLOCK);
                vec![codes, scales, 1f32.to_le_bytes().into()]
            }
            Self::Mxfp4 => separate(blocks, 1, Mxfp4::BLOCK).into(),
            Self::Q8_0 | Self::Q4_0 | Self::Ggml(_) | Self::Blockwise(_) => vec![blocks.into()],
        };
        self.join(shape, FloatType::F16, parts)
    }
}

/// The tensor type and the file type.
fn ids(kind: GgmlType) -> Option<(u32, usize)> {
    Some(match kind {
        GgmlType::Q4_1 => (3, 3),
        GgmlType::Q5_0 => (6, 8),
        GgmlType::Q5_1 => (7, 9),
        GgmlType::Q3K => (11, 12),
        GgmlType::Q4K => (12, 15),
        GgmlType::Q5K => (13, 17),
        GgmlType::Q6K => (14, 18),
        GgmlType::Iq4Nl => (20, 25),
        GgmlType::Iq4Xs => (23, 30),
        _ => return None,
    })
}

/// `joined` scales and then their blocks, in which the low nibbles hold the first half of the codes.
fn join(scales: &[u8], joined: usize, codes: &[u8], block_len: usize) -> Vec<u8> {
    let block_bytes = block_len / 2;
    let mut bytes = Vec::with_capacity(codes.len() + scales.len());
    for (scales, blocks) in scales.chunks(joined).zip(codes.chunks(joined * block_bytes)) {
        bytes.extend(scales);
        for block in blocks.chunks(block_bytes) {
            let halves = block.iter().zip(&block[block_bytes / 2..]);
            bytes.extend(halves.flat_map(|(a, b)| [a & 15 | b << 4, a >> 4 | b & 0xf0]));
        }
    }
    bytes
}

/// The codes and the scales that were [`join`]ed.
fn separate(bytes: &[u8], joined: usize, block_len: usize) -> [Vec<u8>; 2] {
    let (mut codes, mut scales) = (Vec::new(), Vec::new());
    for group in bytes.chunks(joined * (1 + block_len / 2)) {
        scales.extend(&group[..joined]);
        for block in group[joined..].chunks(block_len / 2) {
            let pairs = block.as_chunks().0;
            codes.extend(pairs.iter().map(|[a, b]| a & 15 | b << 4));
            codes.extend(pairs.iter().map(|[a, b]| a >> 4 | b & 0xf0));
        }
    }
    [codes, scales]
}

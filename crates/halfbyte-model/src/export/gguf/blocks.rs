//! Quantized matrices as ggml's blocks.

use super::container::Kind;
use crate::Scheme;
use halfbyte::format::{Mxfp4, Nvfp4, Packed, PackedView};

/// A scheme's tensor type, and the `general.file_type` of a model that is mostly in it.
pub(super) fn types(scheme: Scheme) -> (Kind, usize) {
    match scheme {
        Scheme::Nvfp4 => (Kind::NVFP4, 39),
        Scheme::Mxfp4 => (Kind::MXFP4, 38),
        Scheme::Q8_0 => (Kind::Q8_0, 7),
        Scheme::Q4_0 => (Kind::Q4_0, 2),
        Scheme::Blockwise(_) => unreachable!("the layout does not hold this format"),
    }
}

/// The blocks, and NVFP4's global scale.
pub(super) fn encode(matrix: &Packed) -> (Vec<u8>, Option<f32>) {
    match matrix.view() {
        PackedView::Nvfp4(matrix) => {
            const JOINED: usize = 4;
            (
                join(matrix.scales(), JOINED, matrix.codes(), Nvfp4::BLOCK),
                Some(matrix.global_scale()),
            )
        }
        PackedView::Mxfp4(matrix) => (join(matrix.scales(), 1, matrix.codes(), Mxfp4::BLOCK), None),
        PackedView::Q8_0(matrix) => (matrix.as_bytes().into(), None),
        PackedView::Blockwise(matrix) => {
            (matrix.to_q4_0().expect("the layout holds only Q4_0"), None)
        }
    }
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

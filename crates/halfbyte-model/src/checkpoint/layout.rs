//! The conventions for storing quantized weights, and what each can hold.

use super::Scheme;
use crate::Format;
use halfbyte::format::{BlockSize, Blocks, Levels, Range};

/// GGUF joins four of NVFP4's blocks.
const GGUF_NVFP4_WIDTH: usize = 64;

/// A convention for storing quantized weights.
///
/// ```
/// # use halfbyte_model::Layout;
/// assert_eq!(Layout::CompressedTensors.name(), "compressed-tensors");
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// What transformers and vLLM read: NVFP4, or symmetric int4.
    CompressedTensors,
    /// NVIDIA's layout of NVFP4, for TensorRT-LLM, vLLM and SGLang.
    ModelOpt,
    /// NF4 as transformers saves it through bitsandbytes.
    Bitsandbytes,
    /// halfbyte's own, which holds every format and GPT-2's `Conv1D` layers.
    Halfbyte,
    /// One file for llama.cpp, in Q4_0, Q8_0 or NVFP4. It is written but not read.
    Gguf,
    /// The weights decoded to bf16.
    Dense,
}

impl Layout {
    /// Every layout.
    pub const ALL: &[Self] = &[
        Self::CompressedTensors,
        Self::ModelOpt,
        Self::Bitsandbytes,
        Self::Halfbyte,
        Self::Gguf,
        Self::Dense,
    ];

    /// The name that the command line and a config's `quant_method` use.
    pub fn name(self) -> &'static str {
        match self {
            Self::CompressedTensors => "compressed-tensors",
            Self::ModelOpt => "modelopt",
            Self::Bitsandbytes => "bitsandbytes",
            Self::Halfbyte => "halfbyte",
            Self::Gguf => "gguf",
            Self::Dense => "dense",
        }
    }

    /// The layout that a scheme gets unless another is asked for.
    pub(crate) fn usual(scheme: Scheme) -> Self {
        match scheme.format {
            Format::Nvfp4 => Self::CompressedTensors,
            _ if Self::Bitsandbytes.holds(scheme) => Self::Bitsandbytes,
            _ => Self::Halfbyte,
        }
    }

    pub(crate) fn holds(self, scheme: Scheme) -> bool {
        let absmax_block = |wanted: Levels| match scheme.blocks {
            Some(Blocks {
                levels, size: BlockSize::Values(size), range: Range::Absmax, ..
            }) => (levels == wanted).then_some(size),
            _ => None,
        };
        let is_nvfp4 = scheme.format == Format::Nvfp4;
        match self {
            Self::CompressedTensors => {
                is_nvfp4 || absmax_block(Levels::Int(4)).is_some_and(|size| size.is_multiple_of(8))
            }
            Self::ModelOpt => is_nvfp4,
            Self::Bitsandbytes => absmax_block(Levels::Nf4)
                .is_some_and(|size| size.is_power_of_two() && (64..=4096).contains(&size)),
            Self::Gguf => {
                is_nvfp4 || matches!(scheme.format, Format::Q8_0 | Format::Blockwise(Levels::Q4_0))
            }
            Self::Halfbyte | Self::Dense => true,
        }
    }

    /// What [`holds`](Self::holds) accepts, in words.
    pub(crate) fn repertoire(self) -> &'static str {
        match self {
            Self::CompressedTensors => "nvfp4, and int4 with --range absmax in blocks of 8 × n",
            Self::ModelOpt => "nvfp4",
            Self::Bitsandbytes => "nf4 with --range absmax in blocks of 64, 128, … 4096",
            Self::Gguf => "q4_0, q8_0 and nvfp4",
            Self::Halfbyte | Self::Dense => "every format",
        }
    }

    pub(crate) fn holds_conv1d(self) -> bool {
        matches!(self, Self::Halfbyte | Self::Gguf | Self::Dense)
    }

    /// Whether its readers keep one global scale for the layers that they fuse.
    pub(crate) fn fuses(self) -> bool {
        matches!(self, Self::CompressedTensors | Self::ModelOpt)
    }

    /// What a layer's number of inputs must divide by.
    pub(crate) fn width_multiple(self, scheme: Scheme) -> usize {
        match (self, scheme.format, scheme.blocks.map(|blocks| blocks.size)) {
            (Self::Gguf, Format::Nvfp4, _) => GGUF_NVFP4_WIDTH,
            (Self::CompressedTensors, _, Some(BlockSize::Values(size))) => size,
            _ => scheme.format.width_multiple(),
        }
    }
}

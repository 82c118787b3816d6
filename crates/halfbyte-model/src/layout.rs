//! The conventions for storing quantized weights, and what each can hold.

use crate::Scheme;
use halfbyte::format::{BlockSize, Blocks, Levels, Range};

/// A convention for storing quantized weights.
///
/// ```
/// # use halfbyte_model::Layout;
/// assert_eq!(Layout::CompressedTensors.name(), "compressed-tensors");
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// What transformers and vLLM read: NVFP4, MXFP4, or symmetric int4.
    CompressedTensors,
    /// NVIDIA's layout of NVFP4, for TensorRT-LLM, vLLM and SGLang.
    ModelOpt,
    /// NF4 as transformers saves it through bitsandbytes.
    Bitsandbytes,
    /// halfbyte's own, which holds every format and GPT-2's `Conv1D` layers.
    Halfbyte,
    /// One file for llama.cpp, in its own formats, NVFP4 or MXFP4.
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
        match scheme {
            Scheme::Nvfp4 => Self::CompressedTensors,
            Scheme::Blockwise(_) if Self::Bitsandbytes.holds(scheme) => Self::Bitsandbytes,
            Scheme::Blockwise(_)
            | Scheme::Mxfp4
            | Scheme::Q8_0
            | Scheme::Q4_0
            | Scheme::Ggml(_) => Self::Halfbyte,
        }
    }

    pub(crate) fn holds(self, scheme: Scheme) -> bool {
        if matches!(self, Self::Halfbyte | Self::Dense) {
            return true;
        }
        match scheme {
            Scheme::Nvfp4 => self != Self::Bitsandbytes,
            Scheme::Mxfp4 => matches!(self, Self::CompressedTensors | Self::Gguf),
            Scheme::Q8_0 | Scheme::Q4_0 | Scheme::Ggml(_) => self == Self::Gguf,
            Scheme::Blockwise(blocks) => self.holds_blocks(blocks),
        }
    }

    fn holds_blocks(self, blocks: Blocks) -> bool {
        let (BlockSize::Values(size), Range::Absmax) = (blocks.size, blocks.range) else {
            return false;
        };
        match (self, blocks.levels) {
            (Self::CompressedTensors, Levels::Int(4)) => size.is_multiple_of(8),
            (Self::Bitsandbytes, Levels::Nf4) => {
                size.is_power_of_two() && (64..=4096).contains(&size)
            }
            _ => false,
        }
    }

    /// What [`holds`](Self::holds) accepts, in words.
    pub(crate) fn repertoire(self) -> &'static str {
        match self {
            Self::CompressedTensors => {
                "nvfp4, mxfp4, and int4 with --range absmax in blocks of 8 × n"
            }
            Self::ModelOpt => "nvfp4",
            Self::Bitsandbytes => "nf4 with --range absmax in blocks of 64, 128, … 4096",
            Self::Gguf => "q4_0, q8_0, the other q and iq formats, nvfp4 and mxfp4",
            Self::Halfbyte | Self::Dense => "every format",
        }
    }

    /// Whether its readers take only `nn.Linear` modules: no `Conv1D`, stack or embedding table.
    pub(crate) fn is_linear_only(self) -> bool {
        matches!(self, Self::CompressedTensors | Self::ModelOpt | Self::Bitsandbytes)
    }

    /// Whether its readers keep one format and one global scale for the layers that they fuse.
    pub(crate) fn fuses(self) -> bool {
        matches!(self, Self::CompressedTensors | Self::ModelOpt)
    }

    /// What a layer's number of inputs must divide by.
    pub(crate) fn width_multiple(self, scheme: Scheme) -> usize {
        match (self, scheme) {
            (Self::Gguf, _) => scheme.in_gguf().map_or(1, |stored| stored.block_len),
            (
                Self::CompressedTensors,
                Scheme::Blockwise(Blocks { size: BlockSize::Values(size), .. }),
            ) => size,
            _ => scheme.format().width_multiple(),
        }
    }
}

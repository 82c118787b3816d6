//! The formats that users choose among.

use halfbyte::format::{GgmlType, Levels, Mxfp4, Nvfp4, Q8_0};

/// How the weights of a model's Linear layers are held.
///
/// ```
/// # use halfbyte::format::Levels;
/// # use halfbyte_model::Format;
/// assert_eq!(Format::Blockwise(Levels::Int(3)).name(), "int3");
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// NVFP4, at 4.5 bits a weight.
    #[default]
    Nvfp4,
    /// Integers, NormalFloat or Q4_0, under a range per block.
    Blockwise(Levels),
    /// llama.cpp's Q8_0, at 8.5 bits a weight.
    Q8_0,
    /// Unquantized, in the checkpoint's own type.
    None,
    /// MXFP4, at 4.25 bits a weight.
    Mxfp4,
    /// llama.cpp's K and IQ formats, and its other blocks of 32.
    Ggml(GgmlType),
}

impl Format {
    /// Every format.
    pub const ALL: &[Self] = &[
        Self::Nvfp4,
        Self::Mxfp4,
        Self::Blockwise(Levels::Nf4),
        Self::Blockwise(Levels::Nf3),
        Self::Blockwise(Levels::Int(2)),
        Self::Blockwise(Levels::Int(3)),
        Self::Blockwise(Levels::Int(4)),
        Self::Blockwise(Levels::Int(5)),
        Self::Blockwise(Levels::Int(6)),
        Self::Blockwise(Levels::Int(7)),
        Self::Blockwise(Levels::Int(8)),
        Self::Blockwise(Levels::Q4_0),
        Self::Q8_0,
        Self::Ggml(GgmlType::Q3K),
        Self::Ggml(GgmlType::Iq4Xs),
        Self::Ggml(GgmlType::Iq4Nl),
        Self::Ggml(GgmlType::Q4K),
        Self::Ggml(GgmlType::Q4_1),
        Self::Ggml(GgmlType::Q5_0),
        Self::Ggml(GgmlType::Q5K),
        Self::Ggml(GgmlType::Q5_1),
        Self::Ggml(GgmlType::Q6K),
        Self::None,
    ];

    /// The name that the command line and checkpoints use.
    pub fn name(self) -> &'static str {
        const INTEGERS: [&str; 7] = ["int2", "int3", "int4", "int5", "int6", "int7", "int8"];
        match self {
            Self::Nvfp4 => "nvfp4",
            Self::Mxfp4 => "mxfp4",
            Self::Blockwise(Levels::Nf4) => "nf4",
            Self::Blockwise(Levels::Nf3) => "nf3",
            Self::Blockwise(Levels::Int(bits @ 2..=8)) => INTEGERS[bits as usize - 2],
            Self::Blockwise(Levels::Q4_0) => "q4_0",
            Self::Blockwise(_) => "an unknown format",
            Self::Q8_0 => "q8_0",
            Self::Ggml(kind) => kind.name(),
            Self::None => "none",
        }
    }

    /// What a layer's number of inputs must divide by.
    #[doc(hidden)]
    pub fn width_multiple(self) -> usize {
        match self {
            Self::Nvfp4 => Nvfp4::BLOCK,
            Self::Mxfp4 => Mxfp4::BLOCK,
            Self::Q8_0 | Self::Blockwise(Levels::Q4_0) => Q8_0::BLOCK,
            Self::Ggml(kind) => kind.block_len(),
            Self::Blockwise(_) | Self::None => 1,
        }
    }

    /// The nearest format in blocks of 32, for a width that blocks of 256 do not divide.
    pub(crate) fn substitute(self) -> Option<Self> {
        match self {
            Self::Ggml(GgmlType::Q3K | GgmlType::Iq4Xs | GgmlType::Q4K) => {
                Some(Self::Ggml(GgmlType::Iq4Nl))
            }
            Self::Ggml(GgmlType::Q5K) => Some(Self::Ggml(GgmlType::Q5_0)),
            Self::Ggml(GgmlType::Q6K) => Some(Self::Q8_0),
            _ => None,
        }
    }

    /// Whether the format's blocks can be chosen.
    pub(crate) fn is_adjustable(self) -> bool {
        matches!(self, Self::Blockwise(levels) if levels != Levels::Q4_0)
    }
}

//! What to do to a model's weights.

use crate::{Error, Result};
use halfbyte::ScaleRule;
use halfbyte::format::{Nvfp4, Q8_0};

/// How the weights of a model's Linear layers are held.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// NVFP4, at 4.5 bits a weight.
    #[default]
    Nvfp4,
    /// llama.cpp's Q8_0, at 8.5 bits a weight.
    Q8_0,
    /// Unquantized, in the checkpoint's own type.
    None,
}

impl Format {
    /// Every format.
    pub const ALL: &[Self] = &[Self::Nvfp4, Self::Q8_0, Self::None];

    /// The name that the command line and checkpoints use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nvfp4 => "nvfp4",
            Self::Q8_0 => "q8_0",
            Self::None => "none",
        }
    }

    /// What a layer's number of inputs must divide by.
    pub(crate) fn block(self) -> usize {
        match self {
            Self::Nvfp4 => Nvfp4::BLOCK,
            Self::Q8_0 => Q8_0::BLOCK,
            Self::None => 1,
        }
    }
}

/// How to quantize. The default is NVFP4 with scale search, or whatever a quantized source holds.
/// An option that could not take effect is an error.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Recipe {
    /// The format of the Linear layers.
    pub format: Option<Format>,
    /// How NVFP4's block scales are chosen.
    pub scale: Option<ScaleRule>,
    /// Glob patterns of layers to leave unquantized. A pattern may match any run of whole parts of
    /// a tensor's dotted name, such as `down_proj` or `layers.0`.
    pub skip: Vec<String>,
}

impl Recipe {
    /// The format for an unquantized source, if the other options suit it.
    pub(crate) fn checked_format(&self) -> Result<Format> {
        let format = self.format.unwrap_or_default();
        let unused = if self.scale.is_some() && format != Format::Nvfp4 {
            "--scale"
        } else if !self.skip.is_empty() && format == Format::None {
            "--skip"
        } else {
            return Ok(format);
        };
        Err(Error::Input(format!(
            "{unused} has no effect with --format {}; drop it",
            format.name()
        )))
    }

    /// Checks that nothing is asked of `model`, which is stored as `format`, but what it holds.
    pub(crate) fn check_stored(&self, model: &str, format: Format) -> Result<()> {
        let unused = if self.format.is_some_and(|asked| asked != format) {
            "--format"
        } else if self.scale.is_some() {
            "--scale"
        } else if !self.skip.is_empty() {
            "--skip"
        } else {
            return Ok(());
        };
        Err(Error::Input(format!(
            "{model} is already quantized to {}; drop {unused}, or use the original model",
            format.name()
        )))
    }
}

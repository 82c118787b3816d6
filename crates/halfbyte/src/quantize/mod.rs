//! Choosing scales and codes well.

pub(crate) mod blockwise;
mod clip;
pub(crate) mod ggml;
pub(crate) mod mxfp4;
pub(crate) mod nearest;
pub(crate) mod nvfp4;

pub use clip::Clip;

/// How an encoder chooses each block's scale. Codes are always chosen under the stored scale.
///
/// ```
/// # use halfbyte::ScaleRule;
/// # use halfbyte::format::Nvfp4;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// let standard = Nvfp4::encode(&cpu, matrix, ScaleRule::Max)?;
/// let searched = Nvfp4::encode(&cpu, matrix, ScaleRule::Search)?;
/// assert_eq!(standard.codes().len(), searched.codes().len());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleRule {
    /// The scale with the least squared error.
    #[default]
    Search,
    /// The standard recipe: the block's extremes map to the outermost codes.
    Max,
}

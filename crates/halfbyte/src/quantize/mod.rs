//! Choosing scales and codes well.

pub(crate) mod blockwise;
mod clip;
pub(crate) mod nvfp4;

pub use clip::Clip;

/// How an encoder chooses each block's scale. Codes are always chosen under the stored scale.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleRule {
    /// The scale with the least squared error.
    #[default]
    Search,
    /// The standard recipe: the block's extremes map to the outermost codes.
    Max,
}

//! Thresholds beyond which a block's values are clipped before its range is taken.

use crate::format::{BlockSize, Floats};
use crate::{Error, Result};

/// A rule for the threshold. Each looks at the magnitudes.
///
/// ```
/// # use halfbyte::format::{Blocks, Blockwise, Levels, Matrix};
/// # use halfbyte::{Clip, ScaleRule};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// let mut values = [1.0f32; 64];
/// values[7] = 100.0;
/// let (matrix, clip) = (Matrix::new(&values[..], 1, 64)?, Some(Clip::new("zscore", 3.0)?));
/// let blocks = Blocks::new(Levels::Int(4));
/// let (_, outliers) = Blockwise::encode(&cpu, matrix, blocks, ScaleRule::Max, clip)?;
/// assert_eq!(outliers, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Clip {
    /// Clips this share of each block. With one block per tensor it is `TensorPercentage`.
    BlockPercentage(f64),
    /// One threshold for all blocks: the magnitude that this share of the tensor reaches.
    TensorPercentage(f64),
    /// A block's mean plus this many standard deviations.
    ZScore(f64),
    /// A block's third quartile plus this many interquartile ranges.
    Iqr(f64),
}

#[derive(Clone, Copy)]
pub(crate) enum Threshold {
    Fixed(f32),
    PerBlock(Clip),
}

impl Clip {
    /// Finds a method by its name, and checks its setting.
    pub fn new(method: &str, setting: f64) -> Result<Self> {
        let clip = match method {
            "block_percentage" => Self::BlockPercentage(setting),
            "tensor_percentage" => Self::TensorPercentage(setting),
            "zscore" => Self::ZScore(setting),
            "iqr" => Self::Iqr(setting),
            _ => {
                return Err(Error::Setting(format!(
                    "the clip method is {method:?}, but must be block_percentage, tensor_percentage, zscore or iqr"
                )));
            }
        };
        clip.check().map(|()| clip)
    }

    /// The inverse of [`new`](Self::new).
    #[doc(hidden)]
    pub fn parts(self) -> (&'static str, f64) {
        match self {
            Self::BlockPercentage(setting) => ("block_percentage", setting),
            Self::TensorPercentage(setting) => ("tensor_percentage", setting),
            Self::ZScore(setting) => ("zscore", setting),
            Self::Iqr(setting) => ("iqr", setting),
        }
    }

    pub(crate) fn check(self) -> Result<()> {
        let (setting, limit, rule) = match self {
            Self::BlockPercentage(share) | Self::TensorPercentage(share) => {
                (share, 1.0, "a share from 0 to below 1")
            }
            Self::ZScore(count) | Self::Iqr(count) => {
                (count, f64::INFINITY, "finite and at least 0")
            }
        };
        if (0.0..limit).contains(&setting) {
            return Ok(());
        }
        Err(Error::Setting(format!("the clip threshold is {setting}, but must be {rule}")))
    }

    pub(crate) fn prepare(self, values: Floats, size: BlockSize) -> Threshold {
        let share = match (self, size) {
            (Self::TensorPercentage(share), _)
            | (Self::BlockPercentage(share), BlockSize::Tensor) => share,
            _ => return Threshold::PerBlock(self),
        };
        let mut magnitudes = values.to_f32();
        magnitudes.iter_mut().for_each(|value| *value = value.abs());
        let above = ((magnitudes.len() as f64 * share) as usize).saturating_sub(1);
        Threshold::Fixed(if magnitudes.is_empty() {
            0.0
        } else {
            nth_largest(&mut magnitudes, above)
        })
    }
}

impl Threshold {
    /// Clips a block, and returns how many of its values were beyond the threshold.
    pub(crate) fn apply(self, block: &mut [f32], scratch: &mut Vec<f32>) -> usize {
        let threshold = match self {
            Self::Fixed(threshold) => threshold,
            Self::PerBlock(clip) => {
                scratch.clear();
                scratch.extend(block.iter().map(|value| value.abs()));
                block_threshold(clip, scratch)
            }
        };
        let outliers = block.iter().filter(|value| value.abs() > threshold).count();
        block.iter_mut().for_each(|value| *value = value.min(threshold).max(-threshold));
        outliers
    }
}

fn block_threshold(clip: Clip, magnitudes: &mut [f32]) -> f32 {
    let len = magnitudes.len() as f64;
    match clip {
        Clip::BlockPercentage(share) | Clip::TensorPercentage(share) => {
            nth_largest(magnitudes, (len * share) as usize)
        }
        Clip::ZScore(count) => {
            let wide = magnitudes.iter().copied().map(f64::from);
            let mean = wide.clone().sum::<f64>() / len;
            let variance =
                wide.map(|value| (value - mean).powi(2)).sum::<f64>() / (len - 1.0).max(1.0);
            (mean + count * variance.sqrt()) as f32
        }
        Clip::Iqr(count) => {
            magnitudes.sort_unstable_by_key(|magnitude| magnitude.to_bits());
            let [first, third] = [0.25, 0.75].map(|share| {
                let place = share * (len - 1.0);
                let [below, above] =
                    [place, place.ceil()].map(|at| f64::from(magnitudes[at as usize]));
                below + place.fract() * (above - below)
            });
            (third + count * (third - first)) as f32
        }
    }
}

/// Counts from 0.
fn nth_largest(magnitudes: &mut [f32], place: usize) -> f32 {
    let place = (magnitudes.len() - 1).saturating_sub(place);
    *magnitudes.select_nth_unstable_by_key(place, |magnitude| magnitude.to_bits()).1
}

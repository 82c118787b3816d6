//! What the codes of a blockwise format mean.
//!
//! NormalFloat is from QLoRA: <https://arxiv.org/abs/2305.14314>

use crate::{Error, Result};

const NF3: [f32; 8] =
    [-1.0, -0.535_022_74, -0.246_931_4, 0.0, 0.183_337_52, 0.381_993_95, 0.622_985_66, 1.0];
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The values that a block can take, before its range stretches them.
///
/// ```
/// # use halfbyte::format::{Blocks, Levels};
/// assert_eq!([Levels::Nf3, Levels::Int(5)].map(|levels| Blocks::new(levels).bits()), [3, 5]);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Levels {
    /// Evenly spaced, in 2 to 8 bits.
    Int(u32),
    /// Eight quantiles of the normal distribution.
    Nf3,
    /// Sixteen of them, as in QLoRA.
    Nf4,
    /// llama.cpp's: −8 to 7 times a signed `f16`, in blocks of 32.
    Q4_0,
}

impl Levels {
    /// What NF4's codes stand for.
    pub const NF4: [f32; 16] = NF4;
}

/// What a block stores of its range.
///
/// ```
/// # use halfbyte::format::{Blocks, Levels, Range};
/// assert_eq!(Blocks::new(Levels::Nf4).range, Range::Absmax);
/// assert_eq!(Blocks::new(Levels::Int(4)).range, Range::MinMax);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Range {
    /// One magnitude. Zero is then exact.
    Absmax,
    /// Both ends.
    MinMax,
}

/// How many consecutive values share a range. Blocks run on across rows, and the last may be short.
///
/// ```
/// # use halfbyte::format::{BlockSize, Blocks, Levels};
/// let mut blocks = Blocks::new(Levels::Int(8));
/// blocks.size = BlockSize::Tensor;
/// assert_eq!(blocks.count(1000), 1);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlockSize {
    /// This many.
    Values(usize),
    /// All of them.
    Tensor,
}

/// A blockwise format: all that decoding needs to know.
///
/// ```
/// # use halfbyte::format::{BlockSize, Blocks, Levels};
/// let mut blocks = Blocks::new(Levels::Int(3));
/// (blocks.size, blocks.scale_shift) = (BlockSize::Values(128), true);
/// blocks.check()?;
/// assert_eq!((blocks.block_len(1000), blocks.count(1000)), (128, 8));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Blocks {
    /// The values that codes stand for.
    pub levels: Levels,
    /// The values that share a range.
    pub size: BlockSize,
    /// What is stored of a range.
    pub range: Range,
    /// For integers between both ends: codes stand for the middles of equal bins, not for the ends.
    pub scale_shift: bool,
}

impl Blocks {
    /// The usual format for `levels`: blocks of 64, with both ends for integers.
    pub fn new(levels: Levels) -> Self {
        let size = BlockSize::Values(if levels == Levels::Q4_0 { 32 } else { 64 });
        let range = if matches!(levels, Levels::Int(_)) { Range::MinMax } else { Range::Absmax };
        Self { levels, size, range, scale_shift: false }
    }

    /// Refuses fields that contradict each other.
    pub fn check(self) -> Result<()> {
        let problem = match self.levels {
            Levels::Int(..2 | 9..) => "integer formats have 2 to 8 bits",
            Levels::Q4_0 if self != Self::new(Levels::Q4_0) => "Q4_0 takes no options",
            _ if self.size == BlockSize::Values(0) => "the block size must be at least 1",
            Levels::Int(_) if self.range == Range::MinMax => return Ok(()),
            _ if self.scale_shift => "the scale shift needs an integer format and the minmax range",
            _ => return Ok(()),
        };
        Err(Error::Setting(problem.into()))
    }

    /// The bits of a code.
    pub fn bits(self) -> u32 {
        match self.levels {
            Levels::Int(bits) => bits,
            Levels::Nf3 => 3,
            Levels::Nf4 | Levels::Q4_0 => 4,
        }
    }

    /// The number of blocks in `len` values.
    pub fn count(self, len: usize) -> usize {
        len.div_ceil(self.block_len(len))
    }

    /// The values in a whole block, when there are `len` in all.
    pub fn block_len(self, len: usize) -> usize {
        match self.size {
            BlockSize::Values(size) => size.min(len),
            BlockSize::Tensor => len,
        }
        .max(1)
    }

    pub(crate) fn codebook(self) -> Codebook {
        let top = ((1 << self.bits()) - 1) as f32;
        let even = |first, step_share, offset_share| Codebook {
            table: None,
            first,
            top,
            step_share,
            offset_share,
        };
        match (self.levels, self.range) {
            (Levels::Nf3, _) => Codebook { table: Some(&NF3), ..even(-1.0, 0.5, 0.5) },
            (Levels::Nf4, _) => Codebook { table: Some(&NF4), ..even(-1.0, 0.5, 0.5) },
            (Levels::Q4_0, _) => even(-8.0, 0.5, 0.5),
            (Levels::Int(_), Range::Absmax) => even(-(top + 1.0) / 2.0, 1.0 / (top + 1.0), 0.5),
            (Levels::Int(_), _) if self.scale_shift => even(0.49, 1.0 / (top + 0.99), 0.0),
            (Levels::Int(_), _) => even(0.0, 1.0 / top, 0.0),
        }
    }
}

/// A value is `level × step + offset`. A range of one magnitude runs from its negative.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Codebook {
    /// The levels, unless they count up from `first`.
    pub(crate) table: Option<&'static [f32]>,
    pub(crate) first: f32,
    /// The highest code.
    pub(crate) top: f32,
    /// The step, and the offset above the low end, as shares of the range.
    pub(crate) step_share: f32,
    pub(crate) offset_share: f32,
}

impl Codebook {
    /// The step and the offset.
    #[inline(always)]
    pub(crate) fn grid(&self, [low, high]: [f32; 2]) -> [f32; 2] {
        [(high - low) * self.step_share, (high - low) * self.offset_share + low]
    }

    /// The inverse of [`grid`](Self::grid).
    pub(crate) fn ends(&self, [step, offset]: [f32; 2]) -> [f32; 2] {
        let span = step / self.step_share;
        [offset - span * self.offset_share, offset + span * (1.0 - self.offset_share)]
    }

    #[inline(always)]
    pub(crate) fn level(&self, code: u8) -> f32 {
        self.table.map_or(f32::from(code) + self.first, |table| table[usize::from(code)])
    }
}

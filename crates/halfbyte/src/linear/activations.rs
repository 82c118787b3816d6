//! Inputs rounded to eight bits, with a scale per block of 16.

use super::runs::RunInput;
use crate::Cpu;
use crate::cpu::bytes::NIBBLE_ORDER;
use crate::cpu::dispatch;
use crate::format::{Nvfp4, e2m1, e4m3};
use bytemuck::{Pod, Zeroable};

pub(super) const BLOCK: usize = 16;
/// Tokens that meet a weight block while it is decoded in registers. Their sums take 4 KiB.
pub(super) const GROUP: usize = 64;
/// As many as a draft or a small batch has. Their sums fit AVX-512's registers.
pub(super) const FEW_TOKENS: usize = 8;
/// So few blocks are rounded sooner than the threads could meet.
const UNSHARED_BLOCKS: usize = 512;
/// The order of a block's codes.
pub(super) const COLUMN_ORDER: [usize; BLOCK] = NIBBLE_ORDER;
/// What kernels add to levels for an instruction that wants one operand unsigned. Four-bit levels
/// count double, so that eight products of at most 32 × 127 are summed in 16 bits before doubling.
pub(super) const LEVEL_OFFSET: i8 = 32;

#[derive(Debug, Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ActivationBlock {
    /// Within ±127, in [`COLUMN_ORDER`].
    pub(super) codes: [i8; BLOCK],
    /// Not finite if an input was not, so that the outputs are not either.
    pub(super) scale: f32,
    /// Cancels [`LEVEL_OFFSET`] in a scaled product.
    pub(super) correction: f32,
}

impl ActivationBlock {
    #[inline(always)]
    pub(super) fn new(codes: [i8; BLOCK], code_sum: i32, scale: f32) -> Self {
        Self { codes, scale, correction: (code_sum * -i32::from(LEVEL_OFFSET)) as f32 * scale }
    }
}

/// An instruction set's way of rounding inputs. All give the same blocks.
pub(super) trait Rounding {
    fn round_block(self, values: &[f32; BLOCK]) -> ActivationBlock;
}

/// The scale of a block with this largest magnitude, and the factor that turns values into codes.
#[inline(always)]
pub(super) fn scale_for(largest: f32) -> (f32, f32) {
    // Thirteen significant bits times a sum of codes is exact, and so is the correction.
    let scale = f32::from_bits((largest * (1.0 / 127.0)).to_bits() & !0x7ff);
    (scale, 1.0 / if scale > f32::MIN_POSITIVE { scale } else { f32::MIN_POSITIVE })
}

/// Reusable memory for a product's rounded inputs.
///
/// ```
/// # use halfbyte::linear::Scratch;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// # let nvfp4 = halfbyte::format::Nvfp4::encode(&cpu, matrix, halfbyte::ScaleRule::Max)?;
/// # let layer = halfbyte::linear::Linear::from_nvfp4(&cpu, &nvfp4)?;
/// let (mut scratch, mut output) = (Scratch::default(), [0.0; 2]);
/// for input in [[1.0; 32], [2.0; 32]] {
///     layer.forward(&cpu, &input, &mut output, &mut scratch)?;
/// }
/// assert_eq!(output[0].round(), 96.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
pub struct Scratch {
    /// `[group of tokens][block][token in the group]`
    pub(super) int8: Vec<ActivationBlock>,
    /// The same for W4A4.
    pub(super) nvfp4: Vec<ActivationBlock>,
    /// The same in long runs: one for a dense product, or one for each batch of experts.
    pub(super) runs: Vec<RunInput>,
    /// Lets a large batch take long runs where they are faster. They round more coarsely, and a
    /// token's bits then depend on the others.
    #[doc(hidden)]
    pub allows_long_runs: bool,
}

/// Where the tokens are cut into groups.
#[derive(Clone, Copy)]
pub(super) enum Grouping<'a> {
    Every(usize),
    /// The first token of each group, and then the number of tokens.
    At(&'a [usize]),
}

impl Grouping<'_> {
    /// Calls `fill` with each group of the first `len` blocks, and the index of its first block.
    fn fill(
        self,
        cpu: &Cpu,
        blocks: &mut Vec<ActivationBlock>,
        (len, per_token): (usize, usize),
        fill: impl Fn(usize, &mut [ActivationBlock]) + Sync,
    ) {
        blocks.resize(len.max(blocks.len()), ActivationBlock::zeroed());
        let mut rest = &mut blocks[..len];
        match self {
            Self::Every(tokens) => cpu.pool.for_each_chunk(rest, tokens * per_token, fill),
            Self::At(edges) => {
                let groups = edges.array_windows().filter_map(|[first, end]| {
                    Some((first * per_token, rest.split_off_mut(..(end - first) * per_token)?))
                });
                if len <= UNSHARED_BLOCKS {
                    groups.for_each(|(start, group)| fill(start, group));
                } else {
                    cpu.pool.map(groups, |(start, group)| fill(start, group));
                }
            }
        }
    }
}

impl Scratch {
    pub(super) fn quantize(
        &mut self,
        cpu: &Cpu,
        input: &[f32],
        columns: usize,
        grouping: Grouping,
    ) {
        let input = input.as_chunks::<BLOCK>().0;
        let per_token = columns / BLOCK;
        grouping.fill(cpu, &mut self.int8, (input.len(), per_token), |start, group| {
            let tokens = group.len() / per_token;
            for (token, row) in input[start..].chunks(per_token).take(tokens).enumerate() {
                let out = group[token..].iter_mut().step_by(tokens);
                dispatch!(cpu.kernels(), |simd| {
                    for (values, out) in row.iter().zip(out) {
                        *out = simd.round_block(values);
                    }
                });
            }
        });
    }

    /// Takes inputs that are NVFP4 already, and returns the factor that their products still need.
    pub(super) fn take_encoded(&mut self, cpu: &Cpu, input: &Nvfp4, grouping: Grouping) -> f32 {
        let per_token = input.shape().1 / BLOCK;
        let words = input.codes().as_chunks().0;
        let levels = e2m1::doubled_levels();
        grouping.fill(cpu, &mut self.nvfp4, (words.len(), per_token), |start, group| {
            for (block, targets) in group.chunks_mut(group.len() / per_token).enumerate() {
                for (index, target) in (start + block..).step_by(per_token).zip(targets) {
                    let word = u64::from_le_bytes(words[index]);
                    let codes =
                        COLUMN_ORDER.map(|column| levels[(word >> (4 * column) & 15) as usize]);
                    let sum = codes.iter().map(|&code| i32::from(code)).sum();
                    *target = ActivationBlock::new(codes, sum, e4m3::decode(input.scales()[index]));
                }
            }
        });
        input.global_scale() / 2.0
    }
}

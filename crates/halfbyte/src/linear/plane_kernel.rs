//! The integer kernel of every blockwise format, written once over a few byte operations.
//!
//! As for NVFP4, a block is decoded into registers and stays there while a group of tokens passes.

use super::activations::{ActivationBlock, BLOCK, LEVEL_OFFSET};
use super::planes::{PlaneTiles, load_run};
use super::prefetch::prefetch_codes;
use super::staggered::{self, Stages};
use super::tiles::PerRow;
use super::{Group, Sums};
use crate::cpu::bytes::ByteOps;
use crate::cpu::simd::{FloatVector, IntVector, Simd};

/// What the bytes of a run hold: numbers of at most 2^`bits`, which count 2^`shift` times.
#[derive(Clone, Copy)]
pub(super) struct Numbers {
    pub(super) bits: u32,
    pub(super) shift: u32,
}

/// How an instruction set multiplies a block's numbers.
pub(super) trait Bytes: ByteOps {
    /// What `prepare` takes from numbers of eight bits.
    const BYTE_BIAS: f32 = 0.0;

    /// Whether a batch of `tokens` is faster in the [`staggered`] loop.
    #[inline(always)]
    fn staggers(self, _tokens: usize) -> bool {
        false
    }
    /// Runs `body` in a function of its own for this instruction set.
    fn apart(self, body: impl FnOnce(Self));
    /// Does the part of `dot` that all tokens share.
    #[inline(always)]
    fn prepare(self, run: Self::I32, _: Numbers) -> Self::I32 {
        run
    }
    /// Each row's product with one token.
    fn dot(self, runs: &[Self::I32; 4], input: &ActivationBlock, numbers: Numbers) -> Self::I32;
}

#[inline(always)]
pub(super) fn multiply<S: Bytes>(
    simd: S,
    weights: &PlaneTiles,
    tile: usize,
    group: &Group,
    sums: &mut Sums,
) {
    macro_rules! choose {
        ($($bits:literal $table:literal $centered:literal),+) => {
            match (weights.bits, weights.whole.table_bits, weights.is_centered) {
                $(($bits, $table, $centered) => simd.apart(
                    #[inline(always)]
                    |simd| Decoder::<S, $bits, $table, $centered>::new(simd, weights, tile)
                        .multiply(group, sums),
                ),)+
                other => unreachable!("no format is {other:?}"),
            }
        };
    }
    choose!(
        2 0 false, 3 0 false, 4 0 false, 5 0 false, 6 0 false, 7 0 false, 8 0 false,
        3 0 true, 4 0 true, 5 0 true, 6 0 true,
        3 6 false, 4 6 false, 4 6 true, 4 8 false
    );
}

/// Goes through a tile's blocks in order. If `CENTERED`, the level at [`LEVEL_OFFSET`] stands for
/// zero, which spares each product an operation.
struct Decoder<'a, S: Simd, const BITS: u32, const TABLE_BITS: u32, const CENTERED: bool> {
    simd: S,
    weights: &'a PlaneTiles,
    words: &'a [PerRow<i32>],
    scales: &'a [u8],
    next_group: usize,
    blocks_left: usize,
    grid: [S::F32; 2],
}

struct Decoded<S: Simd> {
    runs: [S::I32; 4],
    /// The factors on a token's scaled dot product and on its correction.
    grid: [S::F32; 2],
}

impl<'a, S: Bytes, const BITS: u32, const TABLE_BITS: u32, const CENTERED: bool>
    Decoder<'a, S, BITS, TABLE_BITS, CENTERED>
{
    const NUMBERS: Numbers = Numbers {
        bits: if TABLE_BITS > 0 { TABLE_BITS } else { BITS },
        shift: if CENTERED && TABLE_BITS == 0 { LEVEL_OFFSET.ilog2() + 1 - BITS } else { 0 },
    };

    #[inline(always)]
    fn new(simd: S, weights: &'a PlaneTiles, tile: usize) -> Self {
        let words = weights.words.tile(tile);
        let scales = weights.tile_scales(tile);
        let grid = [simd.splat(0.0); 2];
        Self { simd, weights, words, scales, next_group: 0, blocks_left: 0, grid }
    }

    /// A token gets the same bits alone as in a batch.
    #[inline(always)]
    fn multiply(mut self, group: &Group, sums: &mut Sums) {
        if self.simd.staggers(sums.len()) {
            return staggered::multiply(self.simd, self, group, sums);
        }
        let simd = self.simd;
        let mut units = self.words.chunks_exact(BITS as usize);
        let tokens = sums.len();
        let paired = group.len() / (2 * sums.len()) * 2 * sums.len();
        if let [sums] = sums {
            let mut running = simd.load(sums);
            for ([first, second], unit) in group.as_chunks().0.iter().zip(&mut units) {
                running = Self::accumulate(simd, &self.decode_half::<0>(unit), first, running);
                running = Self::accumulate(simd, &self.decode_half::<1>(unit), second, running);
            }
            *sums = running.to_array();
        } else {
            for (inputs, unit) in group.chunks_exact(2 * tokens).zip(&mut units) {
                let ((first, second), weights) =
                    (inputs.split_at(tokens), self.decode_half::<0>(unit));
                if S::VECTORS < 32 {
                    Self::pass(simd, &weights, first, sums);
                    Self::pass(simd, &self.decode_half::<1>(unit), second, sums);
                    continue;
                }
                let next = self.decode_half::<1>(unit);
                for ((first, second), sums) in first.iter().zip(second).zip(&mut *sums) {
                    let running = Self::accumulate(simd, &weights, first, simd.load(sums));
                    *sums = Self::accumulate(simd, &next, second, running).to_array();
                }
            }
        }
        if let Some(unit) = units.next() {
            Self::pass(simd, &self.decode_half::<0>(unit), &group[paired..], sums);
        }
    }

    #[inline(always)]
    fn pass(simd: S, weights: &Decoded<S>, inputs: &Group, sums: &mut Sums) {
        for (input, sums) in inputs.iter().zip(sums) {
            *sums = Self::accumulate(simd, weights, input, simd.load(sums)).to_array();
        }
    }

    #[inline(always)]
    fn decode_half<const HALF: usize>(&mut self, unit: &[PerRow<i32>]) -> Decoded<S> {
        let (simd, weights, whole) = (self.simd, self.weights, &self.weights.whole);
        if self.blocks_left == 0 {
            let [step, offset] = weights.grid(simd, self.scales, self.next_group);
            let first = whole.first + if Self::NUMBERS.bits == 8 { S::BYTE_BIAS } else { 0.0 };
            let lowest = step.mul_add(simd.splat(first), offset);
            // A token's correction is its sum times the negated level offset.
            self.grid = [
                step * simd.splat(whole.spacing / (1 << Self::NUMBERS.shift) as f32),
                lowest * simd.splat(-1.0 / f32::from(LEVEL_OFFSET)),
            ];
            (self.next_group, self.blocks_left) = (self.next_group + 1, weights.group / BLOCK);
        }
        self.blocks_left -= 1;
        unit.iter().skip(HALF).step_by(2).for_each(|words| prefetch_codes(simd, words));
        let mut runs = [simd.splat_int(0); 4];
        for (run, codes) in runs.iter_mut().enumerate() {
            *codes = load_run(simd, unit, BITS, 4 * HALF + run);
            if TABLE_BITS > 0 {
                *codes = simd.lookup_bytes(&whole.table, *codes);
            }
            *codes = simd.prepare(*codes, Self::NUMBERS);
        }
        Decoded { runs, grid: self.grid }
    }

    #[inline(always)]
    fn accumulate(simd: S, weights: &Decoded<S>, input: &ActivationBlock, sums: S::F32) -> S::F32 {
        Self::add_scaled(simd, Self::dot(simd, &weights.runs, input), &weights.grid, input, sums)
    }
}

impl<S: Bytes, const BITS: u32, const TABLE_BITS: u32, const CENTERED: bool> Stages<S>
    for Decoder<'_, S, BITS, TABLE_BITS, CENTERED>
{
    type Factors = [S::F32; 2];

    #[inline(always)]
    fn decode(&mut self, _: S, block: usize) -> ([S::I32; 4], Self::Factors) {
        let unit = &self.words[block / 2 * BITS as usize..][..BITS as usize];
        let Decoded { runs, grid } = match block % 2 {
            0 => self.decode_half::<0>(unit),
            _ => self.decode_half::<1>(unit),
        };
        (runs, grid)
    }

    #[inline(always)]
    fn dot(simd: S, runs: &[S::I32; 4], input: &ActivationBlock) -> S::I32 {
        simd.dot(runs, input, Self::NUMBERS)
    }

    #[inline(always)]
    fn add_scaled(
        simd: S,
        dot: S::I32,
        &[step, offset]: &Self::Factors,
        input: &ActivationBlock,
        sums: S::F32,
    ) -> S::F32 {
        let (scale, correction) = (simd.splat(input.scale), simd.splat(input.correction));
        if CENTERED {
            return dot.to_floats().mul_add(scale, correction).mul_add(step, sums);
        }
        (dot.to_floats() * scale).mul_add(step, correction.mul_add(offset, sums))
    }
}

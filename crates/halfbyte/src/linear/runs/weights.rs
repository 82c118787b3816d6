//! A run of a tile's weights, rounded again to eight bits.

use super::RUN;
use crate::Kernels;
use crate::cpu::bytes::{ByteOps, NIBBLE_ORDER, round_product};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::linear::activations::BLOCK;
use crate::linear::nibbles::{NibbleBlock, NibbleTiles, ScaleType};
use crate::linear::planes::{PlaneTiles, load_run};
use crate::linear::prefetch::{prefetch_codes, prefetch_scales};
use crate::linear::tiles::{PerRow, TILE_ROWS};
use bytemuck::cast;
use std::ops::Range;

/// What makes a weight's code unsigned.
pub(super) const CODE_OFFSET: i32 = 128;
/// The least magnitude that a scale covers, which keeps its inverse finite.
pub(super) const LEAST_RANGE: f32 = 1e-30;

/// A tile whose weights are `number × step + offset`, with numbers that fit a byte.
pub(super) trait Numbered {
    /// The least and the greatest number.
    fn bounds(&self) -> [u8; 2];
    /// Each row's step and offset in a block.
    fn grid<S: Simd>(&self, simd: S, block: usize) -> [S::F32; 2];
    /// A block's numbers, four columns to a lane, in [`NIBBLE_ORDER`].
    fn numbers<S: ByteOps>(&self, simd: S, block: usize) -> [S::I32; 4];
}

#[repr(align(64))]
pub(super) struct WeightRun {
    /// Four columns to a lane, each raised by [`CODE_OFFSET`].
    words: [PerRow<i32>; RUN / 4],
    pub(super) scales: PerRow<f32>,
    blocks: usize,
}

impl WeightRun {
    pub(super) fn new() -> Self {
        Self { words: [[0; TILE_ROWS]; RUN / 4], scales: [0.0; TILE_ROWS], blocks: 0 }
    }

    #[inline(always)]
    pub(super) fn words(&self) -> &[PerRow<i32>] {
        &self.words[..4 * self.blocks]
    }

    pub(super) fn fill(&mut self, kernels: Kernels, tile: &impl Numbered, blocks: Range<usize>) {
        self.blocks = blocks.len();
        dispatch!(kernels, |simd| self.fill_on(simd, tile, blocks));
    }

    #[inline(always)]
    fn fill_on<S: ByteOps>(&mut self, simd: S, tile: &impl Numbered, blocks: Range<usize>) {
        let [least, greatest] = tile.bounds().map(f32::from);
        let mut grids = [[simd.splat(0.0); 2]; RUN / BLOCK];
        let mut range = simd.splat(LEAST_RANGE);
        for (grid, block) in grids.iter_mut().zip(blocks.clone()) {
            let [step, offset] = tile.grid(simd, block);
            range = step.mul_add(simd.splat(least), offset).abs().max(range);
            range = step.mul_add(simd.splat(greatest), offset).abs().max(range);
            *grid = [step, offset];
        }
        self.scales = (range * simd.splat(1.0 / 127.0)).to_array();

        // A code is the high byte of `number × slope + intercept`, in 16-bit fixed point.
        let factor = simd.splat(127.0 * 256.0) / range;
        let raise = simd.splat_int(256 * CODE_OFFSET + 128);
        let middle = simd.splat(((least + greatest) / 2.0).floor());
        let low_bytes = simd.splat_int(0x00ff_00ff);
        let high_bytes = simd.splat_int(!0x00ff_00ff);
        let targets = self.words.as_chunks_mut::<4>().0.iter_mut();
        for ((words, [step, offset]), block) in targets.zip(grids).zip(blocks) {
            let slope = round_product(simd, step, factor);
            // The line is true at the middle number, which halves the rounded slope's error.
            let at_middle = round_product(simd, step.mul_add(middle, offset), factor);
            let intercept = at_middle + raise - (slope.to_floats() * middle).truncate();
            let (slope, intercept) = (in_both_halves(simd, slope), in_both_halves(simd, intercept));
            for (words, numbers) in words.iter_mut().zip(tile.numbers(simd, block)) {
                let even = mul_u16(simd, numbers & low_bytes, slope).add_u16(intercept);
                let odd =
                    mul_u16(simd, numbers.shift_right(8) & low_bytes, slope).add_u16(intercept);
                *words = ((even.shift_right(8) & low_bytes) | (odd & high_bytes)).to_array();
            }
        }
    }
}

#[repr(align(64))]
pub(super) struct Columns<const COUNT: usize>(pub(super) [PerRow<f32>; COUNT]);

/// Decodes some columns of a tile without rounding them again.
pub(super) fn read_columns<const COUNT: usize>(
    kernels: Kernels,
    tile: &impl Numbered,
    columns: &[usize; COUNT],
) -> Columns<COUNT> {
    let mut output = Columns([[0.0; TILE_ROWS]; COUNT]);
    dispatch!(kernels, |simd| {
        for (column, output) in columns.iter().zip(&mut output.0) {
            let block = column / BLOCK;
            let place = NIBBLE_ORDER.iter().take_while(|&&other| other != column % BLOCK).count();
            let words = tile.numbers(simd, block)[place / 4];
            let numbers = words.shift_right(8 * (place as u32 % 4)) & simd.splat_int(255);
            let [step, offset] = tile.grid(simd, block);
            *output = numbers.to_floats().mul_add(step, offset).to_array();
        }
    });
    output
}

/// Repeats each lane's low half in its high one.
#[inline(always)]
fn in_both_halves<S: Simd>(simd: S, lanes: S::I32) -> S::I32 {
    (lanes & simd.splat_int(0xffff)) | lanes.shift_left(16)
}

/// Multiplies each half of the lanes on its own, and keeps the low 16 bits.
#[inline(always)]
fn mul_u16<S: Simd>(simd: S, a: S::I32, b: S::I32) -> S::I32 {
    let mut halves: [u16; 2 * LANES] = cast(a.to_array());
    for (half, factor) in halves.iter_mut().zip(cast::<_, [u16; 2 * LANES]>(b.to_array())) {
        *half = half.wrapping_mul(factor);
    }
    simd.load_ints(&cast(halves))
}

/// Levels lie within ±16.
const LEVEL_RAISE: i8 = 16;

struct NumberedNibbles<'a, E: ScaleType> {
    table: [u8; 16],
    codes: &'a [NibbleBlock],
    scales: &'a [PerRow<E::Stored>],
}

impl<E: ScaleType> NibbleTiles<E> {
    pub(super) fn numbered(&self, tile: usize) -> impl Numbered {
        NumberedNibbles::<E> {
            table: self.levels.map(|level| (level + LEVEL_RAISE) as u8),
            codes: self.codes.tile(tile),
            scales: self.scales.tile(tile),
        }
    }
}

impl<E: ScaleType> Numbered for NumberedNibbles<'_, E> {
    #[inline(always)]
    fn bounds(&self) -> [u8; 2] {
        bounds_of(&self.table)
    }

    #[inline(always)]
    fn grid<S: Simd>(&self, simd: S, block: usize) -> [S::F32; 2] {
        let scales = &self.scales[block / E::BLOCKS];
        prefetch_scales(simd, scales);
        let step = E::load(simd, scales) * simd.splat(E::LEVEL_STEP);
        [step, step * simd.splat(f32::from(-LEVEL_RAISE))]
    }

    #[inline(always)]
    fn numbers<S: ByteOps>(&self, simd: S, block: usize) -> [S::I32; 4] {
        prefetch_codes(simd, &self.codes[block]);
        let [front, back] = cast(self.codes[block]);
        let (front, back) = (simd.load_ints(&front), simd.load_ints(&back));
        let mut numbers = [front, front.shift_right(4), back, back.shift_right(4)];
        for numbers in &mut numbers {
            *numbers = simd.lookup_bytes(&self.table, *numbers & simd.splat_int(0x0f0f_0f0f));
        }
        numbers
    }
}

struct NumberedPlanes<'a> {
    weights: &'a PlaneTiles,
    words: &'a [PerRow<i32>],
    scales: &'a [u8],
}

impl PlaneTiles {
    pub(super) fn numbered(&self, tile: usize) -> impl Numbered {
        NumberedPlanes {
            weights: self,
            words: self.words.tile(tile),
            scales: self.tile_scales(tile),
        }
    }
}

impl Numbered for NumberedPlanes<'_> {
    #[inline(always)]
    fn bounds(&self) -> [u8; 2] {
        let whole = &self.weights.whole;
        let codes = 1 << self.weights.bits;
        if whole.table_bits > 0 { bounds_of(&whole.table[..codes]) } else { [0, (codes - 1) as u8] }
    }

    #[inline(always)]
    fn grid<S: Simd>(&self, simd: S, block: usize) -> [S::F32; 2] {
        let (weights, whole) = (self.weights, &self.weights.whole);
        let [step, offset] = weights.grid(simd, self.scales, block * BLOCK / weights.group);
        [step * simd.splat(whole.spacing), step.mul_add(simd.splat(whole.first), offset)]
    }

    #[inline(always)]
    fn numbers<S: ByteOps>(&self, simd: S, block: usize) -> [S::I32; 4] {
        let (bits, whole) = (self.weights.bits, &self.weights.whole);
        let unit = &self.words[block / 2 * bits as usize..][..bits as usize];
        unit.iter().skip(block % 2).step_by(2).for_each(|words| prefetch_codes(simd, words));
        let mut numbers = [simd.splat_int(0); 4];
        for (run, numbers) in numbers.iter_mut().enumerate() {
            *numbers = load_run(simd, unit, bits, block % 2 * 4 + run);
            if whole.table_bits > 0 {
                *numbers = simd.lookup_bytes(&whole.table, *numbers);
            }
        }
        numbers
    }
}

#[inline(always)]
fn bounds_of(table: &[u8]) -> [u8; 2] {
    table.iter().fold([u8::MAX, 0], |[least, greatest], &n| [least.min(n), greatest.max(n)])
}

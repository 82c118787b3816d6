//! Attention's products in integers, for pages of four bits with a step for each row.
//!
//! Each row of the left-hand side is multiplied by the steps and rounded to eight bits, 64 values
//! under one scale. The sums are exact, so a row gets the same bits in any company.

use super::PAGE_TOKENS;
use super::microkernel::{Codes, Row, Target, Tiles, with_rows};
use crate::Kernels;
use crate::cpu::bytes::{ByteOps, round_product};
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::cpu::{CACHE_LINE, dispatch, dispatch_dots};

/// The codes in a word.
const FIELDS: usize = 8;
/// Codes count from here, so that a rounding error meets only their distance from it.
const MIDDLE_CODE: f32 = 7.5;
/// The least magnitude that a scale covers, which keeps its inverse finite.
const LEAST_RANGE: f32 = 1e-30;
/// The words whose products fit a 16-bit sum: 16 × 15 × 127.
const NARROW_WORDS: usize = 4;

/// A [`Row`] whose product with a column of codes is `scale × dot + bias`.
#[derive(Clone, Copy, Default)]
pub(super) struct RoundedRow {
    /// For each word of codes, the factors on its bytes' low nibbles and on their high ones.
    factors: [[i32; 2]; PAGE_TOKENS / FIELDS],
    scale: f32,
    bias: f32,
}

/// Multiplies `a`, which is `[64 of b's rows][row]`. `rounded` has room for each row.
pub(super) fn multiply(
    kernels: Kernels,
    a: &[Row],
    b: Codes,
    rounded: &mut [RoundedRow],
    c: Target,
) {
    let rows = rounded.len();
    let codec = &*b.head.page.codec;
    let most_rows = dispatch!(kernels, |simd| {
        b.prefetch_ranges(simd);
        b.grid.fill(simd, codec, b.head.bounds);
        most_rows(simd)
    });
    let band_len = rows.div_ceil(rows.div_ceil(most_rows));
    let vectors = codec.width / LANES;
    let panel_words = PAGE_TOKENS / FIELDS * vectors;
    for (panel, (a, words)) in a.chunks(rows).zip(b.head.words.chunks(panel_words)).enumerate() {
        let depth = panel * PAGE_TOKENS..codec.depth.min((panel + 1) * PAGE_TOKENS);
        let grid = [&b.grid.steps[depth.clone()], &b.grid.offsets[depth]];
        dispatch!(kernels, |simd| round_rows(simd, a, grid, b.head.page.unit, rounded));

        let ahead = b.ahead + panel * panel_words * CACHE_LINE;
        let adds = c.adds || panel > 0;
        for (rows, values) in rounded.chunks(band_len).zip(c.values.chunks_mut(band_len * c.stride))
        {
            let c = Target { values, stride: c.stride, adds };
            with_rows!(rows.len(), [1 2 3 4 5 6], |ROWS| {
                Band::<ROWS> { rows: &rows.as_chunks().0[0], words, vectors, ahead }.run(kernels, c)
            });
        }
    }
}

/// As many rows as have their sums in registers.
const fn most_rows<S: Simd>(_: S) -> usize {
    if S::VECTORS >= 32 { 6 } else { 4 }
}

#[inline(always)]
fn round_rows<S: ByteOps>(
    simd: S,
    rows: &[Row],
    [steps, offsets]: [&[f32]; 2],
    unit: f32,
    rounded: &mut [RoundedRow],
) {
    // Each vector's steps, and its values at the middle code. Those past the head are zero.
    let mut grid = [[simd.splat(0.0); 2]; PAGE_TOKENS / LANES];
    let given = steps.as_chunks().0.iter().zip(offsets.as_chunks().0);
    for (grid, (steps, offsets)) in grid.iter_mut().zip(given) {
        let steps = simd.load(steps);
        *grid = [steps, steps.mul_add(simd.splat(MIDDLE_CODE), simd.load(offsets))];
    }
    for (row, rounded) in rows.iter().zip(rounded) {
        let mut scaled = [simd.splat(0.0); PAGE_TOKENS / LANES];
        let (mut range, mut bias) = (simd.splat(LEAST_RANGE), simd.splat(0.0));
        for ((scaled, values), [steps, middles]) in
            scaled.iter_mut().zip(row.as_chunks().0).zip(grid)
        {
            *scaled = simd.load(values) * steps;
            range = scaled.abs().max(range);
            // A NaN does not reach the range, but it does reach the bias.
            bias = simd.load(values).mul_add(middles, bias);
        }
        let scale = range.largest() * (1.0 / 127.0);
        let factor = simd.splat(1.0 / scale);
        let mut codes = [simd.splat_int(0); PAGE_TOKENS / LANES];
        for (codes, scaled) in codes.iter_mut().zip(scaled) {
            *codes = round_product(simd, scaled, factor);
        }
        let total = ((codes[0] + codes[1]) + (codes[2] + codes[3])).to_floats();
        let bias = total.mul_add(simd.splat(-MIDDLE_CODE * scale), bias).sum();
        let factors = bytemuck::cast(simd.pack_bytes(codes));
        *rounded = RoundedRow { factors, scale: scale * unit, bias: bias * unit };
    }
}

struct Band<'a, const ROWS: usize> {
    rows: &'a [RoundedRow; ROWS],
    /// `[eight of b's rows][vector of columns]`
    words: &'a [[i32; LANES]],
    vectors: usize,
    /// The address of the next head's words.
    ahead: usize,
}

impl<const ROWS: usize> Band<'_, ROWS> {
    #[inline(never)]
    fn run(self, kernels: Kernels, mut c: Target) {
        dispatch_dots!(kernels, |simd| {
            assert!(ROWS <= most_rows(simd));
            self.cover(simd, self.vectors, &mut c);
        });
    }

    /// Adds the products of one word of each column.
    #[inline(always)]
    fn add_word<S: ByteOps, const WIDE: usize>(
        &self,
        simd: S,
        (word, left): (usize, usize),
        sums: &mut [[S::I32; WIDE]; ROWS],
    ) {
        let first = word * self.vectors + left;
        let words = &self.words[first..][..WIDE];
        for v in 0..WIDE {
            simd.prefetch(self.ahead + (first + v) * CACHE_LINE);
        }
        for half in 0..2 {
            let mut codes = [simd.splat_int(0); WIDE];
            for (codes, words) in codes.iter_mut().zip(words) {
                *codes = simd.load_ints(words).shift_right(4 * half) & simd.splat_int(0x0f0f_0f0f);
            }
            for (sums, row) in sums.iter_mut().zip(self.rows) {
                for (sum, &codes) in sums.iter_mut().zip(&codes) {
                    *sum = simd.add_products(*sum, codes, row.factors[word][half as usize]);
                }
            }
        }
    }
}

impl<const ROWS: usize> Tiles<ROWS> for Band<'_, ROWS> {
    #[inline(always)]
    fn tile<S: ByteOps, const WIDE: usize>(&self, simd: S, left: usize) -> [[S::F32; WIDE]; ROWS] {
        let zeros = [[simd.splat_int(0); WIDE]; ROWS];
        let words = (self.words.len() / self.vectors).min(PAGE_TOKENS / FIELDS);
        let split = if S::HAS_NARROW_SUMS { words.min(NARROW_WORDS) } else { words };
        let (mut front, mut back) = (zeros, zeros);
        for word in 0..split {
            self.add_word(simd, (word, left), &mut front);
        }
        for word in split..words {
            self.add_word(simd, (word, left), &mut back);
        }
        let mut products = [[simd.splat(0.0); WIDE]; ROWS];
        for (index, row) in self.rows.iter().enumerate() {
            for v in 0..WIDE {
                let dot = simd.widen(front[index][v]) + simd.widen(back[index][v]);
                products[index][v] =
                    dot.to_floats().mul_add(simd.splat(row.scale), simd.splat(row.bias));
            }
        }
        products
    }
}

//! Attention's products in integers, for pages with a step for each row.
//!
//! Each row of the left-hand side is multiplied by the steps and rounded to eight bits, 64 values
//! under one scale. The sums are exact, so a row gets the same bits in any company.

use super::PAGE_TOKENS;
use super::codec::Codec;
use super::microkernel::{Codes, Row, Target, Tiles, with_rows};
use crate::Kernels;
use crate::cpu::bytes::{ByteOps, round_product};
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::cpu::{CACHE_LINE, dispatch, dispatch_dots};
use bytemuck::cast;

/// The least magnitude that a scale covers, which keeps its inverse finite.
const LEAST_RANGE: f32 = 1e-30;
/// The words whose products fit a 16-bit sum: 16 × 15 × 127.
const NARROW_WORDS: usize = 4;

/// A [`Row`] whose product with a column of codes is `scale × dot + bias`.
#[derive(Clone, Copy, Default)]
pub(super) struct RoundedRow {
    /// Four to a word. A word of nibbles has those of its low ones, and then those of its high ones.
    factors: [i32; PAGE_TOKENS / 4],
    scale: f32,
    bias: f32,
    /// The factor by which the row was rounded.
    inverse: f32,
}

/// Codes of eight bits gain only from a dot product of whole bytes.
pub(super) fn takes(kernels: Kernels, codec: &Codec) -> bool {
    codec.by_rows && (codec.bits == 4 || kernels.multiply_whole_bytes())
}

/// Multiplies `a`, which is `[64 of b's rows][row]`. `rounded` has room for each row.
pub(super) fn multiply(
    kernels: Kernels,
    a: &[Row],
    b: Codes,
    rounded: &mut [RoundedRow],
    c: Target,
) {
    match b.head.page.codec.bits {
        4 => multiply_codes::<4>(kernels, a, b, rounded, c),
        _ => multiply_codes::<8>(kernels, a, b, rounded, c),
    }
}

fn multiply_codes<const BITS: usize>(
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
    let panel_words = PAGE_TOKENS * BITS / 32 * vectors;
    for (panel, (a, words)) in a.chunks(rows).zip(b.head.words.chunks(panel_words)).enumerate() {
        let depth = panel * PAGE_TOKENS..codec.depth.min((panel + 1) * PAGE_TOKENS);
        let grid = [&b.grid.steps[depth.clone()], &b.grid.offsets[depth]];
        dispatch!(kernels, |simd| round_rows::<_, BITS>(simd, a, grid, b.head.page.unit, rounded));

        let ahead = b.ahead + panel * panel_words * CACHE_LINE;
        let adds = c.adds || panel > 0;
        for (rows, values) in rounded.chunks(band_len).zip(c.values.chunks_mut(band_len * c.stride))
        {
            let c = Target { values, stride: c.stride, adds };
            with_rows!(rows.len(), [1 2 3 4 5 6], |ROWS| {
                Band::<BITS, ROWS> { rows: &rows.as_chunks().0[0], words, vectors, ahead }.run(kernels, c)
            });
        }
    }
}

/// As many rows as have their sums in registers.
const fn most_rows<S: Simd>(_: S) -> usize {
    if S::VECTORS >= 32 { 6 } else { 4 }
}

#[inline(always)]
fn round_rows<S: ByteOps, const BITS: usize>(
    simd: S,
    rows: &[Row],
    [steps, offsets]: [&[f32]; 2],
    unit: f32,
    rounded: &mut [RoundedRow],
) {
    // Codes count from here, so that a rounding error meets only their distance from it.
    let middle_code = ((1 << BITS) - 1) as f32 / 2.0;
    // Each vector's steps, and its values at the middle code. Those past the head are zero.
    let mut grid = [[simd.splat(0.0); 2]; PAGE_TOKENS / LANES];
    let given = steps.as_chunks().0.iter().zip(offsets.as_chunks().0);
    for (grid, (steps, offsets)) in grid.iter_mut().zip(given) {
        let steps = simd.load(steps);
        *grid = [steps, steps.mul_add(simd.splat(middle_code), simd.load(offsets))];
    }
    // In one loop, each row's long chain of dependent operations would keep the next waiting.
    for (row, rounded) in rows.iter().zip(&mut *rounded) {
        let mut range = simd.splat(LEAST_RANGE);
        for (values, [steps, _]) in row.as_chunks().0.iter().zip(grid) {
            range = (simd.load(values) * steps).abs().max(range);
        }
        rounded.scale = range.largest() * (1.0 / 127.0);
        rounded.inverse = 1.0 / rounded.scale;
    }
    for (row, rounded) in rows.iter().zip(rounded) {
        let RoundedRow { scale, inverse, .. } = *rounded;
        let mut codes = [simd.splat_int(0); PAGE_TOKENS / LANES];
        let mut bias = simd.splat(0.0);
        for ((codes, values), [steps, middles]) in codes.iter_mut().zip(row.as_chunks().0).zip(grid)
        {
            *codes = round_product(simd, simd.load(values) * steps, simd.splat(inverse));
            // A NaN does not reach the range, but it does reach the bias.
            bias = simd.load(values).mul_add(middles, bias);
        }
        let total = ((codes[0] + codes[1]) + (codes[2] + codes[3])).to_floats();
        let bias = total.mul_add(simd.splat(-middle_code * scale), bias).sum();
        let factors = match BITS {
            4 => simd.pack_bytes(codes),
            _ => cast([codes[0].to_i8(), codes[1].to_i8(), codes[2].to_i8(), codes[3].to_i8()]),
        };
        *rounded = RoundedRow { factors, scale: scale * unit, bias: bias * unit, inverse };
    }
}

struct Band<'a, const BITS: usize, const ROWS: usize> {
    rows: &'a [RoundedRow; ROWS],
    /// `[a word of b's rows][vector of columns]`
    words: &'a [[i32; LANES]],
    vectors: usize,
    /// The address of the next head's words.
    ahead: usize,
}

impl<const BITS: usize, const ROWS: usize> Band<'_, BITS, ROWS> {
    #[inline(never)]
    fn run(self, kernels: Kernels, mut c: Target) {
        dispatch_dots!(kernels, |simd| {
            assert!(Self::suits(simd));
            self.cover(simd, self.vectors, &mut c);
        });
    }

    /// A constant, so that no set compiles kernels that it never runs.
    const fn suits<S: ByteOps>(simd: S) -> bool {
        ROWS <= most_rows(simd) && (BITS == 4 || S::TAKES_WHOLE_BYTES)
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
        let mask = simd.splat_int(if BITS == 4 { 0x0f0f_0f0f } else { -1 });
        for part in 0..8 / BITS {
            let mut codes = [simd.splat_int(0); WIDE];
            for (codes, words) in codes.iter_mut().zip(words) {
                *codes = simd.load_ints(words).shift_right(4 * part as u32) & mask;
            }
            for (sums, row) in sums.iter_mut().zip(self.rows) {
                for (sum, &codes) in sums.iter_mut().zip(&codes) {
                    *sum = simd.add_products(*sum, codes, row.factors[word * (8 / BITS) + part]);
                }
            }
        }
    }
}

impl<const BITS: usize, const ROWS: usize> Tiles<ROWS> for Band<'_, BITS, ROWS> {
    #[inline(always)]
    fn tile<S: ByteOps, const WIDE: usize>(&self, simd: S, left: usize) -> [[S::F32; WIDE]; ROWS] {
        let zeros = [[simd.splat_int(0); WIDE]; ROWS];
        let words = (self.words.len() / self.vectors).min(PAGE_TOKENS * BITS / 32);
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

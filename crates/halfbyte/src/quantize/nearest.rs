//! Finds the nearest level of a codebook, in every lane at once.

use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::format::levels::Codebook;

pub(crate) struct Nearest {
    book: Codebook,
    bits: u32,
    /// For a table of levels, the midpoints that each round of a binary search compares with, and
    /// then the even and the odd levels.
    tables: [[f32; 8]; 6],
}

impl Nearest {
    pub(crate) fn new(book: Codebook, bits: u32) -> Self {
        let mut tables = [[0.0; 8]; 6];
        for (code, &level) in book.table.unwrap_or_default().iter().enumerate() {
            tables[4 + code % 2][code / 2] = level;
            if code > 0 {
                let later_rounds = code.trailing_zeros();
                tables[(bits - 1 - later_rounds) as usize][code >> (later_rounds + 1)] =
                    (book.level(code as u8 - 1) + level) / 2.0;
            }
        }
        Self { book, bits, tables }
    }

    /// The nearest codes and their levels. Integers tie to even, and a table's levels downward.
    #[inline(always)]
    pub(crate) fn find<S: Simd>(&self, simd: S, scaled: S::F32) -> (S::I32, S::F32) {
        if self.book.table.is_none() {
            let rounder = simd.splat((1 << 23) as f32);
            let first = simd.splat(self.book.first);
            let sum =
                (scaled - first).max(simd.splat(0.0)).min(simd.splat(self.book.top)) + rounder;
            return (sum.to_bits() - rounder.to_bits(), sum - rounder + first);
        }
        let mut pair = simd.splat_int(0);
        let mut is_above = simd.splat(self.tables[0][0]).less_than(scaled);
        for midpoints in &self.tables[1..self.bits as usize] {
            pair = pair + pair - is_above;
            is_above = simd.lookup(midpoints, pair).less_than(scaled);
        }
        let (even, odd) = (simd.lookup(&self.tables[4], pair), simd.lookup(&self.tables[5], pair));
        (pair + pair - is_above, is_above.select(odd.to_bits(), even.to_bits()).as_floats())
    }
}

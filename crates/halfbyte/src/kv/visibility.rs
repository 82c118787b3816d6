//! Which positions a query sees, as a bit for each of up to 64.

use super::sequence::{overlap, pages_of};
use super::window_start;
use std::ops::Range;

/// The rule for one sequence.
pub(super) struct Visibility<'a> {
    pub(super) padding: usize,
    pub(super) window: Option<usize>,
    pub(super) mask: Option<Mask<'a>>,
}

pub(super) struct Mask<'a> {
    /// `[query][position]`
    pub(super) bytes: &'a [u8],
    pub(super) first_query: usize,
    pub(super) positions: Range<usize>,
}

impl Visibility<'_> {
    /// The pages in which any of `queries` may see something.
    pub(super) fn pages(&self, queries: &Range<usize>) -> Range<usize> {
        let positions = match &self.mask {
            Some(mask) => mask.positions.clone(),
            None => window_start(queries.start, self.window)..queries.end,
        };
        pages_of(&(positions.start.max(self.padding)..positions.end))
    }

    /// Bit `i` says whether the query at `query` sees the `i`-th of `positions`.
    #[inline]
    pub(super) fn bits(&self, query: usize, positions: &Range<usize>) -> u64 {
        let Some(mask) = &self.mask else {
            return bits_of(
                &(window_start(query, self.window).max(self.padding)..query + 1),
                positions,
            );
        };
        let known = overlap(positions, &mask.positions);
        if known.is_empty() {
            return 0;
        }
        let row = &mask.bytes[(query - mask.first_query) * mask.positions.len()..];
        let bits = nonzero_bits(&row[known.start - mask.positions.start..][..known.len()]);
        bits << (known.start - positions.start) & !bits_of(&(0..self.padding), positions)
    }
}

/// The bits of those of `positions` that are in `range`.
#[inline]
pub(super) fn bits_of(range: &Range<usize>, positions: &Range<usize>) -> u64 {
    let common = overlap(range, positions);
    let ones = u64::MAX.unbounded_shr(64 - common.len() as u32);
    ones.unbounded_shl((common.start - positions.start) as u32)
}

#[inline]
fn nonzero_bits(bytes: &[u8]) -> u64 {
    const LOW_SEVEN: u64 = u64::from_le_bytes([0x7f; 8]);
    // The product gathers the lowest bit of each byte in the top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let (words, tail) = bytes.as_chunks();
    let tail = tail.iter().rev().fold(0, |bits, &byte| bits << 1 | u64::from(byte != 0));
    words.iter().rev().fold(tail, |bits, &word| {
        let word = u64::from_le_bytes(word);
        let flags = ((((word & LOW_SEVEN) + LOW_SEVEN) | word) & !LOW_SEVEN) >> 7;
        bits << 8 | flags.wrapping_mul(GATHER) >> 56
    })
}

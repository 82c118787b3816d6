//! Sealed pages: packing 16-bit tokens, and decoding them again.

use super::codec::{Codec, Ranges};
use super::exact::Exact;
use super::rotation::Rotation;
use super::{PAGE_TOKENS, Side};
use crate::cpu::aligned::Aligned;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::{Cpu, Kernels};
use half::f16;
use std::sync::Arc;

/// A page of one side's tokens, for every head. [`Codec`] gives the layout.
#[derive(Debug)]
pub(super) struct Packed {
    pub(super) codec: Arc<Codec>,
    words: Aligned<i32>,
    bounds: Box<[f16]>,
    /// The factor on every decoded value.
    pub(super) unit: f32,
}

/// One head of a sealed page.
#[derive(Clone, Copy)]
pub(super) struct PackedHead<'a> {
    pub(super) page: &'a Packed,
    pub(super) words: &'a [[i32; LANES]],
    pub(super) bounds: &'a [f16],
}

/// The step and the offset of each row or column of a head.
pub(super) struct Grid {
    pub(super) steps: Aligned<f32>,
    pub(super) offsets: Aligned<f32>,
}

impl Packed {
    /// Packs a whole page. Its first `skipped` tokens are never read from here, so they take no
    /// part in the ranges.
    pub(super) fn seal(
        cpu: &Cpu,
        codec: &Arc<Codec>,
        rotation: &Rotation,
        exact: &Exact,
        skipped: usize,
    ) -> Self {
        let heads = codec.shape.heads;
        let kernels = cpu.kernels();
        let is_fixed = matches!(codec.ranges, Ranges::Fixed { .. });
        let (factor, unit) = if is_fixed { (exact.unit(), 1.0) } else { (1.0, exact.unit()) };
        let mut words = Aligned::zeroed(heads * codec.words_per_head());
        let sealed =
            cpu.pool.map(words.chunks_mut(codec.words_per_head()).enumerate(), |(head, words)| {
                let mut matrix = Aligned::zeroed(codec.depth * codec.width);
                exact.widen(kernels, head, factor, &mut matrix);
                blank_out(codec, &mut matrix, skipped);
                let mut bounds = find_bounds(kernels, codec, &matrix, false);
                let mut is_rotated = false;
                if codec.rotates {
                    let mut turned = matrix.clone();
                    rotation.apply(kernels, &mut turned);
                    let turned_bounds = find_bounds(kernels, codec, &turned, true);
                    // Values with a common offset are narrower as they are.
                    if noise(&turned_bounds) < noise(&bounds) {
                        (matrix, bounds, is_rotated) = (turned, turned_bounds, true);
                    }
                }
                let mut grid = Grid::new(codec.groups());
                dispatch!(kernels, |simd| {
                    grid.fill(simd, codec, &bounds);
                    encode(simd, codec, &matrix, &mut grid, words.as_chunks_mut().0);
                });
                bounds.extend(codec.rotates.then_some(f16::from(u8::from(is_rotated))));
                bounds
            });
        Self { codec: codec.clone(), words, bounds: sealed.concat().into(), unit }
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.words) + size_of_val(&*self.bounds)
    }

    #[inline(always)]
    pub(super) fn head(&self, head: usize) -> PackedHead<'_> {
        let (words, bounds) = (self.codec.words_per_head(), self.codec.bounds_per_head());
        PackedHead {
            page: self,
            words: self.words[head * words..][..words].as_chunks().0,
            bounds: &self.bounds[head * bounds..][..bounds],
        }
    }
}

impl PackedHead<'_> {
    #[inline]
    pub(super) fn is_rotated(self) -> bool {
        self.page.codec.rotates && self.bounds.last().is_some_and(|flag| flag.to_bits() != 0)
    }

    /// Writes the head's matrix, still rotated if it was stored so.
    pub(super) fn decode(self, kernels: Kernels, grid: &mut Grid, matrix: &mut [f32]) {
        let (codec, unit) = (&*self.page.codec, self.page.unit);
        dispatch!(kernels, |simd| {
            grid.fill(simd, codec, self.bounds);
            match codec.bits {
                4 => self.decode_words::<_, 4>(simd, grid, matrix),
                _ => self.decode_words::<_, 8>(simd, grid, matrix),
            }
            if unit != 1.0 {
                for value in &mut matrix[..codec.depth * codec.width] {
                    *value = (*value * unit).clamp(f32::MIN, f32::MAX);
                }
            }
        });
    }

    #[inline(always)]
    fn decode_words<S: Simd, const BITS: usize>(self, simd: S, grid: &Grid, matrix: &mut [f32]) {
        let codec = &*self.page.codec;
        let fields = 32 / BITS;
        let vectors = codec.width / LANES;
        let steps = &*grid.steps;
        let offsets = &*grid.offsets;
        let bands = matrix.as_chunks_mut::<LANES>().0.chunks_exact_mut(fields * vectors);
        for (band, (rows, words)) in bands.zip(self.words.chunks_exact(vectors)).enumerate() {
            if codec.by_rows {
                let (steps, offsets) =
                    (&steps[band * fields..][..fields], &offsets[band * fields..][..fields]);
                let mut grid = [(simd.splat(0.0), simd.splat(0.0)); 8];
                for field in 0..fields {
                    let step = steps[field] * field_weight::<BITS>(field);
                    grid[field] = (simd.splat(step), simd.splat(offsets[field]));
                }
                for (vector, word) in words.iter().enumerate() {
                    for (field, (step, offset)) in grid.into_iter().enumerate().take(fields) {
                        let code = load_field::<S, BITS>(simd, word, field);
                        rows[field * vectors + vector] = code.mul_add(step, offset).to_array();
                    }
                }
                continue;
            }
            let columns = steps.as_chunks().0.iter().zip(offsets.as_chunks().0);
            for (vector, (word, (step, offset))) in words.iter().zip(columns).enumerate() {
                for field in 0..fields {
                    let step = simd.load(step) * simd.splat(field_weight::<BITS>(field));
                    let code = load_field::<S, BITS>(simd, word, field);
                    rows[field * vectors + vector] =
                        code.mul_add(step, simd.load(offset)).to_array();
                }
            }
        }
    }
}

/// One code of each word, divided by [`field_weight`]. Leaving it where it lies saves a shift.
#[inline(always)]
pub(super) fn load_field<S: Simd, const BITS: usize>(
    simd: S,
    words: &[i32; LANES],
    field: usize,
) -> S::F32 {
    let words = simd.load_ints(words);
    let place = field * BITS;
    if place + BITS == 32 {
        return words.shift_right(place as u32).to_floats();
    }
    (words & simd.splat_int(((1 << BITS) - 1) << place)).to_floats()
}

#[inline(always)]
pub(super) const fn field_weight<const BITS: usize>(field: usize) -> f32 {
    let place = field * BITS;
    if place + BITS == 32 { 1.0 } else { f32::from_bits((127 - place as u32) << 23) }
}

impl Grid {
    pub(super) fn new(groups: usize) -> Self {
        Self { steps: Aligned::zeroed(groups), offsets: Aligned::zeroed(groups) }
    }

    #[inline(always)]
    pub(super) fn fill<S: Simd>(&mut self, simd: S, codec: &Codec, bounds: &[f16]) {
        let (steps, offsets) =
            (&mut self.steps[..codec.groups()], &mut self.offsets[..codec.groups()]);
        let (count, symmetric) = match &codec.ranges {
            Ranges::Fixed { steps: given, offsets: lowest } => {
                steps.copy_from_slice(given);
                return offsets.copy_from_slice(lowest);
            }
            &Ranges::Stored { count, symmetric } => (count, symmetric),
        };
        let highs = &bounds[..count];
        let lows = &bounds[if symmetric { 0 } else { count }..][..count];
        let sign = if symmetric { -1.0 } else { 1.0 };
        let share = 1.0 / codec.top_code;
        if count == 1 {
            let low = sign * lows[0].to_f32();
            steps.fill((highs[0].to_f32() - low) * share);
            return offsets.fill(low);
        }
        let targets = steps.as_chunks_mut().0.iter_mut().zip(offsets.as_chunks_mut().0);
        for ((step, offset), (high, low)) in
            targets.zip(highs.as_chunks().0.iter().zip(lows.as_chunks().0))
        {
            let low = simd.load_f16(low) * simd.splat(sign);
            *step = ((simd.load_f16(high) - low) * simd.splat(share)).to_array();
            *offset = low.to_array();
        }
    }
}

/// Replaces the first `tokens` with the one after them, or with zeros if there is none.
fn blank_out(codec: &Codec, matrix: &mut [f32], tokens: usize) {
    match (tokens, codec.side) {
        (0, _) => {}
        (PAGE_TOKENS.., _) => matrix.fill(0.0),
        (_, Side::Keys) => matrix.chunks_mut(PAGE_TOKENS).for_each(|row| {
            let stand_in = row[tokens];
            row[..tokens].fill(stand_in);
        }),
        (_, Side::Values) => {
            let (blanked, rest) = matrix.split_at_mut(tokens * codec.width);
            blanked.chunks_mut(codec.width).for_each(|row| row.copy_from_slice(&rest[..row.len()]));
        }
    }
}

/// A head's bounds as [`Ranges::Stored`] lays them out. They are the extremes: clipping lowers the
/// squared error but raises a model's KL.
fn find_bounds(kernels: Kernels, codec: &Codec, matrix: &[f32], is_rotated: bool) -> Vec<f16> {
    let Ranges::Stored { count, symmetric } = codec.ranges else { return vec![] };
    let (mut highs, mut lows) = (vec![f32::MIN; codec.groups()], vec![f32::MAX; codec.groups()]);
    // The channels that fill the last vector hold zeros, which must not widen a range.
    let (depth, width) = match codec.side {
        Side::Keys => (codec.shape.head_size, codec.width),
        Side::Values if is_rotated => (codec.depth, codec.width),
        Side::Values => (codec.depth, codec.shape.head_size),
    };
    dispatch!(kernels, |simd| {
        for (index, row) in matrix.chunks(codec.width).take(depth).enumerate() {
            if !codec.by_rows {
                for ((high, low), &value) in highs.iter_mut().zip(&mut lows).zip(row) {
                    (*high, *low) = (high.max(value), low.min(value));
                }
                continue;
            }
            let (body, tail) = row[..width].as_chunks();
            let (mut high, mut low) = (simd.splat(row[0]), simd.splat(row[0]));
            for values in body {
                (high, low) = (high.max(simd.load(values)), low.min(simd.load(values)));
            }
            highs[index] = tail.iter().copied().fold(high.largest(), f32::max);
            lows[index] = tail.iter().copied().fold(-(simd.splat(0.0) - low).largest(), f32::min);
        }
    });
    if count == 1 {
        highs = vec![highs.into_iter().fold(f32::MIN, f32::max)];
        lows = vec![lows.into_iter().fold(f32::MAX, f32::min)];
    } else if codec.by_rows {
        highs[depth..].fill(0.0);
        lows[depth..].fill(0.0);
    }
    if symmetric {
        highs.iter_mut().zip(lows.drain(..)).for_each(|(high, low)| *high = high.max(-low));
    }
    highs.into_iter().chain(lows).map(f16::from_f32).collect()
}

/// What the squared error of asymmetric bounds is proportional to. It is not finite if a rotation
/// has left the range of `f16`.
fn noise(bounds: &[f16]) -> f32 {
    let (highs, lows) = bounds.split_at(bounds.len() / 2);
    highs.iter().zip(lows).map(|(high, low)| (high.to_f32() - low.to_f32()).powi(2)).sum()
}

/// Fills zeroed `words`, and leaves the grid with the inverses of its steps.
#[inline(always)]
fn encode<S: Simd>(
    simd: S,
    codec: &Codec,
    matrix: &[f32],
    grid: &mut Grid,
    words: &mut [[i32; LANES]],
) {
    for step in grid.steps.iter_mut() {
        *step = if *step > 0.0 { 1.0 / *step } else { 0.0 };
    }
    let (fields, vectors) = (32 / codec.bits as usize, codec.width / LANES);
    let (inverses, offsets) = (&*grid.steps, &*grid.offsets);
    for (row, values) in matrix.as_chunks().0.chunks(vectors).enumerate() {
        let words = &mut words[(row >> fields.ilog2()) * vectors..];
        let place = row as u32 * codec.bits % 32;
        for (vector, (word, values)) in words.iter_mut().zip(values).enumerate() {
            let (inverse, offset) = if codec.by_rows {
                (simd.splat(inverses[row]), simd.splat(offsets[row]))
            } else {
                (
                    simd.load(&inverses.as_chunks().0[vector]),
                    simd.load(&offsets.as_chunks().0[vector]),
                )
            };
            let level = ((simd.load(values) - offset) * inverse).max(simd.splat(0.0));
            let code = (level.min(simd.splat(codec.top_code)) + simd.splat(0.5)).truncate();
            *word = (simd.load_ints(word) | code.shift_left(place)).to_array();
        }
    }
}

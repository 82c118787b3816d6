//! Copies between a strided tensor and row-major order, in squares of 16 × 16 where it can.

use super::strides::{Runs, Strides};
use crate::cpu::simd::{FloatVector, LANES, Simd};
use crate::optim::weights::Weight;
use std::ops::Range;

/// What a row-major buffer has beyond its values, so that short runs move as whole vectors.
pub(super) const SLACK: usize = LANES;

/// Copies the values at `range` to `packed`, which has [`SLACK`].
#[inline(always)]
pub(super) fn gather<S: Simd, T: Weight>(
    simd: S,
    strides: &Strides,
    range: Range<usize>,
    values: &[T],
    packed: &mut [T],
) {
    for runs in strides.runs(range) {
        if !has_squares(&runs) {
            runs.for_each(|place, index| packed[index] = values[place]);
            continue;
        }
        let width = runs.len.min(LANES);
        for left in starts(runs.len) {
            for top in starts(runs.count) {
                let source = runs.place + left * runs.stride + top;
                prefetch_next(simd, values, &runs, source);
                let mut square = [simd.splat(0.0); LANES];
                for (column, lanes) in square.iter_mut().enumerate() {
                    *lanes = load(simd, values, source + column.min(width - 1) * runs.stride);
                }
                // A short run spills into the next, which is written after it.
                for (row, &lanes) in S::F32::transpose(square).iter().enumerate() {
                    store::<S, T>(packed, runs.index + (top + row) * runs.len + left, lanes);
                }
            }
        }
    }
}

/// The inverse of [`gather`].
#[inline(always)]
pub(super) fn scatter<S: Simd, T: Weight>(
    simd: S,
    strides: &Strides,
    range: Range<usize>,
    packed: &[T],
    values: &mut [T],
) {
    for runs in strides.runs(range) {
        if !has_squares(&runs) {
            runs.for_each(|place, index| values[place] = packed[index]);
            continue;
        }
        for left in starts(runs.len) {
            for top in starts(runs.count) {
                let mut square = [simd.splat(0.0); LANES];
                for (row, lanes) in square.iter_mut().enumerate() {
                    *lanes = load(simd, packed, runs.index + (top + row) * runs.len + left);
                }
                for (column, &lanes) in S::F32::transpose(square).iter().enumerate() {
                    if column < runs.len {
                        store::<S, T>(
                            values,
                            runs.place + (left + column) * runs.stride + top,
                            lanes,
                        );
                    }
                }
            }
        }
    }
}

fn has_squares(runs: &Runs) -> bool {
    runs.gap == 1 && runs.count >= LANES
}

/// Where the squares along a side start. The last overlaps its neighbour rather than stick out.
#[inline(always)]
fn starts(side: usize) -> impl Iterator<Item = usize> {
    (0..side).step_by(LANES).map(move |start| start.min(side.saturating_sub(LANES)))
}

/// Requests the square to the right, since no hardware prefetcher follows strides across pages.
#[inline(always)]
fn prefetch_next<S: Simd, T>(simd: S, values: &[T], runs: &Runs, source: usize) {
    if runs.len <= LANES {
        return;
    }
    for column in LANES..2 * LANES {
        let place = source + column * runs.stride + LANES - 1;
        simd.prefetch(values.as_ptr().addr().wrapping_add(place * size_of::<T>()));
    }
}

#[inline(always)]
fn load<S: Simd, T: Weight>(simd: S, values: &[T], start: usize) -> S::F32 {
    T::load(simd, &values[start..start + LANES].as_chunks().0[0])
}

#[inline(always)]
fn store<S: Simd, T: Weight>(values: &mut [T], start: usize, lanes: S::F32) {
    values[start..start + LANES].copy_from_slice(&T::restore::<S>(lanes));
}

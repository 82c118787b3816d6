//! Copies between a strided tensor and row-major order, in squares of 16 × 16 where it can.
#![allow(unsafe_code)]

use super::span::pieces;
use super::strides::{Runs, Strides};
use crate::cpu::simd::{FloatVector, LANES, Simd};
use crate::optim::weights::Weight;
use std::marker::PhantomData;
use std::ops::Range;

/// What a row-major buffer has beyond its values, so that short runs move as whole vectors.
pub(super) const SLACK: usize = LANES;

/// Exclusive access to a row-major range of a strided tensor. Such ranges interleave in memory.
pub(super) struct Share<'a, T> {
    values: *mut [T],
    strides: &'a Strides,
    range: Range<usize>,
    tensor: PhantomData<&'a mut [T]>,
}

// SAFETY: like a mutable slice, a share is the only way to its values.
unsafe impl<T: Send> Send for Share<'_, T> {}

impl<'a, T: Weight> Share<'a, T> {
    /// Cuts a tensor of `len` values into shares of `size`.
    pub(super) fn split(
        values: &'a mut [T],
        strides: &'a Strides,
        len: usize,
        size: usize,
    ) -> Vec<Self> {
        assert!(!strides.repeats() && strides.holds(len));
        let values = std::ptr::from_mut(values);
        let share = |range| Self { values, strides, range, tensor: PhantomData };
        pieces(0..len, size).map(share).collect()
    }

    /// Copies the values to `packed`, which has [`SLACK`].
    #[inline(always)]
    pub(super) fn gather<S: Simd>(&self, simd: S, packed: &mut [T]) {
        // SAFETY: no other share has a place of this range.
        unsafe { gather_from(simd, self.strides, self.range.clone(), self.values, packed) }
    }

    /// The inverse of [`gather`](Self::gather).
    #[inline(always)]
    pub(super) fn scatter<S: Simd>(&mut self, simd: S, packed: &[T]) {
        for runs in self.strides.runs(self.range.clone()) {
            if !has_squares(&runs) {
                // SAFETY: the place is one of this share's.
                runs.for_each(|place, index| unsafe { write(self.values, place, [packed[index]]) });
                continue;
            }
            for left in starts(runs.len) {
                for top in starts(runs.count) {
                    let target = runs.place + left * runs.stride + top;
                    prefetch_next(simd, self.values, &runs, target);
                    let mut square = [simd.splat(0.0); LANES];
                    for (row, lanes) in square.iter_mut().enumerate() {
                        let start = runs.index + (top + row) * runs.len + left;
                        *lanes = T::load(simd, &packed[start..start + LANES].as_chunks().0[0]);
                    }
                    for (column, &lanes) in S::F32::transpose(square).iter().enumerate() {
                        if column < runs.len {
                            let place = target + column * runs.stride;
                            // SAFETY: a square lies within the runs, which are this share's.
                            unsafe { write(self.values, place, T::restore::<S>(lanes)) };
                        }
                    }
                }
            }
        }
    }
}

/// Copies the values at `range` to `packed`, which has [`SLACK`].
#[inline(always)]
pub(super) fn gather<S: Simd, T: Weight>(
    simd: S,
    strides: &Strides,
    range: Range<usize>,
    values: &[T],
    packed: &mut [T],
) {
    // SAFETY: all values are borrowed, so nothing writes them.
    unsafe { gather_from(simd, strides, range, values, packed) }
}

/// # Safety
/// `values` must be live, and nothing may write the places of `range` meanwhile.
#[inline(always)]
unsafe fn gather_from<S: Simd, T: Weight>(
    simd: S,
    strides: &Strides,
    range: Range<usize>,
    values: *const [T],
    packed: &mut [T],
) {
    for runs in strides.runs(range) {
        if !has_squares(&runs) {
            // SAFETY: the place is one of the range's.
            runs.for_each(|place, index| [packed[index]] = unsafe { read(values, place) });
            continue;
        }
        let width = runs.len.min(LANES);
        for left in starts(runs.len) {
            for top in starts(runs.count) {
                let source = runs.place + left * runs.stride + top;
                prefetch_next(simd, values, &runs, source);
                let mut square = [simd.splat(0.0); LANES];
                for (column, lanes) in square.iter_mut().enumerate() {
                    let place = source + column.min(width - 1) * runs.stride;
                    // SAFETY: a square lies within the runs, which are the range's.
                    *lanes = T::load(simd, &unsafe { read(values, place) });
                }
                // A short run spills into the next, which is written after it.
                for (row, &lanes) in S::F32::transpose(square).iter().enumerate() {
                    let start = runs.index + (top + row) * runs.len + left;
                    packed[start..start + LANES].copy_from_slice(&T::restore::<S>(lanes));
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
fn prefetch_next<S: Simd, T>(simd: S, values: *const [T], runs: &Runs, source: usize) {
    if runs.len <= LANES {
        return;
    }
    for column in LANES..2 * LANES {
        let place = source + column * runs.stride + LANES - 1;
        simd.prefetch(values.addr().wrapping_add(place * size_of::<T>()));
    }
}

/// # Safety
/// `values` must be live, and nothing may write these places meanwhile.
#[inline(always)]
unsafe fn read<T, const COUNT: usize>(values: *const [T], start: usize) -> [T; COUNT] {
    assert!(COUNT <= values.len() && start <= values.len() - COUNT);
    // SAFETY: the places lie inside the slice.
    unsafe { values.cast::<T>().add(start).cast::<[T; COUNT]>().read() }
}

/// # Safety
/// `values` must be live, and nothing may read or write these places meanwhile.
#[inline(always)]
unsafe fn write<T, const COUNT: usize>(values: *mut [T], start: usize, new: [T; COUNT]) {
    assert!(COUNT <= values.len() && start <= values.len() - COUNT);
    // SAFETY: the places lie inside the slice.
    unsafe { values.cast::<T>().add(start).cast::<[T; COUNT]>().write(new) }
}

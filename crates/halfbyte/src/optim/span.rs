//! The pieces in which a parameter is processed.

use crate::cpu::simd::{FloatVector, LANES, Number, Simd};
use crate::format::float::Float;
use std::ops::Range;

/// Several buffers of this many values fit in L1.
const SPAN_VALUES: usize = 2048;
const SPANS_PER_TASK: usize = 16;

/// How a parameter is cut up. It depends on nothing but the block size, since sums and random
/// numbers follow the cuts.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cuts {
    pub(super) len: usize,
    block: usize,
    pub(super) span: usize,
    pub(super) task: usize,
}

impl Cuts {
    pub(super) fn new(len: usize, block: usize) -> Self {
        let span = SPAN_VALUES.next_multiple_of(block);
        Self { len, block, span, task: span * SPANS_PER_TASK }
    }

    /// The length of a span of `len` values, with its last block filled up.
    #[inline(always)]
    pub(super) fn padded(self, len: usize) -> usize {
        if len == self.span { len } else { len.next_multiple_of(self.block) }
    }

    pub(super) fn tasks(self) -> impl Iterator<Item = Range<usize>> {
        pieces(0..self.len, self.task)
    }

    pub(super) fn spans(self, task: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        pieces(task, self.span)
    }
}

/// Cuts `range` wherever an index divides by `period`.
#[inline(always)]
pub(super) fn pieces(range: Range<usize>, period: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = range.start;
    let mut edge = range.start - range.start % period;
    std::iter::from_fn(move || {
        edge += period;
        let piece = start..edge.min(range.end);
        start = edge;
        (!piece.is_empty()).then_some(piece)
    })
}

pub(super) type Aligned = crate::cpu::aligned::Aligned<f32>;

/// Working memory for `N` spans.
pub(super) struct Buffers<const N: usize>([Aligned; N]);

impl<const N: usize> Buffers<N> {
    pub(super) fn new(cuts: Cuts) -> Self {
        Self(std::array::from_fn(|_| Aligned::zeroed(cuts.span)))
    }

    /// Each buffer's first `len` values.
    #[inline(always)]
    pub(super) fn get(&mut self, len: usize) -> [&mut [f32]; N] {
        self.0.each_mut().map(|buffer| &mut buffer[..len])
    }
}

/// Memory that a later stage will read. A stage that only computes requests it a vector at a time,
/// so that the memory bus never idles.
#[derive(Debug, Clone, Copy)]
pub(super) struct Lookahead {
    address: usize,
    value_bytes: usize,
}

impl Lookahead {
    pub(super) fn new<T>(values: &[T]) -> Self {
        Self { address: values.as_ptr().addr(), value_bytes: size_of::<T>() }
    }

    #[inline(always)]
    pub(super) fn skip(self, values: usize) -> Self {
        Self { address: self.address.wrapping_add(values * self.value_bytes), ..self }
    }

    #[inline(always)]
    pub(super) fn request<S: Simd>(&mut self, simd: S) {
        simd.prefetch(self.address);
        *self = self.skip(LANES);
    }
}

#[inline(always)]
pub(super) fn sum_of_squares<S: Simd, T: Float>(simd: S, values: &[T]) -> f32 {
    // Four running sums hide the latency of the additions.
    let (body, tail) = values.as_chunks::<LANES>();
    let (fours, rest) = body.as_chunks::<4>();
    let mut sums = [simd.splat(0.0); 4];
    for four in fours {
        for (sum, values) in sums.iter_mut().zip(four) {
            *sum = T::load(simd, values).fma(T::load(simd, values), *sum);
        }
    }
    for values in rest {
        sums[0] = T::load(simd, values).fma(T::load(simd, values), sums[0]);
    }
    let last: f32 = tail.iter().map(|value| value.widen() * value.widen()).sum();
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum() + last
}

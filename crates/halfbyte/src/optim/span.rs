//! The pieces in which a parameter is processed.

use crate::cpu::simd::{FloatVector, LANES, Simd, load_partial};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// Several buffers of this many values fit in L1 with room to spare.
const SPAN_VALUES: usize = 1024;
const SPANS_PER_TASK: usize = 32;

/// How a parameter is cut up. It depends on nothing but the block size, since sums and random
/// numbers follow the cuts.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cuts {
    len: usize,
    pub(super) span: usize,
    pub(super) task: usize,
}

impl Cuts {
    pub(super) fn new(len: usize, block: usize) -> Self {
        let span = SPAN_VALUES.next_multiple_of(block);
        Self { len, span, task: span * SPANS_PER_TASK }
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
    let (mut start, mut edge) = (range.start, range.start - range.start % period);
    std::iter::from_fn(move || {
        edge += period;
        let piece = start..edge.min(range.end);
        start = edge;
        (!piece.is_empty()).then_some(piece)
    })
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LANES]);

/// Working memory for `N` spans, each starting on a cache line.
pub(super) struct Buffers<const N: usize>(Vec<Line>);

impl<const N: usize> Buffers<N> {
    pub(super) fn new(cuts: Cuts) -> Self {
        Self(vec![Line::zeroed(); N * cuts.span.div_ceil(LANES)])
    }

    /// Each buffer's first `len` values.
    #[inline(always)]
    pub(super) fn get(&mut self, len: usize) -> [&mut [f32]; N] {
        let lines = self.0.len() / N;
        let mut buffers = self.0.chunks_mut(lines).map(bytemuck::cast_slice_mut);
        std::array::from_fn(|_| &mut buffers.next().unwrap_or_default()[..len])
    }
}

#[inline(always)]
pub(super) fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    // Four running sums hide the latency of the additions.
    let (body, tail) = values.as_chunks::<LANES>();
    let (fours, rest) = body.as_chunks::<4>();
    let mut sums = [simd.splat(0.0); 4];
    for four in fours {
        for (sum, values) in sums.iter_mut().zip(four) {
            *sum = *sum + simd.load(values) * simd.load(values);
        }
    }
    for values in rest {
        sums[0] = sums[0] + simd.load(values) * simd.load(values);
    }
    if !tail.is_empty() {
        let last = load_partial(simd, tail, 0.0);
        sums[1] = sums[1] + last * last;
    }
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum()
}

//! Reads a gradient of any type and layout as `f32`.

use super::span::{Buffers, Cuts, Lookahead};
use super::strides::Strides;
use crate::Cpu;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, Simd};
use crate::format::Floats;
use crate::format::float::{Float, with_floats};
use std::ops::Range;

/// The largest magnitude that a step accepts. Its square leaves room for `f32` sums.
pub(super) const MAX_GRADIENT: f64 = 1e18;

#[derive(Debug)]
pub(super) struct Gradient<'a> {
    pub(super) values: Floats<'a>,
    pub(super) strides: Strides,
}

impl Gradient<'_> {
    /// The values at `range`, in place or in `buffer`, which must be as long.
    #[inline(always)]
    pub(super) fn read<'b, S: Simd>(
        &'b self,
        simd: S,
        range: Range<usize>,
        buffer: &'b mut [f32],
    ) -> &'b [f32] {
        match (&self.strides, self.values) {
            (Strides::Contiguous, Floats::F32(values)) => return &values[range],
            (Strides::Contiguous, Floats::F16(values)) => widen(simd, &values[range], buffer),
            (Strides::Contiguous, Floats::Bf16(values)) => widen(simd, &values[range], buffer),
            _ => self.gather(range, buffer),
        }
        buffer
    }

    pub(super) fn contiguous(&self) -> Option<Floats<'_>> {
        matches!(self.strides, Strides::Contiguous).then_some(self.values)
    }

    #[inline(always)]
    pub(super) fn lookahead(&self, index: usize) -> Lookahead {
        with_floats!(self.values, |values| Lookahead::new(values).skip(index))
    }

    fn gather(&self, range: Range<usize>, buffer: &mut [f32]) {
        with_floats!(self.values, |values| {
            self.strides.for_each(range, |place, i| buffer[i] = values[place].widen());
        });
    }

    /// Whether every value is finite, and small enough both before and after it is unscaled.
    pub(super) fn is_usable(&self, cpu: &Cpu, cuts: Cuts, scale: f64) -> bool {
        let maxima = cpu.pool.map(cuts.tasks(), |task| {
            dispatch!(cpu.kernels(), |simd| {
                let mut buffers = Buffers::<1>::new(cuts);
                let mut largest = 0f32;
                for span in cuts.spans(task) {
                    let [buffer] = buffers.get(span.len());
                    let of_span = Float::max_magnitude(self.read(simd, span, buffer));
                    largest = Float::max_magnitude(&[largest, of_span]);
                }
                largest
            })
        });
        f64::from(Float::max_magnitude(&maxima)) <= MAX_GRADIENT * scale.min(1.0)
    }
}

#[inline(always)]
fn widen<S: Simd, T: Float>(simd: S, values: &[T], buffer: &mut [f32]) {
    let ((body, tail), (wide_body, wide_tail)) = (values.as_chunks(), buffer.as_chunks_mut());
    for (wide, values) in wide_body.iter_mut().zip(body) {
        *wide = T::load(simd, values).to_array();
    }
    for (wide, value) in wide_tail.iter_mut().zip(tail) {
        *wide = value.widen();
    }
}

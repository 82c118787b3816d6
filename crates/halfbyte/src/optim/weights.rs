//! Subtracts an update from weights of any type and layout.
//!
//! Sixteen-bit weights are rounded stochastically, so a step smaller than their spacing still
//! counts on average.

use super::noise::{NOISE_BITS, Noise};
use super::span::{Cuts, Lookahead};
use super::strides::Strides;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Number, Simd};
use crate::format::FloatsMut;
use crate::format::float::Float;
use half::{bf16, f16};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// What every weight of a step shares.
#[derive(Debug, Clone, Copy)]
pub(super) struct Descent {
    pub(super) decay: f32,
    pub(super) noise: Noise,
}

/// A parameter's weights, shared out among the tasks of its [`Cuts`].
pub(super) struct Weights<'a> {
    /// One per task. The tasks of a strided tensor interleave in memory, so they share one.
    parts: Vec<Mutex<FloatsMut<'a>>>,
    strides: Strides,
    task: usize,
    pub(super) descent: Descent,
    pub(super) lookahead: Lookahead,
}

impl<'a> Weights<'a> {
    pub(super) fn new(
        values: FloatsMut<'a>,
        strides: Strides,
        cuts: Cuts,
        descent: Descent,
    ) -> Self {
        let task = if matches!(strides, Strides::Contiguous) { cuts.task } else { usize::MAX };
        let (lookahead, parts) = match values {
            FloatsMut::F32(values) => share(values, task),
            FloatsMut::F16(values) => share(values, task),
            FloatsMut::Bf16(values) => share(values, task),
        };
        Self { parts, strides, task, descent, lookahead }
    }

    /// The weights of the task that starts at `index`, if they are contiguous.
    pub(super) fn of_task(&self, index: usize) -> Option<MutexGuard<'_, FloatsMut<'a>>> {
        self.is_contiguous().then(|| self.lock(index))
    }

    pub(super) fn is_contiguous(&self) -> bool {
        matches!(self.strides, Strides::Contiguous)
    }

    pub(super) fn strides(&self) -> &Strides {
        &self.strides
    }

    /// The part that holds value `index`: a task's, or all of a strided tensor.
    pub(super) fn lock(&self, index: usize) -> MutexGuard<'_, FloatsMut<'a>> {
        self.parts[index / self.task].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Decays the weights of `span` and subtracts `update` from them.
    #[inline(always)]
    pub(super) fn descend<S: Simd>(&self, simd: S, span: Range<usize>, update: &[f32]) {
        let start = span.start % self.task;
        let descent = Descent { noise: self.descent.noise.at(span.start), ..self.descent };
        match &mut *self.lock(span.start) {
            FloatsMut::F32(values) => self.descend_part(simd, values, start, update, descent),
            FloatsMut::F16(values) => self.descend_part(simd, values, start, update, descent),
            FloatsMut::Bf16(values) => self.descend_part(simd, values, start, update, descent),
        }
    }

    #[inline(always)]
    fn descend_part<S: Simd, T: Weight>(
        &self,
        simd: S,
        values: &mut [T],
        start: usize,
        update: &[f32],
        descent: Descent,
    ) {
        let range = start..start + update.len();
        if self.is_contiguous() {
            return descend(simd, &mut values[range], update, descent);
        }
        let mut gathered = vec![T::zeroed(); update.len()];
        self.strides.for_each(range.clone(), |place, i| gathered[i] = values[place]);
        descend(simd, &mut gathered, update, descent);
        self.strides.for_each(range, |place, i| values[place] = gathered[i]);
    }
}

fn share<'a, T>(values: &'a mut [T], len: usize) -> (Lookahead, Vec<Mutex<FloatsMut<'a>>>)
where
    &'a mut [T]: Into<FloatsMut<'a>>,
{
    (Lookahead::new(values), values.chunks_mut(len).map(|part| Mutex::new(part.into())).collect())
}

#[inline(always)]
fn descend<S: Simd, T: Weight>(simd: S, values: &mut [T], update: &[f32], descent: Descent) {
    let decay = simd.splat(descent.decay);
    let mut noise = descent.noise.lanes(simd, 0);
    let ((body, tail), (updates, last_updates)) = (values.as_chunks_mut(), update.as_chunks());
    for (values, update) in body.iter_mut().zip(updates) {
        *values = descend_lanes(simd, values, update, decay, noise.draw());
    }
    if !tail.is_empty() {
        let mut values = [T::zeroed(); LANES];
        let mut update = [0.0; LANES];
        values[..tail.len()].copy_from_slice(tail);
        update[..tail.len()].copy_from_slice(last_updates);
        tail.copy_from_slice(
            &descend_lanes(simd, &values, &update, decay, noise.draw())[..tail.len()],
        );
    }
}

#[inline(always)]
pub(super) fn descend_lanes<S: Simd, T: Weight>(
    simd: S,
    values: &[T; LANES],
    update: &[f32; LANES],
    decay: S::F32,
    noise: S::I32,
) -> [T; LANES] {
    let weights = T::load(simd, values);
    // A factor of 1 − decay would round a small decay away.
    T::round(simd, weights - weights.fma(decay, simd.load(update)), noise)
}

pub(super) trait Weight: Float {
    /// Rounds up with a probability that keeps the expected value.
    fn round<S: Simd>(simd: S, values: S::F32, noise: S::I32) -> [Self; LANES];

    /// The inverse of [`Float::load`].
    fn restore<S: Simd>(values: S::F32) -> [Self; LANES];

    /// The values, or none if they are of another type.
    fn of<'a>(values: &'a mut FloatsMut) -> &'a mut [Self];
}

impl Weight for f32 {
    #[inline(always)]
    fn restore<S: Simd>(values: S::F32) -> [Self; LANES] {
        values.to_array()
    }

    fn of<'a>(values: &'a mut FloatsMut) -> &'a mut [Self] {
        if let FloatsMut::F32(values) = values { values } else { &mut [] }
    }

    #[inline(always)]
    fn round<S: Simd>(_: S, values: S::F32, _: S::I32) -> [Self; LANES] {
        values.to_array()
    }
}

impl Weight for bf16 {
    #[inline(always)]
    fn restore<S: Simd>(values: S::F32) -> [Self; LANES] {
        bytemuck::cast(values.to_bits().shift_right(NOISE_BITS).to_u16())
    }

    fn of<'a>(values: &'a mut FloatsMut) -> &'a mut [Self] {
        if let FloatsMut::Bf16(values) = values { values } else { &mut [] }
    }

    #[inline(always)]
    fn round<S: Simd>(_: S, values: S::F32, noise: S::I32) -> [Self; LANES] {
        bytemuck::cast((values.to_bits() + noise).shift_right(NOISE_BITS).to_u16())
    }
}

impl Weight for f16 {
    #[inline(always)]
    fn restore<S: Simd>(values: S::F32) -> [Self; LANES] {
        values.to_f16()
    }

    fn of<'a>(values: &'a mut FloatsMut) -> &'a mut [Self] {
        if let FloatsMut::F16(values) = values { values } else { &mut [] }
    }

    #[inline(always)]
    fn round<S: Simd>(simd: S, values: S::F32, noise: S::I32) -> [Self; LANES] {
        const DROPPED_BITS: u32 = f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS;
        let magnitude = simd.splat(f16::MAX.to_f32_const()).min(values.abs());
        // Subnormals are spaced as the lowest normals are, so they are rounded among those.
        let lowest = simd.splat(f16::MIN_POSITIVE.to_f32_const());
        let lift = (magnitude.less_than(lowest) & lowest.to_bits()).as_floats();
        let bits = (magnitude + lift).to_bits() + noise.shift_right(NOISE_BITS - DROPPED_BITS);
        let rounded = (bits & simd.splat_int(-1 << DROPPED_BITS)).as_floats() - lift;
        (rounded.to_bits() | (values.to_bits() & simd.splat_int(i32::MIN))).as_floats().to_f16()
    }
}

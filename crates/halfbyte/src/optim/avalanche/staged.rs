//! The fused passes for transposed and channels-last tensors, on row-major copies of a few rows.

use super::Step;
use super::factors::Factors;
use super::fused::{self, Task};
use super::statistics::{Band, Pass};
use crate::cpu::aligned::Aligned;
use crate::cpu::dispatch;
use crate::format::{Floats, FloatsMut};
use crate::optim::momentum::Momentum;
use crate::optim::transpose::{SLACK, Share, gather};
use crate::optim::weights::Weight;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

/// So many rows of a transposed matrix fill whole cache lines, and their copy stays in the caches.
const ROWS: usize = 64;

type Part<'a> = (Range<usize>, Momentum<'a>);

/// The first pass over the rows from `top` on.
pub(super) fn measure<T: Weight>(
    pass: &Pass,
    keep: &[f32],
    top: usize,
    gradient: &[T],
    means: &mut [f32],
    band: &mut Band,
) {
    let width = keep.len();
    let mut packed = Aligned::<T>::zeroed(ROWS.min(means.len()) * width + SLACK);
    for (top, means) in (top..).step_by(ROWS).zip(means.chunks_mut(ROWS)) {
        let range = top * width..(top + means.len()) * width;
        let strides = &pass.step.gradient.strides;
        dispatch!(pass.step.cpu.kernels(), |simd| gather(
            simd,
            strides,
            range.clone(),
            gradient,
            &mut packed
        ));
        fused::measure_rows(pass, keep, top, &packed[..range.len()], means, band);
    }
}

/// The whole second pass. Returns false if the fused kernel does not apply, or needs no copies.
pub(super) fn apply(
    step: &Step,
    factors: &Factors,
    rates: &[f32],
    momentum: &mut Momentum,
) -> bool {
    let is_contiguous = step.gradient.contiguous().is_some() && step.weights.is_contiguous();
    if is_contiguous || !fused::can_apply(step, factors, momentum) {
        return false;
    }
    let gradient = step.gradient.values;
    let stage = Stage { step, factors, rates };
    // The guard must be gone before the pass starts.
    let types_match = matches!(
        (&*step.weights.lock(0), gradient),
        (FloatsMut::F32(_), Floats::F32(_))
            | (FloatsMut::F16(_), Floats::F16(_))
            | (FloatsMut::Bf16(_), Floats::Bf16(_))
    );
    match gradient {
        _ if !types_match => return false,
        Floats::F32(gradient) => stage.apply(gradient, momentum),
        Floats::F16(gradient) => stage.apply(gradient, momentum),
        Floats::Bf16(gradient) => stage.apply(gradient, momentum),
    }
    true
}

struct Stage<'a, 'b> {
    step: &'a Step<'b>,
    factors: &'a Factors,
    rates: &'a [f32],
}

impl Stage<'_, '_> {
    fn apply<T: Weight>(&self, gradient: &[T], momentum: &mut Momentum) {
        let Step { cpu, cuts, ref weights, .. } = *self.step;
        let tasks = (ROWS * self.factors.width).div_ceil(cuts.task);
        let len = cuts.len.min(tasks * cuts.task);
        let mut parts: Vec<Part> = cuts.tasks().zip(momentum.split(cuts)).collect();
        let mut strided = (!weights.is_contiguous()).then(|| weights.lock(0));
        let mut shares = strided
            .iter_mut()
            .flat_map(|values| Share::split(T::of(values), weights.strides(), cuts.len, len));
        let groups = parts.chunks_mut(tasks).map(|group| (group, shares.next()));
        let spare = Mutex::new(Vec::new());
        let spare = || spare.lock().unwrap_or_else(PoisonError::into_inner);
        cpu.pool.map(groups, |(group, share)| {
            let reused = spare().pop();
            let mut copies =
                reused.unwrap_or_else(|| [(); 2].map(|()| Aligned::zeroed(len + SLACK)));
            self.apply_group(gradient, group, share, &mut copies);
            spare().push(copies);
        });
    }

    /// Only strided weights have a share.
    fn apply_group<T: Weight>(
        &self,
        gradient: &[T],
        group: &mut [Part],
        share: Option<Share<T>>,
        copies: &mut [Aligned<T>; 2],
    ) {
        let Self { step, factors, rates } = *self;
        let [packed_gradient, packed_weights] = copies;
        let range = group[0].0.start..group[group.len() - 1].0.end;
        dispatch!(step.cpu.kernels(), |simd| {
            gather(simd, &step.gradient.strides, range.clone(), gradient, packed_gradient);
        });
        if let Some(share) = &share {
            dispatch!(step.cpu.kernels(), |simd| share.gather(simd, packed_weights));
        }
        for (task, momentum) in group {
            let within = task.start - range.start..task.end - range.start;
            let gradient = &packed_gradient[within.clone()];
            let task = Task { step, factors, rates, range: task.clone() };
            match step.weights.of_task(task.range.start) {
                Some(mut weights) => task.apply(momentum, T::of(&mut weights), gradient),
                None => task.apply(momentum, &mut packed_weights[within], gradient),
            }
        }
        if let Some(mut share) = share {
            dispatch!(step.cpu.kernels(), |simd| share.scatter(simd, packed_weights));
        }
    }
}

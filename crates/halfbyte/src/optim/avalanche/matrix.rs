//! The step of a matrix or a stack of them, in two passes. The first measures the gradient and the
//! size of the update; the second computes the update again, which spares a buffer, and applies it.

use super::factors::{Factors, keep_factors};
use super::statistics::Statistics;
use super::{Step, fused, staged};
use crate::cpu::dispatch;
use crate::cpu::simd::Simd;
use crate::optim::Outcome;
use crate::optim::momentum::Momentum;
use crate::optim::span::{Buffers, pieces, sum_of_squares};
use std::ops::Range;

/// The moving averages of some matrices of one size, one matrix after another.
pub(super) struct Stack<'a> {
    pub(super) height: usize,
    pub(super) width: usize,
    pub(super) rows: &'a mut [f32],
    pub(super) columns: &'a mut [f32],
}

pub(super) fn step(step: &Step, mut momentum: Momentum, stack: Stack) -> Outcome {
    let &Step { cpu, cuts, .. } = step;
    let keep = keep_factors(step, stack.columns);
    let Some(fresh) = Statistics::measure(step, &momentum, &keep, &stack) else {
        return Outcome::BadGradient;
    };
    let factors = Factors::advance(step, fresh, keep, stack);
    let rates = clipped_rates(step, &factors, &momentum);
    if staged::apply(step, &factors, &rates, &mut momentum) {
        return Outcome::Stepped;
    }
    cpu.pool.map(cuts.tasks().zip(momentum.split(cuts)), |(task, mut momentum)| {
        if fused::apply(step, &factors, &rates, &mut momentum, task.clone()) {
            return;
        }
        let mut buffers = Buffers::new(cuts);
        dispatch!(cpu.kernels(), |simd| {
            for span in cuts.spans(task.clone()) {
                let start = span.start - task.start;
                let len = span.len();
                let [gradient, stored, update] = buffers.get(cuts.padded(len));
                let gradient = step.gradient.read(simd, span.clone(), &mut gradient[..len]);
                momentum.decode(simd, start, stored, step.gradient.lookahead(span.end));
                factors.update(&step.terms, &rates, span.clone(), gradient, stored, update);
                step.finish(simd, &mut momentum, start, span, stored, update);
            }
        });
    });
    Outcome::Stepped
}

/// Each matrix's factor on its update: the learning rate over max(1, RMS).
fn clipped_rates(step: &Step, factors: &Factors, momentum: &Momentum) -> Vec<f32> {
    let Step { terms, settings, .. } = step;
    let rms = |energy: &f64| (energy / (factors.height * factors.width) as f64).sqrt();
    let rate = |energy| (settings.lr / rms(energy).max(terms.momentum_correction)) as f32;
    // `eps` only shrinks updates, so it matters only if they would be clipped without it.
    let is_unclipped =
        factors.energies.iter().all(|energy| rms(energy) <= terms.momentum_correction);
    let is_finite = factors.energies.iter().all(|energy| energy.is_finite());
    if is_unclipped || is_finite && !factors.are_damped(terms) {
        return factors.energies.iter().map(rate).collect();
    }
    damped_energies(step, factors, momentum).iter().map(rate).collect()
}

/// Each matrix's sum of squared updates, from a pass of its own.
fn damped_energies(step: &Step, factors: &Factors, momentum: &Momentum) -> Vec<f64> {
    let &Step { cpu, cuts, .. } = step;
    let mut totals = vec![0.0; factors.energies.len()];
    let partial_sums = cpu.pool.map(cuts.tasks(), |task| {
        dispatch!(cpu.kernels(), |simd| task_energies(simd, step, factors, momentum, task))
    });
    for (task, sums) in cuts.tasks().zip(partial_sums) {
        let first = task.start / (factors.height * factors.width);
        totals[first..].iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
    }
    totals
}

/// The share of `task` in the energy of each matrix that it touches.
#[inline(always)]
fn task_energies<S: Simd>(
    simd: S,
    step: &Step,
    factors: &Factors,
    momentum: &Momentum,
    task: Range<usize>,
) -> Vec<f64> {
    let size = factors.height * factors.width;
    let mut buffers = Buffers::new(step.cuts);
    let first = task.start / size;
    let mut sums = vec![0.0; task.end.div_ceil(size) - first];
    let ones = vec![1.0; factors.energies.len()];
    for span in step.cuts.spans(task) {
        let [gradient, stored, update] = buffers.get(step.cuts.padded(span.len()));
        let gradient = step.gradient.read(simd, span.clone(), &mut gradient[..span.len()]);
        momentum.decode(simd, span.start, stored, step.gradient.lookahead(span.end));
        factors.update(&step.terms, &ones, span.clone(), gradient, stored, update);
        for piece in pieces(span.clone(), size) {
            let part = &update[piece.start - span.start..piece.end - span.start];
            sums[piece.start / size - first] += f64::from(sum_of_squares(simd, part));
        }
    }
    sums
}

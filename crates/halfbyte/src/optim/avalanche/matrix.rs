//! The step of a matrix or a stack of them, in three passes: the gradient's statistics, the size of
//! the update, and the update itself. Computing the update twice spares a buffer for it.

use super::statistics::Statistics;
use super::{Rule, Step, Terms, root};
use crate::cpu::dispatch;
use crate::cpu::simd::Simd;
use crate::optim::Outcome;
use crate::optim::momentum::Momentum;
use crate::optim::span::{Buffers, pieces, sum_of_squares};
use std::ops::Range;

/// Per-row and per-column factors for all matrices of a stack. 1/√v̂ is `rows[i] · columns[j]`.
struct Factors {
    height: usize,
    width: usize,
    rows: Vec<f32>,
    columns: Vec<f32>,
    /// Turns a column's stored momentum into its share of the new momentum.
    keep: Vec<f32>,
    /// Whether the momentum is stored times `columns`.
    is_scaled: bool,
}

pub(super) fn step(
    step: &Step,
    mut momentum: Momentum,
    (height, width): (usize, usize),
    rows: &mut [f32],
    columns: &mut [f32],
) -> Outcome {
    let &Step { cpu, cuts, .. } = step;
    let Some(fresh) = Statistics::measure(step, rows.len() / height, (height, width)) else {
        return Outcome::BadGradient;
    };
    let factors = Factors::advance(step, fresh, (height, width), rows, columns);
    let rates = clipped_rates(step, &factors, &momentum);
    cpu.pool.map(cuts.tasks().zip(momentum.split(cuts)), |(task, mut momentum)| {
        let mut buffers = Buffers::new(cuts);
        dispatch!(cpu.kernels(), |simd| {
            for span in cuts.spans(task.clone()) {
                let (start, len) = (span.start - task.start, span.len());
                let [gradient, stored, update] = buffers.get(len.next_multiple_of(momentum.block));
                let gradient = step.gradient.read(simd, span.clone(), &mut gradient[..len]);
                momentum.decode(simd, start, stored);
                factors.update::<true>(&step.terms, span.clone(), &rates, gradient, stored, update);
                stored[len..].fill(0.0);
                momentum.encode(simd, start, stored, step.noise.map(|noise| noise.at(span.start)));
                step.weights.descend(simd, span, &update[..len]);
            }
        });
    });
    Outcome::Stepped
}

/// Each matrix's factor on its update: the learning rate over max(1, RMS).
fn clipped_rates(step: &Step, factors: &Factors, momentum: &Momentum) -> Vec<f32> {
    let &Step { cpu, cuts, terms, settings, .. } = step;
    let (size, count) = (factors.height * factors.width, factors.rows.len() / factors.height);
    let mut totals = vec![0.0; count];
    let partial_sums = cpu.pool.map(cuts.tasks(), |task| {
        dispatch!(cpu.kernels(), |simd| sum_task(simd, step, factors, momentum, task))
    });
    for (task, sums) in cuts.tasks().zip(partial_sums) {
        totals[task.start / size..].iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
    }
    let rate =
        |total: f64| settings.lr / (total / size as f64).sqrt().max(terms.momentum_correction);
    totals.into_iter().map(|total| rate(total) as f32).collect()
}

/// The sum of the squared updates in each matrix that `task` touches.
#[inline(always)]
fn sum_task<S: Simd>(
    simd: S,
    step: &Step,
    factors: &Factors,
    momentum: &Momentum,
    task: Range<usize>,
) -> Vec<f64> {
    let size = factors.height * factors.width;
    let (mut buffers, first) = (Buffers::new(step.cuts), task.start / size);
    let mut sums = vec![0.0; task.end.div_ceil(size) - first];
    for span in step.cuts.spans(task) {
        let [gradient, stored, update] = buffers.get(span.len().next_multiple_of(momentum.block));
        let gradient = step.gradient.read(simd, span.clone(), &mut gradient[..span.len()]);
        momentum.decode(simd, span.start, stored);
        factors.update::<false>(&step.terms, span.clone(), &[], gradient, stored, update);
        for piece in pieces(span.clone(), size) {
            let own = &update[piece.start - span.start..piece.end - span.start];
            sums[piece.start / size - first] += f64::from(sum_of_squares(simd, own));
        }
    }
    sums
}

impl Factors {
    /// Adds the `fresh` statistics to the moving averages `rows` and `columns`.
    fn advance(
        step: &Step,
        mut fresh: Statistics,
        (height, width): (usize, usize),
        rows: &mut [f32],
        columns: &mut [f32],
    ) -> Self {
        let Step { terms, settings, .. } = step;
        let is_scaled = settings.rule == Rule::Corrected;
        let (decay, gain) = (settings.betas.1 as f32, (1.0 - settings.betas.1) as f32);
        let mean =
            |values: &[f32]| values.iter().copied().map(f64::from).sum::<f64>() / height as f64;
        let keep =
            columns.iter().map(|&c| terms.keep * if is_scaled { root(c) } else { 1.0 }).collect();
        for (average, fresh) in columns.iter_mut().zip(&mut fresh.columns) {
            *average = decay * *average + gain * *fresh;
            *fresh = 1.0 / root(*average);
        }
        for (averages, fresh) in rows.chunks_mut(height).zip(fresh.rows.chunks_mut(height)) {
            averages
                .iter_mut()
                .zip(&*fresh)
                .for_each(|(average, fresh)| *average = decay * *average + gain * fresh);
            let divisor = if is_scaled { mean(averages) } else { mean(fresh).max(settings.eps) };
            for (factor, &average) in fresh.iter_mut().zip(&*averages) {
                // `min` also turns the NaN of an all-zero matrix into "no variance".
                let exact = (divisor * terms.variance_correction / f64::from(average)).sqrt();
                *factor = (exact as f32).min(f32::MAX);
            }
        }
        Self { height, width, rows: fresh.rows, columns: fresh.columns, keep, is_scaled }
    }

    /// Computes the update of `span` before bias correction. If `FINAL`, multiplies it by its
    /// matrix's rate and advances `stored`.
    #[inline(always)]
    fn update<const FINAL: bool>(
        &self,
        terms: &Terms,
        span: Range<usize>,
        rates: &[f32],
        gradient: &[f32],
        stored: &mut [f32],
        update: &mut [f32],
    ) {
        let first_row = span.start / self.width;
        for (row, piece) in (first_row..).zip(pieces(span.clone(), self.width)) {
            let matrix = if self.rows.len() == self.height { 0 } else { row / self.height };
            let column = matrix * self.width + piece.start - row * self.width;
            let (own, columns) =
                (piece.start - span.start..piece.end - span.start, column..column + piece.len());
            let run = Run {
                row: self.rows[row],
                rate: if FINAL { rates[matrix] } else { 1.0 },
                is_scaled: self.is_scaled,
                columns: &self.columns[columns.clone()],
                keep: &self.keep[columns],
                gradient: &gradient[own.clone()],
            };
            let (stored, update) = (&mut stored[own.clone()], &mut update[own]);
            if terms.eps > 0.0 {
                run.update::<FINAL, true>(*terms, stored, update);
            } else {
                run.update::<FINAL, false>(*terms, stored, update);
            }
        }
    }
}

/// Consecutive values of one row.
struct Run<'a> {
    row: f32,
    rate: f32,
    is_scaled: bool,
    columns: &'a [f32],
    keep: &'a [f32],
    gradient: &'a [f32],
}

impl Run<'_> {
    #[inline(always)]
    fn update<const FINAL: bool, const ADDS_EPS: bool>(
        &self,
        terms: Terms,
        stored: &mut [f32],
        update: &mut [f32],
    ) {
        let inputs = self.gradient.iter().zip(self.columns.iter().zip(self.keep));
        for ((stored, update), (g, (column, keep))) in stored.iter_mut().zip(update).zip(inputs) {
            let m = keep * *stored + terms.gain * g;
            *update = m * terms.damp::<ADDS_EPS>(self.row * column);
            if FINAL {
                *update *= self.rate;
                *stored = if self.is_scaled { m * column } else { m };
            }
        }
    }
}

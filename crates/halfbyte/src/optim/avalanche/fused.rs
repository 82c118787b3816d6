//! Both passes over a matrix with their stages joined, which keeps values in registers and the
//! memory bus busy. This serves the usual case: the default momentum, and rows of whole blocks that
//! lie in order. It gives the same bits as the general form, which the scalar kernels always take.

use super::factors::Factors;
use super::statistics::{Band, Pass};
use super::{Rule, Step};
use crate::cpu::simd::{FloatVector, LANES, Number, Simd};
use crate::cpu::{InstructionSet, dispatch};
use crate::format::float::{Float, with_floats};
use crate::format::{Floats, FloatsMut};
use crate::optim::momentum::{DEFAULT_BLOCK, Momentum};
use crate::optim::span::{Aligned, sum_of_squares};
use crate::optim::weights::{Weight, descend_lanes};
use std::ops::Range;

/// How far ahead of their use values are requested from memory.
const AHEAD: usize = 1024;

fn usual_gradient<'a>(step: &'a Step, momentum: &Momentum, width: usize) -> Option<Floats<'a>> {
    let has_vectors = step.cpu.kernels().0 != InstructionSet::Scalar;
    let is_usual = has_vectors && momentum.is_plain() && width.is_multiple_of(DEFAULT_BLOCK);
    step.gradient.contiguous().filter(|_| is_usual)
}

#[inline(always)]
fn blocks<T>(values: &[T]) -> &[[[T; LANES]; 2]] {
    values.as_chunks().0.as_chunks().0
}

#[inline(always)]
fn blocks_mut<T>(values: &mut [T]) -> &mut [[[T; LANES]; 2]] {
    values.as_chunks_mut().0.as_chunks_mut().0
}

/// The first pass over the rows from `top` on. Returns false if this is not the usual case.
pub(super) fn measure(
    pass: &Pass,
    keep: &[f32],
    top: usize,
    means: &mut [f32],
    band: &mut Band,
) -> bool {
    let Some(gradient) = usual_gradient(pass.step, pass.momentum, keep.len()) else { return false };
    with_floats!(gradient, |gradient| dispatch!(pass.step.cpu.kernels(), |simd| {
        let (width, end) = (keep.len(), top + means.len());
        let rows = gradient[top * width..].chunks(width);
        let mut next = pass.row(top, sum_of_squares(simd, &gradient[top * width..][..width]));
        for ((row, mean), values) in (top..).zip(&mut *means).zip(rows) {
            let factor;
            (*mean, factor) = next;
            // Started a row early, the factor's root and division finish while this row is added.
            if row + 1 < end {
                next = pass
                    .row(row + 1, sum_of_squares(simd, &gradient[(row + 1) * width..][..width]));
            }
            add_row(simd, pass, keep, row * width, values, factor, band);
        }
    }));
    true
}

#[inline(always)]
fn add_row<S: Simd, T: Float>(
    simd: S,
    pass: &Pass,
    keep: &[f32],
    start: usize,
    gradient: &[T],
    factor: f32,
    band: &mut Band,
) {
    let (gain, factor) = (simd.splat(pass.step.terms.gain), simd.splat(factor));
    let mut ahead = pass.step.gradient.lookahead(start + 2 * keep.len() + AHEAD);
    let sums = blocks_mut(&mut band.squares).iter_mut().zip(blocks_mut(&mut band.energies));
    let inputs = pass.momentum.plain_blocks(start).zip(blocks(gradient).iter().zip(blocks(keep)));
    for ((squares, energies), ((words, &scale), (gradient, keep))) in sums.zip(inputs) {
        for half in 0..2 {
            ahead.request(simd);
            let (g, stored) = (
                T::load(simd, &gradient[half]),
                simd.load_levels(&words[half]) * simd.splat(scale),
            );
            let x = simd.load(&keep[half]).fma(stored, gain * g) * factor;
            squares[half] = g.fma(g, simd.load(&squares[half])).to_array();
            energies[half] = x.fma(x, simd.load(&energies[half])).to_array();
        }
    }
}

/// The second pass over one task. Returns false if this is not the usual case.
pub(super) fn apply(
    step: &Step,
    factors: &Factors,
    rates: &[f32],
    momentum: &mut Momentum,
    task: Range<usize>,
) -> bool {
    let is_usual = step.settings.rule == Rule::Corrected && step.terms.eps == 0.0;
    let gradient = usual_gradient(step, momentum, factors.width).filter(|_| is_usual);
    let (Some(gradient), Some(mut weights)) = (gradient, step.weights.of_task(task.start)) else {
        return false;
    };
    let task = Task { step, factors, rates, range: task };
    match (&mut *weights, gradient) {
        (FloatsMut::F32(weights), Floats::F32(gradient)) => task.apply(momentum, weights, gradient),
        (FloatsMut::F16(weights), Floats::F16(gradient)) => task.apply(momentum, weights, gradient),
        (FloatsMut::Bf16(weights), Floats::Bf16(gradient)) => {
            task.apply(momentum, weights, gradient)
        }
        _ => return false,
    }
    true
}

struct Task<'a, 'b> {
    step: &'a Step<'b>,
    factors: &'a Factors,
    rates: &'a [f32],
    range: Range<usize>,
}

impl Task<'_, '_> {
    /// `momentum` and `weights` are the task's own, and `gradient` is the whole.
    fn apply<T: Weight>(&self, momentum: &mut Momentum, weights: &mut [T], gradient: &[T]) {
        let (step, mut stored) = (self.step, Aligned::zeroed(self.step.cuts.span));
        dispatch!(step.cpu.kernels(), |simd| {
            let mut row = self.range.start / self.factors.width;
            for span in step.cuts.spans(self.range.clone()) {
                let (start, stored) = (span.start - self.range.start, &mut stored[..span.len()]);
                self.advance(
                    simd,
                    &mut row,
                    span.clone(),
                    momentum,
                    (&mut weights[start..], gradient),
                    stored,
                );
                let noise = step.noise.map(|noise| noise.at(span.start));
                momentum.encode(
                    simd,
                    start,
                    stored,
                    noise,
                    step.weights.lookahead.skip(span.end + AHEAD),
                );
            }
        });
    }

    /// Moves the weights of `span`, which starts in `row`, and sets `stored` to its new momentum.
    #[inline(always)]
    fn advance<S: Simd, T: Weight>(
        &self,
        simd: S,
        row: &mut usize,
        span: Range<usize>,
        momentum: &Momentum,
        (weights, gradient): (&mut [T], &[T]),
        stored: &mut [f32],
    ) {
        let (step, descent) = (self.step, self.step.weights.descent);
        let (decay, mut noise) =
            (simd.splat(descent.decay), descent.noise.at(span.start).lanes(simd));
        let (mut ahead, mut start) = (step.gradient.lookahead(span.start + AHEAD), span.start);
        while start < span.end {
            let row_end = (*row + 1) * self.factors.width;
            let (piece, offset) = (start..span.end.min(row_end), start - span.start);
            let run = self.factors.run(&step.terms, self.rates, *row, &piece);
            let constants = run.constants.splat(simd);
            let outputs = blocks_mut(&mut weights[offset..])
                .iter_mut()
                .zip(blocks_mut(&mut stored[offset..]));
            let inputs =
                momentum.plain_blocks(start - self.range.start).zip(blocks(&gradient[start..]));
            let factors = blocks(run.columns).iter().zip(blocks(run.keep));
            for (((weights, stored), ((words, &scale), gradient)), (columns, keep)) in
                outputs.zip(inputs).zip(factors)
            {
                for half in 0..2 {
                    ahead.request(simd);
                    let old = simd.load_levels(&words[half]) * simd.splat(scale);
                    let (g, column) = (T::load(simd, &gradient[half]), simd.load(&columns[half]));
                    let (m, inverse) = constants.advance(old, g, simd.load(&keep[half]), column);
                    let update = (m * inverse * constants.rate).to_array();
                    weights[half] =
                        descend_lanes(simd, &weights[half], &update, decay, noise.draw());
                    stored[half] = (m * column).to_array();
                }
            }
            (start, *row) = (piece.end, *row + usize::from(piece.end == row_end));
        }
    }
}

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

type Block<T> = [[T; LANES]; 2];

fn usual_gradient<'a>(step: &'a Step, momentum: &Momentum, width: usize) -> Option<Floats<'a>> {
    let has_vectors = step.cpu.kernels().0 != InstructionSet::Scalar;
    let is_usual = has_vectors && momentum.is_plain() && width.is_multiple_of(DEFAULT_BLOCK);
    step.gradient.contiguous().filter(|_| is_usual)
}

#[inline(always)]
fn blocks<T>(values: &[T]) -> &[Block<T>] {
    values.as_chunks().0.as_chunks().0
}

#[inline(always)]
fn blocks_mut<T>(values: &mut [T]) -> &mut [Block<T>] {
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
    let range = top * keep.len()..(top + means.len()) * keep.len();
    with_floats!(gradient, |gradient| dispatch!(pass.step.cpu.kernels(), |simd| {
        measure_rows(simd, pass, blocks(keep), top, &gradient[range], means, band);
    }));
    true
}

#[inline(always)]
fn measure_rows<S: Simd, T: Float>(
    simd: S,
    pass: &Pass,
    keep: &[Block<f32>],
    top: usize,
    gradient: &[T],
    means: &mut [f32],
    band: &mut Band,
) {
    let (count, width) = (keep.len(), keep.len() * DEFAULT_BLOCK);
    let (squares, energies) =
        (&mut blocks_mut(&mut band.squares)[..count], &mut blocks_mut(&mut band.energies)[..count]);
    let (words, scales) = pass.momentum.plain_blocks(top * width..top * width + gradient.len());
    let rows = blocks(gradient)
        .chunks_exact(count)
        .zip(words.chunks_exact(count).zip(scales.chunks_exact(count)));
    let (gain, mut later) =
        (simd.splat(pass.step.terms.gain), gradient[width..].chunks_exact(width));
    let mut ahead = pass.step.gradient.lookahead((top + 2) * width + AHEAD);
    let mut next = pass.row(top, sum_of_squares(simd, &gradient[..width]));
    for ((row, mean), (gradient, (words, scales))) in (top..).zip(means).zip(rows) {
        let factor = simd.splat(next.1);
        *mean = next.0;
        // Started a row early, the factor's root and division finish while this row is added.
        if let Some(values) = later.next() {
            next = pass.row(row + 1, sum_of_squares(simd, values));
        }
        for b in 0..count {
            let scale = simd.splat(scales[b]);
            for half in 0..2 {
                ahead.request(simd);
                let (g, stored) =
                    (T::load(simd, &gradient[b][half]), simd.load_levels(&words[b][half]) * scale);
                let x = simd.load(&keep[b][half]).fma(stored, gain * g) * factor;
                squares[b][half] = g.fma(g, simd.load(&squares[b][half])).to_array();
                energies[b][half] = x.fma(x, simd.load(&energies[b][half])).to_array();
            }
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
                momentum.encode(simd, start, stored, noise, step.weights.lookahead.skip(span.end));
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
        let own = span.start - self.range.start;
        let (words, scales) = momentum.plain_blocks(own..own + span.len());
        let (count, gradient) = (scales.len(), &blocks(&gradient[span.clone()])[..scales.len()]);
        let (weights, stored) =
            (&mut blocks_mut(weights)[..count], &mut blocks_mut(stored)[..count]);
        let (mut ahead, mut b) = (step.gradient.lookahead(span.start + AHEAD), 0);
        while b < count {
            let row_end = (*row + 1) * self.factors.width;
            let piece = span.start + b * DEFAULT_BLOCK..span.end.min(row_end);
            let run = self.factors.run(&step.terms, self.rates, *row, &piece);
            let constants = run.constants.splat(simd);
            for (columns, keep) in blocks(run.columns).iter().zip(blocks(run.keep)) {
                let scale = simd.splat(scales[b]);
                for half in 0..2 {
                    ahead.request(simd);
                    let old = simd.load_levels(&words[b][half]) * scale;
                    let (g, column) =
                        (T::load(simd, &gradient[b][half]), simd.load(&columns[half]));
                    let (m, inverse) = constants.advance(old, g, simd.load(&keep[half]), column);
                    let update = (m * inverse * constants.rate).to_array();
                    weights[b][half] =
                        descend_lanes(simd, &weights[b][half], &update, decay, noise.draw());
                    stored[b][half] = (m * column).to_array();
                }
                b += 1;
            }
            *row += usize::from(piece.end == row_end);
        }
    }
}

//! Both passes over a matrix with their stages joined, which keeps values in registers and the
//! memory bus busy. This serves the usual case: the default momentum, and rows of whole blocks.
//! It gives the same bits as the general form, which the scalar kernels always take.

use super::factors::{Factors, MAX_STORED, Run};
use super::statistics::{Band, Pass};
use super::{Rule, Step, staged};
use crate::cpu::simd::{FloatVector, LANES, Number, Simd};
use crate::cpu::{InstructionSet, dispatch};
use crate::format::float::{Float, with_floats};
use crate::format::{Floats, FloatsMut};
use crate::optim::momentum::{DEFAULT_BLOCK, Momentum};
use crate::optim::noise::NoiseLanes;
use crate::optim::span::{Aligned, Lookahead, sum_of_squares};
use crate::optim::weights::{Weight, descend_lanes};
use std::ops::Range;

/// How far ahead of their use values are requested from memory.
const AHEAD: usize = 1024;

type Block<T> = [[T; LANES]; 2];

fn is_usual(step: &Step, momentum: &Momentum, width: usize) -> bool {
    let has_vectors = step.cpu.kernels().0 != InstructionSet::Scalar;
    has_vectors && momentum.is_plain() && width.is_multiple_of(DEFAULT_BLOCK)
}

pub(super) fn can_apply(step: &Step, factors: &Factors, momentum: &Momentum) -> bool {
    let is_plain_rule = step.settings.rule == Rule::Corrected && step.terms.eps == 0.0;
    is_plain_rule && is_usual(step, momentum, factors.width)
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
    if !is_usual(pass.step, pass.momentum, keep.len()) {
        return false;
    }
    let range = top * keep.len()..(top + means.len()) * keep.len();
    let is_contiguous = pass.step.gradient.contiguous().is_some();
    with_floats!(pass.step.gradient.values, |gradient| match is_contiguous {
        true => measure_rows(pass, keep, top, &gradient[range], means, band),
        false => staged::measure(pass, keep, top, gradient, means, band),
    });
    true
}

/// `gradient` holds these rows alone.
pub(super) fn measure_rows<T: Float>(
    pass: &Pass,
    keep: &[f32],
    top: usize,
    gradient: &[T],
    means: &mut [f32],
    band: &mut Band,
) {
    dispatch!(pass.step.cpu.kernels(), |simd| {
        measure_blocks(simd, pass, blocks(keep), top, gradient, means, band);
    });
}

#[inline(always)]
fn measure_blocks<S: Simd, T: Float>(
    simd: S,
    pass: &Pass,
    keep: &[Block<f32>],
    top: usize,
    gradient: &[T],
    means: &mut [f32],
    band: &mut Band,
) {
    let count = keep.len();
    let width = keep.len() * DEFAULT_BLOCK;
    let squares = &mut blocks_mut(&mut band.squares)[..count];
    let energies = &mut blocks_mut(&mut band.energies)[..count];
    let (words, scales) = pass.momentum.plain_blocks(top * width..top * width + gradient.len());
    let rows = blocks(gradient)
        .chunks_exact(count)
        .zip(words.chunks_exact(count).zip(scales.chunks_exact(count)));
    let gain = simd.splat(pass.step.terms.gain);
    let mut later = gradient[width..].chunks_exact(width);
    let mut ahead = Lookahead::new(gradient).skip(2 * width + AHEAD);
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
                let g = T::load(simd, &gradient[b][half]);
                let stored = simd.load_levels(&words[b][half], scale);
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
    let gradient = step.gradient.contiguous().filter(|_| can_apply(step, factors, momentum));
    let (Some(gradient), Some(mut weights)) = (gradient, step.weights.of_task(task.start)) else {
        return false;
    };
    let range = task.clone();
    let task = Task { step, factors, rates, range: task };
    match (&mut *weights, gradient) {
        (FloatsMut::F32(weights), Floats::F32(gradient)) => {
            task.apply(momentum, weights, &gradient[range])
        }
        (FloatsMut::F16(weights), Floats::F16(gradient)) => {
            task.apply(momentum, weights, &gradient[range])
        }
        (FloatsMut::Bf16(weights), Floats::Bf16(gradient)) => {
            task.apply(momentum, weights, &gradient[range])
        }
        _ => return false,
    }
    true
}

pub(super) struct Task<'a, 'b> {
    pub(super) step: &'a Step<'b>,
    pub(super) factors: &'a Factors,
    pub(super) rates: &'a [f32],
    pub(super) range: Range<usize>,
}

impl Task<'_, '_> {
    /// The buffers hold the task's values alone.
    pub(super) fn apply<T: Weight>(
        &self,
        momentum: &mut Momentum,
        weights: &mut [T],
        gradient: &[T],
    ) {
        let step = self.step;
        let mut stored = Aligned::zeroed(self.step.cuts.span);
        dispatch!(step.cpu.kernels(), |simd| {
            let mut row = self.range.start / self.factors.width;
            for span in step.cuts.spans(self.range.clone()) {
                let start = span.start - self.range.start;
                let stored = &mut stored[..span.len()];
                self.advance(
                    simd,
                    &mut row,
                    span.clone(),
                    momentum,
                    (&mut weights[start..], &gradient[start..]),
                    stored,
                );
                let noise = step.noise.map(|noise| noise.at(span.start));
                let ahead = Lookahead::new(weights).skip(start + span.len());
                momentum.encode(simd, start, stored, noise, ahead);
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
        let step = self.step;
        let descent = self.step.weights.descent;
        let in_task = span.start - self.range.start;
        let (words, scales) = momentum.plain_blocks(in_task..in_task + span.len());
        let mut cursor = Cursor {
            words,
            scales,
            gradient: blocks(&gradient[..span.len()]),
            weights: blocks_mut(weights),
            stored: blocks_mut(stored),
            decay: simd.splat(descent.decay),
            noise: descent.noise.at(span.start).lanes(simd, 0),
            ahead: Lookahead::new(gradient).skip(AHEAD),
        };
        let mut start = span.start;
        while start < span.end {
            let row_end = (*row + 1) * self.factors.width;
            let piece = start..span.end.min(row_end);
            let run = self.factors.run(&step.terms, self.rates, *row, &piece);
            match (run.is_damped, (start - span.start) / DEFAULT_BLOCK) {
                (true, first) => cursor.advance::<true>(simd, first, &run),
                (false, first) => cursor.advance::<false>(simd, first, &run),
            }
            (start, *row) = (piece.end, *row + usize::from(piece.end == row_end));
        }
    }
}

/// A span's buffers, and how far its noise and its lookahead have come.
struct Cursor<'a, S: Simd, T> {
    words: &'a [[[u8; LANES / 2]; 2]],
    scales: &'a [f32],
    gradient: &'a [Block<T>],
    weights: &'a mut [Block<T>],
    stored: &'a mut [Block<f32>],
    decay: S::F32,
    noise: NoiseLanes<S>,
    ahead: Lookahead,
}

impl<S: Simd, T: Weight> Cursor<'_, S, T> {
    /// Steps the blocks of `run`, which start at the span's block `first`.
    #[inline(always)]
    fn advance<const DAMPED: bool>(&mut self, simd: S, first: usize, run: &Run) {
        let (constants, columns) = (run.constants.splat(simd), blocks(run.columns));
        let run_blocks = first..first + columns.len();
        let keep = &blocks(run.keep)[..columns.len()];
        let (words, scales) = (&self.words[run_blocks.clone()], &self.scales[run_blocks.clone()]);
        let gradient = &self.gradient[run_blocks.clone()];
        let weights = &mut self.weights[run_blocks.clone()];
        let stored = &mut self.stored[run_blocks];
        for b in 0..columns.len() {
            let scale = simd.splat(scales[b]);
            for half in 0..2 {
                self.ahead.request(simd);
                let old = simd.load_levels(&words[b][half], scale);
                let g = T::load(simd, &gradient[b][half]);
                let m = constants.momentum(old, g, simd.load(&keep[b][half]));
                let column = simd.load(&columns[b][half]);
                let update = match DAMPED {
                    true => m * constants.inverse(column) * constants.rate,
                    false => constants.undamped(m, column),
                };
                let update = update.to_array();
                let noise = self.noise.draw();
                weights[b][half] =
                    descend_lanes(simd, &weights[b][half], &update, self.decay, noise);
                let scaled = m * column;
                let limit = simd.splat(MAX_STORED);
                stored[b][half] = match DAMPED {
                    true => scaled.min(limit).max(simd.splat(-MAX_STORED)),
                    false => scaled,
                }
                .to_array();
            }
        }
    }
}

//! The factored second moment, and the update that it gives.

use super::matrix::Stack;
use super::statistics::Statistics;
use super::{Rule, Step, Terms, root, row_unit};
use crate::cpu::simd::{Number, Simd};
use crate::format::float::Float;
use crate::optim::span::{Aligned, pieces};
use std::ops::Range;

/// With a short memory, a variance can fall to zero under a large momentum.
pub(super) const MAX_STORED: f32 = 1e38;

/// Factors for all matrices of a stack, one after another. 1/√v̂ is `rows[i] · columns[j]`.
pub(super) struct Factors {
    pub(super) height: usize,
    pub(super) width: usize,
    rows: Vec<f32>,
    columns: Aligned,
    largest_column: f32,
    /// Turns a column's stored momentum into its share of the new momentum.
    keep: Aligned,
    /// Each row's unit of stored momentum before this step, and its inverse after.
    row_units: Vec<(f32, f32)>,
    /// Whether the momentum is stored times `columns`.
    is_scaled: bool,
    /// Each matrix's sum of squared updates, were there no `eps`.
    pub(super) energies: Vec<f64>,
}

/// The factors that turn stored momentum into its share of the new momentum.
pub(super) fn keep_factors(step: &Step, columns: &[f32]) -> Aligned {
    let mut factors = Aligned::zeroed(columns.len());
    let is_scaled = step.settings.rule == Rule::Corrected;
    for (factor, &variance) in factors.iter_mut().zip(columns) {
        *factor = step.terms.keep * if is_scaled { root(variance) } else { 1.0 };
    }
    factors
}

impl Factors {
    /// Adds the `fresh` statistics to the moving averages of `stack`.
    pub(super) fn advance(step: &Step, fresh: Statistics, keep: Aligned, stack: Stack) -> Self {
        let Step { terms, settings, .. } = step;
        let height = stack.height;
        let width = stack.width;
        let is_scaled = settings.rule == Rule::Corrected;
        // The fresh means are overwritten with the factors.
        let Statistics { mut rows, mut columns, column_energies } = fresh;
        for (average, value) in stack.columns.iter_mut().zip(&mut *columns) {
            *average = terms.average(*average, *value);
            *value = 1.0 / root(*average);
        }
        let mean =
            |values: &[f32]| values.iter().copied().map(f64::from).sum::<f64>() / height as f64;
        let scales_rows = step.scales_rows(width);
        let mut energies = Vec::new();
        let mut row_units = Vec::with_capacity(rows.len());
        for (matrix, (averages, values)) in
            stack.rows.chunks_mut(height).zip(rows.chunks_mut(height)).enumerate()
        {
            for (average, &value) in averages.iter_mut().zip(&*values) {
                let before = row_unit(scales_rows, *average);
                *average = terms.average(*average, value);
                row_units.push((before, 1.0 / row_unit(scales_rows, *average)));
            }
            let divisor = if is_scaled { mean(averages) } else { mean(values).max(settings.eps) };
            let shared = f64::from(root(divisor as f32)) * terms.variance_correction.sqrt();
            for (value, &average) in values.iter_mut().zip(&*averages) {
                *value = shared as f32 / root(average);
            }
            let by_column =
                columns[matrix * width..][..width].iter().zip(&column_energies[matrix * width..]);
            energies.push(
                by_column
                    .map(|(&factor, energy)| (shared * f64::from(factor)).powi(2) * energy)
                    .sum(),
            );
        }
        let largest_column = Float::max_magnitude(&columns);
        Self { height, width, rows, columns, largest_column, keep, row_units, is_scaled, energies }
    }

    /// Whether `eps` changes any update.
    pub(super) fn are_damped(&self, terms: &Terms) -> bool {
        self.is_damped(terms, Float::max_magnitude(&self.rows))
    }

    #[inline(always)]
    fn is_damped(&self, terms: &Terms, row: f32) -> bool {
        terms.eps > 0.0 || row * self.largest_column > terms.ceiling
    }

    /// The part of a row that `piece` covers. `rates` has an entry per matrix.
    #[inline(always)]
    pub(super) fn run(
        &self,
        terms: &Terms,
        rates: &[f32],
        row: usize,
        piece: &Range<usize>,
    ) -> Run<'_> {
        let matrix = if rates.len() == 1 { 0 } else { row / self.height };
        let column = matrix * self.width + piece.start - row * self.width;
        let columns = column..column + piece.len();
        Run {
            constants: Constants {
                gain: terms.gain,
                ceiling: terms.ceiling,
                row: self.rows[row],
                rate: rates[matrix],
            },
            is_damped: self.is_damped(terms, self.rows[row]),
            columns: &self.columns[columns.clone()],
            keep: &self.keep[columns],
        }
    }

    /// Computes the update of `span`, and advances its `stored` momentum.
    #[inline(always)]
    pub(super) fn update(
        &self,
        terms: &Terms,
        rates: &[f32],
        span: Range<usize>,
        gradient: &[f32],
        stored: &mut [f32],
        update: &mut [f32],
    ) {
        for (row, piece) in (span.start / self.width..).zip(pieces(span.clone(), self.width)) {
            let run = self.run(terms, rates, row, &piece);
            let start = piece.start - span.start;
            let (old_unit, inverse_unit) = self.row_units[row];
            let inputs = gradient[start..].iter().zip(run.columns.iter().zip(run.keep));
            let outputs = stored[start..].iter_mut().zip(&mut update[start..]);
            for ((stored, update), (&g, (&column, &keep))) in outputs.zip(inputs) {
                let m = run.constants.momentum(*stored * old_unit, g, keep);
                *update = if run.is_damped {
                    m * terms.add_eps(run.constants.inverse(column)) * run.constants.rate
                } else {
                    run.constants.undamped(m, column)
                };
                let scaled = (m * column * inverse_unit).clamp(-MAX_STORED, MAX_STORED);
                *stored = if self.is_scaled { scaled } else { m };
            }
        }
    }
}

/// Consecutive values of one row.
pub(super) struct Run<'a> {
    pub(super) constants: Constants<f32>,
    /// Whether `eps` may change an update.
    pub(super) is_damped: bool,
    pub(super) columns: &'a [f32],
    pub(super) keep: &'a [f32],
}

/// What the values of a row share.
pub(super) struct Constants<V> {
    gain: V,
    ceiling: V,
    row: V,
    pub(super) rate: V,
}

impl<V: Number> Constants<V> {
    #[inline(always)]
    pub(super) fn momentum(&self, stored: V, gradient: V, keep: V) -> V {
        keep.fma(stored, self.gain * gradient)
    }

    /// 1/√max(v̂, eps)
    #[inline(always)]
    pub(super) fn inverse(&self, column: V) -> V {
        (self.row * column).at_most(self.ceiling)
    }

    /// The update in a row that `eps` does not touch, which takes fewer operations.
    #[inline(always)]
    pub(super) fn undamped(&self, momentum: V, column: V) -> V {
        momentum * column * (self.row * self.rate)
    }
}

impl Constants<f32> {
    #[inline(always)]
    pub(super) fn splat<S: Simd>(&self, simd: S) -> Constants<S::F32> {
        Constants {
            gain: simd.splat(self.gain),
            ceiling: simd.splat(self.ceiling),
            row: simd.splat(self.row),
            rate: simd.splat(self.rate),
        }
    }
}

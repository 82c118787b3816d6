//! The first pass over a matrix: the row and column means of its squared gradient, and the size of
//! its update.
//!
//! Without `eps`, the sum of the squared updates is a constant times Σⱼ (Σᵢ mᵢⱼ² / rᵢ) / cⱼ. A row's
//! rᵢ is known as soon as the row has been read, so the inner sums need no pass of their own.

use super::matrix::Stack;
use super::{Step, fused, root, row_unit};
use crate::cpu::dispatch;
use crate::cpu::simd::{Number, Simd};
use crate::optim::gradient::MAX_GRADIENT;
use crate::optim::momentum::Momentum;
use crate::optim::span::{Aligned, sum_of_squares};

/// A band's column sums are a temporary, so bands are tall enough to keep those small.
const MIN_BAND_ROWS: usize = 192;
const MAX_BANDS: usize = 128;

/// Figures for all matrices of a stack, one after another.
pub(super) struct Statistics {
    pub(super) rows: Vec<f32>,
    pub(super) columns: Aligned,
    /// Σᵢ mᵢⱼ² / rᵢ
    pub(super) column_energies: Vec<f64>,
}

/// The column sums of consecutive rows of one matrix.
pub(super) struct Band {
    pub(super) squares: Aligned,
    pub(super) energies: Aligned,
}

pub(super) struct Pass<'a, 'b> {
    pub(super) step: &'a Step<'b>,
    pub(super) momentum: &'a Momentum<'a>,
    stack: &'a Stack<'a>,
    /// Turns a row's sum of raw squares into its mean unscaled square.
    to_row_mean: f64,
}

impl Statistics {
    /// Nothing, if the gradient is not finite or is too large.
    pub(super) fn measure(
        step: &Step,
        momentum: &Momentum,
        keep: &[f32],
        stack: &Stack,
    ) -> Option<Self> {
        let (cpu, &Stack { height, width, .. }) = (step.cpu, stack);
        let unscale = step.terms.gradient_scale.powi(-2);
        let pass = Pass { step, momentum, stack, to_row_mean: unscale / width as f64 };
        let band_rows = height.div_ceil(MAX_BANDS).max(MIN_BAND_ROWS);
        let mut rows = vec![0f32; stack.rows.len()];
        let bands = rows.chunks_mut(height).enumerate().flat_map(|(matrix, rows)| {
            (matrix * height..).step_by(band_rows).zip(rows.chunks_mut(band_rows))
        });
        let bands = cpu.pool.map(bands, |(top, means)| {
            let mut band =
                Band { squares: Aligned::zeroed(width), energies: Aligned::zeroed(width) };
            let keep = &keep[top / height * width..][..width];
            if !fused::measure(&pass, keep, top, means, &mut band) {
                dispatch!(cpu.kernels(), |simd| pass.measure(simd, keep, top, means, &mut band));
            }
            band
        });

        let mut columns = Aligned::zeroed(keep.len());
        let mut column_energies = vec![0.0; keep.len()];
        let totals = columns.chunks_mut(width).zip(column_energies.chunks_mut(width));
        for ((means, energies), bands) in totals.zip(bands.chunks(height.div_ceil(band_rows))) {
            for band in bands {
                for (mean, &sum) in means.iter_mut().zip(&*band.squares) {
                    *mean += (f64::from(sum) * (unscale / height as f64)) as f32;
                }
                energies
                    .iter_mut()
                    .zip(&*band.energies)
                    .for_each(|(sum, &energy)| *sum += f64::from(energy));
            }
        }
        let limit = (MAX_GRADIENT * MAX_GRADIENT) as f32;
        let is_usable = rows.iter().chain(&*columns).all(|&mean| mean <= limit);
        is_usable.then_some(Self { rows, columns, column_energies })
    }
}

impl Pass<'_, '_> {
    /// A row's mean square and its 1/√rᵢ, given its sum of squares.
    #[inline(always)]
    pub(super) fn row(&self, row: usize, sum: f32) -> (f32, f32) {
        let mean = (f64::from(sum) * self.to_row_mean) as f32;
        (mean, 1.0 / root(self.step.terms.average(self.stack.rows[row], mean)))
    }

    /// Sets `means` for the rows from `top` on, and adds those rows to `band`.
    #[inline(always)]
    fn measure<S: Simd>(
        &self,
        simd: S,
        keep: &[f32],
        top: usize,
        means: &mut [f32],
        band: &mut Band,
    ) {
        let (Step { terms, cuts, gradient, .. }, width) = (self.step, keep.len());
        let scales_rows = self.step.scales_rows(width);
        // Short rows are read several at a time, since the momentum decodes in whole blocks.
        let group = cuts.span.div_ceil(width);
        let block = self.momentum.block;
        let mut wide = Aligned::zeroed(group * width);
        let mut stored = Aligned::zeroed(group * width + 2 * block);
        for (first, means) in (top..).step_by(group).zip(means.chunks_mut(group)) {
            let start = first * width;
            let len = means.len() * width;
            let values = gradient.read(simd, start..start + len, &mut wide[..len]);
            let lead = start % block;
            let stored = &mut stored[..(lead + len).next_multiple_of(block)];
            self.momentum.decode(simd, start - lead, stored, gradient.lookahead(start + len));
            let rows = values.chunks(width).zip(stored[lead..].chunks(width));
            for ((row, mean), (values, stored)) in (first..).zip(means).zip(rows) {
                let factor;
                (*mean, factor) = self.row(row, sum_of_squares(simd, values));
                let unit = row_unit(scales_rows, self.stack.rows[row]);
                let sums = band.squares.iter_mut().zip(&mut *band.energies);
                for ((square, energy), (g, (stored, keep))) in
                    sums.zip(values.iter().zip(stored.iter().zip(keep)))
                {
                    let x = keep.fma(stored * unit, terms.gain * g) * factor;
                    (*square, *energy) = (g.fma(*g, *square), x.fma(x, *energy));
                }
            }
        }
    }
}

//! The row and column means of a matrix's squared gradient.

use super::Step;
use crate::cpu::dispatch;
use crate::optim::gradient::MAX_GRADIENT;
use crate::optim::span::{Buffers, pieces, sum_of_squares};

/// A band's column sums are a temporary, so bands are tall enough to keep those small.
const MIN_BAND_ROWS: usize = 128;
const MAX_BANDS: usize = 256;

/// The means for all matrices of a stack, one after another.
pub(super) struct Statistics {
    pub(super) rows: Vec<f32>,
    pub(super) columns: Vec<f32>,
}

impl Statistics {
    /// Nothing, if the gradient is not finite or is too large.
    pub(super) fn measure(
        step: &Step,
        count: usize,
        (height, width): (usize, usize),
    ) -> Option<Self> {
        let &Step { cpu, cuts, terms, .. } = step;
        let band = height.div_ceil(MAX_BANDS).max(MIN_BAND_ROWS);
        let mut rows = vec![0f32; count * height];
        let bands = rows.chunks_mut(height).enumerate().flat_map(|(matrix, rows)| {
            (matrix * height..).step_by(band).zip(rows.chunks_mut(band))
        });
        let partial_sums = cpu.pool.map(bands, |(top, rows)| {
            let (mut buffers, mut columns) = (Buffers::new(cuts), vec![0f32; width]);
            dispatch!(cpu.kernels(), |simd| {
                for (row, sum) in (top..).zip(rows) {
                    for piece in pieces(0..width, cuts.span) {
                        let [buffer] = buffers.get(piece.len());
                        let range = row * width + piece.start..row * width + piece.end;
                        let gradient = step.gradient.read(simd, range, buffer);
                        columns[piece].iter_mut().zip(gradient).for_each(|(sum, g)| *sum += g * g);
                        *sum += sum_of_squares(simd, gradient);
                    }
                }
            });
            columns
        });

        let mut columns = vec![0f32; count * width];
        let unscale = terms.gradient_scale.powi(-2);
        for (means, bands) in
            columns.chunks_mut(width).zip(partial_sums.chunks(height.div_ceil(band)))
        {
            for sums in bands {
                for (mean, &sum) in means.iter_mut().zip(sums) {
                    *mean += (f64::from(sum) * (unscale / height as f64)) as f32;
                }
            }
        }
        rows.iter_mut().for_each(|sum| *sum = (f64::from(*sum) * (unscale / width as f64)) as f32);
        let limit = (MAX_GRADIENT * MAX_GRADIENT) as f32;
        let is_usable = rows.iter().chain(&columns).all(|&mean| mean <= limit);
        is_usable.then_some(Self { rows, columns })
    }
}

//! Error feedback across rows as well as columns, after YAQA by Tseng, Sun and De Sa
//! (<https://arxiv.org/abs/2505.22988>).
//!
//! The covariance of the gradients at a layer's output gives a second [`Feedback`], whose places are
//! rows. Rows are rounded in waves, and each wave makes up for the errors of those before it.

use super::Feedback;
use super::grids::Grids;
use super::rounding::Rounder;
use crate::cpu::dispatch;
use crate::dense::panels::{PANEL, Panels, Region, ZERO_ROW};
use crate::dense::product::TILE_MULTIPLE;
use crate::error::{check_len, count_rows};
use crate::format::{Matrix, Packed};
use crate::{Cpu, Result, ScaleRule};

/// Rows of one wave pass nothing to each other, but threads can share them.
const WAVES: usize = 16;

impl Feedback {
    /// As [`refine`](Self::refine), with errors passed between rows by `across`.
    #[doc(hidden)]
    pub fn refine_coupled(
        &self,
        cpu: &Cpu,
        matrix: Matrix,
        plain: &Packed,
        rule: ScaleRule,
        across: &Self,
    ) -> Result<Packed> {
        let Matrix { values, rows, columns } = matrix;
        check_len("a column of the weights", rows, 1, across.order.len())?;
        let largest = self.check(cpu, matrix, plain)?;
        if self.costs.is_empty() || across.costs.is_empty() || !largest.is_normal() {
            return self.refine(cpu, matrix, plain, rule);
        }
        let grids = Grids::new(plain, rule, largest);
        let weights = values.as_f32();
        let wave_len = match rows.div_ceil(WAVES) {
            ..=TILE_MULTIPLE => TILE_MULTIPLE,
            len => len.next_multiple_of(PANEL),
        };
        // It has a row for each place of `across`.
        let mut errors = Panels::zeroed(rows, columns)?;
        let mut codes = vec![0; rows * columns];
        let mut ends = vec![vec![]; rows];
        for start in (0..rows).step_by(wave_len).rev() {
            let places = start..rows.min(start + wave_len);
            let wave = &across.order[places.clone()];
            let mut goals = across.moves_of(cpu, places, &errors);
            for (goals, &row) in goals.chunks_mut(columns).zip(wave) {
                goals.iter_mut().zip(&weights[row * columns..]).for_each(|(goal, w)| *goal += w);
            }
            let bands = wave.chunks(PANEL).zip(goals.chunks(PANEL * columns));
            let bands = cpu.pool.map(bands, |(band, goals)| {
                let rounded =
                    Rounder::new(self, &grids, band, 1.0 / largest).round(cpu.kernels(), goals);
                (rounded.errors_by_row(&self.order, band.len()), rounded)
            });
            for (index, (&row, goals)) in wave.iter().zip(goals.chunks(columns)).enumerate() {
                let ((misses, band), lane) = (&bands[index / PANEL], index % PANEL);
                codes[row * columns..][..columns]
                    .copy_from_slice(&band.codes[lane * columns..][..columns]);
                if !band.ends.is_empty() {
                    let blocks = columns / grids.block_len();
                    ends[row] = band.ends[lane * blocks..][..blocks].to_vec();
                }
                let parts =
                    weights[row * columns..].iter().zip(goals).zip(&misses[lane * columns..]);
                let row_errors =
                    Vec::from_iter(parts.map(|((weight, goal), miss)| weight - goal + miss));
                errors.set_row(start + index, &row_errors);
            }
        }
        grids.assemble(&codes, &ends.concat())
    }

    /// How far some places move for the `errors` of later ones, as a row-major matrix.
    fn moves_of(&self, cpu: &Cpu, places: std::ops::Range<usize>, errors: &Panels) -> Vec<f32> {
        let mut inner = Vec::new();
        let mut moves = vec![0.0; places.len() * errors.columns];
        self.shares_among(places.clone(), &mut inner);
        cpu.pool.for_each_patch(&mut moves, errors.columns, (places.len(), PANEL), |mut patch| {
            let errors = errors.panel(patch.columns().start / PANEL);
            let mut rows = Vec::new();
            self.compensate(cpu.kernels(), (places.clone(), &inner), errors, &mut rows);
            for (index, row) in rows.iter().enumerate() {
                let target = patch.row(index);
                target.copy_from_slice(&row.as_flattened()[..target.len()]);
            }
        });
        moves
    }

    /// The share of plain rounding's loss that this feedback leaves on other `samples` of its input.
    #[doc(hidden)]
    pub fn remaining_loss(&self, cpu: &Cpu, samples: &[f32]) -> Result<f64> {
        let left: f64 = self.column_losses(cpu, samples)?.into_iter().map(f64::from).sum();
        if self.costs.is_empty() {
            return Ok(1.0);
        }
        Ok(left / samples.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>())
    }

    /// What a rounding error of 1 in each column costs after feedback, on other `samples`.
    #[doc(hidden)]
    pub fn column_losses(&self, cpu: &Cpu, samples: &[f32]) -> Result<Vec<f32>> {
        let width = self.order.len();
        count_rows("the sample", samples.len(), width)?;
        let parts = cpu.pool.map(samples.chunks(PANEL * width), |samples| {
            let mut columns = Panels::default();
            let region = Region::whole(samples.len() / width, width);
            dispatch!(cpu.kernels(), |simd| columns.read_as(simd, samples, region, 1.0, true));
            let mut places =
                Vec::from_iter(self.order.iter().map(|&column| columns.panel(0)[column]));
            places.resize(columns.height(), ZERO_ROW);
            if !self.costs.is_empty() {
                self.solve_transposed(cpu.kernels(), &mut places);
            }
            let power = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>();
            Vec::from_iter(places.iter().map(|place| power(place.as_flattened())))
        });
        let mut losses = vec![0.0; width];
        for part in parts {
            self.order.iter().zip(part).for_each(|(&column, loss)| losses[column] += loss);
        }
        Ok(losses)
    }
}

//! Estimates from gradients what some rounding errors add to the KL.
//!
//! To second order, that is half the mean square of the errors' product with the gradients that
//! [`Objective::Fisher`](crate::decoder::Objective::Fisher) gives.

use crate::Result;
use crate::architecture::WeightId;
use crate::decoder::{Listener, Loader, Observation};
use halfbyte::calibrate::RoughMatrix;
use halfbyte::linear::Linear;
use std::collections::{BTreeMap, BTreeSet};

/// The products with the gradients are summed in parts, each of which is squared. Terms that are
/// apart must be independent, and the more parts there are, the less noise.
const TOKENS_IN_A_ROW: usize = 128;
/// Feedback between rows ties all rows together, and leaves tokens little in common.
const TOKENS_IN_ALL_ROWS: usize = 4;

pub(super) struct Meter<'a> {
    /// Its plan does the rounding.
    pub(super) trial: Loader<'a>,
    /// The matrices that calibration has rounded, by weight and member. Others are rounded plainly.
    pub(super) rounded: BTreeMap<(WeightId, usize), Linear>,
    pub(super) are_rows_coupled: bool,
    /// The errors of the tables' rows that have been used so far.
    pub(super) table_errors: BTreeMap<(WeightId, usize), Vec<f32>>,
    /// Each weight's sum of squares.
    pub(super) sums: BTreeMap<WeightId, f64>,
}

impl Listener for Meter<'_> {
    fn product(&mut self, seen: &Observation) -> Result<()> {
        let (cpu, plan) = (self.trial.cpu, self.trial.plan);
        for (matrix, gradient) in seen.matrices.iter().zip(seen.gradients) {
            let (id, member) = (matrix.weight, matrix.member);
            if plan.encoding(id).is_none() {
                continue;
            }
            let (values, (rows, columns)) =
                (plan.item(id).values(cpu, member)?, plan.item(id).weight.matrix_shape());
            let mut errors = match self.rounded.get(&(id, member)) {
                Some(linear) => linear.to_packed(cpu)?.decode(cpu),
                None => plan.encode(cpu, id, &values, None)?.decode(cpu),
            };
            errors
                .iter_mut()
                .zip(values.floats().to_f32())
                .for_each(|(error, exact)| *error -= exact);
            let mut terms = RoughMatrix::new(cpu, &errors, columns)?.multiply(cpu, seen.input)?;
            terms.iter_mut().zip(gradient).for_each(|(term, slope)| *term *= slope);
            *self.sums.entry(id).or_default() += self.sum_of_squares(&terms, rows);
        }
        Ok(())
    }

    fn table(
        &mut self,
        id: WeightId,
        rows: &[usize],
        column: usize,
        gradients: &[f32],
    ) -> Result<()> {
        let (cpu, plan) = (self.trial.cpu, self.trial.plan);
        let Some(tensor) = plan.item(id).dense().filter(|_| plan.encoding(id).is_some()) else {
            return Ok(());
        };
        let width = plan.item(id).weight.matrix_shape().1;
        let new = BTreeSet::from_iter(
            rows.iter().filter(|&&row| !self.table_errors.contains_key(&(id, row))),
        );
        if !new.is_empty() {
            let exact = new.iter().map(|&row| tensor.finite_values(row * width..(row + 1) * width));
            let exact = exact.collect::<Result<Vec<_>>>()?;
            let rounded = plan
                .encode(cpu, id, &crate::checkpoint::Values::F32(exact.concat()), None)?
                .decode(cpu);
            for ((&row, mut errors), rounded) in
                new.into_iter().zip(exact).zip(rounded.chunks(width))
            {
                errors.iter_mut().zip(rounded).for_each(|(exact, rounded)| *exact -= rounded);
                self.table_errors.insert((id, row), errors);
            }
        }
        for (&row, gradient) in
            rows.iter().zip(gradients.chunks((gradients.len() / rows.len().max(1)).max(1)))
        {
            let terms = gradient.iter().zip(&self.table_errors[&(id, row)][column..]);
            *self.sums.entry(id).or_default() +=
                f64::from(terms.map(|(a, b)| a * b).sum::<f32>()).powi(2);
        }
        Ok(())
    }
}

impl Meter<'_> {
    /// `terms` are `[token][row]`.
    fn sum_of_squares(&self, terms: &[f32], rows: usize) -> f64 {
        let tokens = if self.are_rows_coupled { TOKENS_IN_ALL_ROWS } else { TOKENS_IN_A_ROW };
        let square = |part: &[f32]| {
            let mut sums = vec![0.0; rows];
            for token in part.chunks(rows) {
                sums.iter_mut().zip(token).for_each(|(sum, term)| *sum += term);
            }
            let sums = sums.into_iter().map(f64::from);
            if self.are_rows_coupled {
                sums.sum::<f64>().powi(2)
            } else {
                sums.map(|sum| sum * sum).sum()
            }
        };
        terms.chunks(tokens * rows).map(square).sum()
    }
}

//! What the gradients at a matrix's output say about its rounding errors.
//!
//! Tokens are weighted by their gradients as in GuidedQuant (<https://arxiv.org/abs/2505.07004>).

use super::inputs::{dot, first_held_out};
use crate::Result;
use crate::decoder::explain;
use half::bf16;
use halfbyte::Cpu;
use halfbyte::calibrate::{Feedback, Moments};

/// Gradients have heavy tails, so their covariance is damped as that of so many times fewer tokens.
const DISCOUNT: usize = 4;
/// Feedback between rows must leave less than this of the held-out loss, since it also widens ranges.
const MAX_REMAINING_LOSS: f64 = 0.97;

/// Gathers the gradients, in the order of the tokens.
pub(super) struct Gradients {
    /// The size of each row's weights, with which its errors go.
    row_sizes: Vec<f32>,
    costs: Vec<f32>,
    covariance: Option<Moments>,
    first_held_out: usize,
    held_out: Vec<f32>,
}

#[derive(Default)]
pub(super) struct Importance {
    /// What rounding errors cost at each token.
    pub(super) tokens: Vec<f32>,
    /// The upper triangle of the gradients' covariance. Empty if feedback between rows would not pay.
    pub(super) covariance: Vec<bf16>,
    /// What folding multiplies each row's gradient by.
    pub(super) rows: Vec<f32>,
}

impl Gradients {
    /// Rows hardly interact before an activation, so their covariance can be spared there.
    pub(super) fn new(row_powers: Vec<f32>, tokens: usize, rows_interact: bool) -> Result<Self> {
        Ok(Self {
            covariance: rows_interact.then(|| Moments::new(row_powers.len())).transpose()?,
            row_sizes: row_powers.into_iter().map(f32::sqrt).collect(),
            costs: vec![],
            first_held_out: first_held_out(tokens),
            held_out: vec![],
        })
    }

    /// Returns the tokens' costs.
    pub(super) fn add(&mut self, cpu: &Cpu, gradient: &[f32]) -> Result<Vec<f32>> {
        let rows = self.row_sizes.len();
        if let Some(covariance) = &mut self.covariance {
            let count = self.first_held_out.saturating_sub(self.costs.len());
            let (training, held_out) = gradient.split_at(gradient.len().min(count * rows));
            add_to_covariance(cpu, covariance, training)?;
            self.held_out.extend(held_out);
        }
        let mut errors = vec![0.0; rows];
        let costs = Vec::from_iter(gradient.chunks(rows).map(|row| {
            for ((error, slope), size) in errors.iter_mut().zip(row).zip(&self.row_sizes) {
                *error = slope * size;
            }
            dot(&errors, &errors) as f32
        }));
        self.costs.extend(&costs);
        Ok(costs)
    }

    pub(super) fn into_importance(self, cpu: &Cpu) -> Result<Importance> {
        let rows = vec![1.0; self.row_sizes.len()];
        let mut importance = Importance { tokens: self.costs, covariance: vec![], rows };
        let Some(mut covariance) = self.covariance else { return Ok(importance) };
        let across =
            feedback_across(cpu, &covariance.to_triangle(), &importance.rows, covariance.tokens())?;
        if across.remaining_loss(cpu, &self.held_out)? < MAX_REMAINING_LOSS {
            add_to_covariance(cpu, &mut covariance, &self.held_out)?;
            importance.covariance =
                covariance.to_triangle().into_iter().map(bf16::from_f32).collect();
        }
        Ok(importance)
    }
}

impl Importance {
    /// What the first tokens' inputs are multiplied by in the statistics. Empty if all count alike.
    pub(super) fn factors(&self, tokens: usize) -> Vec<f32> {
        let costs = &self.tokens[..tokens];
        let mean = costs.iter().sum::<f32>() / costs.len() as f32;
        costs.iter().filter(|_| mean.is_normal()).map(|cost| token_factor(cost / mean)).collect()
    }

    /// The feedback between the rows.
    pub(super) fn across(&self, cpu: &Cpu) -> Result<Option<Feedback>> {
        if self.covariance.is_empty() {
            return Ok(None);
        }
        let covariance = Vec::from_iter(self.covariance.iter().map(|&value| value.into()));
        feedback_across(cpu, &covariance, &self.rows, self.tokens.len()).map(Some)
    }
}

/// The factor on a token's input. Its square is only the root of the cost, which is noisy.
pub(super) fn token_factor(cost: f32) -> f32 {
    cost.sqrt().sqrt()
}

/// Each row's sum of squares.
pub(super) fn powers(matrix: &[f32], width: usize) -> Vec<f32> {
    matrix.chunks(width).map(|row| dot(row, row) as f32).collect()
}

fn feedback_across(cpu: &Cpu, covariance: &[f32], rows: &[f32], tokens: usize) -> Result<Feedback> {
    let moments = Moments::from_triangle(covariance, rows, tokens.div_ceil(DISCOUNT))?;
    Ok(Feedback::new(cpu, &moments, None)?)
}

/// Each token is divided by the factor that its input is multiplied with, so it counts once in all.
fn add_to_covariance(cpu: &Cpu, covariance: &mut Moments, gradients: &[f32]) -> Result<()> {
    let inverse = |power: f32| if power.is_normal() { token_factor(power).recip() } else { 0.0 };
    let factors = Vec::from_iter(powers(gradients, covariance.columns()).into_iter().map(inverse));
    covariance.add_weighted(cpu, gradients, &factors).map_err(explain)
}

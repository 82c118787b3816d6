//! What an error costs in each of the input channels that a fold scales.

use super::gradients::token_factor;
use crate::Result;
use crate::decoder::explain;
use halfbyte::Cpu;
use halfbyte::calibrate::{Feedback, Moments};

/// With so many tokens, an expert's channels are scaled half as far as they suggest.
const DOUBTFUL_TOKENS: f32 = 64.0;

pub(super) struct Channels {
    columns: usize,
    /// The tokens that are not held out.
    pub(super) tokens: usize,
    statistics: Statistics,
}

enum Statistics {
    /// The held-out part is the weighted inputs themselves.
    Correlated { moments: Moments, held_out: Vec<f32> },
    /// Each channel's power.
    Independent { powers: Vec<f32>, held_out: Vec<f32> },
}

#[derive(Default)]
pub(super) struct ChannelCosts {
    pub(super) training: Vec<f32>,
    pub(super) held_out: Vec<f32>,
    /// From 0 to 1.
    pub(super) confidence: f32,
}

impl Channels {
    pub(super) fn new(columns: usize, are_independent: bool) -> Result<Self> {
        let statistics = if are_independent {
            Statistics::Independent { powers: vec![0.0; columns], held_out: vec![0.0; columns] }
        } else {
            Statistics::Correlated { moments: Moments::new(columns)?, held_out: vec![] }
        };
        Ok(Self { columns, tokens: 0, statistics })
    }

    /// Adds tokens with their `costs`. All after the first `training` are held out.
    pub(super) fn add(
        &mut self,
        cpu: &Cpu,
        input: &[f32],
        costs: &[f32],
        training: usize,
    ) -> Result<()> {
        let columns = self.columns;
        let training = training.min(costs.len());
        let factors = Vec::from_iter(costs.iter().copied().map(token_factor));
        let rows = input.chunks(columns).zip(&factors);
        match &mut self.statistics {
            Statistics::Correlated { moments, held_out } => {
                moments
                    .add_weighted(cpu, &input[..training * columns], &factors[..training])
                    .map_err(explain)?;
                for (row, factor) in rows.skip(training) {
                    held_out.extend(row.iter().map(|value| value * factor));
                }
            }
            Statistics::Independent { powers, held_out } => {
                for (token, (row, factor)) in rows.enumerate() {
                    let sums = if token < training { &mut *powers } else { &mut *held_out };
                    for (sum, value) in sums.iter_mut().zip(row) {
                        *sum += (value * factor).powi(2);
                    }
                }
            }
        }
        self.tokens += training;
        Ok(())
    }

    pub(super) fn into_costs(self, cpu: &Cpu) -> Result<ChannelCosts> {
        Ok(match self.statistics {
            Statistics::Correlated { moments, held_out } => {
                let feedback = Feedback::new(cpu, &moments, None)?;
                ChannelCosts {
                    training: feedback.column_costs(),
                    held_out: feedback.column_losses(cpu, &held_out)?,
                    confidence: 1.0,
                }
            }
            Statistics::Independent { powers, held_out } => {
                let confidence = self.tokens as f32 / (self.tokens as f32 + DOUBTFUL_TOKENS);
                ChannelCosts { training: powers, held_out, confidence }
            }
        })
    }
}

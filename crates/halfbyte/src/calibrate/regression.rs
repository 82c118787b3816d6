//! Finds the change of a layer's weights that best gives some wanted change of its outputs.

use super::Feedback;
use super::moments::{CHUNK_TOKENS, check_factors};
use crate::dense::integer::{Left, Lines, Right, add_product};
use crate::dense::panels::{PANEL, Panels, ZERO_ROW};
use crate::error::{check_len, count_rows};
use crate::{Cpu, Result};

/// The sum over tokens of the product of every input with every wanted change.
#[doc(hidden)]
pub struct Regression {
    products: Panels,
}

impl Regression {
    /// No tokens yet.
    pub fn new(inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self { products: Panels::zeroed(inputs, outputs)? })
    }

    /// Adds tokens, with `factors` as in [`Moments::add_weighted`](super::Moments::add_weighted).
    pub fn add(
        &mut self,
        cpu: &Cpu,
        inputs: &[f32],
        changes: &[f32],
        factors: &[f32],
    ) -> Result<()> {
        let (width, outputs) = (self.products.rows, self.products.columns);
        let tokens = count_rows("the input", inputs.len(), width)?;
        check_len("the changes", changes.len(), tokens, outputs)?;
        check_factors(factors, tokens)?;
        let chunks =
            inputs.chunks(CHUNK_TOKENS * width).zip(changes.chunks(CHUNK_TOKENS * outputs));
        for (index, (inputs, changes)) in chunks.enumerate() {
            let factors = factors.get(index * CHUNK_TOKENS..).unwrap_or_default();
            let left = Left::new(cpu, Lines::columns(inputs, width, factors));
            let right = Right::new(cpu, Lines::columns(changes, outputs, factors));
            add_product(cpu, &left, &right, false, &mut self.products);
        }
        Ok(())
    }

    /// The change of the weights, with a row per output. `feedback` comes from the same inputs, and
    /// its damping is the ridge.
    pub fn solve(&self, cpu: &Cpu, feedback: &Feedback) -> Result<Vec<f32>> {
        let width = self.products.rows;
        let order = &feedback.order;
        check_len("a row of the feedback", order.len(), 1, width)?;
        let mut changes = vec![0.0; self.products.columns * width];
        if feedback.costs.is_empty() {
            return Ok(changes);
        }
        cpu.pool.for_each_chunk(&mut changes, PANEL * width, |start, rows| {
            let products = self.products.panel(start / width / PANEL);
            let mut places = Vec::from_iter(order.iter().map(|&column| products[column]));
            places.resize(products.len(), ZERO_ROW);
            feedback.solve(cpu.kernels(), &mut places);
            for (lane, row) in rows.chunks_mut(width).enumerate() {
                for (&column, place) in order.iter().zip(&places) {
                    row[column] = place.as_flattened()[lane];
                }
            }
        });
        Ok(changes)
    }
}

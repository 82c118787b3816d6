//! Quick products for gradients and drifts, of which only statistics are wanted.

use crate::dense::integer::{Left, Lines, Right, multiply};
use crate::error::count_rows;
use crate::{Cpu, Result};

/// A matrix in seven bits. Its products are within a few percent, and the same on every processor.
#[doc(hidden)]
pub struct RoughMatrix {
    lines: Right,
    inputs: usize,
}

impl RoughMatrix {
    /// Multiplies as a layer does, whose weights have rows of `columns` values.
    pub fn new(cpu: &Cpu, weights: &[f32], columns: usize) -> Result<Self> {
        count_rows("the matrix", weights.len(), columns)?;
        Ok(Self { lines: Right::new(cpu, Lines::rows(weights, columns)), inputs: columns })
    }

    /// Takes the gradient at that layer's output to the gradient at its input.
    pub fn transposed(cpu: &Cpu, weights: &[f32], columns: usize) -> Result<Self> {
        let rows = count_rows("the matrix", weights.len(), columns)?;
        Ok(Self { lines: Right::new(cpu, Lines::columns(weights, columns, &[])), inputs: rows })
    }

    /// A row of outputs for each row of `input`.
    pub fn multiply(&self, cpu: &Cpu, input: &[f32]) -> Result<Vec<f32>> {
        count_rows("the input", input.len(), self.inputs)?;
        Ok(multiply(cpu, &Left::new(cpu, Lines::rows(input, self.inputs)), &self.lines))
    }
}

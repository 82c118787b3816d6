//! Embedding tables and heads: matrices with a row per token.

use crate::Result;
use crate::checkpoint::Tensor;
use halfbyte::Cpu;
use halfbyte::format::{Matrix, Q8_0};
use halfbyte::linear::Linear;
use std::ops::Range;

/// A table is the largest tensor of most models, so it is read and held in slabs of this many rows.
const SLAB_ROWS: usize = 1024;

pub(super) struct Table {
    pub(super) slabs: Vec<Linear>,
}

impl Table {
    /// Loads a matrix as Q8_0 if `narrow`, and else in its own type.
    pub(super) fn load(cpu: &Cpu, tensor: &Tensor, narrow: bool) -> Result<Self> {
        let columns = tensor.shape[1];
        let load = |range: Range<usize>| {
            let values = tensor.values(range.clone())?;
            let matrix = Matrix::new(values.floats(), range.len() / columns, columns)?;
            let slab = if narrow {
                Q8_0::encode(cpu, matrix).and_then(|weights| Linear::from_q8_0(cpu, &weights))
            } else {
                Linear::from_floats(cpu, matrix)
            };
            slab.map_err(|error| tensor.blame(error))
        };
        Ok(Self { slabs: cpu.map(slabs(tensor), load).into_iter().collect::<Result<_>>()? })
    }

    pub(super) fn width(&self) -> usize {
        self.slabs[0].shape().1
    }

    pub(super) fn read_row(&self, row: usize, output: &mut [f32]) -> Result<()> {
        Ok(self.slabs[row / SLAB_ROWS].read_row(row % SLAB_ROWS, output)?)
    }
}

/// The values of a table, in runs of whole rows.
pub(crate) fn slabs(tensor: &Tensor) -> impl Iterator<Item = Range<usize>> {
    let (len, step) = (tensor.len(), SLAB_ROWS * tensor.shape[1]);
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

/// Whether two tables of one shape hold the same values.
pub(super) fn are_equal(first: &Tensor, second: &Tensor) -> Result<bool> {
    for range in slabs(first) {
        if first.values(range.clone())? != second.values(range)? {
            return Ok(false);
        }
    }
    Ok(true)
}

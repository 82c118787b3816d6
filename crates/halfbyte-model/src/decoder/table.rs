//! Embedding tables and heads: matrices with a row per token.

use super::product::explain;
use crate::Result;
use crate::checkpoint::Tensor;
use halfbyte::Cpu;
use halfbyte::linear::{Linear, Scratch, forward_stacked};

pub(super) enum Table {
    /// Runs of rows, all but the last of equal length.
    Loaded(Vec<Linear>),
    /// Calibration needs few of the rows, so it reads them from the file.
    Stored(Tensor),
}

impl Table {
    pub(super) fn read_rows(&self, rows: &[usize], output: &mut [f32]) -> Result<()> {
        let width = output.len() / rows.len();
        for (&row, output) in rows.iter().zip(output.chunks_mut(width)) {
            match self {
                Self::Loaded(slabs) => {
                    let slab_rows = slabs[0].shape().0;
                    slabs[row / slab_rows].read_row(row % slab_rows, output)?;
                }
                Self::Stored(tensor) => {
                    output.copy_from_slice(&tensor.finite_values(row * width..(row + 1) * width)?);
                }
            }
        }
        Ok(())
    }

    pub(super) fn multiply(
        &self,
        cpu: &Cpu,
        input: &[f32],
        output: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        match self {
            Self::Loaded(slabs) => {
                forward_stacked(cpu, slabs, input, output, scratch).map_err(explain)
            }
            Self::Stored(_) => unreachable!("calibration computes no logits"),
        }
    }
}

//! Embedding tables and heads: matrices with a row per token.

use super::Logits;
use super::product::explain;
use crate::Result;
use crate::checkpoint::Tensor;
use halfbyte::Cpu;
use halfbyte::linear::{Linear, Scratch, forward_shortlisted, forward_stacked};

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
        exact: Logits,
        output: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Self::Loaded(slabs) = self else { unreachable!("calibration computes no logits") };
        let result = match exact {
            Logits::All => forward_stacked(cpu, slabs, input, output, scratch),
            Logits::Top(count) => forward_shortlisted(cpu, slabs, count, input, output, scratch),
        };
        result.map_err(explain)
    }
}

//! Tensors that get an adapter's changes as they are read, and keep their own type.

use crate::Result;
use crate::checkpoint::Tensor;
use crate::checkpoint::tensor::{Data, Values};
use halfbyte::Cpu;
use halfbyte::format::Matrix;
use halfbyte::linear::{Linear, Scratch};
use safetensors::Dtype;
use std::path::Path;
use std::sync::Arc;

/// The values that are merged at once.
const PIECE_VALUES: usize = 1 << 20;

/// What is added to one stored matrix: each row's `rank` numbers times each column's.
pub(super) struct LowRank {
    pub(super) rank: usize,
    pub(super) by_row: Vec<f32>,
    pub(super) by_column: Vec<f32>,
    /// If there are any, each row then gets this length.
    pub(super) magnitudes: Vec<f32>,
}

/// `updates` has one entry for each matrix of `stored`.
pub(super) fn merged(stored: &Tensor, updates: Vec<LowRank>, cpu: &Arc<Cpu>) -> Tensor {
    let data = Arc::new(Merged { stored: stored.clone(), updates, cpu: cpu.clone() });
    Tensor { data, offset: 0, ..stored.clone() }
}

/// The values of `trained` under the name and in the type of `stored`.
pub(super) fn replaced(stored: &Tensor, trained: &Tensor) -> Result<Tensor> {
    trained.values(0..0)?;
    let data = Arc::new(Cast { source: trained.clone(), like: stored.values(0..0)? });
    Ok(Tensor { data, offset: 0, ..stored.clone() })
}

struct Merged {
    stored: Tensor,
    updates: Vec<LowRank>,
    cpu: Arc<Cpu>,
}

impl Merged {
    /// Up to `count` merged rows, from row `first` of the whole stack to the end of its matrix.
    fn rows(&self, first: usize, count: usize) -> Result<Values> {
        let &[height, width] = self.stored.shape.last_chunk().unwrap_or(&[1; 2]);
        let LowRank { rank, by_row, by_column, magnitudes } = &self.updates[first / height];
        let top = first % height;
        let count = count.min(height - top);
        let stored = self.stored.values(first * width..(first + count) * width)?;

        let mut sums = vec![0.0; count * width];
        let layer = Linear::from_floats(&self.cpu, Matrix::new(&by_column[..], width, *rank)?)?;
        layer.forward(
            &self.cpu,
            &by_row[top * rank..][..count * rank],
            &mut sums,
            &mut Scratch::default(),
        )?;
        sums.iter_mut().zip(stored.floats().to_f32()).for_each(|(sum, weight)| *sum += weight);
        for (row, magnitude) in sums.chunks_mut(width).zip(magnitudes.iter().skip(top)) {
            let length = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
            let factor = if length > 0.0 { magnitude / length as f32 } else { 0.0 };
            row.iter_mut().for_each(|value| *value *= factor);
        }
        Ok(stored.in_own_type(sums))
    }
}

impl Data for Merged {
    fn path(&self) -> &Path {
        self.stored.data.path()
    }

    fn fill(&self, offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let width = self.stored.shape.last().copied().unwrap_or(1);
        let row_bytes = width * self.stored.dtype.bitsize() / 8;
        let mut start = offset as usize;
        while !buffer.is_empty() {
            let lead = start % row_bytes;
            let wanted = (lead + buffer.len()).div_ceil(row_bytes);
            let rows = self.rows(start / row_bytes, wanted.min(PIECE_VALUES.div_ceil(width)))?;
            let bytes = &rows.bytes()[lead..];
            let piece = buffer.split_off_mut(..bytes.len().min(buffer.len())).unwrap_or_default();
            piece.copy_from_slice(&bytes[..piece.len()]);
            start += piece.len();
        }
        Ok(())
    }

    fn type_in_file(&self) -> Option<Dtype> {
        self.stored.data.type_in_file()
    }
}

struct Cast {
    source: Tensor,
    /// No values, in the type to cast to.
    like: Values,
}

impl Data for Cast {
    fn path(&self) -> &Path {
        self.source.data.path()
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let size = self.like.in_own_type(vec![0.0]).bytes().len();
        let starts = (offset as usize / size..).step_by(PIECE_VALUES);
        for (start, piece) in starts.zip(buffer.chunks_mut(PIECE_VALUES * size)) {
            let values = self.source.finite_values(start..start + piece.len() / size)?;
            piece.copy_from_slice(self.like.in_own_type(values).bytes());
        }
        Ok(())
    }
}

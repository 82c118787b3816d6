//! llama.cpp's K and IQ formats, and its older ones with five bits or with offsets.

pub(crate) mod block;
pub(crate) mod types;

pub use types::GgmlType;

use super::{TASK_VALUES, blocks_per_row};
use crate::error::check_len;
use crate::{Cpu, Error, Result};

/// The most values in a block.
pub(crate) const MAX_BLOCK: usize = 256;

/// A matrix in one of llama.cpp's formats, as GGUF stores it.
///
/// ```
/// # use halfbyte::ScaleRule;
/// # use halfbyte::format::{Ggml, GgmlType, Matrix};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let matrix = Matrix::new(&[0.5f32; 512][..], 2, 256)?;
/// let q4_k = Ggml::encode(&cpu, matrix, GgmlType::Q4K, ScaleRule::Search)?;
/// assert_eq!(q4_k.as_bytes().len(), 2 * 144);
/// assert!(q4_k.decode(&cpu).iter().all(|value| (value - 0.5).abs() < 0.01));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Ggml {
    pub(crate) kind: GgmlType,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) bytes: Vec<u8>,
}

impl Ggml {
    /// Takes stored blocks. NaN and infinite scales are refused.
    pub fn from_bytes(kind: GgmlType, rows: usize, columns: usize, bytes: Vec<u8>) -> Result<Self> {
        let layout = kind.describe();
        let per_row = blocks_per_row(kind.name(), columns, layout.block_len)?;
        check_len("the block data", bytes.len(), rows, per_row.saturating_mul(layout.block_bytes))?;
        let is_broken =
            |block| layout.read_outer_scales(block).iter().any(|scale| !scale.is_finite());
        if let Some(index) = bytes.chunks(layout.block_bytes).position(is_broken) {
            let row = index / per_row;
            let block = index % per_row;
            return Err(Error::Scale(format!(
                "the scale of row {row}, block {block} is NaN or infinite"
            )));
        }
        Ok(Self { kind, rows, columns, bytes })
    }

    /// The values, row by row.
    pub fn decode(&self, cpu: &Cpu) -> Vec<f32> {
        let layout = self.kind.describe();
        let book = layout.codebook();
        let mut values = vec![0.0; self.rows * self.columns];
        cpu.pool.for_each_chunk(&mut values, TASK_VALUES, |start, values| {
            let codes = &mut [0; MAX_BLOCK][..layout.block_len];
            for (index, values) in values.chunks_mut(layout.block_len).enumerate() {
                let block = self.block(start / layout.block_len + index);
                let scales = layout.read_scales(block);
                layout.read_codes(block, codes);
                let groups =
                    values.chunks_mut(layout.group_len).zip(codes.chunks(layout.group_len));
                for (group, (values, codes)) in groups.enumerate() {
                    let [step, offset] = layout.grid(&scales, group);
                    for (value, &code) in values.iter_mut().zip(codes) {
                        *value = book.level(code) * step + offset;
                    }
                }
            }
        });
        values
    }

    /// The format.
    pub fn kind(&self) -> GgmlType {
        self.kind
    }

    /// The numbers of rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    /// The blocks, row by row.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn block(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.kind.block_bytes()..][..self.kind.block_bytes()]
    }

    /// The blocks of one row.
    pub(crate) fn row(&self, row: usize) -> impl Iterator<Item = &[u8]> {
        let per_row = self.columns / self.kind.block_len();
        (row * per_row..(row + 1) * per_row).map(|index| self.block(index))
    }
}

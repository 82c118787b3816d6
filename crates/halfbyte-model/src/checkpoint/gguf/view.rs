//! Tensors whose bytes are made on demand from the rows of a GGUF file's tensors.

use crate::Result;
use crate::architecture::gguf::{ValueHeads, ValueMap};
use crate::checkpoint::tensor::{Data, transpose};
use crate::gguf_file::TensorType;
use crate::scheme::gather_rows;
use crate::{Error, Scheme};
use halfbyte::{Cpu, Kernels};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// What is taken from stored rows.
#[derive(Clone, Copy)]
pub(super) enum Reading {
    /// Their bytes.
    Stored,
    /// Their values in f32, before llama.cpp's converter changed them.
    Widened(ValueMap),
    /// One of the tensors that the halfbyte layout has for their scheme.
    Part(usize),
}

/// One of the file's tensors, as rows.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) file: Arc<dyn Data>,
    pub(super) offset: u64,
    /// Where each of a matrix's stored rows belongs.
    pub(super) places: Vec<usize>,
}

#[derive(Clone)]
pub(super) struct View {
    pub(super) name: String,
    pub(super) origins: Vec<Origin>,
    pub(super) kind: TensorType,
    /// The outputs and inputs of each matrix.
    pub(super) shape: (usize, usize),
    pub(super) columns: Option<ValueHeads>,
    pub(super) reading: Reading,
    /// The bytes of a row once it is read.
    pub(super) row_bytes: usize,
    /// Whether matrices are wanted with a row per input.
    pub(super) transposes: bool,
}

impl Data for View {
    fn path(&self) -> &Path {
        self.origins[0].file.path()
    }

    fn fill(&self, offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let mut at = offset as usize;
        let matrix_bytes = self.shape.0 * self.row_bytes;
        while !buffer.is_empty() {
            let member = at / matrix_bytes;
            let start = at % matrix_bytes;
            let len = buffer.len().min(matrix_bytes - start);
            let rows = match self.transposes {
                true => 0..self.shape.0,
                false => start / self.row_bytes..(start + len).div_ceil(self.row_bytes),
            };
            let skipped = start - rows.start * self.row_bytes;
            let bytes = self.rows(member, rows)?;
            let (target, rest) = buffer.split_at_mut(len);
            target.copy_from_slice(&bytes[skipped..][..len]);
            (buffer, at) = (rest, at + len);
        }
        Ok(())
    }
}

impl View {
    fn rows(&self, member: usize, wanted: std::ops::Range<usize>) -> Result<Vec<u8>> {
        let row_bytes = self.row_bytes;
        let stored_bytes = self.kind.bytes(self.shape.1);
        let mut result = vec![0; wanted.len() * row_bytes];
        for Origin { file, offset, places } in &self.origins {
            let is_wanted = |place: &usize| wanted.contains(place);
            let Some(first) = places.iter().position(is_wanted) else { continue };
            let end = places.iter().rposition(is_wanted).map_or(first, |last| last + 1);
            let mut stored = vec![0; (end - first) * stored_bytes];
            file.fill(
                offset + ((member * places.len() + first) * stored_bytes) as u64,
                &mut stored,
            )?;
            let read = self.read(stored, end - first).map_err(|error| {
                Error::damaged(file.path(), format!("`{}` is invalid: {error}", self.name))
            })?;
            for (row, place) in read.chunks(row_bytes).zip(&places[first..]) {
                if is_wanted(place) {
                    self.restore_columns(row, &mut result[(place - wanted.start) * row_bytes..]);
                }
            }
        }
        Ok(match (self.transposes, row_bytes / self.shape.1) {
            (false, _) => result,
            (true, 2) => transpose(result.as_chunks::<2>().0, self.shape.1).into_flattened(),
            (true, _) => transpose(result.as_chunks::<4>().0, self.shape.1).into_flattened(),
        })
    }

    fn read(&self, stored: Vec<u8>, rows: usize) -> halfbyte::Result<Vec<u8>> {
        let shape = (rows, self.shape.1);
        let unpack = |scheme: Scheme| scheme.join_gguf(shape, &stored);
        Ok(match (self.reading, self.kind) {
            (Reading::Part(index), TensorType::Quantized(scheme)) => {
                scheme.split(&unpack(scheme)?).swap_remove(index).1
            }
            (Reading::Widened(map), kind) => {
                let values = match kind {
                    TensorType::Quantized(scheme) => {
                        unpack(scheme)?.decode(&Cpu::new(1, Kernels::fastest())?)
                    }
                    TensorType::Float(kind) => {
                        (0..rows * shape.1).map(|index| kind.read(&stored, index)).collect()
                    }
                };
                values.into_iter().flat_map(|value| map.invert(value).to_le_bytes()).collect()
            }
            (Reading::Stored | Reading::Part(_), _) => stored,
        })
    }

    fn restore_columns(&self, row: &[u8], target: &mut [u8]) {
        let Some(heads) = self.columns else { return target[..row.len()].copy_from_slice(row) };
        let mut order = Vec::from_iter(0..heads.count);
        let sources = heads.sources();
        order.sort_by_key(|&stored| sources[stored]);
        target[..row.len()].copy_from_slice(&gather_rows(row, heads.count, &order));
    }
}

/// A tensor that the file implies.
pub(super) struct Bytes(pub(super) Vec<u8>, pub(super) PathBuf);

impl Data for Bytes {
    fn path(&self) -> &Path {
        &self.1
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
        Ok(())
    }
}

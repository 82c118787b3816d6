//! A tensor whose rows and columns are multiplied by factors as it is read.

use super::Tensor;
use super::tensor::Data;
use crate::Result;
use crate::architecture::Weight;
use half::{bf16, f16};
use safetensors::Dtype;
use std::path::Path;
use std::sync::Arc;

/// The factors of a weight, for one member of a stack after another.
pub(crate) struct Factors {
    /// A vector has one for each of its values.
    pub(crate) rows: Vec<f32>,
    pub(crate) columns: Vec<f32>,
    /// What is added to a stored value before it is multiplied, and taken off afterwards.
    pub(crate) offset: f32,
    members: usize,
    transposed: bool,
}

impl Factors {
    pub(crate) fn of_matrix(weight: &Weight) -> Self {
        let ((rows, columns), members) = (weight.matrix_shape(), weight.members());
        let (rows, columns) = (vec![1.0; members * rows], vec![1.0; members * columns]);
        Self { rows, columns, offset: 0.0, members, transposed: weight.transposed }
    }

    pub(crate) fn of_vector(weight: &Weight) -> Self {
        let rows = vec![1.0; weight.shape.iter().product()];
        Self { rows, columns: vec![1.0], offset: 0.0, members: 1, transposed: false }
    }
}

struct Rescaled {
    source: Tensor,
    factors: Factors,
}

impl Tensor {
    /// The results are rounded to the tensor's own type, which must be floating point.
    pub(super) fn rescaled(&self, factors: Factors) -> Self {
        let data = Arc::new(Rescaled { source: self.clone(), factors });
        Self { data, offset: 0, ..self.clone() }
    }
}

impl Rescaled {
    /// `first` is the index of the first of the values in `bytes`.
    fn scale<const SIZE: usize>(
        &self,
        first: usize,
        bytes: &mut [u8],
        decode: impl Fn([u8; SIZE]) -> f32,
        encode: impl Fn(f32) -> [u8; SIZE],
    ) {
        let Factors { rows, columns, offset, members, transposed } = &self.factors;
        let (outer, inner) = if *transposed { (columns, rows) } else { (rows, columns) };
        let (height, width) = (outer.len() / members, inner.len() / members);
        let mut index = first;
        let mut rest = bytes.as_chunks_mut::<SIZE>().0;
        while !rest.is_empty() {
            let line = index / width;
            let place = index % width;
            let run = rest.split_off_mut(..rest.len().min(width - place)).unwrap_or_default();
            index += run.len();
            for (value, factor) in run.iter_mut().zip(&inner[line / height * width + place..]) {
                *value = encode((decode(*value) + offset) * (factor * outer[line]) - offset);
            }
        }
    }
}

impl Data for Rescaled {
    fn path(&self) -> &Path {
        self.source.data.path()
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.source.data.fill(self.source.offset + offset, buffer)?;
        let first = offset as usize / (self.source.dtype.bitsize() / 8);
        match self.source.dtype {
            Dtype::F16 => self.scale(
                first,
                buffer,
                |bytes| f16::from_le_bytes(bytes).into(),
                |value| f16::from_f32(value).to_le_bytes(),
            ),
            Dtype::BF16 => self.scale(
                first,
                buffer,
                |bytes| bf16::from_le_bytes(bytes).into(),
                |value| bf16::from_f32(value).to_le_bytes(),
            ),
            _ => self.scale(first, buffer, f32::from_le_bytes, f32::to_le_bytes),
        }
        Ok(())
    }

    fn type_in_file(&self) -> Option<Dtype> {
        self.source.data.type_in_file()
    }
}

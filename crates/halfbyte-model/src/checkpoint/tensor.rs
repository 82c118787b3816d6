//! Stored tensors, whose values are read on demand.

use crate::architecture::guess::{is_derived_buffer, is_quantized_part};
use crate::{Error, Result};
use bytemuck::Pod;
use half::{bf16, f16};
use halfbyte::Cpu;
use halfbyte::format::{Floats, Matrix};
use safetensors::Dtype;
use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// How much of a tensor is held at once when it need not be whole. It fits the L2 cache.
const PIECE_BYTES: usize = 1 << 19;

/// Where tensors' bytes come from.
pub(super) trait Data: Send + Sync {
    /// The file that errors name.
    fn path(&self) -> &Path;
    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;
    /// The one-byte type in the file, if the values are widened as they are read.
    fn type_in_file(&self) -> Option<Dtype> {
        None
    }
}

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: usize,
    pub(super) data: Arc<dyn Data>,
    pub(super) offset: u64,
}

/// Floating-point values in their stored type.
#[derive(PartialEq)]
pub(crate) enum Values {
    F32(Vec<f32>),
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
}

impl From<Floats<'_>> for Values {
    fn from(floats: Floats) -> Self {
        match floats {
            Floats::F16(values) => Self::F16(values.to_vec()),
            Floats::Bf16(values) => Self::Bf16(values.to_vec()),
            other => Self::F32(other.to_f32()),
        }
    }
}

impl Tensor {
    pub(crate) fn is_float(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16)
    }

    pub(crate) fn module(&self) -> &str {
        module_of(&self.name)
    }

    /// Its type and size in the file.
    pub(crate) fn stored(&self) -> (Dtype, usize) {
        self.data.type_in_file().map_or((self.dtype, self.bytes), |dtype| (dtype, self.len()))
    }

    /// Whether it holds codes or scales, although it belongs to no layer that is recognized.
    pub(crate) fn is_foreign(&self) -> bool {
        let has_bytes =
            matches!(self.dtype, Dtype::U8 | Dtype::I8 | Dtype::F8_E4M3 | Dtype::F8_E5M2);
        let is_byte_matrix = has_bytes && self.shape.len() > 1 && !is_derived_buffer(&self.name);
        is_byte_matrix || is_quantized_part(&self.name)
    }

    /// One entry of the first dimension.
    pub(crate) fn member(&self, index: usize, name: String) -> Self {
        let bytes = self.bytes / self.shape[0];
        let shape = self.shape[1..].into();
        Self { name, shape, bytes, offset: self.offset + (index * bytes) as u64, ..self.clone() }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn fill(&self, start: usize, buffer: &mut [u8]) -> Result<()> {
        self.data.fill(self.offset + start as u64, buffer)
    }

    /// Reads a range of the data, counted in `T`s.
    pub(crate) fn read<T: Pod>(&self, range: Range<usize>) -> Result<Vec<T>> {
        let mut values = bytemuck::try_zeroed_vec(range.len()).map_err(|()| {
            let problem = format!("not enough memory to read `{}`", self.name);
            Error::Core(halfbyte::Error::Resource(problem))
        })?;
        self.fill(range.start * size_of::<T>(), bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub(crate) fn read_all(&self) -> Result<Vec<u8>> {
        self.read(0..self.bytes)
    }

    pub(crate) fn values(&self, range: Range<usize>) -> Result<Values> {
        match self.dtype {
            Dtype::F32 => self.read(range).map(Values::F32),
            Dtype::F16 => self.read(range).map(Values::F16),
            Dtype::BF16 => self.read(range).map(Values::Bf16),
            other => Err(Error::Unsupported(format!(
                "{}: `{}` is {other}; save the model in f32, f16 or bf16",
                self.data.path().display(),
                self.name
            ))),
        }
    }

    /// All values of a matrix, with its axes swapped if `transposed`.
    pub(crate) fn matrix(&self, transposed: bool) -> Result<Values> {
        let values = self.values(0..self.len())?;
        Ok(if transposed { values.transposed(self.shape[1]) } else { values })
    }

    /// Visits the data a piece at a time, and returns the largest magnitude if it is floating
    /// point. A NaN or an infinity is an error.
    pub(crate) fn scan(
        &self,
        cpu: &Cpu,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<f32> {
        let mut buffer = vec![0u32; self.bytes.min(PIECE_BYTES).div_ceil(4)];
        let mut largest = 0f32;
        for start in (0..self.bytes).step_by(PIECE_BYTES) {
            let piece =
                &mut bytemuck::cast_slice_mut(&mut buffer)[..PIECE_BYTES.min(self.bytes - start)];
            self.fill(start, piece)?;
            let floats = match self.dtype {
                Dtype::F32 => Some((Floats::F32(bytemuck::cast_slice(piece)), 4)),
                Dtype::F16 => Some((Floats::F16(bytemuck::cast_slice(piece)), 2)),
                Dtype::BF16 => Some((Floats::Bf16(bytemuck::cast_slice(piece)), 2)),
                _ => None,
            };
            let mut doubles = piece.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
            if self.dtype == Dtype::F64 && !doubles.all(f64::is_finite) {
                return Err(self.blame(halfbyte::Error::NonFinite { row: 0, column: 0 }));
            }
            if let Some((floats, size)) = floats {
                let magnitude = Matrix::new(floats, 1, piece.len() / size)?.max_magnitude(cpu);
                largest = largest.max(magnitude.map_err(|error| self.blame(error))?);
            }
            visit(piece)?;
        }
        Ok(largest)
    }

    /// All values, which must be finite.
    pub(crate) fn to_f32(&self) -> Result<Vec<f32>> {
        self.finite_values(0..self.len())
    }

    pub(crate) fn finite_values(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let values = self.values(range)?.floats().to_f32();
        match values.iter().position(|value| !value.is_finite()) {
            Some(column) => Err(self.blame(halfbyte::Error::NonFinite { row: 0, column })),
            None => Ok(values),
        }
    }

    /// Whether another tensor of this shape holds the same values in the same type.
    pub(crate) fn has_values_of(&self, other: &Self) -> Result<bool> {
        for start in (0..self.len()).step_by(PIECE_BYTES) {
            let piece = start..self.len().min(start + PIECE_BYTES);
            if self.values(piece.clone())? != other.values(piece)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Attributes an error of the core to this tensor.
    pub(crate) fn blame(&self, error: halfbyte::Error) -> Error {
        match error {
            halfbyte::Error::NonFinite { .. } => self.fault("holds NaN or infinite values"),
            halfbyte::Error::Resource(_) => error.into(),
            _ => self.fault(format!("is invalid: {error}")),
        }
    }

    pub(crate) fn fault(&self, predicate: impl Display) -> Error {
        Error::damaged(self.data.path(), format!("`{}` {predicate}", self.name))
    }
}

impl Values {
    pub(crate) fn floats(&self) -> Floats<'_> {
        match self {
            Self::F32(values) => Floats::F32(values),
            Self::F16(values) => Floats::F16(values),
            Self::Bf16(values) => Floats::Bf16(values),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::F16(values) => values.len(),
            Self::Bf16(values) => values.len(),
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice(values),
            Self::F16(values) => bytemuck::cast_slice(values),
            Self::Bf16(values) => bytemuck::cast_slice(values),
        }
    }

    /// Other values, rounded to the type of these.
    pub(crate) fn in_own_type(&self, values: Vec<f32>) -> Self {
        match self {
            Self::F32(_) => Self::F32(values),
            Self::F16(_) => Self::F16(values.into_iter().map(f16::from_f32).collect()),
            Self::Bf16(_) => Self::Bf16(values.into_iter().map(bf16::from_f32).collect()),
        }
    }

    /// Swaps the axes of a row-major matrix with `columns` columns.
    pub(crate) fn transposed(&self, columns: usize) -> Self {
        match self {
            Self::F32(values) => Self::F32(transpose(values, columns)),
            Self::F16(values) => Self::F16(transpose(values, columns)),
            Self::Bf16(values) => Self::Bf16(transpose(values, columns)),
        }
    }
}

/// A tensor's name without its last part.
pub(super) fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(module, _)| module)
}

pub(super) fn transpose<T: Pod>(values: &[T], columns: usize) -> Vec<T> {
    // A band of rows at a time fills whole cache lines of the result.
    const BAND: usize = 32;
    let rows = values.len() / columns;
    let mut result = bytemuck::zeroed_vec(values.len());
    for (top, band) in (0..).step_by(BAND).zip(values.chunks(BAND * columns)) {
        for (column, target) in result.chunks_mut(rows).enumerate() {
            for (target, row) in target[top..].iter_mut().zip(band.chunks(columns)) {
                *target = row[column];
            }
        }
    }
    result
}

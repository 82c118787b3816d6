//! A matrix in any quantized format.

use super::{Blockwise, Nvfp4, Q8_0};
use crate::Cpu;

/// Quantized weights, with a row per output.
///
/// ```
/// # use halfbyte::format::{Packed, Q8_0};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// let packed = Packed::Q8_0(Q8_0::encode(&cpu, matrix)?);
/// assert_eq!((packed.shape(), packed.bytes()), ((2, 32), 68));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Packed {
    /// NVIDIA's 4-bit floats.
    Nvfp4(Nvfp4),
    /// llama.cpp's 8-bit blocks.
    Q8_0(Q8_0),
    /// Integers, NormalFloat or Q4_0.
    Blockwise(Blockwise),
}

impl Packed {
    /// The numbers of rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Nvfp4(matrix) => matrix.shape(),
            Self::Q8_0(matrix) => matrix.shape(),
            Self::Blockwise(matrix) => matrix.shape(),
        }
    }

    /// The bytes of the codes and of every scale.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Nvfp4(matrix) => matrix.codes().len() + matrix.scales().len() + size_of::<f32>(),
            Self::Q8_0(matrix) => matrix.as_bytes().len(),
            Self::Blockwise(matrix) => matrix.bytes(),
        }
    }

    /// The values, row by row.
    pub fn decode(&self, cpu: &Cpu) -> Vec<f32> {
        match self {
            Self::Nvfp4(matrix) => matrix.decode(cpu),
            Self::Q8_0(matrix) => matrix.decode(cpu),
            Self::Blockwise(matrix) => matrix.decode(cpu),
        }
    }
}

//! A matrix in any quantized format.

use super::{Blockwise, Ggml, Mxfp4, Nvfp4, Q8_0};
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
    /// The Open Compute Project's 4-bit floats.
    Mxfp4(Mxfp4),
    /// llama.cpp's K and IQ formats, and its other blocks of 32.
    Ggml(Ggml),
}

/// A borrowed [`Packed`] that other crates can match exhaustively, so that a new format breaks
/// their build and not their output.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub enum PackedView<'a> {
    Nvfp4(&'a Nvfp4),
    Mxfp4(&'a Mxfp4),
    Q8_0(&'a Q8_0),
    Blockwise(&'a Blockwise),
    Ggml(&'a Ggml),
}

impl Packed {
    /// The matrix, for an exhaustive match.
    #[doc(hidden)]
    pub fn view(&self) -> PackedView<'_> {
        match self {
            Self::Nvfp4(matrix) => PackedView::Nvfp4(matrix),
            Self::Mxfp4(matrix) => PackedView::Mxfp4(matrix),
            Self::Q8_0(matrix) => PackedView::Q8_0(matrix),
            Self::Blockwise(matrix) => PackedView::Blockwise(matrix),
            Self::Ggml(matrix) => PackedView::Ggml(matrix),
        }
    }

    /// The numbers of rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Nvfp4(matrix) => matrix.shape(),
            Self::Mxfp4(matrix) => matrix.shape(),
            Self::Q8_0(matrix) => matrix.shape(),
            Self::Blockwise(matrix) => matrix.shape(),
            Self::Ggml(matrix) => matrix.shape(),
        }
    }

    /// The bytes of the codes and of every scale.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Nvfp4(matrix) => matrix.codes().len() + matrix.scales().len() + size_of::<f32>(),
            Self::Mxfp4(matrix) => matrix.codes().len() + matrix.scales().len(),
            Self::Q8_0(matrix) => matrix.as_bytes().len(),
            Self::Blockwise(matrix) => matrix.bytes(),
            Self::Ggml(matrix) => matrix.as_bytes().len(),
        }
    }

    /// The values, row by row.
    pub fn decode(&self, cpu: &Cpu) -> Vec<f32> {
        match self {
            Self::Nvfp4(matrix) => matrix.decode(cpu),
            Self::Mxfp4(matrix) => matrix.decode(cpu),
            Self::Q8_0(matrix) => matrix.decode(cpu),
            Self::Blockwise(matrix) => matrix.decode(cpu),
            Self::Ggml(matrix) => matrix.decode(cpu),
        }
    }
}

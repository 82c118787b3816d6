//! Matrix products on packed weights.
//!
//! Inputs and outputs are row-major `f32` matrices with a row per token. A quantized layer rounds
//! its input to eight bits in blocks of 16 and multiplies integers; it never expands its weights.

mod activations;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod kernel;
mod product;
mod scalar;
mod tiles;
#[cfg(target_arch = "x86_64")]
mod vnni;

pub use activations::Scratch;
pub use product::{forward_stacked, forward_swiglu};

use crate::error::check_len;
use crate::format::{Floats, Matrix, Nvfp4, Q8_0};
use crate::{Cpu, Error, Result};
use half::{bf16, f16};
use tiles::{ByteTiles, IntegerTiles, NibbleTiles, PerRow, TILE_ROWS, Tiled};

/// A layer that computes `input · weightsᵀ + bias`.
#[derive(Debug)]
pub struct Linear {
    rows: usize,
    columns: usize,
    weights: Weights,
    /// Multiplies every weight.
    factor: f32,
    /// An entry per tile, or none.
    bias: Vec<PerRow<f32>>,
}

#[derive(Debug)]
enum Weights {
    Nibbles(NibbleTiles),
    Bytes(ByteTiles),
    F32(Tiled<PerRow<f32>>),
    F16(Tiled<PerRow<f16>>),
    Bf16(Tiled<PerRow<bf16>>),
}

/// An instruction set's integer kernels. Each adds one tile's products with a group of tokens to
/// `sums`, which has an entry per token.
trait IntegerKernels {
    fn multiply_nibbles(self, weights: &NibbleTiles, tile: usize, group: &Group, sums: &mut Sums);
    fn multiply_bytes(self, weights: &ByteTiles, tile: usize, group: &Group, sums: &mut Sums);
}

/// The rounded inputs of a group of tokens, as `[block][token]`.
type Group = [activations::ActivationBlock];
/// A tile's outputs for each token of a group.
type Sums = [PerRow<f32>];

impl Linear {
    /// Packs NVFP4 weights for the kernels, at the same size.
    pub fn from_nvfp4(cpu: &Cpu, weights: &Nvfp4) -> Result<Self> {
        Self::new(weights.shape(), || {
            let (tiles, factor) = NibbleTiles::from_nvfp4(cpu, weights)?;
            Ok((Weights::Nibbles(tiles), factor))
        })
    }

    /// Packs Q8_0 weights for the kernels, at the same size.
    pub fn from_q8_0(cpu: &Cpu, weights: &Q8_0) -> Result<Self> {
        Self::new(weights.shape(), || {
            Ok((Weights::Bytes(ByteTiles::from_q8_0(cpu, weights)?), 1.0))
        })
    }

    /// Copies unquantized weights of any width in their own type. The layer computes in `f32`.
    pub fn from_floats(cpu: &Cpu, weights: Matrix) -> Result<Self> {
        let Matrix { values, rows, columns } = weights;
        Self::new((rows, columns), || {
            weights.max_magnitude(cpu)?;
            let weights = match values {
                Floats::F32(values) => Weights::F32(Tiled::interleave(cpu, values, columns)?),
                Floats::F16(values) => Weights::F16(Tiled::interleave(cpu, values, columns)?),
                Floats::Bf16(values) => Weights::Bf16(Tiled::interleave(cpu, values, columns)?),
            };
            Ok((weights, 1.0))
        })
    }

    fn new(
        (rows, columns): (usize, usize),
        pack: impl FnOnce() -> Result<(Weights, f32)>,
    ) -> Result<Self> {
        if rows == 0 || columns == 0 {
            return Err(Error::Shape(format!("a layer cannot be {rows} × {columns}")));
        }
        let (weights, factor) = pack()?;
        Ok(Self { rows, columns, weights, factor, bias: Vec::new() })
    }

    /// Adds a bias, with a value per output.
    pub fn with_bias(mut self, bias: &[f32]) -> Result<Self> {
        check_len("the bias", bias.len(), 1, self.rows)?;
        self.bias = vec![[0.0; TILE_ROWS]; self.rows.div_ceil(TILE_ROWS)];
        self.bias.as_flattened_mut()[..self.rows].copy_from_slice(bias);
        Ok(self)
    }

    /// The numbers of outputs and inputs.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    /// The bytes that the weights and their block scales occupy.
    pub fn weight_bytes(&self) -> usize {
        match &self.weights {
            Weights::Nibbles(tiles) => tiles.codes.bytes() + tiles.scales.bytes(),
            Weights::Bytes(tiles) => tiles.codes.bytes() + tiles.scales.bytes(),
            Weights::F32(tiles) => tiles.bytes(),
            Weights::F16(tiles) => tiles.bytes(),
            Weights::Bf16(tiles) => tiles.bytes(),
        }
    }

    /// Applies the layer to any number of tokens.
    pub fn forward(
        &self,
        cpu: &Cpu,
        input: &[f32],
        output: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        forward_stacked(cpu, std::slice::from_ref(self), input, output, scratch)
    }

    /// Decodes one row of the weights, which lets a tied head serve as the embedding table.
    pub fn read_row(&self, row: usize, output: &mut [f32]) -> Result<()> {
        check_len("the output", output.len(), 1, self.columns)?;
        if row >= self.rows {
            return Err(Error::Shape(format!("row {row} is beyond the layer's {}", self.rows)));
        }
        match &self.weights {
            Weights::Nibbles(tiles) => tiles.read_row(row, output),
            Weights::Bytes(tiles) => tiles.read_row(row, output),
            Weights::F32(tiles) => tiles.read_row(row, output),
            Weights::F16(tiles) => tiles.read_row(row, output),
            Weights::Bf16(tiles) => tiles.read_row(row, output),
        }
        output.iter_mut().for_each(|value| *value *= self.factor);
        Ok(())
    }
}

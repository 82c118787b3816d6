//! Matrix products on packed weights.
//!
//! Inputs and outputs are row-major `f32` matrices with a row per token. By default a quantized
//! layer rounds its input to eight bits and multiplies integers. It never expands all its weights.

mod activations;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod blueprint;
mod decode;
mod experts;
mod floats;
mod gate_up;
mod ggml_scales;
mod input;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod kernel;
#[cfg(target_arch = "aarch64")]
mod neon;
mod nibbles;
#[cfg(target_arch = "x86_64")]
mod pairs;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod plane_kernel;
mod planes;
mod prefetch;
mod product;
mod ranges;
mod routing;
mod runs;
mod scalar;
mod shards;
mod shortlist;
mod split;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod staggered;
mod tiles;
mod transposed;
#[cfg(target_arch = "x86_64")]
mod vnni;

pub use activations::Scratch;
#[doc(hidden)]
pub use blueprint::{Blueprint, BorrowedLinear};
pub use experts::{experts_down, experts_up};
pub use gate_up::{GateUp, forward_swiglu};
pub use input::Inputs;
pub use product::forward_stacked;
pub use routing::Routing;
pub use shards::Shards;
pub use shortlist::forward_shortlisted;

use crate::error::check_len;
use crate::format::{Blockwise, Floats, Matrix, Nvfp4, Packed, Q8_0};
use crate::{Cpu, Error, Result};
use half::{bf16, f16};
use nibbles::{E4m3, E8m0, NibbleTiles, ScaleType};
use planes::PlaneTiles;
use split::SplitTiles;
use tiles::{ByteTiles, IntegerTiles, PerRow, TILE_ROWS, Tiled, restore_q8_0};

/// What a quantized layer does to its input.
///
/// ```
/// # use halfbyte::linear::Compute;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// # let nvfp4 = halfbyte::format::Nvfp4::encode(&cpu, matrix, halfbyte::ScaleRule::Max)?;
/// # let layer = halfbyte::linear::Linear::from_nvfp4(&cpu, &nvfp4)?;
/// assert_eq!(layer.compute(), Compute::Int8);
/// let w4a4 = layer.with_compute(Compute::Nvfp4 { input_scale: 0.01 })?;
/// assert_ne!(w4a4.compute(), Compute::Int8);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Compute {
    /// Rounds it to eight bits in blocks of 16, which is fastest. Blockwise weights whose ranges end
    /// inside such a block compute as with `Float`.
    Int8,
    /// Leaves it unrounded.
    Float,
    /// W4A4, for NVFP4 weights: encodes it as NVFP4, as a Blackwell GPU does.
    Nvfp4 {
        /// The input's global scale.
        input_scale: f32,
    },
}

/// A layer that computes `input · weightsᵀ + bias`.
///
/// ```
/// # use halfbyte::ScaleRule;
/// # use halfbyte::format::{Matrix, Nvfp4, Packed};
/// # use halfbyte::linear::{Linear, Scratch};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let weights = Nvfp4::encode(&cpu, Matrix::new(&[1.5f32; 64][..], 2, 32)?, ScaleRule::Max)?;
/// let layer = Linear::from_nvfp4(&cpu, &weights)?.with_bias(&[0.0, 1.0])?;
/// let mut output = [0.0; 2];
/// layer.forward(&cpu, &[1.0; 32], &mut output, &mut Scratch::default())?;
/// assert_eq!(output.map(f32::round), [48.0, 49.0]);
/// assert_eq!(layer.to_packed(&cpu)?, Packed::Nvfp4(weights));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Linear {
    rows: usize,
    columns: usize,
    weights: Weights,
    compute: Compute,
    /// Multiplies every weight.
    factor: f32,
    /// An entry per tile, or none.
    bias: Vec<PerRow<f32>>,
}

#[derive(Debug)]
enum Weights {
    Nvfp4(NibbleTiles<E4m3>),
    Mxfp4(NibbleTiles<E8m0>),
    Bytes(ByteTiles),
    Split(SplitTiles),
    Planes(PlaneTiles),
    /// Blockwise weights that cannot be tiled.
    Ragged(Blockwise),
    F32(Tiled<PerRow<f32>>),
    F16(Tiled<PerRow<f16>>),
    Bf16(Tiled<PerRow<bf16>>),
}

/// An instruction set's integer kernels. Each leaves one tile's products with a group of tokens in
/// `sums`, which has an entry per token and starts at zero.
trait IntegerKernels {
    fn multiply_bytes(self, weights: &ByteTiles, tile: usize, group: &Group, sums: &mut Sums);
    fn multiply_split(self, weights: &SplitTiles, tile: usize, group: &Group, sums: &mut Sums);
    fn multiply_planes(self, weights: &PlaneTiles, tile: usize, group: &Group, sums: &mut Sums);
}

/// The same for four-bit codes under scales of type `E`.
trait NibbleKernel<E: ScaleType> {
    fn multiply_nibbles(
        self,
        weights: &NibbleTiles<E>,
        tile: usize,
        group: &Group,
        sums: &mut Sums,
    );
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
            Ok((Weights::Nvfp4(tiles), factor))
        })
    }

    /// Packs Q8_0 weights for the kernels, at the same size.
    pub fn from_q8_0(cpu: &Cpu, weights: &Q8_0) -> Result<Self> {
        Self::new(weights.shape(), || {
            Ok((Weights::Bytes(ByteTiles::from_q8_0(cpu, weights)?), 1.0))
        })
    }

    /// The same layer as [`from_q8_0`](Self::from_q8_0) gives, laid out for [`forward_shortlisted`].
    #[doc(hidden)]
    pub fn split_q8_0(cpu: &Cpu, weights: &Q8_0) -> Result<Self> {
        Self::new(weights.shape(), || {
            Ok((Weights::Split(SplitTiles::from_q8_0(cpu, weights)?), 1.0))
        })
    }

    /// Packs weights of any format for the kernels.
    pub fn from_packed(cpu: &Cpu, weights: &Packed) -> Result<Self> {
        match weights {
            Packed::Nvfp4(weights) => Self::from_nvfp4(cpu, weights),
            Packed::Mxfp4(weights) => Self::new(weights.shape(), || {
                Ok((Weights::Mxfp4(NibbleTiles::from_mxfp4(cpu, weights)?), 1.0))
            }),
            Packed::Q8_0(weights) => Self::from_q8_0(cpu, weights),
            Packed::Blockwise(weights) => Self::new(weights.shape(), || {
                let tiles = PlaneTiles::new(cpu, weights)?;
                Ok((tiles.map_or_else(|| Weights::Ragged(weights.clone()), Weights::Planes), 1.0))
            }),
            Packed::Ggml(weights) => Self::new(weights.shape(), || {
                Ok((Weights::Planes(PlaneTiles::from_ggml(cpu, weights)?), 1.0))
            }),
        }
    }

    /// The quantized weights that the layer was made from, byte for byte.
    pub fn to_packed(&self, cpu: &Cpu) -> Result<Packed> {
        let (rows, columns) = self.shape();
        match &self.weights {
            Weights::Nvfp4(tiles) => tiles.restore(rows, columns, self.factor).map(Packed::Nvfp4),
            Weights::Mxfp4(tiles) => tiles.restore(rows, columns).map(Packed::Mxfp4),
            Weights::Bytes(tiles) => restore_q8_0(tiles, rows, columns).map(Packed::Q8_0),
            Weights::Split(tiles) => restore_q8_0(tiles, rows, columns).map(Packed::Q8_0),
            Weights::Planes(tiles) => Ok(tiles.restore(cpu, rows, columns)),
            Weights::Ragged(matrix) => Ok(Packed::Blockwise(matrix.clone())),
            Weights::F32(_) | Weights::F16(_) | Weights::Bf16(_) => {
                Err(Error::Setting("the layer is not quantized".into()))
            }
        }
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
        let layer = Self { rows, columns, weights, compute: Compute::Float, factor, bias: vec![] };
        layer.with_compute(Compute::Int8)
    }

    /// Chooses how the input is rounded.
    pub fn with_compute(mut self, compute: Compute) -> Result<Self> {
        self.compute = match (compute, &self.weights) {
            (Compute::Nvfp4 { input_scale }, Weights::Nvfp4(_)) => {
                Nvfp4::check_global_scale(input_scale).map(|()| compute)?
            }
            (Compute::Nvfp4 { .. }, _) => {
                return Err(Error::Setting("an input scale needs NVFP4 weights; drop it".into()));
            }
            (
                _,
                Weights::Nvfp4(_)
                | Weights::Mxfp4(_)
                | Weights::Bytes(_)
                | Weights::Split(_)
                | Weights::Planes(_),
            ) => compute,
            (_, Weights::Ragged(_) | Weights::F32(_) | Weights::F16(_) | Weights::Bf16(_)) => {
                Compute::Float
            }
        };
        Ok(self)
    }

    /// What the layer does to its input.
    pub fn compute(&self) -> Compute {
        self.compute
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
            Weights::Nvfp4(tiles) => tiles.codes.bytes() + tiles.scales.bytes(),
            Weights::Mxfp4(tiles) => tiles.codes.bytes() + tiles.scales.bytes(),
            Weights::Bytes(tiles) => tiles.codes.bytes() + tiles.scales.bytes(),
            Weights::Split(tiles) => tiles.bytes(),
            Weights::Planes(tiles) => tiles.bytes(),
            Weights::Ragged(matrix) => matrix.bytes(),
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
    #[doc(hidden)]
    pub fn read_row(&self, row: usize, output: &mut [f32]) -> Result<()> {
        check_len("the output", output.len(), 1, self.columns)?;
        if row >= self.rows {
            return Err(Error::Shape(format!("row {row} is beyond the layer's {}", self.rows)));
        }
        match &self.weights {
            Weights::Nvfp4(tiles) => tiles.read_row(row, output),
            Weights::Mxfp4(tiles) => tiles.read_row(row, output),
            Weights::Bytes(tiles) => tiles.read_row(row, output),
            Weights::Split(tiles) => tiles.read_row(row, output),
            Weights::Planes(tiles) => tiles.read_row(row, output),
            Weights::Ragged(matrix) => matrix.decode_from(row * self.columns, output),
            Weights::F32(tiles) => tiles.read_row(row, output),
            Weights::F16(tiles) => tiles.read_row(row, output),
            Weights::Bf16(tiles) => tiles.read_row(row, output),
        }
        output.iter_mut().for_each(|value| *value *= self.factor);
        Ok(())
    }
}

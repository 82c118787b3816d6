//! The first half of a [gated linear unit](https://arxiv.org/abs/2002.05202), which never stores
//! its two factors.

use super::activations::Scratch;
use super::input::{Batch, Input, Inputs};
use super::product::{store, task_shape, tiles_in, with_sums};
use super::tiles::{PerRow, TILE_ROWS};
use super::{Linear, Sums};
use crate::cpu::dispatch;
use crate::cpu::pool::Patch;
use crate::cpu::simd::{FloatVector, Simd};
use crate::error::check_len;
use crate::ops::Activation;
use crate::{Cpu, Error, Result};
use std::array::from_fn;

/// A gate projection and an up projection, in the arrangement that a checkpoint has them.
#[doc(hidden)]
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a box would cost each expert a cache miss")]
pub enum GateUp {
    /// Two layers, which may differ in format.
    Apart { gate: Linear, up: Linear },
    /// The gate's rows, then the up projection's.
    Halves(Linear),
    /// A row of the gate, a row of the up projection, and so on.
    Alternating(Linear),
}

impl GateUp {
    /// The layers, the gate first.
    pub fn layers(&self) -> impl Iterator<Item = &Linear> + Clone {
        self.borrowed().layers()
    }

    /// The number of outputs after gating.
    pub fn width(&self) -> usize {
        self.borrowed().width()
    }

    /// Gates the up projection of each token with its gate projection.
    pub fn forward(
        &self,
        cpu: &Cpu,
        activation: Activation,
        input: &[f32],
        output: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        self.borrowed().forward(cpu, activation, input.into(), output, scratch)
    }

    pub(super) fn borrowed(&self) -> GateUpRef<'_> {
        match self {
            Self::Apart { gate, up } => GateUpRef::Apart { gate, up },
            Self::Halves(layer) => GateUpRef::Halves(layer),
            Self::Alternating(layer) => GateUpRef::Alternating(layer),
        }
    }
}

/// Computes `silu(gate(input)) * up(input)` without storing either factor.
///
/// ```
/// # use halfbyte::linear::{Scratch, forward_swiglu};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// # let nvfp4 = halfbyte::format::Nvfp4::encode(&cpu, matrix, halfbyte::ScaleRule::Max)?;
/// # let layer = halfbyte::linear::Linear::from_nvfp4(&cpu, &nvfp4)?;
/// let (gate, up, mut output) = (&layer, &layer, [0.0; 2]);
/// forward_swiglu(&cpu, gate, up, &[0.25; 32], &mut output, &mut Scratch::default())?;
/// assert_eq!(output.map(f32::round), [144.0; 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn forward_swiglu<'a>(
    cpu: &Cpu,
    gate: &Linear,
    up: &Linear,
    input: impl Into<Inputs<'a>>,
    output: &mut [f32],
    scratch: &mut Scratch,
) -> Result<()> {
    GateUpRef::Apart { gate, up }.forward(cpu, Activation::Silu, input.into(), output, scratch)
}

/// A [`GateUp`] of borrowed layers.
#[derive(Clone, Copy)]
pub(super) enum GateUpRef<'a> {
    Apart { gate: &'a Linear, up: &'a Linear },
    Halves(&'a Linear),
    Alternating(&'a Linear),
}

impl<'a> GateUpRef<'a> {
    fn layers(self) -> impl Iterator<Item = &'a Linear> + Clone {
        let layers = match self {
            Self::Apart { gate, up } => [Some(gate), Some(up)],
            Self::Halves(layer) | Self::Alternating(layer) => [Some(layer), None],
        };
        layers.into_iter().flatten()
    }

    fn width(self) -> usize {
        match self {
            Self::Apart { gate, .. } => gate.rows,
            Self::Halves(layer) | Self::Alternating(layer) => layer.rows / 2,
        }
    }

    /// The width, if the gate and the up projection agree on it.
    pub(super) fn checked_width(self) -> Result<usize> {
        let width = self.width();
        let up_width = self.layers().map(|layer| layer.rows).sum::<usize>() - width;
        if up_width != width {
            return Err(Error::Shape(format!("gate has {width} outputs, but up has {up_width}")));
        }
        Ok(width)
    }

    fn forward(
        self,
        cpu: &Cpu,
        activation: Activation,
        input: Inputs,
        output: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let width = self.checked_width()?;
        let input = Input::new(self.layers(), input)?;
        check_len("the output", output.len(), input.tokens, width)?;
        let (input, group) = input.round_dense(cpu, scratch)?;
        cpu.pool.for_each_patch(
            output,
            width,
            task_shape(cpu, group, (width, input.columns)),
            |patch| {
                self.fill(activation, &input.batch(patch.rows()), patch);
            },
        );
        Ok(())
    }

    /// Computes a patch of the output, which starts at a tile's edge and has a row for each token.
    pub(super) fn fill(self, activation: Activation, batch: &Batch, mut patch: Patch<f32>) {
        let tokens = patch.rows().len();
        with_sums(tokens, |gates| {
            with_sums(tokens, |ups| {
                for (tile, columns) in tiles_in(patch.columns(), 0..self.width()) {
                    self.multiply(batch, tile, gates, ups);
                    dispatch!(batch.kernels, |simd| {
                        for (up, gate) in ups.iter_mut().zip(&*gates) {
                            *up = activation.gate(simd, simd.load(gate), simd.load(up)).to_array();
                        }
                    });
                    store(ups, 0, columns, &mut patch);
                }
            });
        });
    }

    /// Sets both factors of one tile of the output.
    fn multiply(self, batch: &Batch, tile: usize, gates: &mut Sums, ups: &mut Sums) {
        match self {
            Self::Apart { gate, up } => {
                batch.multiply(gate, tile, gates);
                batch.multiply(up, tile, ups);
            }
            Self::Halves(layer) => {
                let up_tile = self.width() / TILE_ROWS + tile;
                let first_lane = self.width() % TILE_ROWS;
                if first_lane == 0 {
                    batch.multiply(layer, up_tile, ups);
                } else {
                    // The rows straddle two tiles, and `gates` is still free to hold the second.
                    multiply_neighbours(batch, layer, up_tile, ups, gates);
                    for (front, back) in ups.iter_mut().zip(&*gates) {
                        let rows = join(front, back);
                        front.copy_from_slice(&rows[first_lane..][..TILE_ROWS]);
                    }
                }
                batch.multiply(layer, tile, gates);
            }
            Self::Alternating(layer) => {
                multiply_neighbours(batch, layer, 2 * tile, gates, ups);
                for (front, back) in gates.iter_mut().zip(ups) {
                    let rows = join(front, back);
                    *front = from_fn(|lane| rows[2 * lane]);
                    *back = from_fn(|lane| rows[2 * lane + 1]);
                }
            }
        }
    }
}

/// Multiplies a tile, and the next one if the layer has it.
fn multiply_neighbours(
    batch: &Batch,
    layer: &Linear,
    tile: usize,
    front: &mut Sums,
    back: &mut Sums,
) {
    batch.multiply(layer, tile, front);
    if (tile + 1) * TILE_ROWS < layer.rows {
        batch.multiply(layer, tile + 1, back);
    }
}

#[inline]
fn join(front: &PerRow<f32>, back: &PerRow<f32>) -> [f32; 2 * TILE_ROWS] {
    bytemuck::cast([*front, *back])
}

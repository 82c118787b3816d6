//! Shares products among threads and hands each tile to its kernel.

use super::activations::{BLOCK, FEW_TOKENS, GROUP, Scratch};
use super::decode::{STRIP, Strip};
use super::input::{Batch, Input, Inputs};
use super::runs::{self, LONG_GROUP};
use super::tiles::{PerRow, TILE_ROWS};
use super::{Compute, IntegerKernels, Linear, NibbleKernel, Sums, Weights, floats};
use crate::cpu::pool::Patch;
use crate::cpu::simd::{FloatVector, Simd};
use crate::cpu::{dispatch, dispatch_dots};
use crate::error::check_len;
use crate::ops::Strided;
use crate::{Cpu, Kernels, Result};
use std::borrow::Borrow;
use std::ops::Range;

/// Multiplications in a task: a few microseconds, so that threads finish close together.
const TASK_WORK: usize = 1 << 15;
/// With long runs, tasks grow only while there are enough of them to even out the threads.
const TASKS_PER_THREAD: usize = 16;
const MAX_TASK_TILES: usize = 8;

/// Applies several layers to one input, with their outputs side by side in each row of `output`.
///
/// The input is rounded once and the threads meet once. The layers may differ in format, and each
/// keeps its own scales.
///
/// ```
/// # use halfbyte::linear::{Scratch, forward_stacked};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// # let nvfp4 = halfbyte::format::Nvfp4::encode(&cpu, matrix, halfbyte::ScaleRule::Max)?;
/// # let layer = halfbyte::linear::Linear::from_nvfp4(&cpu, &nvfp4)?;
/// let mut output = [0.0; 4];
/// forward_stacked(&cpu, &[&layer, &layer], &[1.0; 32], &mut output, &mut Scratch::default())?;
/// assert_eq!(output.map(f32::round), [48.0; 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn forward_stacked<'a>(
    cpu: &Cpu,
    layers: &[impl Borrow<Linear> + Sync],
    input: impl Into<Inputs<'a>>,
    output: &mut [f32],
    scratch: &mut Scratch,
) -> Result<()> {
    forward_tiles(cpu, layers, input.into(), output, scratch, |batch, layer, tile, sums| {
        batch.multiply(layer, tile, sums);
    })
}

/// Fills the output a tile at a time, with the sums that `multiply` sets.
pub(super) fn forward_tiles(
    cpu: &Cpu,
    layers: &[impl Borrow<Linear> + Sync],
    input: Inputs,
    output: &mut [f32],
    scratch: &mut Scratch,
    multiply: impl Fn(&Batch, &Linear, usize, &mut Sums) + Sync,
) -> Result<()> {
    let layers = layers.iter().map(Borrow::borrow);
    let width = layers.clone().map(|layer: &Linear| layer.rows).sum();
    let input = Input::new(layers.clone(), input)?;
    check_len("the output", output.len(), input.tokens, width)?;
    let (input, group) = input.round_dense(cpu, scratch)?;
    cpu.pool.for_each_patch(
        output,
        width,
        task_shape(cpu, group, (width, input.columns)),
        |mut patch| {
            let batch = input.batch(patch.rows());
            with_sums(patch.rows().len(), |sums| {
                let mut left = 0;
                for layer in layers.clone() {
                    for (tile, columns) in tiles_in(patch.columns(), left..left + layer.rows) {
                        multiply(&batch, layer, tile, sums);
                        store(sums, (columns.start - left) % TILE_ROWS, columns, &mut patch);
                    }
                    left += layer.rows;
                }
            });
        },
    );
    Ok(())
}

/// The tokens and the outputs of a task, for a dense product of this shape.
pub(super) fn task_shape(
    cpu: &Cpu,
    group: usize,
    (rows, columns): (usize, usize),
) -> (usize, usize) {
    if group <= GROUP {
        return (group, task_width(columns));
    }
    // A long group's rows of the output lie far apart, so each is written in a longer piece.
    let tiles = rows / TILE_ROWS / (TASKS_PER_THREAD * cpu.threads());
    (group, tiles.clamp(1, MAX_TASK_TILES) * TILE_ROWS)
}

/// The outputs of a task, for a layer with `columns` inputs.
pub(super) fn task_width(columns: usize) -> usize {
    TASK_WORK.div_ceil(TILE_ROWS * columns) * TILE_ROWS
}

/// Lends room for a tile's sums, each token's on its filled cache line.
pub(super) fn with_sums(tokens: usize, body: impl FnOnce(&mut [PerRow<f32>])) {
    #[repr(align(64))]
    struct Sums<const TOKENS: usize>([PerRow<f32>; TOKENS]);

    if tokens == 1 {
        body(&mut Sums([[0.0; TILE_ROWS]]).0);
    } else if tokens <= FEW_TOKENS {
        body(&mut Sums([[0.0; TILE_ROWS]; FEW_TOKENS]).0[..tokens]);
    } else if tokens <= GROUP {
        body(&mut Sums([[0.0; TILE_ROWS]; GROUP]).0[..tokens]);
    } else {
        body(&mut Sums([[0.0; TILE_ROWS]; LONG_GROUP]).0[..tokens]);
    }
}

/// The tiles of a layer that fills the output columns `filled`, each with its columns among `wanted`.
pub(super) fn tiles_in(
    wanted: Range<usize>,
    filled: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let (start, end) = (wanted.start.max(filled.start), wanted.end.min(filled.end));
    let last = if start < end { (end - filled.start).div_ceil(TILE_ROWS) } else { 0 };
    ((start - filled.start) / TILE_ROWS..last).map(move |tile| {
        let left = filled.start + tile * TILE_ROWS;
        (tile, left.max(start)..end.min(left + TILE_ROWS))
    })
}

/// Copies each token's sums, from `first_lane` on, to the output's `columns`.
pub(super) fn store(
    sums: &[PerRow<f32>],
    first_lane: usize,
    columns: Range<usize>,
    patch: &mut Patch<f32>,
) {
    let offset = columns.start - patch.columns().start;
    for (token, sums) in patch.rows().zip(sums) {
        let target = &mut patch.row(token)[offset..][..columns.len()];
        match <&mut PerRow<f32>>::try_from(&mut *target) {
            Ok(whole) => *whole = *sums,
            Err(_) => target.copy_from_slice(&sums[first_lane..][..columns.len()]),
        }
    }
}

impl Batch<'_> {
    /// Sets `sums` to the outputs of one tile.
    pub(super) fn multiply(&self, layer: &Linear, tile: usize, sums: &mut Sums) {
        if let Some(input) = self.runs.filter(|_| layer.takes_long_runs()) {
            runs::multiply(self.kernels, layer, tile, input, sums);
            return dispatch!(self.kernels, |simd| layer.finish_tile(simd, tile, 1.0, sums));
        }
        for (first, sums) in (0..).step_by(GROUP).zip(sums.chunks_mut(GROUP)) {
            self.multiply_group(layer, tile, first, sums);
        }
    }

    /// The same for the group that begins with the token `first`, a block at a time.
    fn multiply_group(&self, layer: &Linear, tile: usize, first: usize, sums: &mut Sums) {
        let (kernels, Strided { values, stride }) = (self.kernels, self.floats);
        let input = Strided { values: values.get(first * stride..).unwrap_or_default(), stride };
        let is_rounded = layer.compute != Compute::Float;
        let (blocks, input_factor) = match layer.compute {
            Compute::Nvfp4 { .. } => (self.nvfp4, self.nvfp4_factor),
            Compute::Int8 | Compute::Float => (self.int8, 1.0),
        };
        let per_token = layer.columns / BLOCK;
        let group =
            blocks.get(first * per_token..(first + sums.len()) * per_token).unwrap_or_default();
        dispatch_dots!(kernels, |simd| {
            sums.fill([0.0; TILE_ROWS]);
            match &layer.weights {
                Weights::Nvfp4(weights) if is_rounded => {
                    simd.multiply_nibbles(weights, tile, group, sums)
                }
                Weights::Mxfp4(weights) if is_rounded => {
                    simd.multiply_nibbles(weights, tile, group, sums)
                }
                Weights::Bytes(weights) if is_rounded => {
                    simd.multiply_bytes(weights, tile, group, sums)
                }
                Weights::Split(weights) if is_rounded => {
                    simd.multiply_split(weights, tile, group, sums)
                }
                Weights::Planes(weights) if is_rounded => {
                    simd.multiply_planes(weights, tile, group, sums)
                }
                Weights::Nvfp4(_)
                | Weights::Mxfp4(_)
                | Weights::Bytes(_)
                | Weights::Split(_)
                | Weights::Planes(_)
                | Weights::Ragged(_) => multiply_decoded(kernels, layer, tile, input, sums),
                Weights::F32(weights) => floats::multiply(kernels, weights.tile(tile), input, sums),
                Weights::F16(weights) => floats::multiply(kernels, weights.tile(tile), input, sums),
                Weights::Bf16(weights) => {
                    floats::multiply(kernels, weights.tile(tile), input, sums)
                }
            }
            layer.finish_tile(simd, tile, input_factor, sums);
        });
    }
}

impl Linear {
    /// Applies the layer's factor, the input's, and the bias.
    #[inline(always)]
    pub(super) fn finish_tile<S: Simd>(
        &self,
        simd: S,
        tile: usize,
        input_factor: f32,
        sums: &mut Sums,
    ) {
        let factor = simd.splat(self.factor * input_factor);
        let bias = simd.load(self.bias.get(tile).unwrap_or(&[0.0; TILE_ROWS]));
        for sums in sums {
            *sums = (simd.load(sums) * factor + bias).to_array();
        }
    }
}

#[inline(never)]
fn multiply_decoded(
    kernels: Kernels,
    layer: &Linear,
    tile: usize,
    input: Strided,
    sums: &mut [PerRow<f32>],
) {
    let mut strip = Strip::new();
    for left in (0..layer.columns).step_by(STRIP) {
        let width = STRIP.min(layer.columns - left);
        layer.decode_strip(kernels, tile, left..left + width, &mut strip);
        let input = Strided { values: &input.values[left..], ..input };
        floats::multiply(kernels, &strip.0[..width], input, sums);
    }
}

//! Shares products among threads and hands each tile to its kernel.

use super::activations::{GROUP, Scratch};
use super::tiles::{PerRow, TILE_ROWS};
use super::{IntegerKernels, Linear, Weights};
use crate::cpu::dispatch;
use crate::cpu::pool::Patch;
use crate::cpu::simd::{FloatVector, Simd};
use crate::error::{check_len, count_rows};
use crate::format::float::Float;
use crate::gemm::{Strided, multiply_add};
use crate::ops::silu_lanes;
use crate::{Cpu, Error, Kernels, Result};
use std::ops::Range;

/// Multiplications in a task: a few microseconds, so that threads finish close together.
const TASK_WORK: usize = 1 << 15;

/// Applies several layers to one input, with their outputs side by side in each row of `output`.
///
/// The input is rounded once and the threads meet once. The layers may differ in format, and each
/// keeps its own scales.
pub fn forward_stacked(
    cpu: &Cpu,
    layers: &[Linear],
    input: &[f32],
    output: &mut [f32],
    scratch: &mut Scratch,
) -> Result<()> {
    let width = layers.iter().map(|layer| layer.rows).sum();
    let input = Input::prepare(cpu, layers.iter(), input, (output.len(), width), scratch)?;
    cpu.pool.for_each_patch(output, width, input.patch_size(), |mut patch| {
        with_sums(patch.rows().len(), |sums| {
            let mut left = 0;
            for layer in layers {
                let own = left..left + layer.rows;
                for (tile, columns) in tiles_in(patch.columns(), own) {
                    input.multiply(layer, tile, patch.rows(), sums);
                    store(sums, (columns.start - left) % TILE_ROWS, columns, &mut patch);
                }
                left += layer.rows;
            }
        });
    });
    Ok(())
}

/// Computes `silu(gate(input)) * up(input)` without storing either factor.
pub fn forward_swiglu(
    cpu: &Cpu,
    gate: &Linear,
    up: &Linear,
    input: &[f32],
    output: &mut [f32],
    scratch: &mut Scratch,
) -> Result<()> {
    let width = gate.rows;
    if up.rows != width {
        return Err(Error::Shape(format!("gate has {width} outputs, but up has {}", up.rows)));
    }
    let input = Input::prepare(cpu, [gate, up].into_iter(), input, (output.len(), width), scratch)?;
    cpu.pool.for_each_patch(output, width, input.patch_size(), |mut patch| {
        let tokens = patch.rows();
        with_sums(tokens.len(), |gates| {
            with_sums(tokens.len(), |sums| {
                for (tile, columns) in tiles_in(patch.columns(), 0..width) {
                    input.multiply(gate, tile, tokens.clone(), gates);
                    input.multiply(up, tile, tokens.clone(), sums);
                    apply_gates(cpu.kernels(), gates.as_flattened(), sums.as_flattened_mut());
                    store(sums, 0, columns, &mut patch);
                }
            });
        });
    });
    Ok(())
}

fn apply_gates(kernels: Kernels, gates: &[f32], values: &mut [f32]) {
    dispatch!(kernels, |simd| {
        for (values, gates) in values.as_chunks_mut().0.iter_mut().zip(gates.as_chunks().0) {
            *values = (silu_lanes(simd, simd.load(gates)) * simd.load(values)).to_array();
        }
    });
}

/// Lends room for a tile's sums, each token's on its own cache line.
fn with_sums(tokens: usize, body: impl FnOnce(&mut [PerRow<f32>])) {
    #[repr(align(64))]
    struct Sums<const TOKENS: usize>([PerRow<f32>; TOKENS]);

    if tokens == 1 {
        body(&mut Sums([[0.0; TILE_ROWS]]).0);
    } else {
        body(&mut Sums([[0.0; TILE_ROWS]; GROUP]).0[..tokens]);
    }
}

/// The tiles of a layer that fills the output columns `own`, each with its columns among `wanted`.
fn tiles_in(
    wanted: Range<usize>,
    own: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let (start, end) = (wanted.start.max(own.start), wanted.end.min(own.end));
    let last = if start < end { (end - own.start).div_ceil(TILE_ROWS) } else { 0 };
    ((start - own.start) / TILE_ROWS..last).map(move |tile| {
        let left = own.start + tile * TILE_ROWS;
        (tile, left.max(start)..end.min(left + TILE_ROWS))
    })
}

/// Copies each token's sums, from `first_lane` on, to the output's `columns`.
fn store(sums: &[PerRow<f32>], first_lane: usize, columns: Range<usize>, patch: &mut Patch<f32>) {
    let offset = columns.start - patch.columns().start;
    for (token, sums) in patch.rows().zip(sums) {
        let target = &mut patch.row(token)[offset..][..columns.len()];
        match <&mut PerRow<f32>>::try_from(&mut *target) {
            Ok(whole) => *whole = *sums,
            Err(_) => target.copy_from_slice(&sums[first_lane..][..columns.len()]),
        }
    }
}

/// A product's input, in the forms that its layers read.
struct Input<'a> {
    kernels: Kernels,
    columns: usize,
    floats: &'a [f32],
    rounded: &'a Scratch,
}

impl<'a> Input<'a> {
    fn prepare<'l>(
        cpu: &Cpu,
        mut layers: impl Iterator<Item = &'l Linear> + Clone,
        floats: &'a [f32],
        (output_len, output_width): (usize, usize),
        scratch: &'a mut Scratch,
    ) -> Result<Self> {
        let Some(&Linear { columns, .. }) = layers.clone().next() else {
            return Err(Error::Shape("a product needs at least one layer".into()));
        };
        if let Some(other) = layers.clone().find(|layer| layer.columns != columns) {
            return Err(Error::Shape(format!(
                "layers with {columns} and {} inputs cannot share an input",
                other.columns
            )));
        }
        let tokens = count_rows("the input", floats.len(), columns)?;
        check_len("the output", output_len, tokens, output_width)?;
        if layers.any(|layer| matches!(layer.weights, Weights::Nibbles(_) | Weights::Bytes(_))) {
            scratch.quantize(cpu, floats, columns);
        }
        Ok(Self { kernels: cpu.kernels(), columns, floats, rounded: scratch })
    }

    /// The tokens and outputs of a task.
    fn patch_size(&self) -> (usize, usize) {
        (GROUP, TASK_WORK.div_ceil(TILE_ROWS * self.columns) * TILE_ROWS)
    }

    /// Sets `sums` to the outputs of one tile for one group of tokens.
    fn multiply(
        &self,
        layer: &Linear,
        tile: usize,
        tokens: Range<usize>,
        sums: &mut [PerRow<f32>],
    ) {
        dispatch!(self.kernels, |simd| {
            sums.fill([0.0; TILE_ROWS]);
            let group = || self.rounded.group(&tokens, self.columns);
            let input = Strided {
                values: &self.floats[tokens.start * self.columns..],
                stride: self.columns,
            };
            match &layer.weights {
                Weights::Nibbles(weights) => simd.multiply_nibbles(weights, tile, group(), sums),
                Weights::Bytes(weights) => simd.multiply_bytes(weights, tile, group(), sums),
                Weights::F32(weights) => multiply_floats(simd, weights.tile(tile), input, sums),
                Weights::F16(weights) => multiply_floats(simd, weights.tile(tile), input, sums),
                Weights::Bf16(weights) => multiply_floats(simd, weights.tile(tile), input, sums),
            }
            let bias = simd.load(layer.bias.get(tile).unwrap_or(&[0.0; TILE_ROWS]));
            for sums in sums {
                *sums = (simd.load(sums) * simd.splat(layer.factor) + bias).to_array();
            }
        });
    }
}

#[inline(always)]
fn multiply_floats<S: Simd, T: Float>(
    simd: S,
    tile: &[PerRow<T>],
    input: Strided<f32>,
    sums: &mut [PerRow<f32>],
) {
    let weights = Strided { values: tile.as_flattened(), stride: TILE_ROWS };
    multiply_add(simd, input, weights, tile.len(), sums.as_flattened_mut());
}

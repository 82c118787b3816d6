//! Shares products among threads and hands each tile to its kernel.

use super::activations::{GROUP, Scratch};
use super::decode::{STRIP, Strip};
use super::floats::{self, Strided};
use super::tiles::{PerRow, TILE_ROWS};
use super::{Compute, IntegerKernels, Linear, Weights};
use crate::cpu::dispatch;
use crate::cpu::pool::Patch;
use crate::cpu::simd::{FloatVector, Simd};
use crate::error::{check_len, count_rows};
use crate::format::{Matrix, Nvfp4};
use crate::ops::silu_lanes;
use crate::{Cpu, Error, Kernels, Result};
use std::borrow::Borrow;
use std::ops::Range;

/// Multiplications in a task: a few microseconds, so that threads finish close together.
const TASK_WORK: usize = 1 << 15;

/// A product's input, with a row per token.
///
/// ```
/// # use halfbyte::format::{Matrix, Nvfp4};
/// # use halfbyte::linear::{Compute, Inputs, Scratch, forward_stacked};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// # let nvfp4 = halfbyte::format::Nvfp4::encode(&cpu, matrix, halfbyte::ScaleRule::Max)?;
/// # let layer = halfbyte::linear::Linear::from_nvfp4(&cpu, &nvfp4)?;
/// let input_scale = 1.0 / 2688.0;
/// let w4a4 = [layer.with_compute(Compute::Nvfp4 { input_scale })?];
/// let encoded = Nvfp4::encode_input(&cpu, Matrix::new(&[1f32; 32][..], 1, 32)?, input_scale)?;
/// let mut output = [0.0; 2];
/// forward_stacked(&cpu, &w4a4, Inputs::Encoded(&encoded), &mut output, &mut Scratch::default())?;
/// assert_eq!(output.map(f32::round), [48.0; 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Inputs<'a> {
    /// Each layer rounds them as its [`Compute`] says.
    Floats(&'a [f32]),
    /// For W4A4 layers: already encoded, under their own global scale.
    Encoded(&'a Nvfp4),
}

impl<'a, T: AsRef<[f32]> + ?Sized> From<&'a T> for Inputs<'a> {
    fn from(floats: &'a T) -> Self {
        Self::Floats(floats.as_ref())
    }
}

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
    let layers = layers.iter().map(Borrow::borrow);
    let width = layers.clone().map(|layer: &Linear| layer.rows).sum();
    let input = Input::prepare(cpu, layers.clone(), input.into(), (output.len(), width), scratch)?;
    cpu.pool.for_each_patch(output, width, input.patch_size(), |mut patch| {
        with_sums(patch.rows().len(), |sums| {
            let mut left = 0;
            for layer in layers.clone() {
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
    let width = gate.rows;
    if up.rows != width {
        return Err(Error::Shape(format!("gate has {width} outputs, but up has {}", up.rows)));
    }
    let input =
        Input::prepare(cpu, [gate, up].into_iter(), input.into(), (output.len(), width), scratch)?;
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
    /// Multiplies every rounded input.
    factor: f32,
}

impl<'a> Input<'a> {
    fn prepare<'l>(
        cpu: &Cpu,
        layers: impl Iterator<Item = &'l Linear> + Clone,
        inputs: Inputs<'a>,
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
        let mut modes = layers.clone().map(Linear::compute).filter(|&mode| mode != Compute::Float);
        let mode = modes.next().unwrap_or(Compute::Float);
        if let Some(other) = modes.find(|&other| other != mode) {
            return Err(Error::Setting(format!(
                "layers with {mode:?} and {other:?} cannot share an input"
            )));
        }
        let (floats, tokens) = match inputs {
            Inputs::Floats(floats) => (floats, count_rows("the input", floats.len(), columns)?),
            Inputs::Encoded(encoded) => {
                check_len("a row of the input", encoded.shape().1, 1, columns)?;
                if !layers.clone().all(|layer| matches!(layer.compute, Compute::Nvfp4 { .. })) {
                    return Err(Error::Setting(
                        "encoded input needs layers with an input scale".into(),
                    ));
                }
                (&[][..], encoded.shape().0)
            }
        };
        check_len("the output", output_len, tokens, output_width)?;
        let mut factor = 1.0;
        match (inputs, mode) {
            (Inputs::Encoded(encoded), _) => factor = scratch.take_encoded(cpu, encoded),
            (_, Compute::Nvfp4 { input_scale }) => {
                let encoded =
                    Nvfp4::encode_input(cpu, Matrix::new(floats, tokens, columns)?, input_scale)?;
                factor = scratch.take_encoded(cpu, &encoded);
            }
            (_, Compute::Int8) => scratch.quantize(cpu, floats, columns),
            (_, Compute::Float) => {}
        }
        Ok(Self { kernels: cpu.kernels(), columns, floats, rounded: scratch, factor })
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
        let is_rounded = layer.compute != Compute::Float;
        let floats = self.floats.get(tokens.start * self.columns..).unwrap_or_default();
        let input = Strided { values: floats, stride: self.columns };
        dispatch!(self.kernels, |simd| {
            sums.fill([0.0; TILE_ROWS]);
            let group = || self.rounded.group(&tokens, self.columns);
            match &layer.weights {
                Weights::Nibbles(weights) if is_rounded => {
                    simd.multiply_nibbles(weights, tile, group(), sums)
                }
                Weights::Bytes(weights) if is_rounded => {
                    simd.multiply_bytes(weights, tile, group(), sums)
                }
                Weights::Planes(weights) if is_rounded => {
                    simd.multiply_planes(weights, tile, group(), sums)
                }
                Weights::F32(weights) => {
                    floats::multiply(self.kernels, weights.tile(tile), input, sums)
                }
                Weights::F16(weights) => {
                    floats::multiply(self.kernels, weights.tile(tile), input, sums)
                }
                Weights::Bf16(weights) => {
                    floats::multiply(self.kernels, weights.tile(tile), input, sums)
                }
                _ => multiply_decoded(self.kernels, layer, tile, input, sums),
            }
            let factor = simd.splat(layer.factor * if is_rounded { self.factor } else { 1.0 });
            let bias = simd.load(layer.bias.get(tile).unwrap_or(&[0.0; TILE_ROWS]));
            for sums in sums {
                *sums = (simd.load(sums) * factor + bias).to_array();
            }
        });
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
        let width = layer.decode_strip(kernels, tile, left, &mut strip);
        let input = Strided { values: &input.values[left..], ..input };
        floats::multiply(kernels, &strip.0[..width], input, sums);
    }
}

//! Long runs: the product of many tokens, with integer sums over up to 256 columns.
//!
//! The block kernels spend three of every seven operations on scales. Here a tile's weights are
//! rounded again, to eight bits under one scale for each row and run, as
//! [ik_llama.cpp](https://github.com/ikawrakow/ik_llama.cpp) does. The strongest input columns would
//! coarsen their runs, so they are multiplied apart in `f32`, as in
//! [LLM.int8()](https://arxiv.org/abs/2208.07339).

mod input;
mod weights;

pub(super) use input::{RunInput, Runs};

use super::activations::BLOCK;
use super::tiles::PerRow;
use super::{Compute, Linear, Sums, Weights};
use crate::Kernels;
use crate::cpu::bytes::ByteOps;
use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::cpu::{CACHE_LINE, dispatch, dispatch_dots};
use input::{BAND, Band, STRONG};
use weights::{Columns, Numbered, WeightRun};

/// The most columns under one scale.
const RUN: usize = 256;
/// The tokens that share one rounding of the weights.
pub(super) const LONG_GROUP: usize = 256;
/// With fewer tokens, rounding the weights again costs about what it saves.
pub(super) const MIN_TOKENS: usize = 32;
/// Wider formats would lose more here than they do in storage.
const MAX_BITS: u32 = 6;

/// Without a dot product of whole bytes, long runs save no operations.
pub(super) fn are_faster(kernels: Kernels) -> bool {
    kernels.multiply_whole_bytes()
}

impl Linear {
    pub(super) fn takes_long_runs(&self) -> bool {
        let has_few_bits = match &self.weights {
            Weights::Nvfp4(_) | Weights::Mxfp4(_) => true,
            Weights::Planes(weights) => weights.bits <= MAX_BITS,
            _ => false,
        };
        has_few_bits && self.compute == Compute::Int8
    }
}

/// Sets `sums` to a tile's products, for a layer that [takes long runs](Linear::takes_long_runs).
pub(super) fn multiply(
    kernels: Kernels,
    layer: &Linear,
    tile: usize,
    input: Runs,
    sums: &mut Sums,
) {
    match &layer.weights {
        Weights::Nvfp4(weights) => multiply_tile(kernels, &weights.numbered(tile), input, sums),
        Weights::Mxfp4(weights) => multiply_tile(kernels, &weights.numbered(tile), input, sums),
        Weights::Planes(weights) => multiply_tile(kernels, &weights.numbered(tile), input, sums),
        _ => unreachable!("the layer does not take long runs"),
    }
}

#[inline(never)]
fn multiply_tile(kernels: Kernels, tile: &impl Numbered, input: Runs, sums: &mut Sums) {
    let strong = weights::read_columns(kernels, tile, input.strong_columns);
    dispatch!(kernels, |simd| multiply_strong(simd, &strong, input.strong, sums));
    let mut run = WeightRun::new();
    for (index, columns) in input.layout.runs().enumerate() {
        let blocks = columns.start / BLOCK..columns.end / BLOCK;
        run.fill(kernels, tile, blocks);
        multiply_run(kernels, &run, &input.bands[index..], input.layout.count(), sums);
    }
}

/// Sets the sums to the products of the strong columns. `inputs` ends with a whole band.
#[inline(always)]
fn multiply_strong<S: Simd>(
    simd: S,
    weights: &Columns<STRONG>,
    inputs: &[[f32; STRONG]],
    sums: &mut Sums,
) {
    const TOKENS: usize = 4;
    for (inputs, sums) in inputs.as_chunks::<TOKENS>().0.iter().zip(sums.chunks_mut(TOKENS)) {
        let mut running = [simd.splat(0.0); TOKENS];
        for (column, weights) in weights.0.iter().enumerate() {
            for (running, input) in running.iter_mut().zip(inputs) {
                *running = simd.splat(input[column]).mul_add(simd.load(weights), *running);
            }
        }
        for (token, running) in running.into_iter().enumerate() {
            if let Some(sums) = sums.get_mut(token) {
                *sums = running.to_array();
            }
        }
    }
}

/// The run's bands are `stride` apart.
#[inline(never)]
fn multiply_run(kernels: Kernels, run: &WeightRun, bands: &[Band], stride: usize, sums: &mut Sums) {
    dispatch_dots!(kernels, |simd| {
        for (band, sums) in bands.iter().step_by(stride).zip(sums.chunks_mut(BAND)) {
            let next = std::ptr::from_ref(band).addr() + stride * size_of::<Band>();
            multiply_band(simd, run, band, next, sums);
        }
    });
}

/// Takes as many tokens at once as have their sums in registers.
#[inline(always)]
fn multiply_band<S: ByteOps>(simd: S, run: &WeightRun, band: &Band, next: usize, sums: &mut Sums) {
    if const { !S::TAKES_WHOLE_BYTES } {
        unreachable!("these kernels have no long runs");
    } else if const { S::VECTORS < 32 } {
        multiply_tokens::<S, 0, 6>(simd, run, band, next, sums);
        multiply_tokens::<S, 6, 5>(simd, run, band, next, sums);
        multiply_tokens::<S, 11, 5>(simd, run, band, next, sums);
    } else if sums.len() <= BAND / 2 {
        multiply_tokens::<S, 0, { BAND / 2 }>(simd, run, band, next, sums);
    } else {
        multiply_tokens::<S, 0, BAND>(simd, run, band, next, sums);
    }
}

/// Fetches the band at the address `next` meanwhile.
#[inline(always)]
fn multiply_tokens<S: ByteOps, const FIRST: usize, const TOKENS: usize>(
    simd: S,
    run: &WeightRun,
    band: &Band,
    next: usize,
    sums: &mut [PerRow<f32>],
) {
    if sums.len() <= FIRST {
        return;
    }
    let mut dots = [simd.splat_int(0); TOKENS];
    for (dot, &correction) in dots.iter_mut().zip(&band.corrections[FIRST..]) {
        *dot = simd.splat_int(correction);
    }
    for (word, weights) in (0..RUN / 4).zip(run.words()) {
        if FIRST == 0 {
            simd.prefetch(next + word * CACHE_LINE);
        }
        let weights = simd.load_ints(weights);
        for (dot, codes) in dots.iter_mut().zip(&band.codes[FIRST..]) {
            *dot = simd.add_products(*dot, weights, codes[word]);
        }
    }
    let row_scales = simd.load(&run.scales);
    for (token, dot) in (FIRST..).zip(dots) {
        if let Some(sums) = sums.get_mut(token) {
            let scaled = dot.to_floats() * simd.splat(band.scales[token]);
            *sums = scaled.mul_add(row_scales, simd.load(sums)).to_array();
        }
    }
}

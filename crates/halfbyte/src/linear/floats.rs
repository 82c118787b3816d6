//! The product of unrounded inputs with a tile of floating-point weights.

use super::tiles::PerRow;
use crate::Kernels;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, Simd};
use crate::format::float::Float;
use crate::ops::Strided;

/// Adds each token's product with the tile's columns to its sums.
#[inline(never)]
pub(super) fn multiply<T: Float>(
    kernels: Kernels,
    tile: &[PerRow<T>],
    input: Strided,
    sums: &mut [PerRow<f32>],
) {
    const BAND: usize = 6;
    dispatch!(kernels, |simd| {
        for (band, sums) in sums.chunks_mut(BAND).enumerate() {
            let input = Strided { values: &input.values[band * BAND * input.stride..], ..input };
            match sums.len() {
                1 => multiply_band::<_, T, 1>(simd, tile, input, sums),
                2 => multiply_band::<_, T, 2>(simd, tile, input, sums),
                3 => multiply_band::<_, T, 3>(simd, tile, input, sums),
                4 => multiply_band::<_, T, 4>(simd, tile, input, sums),
                5 => multiply_band::<_, T, 5>(simd, tile, input, sums),
                _ => multiply_band::<_, T, BAND>(simd, tile, input, sums),
            }
        }
    });
}

#[inline(always)]
fn multiply_band<S: Simd, T: Float, const TOKENS: usize>(
    simd: S,
    tile: &[PerRow<T>],
    input: Strided,
    sums: &mut [PerRow<f32>],
) {
    let mut rows = [&input.values[..tile.len()]; TOKENS];
    let mut running = [simd.splat(0.0); TOKENS];
    for token in 0..TOKENS {
        rows[token] = &input.values[token * input.stride..][..tile.len()];
        running[token] = simd.load(&sums[token]);
    }
    for (column, weights) in tile.iter().enumerate() {
        let weights = T::load(simd, weights);
        for (running, row) in running.iter_mut().zip(rows) {
            *running = simd.splat(row[column]).mul_add(weights, *running);
        }
    }
    for (sums, running) in sums.iter_mut().zip(running) {
        *sums = running.to_array();
    }
}

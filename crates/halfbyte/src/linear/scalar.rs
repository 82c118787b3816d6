//! The reference kernels.

use super::activations::{ActivationBlock, BLOCK, COLUMN_ORDER, SMALLEST_RANGE};
use super::tiles::{IntegerTiles, PerRow, TILE_ROWS};
use crate::format::float::Float;

pub(super) fn quantize<'a>(
    row: &[[f32; BLOCK]],
    out: impl Iterator<Item = &'a mut ActivationBlock>,
) {
    for (values, out) in row.iter().zip(out) {
        let range = Float::max_magnitude(values);
        let inverse = 127.0 / range.max(SMALLEST_RANGE);
        let codes = COLUMN_ORDER.map(|column| (values[column] * inverse).round_ties_even() as i8);
        *out = ActivationBlock::new(codes, codes.iter().map(|&code| i32::from(code)).sum(), range);
    }
}

/// Adds one tile's products with a group of tokens to `sums`, which has an entry per token.
pub(super) fn multiply(
    weights: &impl IntegerTiles,
    tile: usize,
    group: &[ActivationBlock],
    sums: &mut [PerRow<f32>],
) {
    for (block, inputs) in group.chunks_exact(sums.len()).enumerate() {
        for lane in 0..TILE_ROWS {
            let (levels, scale) = weights.block(tile * TILE_ROWS + lane, block);
            let levels = COLUMN_ORDER.map(|column| i32::from(levels[column]));
            for (input, sums) in inputs.iter().zip(&mut *sums) {
                let dot: i32 = levels.iter().zip(input.codes).map(|(w, x)| w * i32::from(x)).sum();
                sums[lane] += dot as f32 * input.scale * scale;
            }
        }
    }
}

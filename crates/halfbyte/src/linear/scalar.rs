//! The reference kernels.

use super::activations::{ActivationBlock, BLOCK, COLUMN_ORDER, scale_for};
use super::tiles::{ByteTiles, IntegerTiles, NibbleTiles, TILE_ROWS};
use super::{Group, IntegerKernels, Sums};
use crate::cpu::portable::Portable;
use crate::format::float::Float;

pub(super) fn quantize<'a>(
    row: &[[f32; BLOCK]],
    out: impl Iterator<Item = &'a mut ActivationBlock>,
) {
    for (values, out) in row.iter().zip(out) {
        let (scale, inverse) = scale_for(Float::max_magnitude(values));
        let codes = COLUMN_ORDER.map(|column| (values[column] * inverse).round_ties_even() as i8);
        *out = ActivationBlock::new(codes, codes.iter().map(|&code| i32::from(code)).sum(), scale);
    }
}

impl IntegerKernels for Portable {
    fn multiply_nibbles(self, weights: &NibbleTiles, tile: usize, group: &Group, sums: &mut Sums) {
        multiply(weights, tile, group, sums);
    }

    fn multiply_bytes(self, weights: &ByteTiles, tile: usize, group: &Group, sums: &mut Sums) {
        multiply(weights, tile, group, sums);
    }
}

fn multiply(weights: &impl IntegerTiles, tile: usize, group: &Group, sums: &mut Sums) {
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

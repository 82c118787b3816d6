//! The reference kernels.

use super::activations::{ActivationBlock, BLOCK, COLUMN_ORDER, Rounding, scale_for};
use super::nibbles::{E4m3, E8m0, NibbleTiles};
use super::planes::PlaneTiles;
use super::tiles::{ByteTiles, IntegerTiles, TILE_ROWS};
use super::{Group, IntegerKernels, Sums};
use crate::cpu::portable::Portable;
use crate::cpu::simd::FloatVector;
use crate::format::float::Float;

impl Rounding for Portable {
    fn round_block(self, values: &[f32; BLOCK]) -> ActivationBlock {
        let (scale, inverse) = scale_for(Float::max_magnitude(values));
        let codes = COLUMN_ORDER.map(|column| (values[column] * inverse).round_ties_even() as i8);
        ActivationBlock::new(codes, codes.iter().map(|&code| i32::from(code)).sum(), scale)
    }
}

impl IntegerKernels for Portable {
    fn multiply_nvfp4(
        self,
        weights: &NibbleTiles<E4m3>,
        tile: usize,
        group: &Group,
        sums: &mut Sums,
    ) {
        multiply(weights, tile, group, sums);
    }

    fn multiply_mxfp4(
        self,
        weights: &NibbleTiles<E8m0>,
        tile: usize,
        group: &Group,
        sums: &mut Sums,
    ) {
        multiply(weights, tile, group, sums);
    }

    fn multiply_bytes(self, weights: &ByteTiles, tile: usize, group: &Group, sums: &mut Sums) {
        multiply(weights, tile, group, sums);
    }

    fn multiply_planes(self, weights: &PlaneTiles, tile: usize, group: &Group, sums: &mut Sums) {
        let whole = &weights.whole;
        let level = |code: u8| {
            let number =
                if weights.book.table.is_some() { whole.table[usize::from(code)] } else { code };
            whole.first + whole.spacing * f32::from(number)
        };
        let rows: [_; TILE_ROWS] =
            std::array::from_fn(|lane| weights.row_codes(tile * TILE_ROWS + lane));
        for (block, inputs) in group.chunks_exact(sums.len()).enumerate() {
            let ends = weights.group_ends(weights.ends.tile(tile), block * BLOCK / weights.group);
            let [steps, offsets] = weights.grid(self, ends).map(FloatVector::to_array);
            for (lane, codes) in rows.iter().enumerate() {
                let values = COLUMN_ORDER.map(|column| {
                    level(codes[block * BLOCK + column]) * steps[lane] + offsets[lane]
                });
                for (input, sums) in inputs.iter().zip(&mut *sums) {
                    let dot: f32 =
                        values.iter().zip(input.codes).map(|(w, x)| w * f32::from(x)).sum();
                    sums[lane] += dot * input.scale;
                }
            }
        }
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

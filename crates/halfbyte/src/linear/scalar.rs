//! The reference kernels. They round where the vector kernels do, and so give the same bits.

use super::activations::{ActivationBlock, BLOCK, COLUMN_ORDER, LEVEL_OFFSET, Rounding, scale_for};
use super::nibbles::{NibbleTiles, ScaleType};
use super::planes::PlaneTiles;
use super::split::SplitTiles;
use super::tiles::{ByteTiles, IntegerTiles, TILE_ROWS};
use super::{Group, IntegerKernels, NibbleKernel, Sums};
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

impl<E: ScaleType> NibbleKernel<E> for Portable {
    fn multiply_nibbles(
        self,
        weights: &NibbleTiles<E>,
        tile: usize,
        group: &Group,
        sums: &mut Sums,
    ) {
        multiply(weights, tile, group, sums);
    }
}

impl IntegerKernels for Portable {
    fn multiply_split(self, weights: &SplitTiles, tile: usize, group: &Group, sums: &mut Sums) {
        multiply(weights, tile, group, sums);
    }

    fn multiply_bytes(self, weights: &ByteTiles, tile: usize, group: &Group, sums: &mut Sums) {
        multiply(weights, tile, group, sums);
    }

    fn multiply_planes(self, weights: &PlaneTiles, tile: usize, group: &Group, sums: &mut Sums) {
        let whole = &weights.whole;
        let has_table = weights.book.table.is_some();
        // The number that stands for zero, where the vector kernels count from it.
        let center = weights
            .is_centered
            .then(|| if has_table { LEVEL_OFFSET } else { 1 << (weights.bits - 1) });
        let number = |code: u8| {
            let number = if has_table { whole.table[usize::from(code)] } else { code };
            i32::from(number) - center.map_or(0, i32::from)
        };
        let rows: [_; TILE_ROWS] =
            std::array::from_fn(|lane| weights.row_codes(tile * TILE_ROWS + lane));
        for (block, inputs) in group.chunks_exact(sums.len()).enumerate() {
            let grid = weights.grid(self, weights.tile_scales(tile), block * BLOCK / weights.group);
            let [steps, offsets] = grid.map(FloatVector::to_array);
            for (lane, codes) in rows.iter().enumerate() {
                let numbers = COLUMN_ORDER.map(|column| number(codes[block * BLOCK + column]));
                let lowest = steps[lane].mul_add(whole.first, offsets[lane]);
                for (input, sums) in inputs.iter().zip(&mut *sums) {
                    if center.is_none() {
                        add_product(&[1; BLOCK], lowest, input, &mut sums[lane]);
                    }
                    add_product(&numbers, steps[lane] * whole.spacing, input, &mut sums[lane]);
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
                add_product(&levels, scale, input, &mut sums[lane]);
            }
        }
    }
}

fn add_product(levels: &[i32; BLOCK], scale: f32, input: &ActivationBlock, sum: &mut f32) {
    let dot: i32 = levels.iter().zip(input.codes).map(|(w, x)| w * i32::from(x)).sum();
    *sum = (dot as f32 * input.scale).mul_add(scale, *sum);
}

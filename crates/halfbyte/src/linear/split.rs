//! Q8_0 codes with their high and low nibbles apart. The high ones alone are a 4-bit matrix, so a
//! narrow head takes no memory of its own.

use super::activations::BLOCK;
use super::nibbles::{HighNibbles, NibbleBlock, NibbleTiles};
use super::tiles::{IntegerTiles, TILE_ROWS, Tiled};
use crate::cpu::simd::{IntVector, Simd};
use crate::format::{Q8_0, q8_0};
use crate::{Cpu, Result};

#[derive(Debug)]
pub(super) struct SplitTiles {
    pub(super) high: NibbleTiles<HighNibbles>,
    pub(super) low: Tiled<NibbleBlock>,
    /// For each column of scales, their mean square.
    scale_powers: Vec<f32>,
    /// For each tile, how much coarser its coarsest row is than the layer.
    pub(super) spreads: Vec<f32>,
}

impl SplitTiles {
    pub(super) fn from_q8_0(cpu: &Cpu, matrix: &Q8_0) -> Result<Self> {
        let (rows, columns) = matrix.shape();
        let per_row = columns / q8_0::BLOCK;
        let source = |row: usize| &matrix.blocks[row * per_row..][..per_row];
        let nibbles = |shift: u32| {
            Tiled::<NibbleBlock>::build(cpu, rows, columns / BLOCK, |tile, lane, row| {
                let octets = source(row).iter().flat_map(|block| block.codes.as_chunks().0);
                for (words, &codes) in tile.as_flattened_mut().iter_mut().zip(octets) {
                    words[lane] = gather_nibbles(
                        u64::from_le_bytes(bytemuck::cast::<[i8; 8], _>(codes)) >> shift,
                    );
                }
            })
        };
        let high = NibbleTiles::from_high_nibbles(nibbles(4)?, Tiled::q8_0_scales(cpu, matrix)?);

        let mut scale_powers = vec![0.0; per_row];
        let mut spreads = Vec::new();
        for tile in 0..rows.div_ceil(TILE_ROWS) {
            let mut row_powers = [0.0; TILE_ROWS];
            for (scales, column_power) in high.scales.tile(tile).iter().zip(&mut scale_powers) {
                for (scale, row_power) in scales.iter().zip(&mut row_powers) {
                    let power = scale.to_f32().powi(2);
                    *row_power += power;
                    *column_power += power / rows as f32;
                }
            }
            spreads.push(row_powers.into_iter().fold(0.0, f32::max));
        }
        let typical = scale_powers.iter().sum::<f32>().max(f32::MIN_POSITIVE);
        spreads.iter_mut().for_each(|spread| *spread = (*spread / typical).sqrt());
        Ok(Self { high, low: nibbles(0)?, scale_powers, spreads })
    }

    /// The sums of an input's squares, under each scale.
    pub(super) fn block_powers(input: &[f32]) -> Vec<f32> {
        input.chunks(q8_0::BLOCK).map(|block| block.iter().map(|x| x * x).sum()).collect()
    }

    /// What the low nibbles add to a typical output. Each is spread evenly over 16 steps.
    pub(super) fn standard_error(&self, block_powers: &[f32]) -> f32 {
        let terms = self.scale_powers.iter().zip(block_powers).map(|(scale, input)| scale * input);
        (terms.sum::<f32>() * 16.0 * 16.0 / 12.0).sqrt()
    }

    pub(super) fn bytes(&self) -> usize {
        self.high.codes.bytes() + self.high.scales.bytes() + self.low.bytes()
    }
}

/// The low nibble of each byte, in order.
fn gather_nibbles(bytes: u64) -> u32 {
    let singles = bytes & 0x0f0f_0f0f_0f0f_0f0f;
    let pairs = (singles | singles >> 4) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs | pairs >> 8) & 0x0000_ffff_0000_ffff;
    (fours | fours >> 16) as u32
}

/// A block's four runs of whole codes.
#[inline(always)]
pub(super) fn join<S: Simd>(simd: S, high: &NibbleBlock, low: &NibbleBlock) -> [S::I32; 4] {
    let low_nibbles = simd.splat_int(0x0f0f_0f0f);
    let high_nibbles = simd.splat_int(!0x0f0f_0f0f);
    let mut runs = [low_nibbles; 4];
    for word in 0..2 {
        let high = simd.load_ints(bytemuck::cast_ref(&high[word]));
        let low = simd.load_ints(bytemuck::cast_ref(&low[word]));
        runs[2 * word] = (high.shift_left(4) & high_nibbles) | (low & low_nibbles);
        runs[2 * word + 1] = (high & high_nibbles) | (low.shift_right(4) & low_nibbles);
    }
    runs
}

impl IntegerTiles for SplitTiles {
    fn block(&self, row: usize, block: usize) -> ([i8; BLOCK], f32) {
        let tile = row / TILE_ROWS;
        let lane = row % TILE_ROWS;
        let nibble = |codes: &Tiled<NibbleBlock>, column: usize| {
            codes.tile(tile)[block][column / 8][lane] >> (column % 8 * 4) & 15
        };
        let code =
            |column| (nibble(&self.high.codes, column) << 4 | nibble(&self.low, column)) as i8;
        let scale = self.high.scales.tile(tile)[block * BLOCK / q8_0::BLOCK][lane];
        (std::array::from_fn(code), scale.to_f32())
    }
}

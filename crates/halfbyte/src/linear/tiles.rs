//! How weights lie in memory for the kernels.
//!
//! Sixteen rows form a tile, interleaved so that a vector lane is one output and no kernel sums
//! across lanes. A short last tile is padded with zeros. Along a tile, 16 columns form a block.

use super::activations::{BLOCK, COLUMN_ORDER};
use super::blueprint::Locate;
use crate::cpu::memory::Buffer;
use crate::cpu::simd::Simd;
use crate::format::float::Float;
use crate::format::{Q8_0, q8_0};
use crate::{Cpu, Result};
use bytemuck::Pod;
use half::f16;

pub(super) const TILE_ROWS: usize = 16;

/// One value for each row of a tile.
pub(super) type PerRow<T> = [T; TILE_ROWS];
/// A block of 8-bit codes: four runs of four per row, in [`COLUMN_ORDER`].
pub(super) type ByteBlock = [PerRow<[i8; 4]>; 4];

/// Items of `T`, the same number for every tile.
#[derive(Debug)]
pub(super) struct Tiled<T> {
    items: Buffer<T>,
    per_tile: usize,
}

impl<T: Pod + Send> Tiled<T> {
    pub(super) fn relocated(&self, locate: &mut Locate) -> Self {
        Self { items: Buffer::borrowing(locate(bytemuck::cast_slice(&self.items))), ..*self }
    }

    /// Calls `fill(items, lane, row)` for each row, with the items of the row's tile.
    pub(super) fn build(
        cpu: &Cpu,
        rows: usize,
        per_tile: usize,
        fill: impl Fn(&mut [T], usize, usize) + Sync,
    ) -> Result<Self> {
        let mut items = Buffer::zeroed(cpu, rows.div_ceil(TILE_ROWS) * per_tile)?;
        cpu.pool.for_each_chunk(&mut items, per_tile, |start, items| {
            let top = start / per_tile * TILE_ROWS;
            (top..rows.min(top + TILE_ROWS)).for_each(|row| fill(items, row % TILE_ROWS, row));
        });
        Ok(Self { items, per_tile })
    }

    #[inline]
    pub(super) fn tile(&self, tile: usize) -> &[T] {
        &self.items[tile * self.per_tile..][..self.per_tile]
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.items)
    }
}

impl<T: Pod + Send + Sync> Tiled<PerRow<T>> {
    /// Interleaves the rows of a row-major matrix.
    pub(super) fn interleave(cpu: &Cpu, values: &[T], columns: usize) -> Result<Self> {
        Self::build(cpu, values.len() / columns, columns, |items, lane, row| {
            for (item, &value) in items.iter_mut().zip(&values[row * columns..]) {
                item[lane] = value;
            }
        })
    }
}

impl<T: Float> Tiled<PerRow<T>> {
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        for (out, column) in out.iter_mut().zip(self.tile(row / TILE_ROWS)) {
            *out = column[row % TILE_ROWS].widen();
        }
    }
}

/// Weights whose codes stand for small integers, under a scale per row and block.
pub(super) trait IntegerTiles {
    /// The integers of one row's block in column order, and their scale.
    fn block(&self, row: usize, block: usize) -> ([i8; BLOCK], f32);

    fn read_row(&self, row: usize, out: &mut [f32]) {
        for (block, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            let (levels, scale) = self.block(row, block);
            *out = levels.map(|level| f32::from(level) * scale);
        }
    }
}

/// The matrix that tiles of Q8_0 were made from.
pub(super) fn restore_q8_0(tiles: &impl IntegerTiles, rows: usize, columns: usize) -> Result<Q8_0> {
    let mut bytes = Vec::new();
    for (row, block) in
        (0..rows).flat_map(|row| (0..columns / BLOCK).map(move |block| (row, block)))
    {
        let (levels, scale) = tiles.block(row, block);
        if block.is_multiple_of(ByteTiles::BLOCKS_PER_SCALE) {
            bytes.extend(f16::from_f32(scale).to_le_bytes());
        }
        bytes.extend(levels.map(i8::cast_unsigned));
    }
    Q8_0::from_bytes(rows, columns, &bytes)
}

impl Tiled<PerRow<f16>> {
    pub(super) fn q8_0_scales(cpu: &Cpu, matrix: &Q8_0) -> Result<Self> {
        let (rows, columns) = matrix.shape();
        let per_row = columns / q8_0::BLOCK;
        Self::build(cpu, rows, per_row, |tile, lane, row| {
            for (scales, block) in tile.iter_mut().zip(&matrix.blocks[row * per_row..]) {
                scales[lane] = block.scale();
            }
        })
    }
}

/// A block's four runs.
#[inline(always)]
pub(super) fn load_runs<S: Simd>(simd: S, block: &ByteBlock) -> [S::I32; 4] {
    let [a, b, c, d] = &bytemuck::cast(*block);
    [simd.load_ints(a), simd.load_ints(b), simd.load_ints(c), simd.load_ints(d)]
}

/// Eight-bit codes, with an `f16` scale for every two blocks.
#[derive(Debug)]
pub(super) struct ByteTiles {
    pub(super) codes: Tiled<ByteBlock>,
    pub(super) scales: Tiled<PerRow<f16>>,
}

impl ByteTiles {
    pub(super) const BLOCKS_PER_SCALE: usize = q8_0::BLOCK / BLOCK;

    pub(super) fn relocated(&self, locate: &mut Locate) -> Self {
        Self { codes: self.codes.relocated(locate), scales: self.scales.relocated(locate) }
    }

    pub(super) fn from_q8_0(cpu: &Cpu, matrix: &Q8_0) -> Result<Self> {
        let (rows, columns) = matrix.shape();
        let per_row = columns / q8_0::BLOCK;
        let source = |row: usize| &matrix.blocks[row * per_row..][..per_row];
        let codes = Tiled::<ByteBlock>::build(cpu, rows, columns / BLOCK, |tile, lane, row| {
            let halves = source(row).iter().flat_map(|block| block.codes.as_chunks::<BLOCK>().0);
            for (block, codes) in tile.iter_mut().zip(halves) {
                for (run, columns) in block.iter_mut().zip(COLUMN_ORDER.as_chunks().0) {
                    run[lane] = columns.map(|column| codes[column]);
                }
            }
        })?;
        Ok(Self { codes, scales: Tiled::q8_0_scales(cpu, matrix)? })
    }
}

impl IntegerTiles for ByteTiles {
    fn block(&self, row: usize, block: usize) -> ([i8; BLOCK], f32) {
        let tile = row / TILE_ROWS;
        let lane = row % TILE_ROWS;
        let runs = &self.codes.tile(tile)[block];
        let mut levels = [0; BLOCK];
        for (i, column) in COLUMN_ORDER.into_iter().enumerate() {
            levels[column] = runs[i / 4][lane][i % 4];
        }
        (levels, self.scales.tile(tile)[block / Self::BLOCKS_PER_SCALE][lane].to_f32())
    }
}

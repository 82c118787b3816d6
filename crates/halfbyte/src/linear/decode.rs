//! Decodes a few columns of a tile to floats, for unrounded inputs and for reading weights back.

use super::activations::{BLOCK, COLUMN_ORDER};
use super::split::{SplitTiles, join};
use super::tiles::{ByteTiles, PerRow, TILE_ROWS, load_runs};
use super::{Linear, Weights};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::error::check_len;
use crate::format::float::Float;
use crate::{Cpu, Error, Kernels, Result};
use half::f16;
use std::ops::Range;

/// Columns that are decoded at once. They take half of a first-level cache.
pub(super) const STRIP: usize = 256;

#[repr(align(64))]
pub(super) struct Strip(pub(super) [PerRow<f32>; STRIP]);

impl Strip {
    pub(super) fn new() -> Self {
        Self([[0.0; TILE_ROWS]; STRIP])
    }
}

impl Linear {
    /// Decodes some rows of the weights.
    pub fn read_rows(&self, cpu: &Cpu, rows: Range<usize>, output: &mut [f32]) -> Result<()> {
        if rows.end > self.rows {
            return Err(Error::Shape(format!("rows {rows:?} go beyond the layer's {}", self.rows)));
        }
        check_len("the output", output.len(), rows.len(), self.columns)?;
        cpu.pool.for_each_chunk(output, TILE_ROWS * self.columns, |start, output| {
            let first = rows.start + start / self.columns;
            let split = (TILE_ROWS - first % TILE_ROWS) * self.columns;
            let (front, next) = output.split_at_mut(split.min(output.len()));
            self.read_tile(cpu.kernels(), first, front);
            if !next.is_empty() {
                self.read_tile(cpu.kernels(), (first + 1).next_multiple_of(TILE_ROWS), next);
            }
        });
        Ok(())
    }

    /// Fills `output` with rows of one tile.
    fn read_tile(&self, kernels: Kernels, first_row: usize, output: &mut [f32]) {
        let mut strip = Strip::new();
        for left in (0..self.columns).step_by(STRIP) {
            let width = STRIP.min(self.columns - left);
            self.decode_strip(kernels, first_row / TILE_ROWS, left..left + width, &mut strip);
            dispatch!(kernels, |simd| {
                for (start, square) in (0..width).step_by(BLOCK).zip(strip.0.as_chunks::<BLOCK>().0)
                {
                    let mut columns = [simd.splat(0.0); BLOCK];
                    for (column, values) in columns.iter_mut().zip(square) {
                        *column = simd.load(values) * simd.splat(self.factor);
                    }
                    let rows = FloatVector::transpose(columns);
                    for (target, row) in
                        output.chunks_mut(self.columns).zip(&rows[first_row % TILE_ROWS..])
                    {
                        match target[left + start..].first_chunk_mut() {
                            Some(whole) => *whole = row.to_array(),
                            None => target[left + start..]
                                .copy_from_slice(&row.to_array()[..width - start]),
                        }
                    }
                }
            });
        }
    }

    /// Decodes columns that start at a block, without the layer's factor.
    pub(super) fn decode_strip(
        &self,
        kernels: Kernels,
        tile: usize,
        columns: Range<usize>,
        strip: &mut Strip,
    ) {
        let left = columns.start;
        let width = columns.len();
        let out = &mut strip.0[..width];
        dispatch!(kernels, |simd| {
            let blocks = (left / BLOCK..).zip(out.as_chunks_mut::<BLOCK>().0);
            match &self.weights {
                Weights::Nvfp4(tiles) => tiles.decode_blocks(simd, tile, blocks),
                Weights::Mxfp4(tiles) => tiles.decode_blocks(simd, tile, blocks),
                Weights::Bytes(tiles) => {
                    let (codes, scales) = (tiles.codes.tile(tile), tiles.scales.tile(tile));
                    for (block, out) in blocks {
                        widen_runs(simd, load_runs(simd, &codes[block]), scales, block, out);
                    }
                }
                Weights::Split(SplitTiles { high, low, .. }) => {
                    for (block, out) in blocks {
                        let runs =
                            join(simd, &high.codes.tile(tile)[block], &low.tile(tile)[block]);
                        widen_runs(simd, runs, high.scales.tile(tile), block, out);
                    }
                }
                Weights::Planes(tiles) => {
                    for (block, out) in blocks {
                        tiles.decode_block(simd, tile, block, out);
                    }
                }
                Weights::Ragged(matrix) => {
                    let values = &mut [0.0; STRIP][..width];
                    for row in tile * TILE_ROWS..self.rows.min((tile + 1) * TILE_ROWS) {
                        matrix.decode_from(row * self.columns + left, values);
                        out.iter_mut()
                            .zip(&*values)
                            .for_each(|(out, &value)| out[row % TILE_ROWS] = value);
                    }
                }
                Weights::F32(tiles) => widen(simd, &tiles.tile(tile)[left..], out),
                Weights::F16(tiles) => widen(simd, &tiles.tile(tile)[left..], out),
                Weights::Bf16(tiles) => widen(simd, &tiles.tile(tile)[left..], out),
            }
        });
    }
}

/// Decodes a block of Q8_0, given all the scales of its tile.
#[inline(always)]
fn widen_runs<S: Simd>(
    simd: S,
    runs: [S::I32; 4],
    scales: &[PerRow<f16>],
    block: usize,
    out: &mut [PerRow<f32>; BLOCK],
) {
    let scales = simd.load_f16(&scales[block / ByteTiles::BLOCKS_PER_SCALE]);
    // Each code is read as the top byte of its word.
    let scales = scales * simd.splat(1.0 / (1 << 24) as f32);
    for (mut words, columns) in runs.into_iter().zip(COLUMN_ORDER.as_chunks::<4>().0) {
        for &column in columns.iter().rev() {
            let top = words & simd.splat_int(-1 << 24);
            out[column] = (top.to_floats() * scales).to_array();
            words = words.shift_left(8);
        }
    }
}

#[inline(always)]
fn widen<S: Simd, T: Float>(simd: S, columns: &[PerRow<T>], out: &mut [PerRow<f32>]) {
    for (out, column) in out.iter_mut().zip(columns) {
        *out = T::load(simd, column).to_array();
    }
}

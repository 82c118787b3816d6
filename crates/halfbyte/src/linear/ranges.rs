//! The ranges of blockwise weights, as the kernels read them.

use super::blueprint::Locate;
use super::prefetch::prefetch_scales;
use super::tiles::{TILE_ROWS, Tiled};
use crate::cpu::simd::Simd;
use crate::format::levels::Codebook;
use crate::format::{Blocks, Blockwise, FloatType, Range};
use crate::{Cpu, Result};

#[derive(Debug)]
pub(super) struct RangeTiles {
    blocks: Blocks,
    book: Codebook,
    /// For each group, the rows' highs and then any lows.
    ends: Tiled<u8>,
    end_type: FloatType,
}

impl RangeTiles {
    pub(super) fn relocated(&self, locate: &mut Locate) -> Self {
        Self { ends: self.ends.relocated(locate), ..*self }
    }

    /// `group` columns share a range in every row. A range is repeated in each of its groups.
    pub(super) fn new(cpu: &Cpu, matrix: &Blockwise, group: usize) -> Result<Self> {
        let &Blockwise { blocks, rows, columns, end_type, .. } = matrix;
        let size = end_type.bytes();
        let block_len = matrix.block_len();
        let per_group = group_bytes(blocks, end_type);
        let ends = Tiled::build(cpu, rows, columns / group * per_group, |tile, lane, row| {
            for (start, target) in (row * columns..).step_by(group).zip(tile.chunks_mut(per_group))
            {
                for (target, ends) in
                    target.chunks_mut(TILE_ROWS * size).zip([&matrix.highs, &matrix.lows])
                {
                    target[lane * size..][..size]
                        .copy_from_slice(&ends[start / block_len * size..][..size]);
                }
            }
        })?;
        Ok(Self { blocks, book: blocks.codebook(), ends, end_type })
    }

    pub(super) fn bytes(&self) -> usize {
        self.ends.bytes()
    }

    /// The matrix with these ranges and `codes`.
    pub(super) fn restore(&self, shape: (usize, usize), group: usize, codes: Vec<u8>) -> Blockwise {
        let (&Self { blocks, end_type, .. }, (rows, columns)) = (self, shape);
        let size = end_type.bytes();
        let mut highs = Vec::new();
        let mut lows = Vec::new();
        for start in (0..rows * columns).step_by(blocks.block_len(rows * columns)) {
            let row = start / columns;
            let column = start % columns;
            let stored = self.group_ends(self.ends.tile(row / TILE_ROWS), column / group);
            for (ends, stored) in
                [&mut highs, &mut lows].into_iter().zip(stored.chunks(TILE_ROWS * size))
            {
                ends.extend(&stored[row % TILE_ROWS * size..][..size]);
            }
        }
        Blockwise { blocks, rows, columns, codes, end_type, lows, highs }
    }

    #[inline(always)]
    pub(super) fn tile(&self, tile: usize) -> &[u8] {
        self.ends.tile(tile)
    }

    /// [`Codebook::grid`] for each row of a group.
    #[inline(always)]
    pub(super) fn grid<S: Simd>(&self, simd: S, tile: &[u8], group: usize) -> [S::F32; 2] {
        let ends = self.group_ends(tile, group);
        prefetch_scales(simd, &ends[0]);
        let high = self.load_ends(simd, ends);
        let low = match self.blocks.range {
            Range::MinMax => self.load_ends(simd, &ends[ends.len() / 2..]),
            Range::Absmax => simd.splat(0.0) - high,
        };
        let span = high - low;
        [span * simd.splat(self.book.step_share), span * simd.splat(self.book.offset_share) + low]
    }

    #[inline(always)]
    fn group_ends<'a>(&self, tile: &'a [u8], group: usize) -> &'a [u8] {
        let len = group_bytes(self.blocks, self.end_type);
        &tile[group * len..][..len]
    }

    #[inline(always)]
    fn load_ends<S: Simd>(&self, simd: S, ends: &[u8]) -> S::F32 {
        match self.end_type {
            FloatType::F32 => simd.load(&bytemuck::pod_read_unaligned(&ends[..64])),
            FloatType::F16 => simd.load_f16(&bytemuck::pod_read_unaligned(&ends[..32])),
            FloatType::Bf16 => simd.load_bf16(&bytemuck::pod_read_unaligned(&ends[..32])),
        }
    }
}

#[inline(always)]
fn group_bytes(blocks: Blocks, end_type: FloatType) -> usize {
    TILE_ROWS * end_type.bytes() * if blocks.range == Range::MinMax { 2 } else { 1 }
}

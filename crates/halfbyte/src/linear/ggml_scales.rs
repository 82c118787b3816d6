//! The two levels of scale in llama.cpp's formats, as the kernels read them.
//!
//! A block of a tile has its rows' `f16` scales, and then their multipliers at a byte each, four to
//! a lane. For six-bit multipliers, that is 1.5 to 3.6% more than the stored size.

use super::blueprint::Locate;
use super::prefetch::prefetch_scales;
use super::tiles::{PerRow, TILE_ROWS, Tiled};
use crate::cpu::simd::{IntVector, Simd};
use crate::format::ggml::block::Scales;
use crate::format::ggml::types::Description;
use crate::format::{Ggml, GgmlType};
use crate::{Cpu, Result};
use half::f16;

const SCALE_BYTES: usize = size_of::<PerRow<f16>>();
const WORD_BYTES: usize = size_of::<PerRow<i32>>();

#[derive(Debug)]
pub(super) struct GgmlScales {
    pub(super) kind: GgmlType,
    blocks: Tiled<u8>,
    block_bytes: usize,
    /// A block has two to the power of this groups.
    group_bits: u32,
}

impl GgmlScales {
    pub(super) fn relocated(&self, locate: &mut Locate) -> Self {
        Self { blocks: self.blocks.relocated(locate), ..*self }
    }

    pub(super) fn new(cpu: &Cpu, matrix: &Ggml) -> Result<Self> {
        let layout = matrix.kind.describe();
        let block_bytes = layout.scale_count() * SCALE_BYTES + multiplier_count(layout) * TILE_ROWS;
        let per_tile = matrix.columns / layout.block_len * block_bytes;
        let blocks = Tiled::build(cpu, matrix.rows, per_tile, |tile, lane, row| {
            for (target, block) in tile.chunks_mut(block_bytes).zip(matrix.row(row)) {
                let Scales { scales, multipliers } = layout.read_scales(block);
                for (side, scale) in scales[..layout.scale_count()].iter().enumerate() {
                    target.as_chunks_mut().0[side * TILE_ROWS + lane] = scale.to_ne_bytes();
                }
                for (index, &multiplier) in
                    multipliers[..multiplier_count(layout)].iter().enumerate()
                {
                    target[multiplier_at(layout, index, lane)] = multiplier as u8;
                }
            }
        })?;
        Ok(Self { kind: matrix.kind, blocks, block_bytes, group_bits: layout.groups().ilog2() })
    }

    pub(super) fn bytes(&self) -> usize {
        self.blocks.bytes()
    }

    /// The scales of each block of a row.
    pub(super) fn row(&self, row: usize) -> impl Iterator<Item = Scales> {
        let layout = self.kind.describe();
        let lane = row % TILE_ROWS;
        self.tile(row / TILE_ROWS).chunks(self.block_bytes).map(move |block| {
            let mut found = Scales::default();
            for (side, scale) in found.scales[..layout.scale_count()].iter_mut().enumerate() {
                *scale = f16::from_ne_bytes(block.as_chunks().0[side * TILE_ROWS + lane]);
            }
            for index in 0..multiplier_count(layout) {
                found.multipliers[index] = block[multiplier_at(layout, index, lane)] as i8;
            }
            found
        })
    }

    #[inline(always)]
    pub(super) fn tile(&self, tile: usize) -> &[u8] {
        self.blocks.tile(tile)
    }

    /// Each row's step and offset in a group.
    #[inline(always)]
    pub(super) fn grid<S: Simd>(&self, simd: S, tile: &[u8], group: usize) -> [S::F32; 2] {
        let layout = self.kind.describe();
        let block = &tile[(group >> self.group_bits) * self.block_bytes..];
        let group = group & ((1 << self.group_bits) - 1);
        prefetch_scales(simd, &block[(group * self.block_bytes) >> self.group_bits]);
        let step = self.product(simd, block, 0, group);
        if !layout.has_offsets() {
            return [step, simd.splat(0.0)];
        }
        [step, self.product(simd, block, 1, group) * simd.splat(layout.offset_sign())]
    }

    /// A block's first or second scale, times a group's multiplier for it.
    #[inline(always)]
    fn product<S: Simd>(&self, simd: S, block: &[u8], side: usize, group: usize) -> S::F32 {
        let scales = &block[side * SCALE_BYTES..][..SCALE_BYTES];
        let scales = simd.load_f16(&bytemuck::pod_read_unaligned(scales));
        if self.group_bits == 0 {
            return scales;
        }
        let index = (side << self.group_bits) + group;
        let words = &block[multiplier_at(self.kind.describe(), index & !3, 0)..][..WORD_BYTES];
        let words = simd.load_ints(&bytemuck::pod_read_unaligned(words));
        // The multiplier is read as the top byte of its word.
        let top = words.shift_left(24 - 8 * (index as u32 & 3)) & simd.splat_int(-1 << 24);
        top.to_floats() * simd.splat(1.0 / (1 << 24) as f32) * scales
    }
}

fn multiplier_count(layout: &Description) -> usize {
    if layout.multipliers.is_some() { layout.scale_count() * layout.groups() } else { 0 }
}

#[inline(always)]
fn multiplier_at(layout: &Description, index: usize, lane: usize) -> usize {
    layout.scale_count() * SCALE_BYTES + index / 4 * WORD_BYTES + 4 * lane + index % 4
}

//! Tiles of 4-bit codes. NVFP4 and MXFP4 differ only in their scales, and share every kernel.

use super::activations::BLOCK;
use super::blueprint::Locate;
use super::tiles::{IntegerTiles, PerRow, TILE_ROWS, Tiled};
use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::format::{Mxfp4, Nvfp4, Q8_0, e2m1, e4m3, e8m0};
use crate::{Cpu, Result};
use bytemuck::Pod;
use half::f16;

/// A block of 4-bit codes: two words per row, each eight columns from the low nibble up.
pub(super) type NibbleBlock = [PerRow<u32>; 2];

/// A format of scales.
pub(super) trait ScaleType {
    type Stored: Pod + Send + Sync + std::fmt::Debug;
    /// The blocks that share a scale.
    const BLOCKS: usize;
    /// What level 1 stands for under a loaded scale of 1, before the layer's factor.
    const LEVEL_STEP: f32;

    /// The scales of a tile's rows, in a unit that is quick to reach.
    fn load<S: Simd>(simd: S, scales: &PerRow<Self::Stored>) -> S::F32;
    /// One scale, in the same unit.
    fn decode(scale: Self::Stored) -> f32;
}

/// NVFP4's scales.
#[derive(Debug)]
pub(super) struct E4m3;

impl E4m3 {
    /// Shifted into an `f16`, an E4M3 byte reads as its value times this, subnormals included.
    /// Kernels leave it so, and the layer's factor makes up for it.
    const UNIT: f32 = 1.0 / 256.0;
}

impl ScaleType for E4m3 {
    type Stored = u8;
    const BLOCKS: usize = Nvfp4::BLOCK / BLOCK;
    const LEVEL_STEP: f32 = 1.0;

    #[inline(always)]
    fn load<S: Simd>(simd: S, scales: &PerRow<u8>) -> S::F32 {
        let mut shifted = [0u16; TILE_ROWS];
        for (shifted, &scale) in shifted.iter_mut().zip(scales) {
            *shifted = u16::from(scale) << 7;
        }
        simd.load_f16(&bytemuck::cast(shifted))
    }

    fn decode(scale: u8) -> f32 {
        e4m3::decode(scale) * Self::UNIT
    }
}

/// MXFP4's scales.
#[derive(Debug)]
pub(super) struct E8m0;

impl ScaleType for E8m0 {
    type Stored = u8;
    const BLOCKS: usize = Mxfp4::BLOCK / BLOCK;
    const LEVEL_STEP: f32 = 0.5;

    /// Code 0, which blocks of zeros have, loads as zero: 2⁻¹²⁷ is subnormal, and so slow.
    #[inline(always)]
    fn load<S: Simd>(simd: S, scales: &PerRow<u8>) -> S::F32 {
        let mut widened = [0; TILE_ROWS];
        for (widened, &scale) in widened.iter_mut().zip(scales) {
            *widened = i32::from(scale);
        }
        simd.load_ints(&widened).shift_left(23).as_floats()
    }

    fn decode(scale: u8) -> f32 {
        e8m0::decode(scale)
    }
}

/// Q8_0's scales, for the high nibbles of its codes.
#[derive(Debug)]
pub(super) struct HighNibbles;

impl ScaleType for HighNibbles {
    type Stored = f16;
    const BLOCKS: usize = Q8_0::BLOCK / BLOCK;
    const LEVEL_STEP: f32 = 8.0;

    #[inline(always)]
    fn load<S: Simd>(simd: S, scales: &PerRow<f16>) -> S::F32 {
        simd.load_f16(scales)
    }

    fn decode(scale: f16) -> f32 {
        scale.to_f32()
    }
}

/// Four-bit codes under scales of type `E`. The kernels take any table of levels within ±16.
#[derive(Debug)]
pub(super) struct NibbleTiles<E: ScaleType> {
    pub(super) levels: [i8; 16],
    pub(super) codes: Tiled<NibbleBlock>,
    pub(super) scales: Tiled<PerRow<E::Stored>>,
}

impl<E: ScaleType> NibbleTiles<E> {
    pub(super) fn relocated(&self, locate: &mut Locate) -> Self {
        Self {
            levels: self.levels,
            codes: self.codes.relocated(locate),
            scales: self.scales.relocated(locate),
        }
    }
}

impl NibbleTiles<HighNibbles> {
    /// A nibble stands for the middle of the 16 codes that begin with it.
    pub(super) fn from_high_nibbles(codes: Tiled<NibbleBlock>, scales: Tiled<PerRow<f16>>) -> Self {
        let levels = std::array::from_fn(|nibble| (16 * nibble + 8) as i8 / 8);
        Self { levels, codes, scales }
    }
}

impl NibbleTiles<E4m3> {
    /// Returns the tiles and the factor that their products still need.
    pub(super) fn from_nvfp4(cpu: &Cpu, matrix: &Nvfp4) -> Result<(Self, f32)> {
        let tiles = Self::new(cpu, matrix.shape(), matrix.codes(), matrix.scales())?;
        Ok((tiles, matrix.global_scale() / (2.0 * E4m3::UNIT)))
    }

    /// The inverse of [`from_nvfp4`](Self::from_nvfp4).
    pub(super) fn restore(&self, rows: usize, columns: usize, factor: f32) -> Result<Nvfp4> {
        let (codes, scales) = self.stored_bytes(rows, columns);
        Nvfp4::from_parts(rows, columns, codes, scales, factor * (2.0 * E4m3::UNIT))
    }
}

impl NibbleTiles<E8m0> {
    pub(super) fn from_mxfp4(cpu: &Cpu, matrix: &Mxfp4) -> Result<Self> {
        Self::new(cpu, matrix.shape(), matrix.codes(), matrix.scales())
    }

    /// The inverse of [`from_mxfp4`](Self::from_mxfp4).
    pub(super) fn restore(&self, rows: usize, columns: usize) -> Result<Mxfp4> {
        let (codes, scales) = self.stored_bytes(rows, columns);
        Mxfp4::from_parts(rows, columns, codes, scales)
    }
}

impl<E: ScaleType<Stored = u8>> NibbleTiles<E> {
    fn new(
        cpu: &Cpu,
        (rows, columns): (usize, usize),
        codes: &[u8],
        scales: &[u8],
    ) -> Result<Self> {
        let blocks = columns / BLOCK;
        let source = codes.as_chunks::<4>().0.as_chunks::<2>().0;
        let codes = Tiled::<NibbleBlock>::build(cpu, rows, blocks, |tile, lane, row| {
            for (block, words) in tile.iter_mut().zip(&source[row * blocks..]) {
                [block[0][lane], block[1][lane]] = words.map(u32::from_le_bytes);
            }
        })?;
        let scales = Tiled::interleave(cpu, scales, blocks / E::BLOCKS)?;
        Ok(Self { levels: e2m1::doubled_levels(), codes, scales })
    }

    /// The codes and the scales, row by row.
    fn stored_bytes(&self, rows: usize, columns: usize) -> (Vec<u8>, Vec<u8>) {
        let mut codes = Vec::with_capacity(rows * columns / 2);
        let mut scales = Vec::new();
        for (tile, lane) in (0..rows).map(|row| (row / TILE_ROWS, row % TILE_ROWS)) {
            let words = self.codes.tile(tile).as_flattened().iter();
            codes.extend(words.flat_map(|words| words[lane].to_le_bytes()));
            scales.extend(self.scales.tile(tile).iter().map(|scales| scales[lane]));
        }
        (codes, scales)
    }

    /// Decodes each numbered block of a tile into its columns.
    #[inline(always)]
    pub(super) fn decode_blocks<'a, S: Simd>(
        &self,
        simd: S,
        tile: usize,
        blocks: impl Iterator<Item = (usize, &'a mut [PerRow<f32>; BLOCK])>,
    ) {
        let (codes, scales) = (self.codes.tile(tile), self.scales.tile(tile));
        for (block, out) in blocks {
            let scales =
                E::load(simd, &scales[block / E::BLOCKS]) * simd.splat(2.0 * E::LEVEL_STEP);
            for (words, out) in codes[block].iter().zip(out.as_chunks_mut::<8>().0) {
                let mut words = simd.load_ints(bytemuck::cast_ref(words));
                for out in out {
                    *out = (e2m1::decode_lanes(simd, words) * scales).to_array();
                    words = words.shift_right(4);
                }
            }
        }
    }
}

impl<E: ScaleType> IntegerTiles for NibbleTiles<E> {
    fn block(&self, row: usize, block: usize) -> ([i8; BLOCK], f32) {
        let tile = row / TILE_ROWS;
        let lane = row % TILE_ROWS;
        let words = &self.codes.tile(tile)[block];
        let level = |i: usize| self.levels[(words[i / 8][lane] >> (i % 8 * 4) & 15) as usize];
        let scale = self.scales.tile(tile)[block / E::BLOCKS][lane];
        (std::array::from_fn(level), E::decode(scale) * E::LEVEL_STEP)
    }
}

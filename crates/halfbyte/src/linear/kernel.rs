//! The loops that every instruction set's integer kernels share.
//!
//! A block of 16 × 16 weights is decoded into registers and stays there while a group of tokens
//! passes, so decoded weights never reach memory. An instruction set supplies, for each kind of
//! tile, only that decoding and the product of a decoded block with one token.

use super::activations::{ActivationBlock, FEW_TOKENS, LEVEL_OFFSET};
use super::nibbles::{NibbleBlock, NibbleTiles, ScaleType};
use super::plane_kernel::{self, Bytes};
use super::planes::PlaneTiles;
use super::prefetch::{prefetch_codes, prefetch_scales};
use super::split::{SplitTiles, join};
use super::tiles::{ByteBlock, ByteTiles, PerRow, load_runs};
use super::{Group, IntegerKernels, NibbleKernel, Sums};
use crate::cpu::simd::{FloatVector, Simd};
use half::f16;

pub(super) struct NibbleTile<'a, E: ScaleType> {
    pub(super) unsigned_levels: [i8; 16],
    pub(super) codes: &'a [NibbleBlock],
    scales: &'a [PerRow<E::Stored>],
}

impl<E: ScaleType> NibbleTile<'_, E> {
    #[inline(always)]
    pub(super) fn load_scales<S: Simd>(&self, simd: S, block: usize) -> S::F32 {
        let scales = &self.scales[block / E::BLOCKS];
        prefetch_scales(simd, scales);
        E::load(simd, scales)
    }
}

pub(super) struct ByteTile<'a, C> {
    codes: C,
    scales: &'a [PerRow<f16>],
}

impl<C: ByteCodes> ByteTile<'_, C> {
    /// A block's four runs, and the rows' scales.
    #[inline(always)]
    pub(super) fn load<S: Simd>(&self, simd: S, block: usize) -> ([S::I32; 4], S::F32) {
        let scales = &self.scales[block / ByteTiles::BLOCKS_PER_SCALE];
        prefetch_scales(simd, scales);
        (self.codes.runs(simd, block), simd.load_f16(scales))
    }
}

/// A tile's eight-bit codes, however they lie in memory.
pub(super) trait ByteCodes {
    fn runs<S: Simd>(&self, simd: S, block: usize) -> [S::I32; 4];
}

impl ByteCodes for &[ByteBlock] {
    #[inline(always)]
    fn runs<S: Simd>(&self, simd: S, block: usize) -> [S::I32; 4] {
        prefetch_codes(simd, &self[block]);
        load_runs(simd, &self[block])
    }
}

/// The high nibbles and the low ones.
impl ByteCodes for [&[NibbleBlock]; 2] {
    #[inline(always)]
    fn runs<S: Simd>(&self, simd: S, block: usize) -> [S::I32; 4] {
        let (high, low) = (&self[0][block], &self[1][block]);
        prefetch_codes(simd, high);
        prefetch_codes(simd, low);
        join(simd, high, low)
    }
}

/// An instruction set's kernel for tiles of type `T`.
pub(super) trait Kernel<T>: Simd {
    /// A block in registers.
    type Decoded;
    /// Whether the registers hold two decoded blocks, which halves the traffic of the sums.
    const PAIRS: bool;

    fn decode(self, tile: &T, block: usize) -> Self::Decoded;
    /// `sums` plus the product of a decoded block with one token.
    fn accumulate(
        self,
        weights: &Self::Decoded,
        input: &ActivationBlock,
        sums: Self::F32,
    ) -> Self::F32;

    /// Adds the tile's product with each token to its sums.
    #[inline(always)]
    fn multiply(self, tile: &T, group: &Group, sums: &mut Sums) {
        multiply(self, tile, group, sums);
    }
}

impl<K> IntegerKernels for K
where
    K: Bytes,
    K: for<'a> Kernel<ByteTile<'a, &'a [ByteBlock]>>,
    K: for<'a> Kernel<ByteTile<'a, [&'a [NibbleBlock]; 2]>>,
{
    #[inline(always)]
    fn multiply_bytes(self, weights: &ByteTiles, tile: usize, group: &Group, sums: &mut Sums) {
        let tile = ByteTile { codes: weights.codes.tile(tile), scales: weights.scales.tile(tile) };
        self.multiply(&tile, group, sums);
    }

    #[inline(always)]
    fn multiply_split(self, weights: &SplitTiles, tile: usize, group: &Group, sums: &mut Sums) {
        let codes = [weights.high.codes.tile(tile), weights.low.tile(tile)];
        let tile = ByteTile { codes, scales: weights.high.scales.tile(tile) };
        self.apart(
            #[inline(always)]
            |kernel| kernel.multiply(&tile, group, sums),
        );
    }

    #[inline(always)]
    fn multiply_planes(self, weights: &PlaneTiles, tile: usize, group: &Group, sums: &mut Sums) {
        plane_kernel::multiply(self, weights, tile, group, sums);
    }
}

impl<E: ScaleType, K: Bytes + for<'a> Kernel<NibbleTile<'a, E>>> NibbleKernel<E> for K {
    #[inline(always)]
    fn multiply_nibbles(
        self,
        weights: &NibbleTiles<E>,
        tile: usize,
        group: &Group,
        sums: &mut Sums,
    ) {
        let tile = NibbleTile {
            unsigned_levels: weights.levels.map(|level| level + LEVEL_OFFSET / 2),
            codes: weights.codes.tile(tile),
            scales: weights.scales.tile(tile),
        };
        if const { K::VECTORS >= 32 } && (2..=FEW_TOKENS).contains(&sums.len()) {
            self.apart(
                #[inline(always)]
                |kernel| multiply_few(kernel, &tile, group, sums),
            );
        } else {
            self.multiply(&tile, group, sums);
        }
        for doubled in sums {
            *doubled = (self.load(doubled) * self.splat(0.5 * E::LEVEL_STEP)).to_array();
        }
    }
}

/// A token gets the same bits alone as in a batch.
#[inline(always)]
pub(super) fn multiply<T, K: Kernel<T>>(kernel: K, tile: &T, group: &Group, sums: &mut Sums) {
    if let [sums] = sums {
        let mut running = kernel.load(sums);
        for (block, input) in group.iter().enumerate() {
            running = kernel.accumulate(&kernel.decode(tile, block), input, running);
        }
        *sums = running.to_array();
        return;
    }
    let mut blocks = group.chunks_exact(sums.len()).enumerate();
    while let Some((block, inputs)) = blocks.next() {
        let weights = kernel.decode(tile, block);
        if K::PAIRS
            && let Some((block, next_inputs)) = blocks.next()
        {
            let next_weights = kernel.decode(tile, block);
            for ((input, next_input), sums) in inputs.iter().zip(next_inputs).zip(&mut *sums) {
                let running = kernel.accumulate(&weights, input, kernel.load(sums));
                *sums = kernel.accumulate(&next_weights, next_input, running).to_array();
            }
            continue;
        }
        for (input, sums) in inputs.iter().zip(&mut *sums) {
            *sums = kernel.accumulate(&weights, input, kernel.load(sums)).to_array();
        }
    }
}

/// For a draft or a small batch, whose sums all stay in registers. The bits are [`multiply`]'s.
#[inline(always)]
fn multiply_few<T, K: Kernel<T>>(kernel: K, tile: &T, group: &Group, sums: &mut Sums) {
    match sums.len() {
        2 => multiply_exactly::<T, K, 2>(kernel, tile, group, sums),
        3 => multiply_exactly::<T, K, 3>(kernel, tile, group, sums),
        4 => multiply_exactly::<T, K, 4>(kernel, tile, group, sums),
        5 => multiply_exactly::<T, K, 5>(kernel, tile, group, sums),
        6 => multiply_exactly::<T, K, 6>(kernel, tile, group, sums),
        7 => multiply_exactly::<T, K, 7>(kernel, tile, group, sums),
        _ => multiply_exactly::<T, K, FEW_TOKENS>(kernel, tile, group, sums),
    }
}

#[inline(always)]
fn multiply_exactly<T, K: Kernel<T>, const TOKENS: usize>(
    kernel: K,
    tile: &T,
    group: &Group,
    sums: &mut Sums,
) {
    let mut running = [kernel.splat(0.0); TOKENS];
    for (block, inputs) in group.as_chunks::<TOKENS>().0.iter().enumerate() {
        let weights = kernel.decode(tile, block);
        for (running, input) in running.iter_mut().zip(inputs) {
            *running = kernel.accumulate(&weights, input, *running);
        }
    }
    for (sums, running) in sums.iter_mut().zip(running) {
        *sums = running.to_array();
    }
}

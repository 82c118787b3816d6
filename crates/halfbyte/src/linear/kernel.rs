//! The loops that every instruction set's integer kernels share.
//!
//! A block of 16 × 16 weights is decoded into registers and stays there while a group of tokens
//! passes, so decoded weights never reach memory. An instruction set supplies, for each kind of
//! tile, only that decoding and the product of a decoded block with one token.

use super::activations::{ActivationBlock, LEVEL_OFFSET};
use super::nibbles::{E4m3, E8m0, NibbleBlock, NibbleTiles, ScaleType};
use super::plane_kernel::{self, Bytes};
use super::planes::PlaneTiles;
use super::prefetch::prefetch_scales;
use super::tiles::{ByteBlock, ByteTiles, PerRow};
use super::{Group, IntegerKernels, Sums};
use crate::cpu::simd::{FloatVector, Simd};
use half::f16;
use std::marker::PhantomData;

pub(super) struct NibbleTile<'a, E> {
    pub(super) unsigned_levels: [i8; 16],
    pub(super) codes: &'a [NibbleBlock],
    scales: &'a [PerRow<u8>],
    scale_type: PhantomData<E>,
}

impl<E: ScaleType> NibbleTile<'_, E> {
    #[inline(always)]
    pub(super) fn load_scales<S: Simd>(&self, simd: S, block: usize) -> S::F32 {
        let scales = &self.scales[block / E::BLOCKS];
        prefetch_scales(simd, scales);
        E::load(simd, scales)
    }
}

pub(super) struct ByteTile<'a> {
    pub(super) codes: &'a [ByteBlock],
    pub(super) scales: &'a [PerRow<f16>],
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
    K: Bytes + for<'a> Kernel<ByteTile<'a>>,
    K: for<'a> Kernel<NibbleTile<'a, E4m3>> + for<'a> Kernel<NibbleTile<'a, E8m0>>,
{
    #[inline(always)]
    fn multiply_nvfp4(
        self,
        weights: &NibbleTiles<E4m3>,
        tile: usize,
        group: &Group,
        sums: &mut Sums,
    ) {
        multiply_nibbles(self, weights, tile, group, sums);
    }

    #[inline(always)]
    fn multiply_mxfp4(
        self,
        weights: &NibbleTiles<E8m0>,
        tile: usize,
        group: &Group,
        sums: &mut Sums,
    ) {
        multiply_nibbles(self, weights, tile, group, sums);
    }

    #[inline(always)]
    fn multiply_bytes(self, weights: &ByteTiles, tile: usize, group: &Group, sums: &mut Sums) {
        let tile = ByteTile { codes: weights.codes.tile(tile), scales: weights.scales.tile(tile) };
        self.multiply(&tile, group, sums);
    }

    #[inline(always)]
    fn multiply_planes(self, weights: &PlaneTiles, tile: usize, group: &Group, sums: &mut Sums) {
        plane_kernel::multiply(self, weights, tile, group, sums);
    }
}

#[inline(always)]
fn multiply_nibbles<E: ScaleType, K: for<'a> Kernel<NibbleTile<'a, E>>>(
    kernel: K,
    weights: &NibbleTiles<E>,
    tile: usize,
    group: &Group,
    sums: &mut Sums,
) {
    let tile = NibbleTile {
        unsigned_levels: weights.levels.map(|level| level + LEVEL_OFFSET / 2),
        codes: weights.codes.tile(tile),
        scales: weights.scales.tile(tile),
        scale_type: PhantomData,
    };
    kernel.multiply(&tile, group, sums);
    for doubled in sums {
        *doubled = (kernel.load(doubled) * kernel.splat(0.5 * E::LEVEL_STEP)).to_array();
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

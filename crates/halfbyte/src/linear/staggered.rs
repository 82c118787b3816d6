//! A software-pipelined loop for batches: a block's integer products wait in memory, and are scaled
//! while those of the next block are taken.
//!
//! Otherwise a token is one long chain of dependent operations, and too few chains fit the small
//! scheduler of Zen 2 to keep its multiplier busy. The bits are the same either way.

use super::activations::{ActivationBlock, GROUP};
use super::{Group, Sums};
use crate::cpu::simd::{FloatVector, Simd};

/// With fewer tokens, the extra pass costs Zen 5 more than it saves.
#[cfg(target_arch = "x86_64")]
pub(super) const MIN_TOKENS: usize = 32;

/// The steps of a tile's product, a block at a time.
pub(super) trait Stages<S: Simd> {
    /// What a block's products are scaled by.
    type Factors;

    /// A block's four runs and its factors. Blocks are asked for in order.
    fn decode(&mut self, simd: S, block: usize) -> ([S::I32; 4], Self::Factors);
    /// Each row's product with one token.
    fn dot(simd: S, runs: &[S::I32; 4], input: &ActivationBlock) -> S::I32;
    /// `sums` plus that product, scaled.
    fn add_scaled(
        simd: S,
        dot: S::I32,
        factors: &Self::Factors,
        input: &ActivationBlock,
        sums: S::F32,
    ) -> S::F32;
}

#[inline(always)]
pub(super) fn multiply<S: Simd, T: Stages<S>>(
    simd: S,
    mut tile: T,
    group: &Group,
    sums: &mut Sums,
) {
    let dots = &mut [simd.splat_int(0); GROUP][..sums.len()];

    let mut waiting = &group[..sums.len()];
    let (runs, mut factors) = tile.decode(simd, 0);
    for (dot, input) in dots.iter_mut().zip(waiting) {
        *dot = T::dot(simd, &runs, input);
    }
    for (block, inputs) in (1..).zip(group[sums.len()..].chunks_exact(sums.len())) {
        let (runs, next_factors) = tile.decode(simd, block);
        for ((sums, dot), (earlier, input)) in
            sums.iter_mut().zip(&mut *dots).zip(waiting.iter().zip(inputs))
        {
            *sums = T::add_scaled(simd, *dot, &factors, earlier, simd.load(sums)).to_array();
            *dot = T::dot(simd, &runs, input);
        }
        waiting = inputs;
        factors = next_factors;
    }
    for ((sums, dot), input) in sums.iter_mut().zip(dots).zip(waiting) {
        *sums = T::add_scaled(simd, *dot, &factors, input, simd.load(sums)).to_array();
    }
}

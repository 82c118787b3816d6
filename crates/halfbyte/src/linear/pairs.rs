//! The blockwise dot product for x86 without VNNI, from products that are summed in pairs.

use super::activations::ActivationBlock;
use super::plane_kernel::Numbers;
use crate::cpu::simd::{IntVector, Simd};

pub(super) trait Pairs: Simd {
    /// Sums of two products of unsigned with signed bytes, which must fit 16 bits.
    fn pair_products(self, unsigned: Self::I32, signed: Self::I32) -> Self::I32;
    /// The sum of each lane's signed halves, times `factor`.
    fn join_pairs(self, pairs: Self::I32, factor: i16) -> Self::I32;
}

#[inline(always)]
pub(super) fn dot<S: Pairs>(
    simd: S,
    runs: &[S::I32; 4],
    input: &ActivationBlock,
    Numbers { bits, shift }: Numbers,
) -> S::I32 {
    let (codes, zero) = (bytemuck::cast::<_, [i32; 4]>(input.codes), simd.splat_int(0));
    let (mut dot, mut pairs, mut upper_pairs) = (zero, zero, zero);
    for (run, (&levels, codes)) in runs.iter().zip(codes).enumerate() {
        let codes = simd.splat_int(codes);
        if bits == 8 {
            // Whole bytes would saturate, so each nibble has a sum of its own.
            let nibbles = simd.splat_int(0x0f0f_0f0f);
            pairs = pairs.add_u16(simd.pair_products(levels & nibbles, codes));
            upper_pairs =
                upper_pairs.add_u16(simd.pair_products(levels.shift_right(4) & nibbles, codes));
            dot = simd.join_pairs(pairs, 1) + simd.join_pairs(upper_pairs, 16);
            continue;
        }
        // Sixteen bits hold eight products of five-bit numbers, and half as many for each bit more.
        pairs = pairs.add_u16(simd.pair_products(levels, codes));
        if run == 3 || bits == 7 || bits == 6 && run == 1 {
            (dot, pairs) = (dot + simd.join_pairs(pairs, 1 << shift), zero);
        }
    }
    dot
}

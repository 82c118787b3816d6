//! The dot product of a block on x86. Without VNNI, its products are summed in pairs.

use super::activations::ActivationBlock;
use super::plane_kernel::Numbers;
use crate::cpu::bytes::ByteOps;
use crate::cpu::simd::IntVector;

pub(super) trait Pairs: ByteOps {
    /// The sum of each lane's signed halves, times `factor`.
    fn join_pairs(self, pairs: Self::I32, factor: i16) -> Self::I32;
}

/// With VNNI, the numbers are shifted once for all tokens.
#[inline(always)]
pub(super) fn prepare<S: Pairs>(run: S::I32, numbers: Numbers) -> S::I32 {
    if S::HAS_NARROW_SUMS { run } else { run.shift_left(numbers.shift) }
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
        if const { !S::HAS_NARROW_SUMS } {
            dot = simd.add_products(dot, levels, codes);
            continue;
        }
        if bits == 8 {
            // Whole bytes would saturate, so each nibble has a sum of its own.
            let nibbles = simd.splat_int(0x0f0f_0f0f);
            pairs = simd.add_products(pairs, levels & nibbles, codes);
            upper_pairs = simd.add_products(upper_pairs, levels.shift_right(4) & nibbles, codes);
            dot = simd.join_pairs(pairs, 1) + simd.join_pairs(upper_pairs, 16);
            continue;
        }
        // Sixteen bits hold eight products of five-bit numbers, and half as many for each bit more.
        pairs = simd.add_products(pairs, levels, codes);
        if run == 3 || bits == 7 || bits == 6 && run == 1 {
            (dot, pairs) = (dot + simd.join_pairs(pairs, 1 << shift), zero);
        }
    }
    dot
}

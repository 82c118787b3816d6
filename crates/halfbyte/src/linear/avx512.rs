//! The AVX-512 kernels for processors without VNNI, and the byte operations for all. They
//! give the same bits as the AVX2 ones.
#![allow(unsafe_code)]

use super::activations::{ActivationBlock, BLOCK, Rounding};
use super::kernel::{ByteCodes, ByteTile, Kernel, NibbleTile};
use super::nibbles::ScaleType;
use super::pairs::{self, Pairs};
use super::plane_kernel::{Bytes, Numbers};
use super::prefetch::prefetch_codes;
use crate::cpu::avx512::{Avx512, Floats, Ints};
use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::cpu::with_intrinsics;
use bytemuck::cast;
use std::arch::x86_64::*;

/// A block in registers: four runs of four columns, and the rows' scales.
pub(super) struct Decoded {
    runs: [__m512i; 4],
    scales: Floats,
}

impl<E: ScaleType> Kernel<NibbleTile<'_, E>> for Avx512<false> {
    type Decoded = Decoded;
    const PAIRS: bool = true;

    with_intrinsics! {
        fn decode(self, tile: &NibbleTile<E>, block: usize) -> Decoded {
            prefetch_codes(self, &tile.codes[block]);
            let table = _mm512_broadcast_i32x4(cast(tile.unsigned_levels));
            let [front, back] = cast::<_, [__m512i; 2]>(tile.codes[block]);
            let mut runs = [front, _mm512_srli_epi16::<4>(front), back, _mm512_srli_epi16::<4>(back)];
            for run in &mut runs {
                *run = _mm512_shuffle_epi8(table, _mm512_and_si512(*run, _mm512_set1_epi8(15)));
            }
            Decoded { runs, scales: tile.load_scales(self, block) }
        }

        fn accumulate(self, weights: &Decoded, input: &ActivationBlock, sums: Floats) -> Floats {
            let mut pairs = _mm512_setzero_si512();
            for (&levels, codes) in weights.runs.iter().zip(cast::<_, [i32; 4]>(input.codes)) {
                pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(levels, _mm512_set1_epi32(codes)));
            }
            self.load(&cast(_mm512_cvtepi32_ps(_mm512_madd_epi16(pairs, _mm512_set1_epi16(2)))))
                .mul_add(self.splat(input.scale), self.splat(input.correction))
                .mul_add(weights.scales, sums)
        }
    }
}

impl<C: ByteCodes> Kernel<ByteTile<'_, C>> for Avx512<false> {
    type Decoded = Decoded;
    const PAIRS: bool = false;

    #[inline(always)]
    fn decode(self, tile: &ByteTile<C>, block: usize) -> Decoded {
        let ([a, b, c, d], scales) = tile.load(self, block);
        Decoded { runs: cast([a.to_array(), b.to_array(), c.to_array(), d.to_array()]), scales }
    }

    with_intrinsics! {
        fn accumulate(self, weights: &Decoded, input: &ActivationBlock, sums: Floats) -> Floats {
            let zero = _mm512_setzero_si512();
            let mut dot = zero;
            for (&levels, codes) in weights.runs.iter().zip(cast::<_, [i32; 4]>(input.codes)) {
                // The input takes the weight's sign; a pair of at most 128 × 127 fits 16 bits.
                let codes = _mm512_set1_epi32(codes);
                let signed = _mm512_mask_sub_epi8(codes, _mm512_movepi8_mask(levels), zero, codes);
                let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(levels), signed);
                dot = _mm512_add_epi32(dot, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
            }
            let dot = self.load(&cast(_mm512_cvtepi32_ps(dot)));
            (dot * self.splat(input.scale)).mul_add(weights.scales, sums)
        }
    }
}

impl<const VNNI: bool> Bytes for Avx512<VNNI> {
    #[inline(never)]
    fn apart(self, body: impl FnOnce(Self)) {
        self.enable(body);
    }

    #[inline(always)]
    fn prepare(self, run: Ints, numbers: Numbers) -> Ints {
        pairs::prepare::<Self>(run, numbers)
    }

    #[inline(always)]
    fn dot(self, runs: &[Ints; 4], input: &ActivationBlock, numbers: Numbers) -> Ints {
        pairs::dot(self, runs, input, numbers)
    }
}

impl<const VNNI: bool> Pairs for Avx512<VNNI> {
    with_intrinsics! {
        fn join_pairs(self, pairs: Ints, factor: i16) -> Ints {
            self.load_ints(&cast(_mm512_madd_epi16(cast(pairs.to_array()), _mm512_set1_epi16(factor))))
        }
    }
}

impl<const VNNI: bool> Rounding for Avx512<VNNI> {
    #[inline(always)]
    fn round_block(self, values: &[f32; BLOCK]) -> ActivationBlock {
        self.avx2().round_block(values)
    }
}

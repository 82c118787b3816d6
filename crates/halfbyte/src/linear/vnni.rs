//! The AVX-512 kernels, on VNNI's byte dot products. They give the same bits as the AVX2 ones.
#![allow(unsafe_code)]

use super::activations::{ActivationBlock, LEVEL_OFFSET};
use super::kernel::{ByteCodes, ByteTile, Kernel, NibbleTile};
use super::nibbles::ScaleType;
use super::prefetch::prefetch_codes;
use crate::cpu::avx512::{Avx512, Floats};
use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::cpu::with_intrinsics;
use bytemuck::cast;
use std::arch::x86_64::*;

/// A block in registers: four runs of four columns, raised to be unsigned, and the rows' scales.
pub(super) struct Decoded {
    runs: [__m512i; 4],
    scales: Floats,
}

with_intrinsics! {
    fn accumulate(
        simd: Avx512<true>,
        weights: &Decoded,
        input: &ActivationBlock,
        correction: f32,
        sums: Floats,
    ) -> Floats {
        let mut dot = _mm512_setzero_si512();
        for (&levels, codes) in weights.runs.iter().zip(cast::<_, [i32; 4]>(input.codes)) {
            dot = _mm512_dpbusd_epi32(dot, levels, _mm512_set1_epi32(codes));
        }
        let dot = simd.load(&cast(_mm512_cvtepi32_ps(dot)));
        dot.mul_add(simd.splat(input.scale), simd.splat(correction)).mul_add(weights.scales, sums)
    }
}

impl<E: ScaleType> Kernel<NibbleTile<'_, E>> for Avx512<true> {
    type Decoded = Decoded;
    const PAIRS: bool = true;

    with_intrinsics! {
        fn decode(self, tile: &NibbleTile<E>, block: usize) -> Decoded {
            prefetch_codes(self, &tile.codes[block]);
            let table = _mm512_broadcast_i32x4(cast(tile.unsigned_levels));
            let table = _mm512_add_epi8(table, table);
            let [front, back] = cast::<_, [__m512i; 2]>(tile.codes[block]);
            let mut runs = [front, _mm512_srli_epi16::<4>(front), back, _mm512_srli_epi16::<4>(back)];
            for run in &mut runs {
                *run = _mm512_shuffle_epi8(table, _mm512_and_si512(*run, _mm512_set1_epi8(15)));
            }
            Decoded { runs, scales: tile.load_scales(self, block) }
        }
    }

    #[inline(always)]
    fn accumulate(self, weights: &Decoded, input: &ActivationBlock, sums: Floats) -> Floats {
        accumulate(self, weights, input, input.correction, sums)
    }
}

impl<C: ByteCodes> Kernel<ByteTile<'_, C>> for Avx512<true> {
    type Decoded = Decoded;
    const PAIRS: bool = true;

    with_intrinsics! {
        fn decode(self, tile: &ByteTile<C>, block: usize) -> Decoded {
            let ([a, b, c, d], scales) = tile.load(self, block);
            let mut runs: [__m512i; 4] = cast([a.to_array(), b.to_array(), c.to_array(), d.to_array()]);
            for run in &mut runs {
                *run = _mm512_xor_si512(*run, _mm512_set1_epi8(i8::MIN));
            }
            Decoded { runs, scales }
        }
    }

    #[inline(always)]
    fn accumulate(self, weights: &Decoded, input: &ActivationBlock, sums: Floats) -> Floats {
        // Flipping the sign bit raised each weight by 128.
        accumulate(self, weights, input, input.correction * (128.0 / f32::from(LEVEL_OFFSET)), sums)
    }
}

//! The AVX2 kernels.
#![allow(unsafe_code)]

use super::activations::{ActivationBlock, BLOCK, Rounding, scale_for};
use super::kernel::{ByteTile, Kernel, NibbleTile, prefetch_beyond};
use super::nibbles::ScaleType;
use super::pairs::{self, Pairs};
use super::plane_kernel::{Bytes, Numbers};
use super::tiles::ByteTiles;
use crate::cpu::avx2::{Avx2, Floats, Ints};
use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::cpu::with_intrinsics;
use bytemuck::cast;
use std::arch::x86_64::*;

/// A block in registers: four runs of four columns for each half of the rows, and their scales.
pub(super) struct Decoded {
    runs: [[__m256i; 2]; 4],
    scales: Floats,
}

with_intrinsics! {
    fn to_floats(simd: Avx2, low: __m256i, high: __m256i) -> Floats {
        simd.load(&cast([_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)]))
    }
}

impl<E: ScaleType> Kernel<NibbleTile<'_, E>> for Avx2 {
    type Decoded = Decoded;
    const PAIRS: bool = false;

    with_intrinsics! {
        fn decode(self, tile: &NibbleTile<E>, block: usize) -> Decoded {
            prefetch_beyond(self, &tile.codes[block]);
            let (table, mask) = (cast([tile.unsigned_levels; 2]), _mm256_set1_epi8(15));
            let words: [[__m256i; 2]; 2] = cast(tile.codes[block]);
            let mut runs = [[mask; 2]; 4];
            for (run, halves) in runs.iter_mut().enumerate() {
                for (levels, packed) in halves.iter_mut().zip(words[run / 2]) {
                    let codes = if run % 2 == 0 { packed } else { _mm256_srli_epi16::<4>(packed) };
                    *levels = _mm256_shuffle_epi8(table, _mm256_and_si256(codes, mask));
                }
            }
            Decoded { runs, scales: tile.load_scales(self, block) }
        }

        fn accumulate(self, weights: &Decoded, input: &ActivationBlock, sums: Floats) -> Floats {
            let mut pairs = [_mm256_setzero_si256(); 2];
            for (halves, codes) in weights.runs.iter().zip(cast::<_, [i32; 4]>(input.codes)) {
                for (pairs, &levels) in pairs.iter_mut().zip(halves) {
                    let products = _mm256_maddubs_epi16(levels, _mm256_set1_epi32(codes));
                    *pairs = _mm256_add_epi16(*pairs, products);
                }
            }
            let twos = _mm256_set1_epi16(2);
            to_floats(self, _mm256_madd_epi16(pairs[0], twos), _mm256_madd_epi16(pairs[1], twos))
                .mul_add(self.splat(input.scale), self.splat(input.correction))
                .mul_add(weights.scales, sums)
        }
    }
}

impl Kernel<ByteTile<'_>> for Avx2 {
    type Decoded = Decoded;
    const PAIRS: bool = false;

    #[inline(always)]
    fn decode(self, tile: &ByteTile, block: usize) -> Decoded {
        let scales = &tile.scales[block / ByteTiles::BLOCKS_PER_SCALE];
        prefetch_beyond(self, &tile.codes[block]);
        prefetch_beyond(self, scales);
        Decoded { runs: cast(tile.codes[block]), scales: self.load_f16(scales) }
    }

    with_intrinsics! {
        fn accumulate(self, weights: &Decoded, input: &ActivationBlock, sums: Floats) -> Floats {
            let mut dots = [_mm256_setzero_si256(); 2];
            for (halves, codes) in weights.runs.iter().zip(cast::<_, [i32; 4]>(input.codes)) {
                for (dot, &levels) in dots.iter_mut().zip(halves) {
                    // The input takes the weight's sign; a pair of at most 128 × 127 fits 16 bits.
                    let signed = _mm256_sign_epi8(_mm256_set1_epi32(codes), levels);
                    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(levels), signed);
                    *dot = _mm256_add_epi32(*dot, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                }
            }
            (to_floats(self, dots[0], dots[1]) * self.splat(input.scale)).mul_add(weights.scales, sums)
        }
    }
}

impl Bytes for Avx2 {
    #[inline(never)]
    fn apart(self, body: impl FnOnce(Self)) {
        self.enable(body);
    }

    with_intrinsics! {
        fn lookup_bytes(self, table: &[u8; 16], codes: Ints) -> Ints {
            let (table, [low, high]) = (cast([*table; 2]), cast(codes.to_array()));
            self.load_ints(&cast([_mm256_shuffle_epi8(table, low), _mm256_shuffle_epi8(table, high)]))
        }
    }

    #[inline(always)]
    fn dot(self, runs: &[Ints; 4], input: &ActivationBlock, numbers: Numbers) -> Ints {
        pairs::dot(self, runs, input, numbers)
    }
}

impl Pairs for Avx2 {
    with_intrinsics! {
        fn pair_products(self, unsigned: Ints, signed: Ints) -> Ints {
            let ([a, b], [c, d]) = (cast(unsigned.to_array()), cast(signed.to_array()));
            self.load_ints(&cast([_mm256_maddubs_epi16(a, c), _mm256_maddubs_epi16(b, d)]))
        }
        fn join_pairs(self, pairs: Ints, factor: i16) -> Ints {
            let ([low, high], factor) = (cast(pairs.to_array()), _mm256_set1_epi16(factor));
            self.load_ints(&cast([_mm256_madd_epi16(low, factor), _mm256_madd_epi16(high, factor)]))
        }
    }
}

impl Rounding for Avx2 {
    with_intrinsics! {
        fn round_block(self, values: &[f32; BLOCK]) -> ActivationBlock {
            // Compared as integers, NaN outranks every magnitude and so reaches the scale.
            let [low, high] = cast::<_, [__m256i; 2]>(*values);
            let mask = _mm256_set1_epi32(i32::MAX);
            let eight = _mm256_max_epi32(_mm256_and_si256(low, mask), _mm256_and_si256(high, mask));
            let four = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
            let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0x4e>(four));
            let range = _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<0xb1>(two)));
            let (scale, inverse) = scale_for(cast(range));
            let inverse = _mm256_set1_ps(inverse);

            let low = _mm256_cvtps_epi32(_mm256_mul_ps(cast(low), inverse));
            let high = _mm256_cvtps_epi32(_mm256_mul_ps(cast(high), inverse));
            let [front, back] = cast::<_, [__m128i; 2]>(_mm256_packs_epi32(low, high));
            // Packing leaves columns 0–3, 8–11, 4–7 and 12–15.
            let order = _mm_setr_epi8(0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15);
            let codes = _mm_shuffle_epi8(_mm_packs_epi16(front, back), order);

            let raised = _mm_sad_epu8(_mm_xor_si128(codes, _mm_set1_epi8(i8::MIN)), _mm_setzero_si128());
            let raised = _mm_cvtsi128_si32(_mm_add_epi32(raised, _mm_unpackhi_epi64(raised, raised)));
            ActivationBlock::new(cast(codes), raised - 128 * BLOCK as i32, scale)
        }
    }
}

//! The AVX2 kernels, with and without AVX-VNNI. Both give the same bits.
#![allow(unsafe_code)]

use super::activations::{ActivationBlock, BLOCK, LEVEL_OFFSET, Rounding, scale_for};
use super::kernel::{self, ByteCodes, ByteTile, Kernel, NibbleTile};
use super::nibbles::ScaleType;
use super::pairs::{self, Pairs};
use super::plane_kernel::{Bytes, Numbers};
use super::prefetch::prefetch_codes;
use super::staggered::{self, Stages};
use super::{Group, Sums};
use crate::cpu::avx2::{Avx2, Floats, Ints};
use crate::cpu::bytes::ByteOps;
use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::cpu::with_intrinsics;
use bytemuck::cast;
use std::arch::x86_64::*;
use std::sync::LazyLock;

static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");

/// Four-bit levels count double.
const NIBBLES: Numbers = Numbers { bits: LEVEL_OFFSET.ilog2(), shift: 1 };

/// Every kind of tile is decoded to four runs of four columns, and the rows' scales.
impl<const VNNI: bool, T> Kernel<T> for Avx2<VNNI>
where
    for<'a> &'a T: Stages<Self, Factors = Floats>,
{
    type Decoded = ([Ints; 4], Floats);
    const PAIRS: bool = false;

    #[inline(always)]
    fn decode(self, mut tile: &T, block: usize) -> Self::Decoded {
        Stages::decode(&mut tile, self, block)
    }

    #[inline(always)]
    fn accumulate(
        self,
        (runs, scales): &Self::Decoded,
        input: &ActivationBlock,
        sums: Floats,
    ) -> Floats {
        <&T>::add_scaled(self, <&T>::dot(self, runs, input), scales, input, sums)
    }

    #[inline(always)]
    fn multiply(self, tile: &T, group: &Group, sums: &mut Sums) {
        if self.staggers(sums.len()) {
            self.apart(
                #[inline(always)]
                |simd| staggered::multiply(simd, tile, group, sums),
            );
        } else {
            kernel::multiply(self, tile, group, sums);
        }
    }
}

impl<const VNNI: bool, E: ScaleType> Stages<Avx2<VNNI>> for &NibbleTile<'_, E> {
    type Factors = Floats;

    #[inline(always)]
    fn decode(&mut self, simd: Avx2<VNNI>, block: usize) -> ([Ints; 4], Floats) {
        prefetch_codes(simd, &self.codes[block]);
        let [front, back] = cast(self.codes[block]);
        let (front, back) = (simd.load_ints(&front), simd.load_ints(&back));
        let mut runs = [front, front.shift_right(4), back, back.shift_right(4)];
        let table = self.unsigned_levels.map(|level| level << if VNNI { NIBBLES.shift } else { 0 });
        for run in &mut runs {
            *run = simd.lookup_bytes(&cast(table), *run & simd.splat_int(0x0f0f_0f0f));
        }
        (runs, self.load_scales(simd, block))
    }

    #[inline(always)]
    fn dot(simd: Avx2<VNNI>, runs: &[Ints; 4], input: &ActivationBlock) -> Ints {
        pairs::dot(simd, runs, input, NIBBLES)
    }

    #[inline(always)]
    fn add_scaled(
        simd: Avx2<VNNI>,
        dot: Ints,
        scales: &Floats,
        input: &ActivationBlock,
        sums: Floats,
    ) -> Floats {
        dot.to_floats()
            .mul_add(simd.splat(input.scale), simd.splat(input.correction))
            .mul_add(*scales, sums)
    }
}

impl<const VNNI: bool, C: ByteCodes> Stages<Avx2<VNNI>> for &ByteTile<'_, C> {
    type Factors = Floats;

    with_intrinsics! {
        fn decode(&mut self, simd: Avx2<VNNI>, block: usize) -> ([Ints; 4], Floats) {
            let (mut runs, scales) = self.load(simd, block);
            if const { VNNI } {
                let signs = _mm256_set1_epi8(i8::MIN);
                for run in &mut runs {
                    let [low, high] = cast(run.to_array());
                    *run = simd.load_ints(&cast([_mm256_xor_si256(low, signs), _mm256_xor_si256(high, signs)]));
                }
            }
            (runs, scales)
        }

        fn dot(simd: Avx2<VNNI>, runs: &[Ints; 4], input: &ActivationBlock) -> Ints {
            if const { VNNI } {
                return pairs::dot(simd, runs, input, Numbers { bits: 8, shift: 0 });
            }
            let mut dots = [_mm256_setzero_si256(); 2];
            for (run, codes) in runs.iter().zip(cast::<_, [i32; 4]>(input.codes)) {
                for (dot, levels) in dots.iter_mut().zip(cast::<_, [__m256i; 2]>(run.to_array())) {
                    // The input takes the weight's sign; a pair of at most 128 × 127 fits 16 bits.
                    let signed = _mm256_sign_epi8(_mm256_set1_epi32(codes), levels);
                    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(levels), signed);
                    *dot = _mm256_add_epi32(*dot, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                }
            }
            simd.load_ints(&cast(dots))
        }
    }

    #[inline(always)]
    fn add_scaled(
        simd: Avx2<VNNI>,
        dot: Ints,
        scales: &Floats,
        input: &ActivationBlock,
        sums: Floats,
    ) -> Floats {
        let dot = dot.to_floats();
        let scale = simd.splat(input.scale);
        if const { VNNI } {
            // Flipping the sign bit raised each weight by 128.
            let correction = input.correction * (128.0 / f32::from(LEVEL_OFFSET));
            return dot.mul_add(scale, simd.splat(correction)).mul_add(*scales, sums);
        }
        (dot * scale).mul_add(*scales, sums)
    }
}

impl<const VNNI: bool> Bytes for Avx2<VNNI> {
    /// Intel's larger schedulers need no help, and their older cores would pay for the stores.
    #[inline(always)]
    fn staggers(self, tokens: usize) -> bool {
        !VNNI && tokens >= staggered::MIN_TOKENS && *IS_AMD
    }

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

impl<const VNNI: bool> Pairs for Avx2<VNNI> {
    with_intrinsics! {
        fn join_pairs(self, pairs: Ints, factor: i16) -> Ints {
            let ([low, high], factor) = (cast(pairs.to_array()), _mm256_set1_epi16(factor));
            self.load_ints(&cast([_mm256_madd_epi16(low, factor), _mm256_madd_epi16(high, factor)]))
        }
    }
}

impl<const VNNI: bool> Rounding for Avx2<VNNI> {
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

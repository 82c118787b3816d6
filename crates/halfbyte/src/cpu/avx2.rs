//! The vector operations in AVX2, with FMA and F16C.
#![allow(unsafe_code)]

use super::simd::{FloatVector, IntVector, LANES, Simd};
use bytemuck::cast;
use half::{bf16, f16};
use std::arch::x86_64::*;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

/// Exists only on a processor with AVX2, FMA and F16C.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Avx2(());

#[derive(Clone, Copy)]
pub(crate) struct F32x8(__m256);

#[derive(Clone, Copy)]
pub(crate) struct I32x8(__m256i);

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    /// Runs `body` in a function compiled for this instruction set.
    #[inline(always)]
    pub(crate) fn enable<R>(self, body: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(token: Avx2, body: impl FnOnce(Avx2) -> R) -> R {
            body(token)
        }
        // SAFETY: `detect` found these features before it made `self`.
        unsafe { enabled(self, body) }
    }
}

/// Defines inlined methods whose bodies may call this instruction set's intrinsics. Each must take
/// an [`Avx2`] or a value made from one, and must not dereference a raw pointer.
macro_rules! with_intrinsics {
    ($(fn $name:ident $arguments:tt -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        fn $name $arguments -> $result {
            // SAFETY: an argument derives from an `Avx2`, so `detect` found the features, and the
            // intrinsics used need nothing else.
            unsafe { $body }
        }
    )+};
}
pub(crate) use with_intrinsics;

macro_rules! operators {
    ($vector:ty: $($trait:ident $method:ident $intrinsic:ident),+) => {$(
        impl $trait for $vector {
            type Output = Self;
            with_intrinsics! {
                fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) }
            }
        }
    )+};
}
operators!(F32x8: Add add _mm256_add_ps, Sub sub _mm256_sub_ps);
operators!(F32x8: Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!(I32x8: Add add _mm256_add_epi32, Sub sub _mm256_sub_epi32);
operators!(I32x8: BitAnd bitand _mm256_and_si256, BitOr bitor _mm256_or_si256);

impl Simd for Avx2 {
    type F32 = F32x8;
    type I32 = I32x8;

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> F32x8 {
        F32x8(cast(*values))
    }

    with_intrinsics! {
        fn splat(self, value: f32) -> F32x8 {
            F32x8(_mm256_set1_ps(value))
        }
        fn splat_int(self, value: i32) -> I32x8 {
            I32x8(_mm256_set1_epi32(value))
        }
        fn load_f16(self, values: &[f16; LANES]) -> F32x8 {
            F32x8(_mm256_cvtph_ps(cast(*values)))
        }
        fn load_bf16(self, values: &[bf16; LANES]) -> F32x8 {
            I32x8(_mm256_cvtepu16_epi32(cast(*values))).shift_left(16).as_floats()
        }
        fn load_nibbles(self, word: u32) -> I32x8 {
            let shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
            I32x8(_mm256_srlv_epi32(_mm256_set1_epi32(word as i32), shifts)) & self.splat_int(15)
        }
    }
}

impl FloatVector for F32x8 {
    type Ints = I32x8;

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        cast(self.0)
    }

    with_intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(_mm256_fmadd_ps(self.0, factor.0, addend.0))
        }
        fn min(self, other: Self) -> Self {
            Self(_mm256_min_ps(self.0, other.0))
        }
        fn max(self, other: Self) -> Self {
            Self(_mm256_max_ps(self.0, other.0))
        }
        fn abs(self) -> Self {
            Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0))
        }
        fn less_than(self, other: Self) -> I32x8 {
            Self(_mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0)).to_bits()
        }
        fn lookup(self, indices: I32x8) -> Self {
            Self(_mm256_permutevar8x32_ps(self.0, indices.0))
        }
        fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
            // Transposes the four 4 × 4 quarters in place, then swaps the two off the diagonal.
            let mut quarters = rows;
            for top in [0, 4] {
                let (a, b) = (rows[top].0, rows[top + 1].0);
                let (c, d) = (rows[top + 2].0, rows[top + 3].0);
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                quarters[top].0 = _mm256_shuffle_ps::<0x44>(ab_low, cd_low);
                quarters[top + 1].0 = _mm256_shuffle_ps::<0xee>(ab_low, cd_low);
                quarters[top + 2].0 = _mm256_shuffle_ps::<0x44>(ab_high, cd_high);
                quarters[top + 3].0 = _mm256_shuffle_ps::<0xee>(ab_high, cd_high);
            }
            let mut columns = rows;
            for i in 0..4 {
                columns[i].0 = _mm256_permute2f128_ps::<0x20>(quarters[i].0, quarters[i + 4].0);
                columns[i + 4].0 = _mm256_permute2f128_ps::<0x31>(quarters[i].0, quarters[i + 4].0);
            }
            columns
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn truncate(self) -> I32x8 {
            I32x8(_mm256_cvttps_epi32(self.0))
        }
        fn to_bits(self) -> I32x8 {
            I32x8(_mm256_castps_si256(self.0))
        }
        fn to_f16(self) -> [f16; LANES] {
            cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
    }
}

impl IntVector for I32x8 {
    type Floats = F32x8;

    #[inline(always)]
    fn to_array(self) -> [i32; LANES] {
        cast(self.0)
    }

    with_intrinsics! {
        fn min(self, other: Self) -> Self {
            Self(_mm256_min_epi32(self.0, other.0))
        }
        fn max(self, other: Self) -> Self {
            Self(_mm256_max_epi32(self.0, other.0))
        }
        fn shift_left(self, bits: u32) -> Self {
            Self(_mm256_sll_epi32(self.0, _mm_cvtsi32_si128(bits as i32)))
        }
        fn shift_right(self, bits: u32) -> Self {
            Self(_mm256_srl_epi32(self.0, _mm_cvtsi32_si128(bits as i32)))
        }
        fn select(self, yes: Self, no: Self) -> Self {
            Self(_mm256_blendv_epi8(no.0, yes.0, self.0))
        }
        fn as_floats(self) -> F32x8 {
            F32x8(_mm256_castsi256_ps(self.0))
        }
        fn to_i8(self) -> [i8; LANES] {
            let high = _mm256_extracti128_si256::<1>(self.0);
            let words = _mm_packs_epi32(_mm256_castsi256_si128(self.0), high);
            cast(_mm_cvtsi128_si64(_mm_packs_epi16(words, words)))
        }
    }
}

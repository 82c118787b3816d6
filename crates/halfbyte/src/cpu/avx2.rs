//! The vector operations in AVX2, with FMA and F16C.
#![allow(unsafe_code)]

use super::simd::{FloatVector, IntVector, LANES, Simd};
use super::with_intrinsics;
use bytemuck::cast;
use half::{bf16, f16};
use std::arch::x86_64::*;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

/// Exists only on a processor with AVX2, FMA and F16C. With `VNNI` it also proves AVX-VNNI (Alder
/// Lake or later).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Avx2<const VNNI: bool = false>(());

#[derive(Clone, Copy)]
pub(crate) struct Floats([__m256; 2]);

#[derive(Clone, Copy)]
pub(crate) struct Ints([__m256i; 2]);

impl<const VNNI: bool> Avx2<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        let vnni = is_x86_feature_detected!("avxvnni");
        (present && (vnni || !VNNI)).then_some(Self(()))
    }

    pub(crate) fn without_vnni(self) -> Avx2 {
        Avx2(())
    }

    /// Runs `body` in a function compiled for this instruction set.
    #[inline(always)]
    pub(crate) fn enable<R>(self, body: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn base<T, R>(token: T, body: impl FnOnce(T) -> R) -> R {
            body(token)
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn vnni<T, R>(token: T, body: impl FnOnce(T) -> R) -> R {
            body(token)
        }
        // SAFETY: `detect` found these features before it made `self`.
        unsafe { if VNNI { vnni(self, body) } else { base(self, body) } }
    }
}

/// Applies an intrinsic to both registers of its operands.
macro_rules! both {
    ($intrinsic:expr, $($operand:expr),+) => {
        [$intrinsic($($operand.0[0]),+), $intrinsic($($operand.0[1]),+)]
    };
}

macro_rules! operators {
    ($vector:ty: $($trait:ident $method:ident $intrinsic:ident),+) => {$(
        impl $trait for $vector {
            type Output = Self;
            with_intrinsics! {
                fn $method(self, other: Self) -> Self { Self(both!($intrinsic, self, other)) }
            }
        }
    )+};
}
operators!(Floats: Add add _mm256_add_ps, Sub sub _mm256_sub_ps);
operators!(Floats: Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!(Ints: Add add _mm256_add_epi32, Sub sub _mm256_sub_epi32);
operators!(Ints: BitAnd bitand _mm256_and_si256, BitOr bitor _mm256_or_si256);

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F32 = Floats;
    type I32 = Ints;
    const VECTORS: usize = 8;

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        Floats(cast(*values))
    }

    #[inline(always)]
    fn load_ints(self, values: &[i32; LANES]) -> Ints {
        Ints(cast(*values))
    }

    with_intrinsics! {
        fn splat(self, value: f32) -> Floats {
            Floats([_mm256_set1_ps(value); 2])
        }
        fn splat_int(self, value: i32) -> Ints {
            Ints([_mm256_set1_epi32(value); 2])
        }
        fn load_f16(self, values: &[f16; LANES]) -> Floats {
            let [low, high] = cast::<_, [__m128i; 2]>(*values);
            Floats([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
        }
        fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
            let [low, high] = cast::<_, [__m128i; 2]>(*values);
            Ints([_mm256_cvtepu16_epi32(low), _mm256_cvtepu16_epi32(high)]).shift_left(16).as_floats()
        }
        fn load_i16(self, values: &[i16; LANES]) -> Ints {
            let [low, high] = cast::<_, [__m128i; 2]>(*values);
            Ints([_mm256_cvtepi16_epi32(low), _mm256_cvtepi16_epi32(high)])
        }
        fn load_nibbles(self, word: u64) -> Ints {
            let words = Ints([_mm256_set1_epi32(word as i32), _mm256_set1_epi32((word >> 32) as i32)]);
            let shifts = Ints([_mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28); 2]);
            Ints(both!(_mm256_srlv_epi32, words, shifts)) & self.splat_int(15)
        }
        fn load_levels(self, bytes: &[u8; LANES / 2], scale: Floats) -> Floats {
            let [low, high] = bytemuck::cast_ref::<_, [[u8; 4]; 2]>(bytes);
            let (low, high) = (i32::from_le_bytes(*low), i32::from_le_bytes(*high));
            let words = Ints([_mm256_set1_epi32(low), _mm256_set1_epi32(high)]);
            let shifts = Ints([_mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28); 2]);
            let nibbles = Ints(both!(_mm256_srlv_epi32, words, shifts)) & self.splat_int(15);
            nibbles.to_floats().mul_add(scale, scale * self.splat(-8.0))
        }
        fn prefetch(self, address: usize) -> () {
            _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address))
        }
        fn lookup(self, table: &[f32; 8], indices: Ints) -> Floats {
            let table = Floats([cast(*table); 2]);
            Floats(both!(_mm256_permutevar8x32_ps, table, indices))
        }
    }
}

impl FloatVector for Floats {
    type Ints = Ints;

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        cast(self.0)
    }

    with_intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(both!(_mm256_fmadd_ps, self, factor, addend))
        }
        fn min(self, other: Self) -> Self {
            Self(both!(_mm256_min_ps, self, other))
        }
        fn max(self, other: Self) -> Self {
            Self(both!(_mm256_max_ps, self, other))
        }
        fn abs(self) -> Self {
            let sign = Self([_mm256_set1_ps(-0.0); 2]);
            Self(both!(_mm256_andnot_ps, sign, self))
        }
        fn less_than(self, other: Self) -> Ints {
            Self(both!(_mm256_cmp_ps::<_CMP_LT_OQ>, self, other)).to_bits()
        }
        fn any_less_than(self, other: Self) -> bool {
            let [low, high] = both!(_mm256_cmp_ps::<_CMP_LT_OQ>, self, other);
            _mm256_movemask_ps(_mm256_or_ps(low, high)) != 0
        }
        fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
            // Transposes each 4 × 4 square in place, then moves the squares across the diagonal.
            let mut squares = rows;
            for top in [0, 4, 8, 12] {
                let [a, b, c, d] = [rows[top], rows[top + 1], rows[top + 2], rows[top + 3]];
                let ab_low = Self(both!(_mm256_unpacklo_ps, a, b));
                let ab_high = Self(both!(_mm256_unpackhi_ps, a, b));
                let cd_low = Self(both!(_mm256_unpacklo_ps, c, d));
                let cd_high = Self(both!(_mm256_unpackhi_ps, c, d));
                squares[top].0 = both!(_mm256_shuffle_ps::<0x44>, ab_low, cd_low);
                squares[top + 1].0 = both!(_mm256_shuffle_ps::<0xee>, ab_low, cd_low);
                squares[top + 2].0 = both!(_mm256_shuffle_ps::<0x44>, ab_high, cd_high);
                squares[top + 3].0 = both!(_mm256_shuffle_ps::<0xee>, ab_high, cd_high);
            }
            let mut columns = rows;
            for (down, across) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                for i in 0..4 {
                    let upper = squares[8 * down + i].0[across];
                    let lower = squares[8 * down + i + 4].0[across];
                    columns[8 * across + i].0[down] = _mm256_permute2f128_ps::<0x20>(upper, lower);
                    columns[8 * across + i + 4].0[down] = _mm256_permute2f128_ps::<0x31>(upper, lower);
                }
            }
            columns
        }
        fn sum(self) -> f32 {
            let [low, high] = cast::<_, [__m128; 2]>(_mm256_add_ps(self.0[0], self.0[1]));
            let four = _mm_add_ps(low, high);
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(self) -> f32 {
            let [low, high] = cast::<_, [__m128; 2]>(_mm256_max_ps(self.0[0], self.0[1]));
            let four = _mm_max_ps(low, high);
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest_of_each(rows: [Self; LANES]) -> Self {
            // Rows i and i + 8 share a vector. Each round then halves the lanes of every row.
            let mut pairs = [rows[0]; 8];
            for (i, pair) in pairs.iter_mut().enumerate() {
                let upper = rows[i].0;
                let lower = rows[i + 8].0;
                pair.0 = [_mm256_max_ps(upper[0], upper[1]), _mm256_max_ps(lower[0], lower[1])];
            }
            for count in [4, 2] {
                for i in 0..count {
                    let a = pairs[2 * i];
                    let b = pairs[2 * i + 1];
                    let even = Self(both!(_mm256_shuffle_ps::<0x88>, a, b));
                    pairs[i] = even.max(Self(both!(_mm256_shuffle_ps::<0xdd>, a, b)));
                }
            }
            let low = Self(both!(_mm256_permute2f128_ps::<0x20>, pairs[0], pairs[1]));
            low.max(Self(both!(_mm256_permute2f128_ps::<0x31>, pairs[0], pairs[1])))
        }
        fn truncate(self) -> Ints {
            Ints(both!(_mm256_cvttps_epi32, self))
        }
        fn to_bits(self) -> Ints {
            Ints(both!(_mm256_castps_si256, self))
        }
        fn to_f16(self) -> [f16; LANES] {
            cast(both!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, self))
        }
    }
}

impl IntVector for Ints {
    type Floats = Floats;

    #[inline(always)]
    fn to_array(self) -> [i32; LANES] {
        cast(self.0)
    }

    #[inline(always)]
    fn to_nibbles(self) -> u64 {
        self.to_nibbles_with(self)[0]
    }

    with_intrinsics! {
        fn min(self, other: Self) -> Self {
            Self(both!(_mm256_min_epi32, self, other))
        }
        fn max(self, other: Self) -> Self {
            Self(both!(_mm256_max_epi32, self, other))
        }
        fn shift_left(self, bits: u32) -> Self {
            let bits = _mm_cvtsi32_si128(bits as i32);
            Self([_mm256_sll_epi32(self.0[0], bits), _mm256_sll_epi32(self.0[1], bits)])
        }
        fn shift_right(self, bits: u32) -> Self {
            let bits = _mm_cvtsi32_si128(bits as i32);
            Self([_mm256_srl_epi32(self.0[0], bits), _mm256_srl_epi32(self.0[1], bits)])
        }
        fn select(self, yes: Self, no: Self) -> Self {
            Self(both!(_mm256_blendv_epi8, no, yes, self))
        }
        fn as_floats(self) -> Floats {
            Floats(both!(_mm256_castsi256_ps, self))
        }
        fn to_floats(self) -> Floats {
            Floats(both!(_mm256_cvtepi32_ps, self))
        }
        fn to_u16(self) -> [u16; LANES] {
            cast(_mm256_permute4x64_epi64::<0xd8>(_mm256_packus_epi32(self.0[0], self.0[1])))
        }
        fn to_nibbles_with(self, next: Self) -> [u64; 2] {
            let (front, back) = (Self([self.0[0], next.0[0]]), Self([self.0[1], next.0[1]]));
            let words = Self(both!(_mm256_blend_epi16::<0xaa>, front.shift_right(16), back));
            let order = Self(cast([[0u8, 4, 8, 12, 2, 6, 10, 14]; 8]));
            let [first, second] = both!(_mm256_shuffle_epi8, words, order);
            let codes = _mm256_blend_epi32::<0xcc>(first, second);
            // Each half now has the same four lanes of all four registers.
            let [low, high] = cast(_mm256_maddubs_epi16(codes, _mm256_set1_epi16(0x1001)));
            let order = cast([0u8, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]);
            cast(_mm_shuffle_epi8(_mm_packus_epi16(low, high), order))
        }
        fn add_u16(self, other: Self) -> Self {
            Self(both!(_mm256_add_epi16, self, other))
        }
        fn to_i8(self) -> [i8; LANES] {
            let [front, back] = cast::<_, [__m128i; 2]>(_mm256_packs_epi32(self.0[0], self.0[1]));
            // Packing leaves lanes 0–3, 8–11, 4–7 and 12–15.
            cast(_mm_shuffle_epi32::<0xd8>(_mm_packs_epi16(front, back)))
        }
    }
}

//! The vector operations in AVX-512.
#![allow(unsafe_code)]

use super::avx2::Avx2;
use super::simd::{FloatVector, IntVector, LANES, Simd};
use super::with_intrinsics;
use bytemuck::cast;
use half::{bf16, f16};
use std::arch::x86_64::*;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

/// Exists only on a processor with AVX-512 F, BW, DQ and VL (Skylake or later). With `VNNI` it also
/// proves VNNI (Cascade Lake, Zen 4 or later).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Avx512<const VNNI: bool>(Avx2);

#[derive(Clone, Copy)]
pub(crate) struct Floats(__m512);

#[derive(Clone, Copy)]
pub(crate) struct Ints(__m512i);

impl<const VNNI: bool> Avx512<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        let base = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let vnni = is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| base && (vnni || !VNNI)).map(Self)
    }

    pub(crate) fn avx2(self) -> Avx2 {
        self.0
    }

    /// Runs `body` in a function compiled for this instruction set.
    #[inline(always)]
    pub(crate) fn enable<R>(self, body: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn base<T, R>(token: T, body: impl FnOnce(T) -> R) -> R {
            body(token)
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn vnni<T, R>(token: T, body: impl FnOnce(T) -> R) -> R {
            body(token)
        }
        // SAFETY: `detect` found these features before it made `self`.
        unsafe { if VNNI { vnni(self, body) } else { base(self, body) } }
    }
}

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
operators!(Floats: Add add _mm512_add_ps, Sub sub _mm512_sub_ps);
operators!(Floats: Mul mul _mm512_mul_ps, Div div _mm512_div_ps);
operators!(Ints: Add add _mm512_add_epi32, Sub sub _mm512_sub_epi32);
operators!(Ints: BitAnd bitand _mm512_and_si512, BitOr bitor _mm512_or_si512);

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type F32 = Floats;
    type I32 = Ints;
    const VECTORS: usize = 32;

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        Floats(cast(*values))
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn load_ints(self, values: &[i32; LANES]) -> Ints {
        Ints(cast(*values))
    }

    with_intrinsics! {
        fn splat(self, value: f32) -> Floats {
            Floats(_mm512_set1_ps(value))
        }
        fn splat_int(self, value: i32) -> Ints {
            Ints(_mm512_set1_epi32(value))
        }
        fn load_f16(self, values: &[f16; LANES]) -> Floats {
            Floats(_mm512_cvtph_ps(cast(*values)))
        }
        fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
            Ints(_mm512_cvtepu16_epi32(cast(*values))).shift_left(16).as_floats()
        }
        fn load_i16(self, values: &[i16; LANES]) -> Ints {
            Ints(_mm512_cvtepi16_epi32(cast(*values)))
        }
        fn load_nibbles(self, word: u64) -> Ints {
            let halves = [_mm256_set1_epi32(word as i32), _mm256_set1_epi32((word >> 32) as i32)];
            let shifts = cast([[0, 4, 8, 12, 16, 20, 24, 28]; 2]);
            Ints(_mm512_srlv_epi32(cast(halves), shifts)) & self.splat_int(15)
        }
        fn load_levels(self, bytes: &[u8; LANES / 2], scale: Floats) -> Floats {
            let [low, high] = bytemuck::cast_ref::<_, [[u8; 4]; 2]>(bytes);
            let (low, high) = (i32::from_le_bytes(*low), i32::from_le_bytes(*high));
            let words = _mm512_inserti64x4::<1>(_mm512_set1_epi32(low), _mm256_set1_epi32(high));
            let nibbles = _mm512_srlv_epi32(words, cast([[0, 4, 8, 12, 16, 20, 24, 28]; 2]));
            // The lookup reads only the low four bits.
            let levels: [f32; LANES] = std::array::from_fn(|code| code as f32 - 8.0);
            Floats(_mm512_permutexvar_ps(nibbles, (self.load(&levels) * scale).0))
        }
        fn lookup(self, table: &[f32; 8], indices: Ints) -> Floats {
            Floats(_mm512_permutexvar_ps(indices.0, cast([*table; 2])))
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
            Self(_mm512_fmadd_ps(self.0, factor.0, addend.0))
        }
        fn min(self, other: Self) -> Self {
            Self(_mm512_min_ps(self.0, other.0))
        }
        fn max(self, other: Self) -> Self {
            Self(_mm512_max_ps(self.0, other.0))
        }
        fn abs(self) -> Self {
            Self(_mm512_abs_ps(self.0))
        }
        fn less_than(self, other: Self) -> Ints {
            Ints(_mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0)))
        }
        fn any_less_than(self, other: Self) -> bool {
            _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0) != 0
        }
        fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
            // Zipping the two halves of the rows rotates the bits of (row, column) by one place.
            let front = cast([0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23]);
            let back = _mm512_add_epi32(front, _mm512_set1_epi32(8));
            let mut rows = rows;
            for _ in 0..4 {
                let before = rows;
                for i in 0..8 {
                    rows[2 * i].0 = _mm512_permutex2var_ps(before[i].0, front, before[i + 8].0);
                    rows[2 * i + 1].0 = _mm512_permutex2var_ps(before[i].0, back, before[i + 8].0);
                }
            }
            rows
        }
        fn sum(self) -> f32 {
            let [low, high] = cast::<_, [__m256; 2]>(self.0);
            let [low, high] = cast::<_, [__m128; 2]>(_mm256_add_ps(low, high));
            let four = _mm_add_ps(low, high);
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(self) -> f32 {
            _mm512_reduce_max_ps(self.0)
        }
        fn largest_of_each(rows: [Self; LANES]) -> Self {
            // Each round joins two vectors and halves the lanes of every row.
            let even = cast([0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30]);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            let mut rows = rows;
            for count in [8, 4, 2, 1] {
                for i in 0..count {
                    let a = rows[2 * i].0;
                    let b = rows[2 * i + 1].0;
                    let evens = _mm512_permutex2var_ps(a, even, b);
                    rows[i].0 = _mm512_max_ps(evens, _mm512_permutex2var_ps(a, odd, b));
                }
            }
            rows[0]
        }
        fn truncate(self) -> Ints {
            Ints(_mm512_cvttps_epi32(self.0))
        }
        fn to_bits(self) -> Ints {
            Ints(_mm512_castps_si512(self.0))
        }
        fn to_f16(self) -> [f16; LANES] {
            cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
    }
}

impl IntVector for Ints {
    type Floats = Floats;

    #[inline(always)]
    fn to_array(self) -> [i32; LANES] {
        cast(self.0)
    }

    with_intrinsics! {
        fn min(self, other: Self) -> Self {
            Self(_mm512_min_epi32(self.0, other.0))
        }
        fn max(self, other: Self) -> Self {
            Self(_mm512_max_epi32(self.0, other.0))
        }
        fn shift_left(self, bits: u32) -> Self {
            Self(_mm512_sll_epi32(self.0, _mm_cvtsi32_si128(bits as i32)))
        }
        fn shift_right(self, bits: u32) -> Self {
            Self(_mm512_srl_epi32(self.0, _mm_cvtsi32_si128(bits as i32)))
        }
        fn select(self, yes: Self, no: Self) -> Self {
            Self(_mm512_mask_blend_epi32(_mm512_movepi32_mask(self.0), no.0, yes.0))
        }
        fn as_floats(self) -> Floats {
            Floats(_mm512_castsi512_ps(self.0))
        }
        fn to_floats(self) -> Floats {
            Floats(_mm512_cvtepi32_ps(self.0))
        }
        fn to_u16(self) -> [u16; LANES] {
            cast(_mm512_cvtepi32_epi16(self.0))
        }
        fn to_nibbles(self) -> u64 {
            // Each pair of lanes gives its two bytes to one word, which a product makes one byte.
            let pick = _mm512_broadcast_i32x4(cast::<[i8; 16], _>([2, 6, -1, -1, -1, -1, -1, -1, 10, 14, -1, -1, -1, -1, -1, -1]));
            let pairs = _mm512_maddubs_epi16(_mm512_shuffle_epi8(self.0, pick), _mm512_set1_epi16(0x1001));
            _mm_cvtsi128_si64(_mm512_cvtepi64_epi8(pairs)) as u64
        }
        fn add_u16(self, other: Self) -> Self {
            Self(_mm512_add_epi16(self.0, other.0))
        }
        fn to_i8(self) -> [i8; LANES] {
            cast(_mm512_cvtsepi32_epi8(self.0))
        }
    }
}

//! The AVX-512 and AVX-VNNI intrinsics that the kernels use, in AVX2 and plain Rust, for `test-avx512`.
#![allow(unsafe_code)]

use bytemuck::cast;
pub(crate) use std::arch::x86_64::*;
use std::array::from_fn;

/// Intrinsics that do to each half what their AVX2 form does.
macro_rules! by_halves {
    ($($name:ident = $half:ident($($argument:ident),+): $from:ty => $to:ty;)+) => {$(
        #[inline(always)]
        pub(crate) unsafe fn $name($($argument: $from),+) -> $to {
            // SAFETY: the caller holds a token that proves AVX2.
            cast([0, 1].map(|i| unsafe { $half($(cast::<_, [_; 2]>($argument)[i]),+) }))
        }
    )+};
}

by_halves! {
    _mm512_add_epi8 = _mm256_add_epi8(a, b): __m512i => __m512i;
    _mm512_add_epi16 = _mm256_add_epi16(a, b): __m512i => __m512i;
    _mm512_add_epi32 = _mm256_add_epi32(a, b): __m512i => __m512i;
    _mm512_sub_epi32 = _mm256_sub_epi32(a, b): __m512i => __m512i;
    _mm512_and_si512 = _mm256_and_si256(a, b): __m512i => __m512i;
    _mm512_or_si512 = _mm256_or_si256(a, b): __m512i => __m512i;
    _mm512_xor_si512 = _mm256_xor_si256(a, b): __m512i => __m512i;
    _mm512_madd_epi16 = _mm256_madd_epi16(a, b): __m512i => __m512i;
    _mm512_maddubs_epi16 = _mm256_maddubs_epi16(a, b): __m512i => __m512i;
    _mm512_max_epi32 = _mm256_max_epi32(a, b): __m512i => __m512i;
    _mm512_min_epi32 = _mm256_min_epi32(a, b): __m512i => __m512i;
    _mm512_packs_epi16 = _mm256_packs_epi16(a, b): __m512i => __m512i;
    _mm512_packs_epi32 = _mm256_packs_epi32(a, b): __m512i => __m512i;
    _mm512_shuffle_epi8 = _mm256_shuffle_epi8(a, b): __m512i => __m512i;
    _mm512_srlv_epi32 = _mm256_srlv_epi32(a, b): __m512i => __m512i;
    _mm512_add_ps = _mm256_add_ps(a, b): __m512 => __m512;
    _mm512_sub_ps = _mm256_sub_ps(a, b): __m512 => __m512;
    _mm512_mul_ps = _mm256_mul_ps(a, b): __m512 => __m512;
    _mm512_div_ps = _mm256_div_ps(a, b): __m512 => __m512;
    _mm512_max_ps = _mm256_max_ps(a, b): __m512 => __m512;
    _mm512_min_ps = _mm256_min_ps(a, b): __m512 => __m512;
    _mm512_fmadd_ps = _mm256_fmadd_ps(a, b, c): __m512 => __m512;
    _mm512_abs_epi8 = _mm256_abs_epi8(a): __m512i => __m512i;
    _mm512_cvtepi32_ps = _mm256_cvtepi32_ps(a): __m512i => __m512;
    _mm512_cvttps_epi32 = _mm256_cvttps_epi32(a): __m512 => __m512i;
    _mm512_cvtph_ps = _mm256_cvtph_ps(a): __m256i => __m512;
    _mm512_cvtepi16_epi32 = _mm256_cvtepi16_epi32(a): __m256i => __m512i;
    _mm512_cvtepu16_epi32 = _mm256_cvtepu16_epi32(a): __m256i => __m512i;
}

/// Intrinsics whose lane `$i` is `$lane`, with the arguments read as the given types.
macro_rules! by_lanes {
    ($($name:ident($($argument:ident: $type:ty as $view:ty),*) -> $to:ty as $lanes:ty, |$i:pat_param| $lane:expr;)+) => {$(
        pub(crate) unsafe fn $name($($argument: $type),*) -> $to {
            $(let $argument: $view = cast($argument);)*
            cast::<$lanes, _>(from_fn(|$i| $lane))
        }
    )+};
}

type Bytes = [i8; 64];
type Ints = [i32; 16];
type Floats = [f32; 16];

by_lanes! {
    _mm512_setzero_si512() -> __m512i as Ints, |_| 0;
    _mm512_set1_epi8(a: i8 as i8) -> __m512i as Bytes, |_| a;
    _mm512_set1_epi16(a: i16 as i16) -> __m512i as [i16; 32], |_| a;
    _mm512_set1_epi32(a: i32 as i32) -> __m512i as Ints, |_| a;
    _mm512_set1_ps(a: f32 as f32) -> __m512 as Floats, |_| a;
    _mm512_broadcast_i32x4(a: __m128i as [i32; 4]) -> __m512i as Ints, |i| a[i % 4];
    _mm512_castps_si512(a: __m512 as Ints) -> __m512i as Ints, |i| a[i];
    _mm512_castsi512_ps(a: __m512i as Ints) -> __m512 as Ints, |i| a[i];
    _mm512_abs_ps(a: __m512 as Ints) -> __m512 as Ints, |i| a[i] & i32::MAX;
    _mm512_cvtepi32_epi16(a: __m512i as Ints) -> __m256i as [i16; 16], |i| a[i] as i16;
    _mm512_cvtsepi32_epi8(a: __m512i as Ints) -> __m128i as [i8; 16], |i| a[i].clamp(-128, 127) as i8;
    _mm512_cvtepi64_epi8(a: __m512i as [i64; 8]) -> __m128i as [i8; 16], |i| a.get(i).map_or(0, |&x| x as i8);
    _mm512_sll_epi32(a: __m512i as [u32; 16], n: __m128i as [u32; 4]) -> __m512i as [u32; 16], |i| a[i].unbounded_shl(n[0]);
    _mm512_srl_epi32(a: __m512i as [u32; 16], n: __m128i as [u32; 4]) -> __m512i as [u32; 16], |i| a[i].unbounded_shr(n[0]);
    _mm512_movm_epi32(mask: u16 as u16) -> __m512i as Ints, |i| -i32::from(mask >> i & 1);
    _mm512_mask_blend_epi32(mask: u16 as u16, a: __m512i as Ints, b: __m512i as Ints) -> __m512i as Ints,
        |i| if mask >> i & 1 == 1 { b[i] } else { a[i] };
    _mm512_mask_sub_epi8(kept: __m512i as Bytes, mask: u64 as u64, a: __m512i as Bytes, b: __m512i as Bytes) -> __m512i as Bytes,
        |i| if mask >> i & 1 == 1 { a[i].wrapping_sub(b[i]) } else { kept[i] };
    _mm512_permutexvar_epi32(at: __m512i as Ints, a: __m512i as Ints) -> __m512i as Ints, |i| a[at[i] as usize % 16];
    _mm512_permutexvar_ps(at: __m512i as Ints, a: __m512 as Ints) -> __m512 as Ints, |i| a[at[i] as usize % 16];
    _mm512_permutex2var_ps(a: __m512 as Ints, at: __m512i as Ints, b: __m512 as Ints) -> __m512 as Ints,
        |i| [a, b][at[i] as usize / 16 % 2][at[i] as usize % 16];
    _mm256_dpbusd_avx_epi32(sums: __m256i as [i32; 8], a: __m256i as [u8; 32], b: __m256i as [i8; 32]) -> __m256i as [i32; 8],
        |i| (4 * i..4 * i + 4).fold(sums[i], |sum, k| sum.wrapping_add(i32::from(a[k]) * i32::from(b[k])));
    _mm512_dpbusd_epi32(sums: __m512i as Ints, a: __m512i as [u8; 64], b: __m512i as Bytes) -> __m512i as Ints,
        |i| (4 * i..4 * i + 4).fold(sums[i], |sum, k| sum.wrapping_add(i32::from(a[k]) * i32::from(b[k])));
}

pub(crate) fn _mm512_srli_epi16<const BITS: u32>(a: __m512i) -> __m512i {
    cast(cast::<_, [u16; 32]>(a).map(|lane| lane >> BITS))
}

pub(crate) fn _mm512_inserti64x4<const HALF: usize>(a: __m512i, b: __m256i) -> __m512i {
    let mut halves: [__m256i; 2] = cast(a);
    halves[HALF] = b;
    cast(halves)
}

pub(crate) unsafe fn _mm512_cvtps_ph<const ROUNDING: i32>(a: __m512) -> __m256i {
    // SAFETY: the caller holds a token that proves F16C.
    cast(cast::<_, [__m256; 2]>(a).map(|half| unsafe { _mm256_cvtps_ph::<ROUNDING>(half) }))
}

pub(crate) fn _mm512_reduce_max_ps(a: __m512) -> f32 {
    cast::<_, Floats>(a).into_iter().fold(f32::NEG_INFINITY, f32::max)
}

pub(crate) fn _mm512_cmp_ps_mask<const TEST: i32>(a: __m512, b: __m512) -> u16 {
    const { assert!(TEST == _CMP_LT_OQ) };
    let [a, b]: [Floats; 2] = cast([a, b]);
    (0..16).map(|i| u16::from(a[i] < b[i]) << i).sum()
}

pub(crate) fn _mm512_movepi32_mask(a: __m512i) -> u16 {
    (0..16).zip(cast::<_, Ints>(a)).map(|(i, lane)| u16::from(lane < 0) << i).sum()
}

pub(crate) fn _mm512_movepi8_mask(a: __m512i) -> u64 {
    (0..64).zip(cast::<_, Bytes>(a)).map(|(i, lane)| u64::from(lane < 0) << i).sum()
}

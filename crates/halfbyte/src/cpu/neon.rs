//! The vector operations in NEON.
#![allow(unsafe_code)]

use super::simd::{FloatVector, IntVector, LANES, Simd};
use super::with_intrinsics;
use bytemuck::cast;
use half::{bf16, f16};
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

/// Exists only on a processor with NEON. With `DOT` it also proves the dot-product instructions
/// (Apple's M1, Graviton 2, Cortex-A76 or later).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Neon<const DOT: bool>(());

#[derive(Clone, Copy)]
pub(crate) struct Floats([float32x4_t; 4]);

#[derive(Clone, Copy)]
pub(crate) struct Ints([int32x4_t; 4]);

impl<const DOT: bool> Neon<DOT> {
    pub(crate) fn detect() -> Option<Self> {
        let has_dot = is_aarch64_feature_detected!("dotprod");
        (is_aarch64_feature_detected!("neon") && (has_dot || !DOT)).then_some(Self(()))
    }

    /// Runs `body` in a function compiled for this instruction set.
    #[inline(always)]
    pub(crate) fn enable<R>(self, body: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "neon")]
        fn base<T, R>(token: T, body: impl FnOnce(T) -> R) -> R {
            body(token)
        }
        #[target_feature(enable = "neon,dotprod")]
        fn dot<T, R>(token: T, body: impl FnOnce(T) -> R) -> R {
            body(token)
        }
        // SAFETY: `detect` found these features before it made `self`.
        unsafe { if DOT { dot(self, body) } else { base(self, body) } }
    }
}

/// Applies an intrinsic to the four registers of its operands.
macro_rules! each {
    ($intrinsic:expr, $($operand:expr),+) => {
        [
            $intrinsic($($operand[0]),+),
            $intrinsic($($operand[1]),+),
            $intrinsic($($operand[2]),+),
            $intrinsic($($operand[3]),+),
        ]
    };
}
pub(crate) use each;

macro_rules! operators {
    ($vector:ty: $($trait:ident $method:ident $intrinsic:ident),+) => {$(
        impl $trait for $vector {
            type Output = Self;
            with_intrinsics! {
                fn $method(self, other: Self) -> Self { Self(each!($intrinsic, self.0, other.0)) }
            }
        }
    )+};
}
operators!(Floats: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);
operators!(Ints: Add add vaddq_s32, Sub sub vsubq_s32);
operators!(Ints: BitAnd bitand vandq_s32, BitOr bitor vorrq_s32);

impl<const DOT: bool> Simd for Neon<DOT> {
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

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: every 64-bit Arm processor has the instruction, and it never faults.
        unsafe {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
        }
    }

    with_intrinsics! {
        fn splat(self, value: f32) -> Floats {
            Floats([vdupq_n_f32(value); 4])
        }
        fn splat_int(self, value: i32) -> Ints {
            Ints([vdupq_n_s32(value); 4])
        }
        fn load_f16(self, values: &[f16; LANES]) -> Floats {
            let halves = each!(vreinterpret_f16_u16, cast::<_, [uint16x4_t; 4]>(*values));
            Floats(each!(vcvt_f32_f16, halves))
        }
        fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
            Floats(cast(each!(vshll_n_u16::<16>, cast::<_, [uint16x4_t; 4]>(*values))))
        }
        fn load_i16(self, values: &[i16; LANES]) -> Ints {
            Ints(each!(vmovl_s16, cast::<_, [int16x4_t; 4]>(*values)))
        }
        fn load_nibbles(self, word: u64) -> Ints {
            let low = vdupq_n_s32(word as i32);
            let high = vdupq_n_s32((word >> 32) as i32);
            let [front, back] = cast::<_, [int32x4_t; 2]>([0, -4, -8, -12, -16, -20, -24, -28]);
            let shifted = each!(vshlq_s32, [low, low, high, high], [front, back, front, back]);
            Ints(shifted) & self.splat_int(15)
        }
        fn lookup(self, table: &[f32; 8], indices: Ints) -> Floats {
            let [low, high] = cast::<_, [uint8x16_t; 2]>(*table);
            // The table is read by bytes, so each index becomes the places of its four.
            let starts = each!(vmulq_n_s32, (indices & self.splat_int(7)).0, [0x0404_0404; 4]);
            let places: [uint8x16_t; 4] = cast((Ints(starts) + self.splat_int(0x0302_0100)).0);
            Floats(cast(each!(vqtbl2q_u8, [uint8x16x2_t(low, high); 4], places)))
        }
    }
}

impl FloatVector for Floats {
    type Ints = Ints;

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        cast(self.0)
    }

    #[inline(always)]
    fn to_bits(self) -> Ints {
        Ints(cast(self.0))
    }

    // NEON's own minimum and maximum treat NaN differently.
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.less_than(other).select(self.to_bits(), other.to_bits()).as_floats()
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.less_than(self).select(self.to_bits(), other.to_bits()).as_floats()
    }

    with_intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(each!(vfmaq_f32, addend.0, self.0, factor.0))
        }
        fn abs(self) -> Self {
            Self(each!(vabsq_f32, self.0))
        }
        fn less_than(self, other: Self) -> Ints {
            Ints(cast(each!(vcltq_f32, self.0, other.0)))
        }
        fn any_less_than(self, other: Self) -> bool {
            let [a, b, c, d] = each!(vcltq_f32, self.0, other.0);
            vmaxvq_u32(vorrq_u32(vorrq_u32(a, b), vorrq_u32(c, d))) != 0
        }
        fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
            let mut columns = rows;
            for (down, four) in rows.as_chunks().0.iter().enumerate() {
                let [a, b, c, d] = four;
                let (ac_low, ac_high) = (each!(vzip1q_f32, a.0, c.0), each!(vzip2q_f32, a.0, c.0));
                let (bd_low, bd_high) = (each!(vzip1q_f32, b.0, d.0), each!(vzip2q_f32, b.0, d.0));
                for (across, four) in columns.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    four[0].0[down] = vzip1q_f32(ac_low[across], bd_low[across]);
                    four[1].0[down] = vzip2q_f32(ac_low[across], bd_low[across]);
                    four[2].0[down] = vzip1q_f32(ac_high[across], bd_high[across]);
                    four[3].0[down] = vzip2q_f32(ac_high[across], bd_high[across]);
                }
            }
            columns
        }
        fn sum(self) -> f32 {
            let [a, b, c, d] = self.0;
            let four = vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d));
            vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }
        fn largest(self) -> f32 {
            let [a, b, c, d] = self.0;
            vmaxnmvq_f32(vmaxnmq_f32(vmaxnmq_f32(a, b), vmaxnmq_f32(c, d)))
        }
        fn largest_of_each(rows: [Self; LANES]) -> Self {
            let mut fours = [rows[0].0[0]; LANES];
            for (four, Self([a, b, c, d])) in fours.iter_mut().zip(rows) {
                *four = vmaxq_f32(vmaxq_f32(a, b), vmaxq_f32(c, d));
            }
            let mut result = rows[0];
            for (lanes, &[a, b, c, d]) in result.0.iter_mut().zip(fours.as_chunks().0) {
                *lanes = vpmaxq_f32(vpmaxq_f32(a, b), vpmaxq_f32(c, d));
            }
            result
        }
        fn truncate(self) -> Ints {
            Ints(each!(vcvtq_s32_f32, self.0))
        }
        fn to_f16(self) -> [f16; LANES] {
            let halves = each!(vcvt_f16_f32, self.0);
            cast(each!(vreinterpret_u16_f16, halves))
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
    fn as_floats(self) -> Floats {
        Floats(cast(self.0))
    }

    with_intrinsics! {
        fn min(self, other: Self) -> Self {
            Self(each!(vminq_s32, self.0, other.0))
        }
        fn max(self, other: Self) -> Self {
            Self(each!(vmaxq_s32, self.0, other.0))
        }
        fn shift_left(self, bits: u32) -> Self {
            Self(each!(vshlq_s32, self.0, [vdupq_n_s32(bits as i32); 4]))
        }
        fn shift_right(self, bits: u32) -> Self {
            let words: [uint32x4_t; 4] = cast(self.0);
            Self(cast(each!(vshlq_u32, words, [vdupq_n_s32(-(bits as i32)); 4])))
        }
        fn select(self, yes: Self, no: Self) -> Self {
            Self(each!(vbslq_s32, cast::<_, [uint32x4_t; 4]>(self.0), yes.0, no.0))
        }
        fn to_floats(self) -> Floats {
            Floats(each!(vcvtq_f32_s32, self.0))
        }
        fn to_u16(self) -> [u16; LANES] {
            let [a, b, c, d] = cast::<_, [uint16x8_t; 4]>(self.0);
            cast([vuzp1q_u16(a, b), vuzp1q_u16(c, d)])
        }
        fn to_nibbles(self) -> u64 {
            let [a, b, c, d] = cast::<_, [uint16x8_t; 4]>(self.0);
            let pairs: uint16x8_t = cast(vuzp1q_u8(cast(vuzp2q_u16(a, b)), cast(vuzp2q_u16(c, d))));
            cast(vmovn_u16(vsraq_n_u16::<4>(pairs, pairs)))
        }
        fn add_u16(self, other: Self) -> Self {
            let [left, right] = cast::<_, [[int16x8_t; 4]; 2]>([self.0, other.0]);
            Self(cast(each!(vaddq_s16, left, right)))
        }
        fn to_i8(self) -> [i8; LANES] {
            let [a, b, c, d] = each!(vqmovn_s32, self.0);
            cast([vqmovn_s16(vcombine_s16(a, b)), vqmovn_s16(vcombine_s16(c, d))])
        }
    }
}

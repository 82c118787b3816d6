//! The vector operations over which floating-point kernels are written once.
//!
//! A vector has sixteen lanes everywhere, in as many registers as that takes, so sums are taken in
//! one order on every processor.

use half::{bf16, f16};
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

pub(crate) const LANES: usize = 16;

/// Proof that an instruction set can run, and the only source of its vectors.
pub(crate) trait Simd: Copy {
    type F32: FloatVector<Ints = Self::I32>;
    type I32: IntVector<Floats = Self::F32>;
    /// How many vectors the registers hold.
    const VECTORS: usize;
    /// Whether this is the reference, for which a kernel may have a plain form of its own.
    const IS_SCALAR: bool = false;

    fn splat(self, value: f32) -> Self::F32;
    fn splat_int(self, value: i32) -> Self::I32;
    fn load(self, values: &[f32; LANES]) -> Self::F32;
    fn load_f16(self, values: &[f16; LANES]) -> Self::F32;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::F32;
    fn load_ints(self, values: &[i32; LANES]) -> Self::I32;
    fn load_i16(self, values: &[i16; LANES]) -> Self::I32;
    /// Lane `i` gets bits `4i..4i + 4` of `word`.
    fn load_nibbles(self, word: u64) -> Self::I32;
    /// The nibbles, the low one of each byte first, minus 8 and times `scale`, whose lanes must all
    /// be equal.
    #[inline(always)]
    fn load_levels(self, bytes: &[u8; LANES / 2], scale: Self::F32) -> Self::F32 {
        let codes = self.load_nibbles(u64::from_le_bytes(*bytes)).to_floats();
        codes.mul_add(scale, scale * self.splat(-8.0))
    }
    /// Asks for the cache line at `address`, which need not be valid.
    fn prefetch(self, address: usize);
    /// Lane `i` gets the entry that the low three bits of `indices[i]` name.
    fn lookup(self, table: &[f32; 8], indices: Self::I32) -> Self::F32;
}

pub(crate) trait FloatVector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type Ints;

    /// `self * factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The smaller value, or `other` if either is NaN.
    fn min(self, other: Self) -> Self;
    /// The larger value, or `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    fn abs(self) -> Self;
    /// All ones in the lanes where `self < other`.
    fn less_than(self, other: Self) -> Self::Ints;
    fn any_less_than(self, other: Self) -> bool;
    fn transpose(rows: [Self; LANES]) -> [Self; LANES];
    fn sum(self) -> f32;
    fn largest(self) -> f32;
    /// Lane `i` gets the largest lane of `rows[i]`. There must be no NaN.
    fn largest_of_each(rows: [Self; LANES]) -> Self;
    /// Rounds toward zero. The values must fit an `i32`.
    fn truncate(self) -> Self::Ints;
    fn to_bits(self) -> Self::Ints;
    fn to_array(self) -> [f32; LANES];
    fn to_f16(self) -> [f16; LANES];
}

/// An `f32` or a vector of them, for a formula that serves both.
pub(crate) trait Number:
    Copy + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// The smaller value, or `limit` if either is NaN.
    fn at_most(self, limit: Self) -> Self;
    /// `self * factor + addend`, rounded once on every processor.
    fn fma(self, factor: Self, addend: Self) -> Self;
}

impl Number for f32 {
    #[inline(always)]
    fn at_most(self, limit: Self) -> Self {
        if self < limit { self } else { limit }
    }
    #[inline(always)]
    fn fma(self, factor: Self, addend: Self) -> Self {
        self.mul_add(factor, addend)
    }
}

impl<V: FloatVector> Number for V {
    #[inline(always)]
    fn at_most(self, limit: Self) -> Self {
        self.min(limit)
    }
    #[inline(always)]
    fn fma(self, factor: Self, addend: Self) -> Self {
        self.mul_add(factor, addend)
    }
}

/// Addition and subtraction wrap.
pub(crate) trait IntVector:
    Copy + Add<Output = Self> + Sub<Output = Self> + BitAnd<Output = Self> + BitOr<Output = Self>
{
    type Floats;

    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn shift_left(self, bits: u32) -> Self;
    /// Shifts zeros in.
    fn shift_right(self, bits: u32) -> Self;
    /// `yes` in the lanes where `self` is all ones and `no` where it is zero.
    fn select(self, yes: Self, no: Self) -> Self;
    fn as_floats(self) -> Self::Floats;
    /// Converts the values, where `as_floats` keeps the bits.
    fn to_floats(self) -> Self::Floats;
    fn to_array(self) -> [i32; LANES];
    /// Narrows with saturation.
    fn to_i8(self) -> [i8; LANES];
    /// The values must fit.
    fn to_u16(self) -> [u16; LANES];
    /// Packs the third byte of each lane, which must be below 16, as [`Simd::load_nibbles`] reads.
    fn to_nibbles(self) -> u64;
    /// The nibbles of two vectors.
    #[inline(always)]
    fn to_nibbles_with(self, next: Self) -> [u64; 2] {
        [self.to_nibbles(), next.to_nibbles()]
    }
    /// Adds each half of the lanes on its own, without a carry.
    fn add_u16(self, other: Self) -> Self;
}

/// Loads up to sixteen values and fills the other lanes with `fill`.
#[inline(always)]
pub(crate) fn load_partial<S: Simd>(simd: S, values: &[f32], fill: f32) -> S::F32 {
    let mut lanes = [fill; LANES];
    lanes[..values.len()].copy_from_slice(values);
    simd.load(&lanes)
}

/// The first sixteen values, or all of them and then zeros.
#[inline(always)]
pub(crate) fn load_first<S: Simd>(simd: S, values: &[f32]) -> S::F32 {
    match values.first_chunk() {
        Some(whole) => simd.load(whole),
        None => load_partial(simd, values, 0.0),
    }
}

/// Stores as many lanes as `target` has room for.
#[inline(always)]
pub(crate) fn store_first(lanes: impl FloatVector, target: &mut [f32]) {
    match target.first_chunk_mut() {
        Some(whole) => *whole = lanes.to_array(),
        None => target.copy_from_slice(&lanes.to_array()[..target.len()]),
    }
}

/// eˣ within 3e-7 relative. It is exactly zero below −87, stops growing at 88, and keeps NaN.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // ln 2 in two parts, the first short enough that its multiples are exact.
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;

    let lowest = simd.splat(-87.0);
    let clamped = simd.splat(88.0).min(lowest.max(x));
    let shifted = clamped.mul_add(simd.splat(std::f32::consts::LOG2_E), simd.splat(ROUNDER));
    let n = shifted - simd.splat(ROUNDER);
    let rest = n.mul_add(simd.splat(-LN2_LOW), n.mul_add(simd.splat(-LN2_HIGH), clamped));
    let mut series = simd.splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, simd.splat(coefficient));
    }
    let power = (shifted.to_bits() + simd.splat_int(127)).shift_left(23);
    series * x.less_than(lowest).select(simd.splat_int(0), power).as_floats()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kernels;
    use crate::cpu::dispatch;

    #[test]
    fn exp_is_accurate_and_handles_extremes() {
        for kernels in Kernels::available() {
            println!("kernels: {}", kernels.name());
            let at = |x: f32| dispatch!(kernels, |simd| exp(simd, simd.splat(x)).to_array()[0]);
            for step in -8600..8700 {
                let x = step as f32 / 100.0;
                assert!((f64::from(at(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "exp({x})");
            }
            assert_eq!(at(f32::NEG_INFINITY), 0.0);
            assert_eq!(at(0.0), 1.0);
            assert!(at(1e30).is_finite());
            assert!(at(f32::NAN).is_nan());
        }
    }
}

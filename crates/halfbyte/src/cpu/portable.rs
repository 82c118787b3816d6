//! The vector operations in plain Rust, lane by lane.

use super::simd::{FloatVector, IntVector, LANES, Simd};
use half::{bf16, f16};
use std::array::from_fn;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

#[derive(Clone, Copy)]
pub(crate) struct Lanes<T>([T; LANES]);

impl<T: Copy> Lanes<T> {
    #[inline(always)]
    fn zip<U>(self, other: Self, operation: impl Fn(T, T) -> U) -> Lanes<U> {
        Lanes(from_fn(|i| operation(self.0[i], other.0[i])))
    }
}

macro_rules! operators {
    ($lane:ty: $($trait:ident $method:ident $operation:expr),+) => {$(
        impl $trait for Lanes<$lane> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, $operation)
            }
        }
    )+};
}
operators!(f32: Add add f32::add, Sub sub f32::sub, Mul mul f32::mul, Div div f32::div);
operators!(i32: Add add i32::wrapping_add, Sub sub i32::wrapping_sub);
operators!(i32: BitAnd bitand i32::bitand, BitOr bitor i32::bitor);

impl Simd for Portable {
    type F32 = Lanes<f32>;
    type I32 = Lanes<i32>;
    const VECTORS: usize = 8;
    const IS_SCALAR: bool = true;

    fn splat(self, value: f32) -> Self::F32 {
        Lanes([value; LANES])
    }
    fn splat_int(self, value: i32) -> Self::I32 {
        Lanes([value; LANES])
    }
    fn load(self, values: &[f32; LANES]) -> Self::F32 {
        Lanes(*values)
    }
    fn load_f16(self, values: &[f16; LANES]) -> Self::F32 {
        Lanes(values.map(f16::to_f32))
    }
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::F32 {
        Lanes(values.map(|value| f32::from_bits(u32::from(value.to_bits()) << 16)))
    }
    fn load_ints(self, values: &[i32; LANES]) -> Self::I32 {
        Lanes(*values)
    }
    fn load_i16(self, values: &[i16; LANES]) -> Self::I32 {
        Lanes(values.map(i32::from))
    }
    fn load_nibbles(self, word: u64) -> Self::I32 {
        Lanes(from_fn(|i| (word >> (4 * i) & 15) as i32))
    }
    fn load_levels(self, bytes: &[u8; LANES / 2], scale: Self::F32) -> Self::F32 {
        (self.load_nibbles(u64::from_le_bytes(*bytes)) - self.splat_int(8)).to_floats() * scale
    }
    fn prefetch(self, _: usize) {}
    fn lookup(self, table: &[f32; 8], indices: Self::I32) -> Self::F32 {
        Lanes(indices.0.map(|index| table[index as usize % 8]))
    }
}

impl FloatVector for Lanes<f32> {
    type Ints = Lanes<i32>;

    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Lanes(from_fn(|i| self.0[i].mul_add(factor.0[i], addend.0[i])))
    }
    fn min(self, other: Self) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }
    fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }
    fn abs(self) -> Self {
        Lanes(self.0.map(f32::abs))
    }
    fn less_than(self, other: Self) -> Self::Ints {
        self.zip(other, |a, b| -i32::from(a < b))
    }
    fn any_less_than(self, other: Self) -> bool {
        self.zip(other, |a, b| a < b).0.contains(&true)
    }
    fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        from_fn(|column| Lanes(rows.map(|row| row.0[column])))
    }
    fn sum(self) -> f32 {
        let [a, b, c, d, e, f, g, h] = from_fn(|i| self.0[i] + self.0[i + 8]);
        ((a + e) + (c + g)) + ((b + f) + (d + h))
    }
    fn largest(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
    fn largest_of_each(rows: [Self; LANES]) -> Self {
        Lanes(rows.map(Self::largest))
    }
    fn truncate(self) -> Self::Ints {
        Lanes(self.0.map(|value| value as i32))
    }
    fn to_bits(self) -> Self::Ints {
        Lanes(bytemuck::cast(self.0))
    }
    fn to_array(self) -> [f32; LANES] {
        self.0
    }
    fn to_f16(self) -> [f16; LANES] {
        self.0.map(f16::from_f32)
    }
}

impl IntVector for Lanes<i32> {
    type Floats = Lanes<f32>;

    fn min(self, other: Self) -> Self {
        self.zip(other, i32::min)
    }
    fn max(self, other: Self) -> Self {
        self.zip(other, i32::max)
    }
    fn shift_left(self, bits: u32) -> Self {
        Lanes(self.0.map(|value| value << bits))
    }
    fn shift_right(self, bits: u32) -> Self {
        Lanes(self.0.map(|value| (value as u32 >> bits) as i32))
    }
    fn select(self, yes: Self, no: Self) -> Self {
        Lanes(from_fn(|i| if self.0[i] != 0 { yes.0[i] } else { no.0[i] }))
    }
    fn as_floats(self) -> Self::Floats {
        Lanes(bytemuck::cast(self.0))
    }
    fn to_array(self) -> [i32; LANES] {
        self.0
    }
    fn to_floats(self) -> Self::Floats {
        Lanes(self.0.map(|value| value as f32))
    }
    fn to_u16(self) -> [u16; LANES] {
        self.0.map(|value| value as u16)
    }
    fn to_nibbles(self) -> u64 {
        self.0.iter().rev().fold(0, |word, &value| word << 4 | value as u64 >> 16 & 15)
    }
    fn add_u16(self, other: Self) -> Self {
        self.zip(other, |a, b| (a >> 16).wrapping_add(b >> 16) << 16 | a.wrapping_add(b) & 0xffff)
    }
    fn to_i8(self) -> [i8; LANES] {
        self.0.map(|value| value.clamp(-128, 127) as i8)
    }
}

//! The eight-bit exponent E8M0, which MXFP4 uses for block scales.

pub(crate) const BIAS: i32 = 127;
pub(crate) const NAN: u8 = 255;

/// 2 to the power of `code` − 127.
#[inline(always)]
pub(crate) fn decode(code: u8) -> f32 {
    // The maximum is for code 0, whose value is subnormal.
    f32::from_bits((u32::from(code) << 23).max(1 << 22))
}

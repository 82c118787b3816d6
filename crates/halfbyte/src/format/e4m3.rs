//! Positive values of the eight-bit float E4M3, which NVFP4 uses for block scales.

use crate::cpu::simd::{FloatVector, IntVector, Simd};

pub(crate) const MIN: f32 = 1.0 / 512.0;
pub(crate) const MAX: f32 = 448.0;
/// The code of [`MAX`]. Code 127 is NaN, and the codes above it are negative.
pub(crate) const MAX_CODE: u8 = 126;
const MIN_NORMAL: f32 = 1.0 / 64.0;

/// The nearest code after clamping to [`MIN`]..=[`MAX`]. Ties take the even code.
pub(crate) fn encode(value: f32) -> u8 {
    let value = value.clamp(MIN, MAX);
    let binade = (value.max(MIN_NORMAL).to_bits() >> 23) - (127 - 6);
    let spacing = MIN * (1 << binade) as f32;
    (value / spacing).round_ties_even() as u8 + 8 * binade as u8
}

pub(crate) fn decode(code: u8) -> f32 {
    let exponent = u32::from(code >> 3);
    let mantissa = u32::from(code & 7);
    let units = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
    units as f32 * MIN
}

/// [`encode`] in every lane.
#[inline(always)]
pub(crate) fn encode_lanes<S: Simd>(simd: S, values: S::F32) -> S::I32 {
    let clamped = values.max(simd.splat(MIN)).min(simd.splat(MAX));
    let binade = clamped.max(simd.splat(MIN_NORMAL)).to_bits() & simd.splat_int(0xff << 23);
    // The last place of this power of two is E4M3's spacing, so adding it does the rounding.
    let rounder = binade + simd.splat_int(20 << 23);
    let steps = (clamped + rounder.as_floats()).to_bits() - rounder;
    steps + binade.shift_right(20) - simd.splat_int(8 * (127 - 6))
}

/// [`decode`] in every lane.
#[inline(always)]
pub(crate) fn decode_lanes<S: Simd>(simd: S, codes: S::I32) -> S::F32 {
    let as_normal = (codes.shift_left(20) + simd.splat_int((127 - 7) << 23)).as_floats();
    // The second term is the subnormal reading, and the smaller one exactly for subnormal codes.
    as_normal.min(as_normal + as_normal - simd.splat(MIN_NORMAL))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kernels;
    use crate::cpu::dispatch;

    #[test]
    fn known_values() {
        assert_eq!([0, 1, 8, 0x38, MAX_CODE].map(decode), [0.0, MIN, MIN_NORMAL, 1.0, MAX]);
        assert_eq!(
            [0.0, 17.0, 19.0, 300.0, 1e9].map(|x| decode(encode(x))),
            [MIN, 16.0, 20.0, 288.0, MAX]
        );
    }

    #[test]
    fn every_code_and_midpoint_rounds_correctly() {
        for kernels in Kernels::available() {
            for code in 1..MAX_CODE {
                let middle = (decode(code) + decode(code + 1)) / 2.0;
                let cases = [decode(code), middle.next_down(), middle, middle.next_up()];
                for (x, expected) in cases.into_iter().zip([code, code, code + code % 2, code + 1])
                {
                    let lanes = dispatch!(kernels, |simd| {
                        let codes = encode_lanes(simd, simd.splat(x));
                        (codes.to_array()[0], decode_lanes(simd, codes).to_array()[0])
                    });
                    assert_eq!(encode(x), expected, "{x}");
                    assert_eq!(lanes, (expected.into(), decode(expected)), "{x}");
                }
            }
        }
    }
}

//! The four-bit float E2M1: a sign in bit 3 above one of eight magnitudes.

use crate::cpu::simd::{FloatVector, IntVector, Simd};

pub(crate) const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
pub(crate) const MAX: f32 = 6.0;
pub(crate) const SIGN: u8 = 8;

/// The nearest code. Ties take the even code, large values saturate, and −0.0 gives code 0.
pub(crate) fn encode(value: f32) -> u8 {
    let magnitude = value.abs();
    let passes = |&lower: &usize| {
        let midpoint = (MAGNITUDES[lower] + MAGNITUDES[lower + 1]) / 2.0;
        magnitude > midpoint || (magnitude == midpoint && lower % 2 == 1)
    };
    (0..7).filter(passes).count() as u8 | if value < 0.0 { SIGN } else { 0 }
}

pub(crate) fn decode(code: u8) -> f32 {
    let magnitude = MAGNITUDES[usize::from(code & 7)];
    if code & SIGN == 0 { magnitude } else { -magnitude }
}

/// Twice the value of each code, which is an integer.
pub(crate) fn doubled_levels() -> [i8; 16] {
    std::array::from_fn(|code| (2.0 * decode(code as u8)) as i8)
}

/// Returns `magnitudes` plus a power of two whose last place is E2M1's spacing there, so that the
/// addition itself does the rounding, and that power.
#[inline(always)]
fn add_rounder<S: Simd>(simd: S, magnitudes: S::F32) -> (S::F32, S::F32) {
    let clamped = magnitudes.min(simd.splat(MAX));
    let binade = clamped.max(simd.splat(1.0)).to_bits() & simd.splat_int(0xff << 23);
    let rounder = (binade + simd.splat_int(22 << 23)).as_floats();
    (clamped + rounder, rounder)
}

/// The representable magnitude nearest to each of `magnitudes`.
#[inline(always)]
pub(crate) fn round_lanes<S: Simd>(simd: S, magnitudes: S::F32) -> S::F32 {
    let (sum, rounder) = add_rounder(simd, magnitudes);
    sum - rounder
}

/// [`encode`] in every lane.
#[inline(always)]
pub(crate) fn encode_lanes<S: Simd>(simd: S, values: S::F32) -> S::I32 {
    let (sum, rounder) = add_rounder(simd, values.abs());
    let steps = sum.to_bits() - rounder.to_bits();
    // Each binade above the first starts two codes further on than its steps say.
    let skipped = rounder.to_bits().shift_right(22) - simd.splat_int(2 * (127 + 22));
    (steps + skipped) | (values.less_than(simd.splat(0.0)) & simd.splat_int(SIGN.into()))
}

/// [`decode`] in every lane.
#[inline(always)]
pub(crate) fn decode_lanes<S: Simd>(simd: S, codes: S::I32) -> S::F32 {
    let signs = codes.shift_right(3).shift_left(31);
    (simd.lookup(&MAGNITUDES, codes).to_bits() | signs).as_floats()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kernels;
    use crate::cpu::dispatch;

    #[test]
    fn ties_take_the_even_code() {
        let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 100.0];
        assert_eq!(ties.map(|x| decode(encode(x))), [0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, 6.0]);
        assert_eq!([-0.0, -0.1, -7.0].map(encode), [0, 8, 15]);
    }

    #[test]
    fn lanes_match_the_scalar_rule() {
        for kernels in Kernels::available() {
            let grid = (-64..=64).map(|step| step as f32 / 8.0);
            for x in grid.flat_map(|x| [x.next_down(), x, x.next_up()]).chain([-0.0, 1e38]) {
                let (code, value) = dispatch!(kernels, |simd| {
                    let codes = encode_lanes(simd, simd.splat(x));
                    (codes.to_array()[0], decode_lanes(simd, codes).to_array()[0])
                });
                assert_eq!((code, value), (encode(x).into(), decode(encode(x))), "{x}");
            }
        }
    }
}

//! The NEON kernels. Their dot product is of signed bytes, so levels need no offset.
#![allow(unsafe_code)]

use super::activations::{ActivationBlock, BLOCK, COLUMN_ORDER, LEVEL_OFFSET, Rounding, scale_for};
use super::kernel::{ByteCodes, ByteTile, Kernel, NibbleTile};
use super::nibbles::ScaleType;
use super::plane_kernel::{Bytes, Numbers};
use super::prefetch::prefetch_codes;
use crate::cpu::neon::{Floats, Ints, Neon, each};
use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::cpu::with_intrinsics;
use bytemuck::cast;
use std::arch::aarch64::*;
use std::arch::asm;

/// Four columns of each of a tile's rows.
type Run = [int8x16_t; 4];

/// A block in registers: four runs, and the rows' scales.
pub(super) struct Decoded {
    runs: [Run; 4],
    scales: Floats,
}

/// Adds to each lane the product of its four `levels` with word `WORD` of `codes`.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot<const WORD: i32>(
    mut sums: int32x4_t,
    levels: int8x16_t,
    codes: int8x16_t,
) -> int32x4_t {
    // SAFETY: the instruction touches only these registers. Its intrinsic is not stable yet.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {levels:v}.16b, {codes:v}.4b[{word}]",
            sums = inout(vreg) sums,
            levels = in(vreg) levels,
            codes = in(vreg) codes,
            word = const WORD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl<const DOT: bool> Neon<DOT> {
    #[inline(always)]
    pub(crate) fn add_run<const WORD: i32>(
        self,
        mut sums: [int32x4_t; 4],
        run: Run,
        codes: int8x16_t,
    ) -> [int32x4_t; 4] {
        // SAFETY: `self` proves NEON, and with `DOT` the dot product.
        unsafe {
            if DOT {
                return each!(signed_dot::<WORD>, sums, run, [codes; 4]);
            }
            let word: int8x16_t = cast(vdupq_laneq_s32::<WORD>(cast(codes)));
            for (sums, levels) in sums.iter_mut().zip(run) {
                // A pair of at most 128 × 127 fits 16 bits.
                let front = vmull_s8(vget_low_s8(levels), vget_low_s8(word));
                *sums = vpadalq_s16(*sums, vpaddq_s16(front, vmull_high_s8(levels, word)));
            }
            sums
        }
    }

    /// Each row's product with one token.
    #[inline(always)]
    fn dots(self, runs: &[Run; 4], input: &ActivationBlock) -> Ints {
        let codes = cast(input.codes);
        let sums = self.add_run::<0>(cast([0; 16]), runs[0], codes);
        let sums = self.add_run::<1>(sums, runs[1], codes);
        let sums = self.add_run::<2>(sums, runs[2], codes);
        self.load_ints(&cast(self.add_run::<3>(sums, runs[3], codes)))
    }

    #[inline(always)]
    fn add_block(self, weights: &Decoded, input: &ActivationBlock, sums: Floats) -> Floats {
        let dots = self.dots(&weights.runs, input).to_floats();
        (dots * self.splat(input.scale)).mul_add(weights.scales, sums)
    }
}

impl<const DOT: bool, E: ScaleType> Kernel<NibbleTile<'_, E>> for Neon<DOT> {
    type Decoded = Decoded;
    const PAIRS: bool = false;

    with_intrinsics! {
        fn decode(self, tile: &NibbleTile<E>, block: usize) -> Decoded {
            prefetch_codes(self, &tile.codes[block]);
            let doubled = vshlq_n_s8::<1>(cast(tile.unsigned_levels));
            let table = [vsubq_s8(doubled, vdupq_n_s8(LEVEL_OFFSET)); 4];
            let mask = [vdupq_n_u8(15); 4];
            let [front, back] = cast::<_, [[uint8x16_t; 4]; 2]>(tile.codes[block]);
            let runs = [
                each!(vqtbl1q_s8, table, each!(vandq_u8, front, mask)),
                each!(vqtbl1q_s8, table, each!(vshrq_n_u8::<4>, front)),
                each!(vqtbl1q_s8, table, each!(vandq_u8, back, mask)),
                each!(vqtbl1q_s8, table, each!(vshrq_n_u8::<4>, back)),
            ];
            Decoded { runs, scales: tile.load_scales(self, block) }
        }
    }

    #[inline(always)]
    fn accumulate(self, weights: &Decoded, input: &ActivationBlock, sums: Floats) -> Floats {
        self.add_block(weights, input, sums)
    }
}

impl<const DOT: bool, C: ByteCodes> Kernel<ByteTile<'_, C>> for Neon<DOT> {
    type Decoded = Decoded;
    const PAIRS: bool = false;

    #[inline(always)]
    fn decode(self, tile: &ByteTile<C>, block: usize) -> Decoded {
        let ([a, b, c, d], scales) = tile.load(self, block);
        Decoded { runs: cast([a.to_array(), b.to_array(), c.to_array(), d.to_array()]), scales }
    }

    #[inline(always)]
    fn accumulate(self, weights: &Decoded, input: &ActivationBlock, sums: Floats) -> Floats {
        self.add_block(weights, input, sums)
    }
}

impl<const DOT: bool> Bytes for Neon<DOT> {
    const BYTE_BIAS: f32 = 128.0;

    #[inline(never)]
    fn apart(self, body: impl FnOnce(Self)) {
        self.enable(body);
    }

    with_intrinsics! {
        fn prepare(self, run: Ints, numbers: Numbers) -> Ints {
            if numbers.bits < 8 {
                return run.shift_left(numbers.shift);
            }
            let run: Run = cast(run.to_array());
            self.load_ints(&cast(each!(veorq_s8, run, [vdupq_n_s8(i8::MIN); 4])))
        }
    }

    #[inline(always)]
    fn dot(self, [a, b, c, d]: &[Ints; 4], input: &ActivationBlock, _: Numbers) -> Ints {
        self.dots(&cast([a.to_array(), b.to_array(), c.to_array(), d.to_array()]), input)
    }
}

impl<const DOT: bool> Rounding for Neon<DOT> {
    with_intrinsics! {
        fn round_block(self, values: &[f32; BLOCK]) -> ActivationBlock {
            // Compared as integers, NaN outranks every magnitude and so reaches the scale.
            let values = self.load(values);
            let [a, b, c, d] = cast(values.abs().to_array());
            let (scale, inverse) = scale_for(cast(vmaxvq_s32(vmaxq_s32(vmaxq_s32(a, b), vmaxq_s32(c, d)))));
            let scaled: [float32x4_t; 4] = cast((values * self.splat(inverse)).to_array());
            let codes = self.load_ints(&cast(each!(vcvtnq_s32_f32, scaled))).to_i8();
            let codes = vqtbl1q_s8(cast(codes), cast(COLUMN_ORDER.map(|column| column as u8)));
            ActivationBlock::new(cast(codes), vaddlvq_s8(codes).into(), scale)
        }
    }
}

//! The dot products of two blocks, on each instruction set's vectors.
#![allow(unsafe_code)]

use super::Dots;
use super::operand::Block;
use crate::Kernels;
use crate::cpu::dispatch;
use crate::cpu::portable::Portable;
use crate::cpu::simd::{IntVector, LANES, Simd};
use crate::dense::panels::PANEL_VECTORS;

/// The left lines whose sums stay in registers.
const LINES: usize = 4;

trait ByteDot: Simd {
    /// Adds to each lane the products of its eight `unsigned` codes with the eight `signed` ones.
    fn add_dot(self, sums: Self::I32, unsigned: &[Self::I32; 2], signed: [i32; 2]) -> Self::I32;
}

pub(super) fn fill(
    kernels: Kernels,
    left: &Block,
    rights: &[Block; PANEL_VECTORS],
    dots: &mut Dots,
) {
    dispatch!(kernels, |simd| fill_with(simd, left, rights, dots));
}

#[inline(always)]
fn fill_with<S: ByteDot>(simd: S, left: &Block, rights: &[Block; PANEL_VECTORS], dots: &mut Dots) {
    for top in (0..LANES).step_by(LINES) {
        if S::VECTORS >= 32 {
            fill_part::<S, PANEL_VECTORS>(simd, left, rights, (top, 0), dots);
            continue;
        }
        for first in 0..PANEL_VECTORS {
            fill_part::<S, 1>(simd, left, rights, (top, first), dots);
        }
    }
}

#[inline(always)]
fn fill_part<S: ByteDot, const VECTORS: usize>(
    simd: S,
    left: &Block,
    rights: &[Block; PANEL_VECTORS],
    (top, first): (usize, usize),
    dots: &mut Dots,
) {
    let zero = simd.splat_int(0);
    let mut sums = [[zero; VECTORS]; LINES];
    for (index, tile) in left.tiles.iter().enumerate() {
        let lines = &tile.0[top..top + LINES];
        let tiles: [_; VECTORS] = std::array::from_fn(|v| &rights[first + v].tiles[index].0);
        for word in (0..LANES / 2).map(|pair| 2 * pair) {
            let mut unsigned = [[zero; 2]; VECTORS];
            for (pair, tile) in unsigned.iter_mut().zip(tiles) {
                *pair = [simd.load_ints(&tile[word]), simd.load_ints(&tile[word + 1])];
            }
            for (sums, line) in sums.iter_mut().zip(lines) {
                for (sum, unsigned) in sums.iter_mut().zip(&unsigned) {
                    *sum = simd.add_dot(*sum, unsigned, [line[word], line[word + 1]]);
                }
            }
        }
    }
    for (dots, sums) in dots.0[top..].iter_mut().zip(&sums) {
        for (dots, sum) in dots[first..].iter_mut().zip(sums) {
            *dots = sum.to_array();
        }
    }
}

impl ByteDot for Portable {
    #[inline(always)]
    fn add_dot(self, sums: Self::I32, unsigned: &[Self::I32; 2], signed: [i32; 2]) -> Self::I32 {
        let mut sums = sums.to_array();
        for (words, signed) in unsigned.iter().zip(signed) {
            for (sum, word) in sums.iter_mut().zip(words.to_array()) {
                let pairs = word.to_le_bytes().into_iter().zip(signed.to_le_bytes());
                *sum += pairs.map(|(a, b)| i32::from(a) * i32::from(b as i8)).sum::<i32>();
            }
        }
        self.load_ints(&sums)
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::ByteDot;
    use crate::cpu::avx2::{self, Avx2};
    use crate::cpu::avx512::{self, Avx512};
    use crate::cpu::simd::{IntVector, Simd};
    use crate::cpu::with_intrinsics;
    use bytemuck::cast;
    use std::arch::x86_64::*;

    impl ByteDot for Avx2 {
        with_intrinsics! {
            fn add_dot(self, sums: avx2::Ints, unsigned: &[avx2::Ints; 2], signed: [i32; 2]) -> avx2::Ints {
                let mut sums: [__m256i; 2] = cast(sums.to_array());
                let firsts: [__m256i; 2] = cast(unsigned[0].to_array());
                let seconds: [__m256i; 2] = cast(unsigned[1].to_array());
                for half in 0..2 {
                    let pairs = _mm256_add_epi16(
                        _mm256_maddubs_epi16(firsts[half], _mm256_set1_epi32(signed[0])),
                        _mm256_maddubs_epi16(seconds[half], _mm256_set1_epi32(signed[1])),
                    );
                    sums[half] = _mm256_add_epi32(sums[half], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                }
                self.load_ints(&cast(sums))
            }
        }
    }

    impl<const VNNI: bool> ByteDot for Avx512<VNNI> {
        with_intrinsics! {
            fn add_dot(self, sums: avx512::Ints, unsigned: &[avx512::Ints; 2], signed: [i32; 2]) -> avx512::Ints {
                let sums = cast(sums.to_array());
                let (a, b) = (cast(unsigned[0].to_array()), _mm512_set1_epi32(signed[0]));
                let (c, d) = (cast(unsigned[1].to_array()), _mm512_set1_epi32(signed[1]));
                if const { VNNI } {
                    return self.load_ints(&cast(_mm512_dpbusd_epi32(_mm512_dpbusd_epi32(sums, a, b), c, d)));
                }
                let pairs = _mm512_add_epi16(_mm512_maddubs_epi16(a, b), _mm512_maddubs_epi16(c, d));
                self.load_ints(&cast(_mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))))
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
impl<const DOT: bool> ByteDot for crate::cpu::neon::Neon<DOT> {
    /// The unsigned codes are below 128, so NEON's signed products suit them.
    #[inline(always)]
    fn add_dot(self, sums: Self::I32, unsigned: &[Self::I32; 2], signed: [i32; 2]) -> Self::I32 {
        use bytemuck::cast;
        let codes = cast([signed[0], signed[1], 0, 0]);
        let sums = self.add_run::<0>(cast(sums.to_array()), cast(unsigned[0].to_array()), codes);
        self.load_ints(&cast(self.add_run::<1>(sums, cast(unsigned[1].to_array()), codes)))
    }
}

//! Operations on the bytes of a vector, over which integer kernels are written once.
#![allow(unsafe_code)]

use super::portable::Portable;
use super::simd::{FloatVector, IntVector, LANES, Simd};
use super::{Kernels, dispatch_dots};
use bytemuck::cast;

/// The order in which masking and shifting free sixteen packed nibbles, four at a time.
pub(crate) const NIBBLE_ORDER: [usize; LANES] =
    [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15];

/// Adding this to a small float leaves the nearest integer in the low bits.
pub(crate) const ROUNDER: f32 = (3 << 22) as f32;

pub(crate) trait ByteOps: Simd {
    /// Whether [`add_products`](Self::add_products) keeps two 16-bit sums in a lane.
    const HAS_NARROW_SUMS: bool = false;
    /// Whether its unsigned bytes may be 128 or more.
    const TAKES_WHOLE_BYTES: bool;

    /// Adds to each lane the products of its four `unsigned` bytes with the four `signed` ones.
    fn add_products(self, sums: Self::I32, unsigned: Self::I32, signed: i32) -> Self::I32;

    /// Such sums as 32-bit integers.
    #[inline(always)]
    fn widen(self, sums: Self::I32) -> Self::I32 {
        sums
    }

    /// Replaces each byte, which must be below 16, with its entry in the table.
    fn lookup_bytes(self, table: &[u8; 16], codes: Self::I32) -> Self::I32;

    /// Narrows each vector to sixteen signed bytes in [`NIBBLE_ORDER`], with saturation.
    #[inline(always)]
    fn pack_bytes(self, vectors: [Self::I32; 4]) -> [i32; LANES] {
        let mut packed = [[0; LANES]; 4];
        for (packed, vector) in packed.iter_mut().zip(vectors) {
            let bytes = vector.to_i8();
            *packed = NIBBLE_ORDER.map(|lane| bytes[lane]);
        }
        cast(packed)
    }
}

impl Kernels {
    /// Whether their dot product takes unsigned bytes of 128 or more.
    pub(crate) fn multiply_whole_bytes(self) -> bool {
        fn takes_whole_bytes<S: ByteOps>(_: S) -> bool {
            S::TAKES_WHOLE_BYTES
        }
        dispatch_dots!(self, |simd| takes_whole_bytes(simd))
    }
}

/// The nearest integers to `values × factor`, which must be within ±2²².
#[inline(always)]
pub(crate) fn round_product<S: Simd>(simd: S, values: S::F32, factor: S::F32) -> S::I32 {
    let rounder = simd.splat(ROUNDER);
    values.mul_add(factor, rounder).to_bits() - rounder.to_bits()
}

impl ByteOps for Portable {
    const TAKES_WHOLE_BYTES: bool = true;

    #[inline(always)]
    fn add_products(self, sums: Self::I32, unsigned: Self::I32, signed: i32) -> Self::I32 {
        let mut sums = sums.to_array();
        for (sum, word) in sums.iter_mut().zip(unsigned.to_array()) {
            let pairs = word.to_le_bytes().into_iter().zip(signed.to_le_bytes());
            *sum += pairs.map(|(a, b)| i32::from(a) * i32::from(b as i8)).sum::<i32>();
        }
        self.load_ints(&sums)
    }

    fn lookup_bytes(self, table: &[u8; 16], codes: Self::I32) -> Self::I32 {
        let codes: [u8; 4 * LANES] = cast(codes.to_array());
        self.load_ints(&cast(codes.map(|code| table[usize::from(code)])))
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{ByteOps, NIBBLE_ORDER};
    use crate::cpu::avx2::{self, Avx2};
    use crate::cpu::avx512::{self, Avx512};
    use crate::cpu::simd::{IntVector, LANES, Simd};
    use crate::cpu::with_intrinsics;
    use bytemuck::cast;
    use std::arch::x86_64::*;

    #[inline(always)]
    fn nibble_order() -> [u8; LANES] {
        NIBBLE_ORDER.map(|lane| lane as u8)
    }

    impl<const VNNI: bool> ByteOps for Avx2<VNNI> {
        const HAS_NARROW_SUMS: bool = !VNNI;
        const TAKES_WHOLE_BYTES: bool = VNNI;

        with_intrinsics! {
            fn add_products(self, sums: avx2::Ints, unsigned: avx2::Ints, signed: i32) -> avx2::Ints {
                let mut sums: [__m256i; 2] = cast(sums.to_array());
                let signed = _mm256_set1_epi32(signed);
                for (sums, unsigned) in sums.iter_mut().zip(cast::<_, [__m256i; 2]>(unsigned.to_array())) {
                    *sums = if const { VNNI } {
                        _mm256_dpbusd_avx_epi32(*sums, unsigned, signed)
                    } else {
                        _mm256_add_epi16(*sums, _mm256_maddubs_epi16(unsigned, signed))
                    };
                }
                self.load_ints(&cast(sums))
            }
            fn widen(self, sums: avx2::Ints) -> avx2::Ints {
                if const { VNNI } {
                    return sums;
                }
                let ([low, high], ones) = (cast(sums.to_array()), _mm256_set1_epi16(1));
                self.load_ints(&cast([_mm256_madd_epi16(low, ones), _mm256_madd_epi16(high, ones)]))
            }
            fn lookup_bytes(self, table: &[u8; 16], codes: avx2::Ints) -> avx2::Ints {
                let (table, [low, high]) = (cast([*table; 2]), cast(codes.to_array()));
                self.load_ints(&cast([_mm256_shuffle_epi8(table, low), _mm256_shuffle_epi8(table, high)]))
            }
            fn pack_bytes(self, vectors: [avx2::Ints; 4]) -> [i32; LANES] {
                let mut packed = [_mm256_setzero_si256(); 2];
                for (packed, [first, second]) in packed.iter_mut().zip(vectors.as_chunks().0) {
                    let ([a, b], [c, d]) = (cast(first.to_array()), cast(second.to_array()));
                    // Packing works within 128 bits, so it interleaves the registers by fours.
                    let mixed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
                    let in_order = _mm256_permutevar8x32_epi32(mixed, cast([0, 4, 1, 5, 2, 6, 3, 7]));
                    *packed = _mm256_shuffle_epi8(in_order, cast([nibble_order(); 2]));
                }
                cast(packed)
            }
        }
    }

    impl<const VNNI: bool> ByteOps for Avx512<VNNI> {
        const HAS_NARROW_SUMS: bool = !VNNI;
        const TAKES_WHOLE_BYTES: bool = VNNI;

        with_intrinsics! {
            fn add_products(self, sums: avx512::Ints, unsigned: avx512::Ints, signed: i32) -> avx512::Ints {
                let (sums, unsigned) = (cast(sums.to_array()), cast(unsigned.to_array()));
                let signed = _mm512_set1_epi32(signed);
                self.load_ints(&cast(if const { VNNI } {
                    _mm512_dpbusd_epi32(sums, unsigned, signed)
                } else {
                    _mm512_add_epi16(sums, _mm512_maddubs_epi16(unsigned, signed))
                }))
            }
            fn widen(self, sums: avx512::Ints) -> avx512::Ints {
                if const { VNNI } {
                    return sums;
                }
                self.load_ints(&cast(_mm512_madd_epi16(cast(sums.to_array()), _mm512_set1_epi16(1))))
            }
            fn lookup_bytes(self, table: &[u8; 16], codes: avx512::Ints) -> avx512::Ints {
                self.load_ints(&cast(_mm512_shuffle_epi8(cast([*table; 4]), cast(codes.to_array()))))
            }
            fn pack_bytes(self, vectors: [avx512::Ints; 4]) -> [i32; LANES] {
                let [a, b, c, d] = vectors;
                let [a, b, c, d] = cast([a.to_array(), b.to_array(), c.to_array(), d.to_array()]);
                // Packing works within 128 bits, so it interleaves the vectors by fours.
                let mixed = _mm512_packs_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
                let places = cast([0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]);
                let in_order = _mm512_permutexvar_epi32(places, mixed);
                cast(_mm512_shuffle_epi8(in_order, cast([nibble_order(); 4])))
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use super::ByteOps;
    use crate::cpu::neon::{Ints, Neon, each};
    use crate::cpu::simd::{IntVector, Simd};
    use crate::cpu::with_intrinsics;
    use bytemuck::cast;
    use std::arch::aarch64::*;

    impl<const DOT: bool> ByteOps for Neon<DOT> {
        /// NEON multiplies signed bytes with signed ones.
        const TAKES_WHOLE_BYTES: bool = false;

        #[inline(always)]
        fn add_products(self, sums: Ints, unsigned: Ints, signed: i32) -> Ints {
            let (sums, unsigned) = (cast(sums.to_array()), cast(unsigned.to_array()));
            self.load_ints(&cast(self.add_run::<0>(sums, unsigned, cast([signed; 4]))))
        }

        with_intrinsics! {
            fn lookup_bytes(self, table: &[u8; 16], codes: Ints) -> Ints {
                let codes: [uint8x16_t; 4] = cast(codes.to_array());
                self.load_ints(&cast(each!(vqtbl1q_u8, [cast(*table); 4], codes)))
            }
        }
    }
}

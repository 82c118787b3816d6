//! The AVX2 kernels.
//!
//! A block of 16 × 16 weights is decoded into ten registers and stays there while a group of
//! tokens passes, so decoded weights never reach memory. A format supplies only that decoding and
//! the product of the decoded block with one token.
#![allow(unsafe_code)]

use super::activations::{ActivationBlock, BLOCK, LEVEL_OFFSET, SMALLEST_RANGE};
use super::tiles::{ByteBlock, ByteTiles, NibbleBlock, NibbleTiles, PerRow};
use crate::cpu::avx2::{Avx2, with_intrinsics};
use bytemuck::cast;
use half::f16;
use std::arch::x86_64::*;

/// How far ahead weights are requested. The hardware prefetcher alone leaves bandwidth unused.
const PREFETCH_BYTES: usize = 2048;

/// The two halves of a tile's rows.
type Halves = [__m256; 2];

/// A block in registers: four runs of four columns for each half of the rows, and their scales.
pub(super) struct Decoded {
    runs: [[__m256i; 2]; 4],
    scales: Halves,
}

/// One tile of a format.
pub(super) trait Tile {
    fn decode(&self, avx2: Avx2, block: usize) -> Decoded;
    /// `sums` plus the product of a decoded block with one token.
    fn accumulate(avx2: Avx2, weights: &Decoded, input: &ActivationBlock, sums: Halves) -> Halves;
}

/// Adds one tile's products with a group of tokens to `sums`, which has an entry per token.
/// A token gets the same bits alone as in a batch.
pub(super) fn multiply<T: Tile>(
    avx2: Avx2,
    tile: &T,
    group: &[ActivationBlock],
    sums: &mut [PerRow<f32>],
) {
    avx2.enable(
        #[inline(always)]
        |avx2| match sums {
            [sums] => multiply_one(avx2, tile, group, sums),
            _ => multiply_batch(avx2, tile, group, sums),
        },
    );
}

#[inline(always)]
fn multiply_one<T: Tile>(avx2: Avx2, tile: &T, row: &[ActivationBlock], sums: &mut PerRow<f32>) {
    let mut running = cast(*sums);
    for (block, input) in row.iter().enumerate() {
        running = T::accumulate(avx2, &tile.decode(avx2, block), input, running);
    }
    *sums = cast(running);
}

#[inline(always)]
fn multiply_batch<T: Tile>(
    avx2: Avx2,
    tile: &T,
    group: &[ActivationBlock],
    sums: &mut [PerRow<f32>],
) {
    for (block, inputs) in group.chunks_exact(sums.len()).enumerate() {
        let weights = tile.decode(avx2, block);
        for (input, sums) in inputs.iter().zip(&mut *sums) {
            *sums = cast(T::accumulate(avx2, &weights, input, cast(*sums)));
        }
    }
}

#[inline(always)]
fn prefetch_beyond<T>(_: Avx2, item: &T) {
    for line in (0..size_of::<T>()).step_by(64) {
        let address = std::ptr::from_ref(item).cast::<i8>().wrapping_add(PREFETCH_BYTES + line);
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address) };
    }
}

pub(super) struct NibbleTile<'a> {
    unsigned_levels: [[i8; 16]; 2],
    codes: &'a [NibbleBlock],
    scales: &'a [PerRow<u8>],
}

impl<'a> NibbleTile<'a> {
    pub(super) fn new(weights: &'a NibbleTiles, tile: usize) -> Self {
        Self {
            unsigned_levels: [weights.levels.map(|level| level + LEVEL_OFFSET); 2],
            codes: weights.codes.tile(tile),
            scales: weights.scales.tile(tile),
        }
    }
}

impl Tile for NibbleTile<'_> {
    with_intrinsics! {
        fn decode(&self, avx2: Avx2, block: usize) -> Decoded {
            prefetch_beyond(avx2, &self.codes[block]);
            prefetch_beyond(avx2, &self.scales[block]);
            let (table, mask) = (cast(self.unsigned_levels), _mm256_set1_epi8(15));
            let words: [[__m256i; 2]; 2] = cast(self.codes[block]);
            let mut runs = [[mask; 2]; 4];
            for (run, halves) in runs.iter_mut().enumerate() {
                for (levels, packed) in halves.iter_mut().zip(words[run / 2]) {
                    let codes = if run % 2 == 0 { packed } else { _mm256_srli_epi16::<4>(packed) };
                    *levels = _mm256_shuffle_epi8(table, _mm256_and_si256(codes, mask));
                }
            }
            // Shifted into an f16, an E4M3 byte reads 256 times too small, subnormals included.
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepu8_epi16(cast(self.scales[block])));
            let [low, high] = cast::<_, [__m128i; 2]>(shifted);
            let restore = _mm256_set1_ps(256.0);
            let scales = [
                _mm256_mul_ps(_mm256_cvtph_ps(low), restore),
                _mm256_mul_ps(_mm256_cvtph_ps(high), restore),
            ];
            Decoded { runs, scales }
        }

        fn accumulate(_: Avx2, weights: &Decoded, input: &ActivationBlock, sums: Halves) -> Halves {
            let mut pairs = [_mm256_setzero_si256(); 2];
            for (halves, codes) in weights.runs.iter().zip(cast::<_, [i32; 4]>(input.codes)) {
                for (pairs, &levels) in pairs.iter_mut().zip(halves) {
                    let products = _mm256_maddubs_epi16(levels, _mm256_set1_epi32(codes));
                    *pairs = _mm256_add_epi16(*pairs, products);
                }
            }
            let (scale, correction) = (_mm256_set1_ps(input.scale), _mm256_set1_ps(input.correction));
            let mut sums = sums;
            for half in 0..2 {
                let dot = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs[half], _mm256_set1_epi16(1)));
                let scaled = _mm256_fmadd_ps(dot, scale, correction);
                sums[half] = _mm256_fmadd_ps(scaled, weights.scales[half], sums[half]);
            }
            sums
        }
    }
}

pub(super) struct ByteTile<'a> {
    codes: &'a [ByteBlock],
    scales: &'a [PerRow<f16>],
}

impl<'a> ByteTile<'a> {
    pub(super) fn new(weights: &'a ByteTiles, tile: usize) -> Self {
        Self { codes: weights.codes.tile(tile), scales: weights.scales.tile(tile) }
    }
}

impl Tile for ByteTile<'_> {
    with_intrinsics! {
        fn decode(&self, avx2: Avx2, block: usize) -> Decoded {
            let scales = &self.scales[block / ByteTiles::BLOCKS_PER_SCALE];
            prefetch_beyond(avx2, &self.codes[block]);
            prefetch_beyond(avx2, scales);
            let [low, high] = cast::<_, [__m128i; 2]>(*scales);
            let scales = [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)];
            Decoded { runs: cast(self.codes[block]), scales }
        }

        fn accumulate(_: Avx2, weights: &Decoded, input: &ActivationBlock, sums: Halves) -> Halves {
            let mut dots = [_mm256_setzero_si256(); 2];
            for (halves, codes) in weights.runs.iter().zip(cast::<_, [i32; 4]>(input.codes)) {
                for (dot, &levels) in dots.iter_mut().zip(halves) {
                    // The input takes the weight's sign; a pair of at most 128 × 127 fits 16 bits.
                    let signed = _mm256_sign_epi8(_mm256_set1_epi32(codes), levels);
                    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(levels), signed);
                    *dot = _mm256_add_epi32(*dot, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                }
            }
            let mut sums = sums;
            for half in 0..2 {
                let scaled = _mm256_mul_ps(_mm256_cvtepi32_ps(dots[half]), _mm256_set1_ps(input.scale));
                sums[half] = _mm256_fmadd_ps(scaled, weights.scales[half], sums[half]);
            }
            sums
        }
    }
}

pub(super) fn quantize<'a>(
    avx2: Avx2,
    row: &[[f32; BLOCK]],
    out: impl Iterator<Item = &'a mut ActivationBlock>,
) {
    avx2.enable(
        #[inline(always)]
        |avx2| {
            for (values, out) in row.iter().zip(out) {
                *out = quantize_block(avx2, values);
            }
        },
    );
}

with_intrinsics! {
    fn quantize_block(_: Avx2, values: &[f32; BLOCK]) -> ActivationBlock {
        // Compared as integers, NaN outranks every magnitude and so reaches the scale.
        let [low, high] = cast::<_, [__m256i; 2]>(*values);
        let mask = _mm256_set1_epi32(i32::MAX);
        let eight = _mm256_max_epi32(_mm256_and_si256(low, mask), _mm256_and_si256(high, mask));
        let four = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
        let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0x4e>(four));
        let range = _mm_castsi128_ps(_mm_max_epi32(two, _mm_shuffle_epi32::<0xb1>(two)));
        let inverse = _mm_div_ss(_mm_set_ss(127.0), _mm_max_ss(range, _mm_set_ss(SMALLEST_RANGE)));
        let inverse = _mm256_broadcastss_ps(inverse);

        let low = _mm256_cvtps_epi32(_mm256_mul_ps(cast(low), inverse));
        let high = _mm256_cvtps_epi32(_mm256_mul_ps(cast(high), inverse));
        let [front, back] = cast::<_, [__m128i; 2]>(_mm256_packs_epi32(low, high));
        // Packing leaves columns 0–3, 8–11, 4–7 and 12–15.
        let order = _mm_setr_epi8(0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15);
        let codes = _mm_shuffle_epi8(_mm_packs_epi16(front, back), order);

        let raised = _mm_sad_epu8(_mm_xor_si128(codes, _mm_set1_epi8(i8::MIN)), _mm_setzero_si128());
        let raised = _mm_cvtsi128_si32(_mm_add_epi32(raised, _mm_unpackhi_epi64(raised, raised)));
        ActivationBlock::new(cast(codes), raised - 128 * BLOCK as i32, _mm_cvtss_f32(range))
    }
}

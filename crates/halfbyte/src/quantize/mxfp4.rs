//! The MXFP4 encoder: a scalar reference, and a vector form that gives the same bytes.

use super::ScaleRule;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::cpu::{InstructionSet, dispatch};
use crate::format::float::{Float, with_floats};
use crate::format::mxfp4::{BLOCK, BlockCodes};
use crate::format::{Matrix, Mxfp4, TASK_VALUES, blocks_per_row, e2m1, e8m0};
use crate::{Cpu, Kernels, Result};

/// The search's candidates, as distances from the standard exponent, which comes first and so wins
/// ties. That one puts the largest magnitude between 4 and 8, and clips it at 6.
pub(crate) const CANDIDATES: [i32; 3] = [0, 1, -1];
/// The largest scale under which every code is finite.
const MAX_SCALE: i32 = 252;
/// Halfway between each two magnitudes of E2M1.
const MIDPOINTS: [f32; 7] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0];

impl Mxfp4 {
    /// Encodes `matrix`. The bytes are the same for every instruction set and thread count.
    /// [`ScaleRule::Max`] gives llama.cpp's codes and scales.
    pub fn encode(cpu: &Cpu, matrix: Matrix, rule: ScaleRule) -> Result<Self> {
        let Matrix { values, rows, columns } = matrix;
        let blocks = rows * blocks_per_row("MXFP4", columns, BLOCK)?;
        matrix.max_magnitude(cpu)?;
        let mut codes = vec![0; blocks * BLOCK / 2];
        let mut scales = vec![0; blocks];
        let outputs = codes.chunks_mut(TASK_VALUES / 2).zip(scales.chunks_mut(TASK_VALUES / BLOCK));
        with_floats!(values, |values| {
            cpu.pool.map(values.chunks(TASK_VALUES).zip(outputs), |(values, (codes, scales))| {
                let blocks = values.as_chunks().0;
                let codes = codes.as_chunks_mut().0;
                encode_blocks(cpu.kernels(), blocks, rule, codes, scales);
            })
        });
        Ok(Self { rows, columns, codes, scales })
    }
}

fn encode_blocks<T: Float>(
    kernels: Kernels,
    blocks: &[[T; BLOCK]],
    rule: ScaleRule,
    codes: &mut [BlockCodes],
    scales: &mut [u8],
) {
    let groups = if kernels.0 == InstructionSet::Scalar { &[] } else { blocks.as_chunks().0 };
    dispatch!(kernels, |simd| {
        let outputs = codes.as_chunks_mut().0.iter_mut().zip(scales.as_chunks_mut().0);
        for (group, (codes, scales)) in groups.iter().zip(outputs) {
            (*codes, *scales) = encode_group(simd, group, rule);
        }
    });
    for i in groups.len() * LANES..blocks.len() {
        (codes[i], scales[i]) = encode_block(&blocks[i].map(T::widen), rule);
    }
}

/// The scale 2^(⌊log₂ `largest`⌋ − 2).
#[inline]
pub(crate) fn standard_scale(largest: f32) -> u8 {
    let mut exponent = (largest.to_bits() >> 23) as i32;
    // llama.cpp takes the logarithm in `f32`, where it rounds up just below a power of two.
    let is_near_power = largest.to_bits() & 0x7f_ff00 == 0x7f_ff00;
    if is_near_power {
        exponent = (f64::from(largest).log2() as f32).floor() as i32 + e8m0::BIAS;
    }
    (exponent - 2).clamp(0, MAX_SCALE) as u8
}

pub(crate) fn candidate(standard: u8, distance: i32) -> u8 {
    (i32::from(standard) + distance).clamp(0, MAX_SCALE) as u8
}

fn encode_block(values: &[f32; BLOCK], rule: ScaleRule) -> (BlockCodes, u8) {
    let standard = standard_scale(Float::max_magnitude(values));
    let mut scale = standard;
    if rule == ScaleRule::Search {
        let mut least = f32::INFINITY;
        for candidate in CANDIDATES.map(|distance| candidate(standard, distance)) {
            let error = block_error(values, candidate, standard);
            if error < least {
                (least, scale) = (error, candidate);
            }
        }
    }
    let code = |column: usize| nearest_code(values[column] / e8m0::decode(scale));
    (std::array::from_fn(|i| code(2 * i) | code(2 * i + 1) << 4), scale)
}

/// As in llama.cpp, ties go toward zero, and zero has no sign.
fn nearest_code(scaled: f32) -> u8 {
    let magnitude = MIDPOINTS.iter().filter(|&&midpoint| midpoint < scaled.abs()).count() as u8;
    magnitude | if scaled < -MIDPOINTS[0] { e2m1::SIGN } else { 0 }
}

/// The squared error in units of the standard scale, where it neither overflows nor underflows.
fn block_error(values: &[f32; BLOCK], scale: u8, standard: u8) -> f32 {
    let mut sum = 0.0;
    for value in values {
        let scaled = value.abs() / e8m0::decode(scale);
        let miss = scaled - e2m1::decode(nearest_code(scaled));
        sum += miss * miss;
    }
    let ratio = e8m0::decode(scale) / e8m0::decode(standard);
    sum * (ratio * ratio)
}

/// [`encode_block`] on sixteen blocks, one in each lane, so that no step works across lanes.
#[inline(always)]
fn encode_group<S: Simd, T: Float>(
    simd: S,
    blocks: &[[T; BLOCK]; LANES],
    rule: ScaleRule,
) -> ([BlockCodes; LANES], [u8; LANES]) {
    let zero = simd.splat(0.0);
    let mut halves = [[zero; LANES]; BLOCK / LANES];
    for (half, columns) in halves.iter_mut().enumerate() {
        for (row, block) in columns.iter_mut().zip(blocks) {
            *row = T::load(simd, &block.as_chunks().0[half]);
        }
        *columns = S::F32::transpose(*columns);
    }
    let columns = halves.as_flattened();
    let mut largest = zero;
    for column in columns {
        largest = largest.max(column.abs());
    }
    let standard = largest.to_array().map(|largest| standard_scale(largest).into());
    let mut scales = simd.load_ints(&standard);
    if rule == ScaleRule::Search {
        scales = search_group(simd, columns, scales);
    }

    let inverse = power_of_two(simd, simd.splat_int(e8m0::BIAS) - scales);
    let mut words = [[0; BLOCK / 8]; LANES];
    for (word, columns) in columns.chunks_exact(8).enumerate() {
        let mut packed = simd.splat_int(0);
        for &column in columns.iter().rev() {
            packed = packed.shift_left(4) | nearest_codes(simd, column * inverse);
        }
        for (words, packed) in words.iter_mut().zip(packed.to_array()) {
            words[word] = packed.to_le();
        }
    }
    (bytemuck::cast(words), scales.to_array().map(|scale| scale as u8))
}

/// [`nearest_code`] in every lane.
#[inline(always)]
fn nearest_codes<S: Simd>(simd: S, scaled: S::F32) -> S::I32 {
    let is_negative = scaled.less_than(simd.splat(-MIDPOINTS[0]));
    let mut codes = is_negative & simd.splat_int(e2m1::SIGN.into());
    for midpoint in MIDPOINTS {
        // A comparison that holds gives −1.
        codes = codes - simd.splat(midpoint).less_than(scaled.abs());
    }
    codes
}

#[inline(always)]
fn search_group<S: Simd>(simd: S, columns: &[S::F32], standard: S::I32) -> S::I32 {
    let mut best = standard;
    let mut least = simd.splat(f32::INFINITY);
    for distance in CANDIDATES {
        let candidate = (standard + simd.splat_int(distance))
            .max(simd.splat_int(0))
            .min(simd.splat_int(MAX_SCALE));
        let inverse = power_of_two(simd, simd.splat_int(e8m0::BIAS) - candidate);
        let mut sum = simd.splat(0.0);
        for column in columns {
            let scaled = column.abs() * inverse;
            let miss = scaled - e2m1::round_lanes(simd, scaled);
            // Not fused, so that every instruction set rounds alike and picks the same scale.
            sum = sum + miss * miss;
        }
        let ratio = power_of_two(simd, candidate - standard);
        let error = sum * (ratio * ratio);
        best = error.less_than(least).select(candidate, best);
        least = error.min(least);
    }
    best
}

/// The exponents must be from −126 to 127.
#[inline(always)]
fn power_of_two<S: Simd>(simd: S, exponents: S::I32) -> S::F32 {
    (exponents + simd.splat_int(127)).shift_left(23).as_floats()
}

//! The NVFP4 encoder: a scalar reference, and a vector form that gives the same bytes.

use super::ScaleRule;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::cpu::{InstructionSet, dispatch};
use crate::format::float::{Float, with_floats};
use crate::format::nvfp4::{BLOCK, BlockCodes, global_scale};
use crate::format::{Matrix, Nvfp4, TASK_VALUES, blocks_per_row, e2m1, e4m3};
use crate::{Cpu, Error, Kernels, Result};

/// The search's candidates, as distances in E4M3 codes from the standard scale, which comes first
/// and so wins ties. Eight codes up the scale doubles, and its grid holds nothing that the
/// standard one lacks. More than three codes down, clipping the maximum costs too much.
pub(crate) const CANDIDATES: [i32; 11] = [0, -1, -2, -3, 1, 2, 3, 4, 5, 6, 7];
/// The code of 2⁻⁶, the least scale that weights get. vLLM's Marlin kernels read the subnormal
/// scales below it as zero.
const LEAST_WEIGHT_SCALE: u8 = 8;
/// The code of 2⁻⁹. Inputs are never stored, so they may have any scale.
const LEAST_INPUT_SCALE: u8 = 1;

/// How a matrix's block scales are chosen.
#[derive(Clone, Copy)]
struct Scaling {
    rule: ScaleRule,
    global: f32,
    /// The code of the least scale.
    floor: u8,
}

impl Nvfp4 {
    /// Encodes `matrix`. The bytes are the same for every instruction set and thread count.
    pub fn encode(cpu: &Cpu, matrix: Matrix, rule: ScaleRule) -> Result<Self> {
        Self::encode_in_group(cpu, matrix, rule, 0.0)
    }

    /// Encodes one of several matrices that must share a global scale, as serving engines require
    /// of the projections they fuse. `group_max` is the largest [`Matrix::max_magnitude`] of them.
    pub fn encode_in_group(
        cpu: &Cpu,
        matrix: Matrix,
        rule: ScaleRule,
        group_max: f32,
    ) -> Result<Self> {
        if !group_max.is_finite() {
            return Err(Error::Scale(format!("group_max is {group_max}, but must be finite")));
        }
        let global = global_scale(matrix.max_magnitude(cpu)?.max(group_max));
        Self::encode_finite(cpu, matrix, Scaling { rule, global, floor: LEAST_WEIGHT_SCALE })
    }

    /// Encodes activations for W4A4: by the standard rule, under a global scale chosen in advance.
    /// Values beyond 2688 times that scale saturate.
    pub fn encode_input(cpu: &Cpu, matrix: Matrix, global_scale: f32) -> Result<Self> {
        Self::check_global_scale(global_scale)?;
        matrix.max_magnitude(cpu)?;
        let scaling =
            Scaling { rule: ScaleRule::Max, global: global_scale, floor: LEAST_INPUT_SCALE };
        Self::encode_finite(cpu, matrix, scaling)
    }

    /// Rounds again, under the scale of code `floor`, each block that has a smaller scale and is not
    /// all zeros. Returns their number.
    #[doc(hidden)]
    pub fn raise_scales(&mut self, floor: u8) -> usize {
        const MAGNITUDES: u8 = 0x77;
        let mut raised = 0;
        for (scale, codes) in self.scales.iter_mut().zip(self.codes.chunks_mut(BLOCK / 2)) {
            if (1..floor).contains(scale) && codes.iter().any(|pair| pair & MAGNITUDES != 0) {
                let ratio = e4m3::decode(*scale) / e4m3::decode(floor);
                let round = |code: u8| e2m1::encode(e2m1::decode(code) * ratio);
                codes
                    .iter_mut()
                    .for_each(|pair| *pair = round(*pair & 15) | round(*pair >> 4) << 4);
                *scale = floor;
                raised += 1;
            }
        }
        raised
    }

    fn encode_finite(cpu: &Cpu, matrix: Matrix, scaling: Scaling) -> Result<Self> {
        let Matrix { values, rows, columns } = matrix;
        let blocks = rows * blocks_per_row("NVFP4", columns, BLOCK)?;
        let mut codes = vec![0; blocks * BLOCK / 2];
        let mut scales = vec![0; blocks];
        let outputs = codes.chunks_mut(TASK_VALUES / 2).zip(scales.chunks_mut(TASK_VALUES / BLOCK));
        with_floats!(values, |values| {
            cpu.pool.map(values.chunks(TASK_VALUES).zip(outputs), |(values, (codes, scales))| {
                let blocks = values.as_chunks().0;
                let codes = codes.as_chunks_mut().0;
                encode_blocks(cpu.kernels(), blocks, scaling, codes, scales);
            })
        });
        Ok(Self { rows, columns, codes, scales, global_scale: scaling.global })
    }
}

fn encode_blocks<T: Float>(
    kernels: Kernels,
    blocks: &[[T; BLOCK]],
    scaling: Scaling,
    codes: &mut [BlockCodes],
    scales: &mut [u8],
) {
    let groups = if kernels.0 == InstructionSet::Scalar { &[] } else { blocks.as_chunks().0 };
    dispatch!(kernels, |simd| {
        let outputs = codes.as_chunks_mut().0.iter_mut().zip(scales.as_chunks_mut().0);
        for (group, (codes, scales)) in groups.iter().zip(outputs) {
            (*codes, *scales) = encode_group(simd, group, scaling);
        }
    });
    for i in groups.len() * LANES..blocks.len() {
        (codes[i], scales[i]) = encode_block(&blocks[i].map(T::widen), scaling);
    }
}

/// With [`ScaleRule::Max`], the order of the operations is ModelOpt's.
fn encode_block(values: &[f32; BLOCK], scaling: Scaling) -> (BlockCodes, u8) {
    let Scaling { rule, global, floor } = scaling;
    let standard = standard_scale(Float::max_magnitude(values), global).max(floor);
    let mut scale = standard;
    if rule == ScaleRule::Search {
        let mut least = f32::INFINITY;
        for distance in CANDIDATES {
            let candidate = candidate(standard, distance);
            let error = block_error(values, e4m3::decode(candidate), global);
            if error < least {
                (least, scale) = (error, candidate);
            }
        }
    }
    let step = e4m3::decode(scale) * global;
    let code = |column: usize| e2m1::encode(values[column] / step);
    (std::array::from_fn(|i| code(2 * i) | code(2 * i + 1) << 4), scale)
}

pub(crate) fn standard_scale(largest: f32, global: f32) -> u8 {
    e4m3::encode(if largest > 0.0 { largest / (e2m1::MAX * global) } else { 1.0 })
}

/// One of the scales that a block of weights may get.
pub(crate) fn candidate(standard: u8, distance: i32) -> u8 {
    let code = i32::from(standard.max(LEAST_WEIGHT_SCALE)) + distance;
    code.clamp(LEAST_WEIGHT_SCALE.into(), e4m3::MAX_CODE.into()) as u8
}

/// The squared error in units of the global scale, where it neither overflows nor underflows.
fn block_error(values: &[f32; BLOCK], scale: f32, global: f32) -> f32 {
    let inverse = 1.0 / (scale * global);
    let mut sum = 0.0;
    for value in values {
        let scaled = value.abs() * inverse;
        let miss = scaled - e2m1::decode(e2m1::encode(scaled));
        sum += miss * miss;
    }
    sum * (scale * scale)
}

/// [`encode_block`] on sixteen blocks, one in each lane, so that no step works across lanes.
#[inline(always)]
fn encode_group<S: Simd, T: Float>(
    simd: S,
    blocks: &[[T; BLOCK]; LANES],
    scaling: Scaling,
) -> ([BlockCodes; LANES], [u8; LANES]) {
    let Scaling { rule, global, floor } = scaling;
    let (zero, global) = (simd.splat(0.0), simd.splat(global));
    let mut rows = [zero; LANES];
    for (row, block) in rows.iter_mut().zip(blocks) {
        *row = T::load(simd, block);
    }
    let columns = S::F32::transpose(rows);
    let mut magnitudes = [zero; BLOCK];
    let mut largest = zero;
    for (magnitude, column) in magnitudes.iter_mut().zip(&columns) {
        *magnitude = column.abs();
        largest = largest.max(*magnitude);
    }
    let exact = largest / (simd.splat(e2m1::MAX) * global);
    let exact = zero.less_than(largest).select(exact.to_bits(), simd.splat(1.0).to_bits());
    let mut scales = e4m3::encode_lanes(simd, exact.as_floats()).max(simd.splat_int(floor.into()));
    if rule == ScaleRule::Search {
        scales = search_group(simd, &magnitudes, scales, global);
    }

    let step = e4m3::decode_lanes(simd, scales) * global;
    let mut words = [[0; 2]; LANES];
    for (half, columns) in columns.chunks_exact(BLOCK / 2).enumerate() {
        let mut packed = simd.splat_int(0);
        for &column in columns.iter().rev() {
            packed = packed.shift_left(4) | e2m1::encode_lanes(simd, column / step);
        }
        for (words, word) in words.iter_mut().zip(packed.to_array()) {
            words[half] = word.to_le();
        }
    }
    (bytemuck::cast(words), bytemuck::cast(scales.to_i8()))
}

#[inline(always)]
fn search_group<S: Simd>(
    simd: S,
    magnitudes: &[S::F32; BLOCK],
    standard: S::I32,
    global: S::F32,
) -> S::I32 {
    let mut best = standard;
    let mut least = simd.splat(f32::INFINITY);
    for distance in CANDIDATES {
        let candidate = (standard + simd.splat_int(distance))
            .max(simd.splat_int(LEAST_WEIGHT_SCALE.into()))
            .min(simd.splat_int(e4m3::MAX_CODE.into()));
        let scale = e4m3::decode_lanes(simd, candidate);
        let inverse = simd.splat(1.0) / (scale * global);
        let mut sum = simd.splat(0.0);
        for &magnitude in magnitudes {
            let scaled = magnitude * inverse;
            let miss = scaled - e2m1::round_lanes(simd, scaled);
            // Not fused, so that every instruction set rounds alike and picks the same scale.
            sum = sum + miss * miss;
        }
        let error = sum * (scale * scale);
        best = error.less_than(least).select(candidate, best);
        least = error.min(least);
    }
    best
}

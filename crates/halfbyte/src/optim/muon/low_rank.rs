//! A matrix's loudest directions, as two 8-bit factors that one power iteration a step keeps fresh.

use super::buffer::{decode_bytes, encode_bytes};
use super::newton_schulz::energy;
use crate::Cpu;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Number, Simd};
use crate::dense::panels::{Panels, Region};
use crate::dense::product::{Form, multiply};
use crate::optim::momentum::NEGLIGIBLE;
use crate::optim::span::Aligned;

/// The factors have at most one code for this many values of the matrix.
const VALUES_PER_CODE: usize = 6;
/// A vector that shrinks below this as it is projected is mostly rounding error.
const LEAST_REMAINDER: f64 = 0.01;

pub(super) fn rank(rows: usize, columns: usize) -> usize {
    let affordable = rows * columns / (rows + columns) / VALUES_PER_CODE;
    // The products take whole vectors anyway.
    if affordable < LANES { affordable } else { affordable / LANES * LANES }
}

/// `left` (rows × rank) times `right` (rank × columns), each with a scale for every row.
pub(super) struct Factors<'a> {
    pub(super) left_codes: &'a mut [u8],
    pub(super) left_scales: &'a mut [f32],
    pub(super) right_codes: &'a mut [u8],
    pub(super) right_scales: &'a mut [f32],
}

/// The factors in `f32`, row-major and as operands of products.
#[derive(Default)]
pub(super) struct Scratch {
    left: Aligned,
    right: Aligned,
    left_panels: Panels,
    right_panels: Panels,
}

impl Factors<'_> {
    pub(super) fn rank(&self) -> usize {
        self.right_scales.len()
    }

    fn regions(&self) -> [Region; 2] {
        let columns = self.right_codes.len() / self.rank();
        [Region::whole(self.left_scales.len(), self.rank()), Region::whole(self.rank(), columns)]
    }

    /// Decodes the factors into `scratch`, and sets `product`.
    pub(super) fn multiply_out(&self, cpu: &Cpu, scratch: &mut Scratch, product: &mut Panels) {
        let [left, right] = self.regions();
        scratch.left.resize(self.left_codes.len());
        scratch.right.resize(self.right_codes.len());
        dispatch!(cpu.kernels(), |simd| {
            decode_rows(self.left_codes, self.left_scales, &mut scratch.left);
            decode_rows(self.right_codes, self.right_scales, &mut scratch.right);
            scratch.left_panels.read_as(simd, &scratch.left, left, 1.0, false);
            scratch.right_panels.read_as(simd, &scratch.right, right, 1.0, false);
        });
        multiply(cpu, Form::Full, &scratch.left_panels, &scratch.right_panels, product);
    }

    /// Starts each empty direction from the signs of a column, so that even the first step, whose
    /// rounding errors linger, finds the loud ones.
    fn seed(&self, matrix: &[f32], left: &mut [f32]) {
        let [_, right] = self.regions();
        for direction in (0..self.rank()).filter(|&index| self.right_scales[index] == 0.0) {
            for (left, row) in left.chunks_mut(self.rank()).zip(matrix.chunks(right.columns)) {
                left[direction] = if row[direction] < 0.0 { -1.0 } else { 1.0 };
            }
        }
    }

    /// Projects `matrix` on the directions that the old left factor, in `scratch`, finds in it.
    pub(super) fn fit(
        &mut self,
        cpu: &Cpu,
        matrix: &[f32],
        scratch: &mut Scratch,
        spare: &mut Panels,
    ) {
        let [left, right] = self.regions();
        self.seed(matrix, &mut scratch.left);
        let Scratch { left_panels, right_panels, .. } = scratch;
        dispatch!(cpu.kernels(), |simd| {
            spare.read_as(simd, matrix, Region::whole(left.rows, right.columns), 1.0, false);
            left_panels.read_as(simd, &scratch.left, left, 1.0, true);
        });
        multiply(cpu, Form::Full, left_panels, spare, right_panels);
        right_panels.copy_rows(&mut scratch.right);
        orthonormalize(cpu, &mut scratch.right, right.columns);

        dispatch!(cpu.kernels(), |simd| right_panels.read_as(
            simd,
            &scratch.right,
            right,
            1.0,
            true
        ));
        multiply(cpu, Form::Full, spare, right_panels, left_panels);
        left_panels.copy_rows(&mut scratch.left);

        dispatch!(cpu.kernels(), |_| {
            // A row's one scale must suit quiet directions too, so their sizes move to the right.
            let sizes = normalize_columns(&mut scratch.left, self.rank());
            encode_rows(&scratch.left, self.left_codes, self.left_scales);
            encode_rows(&scratch.right, self.right_codes, self.right_scales);
            self.right_scales.iter_mut().zip(sizes).for_each(|(scale, size)| *scale *= size);
        });
    }
}

#[inline(always)]
fn decode_rows(codes: &[u8], scales: &[f32], values: &mut [f32]) {
    let width = codes.len() / scales.len();
    for ((codes, &scale), values) in codes.chunks(width).zip(scales).zip(values.chunks_mut(width)) {
        decode_bytes(codes, scale, values);
    }
}

#[inline(always)]
fn encode_rows(values: &[f32], codes: &mut [u8], scales: &mut [f32]) {
    let width = codes.len() / scales.len();
    for ((values, codes), scale) in values.chunks(width).zip(codes.chunks_mut(width)).zip(scales) {
        *scale = encode_bytes(values, codes);
    }
}

/// Divides each column by its mean magnitude, and returns those. A negligible one is zeroed.
#[inline(always)]
fn normalize_columns(matrix: &mut [f32], width: usize) -> Vec<f32> {
    let rows = (matrix.len() / width) as f32;
    let mut sizes = vec![0.0f32; width];
    for row in matrix.chunks(width) {
        sizes.iter_mut().zip(row).for_each(|(size, value)| *size += value.abs());
    }
    sizes.iter_mut().for_each(|size| *size /= rows);
    let inverse = |&size: &f32| if size > NEGLIGIBLE { size.recip() } else { 0.0 };
    let inverses: Vec<f32> = sizes.iter().map(inverse).collect();
    for row in matrix.chunks_mut(width) {
        row.iter_mut().zip(&inverses).for_each(|(value, inverse)| *value *= inverse);
    }
    sizes
}

/// Modified Gram-Schmidt on rows. A row that adds no direction is replaced by an axis, or by zeros.
fn orthonormalize(cpu: &Cpu, matrix: &mut [f32], width: usize) {
    for index in 0..matrix.len() / width {
        let (basis, rest) = matrix.split_at_mut(index * width);
        let row = &mut rest[..width];
        if make_orthonormal(cpu, row, basis) {
            continue;
        }
        row.fill(0.0);
        row[index] = 1.0;
        if !make_orthonormal(cpu, row, basis) {
            row.fill(0.0);
        }
    }
}

/// Returns whether `row` had a direction that `basis` lacks.
fn make_orthonormal(cpu: &Cpu, row: &mut [f32], basis: &[f32]) -> bool {
    if normalize(cpu, row) <= f64::from(NEGLIGIBLE) {
        return false;
    }
    // What is left after much has cancelled is not yet orthogonal, but is after a second pass.
    (0..2).any(|_| {
        dispatch!(cpu.kernels(), |simd| {
            for axis in basis.chunks(row.len()) {
                let along = dot(simd, axis, row);
                row.iter_mut().zip(axis).for_each(|(value, axis)| *value -= along * axis);
            }
        });
        normalize(cpu, row) > LEAST_REMAINDER
    })
}

/// Returns the old norm.
fn normalize(cpu: &Cpu, row: &mut [f32]) -> f64 {
    let norm = energy(cpu, row).sqrt();
    let inverse = if norm > f64::from(NEGLIGIBLE) { norm.recip() as f32 } else { 0.0 };
    row.iter_mut().for_each(|value| *value *= inverse);
    norm
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    // Four running sums hide the latency of the additions.
    let (a_body, a_tail) = a.as_chunks::<{ 4 * LANES }>();
    let (b_body, b_tail) = b.as_chunks::<{ 4 * LANES }>();
    let mut sums = [simd.splat(0.0); 4];
    for (a, b) in a_body.iter().zip(b_body) {
        for ((sum, a), b) in sums.iter_mut().zip(a.as_chunks().0).zip(b.as_chunks().0) {
            *sum = simd.load(a).fma(simd.load(b), *sum);
        }
    }
    let tail: f32 = a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum();
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum() + tail
}

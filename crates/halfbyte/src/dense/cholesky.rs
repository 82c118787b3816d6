//! The Cholesky factorization, a band of rows at a time.

use super::panels::{PANEL, PANEL_VECTORS, Panels, Row, ZERO_ROW};
use super::product::{DEPTH, Form, Strip};
use crate::Cpu;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, Number, Simd};

type Square = [Row; PANEL];

/// Replaces the upper triangle of a symmetric matrix with R, such that RᵀR is the matrix. It gives
/// up, and returns false, at a pivot below `floor`.
pub(crate) fn factor(cpu: &Cpu, matrix: &mut Panels, floor: f32) -> bool {
    let size = matrix.rows;
    let height = matrix.height();
    for top in (0..size).step_by(PANEL) {
        let band = top / PANEL;
        let mut squares = cpu.pool.map(band..height / PANEL, |panel| {
            dispatch!(cpu.kernels(), |simd| remainder(simd, matrix, top, panel))
        });
        let (diagonal, others) = squares.split_at_mut(1);
        if !factor_square(&mut diagonal[0], PANEL.min(size - top), floor) {
            return false;
        }
        cpu.pool.for_each_chunk(others, 1, |_, square| {
            dispatch!(cpu.kernels(), |simd| solve(simd, &diagonal[0], &mut square[0]))
        });
        for (panel, square) in (band..).zip(&squares) {
            matrix.all_mut()[panel * height + top..][..PANEL].copy_from_slice(square);
        }
    }
    true
}

/// What the finished rows leave of one square.
#[inline(always)]
fn remainder<S: Simd>(simd: S, matrix: &Panels, top: usize, panel: usize) -> Square {
    let panel_rows = matrix.panel(panel);
    let mut square = [ZERO_ROW; PANEL];
    for start in (0..top).step_by(DEPTH) {
        let terms = start..top.min(start + DEPTH);
        let form = Form::UpperOfTransposed;
        let b = &panel_rows[terms.clone()];
        let strip = Strip { form, a: matrix, b, terms, panel, vectors: PANEL_VECTORS, adds: true };
        strip.add(simd, top..top + PANEL, &mut square);
    }
    for (sums, values) in square.as_flattened_mut().iter_mut().zip(panel_rows[top..].as_flattened())
    {
        *sums = (simd.load(values) - simd.load(sums)).to_array();
    }
    square
}

fn factor_square(square: &mut Square, size: usize, floor: f32) -> bool {
    for row in 0..size {
        let (done, rest) = square.split_at_mut(row + 1);
        let pivot_row = done[row].as_flattened_mut();
        if pivot_row[row].is_nan() || pivot_row[row] < floor {
            return false;
        }
        let root = pivot_row[row].sqrt();
        pivot_row[..row].fill(0.0);
        pivot_row[row..].iter_mut().for_each(|value| *value /= root);
        for (later, target) in (row + 1..size).zip(rest) {
            for (target, value) in target.as_flattened_mut().iter_mut().zip(&*pivot_row).skip(later)
            {
                *target -= pivot_row[later] * value;
            }
        }
    }
    true
}

/// Multiplies `square` by the inverse of the transpose of `diagonal`.
#[inline(always)]
fn solve<S: Simd>(simd: S, diagonal: &Square, square: &mut Square) {
    for row in 0..PANEL {
        for vector in 0..PANEL_VECTORS {
            let mut value = simd.load(&square[row][vector]);
            for (factors, earlier) in diagonal.iter().zip(&square[..row]) {
                let factor = simd.splat(-factors.as_flattened()[row]);
                value = factor.fma(simd.load(&earlier[vector]), value);
            }
            let pivot = simd.splat(diagonal[row].as_flattened()[row]);
            square[row][vector] = (value / pivot).to_array();
        }
    }
}

//! An orthogonal map that spreads a token's few large channels over all of them.
//!
//! It is a Hadamard matrix within each vector and a Hartley matrix across a row's vectors, which
//! exists for any number of them. Both are their own inverses.

use crate::Kernels;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Simd};

const HADAMARD: [[f32; LANES]; LANES] = {
    let mut matrix = [[0.25; LANES]; LANES];
    let mut index = 0;
    while index < LANES * LANES {
        let row = index / LANES;
        let column = index % LANES;
        if (row & column).count_ones() % 2 == 1 {
            matrix[row][column] = -0.25;
        }
        index += 1;
    }
    matrix
};

#[derive(Debug)]
pub(super) struct Rotation {
    /// Entry `(i, j)` of the Hartley matrix is number `i × j` of this cycle.
    cycle: Vec<f32>,
}

impl Rotation {
    pub(super) fn new(channels: usize) -> Self {
        let vectors = channels / LANES;
        let entry = |turn: usize| {
            let (sin, cos) = (std::f64::consts::TAU * turn as f64 / vectors as f64).sin_cos();
            ((sin + cos) / (vectors as f64).sqrt()) as f32
        };
        Self { cycle: (0..vectors).map(entry).collect() }
    }

    /// Rotates each row in place, or rotates it back.
    pub(super) fn apply(&self, kernels: Kernels, rows: &mut [f32]) {
        let vectors = self.cycle.len();
        let mut mixed = vec![[0.0; LANES]; vectors];
        dispatch!(kernels, |simd| {
            for row in rows.as_chunks_mut::<LANES>().0.chunks_exact_mut(vectors) {
                for (mixed, values) in mixed.iter_mut().zip(&*row) {
                    let mut sum = simd.splat(0.0);
                    for (&value, signs) in values.iter().zip(&HADAMARD) {
                        sum = simd.splat(value).mul_add(simd.load(signs), sum);
                    }
                    *mixed = sum.to_array();
                }
                for (stride, target) in row.iter_mut().enumerate() {
                    let mut sum = simd.splat(0.0);
                    let mut turn = 0;
                    for mixed in &mixed {
                        sum = simd.load(mixed).mul_add(simd.splat(self.cycle[turn]), sum);
                        turn += stride;
                        turn -= if turn >= vectors { vectors } else { 0 };
                    }
                    *target = sum.to_array();
                }
            }
        });
    }
}

//! The delta rule token by token, for decoding. Each strip comes from memory once for all tokens.

use super::{MIN_CHUNK_TOKENS, StripRow, Task, dot};
use crate::Kernels;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, Simd, load_first, store_first};
use std::ops::Range;

/// What a token brings to every strip of a head. Its query and key are not normalized.
#[derive(Clone, Copy, Default)]
struct Step<'a> {
    query: &'a [f32],
    key: &'a [f32],
    query_scale: f32,
    key_scale: f32,
    query_dot_key: f32,
    decay: f32,
    beta: f32,
}

/// There must be fewer tokens than [`MIN_CHUNK_TOKENS`].
pub(super) fn run(kernels: Kernels, task: &mut Task, state: &mut [StripRow], tokens: Range<usize>) {
    let key_size = task.rule.key_size;
    let steps = &mut [Step::default(); MIN_CHUNK_TOKENS][..tokens.len()];
    dispatch!(kernels, |simd| {
        for (token, step) in tokens.clone().zip(&mut *steps) {
            (step.query, step.key) = (task.query(token), task.key(token));
            (step.query_scale, step.key_scale) = task.scales(simd, token);
            step.query_dot_key = dot(simd, step.query, step.key);
        }
        for (head, state) in state.chunks_mut(task.rule.strips() * key_size).enumerate() {
            for (token, step) in tokens.clone().zip(&mut *steps) {
                (step.decay, step.beta) = task.gates(token, head);
            }
            for (strip, rows) in state.chunks_mut(key_size).enumerate() {
                for (token, step) in tokens.clone().zip(&*steps) {
                    let value = load_first(simd, task.value(token, head, strip));
                    store_first(step.apply(simd, value, rows), task.output(token, head, strip));
                }
            }
        }
    });
}

impl Step<'_> {
    /// Updates a strip and returns its output.
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, value: S::F32, strip: &mut [StripRow]) -> S::F32 {
        let [by_query, by_key] = self.read(simd, strip);
        let recalled = by_key * simd.splat(self.decay * self.key_scale);
        let update = (value - recalled) * simd.splat(self.beta * self.key_scale);
        let decay = simd.splat(self.decay);
        let strip_bytes = size_of_val(strip);
        for (row, &key) in strip.iter_mut().zip(self.key) {
            simd.prefetch(row.as_ptr().addr() + strip_bytes);
            *row = simd.splat(key).mul_add(update, simd.load(row) * decay).to_array();
        }
        let output = update.mul_add(simd.splat(self.query_dot_key), by_query * decay);
        output * simd.splat(self.query_scale)
    }

    /// Sᵀq and Sᵀk.
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, strip: &[StripRow]) -> [S::F32; 2] {
        // Even and odd rows have sums of their own, to hide the additions' latency.
        let mut sums = [[simd.splat(0.0); 2]; 2];
        let (pairs, last) = strip.as_chunks::<2>();
        let factors = self.query.as_chunks::<2>().0.iter().zip(self.key.as_chunks::<2>().0);
        for (rows, (queries, keys)) in pairs.iter().zip(factors) {
            for (parity, sums) in sums.iter_mut().enumerate() {
                add_row(simd, &rows[parity], [queries[parity], keys[parity]], sums);
            }
        }
        if let [row] = last {
            let channel = strip.len() - 1;
            add_row(simd, row, [self.query[channel], self.key[channel]], &mut sums[0]);
        }
        let [even, odd] = sums;
        [even[0] + odd[0], even[1] + odd[1]]
    }
}

#[inline(always)]
fn add_row<S: Simd>(simd: S, row: &StripRow, factors: [f32; 2], sums: &mut [S::F32; 2]) {
    for (sum, factor) in sums.iter_mut().zip(factors) {
        *sum = simd.splat(factor).mul_add(simd.load(row), *sum);
    }
}

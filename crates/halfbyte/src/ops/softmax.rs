//! Softmax over rows as long as a vocabulary.

use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Simd, exp, load_partial};
use crate::error::count_rows;
use crate::{Cpu, Result};

/// Turns rows of `width` logits into probabilities in place, and returns each row's log-sum-exp.
/// That is not finite for a row with a NaN or a positive infinity.
pub fn softmax(cpu: &Cpu, rows: &mut [f32], width: usize) -> Result<Vec<f32>> {
    count_rows("the input", rows.len(), width)?;
    Ok(cpu.pool.map(rows.chunks_exact_mut(width), |row| {
        dispatch!(cpu.kernels(), |simd| softmax_row(simd, row))
    }))
}

#[inline(always)]
fn softmax_row<S: Simd>(simd: S, row: &mut [f32]) -> f32 {
    let (body, tail) = row.as_chunks_mut();
    let mut last = [load_partial(simd, tail, f32::NEG_INFINITY).to_array()];
    let peak = largest(simd, body).max(largest(simd, &last));
    // Short runs summed in f64 keep a vocabulary's many tiny terms from being rounded away.
    let mut total = f64::from(exponentiate(simd, &mut last, peak));
    for run in body.chunks_mut(16) {
        total += f64::from(exponentiate(simd, run, peak));
    }
    tail.copy_from_slice(&last[0][..tail.len()]);
    let inverse = total.recip() as f32;
    row.iter_mut().for_each(|value| *value *= inverse);
    (f64::from(peak) + total.ln()) as f32
}

#[inline(always)]
fn largest<S: Simd>(simd: S, values: &[[f32; LANES]]) -> f32 {
    let mut peak = simd.splat(f32::NEG_INFINITY);
    for values in values {
        peak = simd.load(values).max(peak);
    }
    peak.largest()
}

/// Replaces each value with `exp(value − peak)` and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, values: &mut [[f32; LANES]], peak: f32) -> f32 {
    let mut total = simd.splat(0.0);
    for values in values {
        let weights = exp(simd, simd.load(values) - simd.splat(peak));
        (*values, total) = (weights.to_array(), total + weights);
    }
    total.sum()
}

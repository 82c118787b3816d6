//! The row-wise and element-wise steps between a transformer's matrix products.

use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Simd, exp, load_partial};
use crate::error::{check_len, count_rows};
use crate::{Cpu, Error, Result};

/// Values in a task. A single token's row is usually shorter, and stays on the calling thread.
const TASK_VALUES: usize = 1 << 14;

/// RMSNorm or LayerNorm over rows as wide as the weight.
#[derive(Debug, Clone)]
pub struct Norm {
    weight: Vec<f32>,
    /// Present for LayerNorm, which also subtracts the mean.
    bias: Option<Vec<f32>>,
    epsilon: f32,
}

impl Norm {
    /// Divides by the root mean square.
    pub fn rms(weight: Vec<f32>, epsilon: f32) -> Self {
        Self { weight, bias: None, epsilon }
    }

    /// Subtracts the mean and divides by the standard deviation.
    pub fn layer(weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Self> {
        check_len("the bias", bias.len(), 1, weight.len())?;
        Ok(Self { weight, bias: Some(bias), epsilon })
    }

    /// Normalizes each row in place.
    pub fn apply(&self, cpu: &Cpu, rows: &mut [f32]) -> Result<()> {
        let width = self.weight.len();
        count_rows("the input", rows.len(), width)?;
        cpu.pool.for_each_chunk(rows, TASK_VALUES.next_multiple_of(width), |_, rows| {
            dispatch!(cpu.kernels(), |simd| {
                for row in rows.chunks_exact_mut(width) {
                    self.apply_to_row(simd, row);
                }
            });
        });
        Ok(())
    }

    /// Adds `update` to the residual `stream`, then overwrites `update` with the normalized sum.
    pub fn apply_to_sum(&self, cpu: &Cpu, stream: &mut [f32], update: &mut [f32]) -> Result<()> {
        let width = self.weight.len();
        let rows = count_rows("the stream", stream.len(), width)?;
        check_len("the update", update.len(), rows, width)?;
        let task = TASK_VALUES.next_multiple_of(width);
        cpu.pool.map(stream.chunks_mut(task).zip(update.chunks_mut(task)), |(stream, update)| {
            dispatch!(cpu.kernels(), |simd| {
                for (sums, row) in stream.chunks_mut(width).zip(update.chunks_mut(width)) {
                    for (sum, value) in sums.iter_mut().zip(&mut *row) {
                        *sum += *value;
                        *value = *sum;
                    }
                    self.apply_to_row(simd, row);
                }
            });
        });
        Ok(())
    }

    #[inline(always)]
    fn apply_to_row<S: Simd>(&self, simd: S, row: &mut [f32]) {
        let width = row.len() as f32;
        let mean = if self.bias.is_some() { moments(simd, row, 0.0).0 / width } else { 0.0 };
        let inverse = 1.0 / (moments(simd, row, mean).1 / width + self.epsilon).sqrt();
        for (value, weight) in row.iter_mut().zip(&self.weight) {
            *value = (*value - mean) * inverse * weight;
        }
        for (value, bias) in row.iter_mut().zip(self.bias.as_deref().unwrap_or_default()) {
            *value += bias;
        }
    }
}

/// The sums of the distances from `centre` and of their squares.
#[inline(always)]
fn moments<S: Simd>(simd: S, values: &[f32], centre: f32) -> (f32, f32) {
    let (body, tail) = values.as_chunks();
    let mut sum = load_partial(simd, tail, centre) - simd.splat(centre);
    let mut squares = sum * sum;
    for values in body {
        let distance = simd.load(values) - simd.splat(centre);
        (sum, squares) = (sum + distance, distance.mul_add(distance, squares));
    }
    (sum.sum(), squares.sum())
}

/// Applies GELU, in its tanh form, in place.
pub fn gelu(cpu: &Cpu, values: &mut [f32]) {
    cpu.pool.for_each_chunk(values, TASK_VALUES, |_, values| {
        dispatch!(cpu.kernels(), |simd| {
            let (body, tail) = values.as_chunks_mut();
            for values in body {
                *values = gelu_lanes(simd, simd.load(values)).to_array();
            }
            let last = gelu_lanes(simd, load_partial(simd, tail, 0.0)).to_array();
            tail.copy_from_slice(&last[..tail.len()]);
        });
    });
}

#[inline(always)]
fn gelu_lanes<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    // (1 + tanh u) / 2 is the logistic function of 2u, and this is −2·√(2/π).
    const SLOPE: f32 = -std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    let power = x * (x * x).mul_add(simd.splat(SLOPE * 0.044715), simd.splat(SLOPE));
    x / (simd.splat(1.0) + exp(simd, power))
}

#[inline(always)]
pub(crate) fn silu_lanes<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    x / (simd.splat(1.0) + exp(simd, simd.splat(0.0) - x))
}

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

/// Rotary position embedding: turns element `i` of each head with element `i + head_size / 2`.
///
/// `turns` holds, for each token, `head_size / 2` cosines and then as many sines. `heads` has a
/// row per token with any number of heads.
pub fn rotate(cpu: &Cpu, heads: &mut [f32], turns: &[f32], head_size: usize) -> Result<()> {
    let tokens = count_rows("the table of turns", turns.len(), head_size)?;
    let per_token = heads.len().checked_div(turns.len()).unwrap_or(0).max(1) * head_size;
    check_len("the input", heads.len(), tokens, per_token)?;
    if head_size % 2 == 1 {
        return Err(Error::Shape(format!("rotation needs an even head size, not {head_size}")));
    }
    cpu.pool.for_each_chunk(heads, TASK_VALUES.next_multiple_of(per_token), |start, rows| {
        let turns = turns.chunks_exact(head_size).skip(start / per_token);
        dispatch!(cpu.kernels(), |_| {
            for (row, turns) in rows.chunks_exact_mut(per_token).zip(turns) {
                let (cosines, sines) = turns.split_at(head_size / 2);
                for head in row.chunks_exact_mut(head_size) {
                    let (xs, ys) = head.split_at_mut(head_size / 2);
                    for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cosines.iter().zip(sines))
                    {
                        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                    }
                }
            }
        });
    });
    Ok(())
}

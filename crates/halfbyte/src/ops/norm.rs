//! RMSNorm and LayerNorm.

use super::TASK_VALUES;
use super::backward::dot;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, Simd, load_partial};
use crate::error::{check_len, count_rows};
use crate::{Cpu, Result};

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

    /// Replaces the gradient of the normalized `input` with that of `input` itself.
    pub fn backward(&self, cpu: &Cpu, input: &[f32], gradient: &mut [f32]) -> Result<()> {
        let width = self.weight.len();
        let rows = count_rows("the input", input.len(), width)?;
        check_len("the gradient", gradient.len(), rows, width)?;
        cpu.pool.for_each_chunk(
            gradient,
            TASK_VALUES.next_multiple_of(width),
            |start, gradient| {
                dispatch!(cpu.kernels(), |simd| {
                    for (slopes, row) in
                        gradient.chunks_mut(width).zip(input[start..].chunks(width))
                    {
                        self.backward_of_row(simd, row, slopes);
                    }
                });
            },
        );
        Ok(())
    }

    #[inline(always)]
    fn backward_of_row<S: Simd>(&self, simd: S, row: &[f32], slopes: &mut [f32]) {
        let (width, (mean, inverse)) = (row.len() as f32, self.mean_and_inverse(simd, row));
        for (slope, weight) in slopes.iter_mut().zip(&self.weight) {
            *slope *= weight;
        }
        let total = moments(simd, slopes, 0.0).0;
        let along = (dot(simd, slopes, row) - mean * total) * inverse * inverse / width;
        let shift = if self.bias.is_some() { total / width } else { 0.0 };
        for (slope, value) in slopes.iter_mut().zip(row) {
            *slope = (*slope - shift - (value - mean) * along) * inverse;
        }
    }

    /// What is subtracted from a row, and what the rest is multiplied by.
    #[inline(always)]
    fn mean_and_inverse<S: Simd>(&self, simd: S, row: &[f32]) -> (f32, f32) {
        let width = row.len() as f32;
        let mean = if self.bias.is_some() { moments(simd, row, 0.0).0 / width } else { 0.0 };
        (mean, 1.0 / (moments(simd, row, mean).1 / width + self.epsilon).sqrt())
    }

    #[inline(always)]
    fn apply_to_row<S: Simd>(&self, simd: S, row: &mut [f32]) {
        let (mean, inverse) = self.mean_and_inverse(simd, row);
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

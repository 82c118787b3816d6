//! Gradients with respect to the inputs of the steps between products. Calibration weighs rounding
//! errors by them. The gradients of norms and convolutions are beside their forward steps.

mod attention;
mod delta_rule;

pub use attention::CausalAttention;

use super::{Activation, TASK_VALUES};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Simd, load_first, store_first};
use crate::error::check_len;
use crate::{Cpu, Result};

/// Replaces `gates` and `ups` with their gradients, given the gradient of the gated output.
pub fn gate_backward(
    cpu: &Cpu,
    activation: Activation,
    [gates, ups]: [&mut [f32]; 2],
    gradient: &[f32],
) -> Result<()> {
    check_len("the gate", gates.len(), 1, gradient.len())?;
    check_len("the up projection", ups.len(), 1, gradient.len())?;
    let inputs = gates.chunks_mut(TASK_VALUES).zip(ups.chunks_mut(TASK_VALUES));
    cpu.pool.map(inputs.zip(gradient.chunks(TASK_VALUES)), |((gates, ups), gradient)| {
        dispatch!(cpu.kernels(), |simd| {
            let inputs = gates.chunks_mut(LANES).zip(ups.chunks_mut(LANES));
            for ((gates, ups), gradient) in inputs.zip(gradient.chunks(LANES)) {
                let slopes =
                    slopes(simd, activation, load_first(simd, gates), load_first(simd, ups));
                store_first(slopes[0] * load_first(simd, gradient), gates);
                store_first(slopes[1] * load_first(simd, gradient), ups);
            }
        });
    });
    Ok(())
}

/// Central differences are good to four digits here, and serve every activation.
#[inline(always)]
fn slopes<S: Simd>(simd: S, activation: Activation, gate: S::F32, up: S::F32) -> [S::F32; 2] {
    let least = simd.splat(1.0 / 256.0);
    let (across, along) = (gate.abs().mul_add(least, least), up.abs().mul_add(least, least));
    let rises = [
        activation.gate(simd, gate + across, up) - activation.gate(simd, gate - across, up),
        activation.gate(simd, gate, up + along) - activation.gate(simd, gate, up - along),
    ];
    [rises[0] / (across + across), rises[1] / (along + along)]
}

#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        sum = load_first(simd, a).mul_add(load_first(simd, b), sum);
    }
    sum.sum()
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

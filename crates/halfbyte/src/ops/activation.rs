//! Activation functions, gating and soft capping.

use super::{Strided, TASK_VALUES};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd, exp, load_first, store_first};
use crate::error::count_rows;
use crate::{Cpu, Result};

/// The function on the gate of a [gated linear unit](https://arxiv.org/abs/2002.05202), whose
/// output is `activation(gate) × up`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    /// `x × sigmoid(x)`.
    Silu,
    /// GELU in its tanh form.
    GeluTanh,
    /// The logistic function.
    Sigmoid,
    /// The gate as it is.
    Identity,
    /// gpt-oss's unit: `gate × sigmoid(alpha × gate) × (up + 1)`, after clamping.
    ClampedSwiglu {
        /// The bound on the gate from above, and on `up` from both sides.
        limit: f32,
        /// The slope inside the sigmoid.
        alpha: f32,
    },
}

impl Activation {
    #[inline(always)]
    pub(crate) fn gate<S: Simd>(self, simd: S, gate: S::F32, up: S::F32) -> S::F32 {
        match self {
            Self::Silu => silu_lanes(simd, gate) * up,
            Self::GeluTanh => gelu_lanes(simd, gate) * up,
            Self::Sigmoid => times_sigmoid(simd, up, gate),
            Self::Identity => gate * up,
            Self::ClampedSwiglu { limit, alpha } => {
                // The limits come first, so that a NaN passes.
                let gate = simd.splat(limit).min(gate);
                let up = simd.splat(-limit).max(simd.splat(limit).min(up));
                times_sigmoid(simd, gate, gate * simd.splat(alpha)) * (up + simd.splat(1.0))
            }
        }
    }
}

/// Gates each row of `width` values in place with its row of `gates`.
pub fn gate(
    cpu: &Cpu,
    activation: Activation,
    gates: Strided,
    values: &mut [f32],
    width: usize,
) -> Result<()> {
    let tokens = count_rows("the input", values.len(), width)?;
    gates.check("the gate", tokens, width)?;
    cpu.pool.for_each_chunk(values, TASK_VALUES.next_multiple_of(width), |start, rows| {
        dispatch!(cpu.kernels(), |simd| {
            for (token, row) in (start / width..).zip(rows.chunks_mut(width)) {
                for (ups, gates) in row.chunks_mut(LANES).zip(gates.row(token, width).chunks(LANES))
                {
                    let gated =
                        activation.gate(simd, load_first(simd, gates), load_first(simd, ups));
                    store_first(gated, ups);
                }
            }
        });
    });
    Ok(())
}

/// Applies GELU, in its tanh form, in place.
pub fn gelu(cpu: &Cpu, values: &mut [f32]) {
    cpu.pool.for_each_chunk(values, TASK_VALUES, |_, values| {
        dispatch!(cpu.kernels(), |simd| {
            for values in values.chunks_mut(LANES) {
                store_first(gelu_lanes(simd, load_first(simd, values)), values);
            }
        });
    });
}

/// Replaces each `x` with `cap × tanh(x / cap)`, as [Gemma 2](https://arxiv.org/abs/2408.00118)
/// does with its logits.
pub fn softcap(cpu: &Cpu, values: &mut [f32], cap: f32) {
    cpu.pool.for_each_chunk(values, TASK_VALUES, |_, values| {
        dispatch!(cpu.kernels(), |simd| {
            for values in values.chunks_mut(LANES) {
                let scaled = load_first(simd, values) * simd.splat(cap.recip());
                store_first(tanh_lanes(simd, scaled) * simd.splat(cap), values);
            }
        });
    });
}

/// `factor × sigmoid(x)`
#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, factor: S::F32, x: S::F32) -> S::F32 {
    factor / (simd.splat(1.0) + exp(simd, simd.splat(0.0) - x))
}

#[inline(always)]
pub(super) fn silu_lanes<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    times_sigmoid(simd, x, x)
}

#[inline(always)]
fn gelu_lanes<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    // (1 + tanh u) / 2 is the logistic function of 2u, and this is −2·√(2/π).
    const SLOPE: f32 = -std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    let power = x * (x * x).mul_add(simd.splat(SLOPE * 0.044715), simd.splat(SLOPE));
    x / (simd.splat(1.0) + exp(simd, power))
}

#[inline(always)]
fn tanh_lanes<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    let power = exp(simd, x + x);
    let far = [power - simd.splat(1.0), power + simd.splat(1.0)];
    // Near zero that difference cancels, and Lambert's continued fraction takes over.
    let square = x * x;
    let near = [
        (square + simd.splat(105.0)).mul_add(square, simd.splat(945.0)) * x,
        square.mul_add(simd.splat(15.0), simd.splat(420.0)).mul_add(square, simd.splat(945.0)),
    ];
    let is_near = square.less_than(simd.splat(0.5));
    let numerator = is_near.select(near[0].to_bits(), far[0].to_bits());
    let denominator = is_near.select(near[1].to_bits(), far[1].to_bits());
    numerator.as_floats() / denominator.as_floats()
}

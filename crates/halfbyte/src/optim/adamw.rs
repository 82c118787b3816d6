//! AdamW, by Loshchilov and Hutter, with both moments in `f32`.
//!
//! <https://arxiv.org/abs/1711.05101>

use super::momentum::{DEFAULT_BLOCK, flush};
use super::span::Buffers;
use super::{
    Outcome, Parameter, Shape, StateMut, StateSizes, bias_correction, check_decay, check_epsilon,
    check_rate,
};
use crate::cpu::dispatch;
use crate::{Cpu, Result};

/// AdamW's settings. The defaults are those that go with Muon.
///
/// ```
/// # use halfbyte::optim::{AdamW, Shape, State};
/// assert_eq!(State::new(AdamW::default(), Shape::Vector(100))?.variance.len(), 100);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the momentum, and that of the squared gradients.
    pub betas: (f64, f64),
    /// Added to the variance's root.
    pub eps: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// Decides the stochastic rounding of 16-bit weights.
    pub seed: u64,
}

impl Default for AdamW {
    fn default() -> Self {
        Self { lr: 3e-4, betas: (0.9, 0.95), eps: 1e-10, weight_decay: 0.0, seed: 0 }
    }
}

impl AdamW {
    pub(super) fn check(&self) -> Result<()> {
        check_rate("lr", self.lr)?;
        check_decay("betas[0]", self.betas.0)?;
        check_decay("betas[1]", self.betas.1)?;
        check_epsilon(self.eps)?;
        check_rate("weight_decay", self.weight_decay)
    }

    pub(super) fn state_sizes(shape: Shape) -> StateSizes {
        StateSizes { momentum: shape.len(), variance: shape.len(), ..StateSizes::default() }
    }

    pub(super) fn step(
        &self,
        cpu: &Cpu,
        parameter: Parameter,
        number: u64,
        state: &mut StateMut,
    ) -> Outcome {
        let parameter =
            parameter.prepare(DEFAULT_BLOCK, self.lr * self.weight_decay, self.seed, number);
        if !parameter.has_usable_gradient(cpu) {
            return Outcome::BadGradient;
        }
        let ((beta1, beta2), cuts) = (self.betas, parameter.cuts);
        let correction = bias_correction(beta2, number).sqrt();
        let [keep1, gain1, keep2, gain2, unscale, rate] = [
            beta1,
            1.0 - beta1,
            beta2,
            1.0 - beta2,
            parameter.gradient_scale.recip(),
            self.lr * correction / bias_correction(beta1, number),
        ]
        .map(|x| x as f32);
        // Below this root the variance has underflowed, and no longer bounds the momentum.
        let eps = ((self.eps * correction) as f32).max(f32::MIN_POSITIVE.sqrt());

        let moments =
            state.momentum.chunks_mut(cuts.task).zip(state.variance.chunks_mut(cuts.task));
        cpu.pool.map(cuts.tasks().zip(moments), |(task, (momentum, variance))| {
            let mut buffers = Buffers::new(cuts);
            let moments = momentum.chunks_mut(cuts.span).zip(variance.chunks_mut(cuts.span));
            dispatch!(cpu.kernels(), |simd| {
                for (span, (momentum, variance)) in cuts.spans(task).zip(moments) {
                    let [gradient, update] = buffers.get(span.len());
                    let gradient = parameter.gradient.read(simd, span.clone(), gradient);
                    for (((m, v), u), g) in
                        momentum.iter_mut().zip(variance).zip(&mut *update).zip(gradient)
                    {
                        let g = g * unscale;
                        (*m, *v) = (flush(keep1 * *m + gain1 * g), keep2 * *v + gain2 * g * g);
                        *u = *m / (v.sqrt() + eps) * rate;
                    }
                    parameter.weights.descend(simd, span, update);
                }
            });
        });
        Outcome::Stepped
    }
}

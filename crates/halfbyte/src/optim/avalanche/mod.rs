//! Avalanche4Bit, by OpenBlade: Adafactor's factored second moment, with momentum in four bits.
//!
//! Adafactor: Shazeer and Stern, <https://arxiv.org/abs/1804.04235>

mod factors;
mod fused;
mod matrix;
mod staged;
mod statistics;
mod vector;

use self::matrix::Stack;
use super::gradient::Gradient;
use super::momentum::Momentum;
use super::noise::Noise;
use super::parameter::Prepared;
use super::span::Cuts;
use super::weights::Weights;
use super::{
    Outcome, Parameter, Shape, StateMut, StateSizes, bias_correction, check_decay, check_epsilon,
    check_rate, require,
};
use crate::cpu::simd::Simd;
use crate::{Cpu, Result};
use std::ops::Range;

const MAX_BLOCK: usize = 1 << 16;

/// Which equations a step follows.
///
/// ```
/// # use halfbyte::optim::{Avalanche, Rule};
/// let mut method = Avalanche::default();
/// assert_eq!(method.rule, Rule::Corrected);
/// method.rule = Rule::Original;
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// Adam's momentum and Adafactor's variance. The momentum is divided by the root of its
    /// column's variance before it is rounded, so an outlier column cannot drown its neighbours.
    #[default]
    Corrected,
    /// The published equations, whose first steps are too large and whose steps grow with a spike.
    Original,
}

/// Avalanche4Bit's settings. The rate and the decay mean what they do in AdamW.
///
/// ```
/// # use halfbyte::optim::{Avalanche, Shape, State};
/// let mut method = Avalanche::default();
/// method.lr = 1e-4;
/// assert!(State::new(method, Shape::matrix(1000, 1000))?.bytes() < 640_000);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Avalanche {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the momentum, of which 0 keeps none, and that of the squared gradients.
    pub betas: (f64, f64),
    /// The floor on the variance. It is also added to the variance's root.
    pub eps: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// Keeps what rounding leaves of the momentum, in two more bytes a value.
    pub lossless: bool,
    /// Rounds the momentum stochastically. Rounded to nearest, small momentum never decays.
    pub stochastic_rounding: bool,
    /// The values that share a scale: an even number, and fastest if it divides by 16.
    pub block_size: usize,
    /// Which equations to follow.
    pub rule: Rule,
    /// Decides all stochastic rounding.
    pub seed: u64,
}

impl Default for Avalanche {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            betas: (0.9, 0.999),
            eps: 1e-30,
            weight_decay: 0.01,
            lossless: false,
            stochastic_rounding: true,
            block_size: 32,
            rule: Rule::Corrected,
            seed: 0,
        }
    }
}

impl Avalanche {
    pub(super) fn check(&self) -> Result<()> {
        let block = self.block_size;
        check_rate("lr", self.lr)?;
        check_decay("betas[0]", self.betas.0)?;
        check_decay("betas[1]", self.betas.1)?;
        check_epsilon(self.eps)?;
        check_rate("weight_decay", self.weight_decay)?;
        let is_block = (2..=MAX_BLOCK).contains(&block) && block.is_multiple_of(2);
        require(is_block, "block_size", block, "even and from 2 to 65536")
    }

    pub(super) fn state_sizes(&self, shape: Shape) -> StateSizes {
        let remembered = if self.betas.0 > 0.0 { shape.len() } else { 0 };
        let sizes = Momentum::sizes(remembered, self.block_size, self.lossless);
        match shape {
            Shape::Vector(variance) => StateSizes { variance, ..sizes },
            Shape::Matrices { count, rows, columns } => {
                StateSizes { rows: count * rows, columns: count * columns, ..sizes }
            }
        }
    }

    pub(super) fn step(
        &self,
        cpu: &Cpu,
        parameter: Parameter,
        number: u64,
        state: &mut StateMut,
    ) -> Outcome {
        let (shape, block) = (parameter.shape, self.block_size);
        let parameter = parameter.prepare(block, self.lr * self.weight_decay, self.seed, number);
        if matches!(shape, Shape::Vector(_)) && !parameter.has_usable_gradient(cpu) {
            return Outcome::BadGradient;
        }
        let Prepared { cuts, gradient, gradient_scale, weights, momentum_noise } = parameter;
        let terms = Terms::new(self, number, gradient_scale);
        let noise = self.stochastic_rounding.then_some(momentum_noise);
        let step = Step { cpu, settings: self, terms, cuts, gradient, weights, noise };
        let StateMut { codes, scales, residual, rows, columns, variance, .. } = state;
        let momentum = Momentum { block, codes, scales, residual };
        match shape {
            Shape::Vector(_) => vector::step(&step, momentum, variance),
            Shape::Matrices { rows: height, columns: width, .. } => {
                matrix::step(&step, momentum, Stack { height, width, rows, columns })
            }
        }
    }
}

/// What the vector and matrix forms of a step share.
struct Step<'a> {
    cpu: &'a Cpu,
    settings: &'a Avalanche,
    terms: Terms,
    cuts: Cuts,
    gradient: Gradient<'a>,
    weights: Weights<'a>,
    noise: Option<Noise>,
}

impl Step<'_> {
    /// Whether momentum is stored relative to its row too. Where a block can span rows, a loud row
    /// would otherwise drown a quiet one.
    fn scales_rows(&self, width: usize) -> bool {
        self.settings.rule == Rule::Corrected && !width.is_multiple_of(self.settings.block_size)
    }

    /// Stores a span's new momentum at `start` of its task's part, and moves its weights.
    #[inline(always)]
    fn finish<S: Simd>(
        &self,
        simd: S,
        momentum: &mut Momentum,
        start: usize,
        span: Range<usize>,
        stored: &mut [f32],
        update: &[f32],
    ) {
        stored[span.len()..].fill(0.0);
        let noise = self.noise.map(|noise| noise.at(span.start));
        momentum.encode(simd, start, stored, noise, self.weights.lookahead.skip(span.start));
        self.weights.descend(simd, span.clone(), &update[..span.len()]);
    }
}

/// The constants of one step.
#[derive(Debug, Clone, Copy)]
struct Terms {
    /// The old momentum's share of the new.
    keep: f32,
    /// The raw gradient's share of the new momentum.
    gain: f32,
    /// The old and the fresh statistics' shares of the new.
    variance_shares: (f32, f32),
    gradient_scale: f64,
    momentum_correction: f64,
    variance_correction: f64,
    /// The reciprocal of the floor on the variance's root.
    ceiling: f32,
    /// `eps`, or zero where adding it to that floor would change nothing.
    eps: f32,
}

impl Terms {
    fn new(settings: &Avalanche, number: u64, gradient_scale: f64) -> Self {
        let Avalanche { betas: (beta1, beta2), eps, rule, .. } = *settings;
        let gain = if rule == Rule::Original && number == 1 { 1.0 } else { 1.0 - beta1 };
        Self {
            keep: beta1 as f32,
            gain: (gain / gradient_scale) as f32,
            variance_shares: (beta2 as f32, (1.0 - beta2) as f32),
            gradient_scale,
            momentum_correction: bias_correction(beta1, number),
            variance_correction: bias_correction(beta2, number),
            ceiling: root(eps as f32).recip(),
            eps: if eps.sqrt() < f64::from(f32::EPSILON) / 4.0 { 0.0 } else { eps as f32 },
        }
    }

    #[inline(always)]
    fn average(&self, old: f32, fresh: f32) -> f32 {
        self.variance_shares.0 * old + self.variance_shares.1 * fresh
    }

    /// 1/(x + eps), given 1/x.
    #[inline(always)]
    fn add_eps(&self, inverse: f32) -> f32 {
        inverse / (1.0 + self.eps * inverse)
    }
}

/// A square root that is safe to divide by.
#[inline(always)]
fn root(variance: f32) -> f32 {
    if variance > f32::MIN_POSITIVE { variance } else { f32::MIN_POSITIVE }.sqrt()
}

#[inline(always)]
fn row_unit(scales_rows: bool, variance: f32) -> f32 {
    if scales_rows { root(variance) } else { 1.0 }
}

//! Muon, by Keller Jordan and others: momentum whose singular values are evened out.
//!
//! <https://kellerjordan.github.io/posts/muon/>

mod buffer;
mod low_rank;
mod newton_schulz;
mod outliers;

pub(super) use newton_schulz::Workspaces;
pub use newton_schulz::{Coefficients, newton_schulz};

use super::momentum::{DEFAULT_BLOCK, flush};
use super::parameter::Prepared;
use super::span::{Buffers, Cuts, pieces};
use super::{Outcome, Parameter, Shape, StateMut, StateSizes, check_decay, check_rate, require};
use crate::cpu::dispatch;
use crate::dense::panels::Region;
use crate::{Cpu, Error, Result};
use buffer::Buffer;
use newton_schulz::{Workspace, check_steps, energy};
use outliers::Packed;

/// The factor on an orthogonalized matrix.
///
/// ```
/// # use halfbyte::optim::{Method, Muon, RateAdjustment};
/// let mut method = Muon::default();
/// (method.adjust_lr, method.lr) = (RateAdjustment::MatchRmsAdamw, 3e-4);
/// Method::from(method).check()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RateAdjustment {
    /// √max(1, outputs / inputs). The rate is then the step's spectral norm, about 0.02.
    #[default]
    Original,
    /// 0.2·√max(outputs, inputs), so that a rate tuned for AdamW carries over.
    MatchRmsAdamw,
}

/// Muon's settings. It suits hidden layers' matrices, but not embeddings or heads.
///
/// ```
/// # use halfbyte::optim::{Muon, Shape, State};
/// let mut method = Muon::default();
/// method.momentum_bits = 4;
/// assert_eq!(State::new(method, Shape::matrix(64, 64))?.codes.len(), 2048);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Muon {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the momentum.
    pub momentum: f64,
    /// Mixes the gradient into the direction once more.
    pub nesterov: bool,
    /// The number of Newton-Schulz steps.
    pub ns_steps: usize,
    /// Their polynomials.
    pub coefficients: Coefficients,
    /// How the step depends on the matrix's shape.
    pub adjust_lr: RateAdjustment,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// 32, 8 or 4.
    pub momentum_bits: u32,
    /// Keeps outliers from drowning the rest of low-bit momentum, which pretrained models need.
    /// The state then has `columns` and, at 4 bits, two factors beside `codes` and `scales`.
    pub outlier_aware: bool,
    /// Whether the matrices have a row per input, as in GPT-2's `Conv1D`.
    pub transposed: bool,
    /// The outputs of each fused projection, such as q, k and v, to orthogonalize on its own.
    pub split: Vec<usize>,
    /// Gives a split matrix's step the Frobenius norm that it would have had whole.
    pub match_joint_norm: bool,
    /// Decides the stochastic rounding of 16-bit weights.
    pub seed: u64,
}

impl Default for Muon {
    fn default() -> Self {
        Self {
            lr: 0.02,
            momentum: 0.95,
            nesterov: true,
            ns_steps: 5,
            coefficients: Coefficients::Jordan,
            adjust_lr: RateAdjustment::Original,
            weight_decay: 0.0,
            momentum_bits: 32,
            outlier_aware: false,
            transposed: false,
            split: Vec::new(),
            match_joint_norm: true,
            seed: 0,
        }
    }
}

impl Muon {
    pub(super) fn check(&self) -> Result<()> {
        check_rate("lr", self.lr)?;
        check_decay("momentum", self.momentum)?;
        check_steps("ns_steps", self.ns_steps)?;
        check_rate("weight_decay", self.weight_decay)?;
        require(
            [32, 8, 4].contains(&self.momentum_bits),
            "momentum_bits",
            self.momentum_bits,
            "32, 8 or 4",
        )
    }

    pub(super) fn state_sizes(&self, shape: Shape) -> Result<StateSizes> {
        let Shape::Matrices { count, rows, columns } = shape else {
            return Err(Error::Shape("Muon needs a matrix; give vectors to another rule".into()));
        };
        let split = &self.split;
        let outputs = if self.transposed { columns } else { rows };
        let total = split.iter().try_fold(0usize, |total, &size| total.checked_add(size));
        if !split.is_empty() && (total != Some(outputs) || split.contains(&0)) {
            return Err(Error::Shape(format!(
                "parts of {split:?} do not make up {outputs} outputs"
            )));
        }
        let plain = Buffer::sizes(self.momentum_bits, count, rows * columns);
        Ok(match self.outlier_aware {
            true => Packed::sizes(plain, self.momentum_bits, [count, rows, columns]),
            false => plain,
        })
    }

    pub(super) fn step(
        &self,
        cpu: &Cpu,
        parameter: Parameter,
        number: u64,
        state: &mut StateMut,
        workspaces: &Workspaces,
    ) -> Outcome {
        let Shape::Matrices { count, rows, columns } = parameter.shape else {
            return Outcome::Stepped;
        };
        let parameter =
            parameter.prepare(DEFAULT_BLOCK, self.lr * self.weight_decay, self.seed, number);
        if !parameter.has_usable_gradient(cpu) {
            return Outcome::BadGradient;
        }
        let len = rows * columns;
        let matrices = (0..).step_by(len).zip(Packed::split(self.momentum_bits, state, count, len));
        workspaces.for_each(cpu, matrices, |work, (offset, mut momentum)| {
            work.direction.resize(len);
            let Workspace { direction, iteration, unpacked } = work;
            if momentum.columns.is_empty() {
                self.advance(cpu, &parameter, offset, momentum.residual, direction);
            } else {
                momentum.decode(cpu, len, unpacked, &mut iteration.y);
                self.advance(
                    cpu,
                    &parameter,
                    offset,
                    Buffer::Floats(&mut unpacked.momentum),
                    direction,
                );
                momentum.encode(cpu, unpacked, &mut iteration.y);
            }
            let rate =
                (self.lr * self.orthogonalize(cpu, work, Region::whole(rows, columns))) as f32;
            cpu.pool.for_each_chunk(&mut work.direction, parameter.cuts.task, |start, update| {
                dispatch!(cpu.kernels(), |simd| {
                    update.iter_mut().for_each(|value| *value *= rate);
                    let start = offset + start;
                    for span in pieces(start..start + update.len(), parameter.cuts.span) {
                        parameter.weights.descend(
                            simd,
                            span.clone(),
                            &update[span.start - start..span.end - start],
                        );
                    }
                });
            });
        });
        Outcome::Stepped
    }

    /// Moves the momentum of the matrix at `offset` on, and sets `direction`.
    fn advance(
        &self,
        cpu: &Cpu,
        parameter: &Prepared,
        offset: usize,
        momentum: Buffer,
        direction: &mut [f32],
    ) {
        let cuts = Cuts::new(direction.len(), DEFAULT_BLOCK);
        let keep = self.momentum as f32;
        let gain = ((1.0 - self.momentum) / parameter.gradient_scale) as f32;
        let tasks =
            cuts.tasks().zip(momentum.split(cuts.task)).zip(direction.chunks_mut(cuts.task));
        cpu.pool.map(tasks, |((task, mut momentum), direction)| {
            let mut buffers = Buffers::new(cuts);
            dispatch!(cpu.kernels(), |simd| {
                for (span, direction) in
                    cuts.spans(task.clone()).zip(direction.chunks_mut(cuts.span))
                {
                    let [gradient, room] = buffers.get(cuts.padded(span.len()));
                    let (from, to) = (offset + span.start, offset + span.end);
                    let gradient =
                        parameter.gradient.read(simd, from..to, &mut gradient[..to - from]);
                    let ahead = parameter.gradient.lookahead(to);
                    momentum.modify(
                        simd,
                        span.start - task.start,
                        room,
                        ahead,
                        #[inline(always)]
                        |momentum| {
                            let (momentum, padding) = momentum.split_at_mut(gradient.len());
                            for ((b, d), g) in momentum.iter_mut().zip(direction).zip(gradient) {
                                *b = flush(keep * *b + gain * g);
                                *d = if self.nesterov { keep * *b + gain * g } else { *b };
                            }
                            padding.fill(0.0);
                        },
                    );
                }
            });
        });
    }

    /// Turns the workspace's direction into the update, but for a factor that it returns.
    fn orthogonalize(&self, cpu: &Cpu, work: &mut Workspace, whole: Region) -> f64 {
        let Workspace { direction, iteration, .. } = work;
        let mut joint = None;
        if self.split.len() > 1 && self.match_joint_norm {
            iteration.run(cpu, direction, whole, self.ns_steps, self.coefficients);
            joint = Some(self.adjustment(whole) * energy(cpu, iteration.y.values()).sqrt());
        }
        for part in self.parts(whole) {
            iteration.run(cpu, direction, part, self.ns_steps, self.coefficients);
            dispatch!(cpu.kernels(), |simd| iteration.y.write(
                simd,
                direction,
                part,
                self.adjustment(part) as f32
            ));
        }
        joint.map_or(1.0, |joint| joint / energy(cpu, direction).sqrt().max(1e-30))
    }

    fn parts(&self, whole: Region) -> Vec<Region> {
        if self.split.is_empty() {
            return vec![whole];
        }
        let mut end = 0;
        let part = |&size: &usize| {
            let first = end;
            end += size;
            match self.transposed {
                true => Region { start: first, columns: size, ..whole },
                false => Region { start: first * whole.stride, rows: size, ..whole },
            }
        };
        self.split.iter().map(part).collect()
    }

    fn adjustment(&self, region: Region) -> f64 {
        let (rows, columns) = (region.rows as f64, region.columns as f64);
        match self.adjust_lr {
            RateAdjustment::Original if self.transposed => (columns / rows).max(1.0).sqrt(),
            RateAdjustment::Original => (rows / columns).max(1.0).sqrt(),
            RateAdjustment::MatchRmsAdamw => 0.2 * rows.max(columns).sqrt(),
        }
    }
}

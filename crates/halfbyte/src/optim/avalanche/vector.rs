//! The step of a vector, which has a variance for every value.

use super::{Rule, Step, root};
use crate::cpu::dispatch;
use crate::cpu::simd::Number;
use crate::optim::Outcome;
use crate::optim::momentum::Momentum;
use crate::optim::span::Buffers;

pub(super) fn step(step: &Step, mut momentum: Momentum, variance: &mut [f32]) -> Outcome {
    let &Step { cpu, cuts, terms, settings, .. } = step;
    let unscale = terms.gradient_scale.recip() as f32;
    let correction = terms.variance_correction.sqrt() as f32;
    let rate = (settings.lr / terms.momentum_correction) as f32;
    let is_scaled = settings.rule == Rule::Corrected;

    let tasks = cuts.tasks().zip(momentum.split(cuts)).zip(variance.chunks_mut(cuts.task));
    cpu.pool.map(tasks, |((task, mut momentum), variance)| {
        let mut buffers = Buffers::new(cuts);
        dispatch!(cpu.kernels(), |simd| {
            for (span, variance) in cuts.spans(task.clone()).zip(variance.chunks_mut(cuts.span)) {
                let start = span.start - task.start;
                let len = span.len();
                let [gradient, stored, update] = buffers.get(cuts.padded(len));
                let gradient = step.gradient.read(simd, span.clone(), &mut gradient[..len]);
                momentum.decode(simd, start, stored, step.gradient.lookahead(span.end));
                for ((&g, v), (stored, update)) in
                    gradient.iter().zip(variance).zip(stored.iter_mut().zip(&mut *update))
                {
                    let old_unit = if is_scaled { root(*v) } else { 1.0 };
                    let m = terms.keep * old_unit * *stored + terms.gain * g;
                    *v = terms.average(*v, (g * unscale) * (g * unscale));
                    let inverse = 1.0 / root(*v);
                    *update =
                        m * terms.add_eps((inverse * correction).at_most(terms.ceiling)) * rate;
                    *stored = if is_scaled { m * inverse } else { m };
                }
                step.finish(simd, &mut momentum, start, span, stored, update);
            }
        });
    });
    Outcome::Stepped
}

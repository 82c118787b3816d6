//! A product's inputs on the sample, and how its weights can make up for their errors.
//!
//! To aim a layer at the original model's output, and not at its own on inputs that have drifted,
//! follows GPTAQ (<https://arxiv.org/abs/2504.02692>) and Qronos (<https://arxiv.org/abs/2505.11695>).

use crate::Result;
use crate::checkpoint::Values;
use crate::decoder::explain;
use halfbyte::Cpu;
use halfbyte::calibrate::{Feedback, Moments, Regression, RoughMatrix};
use std::borrow::Cow;
use std::ops::Range;

/// One token in so many, at the sample's end, judges what the others suggest.
const HELD_OUT: usize = 8;
/// To follow the original all the way would fit the sample's kind of text.
const STRENGTH: f32 = 0.5;
const CHUNK_TOKENS: usize = 2048;

/// The first of the sample's tokens that are held out.
pub(super) fn first_held_out(tokens: usize) -> usize {
    tokens - tokens / HELD_OUT
}

/// All have a row per token.
pub(super) struct Inputs<'a> {
    /// What the weights multiply.
    pub(super) values: Cow<'a, [f32]>,
    pub(super) columns: usize,
    /// What they should have been, less what they are. Empty if that is not known.
    pub(super) drift: Vec<f32>,
    /// The same for the stream that the product adds to.
    pub(super) stream_drift: Vec<f32>,
    pub(super) first_held_out: usize,
    /// The global scale under W4A4.
    pub(super) scale: Option<f32>,
}

impl<'a> Inputs<'a> {
    pub(super) fn new(values: &'a [f32], columns: usize) -> Self {
        Self {
            values: values.into(),
            columns,
            drift: vec![],
            stream_drift: vec![],
            first_held_out: first_held_out(values.len() / columns),
            scale: None,
        }
    }

    pub(super) fn tokens(&self) -> usize {
        self.values.len() / self.columns
    }

    /// Aims at the `original` model's inputs.
    pub(super) fn follow(&mut self, mut original: Vec<f32>, stream_drift: Vec<f32>) {
        original.iter_mut().zip(&*self.values).for_each(|(original, value)| *original -= value);
        self.drift = original;
        self.stream_drift = stream_drift;
    }

    pub(super) fn moments(&self, cpu: &Cpu, factors: &[f32]) -> Result<Moments> {
        let mut moments = Moments::new(self.columns)?;
        moments.add_weighted(cpu, &self.values, factors).map_err(explain)?;
        Ok(moments)
    }

    /// The moments under the tokens' `factors`. Those are cleared if the held-out tokens, which
    /// count by them too, are better served without.
    pub(super) fn judged_moments(&self, cpu: &Cpu, factors: &mut Vec<f32>) -> Result<Moments> {
        let (training, held_out) = self.values.split_at(self.first_held_out * self.columns);
        if factors.is_empty() || held_out.is_empty() {
            return self.moments(cpu, factors);
        }
        let (training_factors, held_out_factors) = factors.split_at(self.first_held_out);
        let rows = held_out.chunks(self.columns).zip(held_out_factors);
        let samples =
            Vec::from_iter(rows.flat_map(|(row, factor)| row.iter().map(move |x| x * factor)));
        let try_out = |factors: &[f32]| {
            let mut moments = Moments::new(self.columns)?;
            moments.add_weighted(cpu, training, factors).map_err(explain)?;
            let loss = Feedback::new(cpu, &moments, None)?.remaining_loss(cpu, &samples)?;
            Result::Ok((moments, loss))
        };
        let plain_loss = try_out(&[])?.1;
        let (mut moments, loss) = try_out(training_factors)?;
        if loss > plain_loss {
            factors.clear();
            return self.moments(cpu, &[]);
        }
        moments.add_weighted(cpu, held_out, held_out_factors).map_err(explain)?;
        Ok(moments)
    }

    /// The weights, moved to make up for the drifts if that helps. `group_max` is the largest
    /// magnitude among the matrices that share a scale, or zero.
    pub(super) fn refit(
        &self,
        cpu: &Cpu,
        weights: Values,
        factors: &[f32],
        feedback: &Feedback,
        group_max: f32,
    ) -> Result<Values> {
        let Some(mut moved) = self.compensate(cpu, &weights, factors, feedback)? else {
            return Ok(weights);
        };
        // A larger weight would change the scale that the group shares.
        if group_max > 0.0 {
            moved.iter_mut().for_each(|weight| *weight = weight.clamp(-group_max, group_max));
        }
        Ok(weights.in_own_type(moved))
    }

    /// Weights that make up for the drifts, if they do so on the held-out tokens too.
    fn compensate(
        &self,
        cpu: &Cpu,
        weights: &Values,
        factors: &[f32],
        feedback: &Feedback,
    ) -> Result<Option<Vec<f32>>> {
        if self.drift.is_empty() || self.first_held_out == self.tokens() {
            return Ok(None);
        }
        let mut weights = weights.floats().to_f32();
        let columns = self.columns;
        let outputs = weights.len() / columns;
        let rough = RoughMatrix::new(cpu, &weights, columns)?;
        let wanted = |tokens: &Range<usize>| {
            let mut changes = rough.multiply(cpu, rows(&self.drift, columns, tokens))?;
            changes
                .iter_mut()
                .zip(rows(&self.stream_drift, outputs, tokens))
                .for_each(|(change, drift)| *change += drift);
            Result::Ok(changes)
        };
        let mut regression = Regression::new(columns, outputs)?;
        for tokens in chunks(0..self.first_held_out) {
            regression.add(
                cpu,
                rows(&self.values, columns, &tokens),
                &wanted(&tokens)?,
                rows(factors, 1, &tokens),
            )?;
        }
        let changes = regression.solve(cpu, feedback)?;

        let change = RoughMatrix::new(cpu, &changes, columns)?;
        let (mut along, mut power) = (0.0, 0.0);
        for tokens in chunks(self.first_held_out..self.tokens()) {
            let found = change.multiply(cpu, rows(&self.values, columns, &tokens))?;
            let wanted = wanted(&tokens)?;
            for (token, (found, wanted)) in
                tokens.zip(found.chunks(outputs).zip(wanted.chunks(outputs)))
            {
                let weight = f64::from(factors.get(token).map_or(1.0, |factor| factor * factor));
                along += weight * dot(found, wanted);
                power += weight * dot(found, found);
            }
        }
        let best_step = (along / power) as f32;
        if !(best_step.is_finite() && best_step > 0.0) {
            return Ok(None);
        }
        let step = STRENGTH * best_step.min(1.0);
        weights.iter_mut().zip(changes).for_each(|(weight, change)| *weight += step * change);
        Ok(Some(weights))
    }
}

fn chunks(tokens: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    tokens
        .clone()
        .step_by(CHUNK_TOKENS)
        .map(move |start| start..tokens.end.min(start + CHUNK_TOKENS))
}

/// None, of an empty matrix.
fn rows<'a>(matrix: &'a [f32], width: usize, wanted: &Range<usize>) -> &'a [f32] {
    matrix.get(wanted.start * width..wanted.end * width).unwrap_or_default()
}

/// Sums in several lanes, which lets it vectorize.
pub(super) fn dot(a: &[f32], b: &[f32]) -> f64 {
    const LANES: usize = 8;
    let ((a, a_rest), (b, b_rest), mut sums) =
        (a.as_chunks::<LANES>(), b.as_chunks::<LANES>(), [0.0; LANES]);
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).map(f64::from).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two kinds of token, each of which lies in a plane of its own. The factors favor the first
    /// kind among the training tokens.
    fn keeps_factors(held_out_kind: usize) -> bool {
        const COLUMNS: usize = 16;
        const TOKENS: usize = 4096;
        let cpu = Cpu::from_env(None).unwrap();
        let mut rng = fastrand::Rng::with_seed(0);
        let mut draw = |len| Vec::from_iter((0..len).map(|_| rng.f32() - 0.5));
        let planes = [draw(COLUMNS * COLUMNS / 2), draw(COLUMNS * COLUMNS / 2)];
        let (mut values, mut factors) = (Vec::new(), Vec::new());
        for token in 0..TOKENS {
            let kind = if token < first_held_out(TOKENS) { token % 2 } else { held_out_kind };
            let place = draw(COLUMNS / 2);
            values.extend(planes[kind].chunks(COLUMNS / 2).map(|axis| dot(axis, &place) as f32));
            factors.push([1.4, 0.1][kind]);
        }
        let moments = Inputs::new(&values, COLUMNS).judged_moments(&cpu, &mut factors).unwrap();
        assert_eq!(moments.tokens(), TOKENS);
        !factors.is_empty()
    }

    #[test]
    fn token_weights_give_way_where_held_out_tokens_disagree() {
        assert_eq!([0, 1].map(keeps_factors), [true, false]);
    }
}

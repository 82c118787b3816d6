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
const FOLLOWING_STRENGTH: f32 = 0.5;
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
    /// The share of the best compensation that is made.
    pub(super) strength: f32,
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
            strength: 1.0,
            first_held_out: first_held_out(values.len() / columns),
            scale: None,
        }
    }

    pub(super) fn tokens(&self) -> usize {
        self.values.len() / self.columns
    }

    /// Aims at the `original` model's inputs.
    pub(super) fn follow(&mut self, mut original: Vec<f32>, stream_drift: Vec<f32>) {
        original.iter_mut().zip(&*self.values).for_each(|(original, own)| *original -= own);
        self.drift = original;
        self.stream_drift = stream_drift;
        self.strength = FOLLOWING_STRENGTH;
    }

    pub(super) fn moments(&self, cpu: &Cpu, factors: &[f32]) -> Result<Moments> {
        let mut moments = Moments::new(self.columns)?;
        moments.add_weighted(cpu, &self.values, factors).map_err(explain)?;
        Ok(moments)
    }

    /// Weights that make up for the drifts, if they do so on the held-out tokens too.
    pub(super) fn compensate(
        &self,
        cpu: &Cpu,
        weights: &Values,
        factors: &[f32],
        feedback: &Feedback,
    ) -> Result<Option<Vec<f32>>> {
        if self.drift.is_empty() || self.first_held_out == self.tokens() {
            return Ok(None);
        }
        let (mut weights, columns) = (weights.floats().to_f32(), self.columns);
        let (outputs, rough) = (weights.len() / columns, RoughMatrix::new(cpu, &weights, columns)?);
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
            let (found, wanted) =
                (change.multiply(cpu, rows(&self.values, columns, &tokens))?, wanted(&tokens)?);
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
        let step = self.strength * best_step.min(1.0);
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

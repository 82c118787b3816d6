//! The gradient with which the backward pass starts.

use super::Listener;
use crate::Result;
use crate::decoder::product::overflow;
use crate::decoder::rows::{add, scale};
use crate::decoder::{Loader, Logits, Table};
use fastrand::Rng;
use halfbyte::linear::Scratch;
use halfbyte::ops::{softcap, softmax};
use std::collections::BTreeMap;

const PAIRS: usize = 8;
/// Tokens whose logits are held at once.
const CHUNK_TOKENS: usize = 128;
/// A draw first finds its run of so many probabilities.
const RUN: usize = 256;

/// What the gradients are of: a weighted sum of logits.
#[derive(Clone, Copy)]
pub(crate) enum Objective {
    /// The differences between pairs of tokens that are drawn from each prediction. The covariance
    /// of these gradients is the Fisher information, which is the Hessian of the KL.
    Fisher,
    /// The same without each window's first prediction. An attention sink makes that one very
    /// fragile, and no answer is drawn from it.
    FisherInContext,
    /// Each token's own logit, which a test can give to another library too.
    OwnTokens,
}

/// The gradient of `stream`, which leaves the last layer.
pub(super) fn gradient(
    loader: Loader,
    objective: Objective,
    (windows, stream): (&[Vec<u32>], &[f32]),
    listener: &mut dyn Listener,
) -> Result<Vec<f32>> {
    let cpu = loader.cpu;
    let spec = &**loader.spec;
    let model = loader.skeleton()?;
    let id = loader.head()?;
    let table = Table::Loaded(loader.slabs(id, false)?);
    let norm = model.norm(spec.head.norm);
    let width = spec.hidden;
    let mut gradient = vec![0.0; stream.len()];
    let mut logits = Vec::new();
    let scratch = &mut Scratch::default();
    let tokens = Vec::from_iter(windows.iter().flat_map(|window| window.iter().enumerate()));
    let chunks = stream.chunks(CHUNK_TOKENS * width).zip(gradient.chunks_mut(CHUNK_TOKENS * width));
    for (first, (stream, gradient)) in (0..).step_by(CHUNK_TOKENS).zip(chunks) {
        let mut input = stream.to_vec();
        norm.apply(cpu, &mut input)?;
        scale(&mut input, spec.head.logit_scale);
        logits.resize(stream.len() / width * spec.vocabulary, 0.0);
        table.multiply(cpu, &input, Logits::All, &mut logits, scratch)?;
        spec.head.softcap.inspect(|&cap| softcap(cpu, &mut logits, cap));
        let log_totals = softmax(cpu, &mut logits, spec.vocabulary)?;
        if !log_totals.iter().all(|total| total.is_finite()) {
            return Err(overflow());
        }
        let terms = cpu.map(logits.chunks(spec.vocabulary).enumerate(), |(index, shares)| {
            let (position, &token) = tokens[first + index];
            let mut terms = match objective {
                Objective::FisherInContext if position == 0 => BTreeMap::new(),
                Objective::Fisher | Objective::FisherInContext => {
                    draw_pairs(shares, (first + index) as u64)
                }
                Objective::OwnTokens => BTreeMap::from([(token as usize, 1.0)]),
            };
            for (&row, weight) in &mut terms {
                let logit = shares[row].ln() + log_totals[index];
                *weight *=
                    spec.head.softcap.map_or(1.0, |cap| (1.0 - (logit / cap).powi(2)).max(0.0));
            }
            terms
        });
        let mut rows = Vec::new();
        let mut of_rows = Vec::new();
        let mut values = vec![0.0; width];
        for ((terms, input), gradient) in
            terms.iter().zip(input.chunks(width)).zip(gradient.chunks_mut(width))
        {
            for (&row, &weight) in terms.iter().filter(|(_, weight)| **weight != 0.0) {
                table.read_rows(&[row], &mut values)?;
                scale(&mut values, weight * spec.head.logit_scale);
                add(gradient, &values);
                rows.push(row);
                of_rows.extend(input.iter().map(|value| value * weight));
            }
        }
        listener.table(id, &rows, 0, &of_rows)?;
        norm.backward(cpu, stream, gradient)?;
    }
    Ok(gradient)
}

/// The weight of each token that was drawn.
fn draw_pairs(shares: &[f32], seed: u64) -> BTreeMap<usize, f32> {
    let totals = Vec::from_iter(shares.chunks(RUN).map(|run| run.iter().sum::<f32>()));
    let mut rng = Rng::with_seed(seed);
    let mut terms = BTreeMap::new();
    for sign in [1.0, -1.0].repeat(PAIRS) {
        let mut rest = rng.f32();
        let run = locate(&totals, &mut rest) * RUN;
        let token = run + locate(&shares[run..shares.len().min(run + RUN)], &mut rest);
        *terms.entry(token).or_default() += sign / (2.0 * PAIRS as f32).sqrt();
    }
    terms
}

/// The share in which `rest` falls. Those before it are taken off.
fn locate(shares: &[f32], rest: &mut f32) -> usize {
    for (index, share) in shares.iter().enumerate() {
        if *rest < *share {
            return index;
        }
        *rest -= share;
    }
    shares.iter().rposition(|&share| share > 0.0).unwrap_or(0)
}

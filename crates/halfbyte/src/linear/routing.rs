//! Top-k routing for a [mixture of experts](https://arxiv.org/abs/1701.06538).

use super::activations::GROUP;
use crate::error::{check_len, count_rows};
use crate::{Error, Result};
use std::ops::Range;

/// The experts that each token goes to, as rows that are grouped by expert. Its memory is reused.
#[doc(hidden)]
#[derive(Debug, Default, Clone)]
pub struct Routing {
    pub(super) token_count: usize,
    /// The rows of each expert.
    rows: Vec<Range<usize>>,
    tokens: Vec<u32>,
    weights: Vec<f32>,
    /// An expert's rows pass its weights in batches. These are their first rows, and then the end.
    pub(super) batch_edges: Vec<usize>,
    pub(super) batch_experts: Vec<usize>,
    /// `[token][rank]`
    choices: Vec<Choice>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Choice {
    expert: usize,
    /// Its logit, and then its weight.
    score: f32,
}

impl Routing {
    /// Sends each token to the `top_k` experts with the highest `logits`, which are
    /// `[token][expert]`. Ties go to the lower index.
    ///
    /// A weight is the softmax over all experts, or with `renormalize` over the chosen ones, times
    /// the expert's scale. A logit may be −∞, unless all of its token's are.
    pub fn fill(
        &mut self,
        logits: &[f32],
        experts: usize,
        top_k: usize,
        renormalize: bool,
        expert_scales: Option<&[f32]>,
    ) -> Result<()> {
        let token_count = count_rows("the table of logits", logits.len(), experts)?;
        if !(1..=experts).contains(&top_k) {
            return Err(Error::Shape(format!("cannot choose {top_k} of {experts} experts")));
        }
        if u32::try_from(token_count).is_err() {
            return Err(Error::Shape(format!("cannot route {token_count} tokens at once")));
        }
        if let Some(scales) = expert_scales {
            check_len("the list of expert scales", scales.len(), 1, experts)?;
        }
        check_logits(logits, experts)?;

        self.token_count = token_count;
        self.choices.resize(token_count * top_k, Choice::default());
        for (logits, choices) in logits.chunks(experts).zip(self.choices.chunks_mut(top_k)) {
            choose(logits, choices);
            let peak = choices[0].score;
            let odds = |logit: f32| (logit - peak).exp();
            let total: f32 = if renormalize {
                choices.iter().map(|choice| odds(choice.score)).sum()
            } else {
                logits.iter().copied().map(odds).sum()
            };
            for choice in choices {
                let scale = expert_scales.map_or(1.0, |scales| scales[choice.expert]);
                choice.score = odds(choice.score) / total * scale;
            }
        }
        self.group_by_expert(experts, top_k);
        self.cut_into_batches();
        Ok(())
    }

    /// A counting sort, which keeps each expert's tokens in order.
    fn group_by_expert(&mut self, experts: usize, top_k: usize) {
        self.rows.clear();
        self.rows.resize(experts, 0..0);
        for choice in &self.choices {
            self.rows[choice.expert].end += 1;
        }
        let mut start = 0;
        for rows in &mut self.rows {
            let count = rows.len();
            *rows = start..start;
            start += count;
        }
        self.tokens.resize(self.choices.len(), 0);
        self.weights.resize(self.choices.len(), 0.0);
        for (choices, token) in self.choices.chunks(top_k).zip(0..) {
            for choice in choices {
                let rows = &mut self.rows[choice.expert];
                self.tokens[rows.end] = token;
                self.weights[rows.end] = choice.score;
                rows.end += 1;
            }
        }
    }

    fn cut_into_batches(&mut self) {
        self.batch_edges.clear();
        self.batch_experts.clear();
        for (expert, rows) in self.rows.iter().enumerate() {
            let batches = rows.len().div_ceil(GROUP);
            for batch in 0..batches {
                self.batch_edges.push(rows.start + rows.len() * batch / batches);
                self.batch_experts.push(expert);
            }
        }
        self.batch_edges.push(self.tokens.len());
    }

    /// The rows of an expert. There are none if it got no token.
    pub fn rows(&self, expert: usize) -> Range<usize> {
        self.rows.get(expert).cloned().unwrap_or_default()
    }

    /// The token of each row.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The weight of each row.
    pub fn weights(&self) -> &[f32] {
        &self.weights
    }

    /// The first expert, which sets the shape, and those with tokens. A product looks at no others,
    /// since each would cost a cache miss.
    pub(super) fn in_use<'a, T>(
        &'a self,
        experts: &'a [T],
    ) -> Result<impl Iterator<Item = &'a T> + Clone> {
        if experts.is_empty() || experts.len() != self.rows.len() {
            return Err(Error::Shape(format!(
                "there are {} experts, but the routing is for {}",
                experts.len(),
                self.rows.len()
            )));
        }
        Ok([0].iter().chain(&self.batch_experts).map(|&expert| &experts[expert]))
    }
}

/// Refuses logits whose softmax is NaN.
fn check_logits(logits: &[f32], experts: usize) -> Result<()> {
    let is_allowed = |logit: f32| logit < f32::INFINITY;
    for (row, logits) in logits.chunks(experts).enumerate() {
        // Unlike a search that stops early, the count vectorizes.
        let allowed = logits.iter().filter(|&&logit| is_allowed(logit)).count();
        if allowed < experts || !logits.iter().any(|logit| logit.is_finite()) {
            let column = logits.iter().position(|&logit| !is_allowed(logit)).unwrap_or(0);
            return Err(Error::NonFinite { row, column });
        }
    }
    Ok(())
}

/// Fills `choices` with the highest logits, from the highest down, by insertion.
fn choose(logits: &[f32], choices: &mut [Choice]) {
    let last = choices.len() - 1;
    for (expert, &score) in logits.iter().enumerate() {
        if expert > last && score <= choices[last].score {
            continue;
        }
        let mut rank = expert.min(last);
        while rank > 0 && choices[rank - 1].score < score {
            choices[rank] = choices[rank - 1];
            rank -= 1;
        }
        choices[rank] = Choice { expert, score };
    }
}

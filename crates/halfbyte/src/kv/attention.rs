//! Causal attention with an online softmax, a page at a time.

use super::{LayerCache, PAGE_TOKENS, Page};
use crate::cpu::dispatch;
use crate::cpu::simd::Simd;
use crate::error::{check_len, count_rows};
use crate::gemm::{Strided, multiply_add};
use crate::ops::{exponentiate, largest};
use crate::{Cpu, Error, Result};
use std::ops::Range;

/// Query rows that share one pass over the pages. With their scores and sums they stay in L1.
const TASK_ROWS: usize = 24;

/// How queries attend to a cache.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// Query heads: a multiple of the cache's heads, each of which serves consecutive ones.
    pub heads: usize,
    /// The factor on every score, usually 1/√(head size).
    pub scale: f32,
    /// How many of the latest tokens a query sees, itself included. `None` means all.
    pub window: Option<usize>,
}

impl Attention {
    /// Causal attention without a window.
    pub fn new(heads: usize, scale: f32) -> Self {
        Self { heads, scale, window: None }
    }

    fn visible(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window.unwrap_or(usize::MAX))..position + 1
    }
}

impl LayerCache {
    /// Attends with the queries of the cache's last tokens, whose keys and values must have been
    /// appended. `queries` and `output` are `[token][head][channel]`.
    pub fn attend(
        &self,
        cpu: &Cpu,
        attention: Attention,
        queries: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        let (size, padded) = (self.head_size, self.padded_head_size());
        let width = attention.heads.saturating_mul(size);
        let tokens = count_rows("queries", queries.len(), width)?;
        check_len("the output", output.len(), tokens, width)?;
        self.check(attention, tokens)?;

        let group = attention.heads / self.heads.len();
        let patch_size = (TASK_ROWS.div_ceil(group), group * size);
        cpu.pool.for_each_patch(output, width, patch_size, |mut patch| {
            let first = self.len - tokens + patch.rows().start;
            let mut rows = Rows::new(attention, first, patch.rows().len(), group, self);
            for token in patch.rows() {
                let own = &queries[token * width..][patch.columns()];
                rows.queries.extend(own.iter().map(|query| query * attention.scale));
            }
            let pages = &self.heads[patch.columns().start / (group * size)];
            dispatch!(cpu.kernels(), |simd| rows.attend(simd, pages));

            let mut results = rows.sums.chunks_exact(padded).zip(&rows.totals);
            for token in patch.rows() {
                for (head, (sums, total)) in patch.row(token).chunks_mut(size).zip(&mut results) {
                    head.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / total);
                }
            }
        });
        Ok(())
    }

    fn check(&self, attention: Attention, tokens: usize) -> Result<()> {
        let (heads, len) = (self.heads.len(), self.len);
        if !attention.heads.is_multiple_of(heads) {
            let problem = format!("{} query heads cannot share {heads} heads", attention.heads);
            return Err(Error::Shape(problem));
        }
        if tokens > len {
            return Err(Error::Shape(format!(
                "{tokens} tokens attend to a cache of {len}; append their keys and values first"
            )));
        }
        if attention.window == Some(0) {
            return Err(Error::Setting("the attention window must be at least 1".into()));
        }
        Ok(())
    }
}

/// The running state of consecutive tokens' queries to one key-value head: a row per token and
/// query head.
struct Rows {
    attention: Attention,
    positions: Range<usize>,
    group: usize,
    head_size: usize,
    padded_head_size: usize,
    /// `[row][channel]`, scaled.
    queries: Vec<f32>,
    /// `[row][token in the page]`
    scores: Vec<f32>,
    /// `[row][padded channel]`: values weighted by `exp(score − peak)`.
    sums: Vec<f32>,
    /// The largest score so far.
    peaks: Vec<f32>,
    /// The sum of the weights so far.
    totals: Vec<f32>,
}

impl Rows {
    fn new(
        attention: Attention,
        first: usize,
        tokens: usize,
        group: usize,
        cache: &LayerCache,
    ) -> Self {
        let rows = tokens * group;
        Self {
            attention,
            positions: first..first + tokens,
            group,
            head_size: cache.head_size,
            padded_head_size: cache.padded_head_size(),
            queries: Vec::with_capacity(rows * cache.head_size),
            scores: vec![0.0; rows * PAGE_TOKENS],
            sums: vec![0.0; rows * cache.padded_head_size()],
            // Finite, so that a page which a row cannot see gives weights of zero and not NaN.
            peaks: vec![f32::MIN; rows],
            totals: vec![0.0; rows],
        }
    }

    #[inline(always)]
    fn attend<S: Simd>(&mut self, simd: S, pages: &[Page]) {
        let (start, end) = (self.attention.visible(self.positions.start).start, self.positions.end);
        for (index, page) in
            pages[..end.div_ceil(PAGE_TOKENS)].iter().enumerate().skip(start / PAGE_TOKENS)
        {
            let origin = index * PAGE_TOKENS;
            self.scores.fill(0.0);
            let queries = Strided { values: &self.queries, stride: self.head_size };
            let keys = Strided { values: &page.keys, stride: PAGE_TOKENS };
            multiply_add(simd, queries, keys, self.head_size, &mut self.scores);

            self.weigh(simd, origin);

            let weights = Strided { values: &self.scores, stride: PAGE_TOKENS };
            let values = Strided { values: &page.values, stride: self.padded_head_size };
            multiply_add(simd, weights, values, PAGE_TOKENS.min(end - origin), &mut self.sums);
        }
    }

    /// Turns the scores of the page that starts at position `origin` into weights.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, origin: usize) {
        let slot = |position: usize| position.saturating_sub(origin).min(PAGE_TOKENS);
        for (row, scores) in self.scores.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().enumerate() {
            let visible = self.attention.visible(self.positions.start + row / self.group);
            scores[..slot(visible.start)].fill(f32::NEG_INFINITY);
            scores[slot(visible.end)..].fill(f32::NEG_INFINITY);

            let scores = scores.as_chunks_mut().0;
            let peak = largest(simd, scores);
            if peak > self.peaks[row] {
                if self.totals[row] > 0.0 {
                    let shrink = (self.peaks[row] - peak).exp();
                    self.totals[row] *= shrink;
                    let sums =
                        &mut self.sums[row * self.padded_head_size..][..self.padded_head_size];
                    sums.iter_mut().for_each(|sum| *sum *= shrink);
                }
                self.peaks[row] = peak;
            }
            self.totals[row] += exponentiate(simd, scores, self.peaks[row]);
        }
    }
}

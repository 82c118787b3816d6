//! The gated delta rule of [Yang, Kautz and Hatamizadeh](https://arxiv.org/abs/2412.06464).
//!
//! Each value head keeps a matrix S with a row per key channel. A token with decay α does
//!
//! ```text
//! u = β (v − α Sᵀk)      S ← α S + k uᵀ      output = Sᵀq
//! ```
//!
//! No column of S depends on another, so S is kept in strips of sixteen columns. A vector lane is
//! one column, nothing is summed across lanes, and a strip stays in L1 while tokens pass.

mod chunked;
mod recurrent;

use crate::cpu::pool::Patch;
use crate::cpu::simd::{FloatVector, LANES, Simd, load_partial};
use crate::error::{check_len, count_rows};
use crate::{Cpu, Error, Result};
use chunked::CHUNK;
use std::sync::{Mutex, PoisonError};

/// Added to the squared length of a query or a key.
pub(super) const EPSILON: f32 = 1e-6;
/// Smaller decays count as zero. They change no digit, and their products would be subnormal.
pub(super) const MIN_DECAY: f32 = 1e-15;
/// A chunk costs the same however full it is. With fewer tokens, the recurrent form is faster.
const MIN_CHUNK_TOKENS: usize = 10;

/// One key channel of a strip of the state.
type StripRow = [f32; LANES];

/// The sizes of a gated delta net's recurrence.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DeltaRule {
    /// The number of query heads, and of key heads.
    pub key_heads: usize,
    /// A multiple of `key_heads`. Neighbouring value heads share a key head.
    pub value_heads: usize,
    /// The channels of a query or a key.
    pub key_size: usize,
    /// The channels of a value.
    pub value_size: usize,
}

impl DeltaRule {
    /// The number of values in a sequence's state.
    pub fn state_len(self) -> usize {
        let sides = [self.value_heads, self.strips(), self.key_size];
        sides.into_iter().fold(LANES, usize::saturating_mul)
    }

    /// Runs the next tokens of a sequence, whose `state` starts as zeros.
    ///
    /// A token's row of `qkv` holds all its queries, then all keys, then all values. Queries and
    /// keys are scaled to length 1 here, and queries then by 1 / √`key_size`. `log_decay` and `beta`
    /// are `[token][value head]`, and `output` is `[token][value head][channel]`.
    pub fn apply(
        self,
        cpu: &Cpu,
        state: &mut [f32],
        qkv: &[f32],
        log_decay: &[f32],
        beta: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        let Self { key_heads, value_heads, value_size, .. } = self;
        self.check()?;
        check_len("the state", state.len(), 1, self.state_len())?;
        let tokens = count_rows("the input", qkv.len(), self.qkv_width())?;
        check_len("the decay", log_decay.len(), tokens, value_heads)?;
        check_len("beta", beta.len(), tokens, value_heads)?;
        let width = value_heads * value_size;
        check_len("the output", output.len(), tokens, width)?;

        let is_tail_short = tokens % CHUNK < MIN_CHUNK_TOKENS;
        let chunked_tokens = if is_tail_short { tokens / CHUNK * CHUNK } else { tokens };
        let states = Vec::from_iter(state.chunks_mut(self.state_len() / key_heads).map(Mutex::new));
        let task_width = width / key_heads;
        cpu.pool.for_each_patch(output, width, (tokens, task_width), |output| {
            let key_head = output.columns().start / task_width;
            let mut state = states[key_head].lock().unwrap_or_else(PoisonError::into_inner);
            let state = state.as_chunks_mut().0;
            let mut task = Task { rule: self, key_head, qkv, log_decay, beta, output };
            if chunked_tokens > 0 {
                chunked::run(cpu.kernels(), &mut task, state, 0..chunked_tokens);
            }
            if chunked_tokens < tokens {
                recurrent::run(cpu.kernels(), &mut task, state, chunked_tokens..tokens);
            }
        });
        Ok(())
    }

    pub(super) fn check(self) -> Result<()> {
        let Self { key_heads, value_heads, key_size, value_size } = self;
        let has_empty_side = [key_heads, value_heads, key_size, value_size].contains(&0);
        if has_empty_side || !value_heads.is_multiple_of(key_heads) {
            return Err(Error::Shape(format!(
                "{self:?} needs sizes above 0, and value heads that are a multiple of the key heads"
            )));
        }
        Ok(())
    }

    fn strips(self) -> usize {
        self.value_size.div_ceil(LANES)
    }

    pub(super) fn qkv_width(self) -> usize {
        2 * self.key_heads * self.key_size + self.value_heads * self.value_size
    }
}

/// One key head and the value heads that share it, which its methods count from 0.
struct Task<'a> {
    rule: DeltaRule,
    key_head: usize,
    qkv: &'a [f32],
    log_decay: &'a [f32],
    beta: &'a [f32],
    output: Patch<'a, f32>,
}

impl<'a> Task<'a> {
    #[inline(always)]
    fn query(&self, token: usize) -> &'a [f32] {
        let start = token * self.rule.qkv_width() + self.key_head * self.rule.key_size;
        &self.qkv[start..][..self.rule.key_size]
    }

    #[inline(always)]
    fn key(&self, token: usize) -> &'a [f32] {
        let head = self.rule.key_heads + self.key_head;
        &self.qkv[token * self.rule.qkv_width() + head * self.rule.key_size..][..self.rule.key_size]
    }

    /// A value's channels from those of `strip` on.
    #[inline(always)]
    fn value(&self, token: usize, head: usize, strip: usize) -> &'a [f32] {
        let DeltaRule { key_heads, key_size, value_size, .. } = self.rule;
        let values = token * self.rule.qkv_width() + 2 * key_heads * key_size;
        let start = values + self.output.columns().start + head * value_size;
        &self.qkv[start + strip * LANES..start + value_size]
    }

    /// An output's channels from those of `strip` on.
    #[inline(always)]
    fn output(&mut self, token: usize, head: usize, strip: usize) -> &mut [f32] {
        let start = head * self.rule.value_size;
        &mut self.output.row(token)[start + strip * LANES..start + self.rule.value_size]
    }

    /// Asks for a head's inputs and outputs of a token. They lie too far from those of the token
    /// before for the hardware to foresee.
    #[inline(always)]
    fn prefetch<S: Simd>(&mut self, simd: S, token: usize, head: usize) {
        let query = self.query(token);
        let key = self.key(token);
        let value = self.value(token, head, 0);
        for row in [query, key, value, self.output(token, head, 0)] {
            for line in row.chunks(LANES) {
                simd.prefetch(line.as_ptr().addr());
            }
        }
    }

    /// α and β.
    #[inline(always)]
    fn gates(&self, token: usize, head: usize) -> (f32, f32) {
        let DeltaRule { key_heads, value_heads, .. } = self.rule;
        let index = token * value_heads + self.key_head * (value_heads / key_heads) + head;
        (flush(self.log_decay[index].exp()), self.beta[index])
    }

    /// The factors that normalize a token's query and its key.
    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, token: usize) -> (f32, f32) {
        let (query, key) = (self.query(token), self.key(token));
        let query_length = (dot(simd, query, query) + EPSILON).sqrt();
        let key_length = (dot(simd, key, key) + EPSILON).sqrt();
        (1.0 / (query_length * (key.len() as f32).sqrt()), 1.0 / key_length)
    }
}

#[inline(always)]
fn flush(decay: f32) -> f32 {
    if decay < MIN_DECAY { 0.0 } else { decay }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks(), b.as_chunks());
    let mut sum = simd.splat(0.0);
    if !a_tail.is_empty() {
        sum = load_partial(simd, a_tail, 0.0) * load_partial(simd, b_tail, 0.0);
    }
    for (a, b) in a.iter().zip(b) {
        sum = simd.load(a).mul_add(simd.load(b), sum);
    }
    sum.sum()
}

//! The gradients of the gated delta rule over one sequence.

use super::{add_scaled, dot};
use crate::cpu::dispatch;
use crate::cpu::simd::Simd;
use crate::error::{check_len, count_rows};
use crate::ops::DeltaRule;
use crate::ops::delta_rule::{EPSILON, MIN_DECAY};
use crate::{Cpu, Result};

/// One token of one value head, or the gradients of that.
#[derive(Clone, Default)]
struct Token {
    query: Vec<f32>,
    key: Vec<f32>,
    value: Vec<f32>,
    log_decay: f32,
    beta: f32,
}

impl DeltaRule {
    /// The gradients of what [`apply`](Self::apply) reads, in its order, from an empty state.
    pub fn backward(
        self,
        cpu: &Cpu,
        [qkv, log_decay, beta]: [&[f32]; 3],
        gradient: &[f32],
    ) -> Result<[Vec<f32>; 3]> {
        let Self { key_heads, value_heads: heads, key_size, value_size } = self;
        self.check()?;
        let tokens = count_rows("the input", qkv.len(), self.qkv_width())?;
        check_len("the decay", log_decay.len(), tokens, heads)?;
        check_len("beta", beta.len(), tokens, heads)?;
        check_len("the gradient", gradient.len(), tokens, heads * value_size)?;
        let starts = |token: usize, head: usize| {
            let row = token * self.qkv_width();
            let key_head = head / (heads / key_heads);
            let values = row + 2 * key_heads * key_size + head * value_size;
            [row + key_head * key_size, row + (key_heads + key_head) * key_size, values]
        };
        let found = cpu.pool.map(0..heads, |head| {
            let inputs = Vec::from_iter((0..tokens).map(|token| {
                let [query, key, value] = starts(token, head);
                Token {
                    query: qkv[query..][..key_size].into(),
                    key: qkv[key..][..key_size].into(),
                    value: qkv[value..][..value_size].into(),
                    log_decay: log_decay[token * heads + head],
                    beta: beta[token * heads + head],
                }
            }));
            let gradients = Vec::from_iter(gradient.chunks(value_size).skip(head).step_by(heads));
            dispatch!(cpu.kernels(), |simd| self.of_head(simd, inputs, &gradients))
        });
        let mut totals = [qkv, log_decay, beta].map(|input| vec![0.0; input.len()]);
        for (head, slopes) in found.iter().enumerate() {
            for (token, slope) in slopes.iter().enumerate() {
                let parts = [&slope.query, &slope.key, &slope.value];
                for (start, part) in starts(token, head).into_iter().zip(parts) {
                    add_scaled(&mut totals[0][start..], 1.0, part);
                }
                totals[1][token * heads + head] = slope.log_decay;
                totals[2][token * heads + head] = slope.beta;
            }
        }
        Ok(totals)
    }

    #[inline(always)]
    fn of_head<S: Simd>(self, simd: S, mut tokens: Vec<Token>, gradients: &[&[f32]]) -> Vec<Token> {
        let width = self.value_size;
        let query_scale = (self.key_size as f32).sqrt().recip();
        let mut state = vec![0.0; self.key_size * width];
        // For each token, the decayed state before its write, and the lengths of its query and key.
        let mut history = Vec::new();
        for token in &mut tokens {
            let lengths = [normalize(simd, &mut token.query), normalize(simd, &mut token.key)];
            decay(&mut state, token.log_decay);
            history.push((state.clone(), lengths));
            // The value becomes what the state fails to recall of it.
            for (row, key) in state.chunks(width).zip(&token.key) {
                add_scaled(&mut token.value, -key, row);
            }
            for (row, key) in state.chunks_mut(width).zip(&token.key) {
                add_scaled(row, key * token.beta, &token.value);
            }
        }

        let mut of_state = vec![0.0; state.len()];
        let mut slopes = vec![Token::default(); tokens.len()];
        for (index, (state, lengths)) in history.iter().enumerate().rev() {
            let (token, slope, gradient) = (&tokens[index], &mut slopes[index], gradients[index]);
            let written = token.beta * dot(simd, &token.value, gradient);
            slope.value = vec![0.0; width];
            for (channel, of_row) in of_state.chunks_mut(width).enumerate() {
                let row = &state[channel * width..][..width];
                let key = token.key[channel];
                slope.query.push(query_scale * (dot(simd, row, gradient) + key * written));
                add_scaled(of_row, query_scale * token.query[channel], gradient);
                add_scaled(&mut slope.value, key, of_row);
            }
            slope.beta = dot(simd, &slope.value, &token.value);
            slope.value.iter_mut().for_each(|value| *value *= token.beta);
            for (channel, of_row) in of_state.chunks_mut(width).enumerate() {
                let row = &state[channel * width..][..width];
                slope.key.push(
                    token.beta * dot(simd, of_row, &token.value) - dot(simd, row, &slope.value),
                );
                add_scaled(of_row, -token.key[channel], &slope.value);
            }
            slope.log_decay = dot(simd, &of_state, state);
            decay(&mut of_state, token.log_decay);
            through_normalizing(simd, &token.query, lengths[0], &mut slope.query);
            through_normalizing(simd, &token.key, lengths[1], &mut slope.key);
        }
        slopes
    }
}

#[inline(always)]
fn decay(state: &mut [f32], log_decay: f32) {
    let factor = Some(log_decay.exp()).filter(|&factor| factor >= MIN_DECAY).unwrap_or(0.0);
    state.iter_mut().for_each(|value| *value *= factor);
}

/// Returns the length that it had.
#[inline(always)]
fn normalize<S: Simd>(simd: S, values: &mut [f32]) -> f32 {
    let length = (dot(simd, values, values) + EPSILON).sqrt();
    values.iter_mut().for_each(|value| *value /= length);
    length
}

#[inline(always)]
fn through_normalizing<S: Simd>(simd: S, normalized: &[f32], length: f32, gradient: &mut [f32]) {
    add_scaled(gradient, -dot(simd, gradient, normalized), normalized);
    gradient.iter_mut().for_each(|value| *value /= length);
}

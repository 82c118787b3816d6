//! The short convolution over time of [Mamba](https://arxiv.org/abs/2312.00752), gated delta nets
//! and LFM2.

use super::activation::silu_lanes;
use super::{Activation, Strided, gate_backward};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Simd, load_first, store_first};
use crate::error::{check_len, count_rows};
use crate::{Cpu, Error, Result};

/// A task's tokens and channels. Memory sets the speed, and serves long runs best.
const TASK: (usize, usize) = (16, 8192);

/// A causal depthwise convolution: each channel is filtered over its own last few inputs.
#[derive(Debug, Clone)]
pub struct ShortConv {
    channels: usize,
    taps: usize,
    /// For each sixteen channels, the bias and then the taps.
    filters: Vec<[f32; LANES]>,
    silu: bool,
}

impl ShortConv {
    /// `weights` are `[channel][tap]` with the oldest tap first, as in torch's `Conv1d`. With
    /// `silu`, the output goes through that function.
    pub fn new(
        weights: &[f32],
        bias: Option<Vec<f32>>,
        channels: usize,
        silu: bool,
    ) -> Result<Self> {
        let taps = count_rows("the convolution", weights.len(), channels)?;
        if taps == 0 {
            return Err(Error::Shape("a convolution needs at least one tap".into()));
        }
        let bias = bias.unwrap_or_else(|| vec![0.0; channels]);
        check_len("the bias", bias.len(), 1, channels)?;
        let mut filters = vec![[0.0; LANES]; channels.div_ceil(LANES) * (1 + taps)];
        for (channel, (bias, weights)) in bias.iter().zip(weights.chunks(taps)).enumerate() {
            let filter = &mut filters[channel / LANES * (1 + taps)..];
            for (lanes, &value) in filter.iter_mut().zip([bias].into_iter().chain(weights)) {
                lanes[channel % LANES] = value;
            }
        }
        Ok(Self { channels, taps, filters, silu })
    }

    /// The number of values in a sequence's state.
    pub fn state_len(&self) -> usize {
        (self.taps - 1) * self.channels
    }

    /// Filters the next tokens of a sequence into `output`, which is `[token][channel]`.
    ///
    /// `state` holds the inputs before them in the same layout, and starts as zeros.
    pub fn apply(
        &self,
        cpu: &Cpu,
        state: &mut [f32],
        input: Strided,
        output: &mut [f32],
    ) -> Result<()> {
        let channels = self.channels;
        let kept = self.taps - 1;
        check_len("the state", state.len(), kept, channels)?;
        let tokens = count_rows("the output", output.len(), channels)?;
        input.check("the input", tokens, channels)?;
        let history = |time: usize| match time.checked_sub(kept) {
            Some(token) => input.row(token, channels),
            None => &state[time * channels..][..channels],
        };
        cpu.pool.for_each_patch(output, channels, TASK, |mut patch| {
            let times = patch.rows().start..patch.rows().end + kept;
            let rows = Vec::from_iter(times.map(|time| &history(time)[patch.columns()]));
            let filters = &self.filters[patch.columns().start / LANES * (1 + self.taps)..];
            dispatch!(cpu.kernels(), |simd| {
                for (token, window) in patch.rows().zip(rows.windows(self.taps)) {
                    let output = patch.row(token);
                    // The usual lengths get loops of their own, which are unrolled.
                    match *window {
                        [a, b, c] => self.filter(simd, filters, &[a, b, c], input.stride, output),
                        [a, b, c, d] => {
                            self.filter(simd, filters, &[a, b, c, d], input.stride, output)
                        }
                        _ => self.filter(simd, filters, window, input.stride, output),
                    }
                }
            });
        });
        let fresh = tokens.min(kept);
        state.copy_within(fresh * channels.., 0);
        for (row, token) in state.rchunks_mut(channels).zip((0..tokens).rev()) {
            row.copy_from_slice(input.row(token, channels));
        }
        Ok(())
    }

    /// The gradient of a whole sequence's `input`, given that of its output.
    pub fn backward(&self, cpu: &Cpu, input: Strided, gradient: &[f32]) -> Result<Vec<f32>> {
        let channels = self.channels;
        let mut of_sums = gradient.to_vec();
        count_rows("the gradient", gradient.len(), channels)?;
        let mut linear = Self { silu: false, ..self.clone() };
        if self.silu {
            linear.apply(cpu, &mut vec![0.0; self.state_len()], input, &mut of_sums)?;
            let ones = &mut vec![1.0; gradient.len()];
            gate_backward(cpu, Activation::Silu, [&mut of_sums, ones], gradient)?;
        }
        // It is the same filter without its bias, with time running backwards.
        linear.filters.iter_mut().step_by(1 + self.taps).for_each(|bias| bias.fill(0.0));
        let reverse = |rows: &[f32]| Vec::from_iter(rows.rchunks(channels)).concat();
        let reversed = Strided { values: &reverse(&of_sums), stride: channels };
        linear.apply(cpu, &mut vec![0.0; self.state_len()], reversed, &mut of_sums)?;
        Ok(reverse(&of_sums))
    }

    /// Computes some channels of one token from its `window`, which has a row for each tap. It
    /// prefetches the next token's output, and its input from `stride` values further on.
    #[inline(always)]
    fn filter<S: Simd>(
        &self,
        simd: S,
        filters: &[[f32; LANES]],
        window: &[&[f32]],
        stride: usize,
        output: &mut [f32],
    ) {
        let next_input = window[window.len() - 1].as_ptr().wrapping_add(stride);
        let next_output = output.as_ptr().wrapping_add(self.channels);
        let mut filters = filters.chunks_exact(1 + window.len());
        let (vectors, tail) = output.as_chunks_mut::<LANES>();
        for (vector, (target, filter)) in vectors.iter_mut().zip(&mut filters).enumerate() {
            simd.prefetch(next_input.wrapping_add(vector * LANES).addr());
            simd.prefetch(next_output.wrapping_add(vector * LANES).addr());
            let mut sum = simd.load(&filter[0]);
            for (row, weights) in window.iter().zip(&filter[1..]) {
                sum = simd.load(&row.as_chunks().0[vector]).mul_add(simd.load(weights), sum);
            }
            *target = self.activate(simd, sum).to_array();
        }
        if !tail.is_empty()
            && let Some(filter) = filters.next()
        {
            let mut sum = simd.load(&filter[0]);
            for (row, weights) in window.iter().zip(&filter[1..]) {
                let inputs = load_first(simd, &row[vectors.len() * LANES..]);
                sum = inputs.mul_add(simd.load(weights), sum);
            }
            store_first(self.activate(simd, sum), tail);
        }
    }

    #[inline(always)]
    fn activate<S: Simd>(&self, simd: S, sum: S::F32) -> S::F32 {
        if self.silu { silu_lanes(simd, sum) } else { sum }
    }
}

//! The mixers that keep a state of fixed size in place of a cache.

use super::Model;
use super::product::Forward;
use super::rows::{Rows, Temporaries};
use super::sequence::Undo;
use super::span::{Share, Span, divide, drop_unkept, for_each};
use crate::Result;
use crate::architecture::{DeltaNet, GatedConvolution, Mixer, ProductId};
use halfbyte::Cpu;
use halfbyte::ops::{Activation, Strided, gate};

/// What a mixer does between its two products.
pub(super) trait Recurrence: Sync {
    fn products(&self) -> [ProductId; 2];

    /// Takes `state` past the rows of `input`. An empty state is that of an empty sequence.
    fn advance(
        &self,
        cpu: &Cpu,
        model: &Model,
        state: &mut Vec<f32>,
        input: &[f32],
        output: &mut [f32],
        temporaries: &mut Temporaries,
    ) -> Result<()>;

    /// The values of a row that goes in, and of one that comes out.
    fn widths(&self, model: &Model) -> (usize, usize) {
        let [first, second] = self.products().map(|id| &model.spec.products[id.0]);
        (first.outputs, second.inputs)
    }
}

/// Leaves the outputs for the kept tokens in `rows.mixed`, and returns their projection.
pub(super) fn mix(
    forward: &mut Forward,
    mixer: &impl Recurrence,
    layer: usize,
    spans: &mut [Span],
    rows: &mut Rows,
) -> Result<ProductId> {
    let (cpu, model) = (forward.cpu, forward.model);
    let [first_product, second_product] = mixer.products();
    let (input_width, output_width) = mixer.widths(model);
    forward.multiply(first_product, &rows.update, &mut rows.wide)?;
    let shares = divide(spans, &rows.wide, &mut rows.mixed, |span| span.rows * output_width);
    for_each(cpu, shares, &mut rows.temporaries, |Share { span, input, output }, temporaries| {
        let state = &mut span.sequence.states[layer];
        if span.sequence.draft_start.is_none() {
            return mixer.advance(cpu, model, state, input, output, temporaries);
        }
        span.sequence.undo[layer].record(state, input);
        // A chunk of tokens would round otherwise than plain decoding does.
        for (input, output) in input.chunks(input_width).zip(output.chunks_mut(output_width)) {
            mixer.advance(cpu, model, state, input, output, temporaries)?;
        }
        Ok(())
    })?;
    drop_unkept(spans, &mut rows.mixed);
    Ok(second_product)
}

/// Sets a layer's state to what it was after the first `tokens` of a draft.
pub(super) fn rewind(
    cpu: &Cpu,
    model: &Model,
    mixer: &Mixer,
    state: &mut Vec<f32>,
    undo: &Undo,
    tokens: usize,
) -> Result<()> {
    let mixer: &dyn Recurrence = match mixer {
        Mixer::Attention(_) => return Ok(()),
        Mixer::Convolution(mixer) => mixer,
        Mixer::DeltaNet(mixer) => mixer,
    };
    let (input_width, output_width) = mixer.widths(model);
    let mut output = vec![0.0; output_width];
    let mut temporaries = Temporaries::default();
    state.clone_from(&undo.state);
    for input in undo.inputs.chunks(input_width).take(tokens) {
        mixer.advance(cpu, model, state, input, &mut output, &mut temporaries)?;
    }
    Ok(())
}

impl Recurrence for GatedConvolution {
    fn products(&self) -> [ProductId; 2] {
        [self.input, self.output]
    }

    fn advance(
        &self,
        cpu: &Cpu,
        model: &Model,
        state: &mut Vec<f32>,
        input: &[f32],
        output: &mut [f32],
        [gated, ..]: &mut Temporaries,
    ) -> Result<()> {
        let convolution = &model.convolutions[self.convolution.0];
        let hidden = model.spec.hidden;
        let third = |index: usize| Strided { values: &input[index * hidden..], stride: 3 * hidden };
        let gated = gated.sized(output.len());
        for (gated, row) in gated.chunks_mut(hidden).zip(input.chunks(3 * hidden)) {
            gated.copy_from_slice(&row[2 * hidden..]);
        }
        gate(cpu, Activation::Identity, third(0), gated, hidden)?;
        state.resize(convolution.state_len(), 0.0);
        convolution.apply(cpu, state, Strided { values: gated, stride: hidden }, output)?;
        Ok(gate(cpu, Activation::Identity, third(1), output, hidden)?)
    }
}

impl Recurrence for DeltaNet {
    fn products(&self) -> [ProductId; 2] {
        [self.input, self.output]
    }

    fn advance(
        &self,
        cpu: &Cpu,
        model: &Model,
        state: &mut Vec<f32>,
        input: &[f32],
        output: &mut [f32],
        [qkv, log_decay, beta, _]: &mut Temporaries,
    ) -> Result<()> {
        let rule = self.rule;
        let convolution = &model.convolutions[self.convolution.0];
        let log_rates = &model.vectors[&self.log_rates];
        let step_biases = &model.vectors[&self.step_biases];
        let (stride, width) = self.widths(model);
        let heads = rule.value_heads;
        let tokens = input.len() / stride;
        let channels = stride - width - 2 * heads;

        let (log_decay, beta) = (log_decay.sized(tokens * heads), beta.sized(tokens * heads));
        for (token, row) in input.chunks(stride).enumerate() {
            let (strengths, steps) = row[channels + width..].split_at(heads);
            for head in 0..heads {
                let step = softplus(steps[head] + step_biases[head]);
                log_decay[token * heads + head] = -log_rates[head].exp() * step;
                beta[token * heads + head] = (1.0 + (-strengths[head]).exp()).recip();
            }
        }
        state.resize(rule.state_len() + convolution.state_len(), 0.0);
        let (matrices, history) = state.split_at_mut(rule.state_len());
        let qkv = qkv.sized(tokens * channels);
        convolution.apply(cpu, history, Strided { values: input, stride }, qkv)?;
        rule.apply(cpu, matrices, qkv, log_decay, beta, output)?;
        model.norm(self.norm).apply(cpu, output)?;
        let gates = Strided { values: &input[channels..], stride };
        Ok(gate(cpu, Activation::Silu, gates, output, width)?)
    }
}

pub(super) fn softplus(value: f32) -> f32 {
    value.max(0.0) + (-value.abs()).exp().ln_1p()
}

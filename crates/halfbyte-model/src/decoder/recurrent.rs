//! The mixers that keep a state of fixed size in place of a cache. Each leaves its outputs for the
//! kept tokens in `rows.mixed`, and returns their projection.

use super::product::Forward;
use super::rows::Rows;
use super::span::{Share, Span, divide, drop_unkept, for_each};
use crate::Result;
use crate::architecture::{DeltaNet, GatedConvolution, ProductId};
use halfbyte::ops::{Activation, Strided, gate};

pub(super) fn convolve(
    forward: &mut Forward,
    mixer: &GatedConvolution,
    layer: usize,
    spans: &mut [Span],
    rows: &mut Rows,
) -> Result<ProductId> {
    let (cpu, hidden) = (forward.cpu, forward.model.spec.hidden);
    let convolution = &forward.model.convolutions[mixer.convolution.0];
    forward.multiply(mixer.input, &rows.update, &mut rows.wide)?;
    let shares = divide(spans, &rows.wide, &mut rows.mixed, |span| span.rows * hidden);
    for_each(cpu, shares, &mut rows.temporaries, |Share { span, input, output }, [gated, ..]| {
        let third = |index: usize| Strided { values: &input[index * hidden..], stride: 3 * hidden };
        for (gated, row) in
            gated.sized(output.len()).chunks_mut(hidden).zip(input.chunks(3 * hidden))
        {
            gated.copy_from_slice(&row[2 * hidden..]);
        }
        gate(cpu, Activation::Identity, third(0), gated, hidden)?;
        let state = &mut span.sequence.states[layer];
        state.resize(convolution.state_len(), 0.0);
        convolution.apply(cpu, state, Strided { values: gated, stride: hidden }, output)?;
        Ok(gate(cpu, Activation::Identity, third(1), output, hidden)?)
    })?;
    drop_unkept(spans, &mut rows.mixed);
    Ok(mixer.output)
}

pub(super) fn delta_net(
    forward: &mut Forward,
    mixer: &DeltaNet,
    layer: usize,
    spans: &mut [Span],
    rows: &mut Rows,
) -> Result<ProductId> {
    let (cpu, model, rule) = (forward.cpu, forward.model, mixer.rule);
    let convolution = &model.convolutions[mixer.convolution.0];
    let (log_rates, step_biases) =
        (&model.vectors[&mixer.log_rates], &model.vectors[&mixer.step_biases]);
    let (heads, width) = (rule.value_heads, rule.value_heads * rule.value_size);
    let stride = model.spec.products[mixer.input.0].outputs;
    let channels = stride - width - 2 * heads;
    forward.multiply(mixer.input, &rows.update, &mut rows.wide)?;
    let shares = divide(spans, &rows.wide, &mut rows.mixed, |span| span.rows * width);
    for_each(
        cpu,
        shares,
        &mut rows.temporaries,
        |Share { span, input, output }, [qkv, log_decay, beta, _]| {
            let (log_decay, beta) =
                (log_decay.sized(span.rows * heads), beta.sized(span.rows * heads));
            for (token, row) in input.chunks(stride).enumerate() {
                let (strengths, steps) = row[channels + width..].split_at(heads);
                for head in 0..heads {
                    let step = softplus(steps[head] + step_biases[head]);
                    log_decay[token * heads + head] = -log_rates[head].exp() * step;
                    beta[token * heads + head] = (1.0 + (-strengths[head]).exp()).recip();
                }
            }
            let state = &mut span.sequence.states[layer];
            state.resize(rule.state_len() + convolution.state_len(), 0.0);
            let (matrices, history) = state.split_at_mut(rule.state_len());
            convolution.apply(
                cpu,
                history,
                Strided { values: input, stride },
                qkv.sized(span.rows * channels),
            )?;
            rule.apply(cpu, matrices, qkv, log_decay, beta, output)?;
            model.norm(mixer.norm).apply(cpu, output)?;
            Ok(gate(
                cpu,
                Activation::Silu,
                Strided { values: &input[channels..], stride },
                output,
                width,
            )?)
        },
    )?;
    drop_unkept(spans, &mut rows.mixed);
    Ok(mixer.output)
}

pub(super) fn softplus(value: f32) -> f32 {
    value.max(0.0) + (-value.abs()).exp().ln_1p()
}

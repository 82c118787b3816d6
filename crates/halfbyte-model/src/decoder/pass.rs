//! The forward pass, which takes any number of sequences of any lengths.

use super::product::{Forward, overflow};
use super::rows::{Rows, add, scale};
use super::span::{Span, drop_unkept};
use super::{Interrupt, attention, feed_forward, recurrent};
use crate::architecture::{Mixer, NormId, PerLayerEmbedding, PerLayerInput};
use crate::{Error, Result};
use halfbyte::ops::{Activation, Strided, gate, softcap};
use std::f32::consts::FRAC_1_SQRT_2;

/// Tokens on their way through the layers. Each sequence's rows follow the last one's.
pub(crate) struct Pass<'a> {
    pub(crate) spans: Vec<Span<'a>>,
    pub(super) rows: &'a mut Rows,
}

impl<'a> Pass<'a> {
    /// Extends the sequences, and fills `logits` with a finite row for each token that wants one.
    pub(super) fn run(
        forward: &mut Forward,
        spans: Vec<Span<'a>>,
        rows: &'a mut Rows,
        logits: &mut [f32],
        interrupt: Option<&Interrupt>,
    ) -> Result<()> {
        let mut pass = Self::start(forward, spans, rows)?;
        for index in 0..forward.model.spec.layers.len() {
            if interrupt.is_some_and(|is_wanted| is_wanted()) {
                return Err(Error::Interrupted);
            }
            pass.layer(forward, index)?;
        }
        pass.predict(forward, logits)?;
        for span in pass.spans {
            span.sequence.end_pass(span.tokens.len());
        }
        Ok(())
    }

    /// Embeds the tokens.
    pub(crate) fn start(
        forward: &mut Forward,
        mut spans: Vec<Span<'a>>,
        rows: &'a mut Rows,
    ) -> Result<Self> {
        let (model, spec) = (forward.model, &*forward.model.spec);
        spans.iter_mut().for_each(|span| span.sequence.begin_pass());
        let tokens = spans.iter().flat_map(|span| span.tokens).map(|&token| token as usize);
        let tokens = Vec::from_iter(tokens);
        let stream = rows.stream.sized(tokens.len() * spec.hidden);
        model.tables[&spec.embedding.table].read_rows(&tokens, stream)?;
        scale(stream, spec.embedding.scale);
        let update = rows.update.sized(stream.len());
        match spec.embedding.positions {
            Some(table) => {
                let positions = spans.iter().flat_map(|span| span.positions(span.rows));
                model.tables[&table].read_rows(&Vec::from_iter(positions), update)?;
            }
            None => update.fill(0.0),
        }
        if let Some(embedding) = &spec.embedding.per_layer {
            embed_per_layer(forward, embedding, &tokens, rows)?;
        }
        Ok(Self { spans, rows })
    }

    pub(crate) fn layer(&mut self, forward: &mut Forward, index: usize) -> Result<()> {
        let (model, spec) = (forward.model, &*forward.model.spec);
        let layer = &spec.layers[index];
        if self.rows.stream.is_empty() {
            return Ok(());
        }
        // Once the last state is up to date, the rest matters only to logits.
        if spec.layers[index + 1..].iter().all(|later| !later.mixer.has_state()) {
            self.spans.iter_mut().for_each(|span| span.kept = span.wanted);
        }
        self.begin_sublayer(forward, layer.norms.before_mixer)?;
        let spans = &mut self.spans[..];
        let rows = &mut *self.rows;
        let output = match &layer.mixer {
            Mixer::Attention(mixer) => attention::mix(forward, mixer, index, spans, rows),
            Mixer::Convolution(mixer) => recurrent::mix(forward, mixer, index, spans, rows),
            Mixer::DeltaNet(mixer) => recurrent::mix(forward, mixer, index, spans, rows),
        }?;
        drop_unkept(spans, &mut rows.stream);
        drop_unkept(spans, &mut rows.layer_inputs);
        spans.iter_mut().for_each(|span| span.rows = span.kept);
        if rows.stream.is_empty() {
            return Ok(());
        }
        forward.multiply(output, &rows.mixed, &mut rows.update)?;
        self.end_sublayer(forward, layer.norms.after_mixer)?;

        self.begin_sublayer(forward, layer.norms.before_feed_forward)?;
        feed_forward::apply(forward, &layer.feed_forward, self.rows)?;
        self.end_sublayer(forward, layer.norms.after_feed_forward)?;

        if let Some(input) = &layer.per_layer_input {
            add_layer_input(forward, input, index, self.rows)?;
        }
        if let Some(factor) = layer.scale.map(|id| model.vectors[&id][0]) {
            scale(&mut self.rows.stream, factor);
            scale(&mut self.rows.update, factor);
        }
        Ok(())
    }

    /// Runs a layer for sequences that will not grow again, and frees what it kept of them.
    pub(crate) fn layer_once(&mut self, forward: &mut Forward, index: usize) -> Result<()> {
        self.layer(forward, index)?;
        self.spans.iter_mut().for_each(|span| span.sequence.release(index));
        Ok(())
    }

    /// The stream between two layers, and the update that it still lacks.
    pub(crate) fn stream(&self) -> [&[f32]; 2] {
        [&self.rows.stream, &self.rows.update]
    }

    pub(crate) fn set_stream(&mut self, [stream, update]: [&[f32]; 2]) {
        self.rows.stream.copy(stream);
        self.rows.update.copy(update);
    }

    /// Adds the update to the stream, and makes the normalized sum the next input.
    fn begin_sublayer(&mut self, forward: &mut Forward, norm: NormId) -> Result<()> {
        let Rows { stream, update, .. } = self.rows;
        forward.model.norm(norm).apply_to_sum(forward.cpu, stream, update)?;
        forward.tap_norm(norm, stream);
        Ok(())
    }

    fn end_sublayer(&mut self, forward: &mut Forward, norm: Option<NormId>) -> Result<()> {
        if let Some(norm) = norm {
            forward.normalize(norm, &mut self.rows.update)?;
        }
        scale(&mut self.rows.update, forward.model.spec.residual_scale);
        Ok(())
    }

    /// What the head multiplies, once all layers have run.
    pub(crate) fn head_input(&mut self, forward: &mut Forward) -> Result<&[f32]> {
        let head = &forward.model.spec.head;
        self.begin_sublayer(forward, head.norm)?;
        // The head has no bias, so scaling its input is the same and far less work.
        scale(&mut self.rows.update, head.logit_scale);
        Ok(&self.rows.update)
    }

    fn predict(&mut self, forward: &mut Forward, logits: &mut [f32]) -> Result<()> {
        let (model, head) = (forward.model, &forward.model.spec.head);
        if logits.is_empty() {
            return Ok(());
        }
        self.head_input(forward)?;
        let mut inputs = &self.rows.update[..];
        let mut unfilled = &mut *logits;
        for alike in self.spans.chunk_by(|a, b| a.exact == b.exact) {
            let tokens: usize = alike.iter().map(|span| span.wanted).sum();
            let input = inputs.split_off(..tokens * model.spec.hidden).unwrap_or_default();
            let output = unfilled.split_off_mut(..tokens * model.vocabulary()).unwrap_or_default();
            let table = &model.tables[&model.head];
            table.multiply(forward.cpu, input, alike[0].exact, output, forward.scratch)?;
        }
        // Unlike a search that stops early, this vectorizes.
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return Err(overflow());
        }
        head.softcap.inspect(|&cap| softcap(forward.cpu, logits, cap));
        Ok(())
    }
}

fn embed_per_layer(
    forward: &mut Forward,
    embedding: &PerLayerEmbedding,
    tokens: &[usize],
    rows: &mut Rows,
) -> Result<()> {
    let model = forward.model;
    let inputs = &mut rows.layer_inputs;
    forward.multiply(embedding.projection, &rows.stream, inputs)?;
    scale(inputs, (model.spec.hidden as f32).sqrt().recip());
    model.norm(embedding.norm).apply(forward.cpu, inputs)?;
    let row_len = inputs.len() / tokens.len();
    let row_scale = (embedding.width as f32).sqrt();
    let row = rows.wide.sized(row_len);
    for (&token, input) in tokens.iter().zip(inputs.chunks_mut(row_len)) {
        model.tables[&embedding.table].read_rows(&[token], row)?;
        for (input, value) in input.iter_mut().zip(&*row) {
            *input = (*input + value * row_scale) * FRAC_1_SQRT_2;
        }
    }
    Ok(())
}

fn add_layer_input(
    forward: &mut Forward,
    input: &PerLayerInput,
    layer: usize,
    rows: &mut Rows,
) -> Result<()> {
    let (cpu, model) = (forward.cpu, forward.model);
    let width = model.spec.products[input.gate.0].outputs;
    add(&mut rows.stream, &rows.update);
    forward.multiply(input.gate, &rows.stream, &mut rows.wide)?;
    let stride = model.spec.layers.len() * width;
    let factors = Strided { values: &rows.layer_inputs[layer * width..], stride };
    gate(cpu, Activation::Identity, factors, &mut rows.wide, width)?;
    forward.multiply(input.output, &rows.wide, &mut rows.update)?;
    forward.normalize(input.norm, &mut rows.update)
}

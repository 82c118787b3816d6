//! Several sequences that advance together, so that a step reads the weights once for all.

use super::{Forward, Model, Pass, Rows, Sequence, Span};
use crate::Result;
use halfbyte::linear::Scratch;
use halfbyte::{Cpu, kv};

pub(crate) struct Batch<'a> {
    model: &'a Model,
    sequences: Vec<Sequence>,
    rows: Rows,
    scratch: Scratch,
    logits: Vec<f32>,
}

impl<'a> Batch<'a> {
    /// `count` empty sequences, which will grow to about `len` tokens.
    pub(crate) fn new(
        model: &'a Model,
        count: usize,
        len: usize,
        options: &kv::Options,
    ) -> Result<Self> {
        let mut sequences =
            (0..count).map(|_| Sequence::new(&model.spec, options)).collect::<Result<Vec<_>>>()?;
        sequences.iter_mut().for_each(|sequence| sequence.aim_at(&model.spec, len));
        let logits = vec![0.0; count * model.vocabulary()];
        Ok(Self { model, sequences, rows: Rows::default(), scratch: Scratch::default(), logits })
    }

    /// Appends one or more tokens to each sequence, and returns the logits that follow for each.
    pub(crate) fn feed(&mut self, cpu: &Cpu, tokens: &[&[u32]]) -> Result<&mut [f32]> {
        let model = self.model;
        tokens.iter().try_for_each(|tokens| model.check_tokens(tokens))?;
        let pairs = self.sequences.iter_mut().zip(tokens);
        let spans = pairs.map(|(sequence, tokens)| Span::new(&model.spec, sequence, tokens, 1));
        let mut forward = Forward { cpu, model, scratch: &mut self.scratch, tap: None };
        Pass::run(&mut forward, spans.collect(), &mut self.rows, &mut self.logits)?;
        Ok(&mut self.logits)
    }
}

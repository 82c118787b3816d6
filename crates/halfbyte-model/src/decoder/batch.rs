//! Several sequences that advance together, so that a step reads the weights once for all.

use super::Model;
use super::workspace::{Rows, Workspace};
use crate::Result;
use halfbyte::Cpu;
use halfbyte::kv::{self, LayerCache};

pub(crate) struct Batch<'a> {
    model: &'a Model,
    caches: Vec<LayerCache>,
    position: usize,
    rows: Rows,
    work: Workspace,
    logits: Vec<f32>,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(model: &'a Model, sequences: usize, options: &kv::Options) -> Result<Self> {
        let (caches, logits) =
            (model.caches(sequences, options)?, vec![0.0; sequences * model.vocabulary()]);
        Ok(Self {
            model,
            caches,
            position: 0,
            rows: Rows::default(),
            work: Workspace::default(),
            logits,
        })
    }

    /// Appends a token to each sequence, and returns a row of logits for each.
    pub(crate) fn feed(&mut self, cpu: &Cpu, tokens: &[u32]) -> Result<&mut [f32]> {
        let Self { model, rows, work, .. } = self;
        model.check_tokens(tokens)?;
        rows.embed(&model.entrance, tokens, std::iter::repeat(self.position))?;
        for (block, cache) in model.blocks.iter().zip(&mut self.caches) {
            work.pass(cpu, (&model.sizes, block), cache, rows, tokens.len())?;
        }
        model.predict(cpu, rows, work, &mut self.logits)?;
        self.position += 1;
        Ok(&mut self.logits)
    }
}

//! The forward pass, and the cache that it extends.

use super::{Block, Model};
use crate::{Error, Result};
use halfbyte::Cpu;
use halfbyte::kv::LayerCache;
use halfbyte::linear::{Scratch, forward_stacked, forward_swiglu};
use halfbyte::ops::{gelu, rotate};

/// Tokens that pass through the layers together. More would cost memory and gain no speed.
const CHUNK_TOKENS: usize = 256;

/// One sequence of tokens in a model, with its key-value cache.
pub struct Session<'a> {
    pub(crate) cpu: &'a Cpu,
    pub(crate) model: &'a Model,
    tokens: Vec<u32>,
    caches: Vec<LayerCache>,
    work: Workspace,
    logits: Vec<f32>,
}

/// A chunk's activations, each with a row per token.
#[derive(Default)]
struct Workspace {
    /// `[token][hidden]`: the residual stream, which still lacks `update`.
    stream: Vec<f32>,
    /// `[token][hidden]`: a sublayer's normalized input, and then its output.
    update: Vec<f32>,
    /// The first product of a sublayer.
    wide: Vec<f32>,
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
    turns: Vec<f32>,
    scratch: Scratch,
}

impl<'a> Session<'a> {
    /// An empty sequence.
    pub fn new(cpu: &'a Cpu, model: &'a Model) -> Result<Self> {
        let cache = LayerCache::new(model.sizes.kv_heads, model.sizes.head_size)?;
        let caches = vec![cache; model.blocks.len()];
        Ok(Self { cpu, model, tokens: vec![], caches, work: Workspace::default(), logits: vec![] })
    }

    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The bytes that the cache occupies.
    pub fn kv_bytes(&self) -> usize {
        self.caches.iter().map(LayerCache::bytes).sum()
    }

    /// Forgets every token from position `len` on.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.caches.iter_mut().for_each(|cache| cache.truncate(len));
    }

    /// Appends `tokens` and returns the logits that follow the last of them.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&mut [f32]> {
        self.advance(tokens, 1)
    }

    /// Appends `tokens` and returns a row of logits for each.
    pub fn feed_all(&mut self, tokens: &[u32]) -> Result<&mut [f32]> {
        self.advance(tokens, tokens.len())
    }

    /// Computes logits for the last `wanted` tokens.
    fn advance(&mut self, tokens: &[u32], wanted: usize) -> Result<&mut [f32]> {
        self.check(tokens)?;
        let (model, vocabulary) = (self.model, self.model.vocabulary());
        let head = &model.head.as_ref().unwrap_or(&model.embedding).slabs;
        self.logits.resize(wanted * vocabulary, 0.0);
        let (mut remaining, mut filled) = (tokens.len(), 0);
        for chunk in tokens.chunks(CHUNK_TOKENS) {
            remaining -= chunk.len();
            let outputs = wanted.saturating_sub(remaining).min(chunk.len());
            let work = &mut self.work;
            work.embed(model, chunk, self.tokens.len())?;
            for (depth, (block, cache)) in (1..).zip(model.blocks.iter().zip(&mut self.caches)) {
                work.project(self.cpu, model, block, cache)?;
                // The last block has filled its cache; the rest of it matters only to the logits.
                if depth == model.blocks.len() {
                    work.keep_last(outputs, chunk.len());
                }
                work.attend(self.cpu, block, cache)?;
                work.feed_forward(self.cpu, block)?;
            }
            self.tokens.extend(chunk);
            model.final_norm.apply_to_sum(self.cpu, &mut work.stream, &mut work.update)?;
            let logits = &mut self.logits[filled * vocabulary..][..outputs * vocabulary];
            forward_stacked(self.cpu, head, &work.update, logits, &mut work.scratch)?;
            filled += outputs;
        }
        // Unlike a search that stops early, this vectorizes.
        if !self.logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            self.truncate(self.tokens.len() - tokens.len());
            return Err(Error::Input(
                "the model's activations overflowed; its weights or scales are damaged".into(),
            ));
        }
        Ok(&mut self.logits)
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let (len, context) = (self.tokens.len() + tokens.len(), self.model.context());
        if tokens.is_empty() {
            return Err(Error::Input("the prompt has no tokens; give some text".into()));
        }
        if len > context {
            return Err(Error::Input(format!(
                "the prompt has {len} tokens, but the model's context holds {context}; shorten it"
            )));
        }
        self.model.check_tokens(tokens)
    }
}

/// The first `len` values of a buffer that only grows, so that nothing is cleared between uses.
fn room(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    buffer.resize(len.max(buffer.len()), 0.0);
    &mut buffer[..len]
}

impl Workspace {
    fn embed(&mut self, model: &Model, tokens: &[u32], start: usize) -> Result<()> {
        let hidden = model.sizes.hidden;
        self.stream.resize(tokens.len() * hidden, 0.0);
        self.update.clear();
        self.update.resize(tokens.len() * hidden, 0.0);
        for (&token, row) in tokens.iter().zip(self.stream.chunks_mut(hidden)) {
            model.embedding.read_row(token as usize, row)?;
        }
        if let Some(positions) = &model.positions {
            for (position, row) in (start..).zip(self.update.chunks_mut(hidden)) {
                positions.read_row(position, row)?;
            }
        }
        if let Some(rope) = &model.rope {
            rope.fill(start..start + tokens.len(), &mut self.turns);
        }
        Ok(())
    }

    /// Computes the queries, and appends the keys and values to the cache.
    fn project(
        &mut self,
        cpu: &Cpu,
        model: &Model,
        block: &Block,
        cache: &mut LayerCache,
    ) -> Result<()> {
        let sizes = &model.sizes;
        let (tokens, kv_width) = (self.stream.len() / sizes.hidden, sizes.kv_width());
        let width = sizes.query_width() + 2 * kv_width;
        block.attention_norm.apply_to_sum(cpu, &mut self.stream, &mut self.update)?;
        let joined = room(&mut self.wide, tokens * width);
        forward_stacked(cpu, &block.qkv, &self.update, joined, &mut self.scratch)?;

        self.queries.clear();
        self.keys.clear();
        self.values.clear();
        for row in joined.chunks(width) {
            let (queries, rest) = row.split_at(sizes.query_width());
            self.queries.extend_from_slice(queries);
            self.keys.extend_from_slice(&rest[..kv_width]);
            self.values.extend_from_slice(&rest[kv_width..]);
        }
        if let Some((query_norm, key_norm)) = &block.head_norms {
            query_norm.apply(cpu, &mut self.queries)?;
            key_norm.apply(cpu, &mut self.keys)?;
        }
        if model.rope.is_some() {
            rotate(cpu, &mut self.queries, &self.turns, sizes.head_size)?;
            rotate(cpu, &mut self.keys, &self.turns, sizes.head_size)?;
        }
        Ok(cache.append(cpu, &self.keys, &self.values)?)
    }

    /// Drops all but the last `kept` of `tokens` rows.
    fn keep_last(&mut self, kept: usize, tokens: usize) {
        for buffer in [&mut self.stream, &mut self.update, &mut self.queries] {
            buffer.drain(..buffer.len() / tokens * (tokens - kept));
        }
    }

    fn attend(&mut self, cpu: &Cpu, block: &Block, cache: &LayerCache) -> Result<()> {
        let mixed = room(&mut self.wide, self.queries.len());
        cache.attend(cpu, block.attention, &self.queries, mixed)?;
        Ok(block.output.forward(cpu, mixed, &mut self.update, &mut self.scratch)?)
    }

    fn feed_forward(&mut self, cpu: &Cpu, block: &Block) -> Result<()> {
        block.mlp_norm.apply_to_sum(cpu, &mut self.stream, &mut self.update)?;
        let (intermediate, hidden) = block.up.shape();
        let active = room(&mut self.wide, self.stream.len() / hidden * intermediate);
        match &block.gate {
            Some(gate) => {
                forward_swiglu(cpu, gate, &block.up, &self.update, active, &mut self.scratch)?
            }
            None => {
                block.up.forward(cpu, &self.update, active, &mut self.scratch)?;
                gelu(cpu, active);
            }
        }
        Ok(block.down.forward(cpu, active, &mut self.update, &mut self.scratch)?)
    }
}

//! The forward pass, and the cache that it extends.

use super::{Block, Model};
use crate::{Error, Result};
use halfbyte::Cpu;
use halfbyte::kv::{self, LayerCache, View};
use halfbyte::linear::{Scratch, forward_stacked, forward_swiglu};
use halfbyte::ops::{gelu, rotate};

/// Tokens that pass through the layers together. More would cost memory and gain no speed.
const CHUNK_TOKENS: usize = 256;

/// One sequence of tokens in a model, with its key-value cache.
pub struct Session<'a> {
    pub(crate) cpu: &'a Cpu,
    pub(crate) model: &'a Model,
    /// The caches hold all of these, or else none.
    tokens: Vec<u32>,
    caches: Vec<LayerCache>,
    key_bits: u32,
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
    /// An empty sequence with a 16-bit cache.
    pub fn new(cpu: &'a Cpu, model: &'a Model) -> Result<Self> {
        Self::with_cache(cpu, model, &kv::Options::new(16, 16))
    }

    /// An empty sequence with a cache of your choice. Each layer's window is the model's.
    pub fn with_cache(cpu: &'a Cpu, model: &'a Model, options: &kv::Options) -> Result<Self> {
        if options.window.is_some() {
            return Err(Error::Input("the model sets the cache's window; leave it unset".into()));
        }
        let shape =
            kv::Shape { batch: 1, heads: model.sizes.kv_heads, head_size: model.sizes.head_size };
        let cache_for = |block: &Block| {
            let mut options = options.clone();
            options.window = block.attention.window;
            LayerCache::new(shape, &options)
        };
        let caches = model.blocks.iter().map(cache_for).collect::<halfbyte::Result<_>>()?;
        let (key_bits, work) = (options.keys.bits, Workspace::default());
        Ok(Self { cpu, model, tokens: vec![], caches, key_bits, work, logits: vec![] })
    }

    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The bytes that the cache occupies.
    pub fn kv_bytes(&self) -> usize {
        self.kv_memory().bytes
    }

    /// The cache's size beside that of half precision.
    pub fn kv_memory(&self) -> kv::Memory {
        self.caches.iter().map(LayerCache::memory).sum()
    }

    /// How many layers keep their keys wider than asked, because they would lose too much.
    pub fn widened_layers(&self) -> usize {
        self.caches.iter().filter(|cache| cache.key_bits() > self.key_bits).count()
    }

    /// Forgets every token from position `len` on. If a sliding window has freed what the rest
    /// needs, the next feed computes the rest again.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        if self.caches.iter_mut().any(|cache| cache.crop(self.cpu, len).is_err()) {
            self.caches.iter_mut().for_each(LayerCache::reset);
        }
    }

    pub(crate) fn cached_tokens(&self) -> usize {
        self.caches.first().map_or(self.tokens.len(), LayerCache::len)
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
        let (len, cached) = (self.tokens.len(), self.cached_tokens());
        self.tokens.extend(tokens);
        if let Err(error) = self.compute(cached, wanted) {
            self.truncate(len);
            return Err(error);
        }
        Ok(&mut self.logits)
    }

    /// Passes the tokens from position `start` on through the model.
    fn compute(&mut self, start: usize, wanted: usize) -> Result<()> {
        let tokens = &self.tokens[start..];
        let (model, vocabulary) = (self.model, self.model.vocabulary());
        let head = &model.head.as_ref().unwrap_or(&model.embedding).slabs;
        self.logits.resize(wanted * vocabulary, 0.0);
        let (mut remaining, mut filled) = (tokens.len(), 0);
        for chunk in tokens.chunks(CHUNK_TOKENS) {
            let position = self.tokens.len() - remaining;
            remaining -= chunk.len();
            let outputs = wanted.saturating_sub(remaining).min(chunk.len());
            let work = &mut self.work;
            work.embed(model, chunk, position)?;
            for (depth, (block, cache)) in (1..).zip(model.blocks.iter().zip(&mut self.caches)) {
                let view = work.project(self.cpu, model, block, cache)?;
                // The last block has filled its cache; the rest of it matters only to the logits.
                if depth == model.blocks.len() {
                    work.keep_last(outputs, chunk.len());
                }
                work.attend(self.cpu, block, &view)?;
                work.feed_forward(self.cpu, block)?;
            }
            model.final_norm.apply_to_sum(self.cpu, &mut work.stream, &mut work.update)?;
            let logits = &mut self.logits[filled * vocabulary..][..outputs * vocabulary];
            forward_stacked(self.cpu, head, &work.update, logits, &mut work.scratch)?;
            filled += outputs;
        }
        // Unlike a search that stops early, this vectorizes.
        let is_finite = self.logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
        if is_finite { Ok(()) } else { Err(overflow()) }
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

fn overflow() -> Error {
    Error::Input("the model's activations overflowed; its weights or scales are damaged".into())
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
    ) -> Result<View> {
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
        cache.append(cpu, &self.keys, &self.values).map_err(|error| match error {
            halfbyte::Error::NonFiniteToken { .. } => overflow(),
            other => other.into(),
        })
    }

    /// Drops all but the last `kept` of `tokens` rows.
    fn keep_last(&mut self, kept: usize, tokens: usize) {
        for buffer in [&mut self.stream, &mut self.update, &mut self.queries] {
            buffer.drain(..buffer.len() / tokens * (tokens - kept));
        }
    }

    fn attend(&mut self, cpu: &Cpu, block: &Block, view: &View) -> Result<()> {
        let mixed = room(&mut self.wide, self.queries.len());
        view.attend(cpu, &block.attention.scores, &self.queries, mixed)?;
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

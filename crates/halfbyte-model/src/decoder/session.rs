//! One sequence, and the cache that it extends.

use super::Model;
use super::workspace::{Rows, Workspace};
use crate::{Error, Result};
use halfbyte::Cpu;
use halfbyte::kv::{self, LayerCache};

/// Tokens that pass through the layers together. More would cost memory and gain no speed.
const CHUNK_TOKENS: usize = 256;

/// One sequence of tokens in a model, with its key-value cache.
///
/// ```
/// # use halfbyte::kv;
/// # use halfbyte_model::Session;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/halfbyte-v1-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let model = halfbyte_model::Model::load(&cpu, &source, &Default::default())?;
/// let mut session = Session::with_cache(&cpu, &model, &kv::Options::new(4, 4))?;
/// assert_eq!(session.feed(&[3, 1, 4])?.len(), model.vocabulary());
/// session.truncate(2);
/// assert_eq!(session.tokens(), [3, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Session<'a> {
    pub(crate) cpu: &'a Cpu,
    pub(crate) model: &'a Model,
    /// The caches hold all of these, or else none.
    tokens: Vec<u32>,
    caches: Vec<LayerCache>,
    key_bits: u32,
    rows: Rows,
    work: Workspace,
    logits: Vec<f32>,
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
        let (caches, key_bits) = (model.caches(1, options)?, options.keys.bits);
        let (rows, work) = (Rows::default(), Workspace::default());
        Ok(Self { cpu, model, tokens: vec![], caches, key_bits, rows, work, logits: vec![] })
    }

    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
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
        self.logits.resize(wanted * vocabulary, 0.0);
        let (mut remaining, mut filled) = (tokens.len(), 0);
        for chunk in tokens.chunks(CHUNK_TOKENS) {
            let position = self.tokens.len() - remaining;
            remaining -= chunk.len();
            let outputs = wanted.saturating_sub(remaining).min(chunk.len());
            let (rows, work) = (&mut self.rows, &mut self.work);
            rows.embed(&model.entrance, chunk, position..)?;
            for (depth, (block, cache)) in (1..).zip(model.blocks.iter().zip(&mut self.caches)) {
                // Once the last block has filled its cache, the rest of it matters only to logits.
                let kept = if depth == model.blocks.len() { outputs } else { chunk.len() };
                work.pass(self.cpu, (&model.sizes, block), cache, rows, kept)?;
            }
            let logits = &mut self.logits[filled * vocabulary..][..outputs * vocabulary];
            model.predict(self.cpu, rows, work, logits)?;
            filled += outputs;
        }
        Ok(())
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

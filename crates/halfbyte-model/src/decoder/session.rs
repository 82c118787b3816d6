//! One sequence, and the cache that it extends.

use super::{Forward, Model, Pass, Rows, Sequence, Span};
use crate::{Error, Result};
use halfbyte::linear::Scratch;
use halfbyte::{Cpu, kv};

/// Tokens that pass through the layers together. More would cost memory and gain no speed.
const CHUNK_TOKENS: usize = 256;
/// Each expert gets only a share of a chunk, so a mixture takes more.
const MIXTURE_CHUNK_TOKENS: usize = 512;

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
    /// After a truncation, `sequence` may hold only the first of these.
    tokens: Vec<u32>,
    sequence: Sequence,
    key_bits: u32,
    /// Whether the last feed had several tokens, and so may have ended a prompt.
    follows_prompt: bool,
    rows: Rows,
    scratch: Scratch,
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
        Ok(Self {
            cpu,
            model,
            tokens: vec![],
            sequence: Sequence::new(&model.spec, options)?,
            key_bits: options.keys.bits,
            follows_prompt: false,
            rows: Rows::default(),
            scratch: Scratch::default(),
            logits: vec![],
        })
    }

    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The cache's size beside that of half precision. Both count any recurrent state.
    pub fn kv_memory(&self) -> kv::Memory {
        self.sequence.memory()
    }

    /// How many layers keep their keys wider than asked, because they would lose too much.
    pub fn widened_layers(&self) -> usize {
        self.sequence
            .caches
            .iter()
            .flatten()
            .filter(|cache| cache.key_bits() > self.key_bits)
            .count()
    }

    /// Forgets every token from position `len` on. If a sliding window has freed what the rest
    /// needs, the next feed computes the rest again. So does a recurrent model, from the nearest
    /// start or end of one of its last feeds of several tokens.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.sequence.truncate(self.cpu, len);
    }

    pub(crate) fn cached_tokens(&self) -> usize {
        self.sequence.len()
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
        let len = self.tokens.len();
        self.tokens.extend(tokens);
        self.sequence.aim_at(&self.model.spec, self.tokens.len());
        let is_prompt = tokens.len() > 1;
        if std::mem::replace(&mut self.follows_prompt, is_prompt) || is_prompt {
            self.sequence.take_snapshot();
        }
        if let Err(error) = self.compute(wanted) {
            self.truncate(len);
            return Err(error);
        }
        Ok(&mut self.logits)
    }

    /// Passes the tokens that the sequence lacks through the model.
    fn compute(&mut self, wanted: usize) -> Result<()> {
        let (cpu, model, tokens) = (self.cpu, self.model, &self.tokens[self.sequence.len()..]);
        let chunk_len = if model.spec.has_experts() { MIXTURE_CHUNK_TOKENS } else { CHUNK_TOKENS };
        let mut forward = Forward { cpu, model, scratch: &mut self.scratch, tap: None };
        self.logits.resize(wanted * model.vocabulary(), 0.0);
        let (mut remaining, mut unfilled) = (tokens.len(), &mut self.logits[..]);
        for chunk in tokens.chunks(chunk_len) {
            remaining -= chunk.len();
            let outputs = wanted.saturating_sub(remaining).min(chunk.len());
            let logits = unfilled.split_off_mut(..outputs * model.vocabulary()).unwrap_or_default();
            let span = Span::new(&model.spec, &mut self.sequence, chunk, outputs);
            Pass::run(&mut forward, vec![span], &mut self.rows, logits)?;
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

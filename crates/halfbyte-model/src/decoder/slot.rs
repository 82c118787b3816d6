//! A sequence's tokens, beside what the model remembers of them.

use super::{Model, Sequence, recurrent};
use crate::{Error, Result};
use halfbyte::{Cpu, kv};

/// A clone shares the cache's pages until it writes to them.
#[derive(Clone)]
pub(crate) struct Slot {
    /// After a truncation, `sequence` may hold only the first of these.
    pub(super) tokens: Vec<u32>,
    pub(super) sequence: Sequence,
    key_bits: u32,
    /// Whether the last feed had several tokens, and so may have ended a prompt.
    follows_prompt: bool,
}

impl Slot {
    pub(crate) fn new(model: &Model, options: &kv::Options) -> Result<Self> {
        if options.window.is_some() {
            return Err(Error::Input("the model sets the cache's window; leave it unset".into()));
        }
        Ok(Self {
            tokens: vec![],
            sequence: Sequence::new(&model.spec, options)?,
            key_bits: options.keys.bits,
            follows_prompt: false,
        })
    }

    pub(crate) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(crate) fn cached_tokens(&self) -> usize {
        self.sequence.len()
    }

    pub(crate) fn memory(&self) -> kv::Memory {
        self.sequence.memory()
    }

    pub(crate) fn widened_layers(&self) -> usize {
        let caches = self.sequence.caches.iter().flatten();
        caches.filter(|cache| cache.key_bits() > self.key_bits).count()
    }

    /// Forgets every token from position `len` on. Those of the last step leave no trace.
    pub(crate) fn truncate(&mut self, cpu: &Cpu, model: &Model, len: usize) {
        self.tokens.truncate(len);
        if let Some(kept) = self.sequence.kept_of_draft(len) {
            let Sequence { states, undo, .. } = &mut self.sequence;
            let mut layers = model.spec.layers.iter().zip(states).zip(&*undo);
            let rewound = layers.try_for_each(|((layer, state), undo)| {
                recurrent::rewind(cpu, model, &layer.mixer, state, undo, kept)
            });
            match rewound {
                Ok(()) => self.sequence.crop_caches(cpu, len),
                Err(_) => self.sequence.reset(),
            }
        }
        self.sequence.truncate(cpu, len);
        self.sequence.end_draft();
    }

    /// Keeps what it shares with `tokens`, but never their last, whose logits are needed.
    pub(crate) fn keep_shared(&mut self, cpu: &Cpu, model: &Model, tokens: &[u32]) {
        let shared = self.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        self.truncate(cpu, model, shared.min(tokens.len().saturating_sub(1)));
    }

    /// Makes the present length one that a recurrent model can return to.
    pub(crate) fn take_snapshot(&mut self) {
        self.sequence.take_snapshot();
    }

    /// The most drafted tokens that may follow the next one in a step.
    pub(crate) fn room_for_draft(&self, model: &Model, wanted: usize) -> usize {
        let next = self.tokens.len() + 1;
        let is_long = |len: usize| model.spec.ropes.iter().any(|rope| rope.is_long(len));
        // LongRoPE must change its frequencies at the same token as in plain decoding.
        let fits = |&len: &usize| len <= model.context() && is_long(len) == is_long(next);
        (next + 1..=next + wanted).take_while(fits).count()
    }

    pub(super) fn check(&self, model: &Model, tokens: &[u32]) -> Result<()> {
        let len = self.tokens.len() + tokens.len();
        let context = model.context();
        if tokens.is_empty() {
            return Err(Error::Input("the prompt has no tokens; give some text".into()));
        }
        if len > context {
            return Err(Error::Input(format!(
                "the prompt has {len} tokens, but the model's context holds {context}; shorten it"
            )));
        }
        model.check_tokens(tokens)
    }

    /// Gets ready for `count` more tokens.
    pub(super) fn prepare(&mut self, model: &Model, count: usize, is_prompt: bool) {
        self.sequence.end_draft();
        self.sequence.aim_at(&model.spec, self.tokens.len() + count);
        if std::mem::replace(&mut self.follows_prompt, is_prompt) || is_prompt {
            self.sequence.take_snapshot();
        }
    }
}

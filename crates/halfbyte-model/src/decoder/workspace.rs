//! Feeds tokens to slots: a prompt to one, or a step of decoding to several at once.

use super::{Forward, Model, Pass, Rows, Slot, Span};
use crate::Result;
use halfbyte::Cpu;
use halfbyte::linear::Scratch;
use std::sync::Arc;

/// Tokens that pass through the layers together. More would cost memory and gain no speed.
const CHUNK_TOKENS: usize = 256;
/// Each expert gets only a share of a chunk, so a mixture takes more.
const MIXTURE_CHUNK_TOKENS: usize = 512;

/// Asked before each layer. If it says yes, the work ends with
/// [`Error::Interrupted`](crate::Error::Interrupted).
#[doc(hidden)]
pub type Interrupt = Arc<dyn Fn() -> bool + Send + Sync + std::panic::RefUnwindSafe>;

/// Which logits must be exact.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Logits {
    All,
    /// Only so many of the largest. The others may come from a narrow head.
    Top(usize),
}

/// A slot's share of a step: its next token, and any that are drafted after it.
pub(crate) struct Feed<'a> {
    pub(crate) slot: &'a mut Slot,
    pub(crate) tokens: &'a [u32],
    pub(crate) exact: Logits,
}

/// The memory that passes reuse.
#[derive(Default)]
pub(crate) struct Workspace {
    rows: Rows,
    scratch: Scratch,
    logits: Vec<f32>,
    pub(crate) interrupt: Option<Interrupt>,
    /// Whether prompts do without long runs.
    pub(crate) is_precise: bool,
}

impl Workspace {
    /// Appends any number of tokens, and returns the logits of the last `wanted`. A failure leaves
    /// the slot's tokens as they were.
    pub(crate) fn prefill(
        &mut self,
        cpu: &Cpu,
        model: &Model,
        Feed { slot, tokens, exact }: Feed,
        wanted: usize,
    ) -> Result<&mut [f32]> {
        slot.check(model, tokens)?;
        let len = slot.tokens.len();
        slot.prepare(model, tokens.len(), tokens.len() > 1);
        slot.tokens.extend(tokens);
        if let Err(error) = self.catch_up(cpu, model, slot, wanted, exact) {
            slot.truncate(cpu, model, len);
            return Err(error);
        }
        Ok(&mut self.logits)
    }

    /// Appends a few tokens to each slot in one pass, and returns a row of logits for each token.
    /// Those have the bits that it would get alone. A failure leaves all tokens as they were.
    pub(crate) fn step(
        &mut self,
        cpu: &Cpu,
        model: &Model,
        feeds: &mut [Feed],
    ) -> Result<&mut [f32]> {
        feeds.iter().try_for_each(|feed| feed.slot.check(model, feed.tokens))?;
        if let Err(error) = self.try_step(cpu, model, feeds) {
            feeds
                .iter_mut()
                .for_each(|feed| feed.slot.truncate(cpu, model, feed.slot.tokens.len()));
            return Err(error);
        }
        feeds.iter_mut().for_each(|feed| feed.slot.tokens.extend(feed.tokens));
        Ok(&mut self.logits)
    }

    fn try_step(&mut self, cpu: &Cpu, model: &Model, feeds: &mut [Feed]) -> Result<()> {
        for Feed { slot, tokens, .. } in &mut *feeds {
            slot.prepare(model, tokens.len(), false);
            if slot.cached_tokens() < slot.tokens.len() {
                self.catch_up(cpu, model, slot, 0, Logits::All)?;
            }
            if tokens.len() > 1 {
                slot.sequence.begin_draft();
            }
        }
        let rows: usize = feeds.iter().map(|feed| feed.tokens.len()).sum();
        self.logits.resize(rows * model.vocabulary(), 0.0);
        let spans = feeds.iter_mut().map(|Feed { slot, tokens, exact }| {
            Span::new(&model.spec, &mut slot.sequence, tokens, tokens.len(), *exact)
        });
        self.scratch.allows_long_runs = false;
        let forward = &mut Forward { cpu, model, scratch: &mut self.scratch, tap: None };
        let interrupt = self.interrupt.as_ref();
        Pass::run(forward, spans.collect(), &mut self.rows, &mut self.logits, interrupt)
    }

    /// Passes the tokens that the slot's sequence lacks through the model.
    fn catch_up(
        &mut self,
        cpu: &Cpu,
        model: &Model,
        slot: &mut Slot,
        wanted: usize,
        exact: Logits,
    ) -> Result<()> {
        let tokens = &slot.tokens[slot.sequence.len()..];
        let chunk_len = if model.spec.has_experts() { MIXTURE_CHUNK_TOKENS } else { CHUNK_TOKENS };
        self.scratch.allows_long_runs = !self.is_precise;
        let forward = &mut Forward { cpu, model, scratch: &mut self.scratch, tap: None };
        self.logits.resize(wanted * model.vocabulary(), 0.0);
        let mut remaining = tokens.len();
        let mut unfilled = &mut self.logits[..];
        for chunk in tokens.chunks(chunk_len) {
            remaining -= chunk.len();
            let outputs = wanted.saturating_sub(remaining).min(chunk.len());
            let logits = unfilled.split_off_mut(..outputs * model.vocabulary()).unwrap_or_default();
            let span = Span::new(&model.spec, &mut slot.sequence, chunk, outputs, exact);
            Pass::run(forward, vec![span], &mut self.rows, logits, self.interrupt.as_ref())?;
        }
        Ok(())
    }
}

//! An answer while it is being written.

use super::drafter::Drafter;
use super::stop::Transcript;
use super::{Answer, Engine, Finish, GenerationConfig, Prompt, Sampler};
use crate::Result;
use crate::tokenizer::TextStream;
use std::ops::ControlFlow;
use std::time::Duration;

/// Takes each piece of an answer.
pub(super) type Stream<'a> = &'a mut dyn FnMut(&str) -> ControlFlow<()>;

pub(super) struct Reply {
    /// The prompt's, and then the answer's.
    pub(super) tokens: Vec<u32>,
    prompt_len: usize,
    /// The start of the prompt that is fed on its own.
    pub(super) history_len: usize,
    stop_tokens: Vec<u32>,
    max_tokens: usize,
    pub(super) sampler: Sampler,
    pub(super) drafter: Drafter,
    pieces: TextStream,
    transcript: Transcript,
    /// Set once it has ended.
    pub(super) outcome: Option<Result<Finish>>,
    pub(super) tally: Tally,
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) reused: usize,
    pub(super) drafted: usize,
    pub(super) accepted: usize,
    /// The tokens after the first, and the time of their steps.
    pub(super) decoded: usize,
    pub(super) decoding: Duration,
}

impl Reply {
    pub(super) fn new(engine: Engine, prompt: Prompt, config: &GenerationConfig) -> Result<Self> {
        config.check()?;
        let tokens = prompt.encode(engine.tokenizer, engine.model.context())?;
        // Special tokens leave no text in which a stop string could be found.
        let special_stops =
            config.stop_strings.iter().filter_map(|stop| engine.tokenizer.hidden_token(stop));
        let continues = !prompt.is_chat();
        Ok(Self {
            pieces: TextStream::new(engine.tokenizer, if continues { &tokens } else { &[] })?,
            prompt_len: tokens.len(),
            history_len: history_len(engine, prompt, &tokens)?,
            tokens,
            stop_tokens: config.stop_tokens.iter().copied().chain(special_stops).collect(),
            max_tokens: config.max_tokens,
            sampler: Sampler::new(config.sampling.clone())?,
            drafter: Drafter::default(),
            transcript: Transcript::new(config.stop_strings.clone()),
            outcome: None,
            tally: Tally::default(),
        })
    }

    pub(super) fn is_started(&self) -> bool {
        self.tokens.len() > self.prompt_len || self.outcome.is_some()
    }

    pub(super) fn tokens_left(&self) -> usize {
        self.max_tokens - (self.tokens.len() - self.prompt_len)
    }

    /// Draws the next token. Returns it if the answer goes on.
    pub(super) fn draw(
        &mut self,
        engine: Engine,
        logits: &mut [f32],
        stream: Stream,
    ) -> Option<u32> {
        self.outcome = self.try_draw(engine, logits, stream).transpose();
        self.tokens.last().copied().filter(|_| self.outcome.is_none())
    }

    fn try_draw(
        &mut self,
        engine: Engine,
        logits: &mut [f32],
        stream: Stream,
    ) -> Result<Option<Finish>> {
        let token = self.sampler.draw(engine.cpu, logits, &self.tokens)?;
        let mut finish = Finish::Stop;
        if !self.stop_tokens.contains(&token) {
            self.tokens.push(token);
            let piece = self.pieces.push(engine.tokenizer, token)?;
            if self.show(&piece, false, stream).is_break() {
                return Ok(Some(Finish::Cancelled));
            } else if self.transcript.is_stopped {
                return Ok(Some(Finish::Stop));
            } else if self.tokens_left() == 0 {
                finish = Finish::MaxTokens;
            } else if self.tokens.len() > engine.model.context() {
                finish = Finish::Context;
            } else {
                return Ok(None);
            }
        }
        let rest = self.pieces.held_back(engine.tokenizer)?;
        let _ = self.show(&rest, true, stream);
        Ok(Some(if self.transcript.is_stopped { Finish::Stop } else { finish }))
    }

    fn show(&mut self, piece: &str, is_last: bool, stream: Stream) -> ControlFlow<()> {
        match self.transcript.push(piece, is_last) {
            "" => ControlFlow::Continue(()),
            shown => stream(shown),
        }
    }

    pub(super) fn into_answer(mut self) -> Result<Answer> {
        let Tally { reused, drafted, accepted, decoded, decoding } = self.tally;
        Ok(Answer {
            finish: self.outcome.unwrap_or(Ok(Finish::Cancelled))?,
            text: self.transcript.into_shown(),
            tokens: self.tokens.split_off(self.prompt_len),
            prompt: self.tokens,
            reused_tokens: reused,
            drafted,
            accepted,
            tokens_per_second: (!decoding.is_zero())
                .then(|| decoded as f64 / decoding.as_secs_f64()),
        })
    }
}

/// The next turn may render this answer and its opening differently. A recurrent state cannot be
/// cropped, so the messages are fed on their own, which leaves a snapshot at their end. Where a
/// prompt is cut changes how it rounds, so batches cut there too.
fn history_len(engine: Engine, prompt: Prompt, tokens: &[u32]) -> Result<usize> {
    if !prompt.is_chat() || !engine.model.spec.is_recurrent() {
        return Ok(0);
    }
    let history = engine.tokenizer.encode(&prompt.render(engine.tokenizer, false)?, false)?;
    let shared = history.iter().zip(tokens).take_while(|(a, b)| a == b).count();
    Ok(shared.min(tokens.len().saturating_sub(1)))
}

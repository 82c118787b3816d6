//! Answers for one conversation.

use super::costs::Costs;
use super::drafter::Drafter;
use super::reply::{Reply, Stream};
use super::step::{self, Turn};
use super::{Answer, Engine, GenerationConfig, Prompt, Sampler, Speculation};
use crate::{Result, Session, Tokenizer};
use std::mem::swap;
use std::ops::ControlFlow;

/// Answers prompts. Whatever a prompt shares with the last exchange is not computed again.
///
/// ```no_run
/// # use halfbyte_model::{Generator, Message, Prompt, Session};
/// # use std::ops::ControlFlow;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let model = halfbyte_model::Model::load(&cpu, &source, &Default::default())?;
/// # let tokenizer = halfbyte_model::Tokenizer::load(&source)?;
/// # let config = halfbyte_model::GenerationConfig::load(&source, &tokenizer)?;
/// let mut generator = Generator::new(Session::new(&cpu, &model)?, &tokenizer, config)?;
/// generator.answer(Prompt::Chat(&[Message::new("user", "Hello")]), |piece| {
///     print!("{piece}");
///     ControlFlow::Continue(())
/// })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Generator<'a> {
    session: Session<'a>,
    tokenizer: &'a Tokenizer,
    config: GenerationConfig,
    speculation: &'a Speculation,
    /// These two are lent to each answer.
    sampler: Sampler,
    drafter: Drafter,
    costs: Costs,
}

impl<'a> Generator<'a> {
    /// Generates in `session`, with [`Speculation::Lookup`].
    pub fn new(
        session: Session<'a>,
        tokenizer: &'a Tokenizer,
        config: GenerationConfig,
    ) -> Result<Self> {
        config.check()?;
        Ok(Self {
            sampler: Sampler::new(config.sampling.clone())?,
            session,
            tokenizer,
            config,
            speculation: &Speculation::Lookup,
            drafter: Drafter::default(),
            costs: Costs::default(),
        })
    }

    /// Drafts in another way.
    pub fn with_speculation(self, speculation: &'a Speculation) -> Self {
        Self { speculation, drafter: Drafter::default(), ..self }
    }

    /// The session, which holds the last exchange.
    pub fn session(&self) -> &Session<'a> {
        &self.session
    }

    /// Calls `stream` with each piece of the answer, which is always whole characters.
    pub fn answer(
        &mut self,
        prompt: Prompt,
        mut stream: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Answer> {
        let Session { cpu, model, .. } = self.session;
        let engine =
            Engine { cpu, model, tokenizer: self.tokenizer, speculation: self.speculation };
        let mut reply = Reply::new(engine, prompt, &self.config)?;
        self.session.slot.keep_shared(cpu, model, &reply.tokens);
        reply.tally.reused = self.session.slot.cached_tokens();
        self.swap_state(&mut reply);
        let written = self.write(engine, &mut reply, &mut stream);
        self.swap_state(&mut reply);
        written.and(reply.into_answer())
    }

    fn swap_state(&mut self, reply: &mut Reply) {
        swap(&mut self.sampler, &mut reply.sampler);
        swap(&mut self.drafter, &mut reply.drafter);
    }

    fn write(&mut self, engine: Engine, reply: &mut Reply, stream: Stream) -> Result<()> {
        let Session { slot, workspace, .. } = &mut self.session;
        step::start(engine, workspace, Turn { slot, reply }, stream)?;
        while reply.outcome.is_none() {
            let turns = &mut [Turn { slot, reply }];
            step::advance(engine, workspace, &mut self.costs, turns, &mut |_, piece| {
                stream(piece)
            })?;
        }
        Ok(())
    }
}

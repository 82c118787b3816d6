//! Text generation.

mod prompt;
mod sampling;

pub use prompt::{Prompt, check_prompt};
pub use sampling::Sampling;
pub(crate) use sampling::{Sampler, likeliest};

use crate::settings::Settings;
use crate::tokenizer::TextStream;
use crate::{Error, Message, Result, Session, Source, Tokenizer};
use serde_json::{Value, json};
use std::ops::ControlFlow;

const DEFAULT_MAX_TOKENS: usize = 1024;

/// When to stop and how to draw tokens.
///
/// ```no_run
/// # use halfbyte_model::GenerationConfig;
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let tokenizer = halfbyte_model::Tokenizer::load(&source)?;
/// let mut config = GenerationConfig::load(&source, &tokenizer)?;
/// config.max_tokens = 100;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct GenerationConfig {
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// Tokens that end an answer.
    pub stop_tokens: Vec<u32>,
    /// The longest answer.
    pub max_tokens: usize,
}

impl GenerationConfig {
    /// The model's own defaults, from `generation_config.json` or else from `config.json`.
    pub fn load(source: &Source, tokenizer: &Tokenizer) -> Result<Self> {
        let own = source.settings("generation_config.json")?;
        let config = own.as_ref().unwrap_or(&source.config);
        refuse_unimplemented(config)?;
        let sampling = Sampling::from_config(config)?;
        match refuse_unimplemented_filters(config) {
            Err(error) if sampling.temperature > 0.0 => return Err(error),
            Err(error) => source.observer.notice(&format!("{error}; greedy decoding is the same")),
            Ok(()) => {}
        }
        Ok(Self {
            sampling,
            stop_tokens: stop_tokens(source, tokenizer)?,
            max_tokens: config.count("max_new_tokens", Some(DEFAULT_MAX_TOKENS), usize::MAX)?,
        })
    }
}

pub(crate) fn stop_tokens(source: &Source, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let generation = source.settings("generation_config.json")?.unwrap_or_default();
    let text_model = source.config.section("text_config")?.unwrap_or_default();
    let given =
        end_tokens(&generation)?.or(end_tokens(&source.config)?).or(end_tokens(&text_model)?);
    let mut tokens = given.unwrap_or_default();
    let is_wrapped = !text_model.values.is_empty();
    // A wrapper's config may list only the end of a document.
    if tokens.is_empty() || is_wrapped && generation.values.is_empty() {
        tokens.extend(tokenizer.special("eos_token").filter(|token| !tokens.contains(token)));
    }
    Ok(tokens)
}

fn end_tokens(config: &Settings) -> Result<Option<Vec<u32>>> {
    const KEY: &str = "eos_token_id";
    if config.raw(KEY).is_some_and(Value::is_array) {
        return config.get(KEY);
    }
    Ok(config.get(KEY)?.map(|token| vec![token]))
}

fn refuse_unimplemented(config: &Settings) -> Result<()> {
    for key in ["num_beams", "guidance_scale", "encoder_repetition_penalty"] {
        config.allow_only(key, &[json!(1)])?;
    }
    for key in ["min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"] {
        config.allow_only(key, &[json!(0)])?;
    }
    for key in [
        "bad_words_ids",
        "suppress_tokens",
        "begin_suppress_tokens",
        "sequence_bias",
        "stop_strings",
        "forced_bos_token_id",
        "forced_eos_token_id",
    ] {
        config.allow_only(key, &[])?;
    }
    Ok(())
}

/// These only narrow the tokens that sampling draws from.
fn refuse_unimplemented_filters(config: &Settings) -> Result<()> {
    config.allow_only("typical_p", &[json!(1)])?;
    config.allow_only("epsilon_cutoff", &[json!(0)])?;
    config.allow_only("eta_cutoff", &[json!(0)])?;
    config.allow_only("top_h", &[])
}

/// Why an answer ended.
///
/// ```no_run
/// # use halfbyte_model::{Finish, Prompt};
/// # use std::ops::ControlFlow;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let model = halfbyte_model::Model::load(&cpu, &source, &Default::default())?;
/// # let tokenizer = halfbyte_model::Tokenizer::load(&source)?;
/// # let config = halfbyte_model::GenerationConfig::load(&source, &tokenizer)?;
/// # let mut generator = halfbyte_model::Generator::new(halfbyte_model::Session::new(&cpu, &model)?, &tokenizer, config)?;
/// let answer = generator.answer(Prompt::Text("Once"), |_| ControlFlow::Break(()))?;
/// assert_eq!(answer.finish, Finish::Cancelled);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model gave a stop token.
    Stop,
    /// The answer reached its limit.
    MaxTokens,
    /// The model's context is full.
    Context,
    /// The caller broke off.
    Cancelled,
}

/// A finished answer.
///
/// ```no_run
/// # use halfbyte_model::{Answer, Prompt};
/// # use std::ops::ControlFlow;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let model = halfbyte_model::Model::load(&cpu, &source, &Default::default())?;
/// # let tokenizer = halfbyte_model::Tokenizer::load(&source)?;
/// # let config = halfbyte_model::GenerationConfig::load(&source, &tokenizer)?;
/// # let mut generator = halfbyte_model::Generator::new(halfbyte_model::Session::new(&cpu, &model)?, &tokenizer, config)?;
/// let answer: Answer = generator.answer(Prompt::Text("Once"), |_| ControlFlow::Continue(()))?;
/// println!("{} ({} tokens)", answer.text, answer.tokens.len());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer {
    /// Everything that was streamed.
    pub text: String,
    /// The tokens of the answer, without a stop token.
    pub tokens: Vec<u32>,
    /// The tokens of the prompt.
    pub prompt: Vec<u32>,
    /// How many of the prompt's tokens were in the cache already.
    pub reused_tokens: usize,
    /// Why it ended.
    pub finish: Finish,
}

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
    sampler: Sampler,
}

impl<'a> Generator<'a> {
    /// Generates in `session`.
    pub fn new(
        session: Session<'a>,
        tokenizer: &'a Tokenizer,
        config: GenerationConfig,
    ) -> Result<Self> {
        if config.max_tokens == 0 {
            return Err(Error::Input("max_tokens must be at least 1".into()));
        }
        Ok(Self { sampler: Sampler::new(config.sampling.clone())?, session, tokenizer, config })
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
        let (cpu, context) = (self.session.cpu, self.session.model.context());
        let mut sequence = prompt.encode(self.tokenizer, context)?;
        let prompt_len = sequence.len();
        let continues = matches!(prompt, Prompt::Text(_));
        let mut pieces = TextStream::new(self.tokenizer, if continues { &sequence } else { &[] })?;
        // The last token is always fed, since its logits are needed.
        let shared = self.session.tokens().iter().zip(&sequence).take_while(|(a, b)| a == b);
        self.session.truncate(shared.count().min(prompt_len.saturating_sub(1)));
        let reused_tokens = self.session.cached_tokens();

        if let Prompt::Chat(messages) = prompt {
            self.feed_history(messages, &sequence)?;
        }

        let mut text = String::new();
        let mut show = |piece: String| {
            text.push_str(&piece);
            piece.is_empty() || stream(&piece).is_continue()
        };
        let finish = loop {
            let logits = self.session.feed(&sequence[self.session.tokens().len()..])?;
            let token = self.sampler.draw(cpu, logits, &sequence)?;
            if self.config.stop_tokens.contains(&token) {
                break Finish::Stop;
            }
            sequence.push(token);
            if !show(pieces.push(token)?) {
                break Finish::Cancelled;
            } else if sequence.len() - prompt_len == self.config.max_tokens {
                break Finish::MaxTokens;
            } else if sequence.len() > context {
                break Finish::Context;
            }
        };
        if finish != Finish::Cancelled {
            show(pieces.held_back()?);
        }
        let tokens = sequence.split_off(prompt_len);
        Ok(Answer { text, tokens, prompt: sequence, reused_tokens, finish })
    }

    /// The next turn may render this answer and its opening differently. A recurrent state cannot
    /// be cropped, so the messages are fed on their own, which leaves a snapshot at their end.
    fn feed_history(&mut self, messages: &[Message], prompt: &[u32]) -> Result<()> {
        if !self.session.model.spec.is_recurrent() {
            return Ok(());
        }
        let history = self.tokenizer.encode(&self.tokenizer.render(messages, false)?, false)?;
        let shared = history.iter().zip(prompt).take_while(|(a, b)| a == b).count();
        let unfed = self.session.tokens().len()..shared.min(prompt.len().saturating_sub(1));
        if !unfed.is_empty() {
            self.session.feed(&prompt[unfed])?;
        }
        Ok(())
    }
}

//! What generation returns.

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
    /// The model gave a stop token or a stop string.
    Stop,
    /// The answer reached its limit.
    MaxTokens,
    /// The model's context is full.
    Context,
    /// The caller broke off.
    Cancelled,
}

impl Finish {
    /// Its name in JSON and in Python.
    #[doc(hidden)]
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::MaxTokens => "max_tokens",
            Self::Context => "context",
            Self::Cancelled => "interrupted",
        }
    }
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
#[derive(Debug, Clone)]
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
    /// The tokens that were drafted. This and the next two vary between runs, and `==` ignores them.
    pub drafted: usize,
    /// How many of those were right.
    pub accepted: usize,
    /// The rate of decoding, if anything followed the first token.
    pub tokens_per_second: Option<f64>,
}

impl PartialEq for Answer {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
            && self.tokens == other.tokens
            && self.prompt == other.prompt
            && self.reused_tokens == other.reused_tokens
            && self.finish == other.finish
    }
}

impl Eq for Answer {}

//! Tokenizes a prompt, at a cost that is bounded by the model's context.

use crate::architecture::Spec;
use crate::{Error, Message, Result, Source, Tokenizer};
use serde_json::{Map, Value, json};
use std::borrow::Cow;
use std::collections::BTreeSet;

/// A long text is first counted in pieces, since tokenizing takes a hundred bytes for each of its own.
const PIECE_BYTES: usize = 1 << 15;
/// Far more tokens than cutting a text in two can add.
const TOKENS_PER_CUT: usize = 64;

/// What a generator is asked to continue.
///
/// ```
/// # use halfbyte_model::{Message, Prompt};
/// let continued = Prompt::Text("The capital of France is");
/// let answered = Prompt::Chat(&[Message::new("user", "What is the capital of France?")]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// Plain text.
    Text(&'a str),
    /// A conversation, to which the answer is the assistant's next turn.
    Chat(&'a [Message]),
    /// The same, with further variables for the chat template, such as `tools`.
    #[doc(hidden)]
    ChatWith(&'a [Message], &'a Map<String, Value>),
}

impl<'a> Prompt<'a> {
    /// The text that the model reads. With `opens_answer`, a chat ends in the assistant's next turn.
    #[doc(hidden)]
    pub fn render(self, tokenizer: &Tokenizer, opens_answer: bool) -> Result<Cow<'a, str>> {
        match self {
            Self::Text(text) => Ok(text.into()),
            Self::Chat(messages) => Ok(tokenizer.render(messages, opens_answer)?.into()),
            Self::ChatWith(messages, variables) => {
                let mut variables = variables.clone();
                variables.insert("messages".into(), json!(messages));
                variables.insert("add_generation_prompt".into(), opens_answer.into());
                Ok(tokenizer.render_variables(variables.into())?.into())
            }
        }
    }

    pub(super) fn is_chat(self) -> bool {
        !matches!(self, Self::Text(_))
    }

    pub(super) fn encode(self, tokenizer: &Tokenizer, context: usize) -> Result<Vec<u32>> {
        // A template writes its own special tokens.
        encode(&self.render(tokenizer, true)?, !self.is_chat(), tokenizer, context)
    }

    /// Refuses it if a model with this tokenizer and context would.
    #[doc(hidden)]
    pub fn check(self, tokenizer: &Tokenizer, context: usize) -> Result<()> {
        // The template would copy a huge message several times.
        if let Self::Chat([.., last]) | Self::ChatWith([.., last], _) = self {
            refuse_far_too_long(last.content(), tokenizer, context)?;
        }
        if self.encode(tokenizer, context)?.is_empty() {
            return Err(Error::Input("the prompt has no tokens; give some text".into()));
        }
        Ok(())
    }
}

pub(super) fn encode(
    text: &str,
    special: bool,
    tokenizer: &Tokenizer,
    context: usize,
) -> Result<Vec<u32>> {
    refuse_far_too_long(text, tokenizer, context)?;
    let tokens = tokenizer.encode(text, special)?;
    if tokens.len() > context {
        return Err(too_long(tokens.len(), context));
    }
    Ok(tokens)
}

/// Refuses a prompt that the model could not take, before its weights are loaded.
#[doc(hidden)]
pub fn check_prompt(source: &Source, tokenizer: &Tokenizer, prompt: Prompt) -> Result<()> {
    prompt.check(tokenizer, Spec::new(&source.config, &BTreeSet::new())?.context)
}

fn refuse_far_too_long(text: &str, tokenizer: &Tokenizer, context: usize) -> Result<()> {
    if text.len() <= PIECE_BYTES.max(context) {
        return Ok(());
    }
    let refusal = || too_long(format!("more than {context}"), context);
    if text.len() > context.saturating_mul(tokenizer.longest_token()) {
        return Err(refusal());
    }
    let (mut rest, mut tokens) = (text, 0);
    while !rest.is_empty() {
        let piece;
        (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
        tokens += tokenizer.encode(piece, false)?.len().saturating_sub(TOKENS_PER_CUT);
        if tokens > context {
            return Err(refusal());
        }
    }
    Ok(())
}

pub(super) fn too_long(tokens: impl std::fmt::Display, context: usize) -> Error {
    Error::Input(format!(
        "the prompt has {tokens} tokens, but the model's context holds {context}; shorten it"
    ))
}

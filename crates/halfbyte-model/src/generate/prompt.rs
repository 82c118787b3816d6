//! Tokenizes a prompt, at a cost that is bounded by the model's context.

use crate::architecture::Spec;
use crate::{Error, Message, Result, Source, Tokenizer};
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
}

impl Prompt<'_> {
    pub(super) fn encode(self, tokenizer: &Tokenizer, context: usize) -> Result<Vec<u32>> {
        let tokens = match self {
            Self::Text(text) => {
                refuse_far_too_long(text, tokenizer, context)?;
                tokenizer.encode(text, true)?
            }
            Self::Chat(messages) => {
                let text = tokenizer.render(messages, true)?;
                refuse_far_too_long(&text, tokenizer, context)?;
                tokenizer.encode(&text, false)?
            }
        };
        if tokens.len() > context {
            return Err(too_long(tokens.len(), context));
        }
        Ok(tokens)
    }
}

/// Refuses a prompt that the model could not take, before its weights are loaded.
#[doc(hidden)]
pub fn check_prompt(source: &Source, tokenizer: &Tokenizer, prompt: Prompt) -> Result<()> {
    let context = Spec::new(&source.config, &BTreeSet::new())?.context;
    // The template would copy a huge message several times.
    if let Prompt::Chat([.., last]) = prompt {
        refuse_far_too_long(last.content(), tokenizer, context)?;
    }
    prompt.encode(tokenizer, context).map(drop)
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

fn too_long(tokens: impl std::fmt::Display, context: usize) -> Error {
    Error::Input(format!(
        "the prompt has {tokens} tokens, but the model's context holds {context}; shorten it"
    ))
}

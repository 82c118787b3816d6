//! Turns tokens into text as they arrive, without splitting a character.

use super::Tokenizer;
use crate::Result;

pub(crate) struct TextStream {
    /// The tokens last shown, which decide the spacing of what follows, and those held back.
    window: Vec<u32>,
    shown_tokens: usize,
    shown_text: String,
}

impl TextStream {
    /// A stream that continues the text of `before`.
    pub(crate) fn new(tokenizer: &Tokenizer, before: &[u32]) -> Result<Self> {
        let shown_text = tokenizer.decode(before)?;
        Ok(Self { window: before.into(), shown_tokens: before.len(), shown_text })
    }

    /// The text that `token` completes, which may be none.
    pub(crate) fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<String> {
        self.window.push(token);
        let piece = self.held_back(tokenizer)?;
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.shown_tokens);
        self.shown_tokens = self.window.len();
        self.shown_text = tokenizer.decode(&self.window)?;
        Ok(piece)
    }

    /// The text not yet shown. An unfinished character appears as U+FFFD.
    pub(crate) fn held_back(&self, tokenizer: &Tokenizer) -> Result<String> {
        match tokenizer.decode(&self.window)?.strip_prefix(&self.shown_text) {
            Some(piece) => Ok(piece.into()),
            // An invalid byte spoils the whole run of byte tokens that it joins.
            None => tokenizer.decode(&self.window[self.shown_tokens..]),
        }
    }
}

//! What comes before the next message: the system message and the earlier turns.

use halfbyte_model::{Message, Prompt};
use serde_json::{Map, Value};

#[derive(Clone)]
pub(super) struct History {
    /// Otherwise each message is continued as plain text, and nothing is kept.
    is_chat: bool,
    system: Option<Message>,
    /// Each is the user's turn and the answer.
    exchanges: Vec<[Message; 2]>,
    /// For the chat template.
    pub(super) variables: Map<String, Value>,
}

impl History {
    pub(super) fn new(is_chat: bool, system: Option<&str>, variables: Map<String, Value>) -> Self {
        let mut history = Self { is_chat, system: None, exchanges: vec![], variables };
        history.set_system(system);
        history
    }

    pub(super) fn is_chat(&self) -> bool {
        self.is_chat
    }

    pub(super) fn set_system(&mut self, text: Option<&str>) {
        self.system = text.map(|text| Message::new("system", text));
    }

    pub(super) fn exchanges(&self) -> usize {
        self.exchanges.len()
    }

    pub(super) fn push(&mut self, question: &str, answer: &str) {
        if self.is_chat {
            self.exchanges
                .push([Message::new("user", question), Message::new("assistant", answer)]);
        }
    }

    /// The same without its oldest `count` exchanges.
    pub(super) fn without(&self, count: usize) -> Self {
        let mut shorter = self.clone();
        shorter.exchanges.drain(..count);
        shorter
    }

    /// Calls `consume` with the prompt that ends in the user's `text`.
    pub(super) fn ask<T>(&self, text: &str, consume: impl FnOnce(Prompt) -> T) -> T {
        match self.is_chat {
            true => self.continue_with(&[Message::new("user", text)], consume),
            false => consume(Prompt::Text(text)),
        }
    }

    /// Calls `consume` with the prompt that ends in `turns`.
    pub(super) fn continue_with<T>(
        &self,
        turns: &[Message],
        consume: impl FnOnce(Prompt) -> T,
    ) -> T {
        let messages = [self.system.as_slice(), self.exchanges.as_flattened(), turns].concat();
        consume(Prompt::ChatWith(&messages, &self.variables))
    }
}

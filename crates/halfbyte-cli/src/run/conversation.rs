//! Answers at a terminal, or to one prompt.

use super::{Arguments, answer_fields, with_user_turn};
use crate::console::{Console, print, print_line};
use crate::options::report_widening;
use crate::signals::CtrlC;
use anyhow::Context;
use halfbyte_model::{Error, Finish, Generator, Message, Observer, Prompt};
use serde_json::Value;
use std::io::{Write, stderr, stdin};
use std::ops::ControlFlow;

pub(super) struct Conversation<'a> {
    pub(super) generator: Generator<'a>,
    /// Absent when prompts are continued as plain text.
    pub(super) history: Option<Vec<Message>>,
    pub(super) arguments: &'a Arguments,
    pub(super) console: &'a Console,
}

impl Conversation<'_> {
    pub(super) fn chat(&mut self) -> anyhow::Result<()> {
        self.console.notice("type a message; Ctrl-C stops an answer, and Ctrl-D leaves");
        loop {
            write!(stderr(), "> ")?;
            let mut line = String::new();
            if stdin().read_line(&mut line).context("cannot read standard input")? == 0 {
                return Ok(writeln!(stderr())?);
            }
            if line.trim().is_empty() {
                continue;
            }
            match self.reply(line.trim_end_matches(['\r', '\n']), Some(CtrlC::claim())) {
                // A message that does not fit costs only itself, and not the conversation.
                Err(error) if matches!(error.downcast_ref(), Some(Error::Input(_))) => {
                    self.console.error(&error.to_string());
                }
                result => result?,
            }
        }
    }

    pub(super) fn reply(&mut self, text: &str, ctrl_c: Option<CtrlC>) -> anyhow::Result<()> {
        let mut messages = with_user_turn(&self.history, text);
        let prompt = messages.as_deref().map_or(Prompt::Text(text), Prompt::Chat);
        let (json, mut printed) = (self.arguments.common.json, Ok(()));
        let widened_before = self.generator.session().widened_layers();
        let answer = self.generator.answer(prompt, |piece| {
            printed = if json { Ok(()) } else { print(piece) };
            let is_over = printed.is_err() || ctrl_c.as_ref().is_some_and(CtrlC::was_pressed);
            if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        printed?;
        let notice = match answer.finish {
            Finish::MaxTokens if self.arguments.max_tokens.is_none() => {
                Some("the answer was cut off; raise --max-tokens")
            }
            Finish::Context => Some("the answer was cut off: the model's context is full"),
            Finish::Cancelled => Some("the answer was stopped"),
            _ => None,
        };
        if json {
            print_line(Value::Object(answer_fields(&answer)))?;
        } else {
            print_line("")?;
        }
        notice.into_iter().for_each(|notice| self.console.notice(notice));
        if widened_before == 0 {
            report_widening(self.console, self.generator.session().widened_layers());
        }
        messages
            .iter_mut()
            .for_each(|messages| messages.push(Message::new("assistant", &answer.text)));
        self.history = messages;
        Ok(())
    }
}

//! Answers one message, and shows the answer as it arrives.

use super::answer_fields;
use super::history::History;
use super::thinking::{Parts, Splitter};
use crate::console::{Console, print, print_line};
use crate::options::report_widening;
use crate::signals::CtrlC;
use halfbyte_model::{Finish, Generator, Observer, Tokenizer};
use serde_json::Value;
use std::io::{IsTerminal, Write, stderr};
use std::ops::ControlFlow;

pub(super) struct Conversation<'a> {
    pub(super) generator: Generator<'a>,
    pub(super) tokenizer: &'a Tokenizer,
    pub(super) history: History,
    pub(super) console: &'a Console,
    pub(super) json: bool,
    /// Whether thinking goes to stderr, and stays out of the history.
    pub(super) parts_thinking: bool,
    /// Whether an answer that reaches `--max-tokens` gets a note.
    pub(super) marks_limit: bool,
}

impl Conversation<'_> {
    pub(super) fn reply(&mut self, text: &str, ctrl_c: Option<CtrlC>) -> anyhow::Result<()> {
        let widened_before = self.generator.session().widened_layers();
        let mut screen = Screen { is_silent: self.json, ..Screen::default() };
        let answer = self.history.ask(text, |prompt| {
            if self.parts_thinking {
                screen.splitter = Some(Splitter::after(&prompt.render(self.tokenizer, true)?));
            }
            let mut shown = Ok(());
            let answer = self.generator.answer(prompt, |piece| {
                shown = screen.push(piece);
                let is_over = shown.is_err() || ctrl_c.as_ref().is_some_and(CtrlC::was_pressed);
                if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
            shown.map(|()| answer)
        })?;
        self.history.push(text, &screen.finish()?);
        if self.json {
            print_line(Value::Object(answer_fields(&answer)))?;
        }
        let notice = match answer.finish {
            Finish::MaxTokens if self.marks_limit => {
                Some("the answer was cut off; raise --max-tokens")
            }
            Finish::Context => Some("the answer was cut off: the model's context is full"),
            Finish::Cancelled => Some("the answer was stopped"),
            _ => None,
        };
        notice.into_iter().for_each(|notice| self.console.notice(notice));
        if widened_before == 0 {
            report_widening(self.console, self.generator.session().widened_layers());
        }
        Ok(())
    }
}

/// Shows thinking dimmed on stderr, and the answer on stdout.
#[derive(Default)]
struct Screen {
    is_silent: bool,
    splitter: Option<Splitter>,
    is_thinking: bool,
    answer: String,
}

impl Screen {
    fn push(&mut self, piece: &str) -> anyhow::Result<()> {
        let parts = match &mut self.splitter {
            Some(splitter) => splitter.push(piece),
            None => Parts { answer: piece.into(), ..Parts::default() },
        };
        self.show(&parts)
    }

    /// Ends the line, and returns the answer without any thinking.
    fn finish(mut self) -> anyhow::Result<String> {
        let rest = self.splitter.take().map(Splitter::finish);
        self.show(&rest.unwrap_or_default())?;
        if !self.is_silent {
            print_line("")?;
        }
        Ok(self.answer)
    }

    fn show(&mut self, parts: &Parts) -> anyhow::Result<()> {
        if !parts.thinking.is_empty() {
            if !std::mem::replace(&mut self.is_thinking, true) {
                print_dimmed("Thinking:\n");
            }
            print_dimmed(&parts.thinking);
        }
        if !parts.answer.is_empty() && std::mem::take(&mut self.is_thinking) {
            print_dimmed("\n\n");
        }
        self.answer.push_str(&parts.answer);
        if self.is_silent { Ok(()) } else { print(&parts.answer) }
    }
}

fn print_dimmed(text: &str) {
    let has_color = stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let (dim, reset) = if has_color { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    // With stderr gone, the answer still counts.
    let _ = write!(stderr(), "{dim}{text}{reset}");
}

//! Reads what a person types, with line editing, history and pasting.

use anyhow::Context;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use std::io::{IsTerminal, Write, stderr, stdin};

const PROMPT: &str = "> ";

#[cfg(unix)]
static FIRST_MODE: std::sync::OnceLock<rustix::termios::Termios> = std::sync::OnceLock::new();

/// Without an editor if stderr is not a terminal, since a program then drives the chat.
pub(crate) struct Keyboard(Option<DefaultEditor>);

impl Keyboard {
    pub(crate) fn new() -> anyhow::Result<Self> {
        if !stderr().is_terminal() {
            return Ok(Self(None));
        }
        #[cfg(unix)]
        if let Ok(mode) = rustix::termios::tcgetattr(stdin()) {
            FIRST_MODE.get_or_init(|| mode);
        }
        // The answers may go to a file.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true);
        let editor = DefaultEditor::with_config(config.build());
        Ok(Self(Some(editor.context("cannot set up the terminal")?)))
    }

    /// The next message, which Ctrl-C empties, or nothing after Ctrl-D.
    pub(crate) fn read(&mut self) -> anyhow::Result<Option<String>> {
        let Some(editor) = &mut self.0 else { return read_plain_line() };
        match editor.readline(PROMPT) {
            Ok(text) => Ok(Some(text)),
            Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
            Err(ReadlineError::Eof) => Ok(None),
            Err(error) => Err(error).context("cannot read from the terminal"),
        }
    }
}

fn read_plain_line() -> anyhow::Result<Option<String>> {
    write!(stderr(), "{PROMPT}")?;
    let mut line = String::new();
    if stdin().read_line(&mut line).context("cannot read standard input")? == 0 {
        writeln!(stderr())?;
        return Ok(None);
    }
    Ok(Some(line))
}

/// A signal may end the process while the editor has turned the echo off.
pub(crate) fn restore() {
    #[cfg(unix)]
    if let Some(mode) = FIRST_MODE.get() {
        const END_BRACKETED_PASTE: &str = "\x1b[?2004l";
        let _ = rustix::termios::tcsetattr(stdin(), rustix::termios::OptionalActions::Now, mode);
        let _ = writeln!(stderr(), "{END_BRACKETED_PASTE}");
    }
}

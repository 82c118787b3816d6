//! The chat at a terminal: its commands, and what it forgets when the context is full.

use super::conversation::Conversation;
use crate::signals::CtrlC;
use crate::terminal::Keyboard;
use halfbyte_model::{Error, Observer, Prompt};
use std::io::{Write, stderr};

const HELP: &str = "\
/clear        Forget the conversation, and keep the system message
/system TEXT  Set the system message. Without TEXT, remove it
/help         Show this
/bye          Leave, as Ctrl-D does

The arrow keys edit a message and bring back earlier ones. Pasted lines stay one message.
Ctrl-C clears what you have typed, or stops an answer.";

enum Input<'a> {
    Message(&'a str),
    Nothing,
    Help,
    Clear,
    System(Option<&'a str>),
    Bye,
    UnknownCommand,
}

impl<'a> Input<'a> {
    /// Other text may start with a slash too, as paths and code do.
    fn parse(text: &'a str) -> Self {
        let trimmed = text.trim_end();
        let (word, rest) = match trimmed.split_once(char::is_whitespace) {
            Some((word, rest)) => (word, Some(rest.trim_start())),
            None => (trimmed, None),
        };
        let is_command =
            word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic));
        match (word, rest) {
            ("", None) => Self::Nothing,
            ("/help" | "/?", None) => Self::Help,
            ("/clear", None) => Self::Clear,
            ("/system", _) => Self::System(rest),
            ("/bye" | "/exit" | "/quit", None) => Self::Bye,
            (_, None) if is_command => Self::UnknownCommand,
            _ => Self::Message(text.trim_end_matches(['\r', '\n'])),
        }
    }
}

pub(super) fn run(mut chat: Conversation, context: usize, max_tokens: usize) -> anyhow::Result<()> {
    let console = chat.console;
    let mut keyboard = Keyboard::new()?;
    console.notice("type a message, or /help");
    while let Some(text) = keyboard.read()? {
        match Input::parse(&text) {
            Input::Message(text) => {
                make_room(&mut chat, text, context, max_tokens);
                match chat.reply(text, Some(CtrlC::claim())) {
                    // A message that does not fit or render costs only itself.
                    Err(error) if is_about_the_prompt(&error) => console.error(&error.to_string()),
                    result => result?,
                }
            }
            Input::Nothing => {}
            Input::Help => writeln!(stderr(), "{HELP}")?,
            Input::Clear => {
                chat.history = chat.history.without(chat.history.exchanges());
                console.notice("the conversation is forgotten");
            }
            Input::System(text) => set_system(&mut chat, text),
            Input::Bye => break,
            Input::UnknownCommand => {
                console
                    .error("there is no such command; see /help, or start with a space to send it");
            }
        }
    }
    Ok(())
}

fn is_about_the_prompt(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Input(_) | Error::Malformed { .. }))
}

fn set_system(chat: &mut Conversation, text: Option<&str>) {
    if !chat.history.is_chat() {
        return chat.console.error("a system message needs a chat template; type it as text");
    }
    chat.history.set_system(text);
    let state = if text.is_some() { "set" } else { "removed" };
    chat.console.notice(&format!("the system message is {state}"));
}

/// Drops the oldest exchanges if `text` would leave too little of the context for its answer.
fn make_room(chat: &mut Conversation, text: &str, context: usize, max_tokens: usize) {
    let exchanges = chat.history.exchanges();
    let fits = |dropped: usize, tokens: usize| {
        let check = |prompt: Prompt| prompt.check(chat.tokenizer, tokens).is_ok();
        chat.history.without(dropped).ask(text, check)
    };
    let room = context - max_tokens.min(context / 4);
    if exchanges == 0 || fits(0, room) || !fits(exchanges, context) {
        return;
    }
    // What remains must be read again, so this makes room for several turns.
    let counts = Vec::from_iter(1..exchanges);
    let dropped = 1 + counts.partition_point(|&count| !fits(count, room - room / 4));
    chat.history = chat.history.without(dropped);
    let turns = 2 * dropped;
    chat.console.notice(&format!("the context is full, so the oldest {turns} turns are forgotten"));
}

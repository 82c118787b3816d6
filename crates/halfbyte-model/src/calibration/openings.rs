//! The first tokens of the windows that a model writes, which decide their kind of text.

use crate::{Message, Result, Tokenizer};
use fastrand::Rng;

/// How source files begin, in several languages.
const CODE: [&str; 8] =
    ["import", "#include <", "def", "function", "class", "package", "use std::", "#!/bin/bash\n"];

#[derive(Clone, Copy)]
enum Kind {
    Prose,
    Code,
    Chat,
}

/// The kinds take turns, so that any part of the sample has all of them.
const KINDS: [Kind; 8] = {
    use Kind::{Chat, Code, Prose};
    [Prose, Code, Prose, Chat, Prose, Prose, Prose, Chat]
};

pub(super) fn draw(
    tokenizer: &Tokenizer,
    (vocabulary, window_len): (usize, usize),
    count: usize,
    rng: &mut Rng,
) -> Result<Vec<Vec<u32>>> {
    let start = tokenizer.opening()?;
    // A long system prompt would leave no room, so only its two ends stay.
    let kept = window_len.div_ceil(8);
    let mut chat = chat_opening(tokenizer);
    for tokens in chat.iter_mut().filter(|tokens| tokens.len() > 2 * kept) {
        tokens.drain(kept..tokens.len() - kept);
    }
    let known = tokenizer.plain_tokens().min(vocabulary).max(1) as u32;
    let mut languages = CODE.iter().cycle();
    let opening = |kind: &Kind| {
        let opening = match (kind, &chat) {
            (Kind::Chat, Some(chat)) => return chat.clone(),
            (Kind::Code, _) => languages.next().and_then(|text| tokenizer.encode(text, false).ok()),
            (Kind::Prose | Kind::Chat, _) => None,
        };
        let opening = opening
            .filter(|tokens| !tokens.is_empty() && tokens.iter().all(|&token| token < known));
        // A random first token sends each window to another subject.
        [start.clone(), opening.unwrap_or_else(|| vec![rng.u32(..known)])].concat()
    };
    Ok(KINDS.iter().cycle().take(count).map(opening).collect())
}

/// The template's tokens up to where the user's first words belong.
fn chat_opening(tokenizer: &Tokenizer) -> Option<Vec<u32>> {
    const MARK: &str = "\u{e000}";
    let rendered = tokenizer.render(&[Message::new("user", MARK)], false).ok()?;
    tokenizer.encode(rendered.split_once(MARK)?.0, false).ok().filter(|tokens| !tokens.is_empty())
}

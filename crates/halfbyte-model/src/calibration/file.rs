//! Calibration windows from plain text or JSON Lines, drawn from all over the file.

use super::sample::SampleSize;
use crate::{Error, Message, Result, Tokenizer, read_text};
use fastrand::Rng;
use serde_json::Value;
use std::path::Path;

/// So many bytes hold a token in any ordinary text. No more than that is tokenized.
const BYTES_PER_TOKEN: usize = 16;

enum Record {
    Text(String),
    Chat(Vec<Message>),
}

pub(super) fn windows(
    path: &Path,
    tokenizer: &Tokenizer,
    size: SampleSize,
) -> Result<Vec<Vec<u32>>> {
    let text = read_text(path)?;
    // A lone carriage return ends a line only in a file that has no other line ends.
    let text = text.replace('\r', if text.contains('\n') { "" } else { "\n" });
    let is_control = |one: char| one.is_ascii_control() && !one.is_whitespace() && one != '\x1b';
    if let Some((number, _)) = (1..).zip(text.lines()).find(|(_, line)| line.contains(is_control)) {
        return Err(at_line(path, number, "this is binary data; give plain text or JSON Lines"));
    }
    let mut rng = Rng::with_seed(size.seed);
    let windows = match is_json(path, &text) {
        true => from_records(path, &text, tokenizer, size, &mut rng)?,
        false => from_text(&text, tokenizer, size, &mut rng)?,
    };
    if windows.is_empty() || text.trim().is_empty() {
        return Err(at_line(path, 1, "there is no text to calibrate on; add some"));
    }
    Ok(windows)
}

fn at_line(path: &Path, number: usize, problem: impl std::fmt::Display) -> Error {
    Error::malformed(path, format!("line {number}: {problem}"))
}

fn is_json(path: &Path, text: &str) -> bool {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let first = text.trim_start().lines().next().unwrap_or_default();
    ["jsonl", "ndjson", "json"].iter().any(|known| extension == *known)
        || first.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'))
}

fn from_text(
    text: &str,
    tokenizer: &Tokenizer,
    size: SampleSize,
    rng: &mut Rng,
) -> Result<Vec<Vec<u32>>> {
    let opening = tokenizer.opening()?;
    let (len, enough) = (size.len.saturating_sub(opening.len()).max(1), size.len * BYTES_PER_TOKEN);
    let (mut windows, share) = (Vec::new(), text.len() / size.windows);
    if share < enough {
        windows.extend(tokenizer.encode(text, false)?.chunks(len).map(Vec::from));
        // A short last window is used only if it is needed.
        if windows.len() > size.windows {
            windows.pop_if(|last| last.len() < len);
        }
        rng.shuffle(&mut windows);
        windows.truncate(size.windows);
    } else {
        for part in 0..size.windows {
            let start = part * share + rng.u64(..=(share - enough) as u64) as usize;
            let piece =
                &text[text.floor_char_boundary(start)..text.floor_char_boundary(start + enough)];
            // The first token may be half a word.
            windows.push(tokenizer.encode(piece, false)?.into_iter().skip(1).take(len).collect());
        }
    }
    windows.retain(|window| !window.is_empty());
    Ok(windows.iter().map(|window| [&opening[..], window].concat()).collect())
}

/// Joins records in random size. Each gives at most a window's worth, unless that falls short.
fn from_records(
    path: &Path,
    text: &str,
    tokenizer: &Tokenizer,
    size: SampleSize,
    rng: &mut Rng,
) -> Result<Vec<Vec<u32>>> {
    let mut records = Vec::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let record = parse(line, tokenizer).map_err(|problem| at_line(path, number, problem))?;
        records.push((number, record));
    }
    rng.shuffle(&mut records);
    let (mut tokens, mut rests, wanted) =
        (Vec::new(), Vec::new(), size.windows.saturating_mul(size.len));
    for (number, record) in records {
        let mut own = match record {
            Record::Text(text) if text.trim().is_empty() => continue,
            Record::Chat(messages) if messages.iter().all(Message::is_blank) => continue,
            Record::Text(text) => {
                let enough = text.floor_char_boundary(wanted.saturating_mul(BYTES_PER_TOKEN));
                let own = tokenizer.encode(&text[..enough], true)?;
                own.into_iter().chain(tokenizer.special("eos_token")).collect()
            }
            Record::Chat(messages) => {
                let rendered = tokenizer
                    .render(&messages, false)
                    .map_err(|error| at_line(path, number, error))?;
                tokenizer.encode(&rendered, false)?
            }
        };
        rests.extend(own.drain(own.len().min(size.len)..).take(wanted - rests.len()));
        tokens.extend(own);
        if tokens.len() >= wanted {
            break;
        }
    }
    tokens.extend(rests);
    Ok(tokens.chunks(size.len).take(size.windows).map(Vec::from).collect())
}

fn parse(line: &str, tokenizer: &Tokenizer) -> std::result::Result<Record, String> {
    let record: Value = serde_json::from_str(line).map_err(|error| {
        format!("column {} is not valid JSON; write one object on each line", error.column())
    })?;
    match (&record["messages"], &record["text"]) {
        (Value::Array(turns), _) if tokenizer.has_chat_template() && !turns.is_empty() => {
            let messages = turns.iter().map(message).collect::<Option<_>>();
            messages
                .map(Record::Chat)
                .ok_or("give each message a `role` and a `content` of text".into())
        }
        (_, Value::String(text)) => Ok(Record::Text(text.replace("\r\n", "\n"))),
        (Value::Array(_), _) if !tokenizer.has_chat_template() => {
            Err("the model has no chat template for `messages`; give `text`".into())
        }
        _ => Err("give a string as `text`, or a list of turns as `messages`".into()),
    }
}

fn message(turn: &Value) -> Option<Message> {
    let content = match &turn["content"] {
        Value::Array(parts) => {
            parts.iter().map(|part| part["text"].as_str()).collect::<Option<_>>()?
        }
        // A turn that only calls a tool.
        Value::Null if turn["tool_calls"].is_array() => String::new(),
        other => other.as_str()?.to_owned(),
    };
    Some(Message::new(turn["role"].as_str()?, content))
}

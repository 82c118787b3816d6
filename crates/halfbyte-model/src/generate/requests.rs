//! A batch of prompts in JSON Lines. A line's faults are its own.

use super::GenerationOptions;
use crate::dataset::{open_unpacked, read_failure};
use crate::text::as_utf8;
use crate::{Error, Message, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

/// Several times what the longest contexts hold.
const MAX_LINE_BYTES: usize = 32_000_000;

/// One line.
#[doc(hidden)]
#[derive(Default)]
pub struct Request {
    /// Counted from 1.
    pub line: usize,
    /// Any value, which is repeated in the result.
    pub id: Option<Value>,
    /// Unless there is a fault, just one of these two is given.
    pub prompt: Option<String>,
    pub messages: Option<Vec<Message>>,
    /// For the chat template, as transformers takes them.
    pub tools: Option<Vec<Value>>,
    pub options: GenerationOptions,
    pub unknown_keys: Vec<String>,
    pub fault: Option<String>,
}

/// The lines that are not blank. An error is one of the whole file.
#[doc(hidden)]
pub struct Requests {
    reader: Box<dyn BufRead>,
    path: PathBuf,
    line: usize,
}

impl Requests {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = if path == "-" { Box::new(std::io::stdin()) } else { open_unpacked(path)? };
        Ok(Self { reader: Box::new(BufReader::new(as_utf8(bytes))), path: path.into(), line: 0 })
    }

    fn read(&mut self) -> std::io::Result<Option<Request>> {
        let mut bytes = Vec::new();
        while bytes.trim_ascii().is_empty() && bytes.len() <= MAX_LINE_BYTES {
            bytes.clear();
            self.line += 1;
            if (&mut self.reader).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut bytes)?
                == 0
            {
                return Ok(None);
            }
        }
        let mut request = Request { line: self.line, ..Request::default() };
        if bytes.len() > MAX_LINE_BYTES && !bytes.ends_with(b"\n") {
            self.reader.skip_until(b'\n')?;
            let limit = MAX_LINE_BYTES / 1_000_000;
            request.fault = Some(format!("the line has more than {limit} MB; shorten it"));
        } else {
            request.fault = request.fill(bytes.trim_ascii_end()).err();
        }
        Ok(Some(request))
    }
}

impl Iterator for Requests {
    type Item = Result<Request>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().map_err(|cause| read_failure(&self.path, cause)).transpose()
    }
}

type Fields = Map<String, Value>;

impl Request {
    fn fill(&mut self, line: &[u8]) -> std::result::Result<(), String> {
        let fields = &mut serde_json::from_slice::<Fields>(line).map_err(|error| {
            let column = error.column().max(1);
            format!("this is no JSON object in UTF-8 (at column {column}); write one on each line")
        })?;
        // Tables with fixed columns give every row every key.
        fields.retain(|_, value| !value.is_null());
        self.id = fields.remove("id");
        self.prompt = take(fields, "prompt", "a string")?;
        let messages = fields.remove("messages");
        self.messages =
            messages.map(parse_messages).transpose().map_err(|error| error.to_string())?;
        if self.prompt.is_some() == self.messages.is_some() {
            return Err("give either `prompt` or `messages`".into());
        }
        self.tools = take(fields, "tools", "a list")?.filter(|tools: &Vec<_>| !tools.is_empty());
        if let Some(stop @ Value::String(_)) = fields.get_mut("stop") {
            *stop = Value::Array(vec![stop.take()]);
        }
        self.options = GenerationOptions {
            max_tokens: take(fields, "max_tokens", "a whole number")?,
            temperature: take(fields, "temperature", "a number")?,
            top_k: take(fields, "top_k", "a whole number")?,
            top_p: take(fields, "top_p", "a number")?,
            min_p: take(fields, "min_p", "a number")?,
            seed: take(fields, "seed", "a whole number")?,
            stop: take(fields, "stop", "a string or a list of strings")?,
        };
        self.unknown_keys = fields.keys().cloned().collect();
        Ok(())
    }
}

fn take<T: DeserializeOwned>(
    fields: &mut Fields,
    key: &str,
    kind: &str,
) -> std::result::Result<Option<T>, String> {
    let value = fields.remove(key).map(serde_json::from_value).transpose();
    value.map_err(|_| format!("`{key}` must be {kind}"))
}

/// A conversation as transformers writes it, in text and tool calls.
#[doc(hidden)]
pub fn parse_messages(messages: Value) -> Result<Vec<Message>> {
    let messages = messages.as_array().filter(|messages| !messages.is_empty());
    let messages =
        messages.ok_or_else(|| Error::Input("`messages` must be a list of turns".into()))?;
    let parse = |(index, turn): (usize, &Value)| {
        parse_turn(turn).ok_or_else(|| {
            Error::Input(format!("message {index} must have a `role` and a `content` of text"))
        })
    };
    messages.iter().enumerate().map(parse).collect()
}

fn parse_turn(turn: &Value) -> Option<Message> {
    let mut details = turn.as_object()?.clone();
    // Tables with fixed columns give every turn every key.
    details.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|v| !v.is_empty()));
    let role = details.remove("role")?;
    let content: String = match details.remove("content") {
        Some(Value::Array(parts)) => {
            parts.iter().map(|part| part["text"].as_str()).collect::<Option<_>>()?
        }
        Some(content) => content.as_str()?.into(),
        None if details.contains_key("tool_calls") || turn["content"].is_array() => String::new(),
        None => return None,
    };
    Some(Message::new(role.as_str()?, content).with_details(details))
}

//! The rows of JSON Lines or of a JSON array, one at a time. Line breaks may lie anywhere.

use super::TextChunks;
use super::shapes::is_known_key;
use crate::{Error, Result};
use serde::Deserializer;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use std::cell::Cell;
use std::io::{self, Read};
use std::ops::ControlFlow;

const MAX_ROW_BYTES: usize = 16_000_000;
/// So many of a row's other keys are kept, for messages.
const MAX_KEYS: usize = 64;

pub(super) type Fields = Map<String, Value>;

/// Calls `visit` with each row and the line on which it ends. Keys are in lower case, and those
/// that no shape of row has are null.
pub(super) fn for_each_row(
    chunks: TextChunks,
    mut visit: impl FnMut(Fields, usize) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let path = chunks.path.clone();
    let progress = Progress::default();
    let bytes = Bytes { chunks, chunk: Vec::new().into_iter(), progress: &progress };
    let mut parser = serde_json::Deserializer::from_reader(bytes);
    let mut emit = |fields| {
        progress.row_bytes.set(0);
        let outcome = match visit(fields, progress.line_ends.get() + 1) {
            Ok(ControlFlow::Continue(())) => return ControlFlow::Continue(()),
            Ok(ControlFlow::Break(())) => Ok(()),
            Err(error) => Err(error),
        };
        progress.outcome.set(Some(outcome));
        ControlFlow::Break(())
    };
    let error = loop {
        match parser.end() {
            Ok(()) => return Ok(()),
            Err(error) if error.is_io() => break error,
            Err(_more_follows) => {}
        }
        if let Err(error) = (RowSeed { emit: &mut emit, is_outer: true }).deserialize(&mut parser) {
            break error;
        }
    };
    progress.outcome.take().unwrap_or_else(|| {
        let remedy = "write an object on each line, or an array of objects";
        Err(Error::malformed(&path, format!("not valid JSON ({error}); {remedy}")))
    })
}

/// What the reader and the visitor share, with the parser between them.
#[derive(Default)]
struct Progress {
    line_ends: Cell<usize>,
    row_bytes: Cell<usize>,
    /// Why either of them stopped the parser.
    outcome: Cell<Option<Result<()>>>,
}

/// Hands out a byte at a time, as the parser asks for them, so the counts are the parser's.
struct Bytes<'a> {
    chunks: TextChunks,
    chunk: std::vec::IntoIter<u8>,
    progress: &'a Progress,
}

impl Bytes<'_> {
    #[cold]
    fn refill(&mut self) -> Result<()> {
        if self.progress.row_bytes.get() > MAX_ROW_BYTES {
            let line = self.progress.line_ends.get() + 1;
            let limit = MAX_ROW_BYTES / 1_000_000;
            let problem = format!(
                "line {line}: a row may take at most {limit} MB; split it, and write an object on \
                 each line or an array of objects"
            );
            return Err(Error::malformed(&self.chunks.path, problem));
        }
        self.chunk = self.chunks.next().transpose()?.unwrap_or_default().into_bytes().into_iter();
        Ok(())
    }
}

impl Read for Bytes<'_> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Progress { line_ends, row_bytes, outcome } = self.progress;
        if self.chunk.len() == 0
            && let Err(error) = self.refill()
        {
            outcome.set(Some(Err(error)));
            return Err(io::ErrorKind::Other.into());
        }
        let Some(slot) = buffer.first_mut() else { return Ok(0) };
        let Some(byte) = self.chunk.next() else { return Ok(0) };
        *slot = byte;
        row_bytes.update(|count| count + 1);
        line_ends.update(|count| count + usize::from(byte == b'\n'));
        Ok(1)
    }
}

/// Parses one row, or at the outer level also an array of rows.
struct RowSeed<'a> {
    emit: &'a mut dyn FnMut(Fields) -> ControlFlow<()>,
    is_outer: bool,
}

impl RowSeed<'_> {
    fn emit<E: de::Error>(self, fields: Fields) -> std::result::Result<(), E> {
        (self.emit)(fields).continue_value().ok_or_else(|| E::custom("stopped"))
    }

    fn emit_as<E: de::Error>(self, key: &str, value: Value) -> std::result::Result<(), E> {
        self.emit(Fields::from_iter([(key.into(), value)]))
    }
}

impl<'de> DeserializeSeed<'de> for RowSeed<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> std::result::Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for RowSeed<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a row")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> std::result::Result<(), A::Error> {
        let mut fields = Fields::new();
        while let Some(key) = entries.next_key::<String>()? {
            let key = key.trim().to_lowercase();
            if is_known_key(&key) {
                fields.insert(key, entries.next_value()?);
                continue;
            }
            entries.next_value::<IgnoredAny>()?;
            if fields.len() < MAX_KEYS {
                fields.insert(key, Value::Null);
            }
        }
        self.emit(fields)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<(), A::Error> {
        if self.is_outer {
            while items.next_element_seed(RowSeed { emit: self.emit, is_outer: false })?.is_some() {
            }
            return Ok(());
        }
        let turns = de::Deserialize::deserialize(de::value::SeqAccessDeserializer::new(items))?;
        self.emit_as("messages", turns)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> std::result::Result<(), E> {
        self.emit_as("text", text.into())
    }

    fn visit_unit<E: de::Error>(self) -> std::result::Result<(), E> {
        self.emit(Fields::new())
    }
}

//! Text files and data sets, read as streams.

mod chunks;
mod container;
mod json;
mod rows;
mod shapes;

pub(crate) use chunks::TextChunks;
pub(crate) use container::{failure as read_failure, open as open_unpacked};
pub(crate) use rows::{Document, Rows};

use crate::{Error, Result};
use std::path::Path;

pub(crate) enum Dataset {
    Text(TextChunks),
    /// JSON Lines, or a JSON array.
    Rows(Rows),
}

impl Dataset {
    /// Reads only the start of the file, which may be a pipe.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let mut chunks = TextChunks::new(container::open(path)?, path);
        let start = chunks.peek()?;
        refuse_binary(start, path)?;
        let name = path.to_string_lossy().to_lowercase();
        match name.trim_end_matches(".gz").rsplit_once('.').map(|(_, extension)| extension) {
            Some("json" | "jsonl" | "ndjson") => Ok(Self::Rows(Rows::new(chunks))),
            Some(table @ ("csv" | "tsv")) => {
                let problem = format!(
                    "this is {}, which halfbyte does not read; export its rows as JSON Lines, or \
                     rename it to .txt to take it as plain text",
                    table.to_uppercase()
                );
                Err(Error::malformed(path, problem))
            }
            _ if opens_json_row(start) => Ok(Self::Rows(Rows::new(chunks))),
            _ => Ok(Self::Text(chunks)),
        }
    }
}

fn opens_json_row(start: &str) -> bool {
    let marks = String::from_iter(start.chars().filter(|c| !c.is_whitespace()).take(3));
    marks.starts_with("{\"") || marks == "[{\""
}

/// Text from the web has stray control characters, but not one in ten.
fn refuse_binary(start: &str, path: &Path) -> Result<()> {
    let is_control = |c: char| c.is_ascii_control() && !c.is_whitespace() && c != '\x1b';
    if start.matches(is_control).count() * 10 <= start.len() {
        return Ok(());
    }
    let line = 1 + start.lines().take_while(|line| !line.contains(is_control)).count();
    let problem = format!("line {line}: this is binary data; give plain text, JSON or JSON Lines");
    Err(Error::malformed(path, problem))
}

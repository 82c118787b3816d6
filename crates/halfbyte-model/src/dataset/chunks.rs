//! A stream of text in chunks, which are the same whatever its encoding and line ends.

use super::container::failure;
use crate::Result;
use crate::text::{as_utf8, check_utf8};
use std::io::Read;
use std::path::{Path, PathBuf};

const CHUNK_BYTES: usize = 1 << 16;

pub(crate) struct TextChunks {
    pub(super) path: PathBuf,
    reader: Box<dyn Read>,
    /// The end of the last read, which may be half a character or half a line end.
    undecided: Vec<u8>,
    text: String,
    /// The line on which `undecided` starts.
    line: usize,
    has_ended: bool,
}

impl TextChunks {
    pub(super) fn new(reader: impl Read + 'static, path: &Path) -> Self {
        Self {
            path: path.into(),
            reader: Box::new(as_utf8(reader)),
            undecided: Vec::new(),
            text: String::new(),
            line: 1,
            has_ended: false,
        }
    }

    /// The next chunk, which is empty at the end.
    pub(super) fn peek(&mut self) -> Result<&str> {
        while self.text.len() < CHUNK_BYTES && !self.has_ended {
            self.read_more()?;
        }
        Ok(&self.text[..self.text.floor_char_boundary(CHUNK_BYTES)])
    }

    fn read_more(&mut self) -> Result<()> {
        let mut reader = (&mut self.reader).take(CHUNK_BYTES as u64);
        let len = reader.read_to_end(&mut self.undecided);
        self.has_ended = len.map_err(|cause| failure(&self.path, cause))? == 0;
        let end = if self.has_ended { self.undecided.len() } else { safe_end(&self.undecided) };
        let mut text = check_utf8(&self.undecided[..end], &self.path, self.line)?.to_owned();
        if text.contains('\r') {
            // Python's text mode on Windows doubles the CR of a CRLF.
            text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
        }
        // Files that were joined keep their byte-order marks.
        self.text.extend(text.split('\u{feff}'));
        self.line += text.bytes().filter(|&byte| byte == b'\n').count();
        self.undecided.drain(..end);
        Ok(())
    }
}

/// A place near the end of `bytes` that is inside no character and no line end.
fn safe_end(bytes: &[u8]) -> usize {
    let is_continuation = |byte: &&u8| **byte & 0xc0 == 0x80;
    let continuations = bytes.iter().rev().take(3).take_while(is_continuation).count();
    let last_character = bytes.len().saturating_sub(continuations + 1);
    let returns = bytes[..last_character].iter().rev().take(2).take_while(|&&byte| byte == b'\r');
    last_character - returns.count()
}

impl Iterator for TextChunks {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        match self.peek().map(str::len) {
            Ok(0) => None,
            Ok(len) => Some(Ok(self.text.drain(..len).as_str().to_owned())),
            Err(error) => Some(Err(error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Cursor;

    fn chunks(bytes: impl Into<Vec<u8>>) -> Result<Vec<String>> {
        TextChunks::new(Cursor::new(bytes.into()), Path::new("a.txt")).collect()
    }

    #[test]
    fn chunks_do_not_depend_on_how_the_text_was_saved() {
        for seed in 0..12 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let letter = |_| rng.choice(['a', 'é', '語', '🦀', '\n', '\n']).unwrap();
            let clean = String::from_iter((0..CHUNK_BYTES).map(letter));
            let expected = chunks(clean.clone()).unwrap();
            assert!(expected.len() > 1 && expected.concat() == clean);
            for line_end in ["\r\n", "\r", "\r\r\n", "\n\u{feff}"] {
                let saved = format!("\u{feff}{}", clean.replace('\n', line_end));
                let wide = Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes));
                assert!(chunks(saved).unwrap() == expected, "{line_end:?}");
                assert!(chunks(wide).unwrap() == expected, "{line_end:?} in UTF-16");
            }
        }
    }

    #[test]
    fn a_fault_far_into_the_text_has_its_line() {
        let bytes = [&b"line\r\n".repeat(50_000)[..], b"na\xefve"].concat();
        assert!(chunks(bytes).unwrap_err().to_string().contains("line 50001 is not UTF-8"));
    }
}

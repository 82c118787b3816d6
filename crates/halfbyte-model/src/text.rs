//! Text files as editors save them.

use crate::error::IoContext;
use crate::{Error, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Reads UTF-8, or UTF-16 with a byte-order mark. The mark is dropped and CRLF becomes LF.
///
/// ```
/// # use halfbyte_model::read_text;
/// # let folder = tempfile::tempdir()?;
/// let path = folder.path().join("saved-on-windows.txt");
/// std::fs::write(&path, "\u{feff}Hello")?;
/// assert_eq!(read_text(&path)?, "Hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn read_text(path: &Path) -> Result<String> {
    read_all(File::open(path).reading(path)?, path)
}

/// [`read_text`] for bytes that are already in memory. `origin` names them in errors.
#[doc(hidden)]
pub fn decode_text(bytes: Vec<u8>, origin: &Path) -> Result<String> {
    read_all(&bytes[..], origin)
}

fn read_all(reader: impl Read, origin: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    as_utf8(reader).read_to_end(&mut bytes).reading(origin)?;
    Ok(check_utf8(&bytes, origin, 1)?.replace("\r\n", "\n"))
}

/// A stream without its byte-order mark, and transcoded if that is UTF-16's.
pub(crate) fn as_utf8(reader: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader)
}

/// Refuses what is not UTF-8, and NUL, which no text holds. `bytes` start on line `first_line`.
pub(crate) fn check_utf8<'a>(bytes: &'a [u8], origin: &Path, first_line: usize) -> Result<&'a str> {
    let fault = match str::from_utf8(bytes) {
        Ok(text) => match text.find('\0') {
            None => return Ok(text),
            Some(position) => position,
        },
        Err(error) => error.valid_up_to(),
    };
    let line = first_line + bytes[..fault].iter().filter(|&&byte| byte == b'\n').count();
    Err(Error::malformed(origin, format!("line {line} is not UTF-8 text; save it as UTF-8")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_and_line_ends_make_no_difference() {
        let saved = "\u{feff}naïve\r\n🦀\r\n";
        let little = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [saved.into(), little, big] {
            assert_eq!(decode_text(bytes, Path::new("a.txt")).unwrap(), "naïve\n🦀\n");
        }
    }

    #[test]
    fn other_encodings_are_refused_by_name() {
        for bytes in [&b"na\xefve"[..], b"a\0b\0"] {
            let error = decode_text(bytes.into(), Path::new("a.txt")).unwrap_err();
            assert_eq!(error.to_string(), "a.txt: line 1 is not UTF-8 text; save it as UTF-8");
        }
    }
}

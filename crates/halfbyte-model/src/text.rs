//! Text files as editors save them.

use crate::error::IoContext;
use crate::{Error, Result};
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
    decode_text(std::fs::read(path).reading(path)?, path)
}

/// [`read_text`] for bytes that are already in memory. `origin` names them in errors.
#[doc(hidden)]
pub fn decode_text(bytes: Vec<u8>, origin: &Path) -> Result<String> {
    // Whatever cannot be decoded becomes NUL, which no text holds.
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let units = pairs.iter().copied().map(unit).chain(rest.iter().map(|_| 0));
        char::decode_utf16(units).map(|one| one.unwrap_or('\0')).collect()
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes).unwrap_or_else(|error| {
            let sound = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            format!("{}\0", String::from_utf8_lossy(sound))
        }),
    };
    if let Some((before, _)) = text.split_once('\0') {
        let line = before.matches('\n').count() + 1;
        return Err(Error::malformed(
            origin,
            format!("line {line} is not UTF-8 text; save it as UTF-8"),
        ));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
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
        for bytes in [&b"na\xefve"[..], b"a\0b\0", b"\xff\xfea"] {
            let error = decode_text(bytes.into(), Path::new("a.txt")).unwrap_err();
            assert_eq!(error.to_string(), "a.txt: line 1 is not UTF-8 text; save it as UTF-8");
        }
    }
}

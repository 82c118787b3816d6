//! The prompt of `halfbyte run`, from its argument, files and standard input.

use anyhow::{Context, bail};
use halfbyte_model::decode_text;
use std::fs::File;
use std::io::{IsTerminal, Read, stdin};
use std::path::{Path, PathBuf};

/// Several times what the longest contexts hold.
const MAX_BYTES: u64 = 32_000_000;

/// The one prompt to answer, or none for a chat. Its parts are joined by blank lines.
pub(crate) fn read(argument: Option<&str>, files: &[PathBuf]) -> anyhow::Result<Option<String>> {
    let mut parts = Vec::from_iter(argument.map(String::from));
    for path in files {
        let part = read_part(path)?;
        if part.is_empty() {
            bail!("--file {} is empty; drop it, or give it text", path.display());
        }
        parts.push(part);
    }
    // A pipe is read unasked only in place of a prompt, since scripts leave theirs open.
    if parts.is_empty() {
        if stdin().is_terminal() {
            return Ok(None);
        }
        parts.push(read_part(Path::new("-"))?);
    }
    parts.retain(|part| !part.is_empty());
    if parts.is_empty() {
        bail!("the prompt is empty; give one as an argument or through a pipe");
    }
    Ok(Some(parts.join("\n\n")))
}

fn read_part(path: &Path) -> anyhow::Result<String> {
    let is_piped = path == "-";
    let origin = if is_piped { Path::new("standard input") } else { path };
    let failure = || format!("cannot read {}", origin.display());
    let reader: Box<dyn Read> = match is_piped {
        true => Box::new(stdin()),
        false => Box::new(File::open(path).with_context(failure)?),
    };
    let mut bytes = Vec::new();
    if reader.take(MAX_BYTES + 1).read_to_end(&mut bytes).with_context(failure)? as u64 > MAX_BYTES
    {
        let limit = MAX_BYTES / 1_000_000;
        bail!("{} has more than {limit} MB, too much for a prompt; shorten it", origin.display());
    }
    let mut text = decode_text(bytes, origin)?;
    // `echo` and editors end the text with a line break that is not part of it.
    if text.ends_with('\n') {
        text.pop();
    }
    Ok(text)
}

/// Whether text waits in a pipe or file on standard input. Nothing is read, and nothing awaited.
pub(crate) fn has_unread_input() -> bool {
    #[cfg(unix)]
    let is_waiting = rustix::io::ioctl_fionread(stdin()).is_ok_and(|bytes| bytes > 0);
    #[cfg(not(unix))]
    let is_waiting = true;
    is_waiting && !stdin().is_terminal()
}

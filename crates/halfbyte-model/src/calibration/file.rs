//! Calibration windows from plain text or a data set, drawn from all over the file.

use super::reservoir::Reservoir;
use super::sample::SampleSize;
use crate::dataset::{Dataset, Document, Rows, TextChunks};
use crate::{Error, Observer, Result, Tokenizer};
use fastrand::Rng;
use std::ops::ControlFlow;
use std::path::Path;

/// So many bytes hold a token in any ordinary text. No more than that is tokenized.
const BYTES_PER_TOKEN: usize = 16;
/// Windows are drawn from a random part of the file that has at least this size.
const POOL_BYTES: usize = 8 << 20;

pub(super) fn windows(
    path: &Path,
    tokenizer: &Tokenizer,
    size: SampleSize,
    observer: &dyn Observer,
) -> Result<Vec<Vec<u32>>> {
    let mut rng = Rng::with_seed(size.seed);
    let windows = match Dataset::open(path)? {
        Dataset::Text(chunks) => from_text(&draw_text(chunks, size)?, tokenizer, size, &mut rng)?,
        Dataset::Rows(rows) => {
            let documents = draw_documents(rows, tokenizer, size, observer)?;
            from_documents(documents, tokenizer, size, &mut rng)?
        }
    };
    if windows.is_empty() {
        return Err(Error::malformed(path, "there is no text to calibrate on; add some"));
    }
    Ok(windows)
}

/// The bytes that hold a whole sample.
fn sample_bytes(size: SampleSize) -> usize {
    size.windows.saturating_mul(size.len * BYTES_PER_TOKEN)
}

fn reservoir<T>(size: SampleSize) -> Reservoir<T> {
    // The complement keeps these draws apart from those that pick the windows.
    Reservoir::new(sample_bytes(size).saturating_mul(2).max(POOL_BYTES), !size.seed)
}

fn draw_text(chunks: TextChunks, size: SampleSize) -> Result<String> {
    let mut pool = reservoir(size);
    for chunk in chunks {
        let chunk = chunk?;
        if let Some(ticket) = pool.draw() {
            pool.insert(ticket, chunk.len(), chunk);
        }
    }
    let mut text = pool.into_items().concat();
    text.truncate(text.trim_end().len());
    Ok(text)
}

fn draw_documents(
    rows: Rows,
    tokenizer: &Tokenizer,
    size: SampleSize,
    observer: &dyn Observer,
) -> Result<Vec<Document>> {
    let mut pool = reservoir(size);
    rows.visit(tokenizer, observer, |row| {
        if let Some(ticket) = pool.draw()
            && let Some(mut document) = row.document()?
        {
            document.text.truncate(document.text.floor_char_boundary(sample_bytes(size)));
            document.text.shrink_to_fit();
            pool.insert(ticket, document.text.len(), document);
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(pool.into_items())
}

fn from_text(
    text: &str,
    tokenizer: &Tokenizer,
    size: SampleSize,
    rng: &mut Rng,
) -> Result<Vec<Vec<u32>>> {
    let opening = tokenizer.opening()?;
    let len = size.len.saturating_sub(opening.len()).max(1);
    let enough = size.len * BYTES_PER_TOKEN;
    let mut windows = Vec::new();
    let share = text.len() / size.windows;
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

/// Joins documents in random order. Each gives at most a window's worth, unless that falls short.
fn from_documents(
    mut documents: Vec<Document>,
    tokenizer: &Tokenizer,
    size: SampleSize,
    rng: &mut Rng,
) -> Result<Vec<Vec<u32>>> {
    rng.shuffle(&mut documents);
    let wanted = size.windows.saturating_mul(size.len);
    let (mut starts, mut rests) = (Vec::new(), Vec::new());
    for Document { text, has_special_tokens } in documents {
        let mut tokens = tokenizer.encode(&text, !has_special_tokens)?;
        if !has_special_tokens {
            tokens.extend(tokenizer.special("eos_token"));
        }
        rests.extend(tokens.drain(tokens.len().min(size.len)..).take(wanted - rests.len()));
        starts.extend(tokens);
        if starts.len() >= wanted {
            break;
        }
    }
    starts.extend(rests);
    Ok(starts.chunks(size.len).take(size.windows).map(Vec::from).collect())
}

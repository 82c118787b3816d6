//! A tokenizer in llama.cpp's terms.

mod splitter;
mod tokens;

use super::container::Fields;
use crate::architecture::gguf::Field;
use crate::{Error, Result, Tokenizer};
use serde_json::Value;
use std::collections::HashMap;

/// How llama.cpp turns text into tokens.
#[derive(Clone, Copy, PartialEq)]
enum Algorithm {
    /// Ranked merges of bytes, within words.
    ByteLevel,
    /// Merges of characters, by the score of the piece that each makes.
    SentencePiece,
    /// Ranked merges of characters, within lines.
    Gemma4,
}

impl Algorithm {
    fn of(model: &Value) -> Self {
        // Gemma 3's tokenizer.json has the same stages as Gemma 4's, but other turn markers.
        let has_gemma4_turns = model["vocab"].get("<turn|>").is_some();
        match (model["byte_fallback"] == true, has_gemma4_turns) {
            (false, _) => Self::ByteLevel,
            (true, false) => Self::SentencePiece,
            (true, true) => Self::Gemma4,
        }
    }
}

/// `rows` is the size of the embedding table, and `stops` are the tokens that end an answer.
pub(super) fn fields(tokenizer: &Tokenizer, rows: usize, stops: &[u32]) -> Result<Fields> {
    let described = tokenizer.describe()?;
    let algorithm = Algorithm::of(&described["model"]);
    let (tokens, token_types) = tokens::table(&described, rows, algorithm)?;
    let merges = merges(&described["model"])?;
    let merge_texts = || Field::Texts(merges.iter().map(|pair| pair.join(" ")).collect());
    let mut entries = match algorithm {
        Algorithm::ByteLevel => vec![
            ("model", Field::Text("gpt2".into())),
            ("pre", Field::Text(splitter::name(&described)?.into())),
            ("merges", merge_texts()),
        ],
        Algorithm::SentencePiece => {
            let first_id = tokenizer.encode("a", false)?.first().copied();
            let first_piece = first_id.and_then(|id| tokens.get(id as usize));
            let adds_space = first_piece.is_some_and(|piece| piece.starts_with('▁'));
            vec![
                ("model", Field::Text("llama".into())),
                ("scores", Field::F32s(scores(&tokens, &merges))),
                ("add_space_prefix", Field::Bool(adds_space)),
            ]
        }
        Algorithm::Gemma4 => vec![
            ("model", Field::Text("gemma4".into())),
            ("merges", merge_texts()),
            ("add_space_prefix", Field::Bool(false)),
        ],
    };

    let opening = tokenizer.opening()?;
    // Some releases of Gemma 4 leave <bos> to the chat template, but the model always needs it.
    let adds_bos = !opening.is_empty() || algorithm == Algorithm::Gemma4;
    for (key, id) in special_ids(tokenizer, &opening, stops) {
        let id = id.map(|id| id as usize).filter(|&id| id < rows);
        entries.extend(id.map(|id| (key, Field::U32(id))));
    }
    entries.extend([
        ("add_bos_token", Field::Bool(adds_bos)),
        ("tokens", Field::Texts(tokens)),
        ("token_type", Field::I32s(token_types)),
    ]);

    let prefixed = entries.into_iter().map(|(key, field)| (format!("tokenizer.ggml.{key}"), field));
    let mut fields: Fields = prefixed.collect();
    if let Some(template) = tokenizer.chat_template() {
        fields.push(("tokenizer.chat_template".into(), Field::Text(template.into())));
    }
    Ok(fields)
}

fn merges(model: &Value) -> Result<Vec<[&str; 2]>> {
    let pairs = model["merges"].as_array().filter(|_| model["type"] == "BPE");
    let pairs = pairs.ok_or_else(|| unsupported("it is not byte-pair encoding"))?;
    Ok(pairs.iter().filter_map(|pair| Some([pair[0].as_str()?, pair[1].as_str()?])).collect())
}

/// SentencePiece joins the pair with the best score first, so an earlier merge scores higher.
fn scores(tokens: &[String], merges: &[[&str; 2]]) -> Vec<f32> {
    let mut ranks = HashMap::new();
    for (rank, pair) in merges.iter().enumerate() {
        ranks.entry(pair.concat()).or_insert(rank);
    }
    tokens.iter().map(|token| ranks.get(token).map_or(-1e9, |&rank| -(rank as f32))).collect()
}

/// GGUF has three keys for tokens that end an answer. llama.cpp knows others by their text.
fn special_ids(
    tokenizer: &Tokenizer,
    opening: &[u32],
    stops: &[u32],
) -> [(&'static str, Option<u32>); 6] {
    let eos = tokenizer.special("eos_token").or(stops.first().copied());
    let bos = opening.first().copied().or(tokenizer.special("bos_token"));
    let mut other_stops = stops.iter().copied().filter(|&stop| Some(stop) != eos);
    [
        ("bos_token_id", bos.or(eos)),
        ("eos_token_id", eos),
        ("eot_token_id", other_stops.next()),
        ("eom_token_id", other_stops.next()),
        ("unknown_token_id", tokenizer.special("unk_token")),
        ("padding_token_id", tokenizer.special("pad_token")),
    ]
}

fn unsupported(why: &str) -> Error {
    Error::Unsupported(format!(
        "gguf cannot hold this tokenizer.json: {why}; choose another layout"
    ))
}

//! A tokenizer in llama.cpp's terms.

mod special;
mod splitter;
mod templates;
mod tokens;

use super::container::Fields;
use crate::architecture::gguf::Field;
use crate::{Error, Result, Source, Tokenizer};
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

/// `rows` is the size of the embedding table.
pub(super) fn fields(source: &Source, rows: usize) -> Result<Fields> {
    let tokenizer = Tokenizer::load(source)?;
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
            ("add_space_prefix", Field::Bool(false)),
        ],
        Algorithm::SentencePiece => {
            let first_id = tokenizer.encode("a", false)?.first().copied();
            let first_piece = first_id.and_then(|id| tokens.get(id as usize));
            let adds_space = first_piece.is_some_and(|piece| piece.starts_with('▁'));
            let mut entries = vec![
                ("model", Field::Text("llama".into())),
                ("pre", Field::Text("default".into())),
                ("scores", Field::F32s(scores(&tokens, &merges))),
                ("add_space_prefix", Field::Bool(adds_space)),
            ];
            let splitters = steps(&described["pre_tokenizer"], "pretokenizers");
            let scheme = splitters.into_iter().find_map(|step| step["prepend_scheme"].as_str());
            entries
                .extend(scheme.map(|name| ("metaspace.prepend_scheme", Field::Text(name.into()))));
            entries
        }
        Algorithm::Gemma4 => vec![
            ("model", Field::Text("gemma4".into())),
            ("scores", Field::F32s(scores(&tokens, &merges))),
            ("merges", merge_texts()),
            ("add_space_prefix", Field::Bool(false)),
        ],
    };

    // Some releases of Gemma 4 leave <bos> to the chat template, but the model always needs it.
    let needs_bos = algorithm == Algorithm::Gemma4;
    entries.extend(special::entries(source, &tokenizer, &described, &tokens, needs_bos)?);
    entries.extend(normalizers(&described));
    let config = source.settings("tokenizer_config.json")?.unwrap_or_default();
    let cleans_spaces = config.raw("clean_up_tokenization_spaces").and_then(Value::as_bool);
    entries.extend(cleans_spaces.map(|flag| ("clean_spaces", Field::Bool(flag))));
    entries.extend([("tokens", Field::Texts(tokens)), ("token_type", Field::I32s(token_types))]);

    let prefixed = entries.into_iter().map(|(key, field)| (format!("tokenizer.ggml.{key}"), field));
    Ok(prefixed.chain(templates::fields(source, &tokenizer, &config)?).collect())
}

/// The steps of one of the tokenizer's stages. A sequence lists its own under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> Vec<&'a Value> {
    match stage[key].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, key)).collect(),
        None => vec![stage],
    }
}

fn normalizers(described: &Value) -> Vec<(&'static str, Field)> {
    const KEYS: [(&str, &str); 3] = [
        ("NFC", "normalizer.nfc"),
        ("Lowercase", "normalizer.lowercase"),
        ("StripAccents", "normalizer.strip_accents"),
    ];
    let steps = steps(&described["normalizer"], "normalizers");
    let present =
        KEYS.into_iter().filter(|(kind, _)| steps.iter().any(|step| step["type"] == *kind));
    present.map(|(_, key)| (key, Field::Bool(true))).collect()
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

fn unsupported(why: &str) -> Error {
    Error::Unsupported(format!(
        "gguf cannot hold this tokenizer.json: {why}; choose another layout"
    ))
}

//! A tokenizer in llama.cpp's terms, which knows its splitting rules only by name.

use super::container::{Field, Fields};
use crate::tokenizer::QWEN_WORDS;
use crate::{Error, Result, Tokenizer};
use serde_json::Value;
use std::collections::HashMap;

const TEKKEN_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// `rows` is the size of the embedding table, and `stops` are the tokens that end an answer.
pub(super) fn fields(tokenizer: &Tokenizer, rows: usize, stops: &[u32]) -> Result<Fields> {
    let described = tokenizer.describe()?;
    let model = &described["model"];
    let is_pieces = model["byte_fallback"] == true;
    let (tokens, kinds) = tokens(&described, rows, is_pieces)?;
    let merges = model["merges"].as_array().filter(|_| model["type"] == "BPE");
    let merges = merges.ok_or_else(|| unsupported("it is not byte-pair encoding"))?;
    let merges = merges.iter().filter_map(|pair| Some([pair[0].as_str()?, pair[1].as_str()?]));
    let mut own = if is_pieces {
        // SentencePiece joins the pair with the best score first, as an earlier merge would be.
        let mut ranks = HashMap::new();
        for (rank, pair) in merges.enumerate() {
            ranks.entry(pair.concat()).or_insert(rank);
        }
        let scores =
            tokens.iter().map(|token| ranks.get(token).map_or(-1e9, |&rank| -(rank as f32)));
        let first = tokenizer.encode("a", false)?.first().and_then(|&id| tokens.get(id as usize));
        vec![
            ("model", Field::Text("llama".into())),
            ("scores", Field::F32s(scores.collect())),
            ("add_space_prefix", Field::Bool(first.is_some_and(|first| first.starts_with('▁')))),
        ]
    } else {
        vec![
            ("model", Field::Text("gpt2".into())),
            ("pre", Field::Text(splitter(&described)?.into())),
            ("merges", Field::Texts(merges.map(|pair| pair.join(" ")).collect())),
        ]
    };
    let (opening, end) =
        (tokenizer.opening()?, tokenizer.special("eos_token").or(stops.first().copied()));
    let mut other_stops = stops.iter().copied().filter(|&stop| Some(stop) != end);
    let ids = [
        ("bos_token_id", opening.first().copied().or(tokenizer.special("bos_token")).or(end)),
        ("eos_token_id", end),
        ("eot_token_id", other_stops.next()),
        ("eom_token_id", other_stops.next()),
        ("unknown_token_id", tokenizer.special("unk_token")),
        ("padding_token_id", tokenizer.special("pad_token")),
    ];
    own.extend(ids.into_iter().filter_map(|(key, id)| Some((key, Field::U32(id? as usize)))));
    own.extend([
        ("add_bos_token", Field::Bool(!opening.is_empty())),
        ("tokens", Field::Texts(tokens)),
        ("token_type", Field::I32s(kinds)),
    ]);
    let template = tokenizer.chat_template().map(|text| Field::Text(text.into()));
    let own = own.into_iter().map(|(key, field)| (format!("tokenizer.ggml.{key}"), field));
    Ok(own.chain(template.map(|text| ("tokenizer.chat_template".into(), text))).collect())
}

/// The text and the kind of each row of the embedding table.
fn tokens(described: &Value, rows: usize, is_pieces: bool) -> Result<(Vec<String>, Vec<i32>)> {
    let model = &described["model"];
    let plain = model["vocab"].as_object().into_iter().flatten().map(|(text, id)| {
        let is_byte =
            is_pieces && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
        (id, text.as_str(), if is_byte { BYTE } else { NORMAL })
    });
    let added = described["added_tokens"].as_array().into_iter().flatten().map(|token| {
        let kind = if token["special"] == true { CONTROL } else { USER_DEFINED };
        (&token["id"], token["content"].as_str().unwrap_or_default(), kind)
    });
    let mut all = Vec::from_iter((0..rows).map(|id| (format!("[PAD{id}]"), UNUSED)));
    for (id, text, kind) in plain.chain(added) {
        let slot = id.as_u64().and_then(|id| all.get_mut(id as usize));
        let slot = slot.ok_or_else(|| unsupported(&format!("token {id} has no embedding")))?;
        *slot = (text.into(), if is_pieces && model["unk_token"] == text { UNKNOWN } else { kind });
    }
    Ok(all.into_iter().unzip())
}

/// llama.cpp's name for the way in which text is cut into words.
fn splitter(described: &Value) -> Result<&'static str> {
    let (outer, normalizer) = (&described["pre_tokenizer"], &described["normalizer"]);
    let steps =
        outer["pretokenizers"].as_array().map_or(std::slice::from_ref(outer), Vec::as_slice);
    let is_bytes = |step: &Value, splits: bool| {
        step["type"] == "ByteLevel"
            && step["use_regex"] == splits
            && step["add_prefix_space"] == false
    };
    let is_plain = normalizer.is_null() || normalizer["type"] == "NFC";
    let name = match steps {
        [bytes] if is_bytes(bytes, true) => Some("gpt-2"),
        [digits, bytes] if is_bytes(bytes, true) && digits["individual_digits"] == true => {
            Some("smollm")
        }
        [words, bytes] if is_bytes(bytes, false) => {
            let llama3 = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|");
            let known = [(QWEN_WORDS, "qwen2"), (&llama3, "llama-bpe"), (TEKKEN_WORDS, "tekken")];
            known.iter().find(|one| words["pattern"]["Regex"] == one.0).map(|one| one.1)
        }
        _ => None,
    };
    name.filter(|_| is_plain).ok_or_else(|| unsupported("llama.cpp would split text differently"))
}

fn unsupported(why: &str) -> Error {
    Error::Unsupported(format!(
        "gguf cannot hold this tokenizer.json: {why}; choose another layout"
    ))
}

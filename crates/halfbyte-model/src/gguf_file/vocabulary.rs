//! Rebuilds `tokenizer.json` and its config from llama.cpp's keys.

use crate::Result;
use crate::settings::Settings;
use crate::splitters::{
    KNOWN_ENDS, LLAMA3_WORDS, O200K_WORDS, QWEN_WORDS, QWEN3_5_WORDS, TEKKEN_WORDS,
};
use serde_json::{Map, Value, json};
use std::collections::HashMap;

const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;
/// SentencePiece's pieces are far shorter. Finding a piece's merges takes the square of its length.
const MAX_PIECE_BYTES: usize = 256;

pub(super) struct Vocabulary {
    pub(super) tokenizer: Value,
    pub(super) config: Value,
    /// `eos_token_id` and its like.
    pub(super) ids: Map<String, Value>,
}

pub(super) fn read(all: &Settings) -> Result<Vocabulary> {
    let key = |leaf: &str| format!("tokenizer.ggml.{leaf}");
    let tokens: Vec<String> = all.require(&key("tokens"))?;
    let mut types: Vec<i64> = all.get(&key("token_type"))?.unwrap_or_default();
    types.resize(tokens.len(), 1);
    let special = |name: &str| {
        let id = all.raw(&key(&format!("{name}_token_id")))?.as_u64()? as usize;
        Some((id, tokens.get(id)?.as_str()))
    };
    let flag = |leaf: &str, default| Result::Ok(all.get(&key(leaf))?.unwrap_or(default));

    let kind: String = all.require(&key("model"))?;
    let mut tokenizer = match kind.as_str() {
        "gpt2" => byte_level(all)?,
        "llama" | "gemma4" => pieces(flag("add_space_prefix", kind == "llama")?),
        _ => {
            return Err(
                all.unsupported(&key("model"), "halfbyte reads only gpt2, llama and gemma4")
            );
        }
    };
    // Rows that only pad the table have no token. They come last.
    let len = types.iter().rposition(|&kind| kind != UNUSED).map_or(0, |last| last + 1);
    let ids = HashMap::from_iter(tokens[..len].iter().map(String::as_str).zip(0..len).rev());
    let model = &mut tokenizer["model"];
    model["type"] = json!("BPE");
    model["vocab"] =
        Map::from_iter(tokens[..len].iter().map(|text| (text.clone(), json!(ids[&**text])))).into();
    model["unk_token"] = json!(special("unknown").filter(|_| kind != "gpt2").map(|(_, text)| text));
    model["merges"] = match kind.as_str() {
        "llama" => {
            json!(merges_by_score(&tokens[..len], &ids, &all.require::<Vec<f32>>(&key("scores"))?))
        }
        _ => {
            let merges: Vec<String> = all.require(&key("merges"))?;
            json!(Vec::from_iter(merges.iter().filter_map(|pair| pair.split_once(' '))))
        }
    };
    let added = (0..len).filter(|&id| [UNKNOWN, CONTROL, USER_DEFINED].contains(&types[id]));
    tokenizer["added_tokens"] = Value::from_iter(added.map(|id| {
        json!({
            "id": id, "content": tokens[id], "special": types[id] != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    }));
    let usually_opens = kind != "gpt2" || tokenizer["model"]["ignore_merges"] == true;
    let (opens, closes) = (flag("add_bos_token", usually_opens)?, flag("add_eos_token", false)?);
    tokenizer["post_processor"] =
        template(special("bos").filter(|_| opens), special("eos").filter(|_| closes));

    let mut config = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
    let mut named_ids = Map::new();
    for (ours, theirs) in [("bos", "bos"), ("eos", "eos"), ("pad", "padding"), ("unk", "unknown")] {
        let Some((id, text)) = special(theirs) else { continue };
        config[format!("{ours}_token")] = json!(text);
        named_ids.extend((ours != "unk").then(|| (format!("{ours}_token_id"), json!(id))));
    }
    let mut ends =
        Vec::from_iter(["eos", "eot", "eom"].into_iter().filter_map(|name| Some(special(name)?.0)));
    // gpt-oss ends each of a turn's messages with this, and the turn with other tokens.
    let ends_turn = |text: &&&str| **text != "<|end|>" || !ids.contains_key("<|return|>");
    let known = KNOWN_ENDS.iter().filter(ends_turn).filter_map(|text| ids.get(text).copied());
    ends.extend(Vec::from_iter(known.filter(|id| types[*id] == CONTROL && !ends.contains(id))));
    named_ids.extend((ends.len() > 1).then(|| ("eos_token_id".into(), json!(ends))));
    Ok(Vocabulary { tokenizer, config, ids: named_ids })
}

fn byte_level(all: &Settings) -> Result<Value> {
    const KEY: &str = "tokenizer.ggml.pre";
    let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": splits});
    let sequence =
        |first: Value, splits| json!({"type": "Sequence", "pretokenizers": [first, bytes(splits)]});
    let words = |pattern: &str| {
        let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        sequence(split, false)
    };
    let name: String = all.require(KEY)?;
    let (splitter, ignores_merges) = match name.as_str() {
        "gpt-2" | "phi-2" => (bytes(true), false),
        "smollm" | "refact" | "starcoder" => {
            (sequence(json!({"type": "Digits", "individual_digits": true}), true), false)
        }
        "llama-bpe" | "llama3" | "llama-v3" | "lfm2" => (words(LLAMA3_WORDS), true),
        "dbrx" | "smaug-bpe" => (words(LLAMA3_WORDS), false),
        "gpt-4o" => (words(O200K_WORDS), false),
        "qwen2" | "deepseek-r1-qwen" => (words(QWEN_WORDS), false),
        "qwen35" => (words(QWEN3_5_WORDS), false),
        "tekken" => (words(TEKKEN_WORDS), true),
        _ => return Err(all.unsupported(KEY, "halfbyte does not know that way of splitting text")),
    };
    let is_nfc = all.flag("tokenizer.ggml.normalizer.nfc")?;
    Ok(json!({
        "version": "1.0",
        "normalizer": is_nfc.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": splitter,
        "decoder": bytes(true),
        "model": {"ignore_merges": ignores_merges},
    }))
}

/// SentencePiece's stages, as transformers converts them.
fn pieces(adds_space: bool) -> Value {
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let prefix = adds_space.then(|| json!({"type": "Prepend", "prepend": "▁"}));
    let strip = adds_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    let decoders = [replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    json!({
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": Value::from_iter(prefix.into_iter().chain([replace(" ", "▁")]))},
        "decoder": {"type": "Sequence", "decoders": Value::from_iter(decoders.into_iter().chain(strip))},
        "model": {"byte_fallback": true, "fuse_unk": true},
    })
}

/// Every pair of pieces that makes another, those that make the best-scoring ones first.
fn merges_by_score<'a>(
    tokens: &'a [String],
    ids: &HashMap<&str, usize>,
    scores: &[f32],
) -> Vec<(&'a str, &'a str)> {
    let mut scored = Vec::from_iter(tokens.iter().zip(scores));
    scored.retain(|(token, _)| token.len() <= MAX_PIECE_BYTES);
    scored.sort_by(|a, b| b.1.total_cmp(a.1));
    let cuts = scored.into_iter().flat_map(|(token, _)| {
        token.char_indices().skip(1).map(|(place, _)| token.split_at(place))
    });
    cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).collect()
}

/// Puts these tokens around a text.
fn template(opening: Option<(usize, &str)>, closing: Option<(usize, &str)>) -> Value {
    let piece = |(_, text): (usize, &str)| json!({"SpecialToken": {"id": text, "type_id": 0}});
    let around = |id: &str| {
        let text = json!({"Sequence": {"id": id, "type_id": 0}});
        opening.map(piece).into_iter().chain([text]).chain(closing.map(piece))
    };
    let described = opening
        .into_iter()
        .chain(closing)
        .map(|(id, text)| (text.to_owned(), json!({"id": text, "ids": [id], "tokens": [text]})));
    json!({
        "type": "TemplateProcessing",
        "single": Value::from_iter(around("A")),
        "pair": Value::from_iter(around("A").chain(around("B"))),
        "special_tokens": Map::from_iter(described),
    })
}

//! transformers 5 takes only the vocabulary and merges from `tokenizer.json` for the tokenizer
//! classes that it knows, and builds the other stages itself. These are the same changes, unless
//! they would drop a step of the file's, with which the model was trained.

use super::contain::contain;
use crate::architecture::tokenizer_class;
use crate::settings::Settings;
use crate::splitters::{QWEN_WORDS, QWEN3_5_WORDS};
use crate::{Error, Result};
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::{AddedToken, DecoderWrapper, Tokenizer};

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Gemma,
    Gpt2,
    Llama,
    Qwen2,
    Qwen3_5,
    /// `tokenizer.json` is used as it is.
    Other,
}

/// Adjusts `tokenizer` to its config and model, and returns the special tokens by name.
pub(super) fn adjust(
    tokenizer: &mut Tokenizer,
    path: &Path,
    config: &Settings,
    model: &Settings,
) -> Result<Map<String, Value>> {
    let class = class(tokenizer, config, model)?;
    let stages =
        stages(class, config)?.filter(|stages| keeps_every_step(stages, tokenizer, config));
    let special = special_tokens(class, config);
    let added = added_tokens(config, &special)?;
    contain(|| apply(tokenizer, stages, added)).map_err(|error| Error::damaged(path, error))?;
    Ok(special)
}

/// Whether a class's stages do all that the file's normalizer and pre-tokenizer do.
fn keeps_every_step(stages: &[Value; 3], tokenizer: &Tokenizer, config: &Settings) -> bool {
    let mut kept = Vec::from_iter(stages[..2].iter().flat_map(steps));
    // Older files spell Metaspace as two normalizers.
    if kept.iter().any(|step| step["type"] == "Metaspace") {
        kept.push(json!({"type": "Prepend", "prepend": "▁"}));
        kept.push(json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}));
    }
    // Offsets change no token, and the config has the last word on a leading space.
    let is_optional = |key: &str| match key {
        "trim_offsets" | "prepend_scheme" => true,
        "add_prefix_space" => config.raw(key).is_some(),
        _ => false,
    };
    let is_kept = |step: Value| {
        let settings = || step.as_object().into_iter().flatten();
        kept.iter()
            .any(|stored| settings().all(|(key, value)| is_optional(key) || stored[key] == *value))
    };
    let stored = [json!(tokenizer.get_normalizer()), json!(tokenizer.get_pre_tokenizer())];
    stored.iter().flat_map(steps).all(is_kept)
}

/// A stage's steps, with sequences flattened.
fn steps(stage: &Value) -> Vec<Value> {
    match stage["normalizers"].as_array().or(stage["pretokenizers"].as_array()) {
        Some(members) => members.iter().flat_map(steps).collect(),
        None if stage.is_null() => vec![],
        None => vec![stage.clone()],
    }
}

fn apply(
    tokenizer: &mut Tokenizer,
    stages: Option<[Value; 3]>,
    added: Vec<AddedToken>,
) -> tokenizers::Result<()> {
    if let Some([normalizer, splitter, decoder]) = stages {
        // These types borrow strings as they deserialize, which a `Value` cannot lend.
        let [normalizer, splitter, decoder] =
            [normalizer, splitter, decoder].map(|v| v.to_string());
        tokenizer
            .with_normalizer(serde_json::from_str::<Option<NormalizerWrapper>>(&normalizer)?)?;
        tokenizer.with_pre_tokenizer(Some(serde_json::from_str::<PreTokenizerWrapper>(&splitter)?));
        tokenizer.with_decoder(Some(serde_json::from_str::<DecoderWrapper>(&decoder)?));
    }
    let mut known: HashSet<_> =
        tokenizer.get_added_tokens_decoder().into_values().map(|t| t.content).collect();
    let new = added.into_iter().filter(|token| known.insert(token.content.clone()));
    tokenizer.add_tokens(new.collect::<Vec<_>>())?;
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(())
}

/// The class that `AutoTokenizer` picks.
fn class(tokenizer: &Tokenizer, config: &Settings, model: &Settings) -> Result<Class> {
    let declared = config.get("tokenizer_class")?.or(model.get("tokenizer_class")?);
    let name = tokenizer_class(model, declared)?.unwrap_or_default();
    let is_byte_level =
        serde_json::to_string(&tokenizer.get_decoder()).is_ok_and(|s| s.contains("ByteLevel"));
    Ok(match name.trim_end_matches("Fast") {
        "GemmaTokenizer" => Class::Gemma,
        "GPT2Tokenizer" => Class::Gpt2,
        "LlamaTokenizer" if !is_byte_level => Class::Llama,
        "Qwen2Tokenizer" => Class::Qwen2,
        "Qwen3_5Tokenizer" => Class::Qwen3_5,
        _ => Class::Other,
    })
}

/// The normalizer, pre-tokenizer and decoder of a class.
fn stages(class: Class, config: &Settings) -> Result<Option<[Value; 3]>> {
    let prefix_space = config.get("add_prefix_space")?.unwrap_or(class == Class::Llama);
    let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true, "use_regex": splits});
    let qwen = |pattern: &str| {
        let words = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let splitter = json!({"type": "Sequence", "pretokenizers": [words, bytes(false)]});
        [json!({"type": "NFC"}), splitter, bytes(true)]
    };
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut piece_decoders =
        vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    Ok(Some(match class {
        Class::Other => return Ok(None),
        Class::Gpt2 => [Value::Null, bytes(true), bytes(true)],
        Class::Qwen2 => qwen(QWEN_WORDS),
        Class::Qwen3_5 => qwen(QWEN3_5_WORDS),
        Class::Gemma => {
            let splitter = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
            [replace(" ", "▁"), splitter, json!({"type": "Sequence", "decoders": piece_decoders})]
        }
        Class::Llama => {
            let prepend = match (prefix_space, config.get("legacy")?) {
                (false, _) => "never",
                (true, Some(true)) => "always",
                (true, _) => "first",
            };
            let splitter = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": false});
            let start = u8::from(prefix_space);
            piece_decoders
                .push(json!({"type": "Strip", "content": " ", "start": start, "stop": 0}));
            [Value::Null, splitter, json!({"type": "Sequence", "decoders": piece_decoders})]
        }
    }))
}

/// A token is written as its text or as an object that holds it.
fn content(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

fn special_tokens(class: Class, config: &Settings) -> Map<String, Value> {
    const END: &str = "<|endoftext|>";
    let defaults: &[_] = match class {
        Class::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
        Class::Gemma => &[
            ("unk_token", "<unk>"),
            ("bos_token", "<bos>"),
            ("eos_token", "<eos>"),
            ("pad_token", "<pad>"),
            ("mask_token", "<mask>"),
        ],
        Class::Qwen2 | Class::Qwen3_5 => {
            &[("eos_token", END), ("unk_token", END), ("pad_token", END)]
        }
        Class::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
        Class::Other => &[],
    };
    let defaults = defaults.iter().copied().filter(|(name, _)| !config.values.contains_key(*name));
    let named = config.values.iter().filter(|(name, _)| name.ends_with("_token"));
    // Vision models name more tokens, such as `image_token`, in these tables.
    let tables = ["extra_special_tokens", "model_specific_special_tokens"];
    let given = named.chain(tables.iter().filter_map(|key| config.raw(key)?.as_object()).flatten());
    let given = given.filter_map(|(name, token)| Some((name.as_str(), content(token)?)));
    defaults.chain(given).map(|(name, text)| (name.into(), text.into())).collect()
}

/// Every token that the config keeps from being split, in the order of their ids.
fn added_tokens(config: &Settings, special: &Map<String, Value>) -> Result<Vec<AddedToken>> {
    let listed: BTreeMap<u32, Value> = config.get("added_tokens_decoder")?.unwrap_or_default();
    let extra = ["additional_special_tokens", "extra_special_tokens"];
    let extra = extra.iter().filter_map(|key| config.raw(key)?.as_array()).flatten();
    let parse = |token: &Value, is_special: bool| {
        let flag = |key, default| token.get(key).and_then(Value::as_bool).unwrap_or(default);
        let is_special = flag("special", is_special);
        let token = AddedToken::from(content(token)?, is_special)
            .single_word(flag("single_word", false))
            .lstrip(flag("lstrip", false))
            .rstrip(flag("rstrip", false))
            .normalized(flag("normalized", !is_special));
        Some(token)
    };
    let special = special.values().chain(extra).filter_map(|token| parse(token, true));
    Ok(listed.values().filter_map(|token| parse(token, false)).chain(special).collect())
}

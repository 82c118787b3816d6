//! llama.cpp knows the rules that cut text into words only by name.

use super::unsupported;
use crate::Result;
use crate::splitters::{LLAMA3_WORDS, O200K_WORDS, QWEN_WORDS, QWEN3_5_WORDS, TEKKEN_WORDS};
use serde_json::Value;

/// The value of `tokenizer.ggml.pre` for a byte-level `tokenizer.json`.
pub(super) fn name(described: &Value) -> Result<&'static str> {
    let outer = &described["pre_tokenizer"];
    let steps =
        outer["pretokenizers"].as_array().map_or(std::slice::from_ref(outer), Vec::as_slice);
    let is_bytes = |step: &Value, splits: bool| {
        step["type"] == "ByteLevel"
            && step["use_regex"] == splits
            && step["add_prefix_space"] == false
    };
    let name = match steps {
        [bytes] if is_bytes(bytes, true) => Some("gpt-2"),
        [digits, bytes] if is_bytes(bytes, true) && digits["individual_digits"] == true => {
            Some("smollm")
        }
        [words, bytes] if is_bytes(bytes, false) && isolates_matches(words) => {
            pattern_name(words, &described["model"])
        }
        _ => None,
    };
    name.filter(|_| is_supported(&described["normalizer"]))
        .ok_or_else(|| unsupported("llama.cpp would split text differently"))
}

fn pattern_name(split: &Value, model: &Value) -> Option<&'static str> {
    Some(match split["pattern"]["Regex"].as_str()? {
        // Under this name, a word that is in the vocabulary is taken whole, without merging.
        LLAMA3_WORDS if model["ignore_merges"] == true => "llama-bpe",
        LLAMA3_WORDS => "dbrx",
        O200K_WORDS => "gpt-4o",
        QWEN_WORDS => "qwen2",
        QWEN3_5_WORDS => "qwen35",
        TEKKEN_WORDS => "tekken",
        _ => return None,
    })
}

/// The known patterns match every character, so removing what they miss removes nothing.
fn isolates_matches(split: &Value) -> bool {
    let removes_gaps = split["behavior"] == "Removed" && split["invert"] == true;
    split["behavior"] == "Isolated" || removes_gaps
}

/// llama.cpp does not normalize, but nearly all text is in NFC already.
fn is_supported(normalizer: &Value) -> bool {
    let is_empty_sequence = normalizer["normalizers"].as_array().is_some_and(Vec::is_empty);
    normalizer.is_null() || is_empty_sequence || normalizer["type"] == "NFC"
}

//! The tokenizer class that transformers' `AutoTokenizer` picks for a family.

use super::KEY;
use crate::Result;
use crate::settings::Settings;

/// `declared` is the class that the checkpoint names. `None` means `tokenizer.json` as it is.
pub(crate) fn tokenizer_class(
    config: &Settings,
    declared: Option<String>,
) -> Result<Option<String>> {
    let forced = |class: &str| Some(class.to_owned());
    let by_default = |class: &str| declared.clone().or(forced(class));
    Ok(match config.get::<String>(KEY)?.unwrap_or_default().as_str() {
        "granite" | "granitemoe" | "phi3" => None,
        "ministral3" | "mistral" | "mistral3" | "mixtral" => None,
        "qwen2" => forced("Qwen2Tokenizer"),
        "qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text" => forced("Qwen3_5Tokenizer"),
        "gemma3" | "gemma3_text" => by_default("GemmaTokenizer"),
        "gpt2" => by_default("GPT2Tokenizer"),
        "qwen3" | "qwen3_moe" => by_default("Qwen2Tokenizer"),
        "qwen3_5_text" => by_default("Qwen3_5Tokenizer"),
        _ => declared,
    })
}

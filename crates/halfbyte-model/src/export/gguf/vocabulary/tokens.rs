//! The text of each token, and the type that tells llama.cpp how to find and print it.

use super::{Algorithm, unsupported};
use crate::Result;
use serde_json::Value;

#[derive(Clone, Copy)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    /// Found in text only on request, and never printed.
    Control = 3,
    /// Always found in text, and printed as it is.
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// Special tokens of Gemma 4 that llama.cpp must print, since it finds thoughts and tool calls in
/// the printed text.
const PRINTED_MARKERS: &[&str] = &[
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// The text and the type of each row of the embedding table.
pub(super) fn table(
    described: &Value,
    rows: usize,
    algorithm: Algorithm,
) -> Result<(Vec<String>, Vec<i32>)> {
    let model = &described["model"];
    let has_pieces = algorithm != Algorithm::ByteLevel;
    let row = |id: &Value| id.as_u64().map(|id| id as usize).filter(|&id| id < rows);
    let mut table = Vec::from_iter((0..rows).map(|id| (format!("[PAD{id}]"), TokenType::Unused)));

    for (text, id) in model["vocab"].as_object().into_iter().flatten() {
        let row = row(id).ok_or_else(|| unsupported(&format!("token {id} has no embedding")))?;
        let is_byte =
            has_pieces && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
        table[row] = (text.clone(), if is_byte { TokenType::Byte } else { TokenType::Normal });
    }
    for token in described["added_tokens"].as_array().into_iter().flatten() {
        // Gemma 3's text models list an image token that lies past their table.
        let Some(row) = row(&token["id"]) else { continue };
        let text = token["content"].as_str().unwrap_or_default();
        // Gemma lists its runs of spaces here too, but text reaches them only by merging. As
        // user-defined tokens they would print as "▁▁".
        let is_spaces = has_pieces && table[row].0 == text && text.chars().all(|c| c == '▁');
        if !is_spaces {
            table[row] = (text.into(), added_type(text, token["special"] == true, algorithm));
        }
    }
    let unknown_id = model["unk_token"].as_str().and_then(|text| row(&model["vocab"][text]));
    if let Some(row) = unknown_id.filter(|_| has_pieces) {
        table[row].1 = TokenType::Unknown;
    }
    Ok(table.into_iter().map(|(text, token_type)| (text, token_type as i32)).unzip())
}

fn added_type(text: &str, is_special: bool, algorithm: Algorithm) -> TokenType {
    let is_printed = algorithm == Algorithm::Gemma4 && PRINTED_MARKERS.contains(&text);
    // Qwen, for one, does not mark its tokens for code completion as special.
    let is_between = |(start, end): (&str, &str)| text.starts_with(start) && text.ends_with(end);
    let looks_special =
        [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")].into_iter().any(is_between)
            || ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text);
    if (is_special || looks_special) && !is_printed {
        TokenType::Control
    } else {
        TokenType::UserDefined
    }
}

//! The tokens that open, end and pad a text, and whether llama.cpp should add them.

use crate::architecture::gguf::Field;
use crate::generate::stop_tokens;
use crate::splitters::KNOWN_ENDS;
use crate::{Result, Source, Tokenizer};
use serde_json::Value;

/// `tokens` has the text of each row of the embedding table.
pub(super) fn entries(
    source: &Source,
    tokenizer: &Tokenizer,
    described: &Value,
    tokens: &[String],
    needs_bos: bool,
) -> Result<Vec<(&'static str, Field)>> {
    let text_model = source.config.section("text_config")?.unwrap_or_default();
    let named = |kind: &str| {
        let key = format!("{kind}_token_id");
        let in_config = source.config.raw(&key).or(text_model.raw(&key)).and_then(Value::as_u64);
        tokenizer.special(&format!("{kind}_token")).or(in_config.and_then(|id| id.try_into().ok()))
    };
    let opening = tokenizer.opening()?;
    let closing = closing(tokenizer)?;
    if opening.len() > 1 || closing.len() > 1 {
        source.observer.notice(
            "the tokenizer adds several tokens at one end of a text, but llama.cpp adds only the \
             outermost",
        );
    }

    let stops = stop_tokens(source, tokenizer)?;
    let usual_eos = tokenizer.special("eos_token").or(stops.first().copied());
    // llama.cpp can append only its `eos`, so the usual one then counts as the end of a turn.
    let eos = closing.last().copied().or(usual_eos);
    let mut other_ends = Vec::from_iter(usual_eos.filter(|_| usual_eos != eos));
    for stop in stops {
        let text = tokens.get(stop as usize).filter(|text| !KNOWN_ENDS.contains(&text.as_str()));
        if text.is_some() && Some(stop) != eos && !other_ends.contains(&stop) {
            other_ends.push(stop);
        }
    }
    if let Some(surplus) = other_ends.get(2) {
        source.observer.notice(&format!(
            "gguf has keys for only three end tokens, so llama.cpp will not stop at token {surplus}"
        ));
    }

    let separator = separator(described).filter(|_| closing.is_empty());
    let separates = |id: &u32| {
        separator.is_some_and(|text| tokens.get(*id as usize).is_some_and(|token| token == text))
    };
    let added_separator = named("sep").into_iter().chain(eos).find(separates);
    let ids = [
        ("bos_token_id", opening.first().copied().or(named("bos")).or(named("cls")).or(eos)),
        ("eos_token_id", eos),
        ("eot_token_id", other_ends.first().copied()),
        ("eom_token_id", other_ends.get(1).copied()),
        ("unknown_token_id", named("unk")),
        ("padding_token_id", named("pad")),
        ("mask_token_id", named("mask")),
        // The spelling is GGUF's.
        ("seperator_token_id", named("sep").or(added_separator)),
    ];
    let ids = ids.into_iter().filter_map(|(key, id)| {
        Some((key, Field::U32(id.map(|id| id as usize).filter(|&id| id < tokens.len())?)))
    });
    let flags = [
        ("add_bos_token", !opening.is_empty() || needs_bos),
        ("add_eos_token", !closing.is_empty()),
        ("add_sep_token", added_separator.is_some()),
    ];
    Ok(ids.chain(flags.map(|(key, flag)| (key, Field::Bool(flag)))).collect())
}

/// The special tokens that the model expects after a text.
fn closing(tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let before = tokenizer.opening()?.len() + tokenizer.encode("a", false)?.len();
    Ok(tokenizer.encode("a", true)?.into_iter().skip(before).collect())
}

/// The token that follows the first text of a pair.
fn separator(described: &Value) -> Option<&str> {
    let steps = super::steps(&described["post_processor"], "processors");
    let pair = steps.into_iter().find_map(|step| step["pair"].as_array())?;
    let first_text = pair.iter().position(|piece| piece.get("Sequence").is_some())?;
    pair.get(first_text + 1)?["SpecialToken"]["id"].as_str()
}

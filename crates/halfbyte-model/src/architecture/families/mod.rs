//! The families that the decoder runs. Each file turns a config into a [`Spec`].

mod from_gguf;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen3_5;
mod qwen3_moe;
mod smollm3;
mod tokenizers;

pub(crate) use from_gguf::{GgufFacts, config_from_gguf, gguf_name_hints};
pub(crate) use tokenizers::tokenizer_class;

use super::Spec;
use super::builder::Builder;
use crate::Result;
use crate::settings::Settings;
use serde_json::json;

const KEY: &str = "model_type";

pub(super) struct Family {
    model_type: &'static str,
    pub(super) describe: fn(Builder) -> Result<Spec>,
}

const fn family(model_type: &'static str, describe: fn(Builder) -> Result<Spec>) -> Family {
    Family { model_type, describe }
}

const FAMILIES: &[Family] = &[
    family("gemma3_text", gemma3::describe),
    family("gemma4_text", gemma4::describe),
    family("gpt2", gpt2::describe),
    family("gpt_oss", gpt_oss::describe),
    family("granite", granite::describe_dense),
    family("granitemoe", granite::describe_mixture),
    family("lfm2", lfm2::describe),
    family("llama", llama::describe),
    family("ministral3", mistral::describe_ministral3),
    family("mistral", mistral::describe),
    family("mixtral", mixtral::describe),
    family("phi3", phi3::describe),
    family("qwen2", qwen2::describe_qwen2),
    family("qwen3", qwen2::describe_qwen3),
    family("qwen3_5_moe_text", qwen3_5::describe_mixture),
    family("qwen3_5_text", qwen3_5::describe_dense),
    family("qwen3_moe", qwen3_moe::describe),
    family("smollm3", smollm3::describe),
];

/// A model with towers around a text model.
struct Wrapper {
    model_type: &'static str,
    /// The text model's family, unless its own config names another of these.
    families: &'static [&'static str],
    ties_by_default: bool,
}

const WRAPPERS: &[Wrapper] = &[
    Wrapper { model_type: "gemma3", families: &["gemma3_text"], ties_by_default: true },
    Wrapper { model_type: "gemma4", families: &["gemma4_text"], ties_by_default: true },
    Wrapper { model_type: "mistral3", families: &["mistral", "ministral3"], ties_by_default: true },
    Wrapper { model_type: "qwen3_5", families: &["qwen3_5_text"], ties_by_default: false },
    Wrapper { model_type: "qwen3_5_moe", families: &["qwen3_5_moe_text"], ties_by_default: false },
];

/// Whether the config is of a known family or wrapper.
pub(crate) fn is_known(config: &Settings) -> bool {
    let wrappers = WRAPPERS.iter().map(|wrapper| wrapper.model_type);
    let mut known = wrappers.chain(FAMILIES.iter().map(|family| family.model_type));
    config.raw(KEY).is_some_and(|model_type| known.any(|known| model_type == known))
}

/// Refuses a model of an unknown family. `ability` is what needs a known one.
pub(super) fn require_known(config: &Settings, ability: &str, remedy: &str) -> Result<()> {
    config.require::<String>(KEY)?;
    if is_known(config) {
        return Ok(());
    }
    let families = FAMILIES.iter().map(|family| family.model_type);
    let names = Vec::from_iter(families.map(|name| name.trim_end_matches("_text"))).join(", ");
    Err(config.unsupported(KEY, format!("{ability} only {names}; {remedy}")))
}

/// The family of a config, and the text model's own config if it is wrapped.
pub(super) fn find(config: &Settings) -> Result<(&'static Family, Option<Settings>)> {
    require_known(
        config,
        "the decoder runs",
        "use `halfbyte quantize` and load the result in transformers",
    )?;
    let mut model_type = config.require::<String>(KEY)?;
    let mut text_config = None;
    if let Some(wrapper) = WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type) {
        model_type = wrapper.families[0].into();
        text_config = config.section("text_config")?;
        if let Some(text) = &mut text_config {
            text.allow_only(KEY, &Vec::from_iter(wrapper.families.iter().map(|name| json!(name))))?;
            model_type = text.get(KEY)?.unwrap_or(model_type);
            let ties = config.get("tie_word_embeddings")?.unwrap_or(wrapper.ties_by_default);
            if ties {
                text.values.insert("tie_word_embeddings".into(), json!(true));
            }
        }
    }
    let family = FAMILIES.iter().find(|family| family.model_type == model_type);
    Ok((family.expect("a wrapper's families are known"), text_config))
}

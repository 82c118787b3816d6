//! What a model is made of and what it computes, as data: a config becomes a [`Spec`].
//!
//! Only the files in `families` name a family. The planner, the decoder, the writers and `inspect`
//! all read the same [`Weight`]s. For any other model, those are guessed from tensors' names.

mod attention;
mod builder;
mod families;
mod feed_forward;
pub(crate) mod gguf;
pub(crate) mod guess;
mod layer_types;
mod rope;
mod spec;
mod weight;

pub(crate) use families::{
    GgufFacts, config_from_gguf, gguf_name_hints, is_known, tokenizer_class,
};
pub(crate) use layer_types::layer_types;
pub(crate) use rope::Rope;
pub(crate) use spec::*;
pub(crate) use weight::*;

use crate::Result;
use crate::settings::Settings;
use builder::Builder;
use serde_json::json;
use std::collections::BTreeSet;

impl Spec {
    /// Describes the model of `config`. Where checkpoints of a family differ in their names,
    /// `names` decides. An unknown family, or a setting that would change the result and is not
    /// implemented, is an [`Error::Unsupported`](crate::Error::Unsupported) that names it.
    pub(crate) fn new(config: &Settings, names: &BTreeSet<String>) -> Result<Self> {
        let (family, text_config) = families::find(config)?;
        let is_wrapped = text_config.is_some();
        let mut builder = Builder::new(text_config.unwrap_or_else(|| config.clone()), names);
        builder.is_wrapped = is_wrapped;
        refuse_unimplemented(&builder.config)?;
        (family.describe)(builder)
    }

    /// Describes a model before its weights are downloaded, with the usual names. If its family is
    /// unknown, the error says that `ability` takes only the known ones, and gives `remedy`.
    pub(crate) fn require(config: &Settings, ability: &str, remedy: &str) -> Result<Self> {
        families::require_known(config, ability, remedy)?;
        Self::new(config, &BTreeSet::new())
    }
}

/// Settings that no family implements.
fn refuse_unimplemented(config: &Settings) -> Result<()> {
    config.allow_only("is_causal", &[json!(true)])?;
    // Image tokens see each other under "vision", which leaves text causal.
    config.allow_only("use_bidirectional_attention", &[json!(false), json!("vision")])?;
    for key in ["add_cross_attention", "rope_interleaved"] {
        config.allow_only(key, &[json!(false)])?;
    }
    for key in [
        "attention_chunk_size",
        "dual_chunk_attention_config",
        "attn_logit_softcapping",
        "pruned_heads",
    ] {
        config.allow_only(key, &[])?;
    }
    Ok(())
}

//! Mistral: Llama with a sliding window.

use crate::Result;
use crate::architecture::Spec;
use crate::architecture::attention::AttentionOptions;
use crate::architecture::builder::Builder;
use crate::architecture::gguf::GgufModel;
use serde_json::json;

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    let defaults = json!({"max_position_embeddings": 131072, "sliding_window": 4096});
    model.start(GgufModel::like_llama("llama"), &defaults)?;
    let attention = model.llama_attention()?;
    add_layers(model, attention)
}

fn add_layers(mut model: Builder, attention: AttentionOptions) -> Result<Spec> {
    let mlp = model.llama_mlp()?;
    for window in model.windows(model.window()?, |_| true)? {
        model.add_llama_layer(AttentionOptions { window, ..attention }, |model| model.dense(mlp));
    }
    model.finish()
}

//! Mistral: Llama with a sliding window. Ministral 3 adds queries that grow with their position.

use crate::Result;
use crate::architecture::attention::AttentionOptions;
use crate::architecture::builder::Builder;
use crate::architecture::gguf::GgufModel;
use crate::architecture::rope::{self, QUERY_GROWTH};
use crate::architecture::{QueryGrowth, Spec};
use serde_json::json;

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    let defaults = json!({"max_position_embeddings": 131072, "sliding_window": 4096});
    model.start(GgufModel::like_llama("llama"), &defaults)?;
    let attention = model.llama_attention()?;
    add_layers(model, attention)
}

pub(super) fn describe_ministral3(mut model: Builder) -> Result<Spec> {
    let defaults = json!({
        "max_position_embeddings": 262144,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "original_max_position_embeddings": 16384,
            "mscale": 1,
            "mscale_all_dim": 1,
            QUERY_GROWTH: 0.1,
        },
    });
    model.start(GgufModel::like_llama("mistral3"), &defaults)?;
    let parameters = rope::parameters(&model.config)?;
    let mut attention = model.attention_with_rope(&parameters, &[QUERY_GROWTH])?;
    let rate = parameters.require(QUERY_GROWTH)?;
    let (period, _) = rope::extension(&parameters, model.context)?;
    attention.query_growth = Some(QueryGrowth { rate, period });
    model.gguf.set_float("attention.temperature_scale", rate);
    model.gguf.set_count("rope.scaling.original_context_length", period);
    add_layers(model, attention)
}

fn add_layers(mut model: Builder, attention: AttentionOptions) -> Result<Spec> {
    let mlp = model.llama_mlp()?;
    for window in model.windows(model.window()?, |_| true)? {
        model.add_llama_layer(AttentionOptions { window, ..attention }, |model| model.dense(mlp));
    }
    model.finish()
}

//! Mixtral: Mistral with a mixture of experts.

use crate::Result;
use crate::architecture::builder::Builder;
use crate::architecture::feed_forward::NUMBERED_MODULES;
use crate::architecture::gguf::GgufModel;
use crate::architecture::{FeedForward, Spec};
use serde_json::json;

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    let defaults = json!({
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    });
    model.start(GgufModel::like_llama("llama"), &defaults)?;
    let mut attention = model.llama_attention()?;
    attention.window = model.window()?;
    let mut mlp = model.llama_mlp()?;
    mlp.modules = NUMBERED_MODULES;
    let experts = model.expert_options(mlp, "num_experts_per_tok")?;
    for _ in 0..model.layer_count {
        model.add_llama_layer(attention, |model| {
            // transformers 5 renames the block as it loads, and may save the router either way.
            let block_of = |part: &str| {
                let renamed = format!("mlp.{part}");
                if model.has(&renamed) { renamed } else { format!("block_sparse_moe.{part}") }
            };
            let (router, mixture) = (block_of("gate"), block_of("experts"));
            FeedForward::Experts(model.experts(&router, &mixture, experts))
        });
    }
    model.finish()
}

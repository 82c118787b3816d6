//! Granite: Llama with multipliers on the embedding, the scores, the residuals and the logits.

use crate::Result;
use crate::architecture::builder::Builder;
use crate::architecture::feed_forward::ExpertOptions;
use crate::architecture::gguf::GgufModel;
use crate::architecture::{FeedForward, Spec};
use serde_json::json;

pub(super) fn describe_dense(mut model: Builder) -> Result<Spec> {
    start(&mut model, "granite")?;
    let mut mlp = model.llama_mlp()?;
    mlp.has_bias = model.config.flag("mlp_bias")?;
    add_layers(model, |model| model.dense(mlp))
}

pub(super) fn describe_mixture(mut model: Builder) -> Result<Spec> {
    model.config.fill(&json!({"num_local_experts": 8, "num_experts_per_tok": 2}));
    start(&mut model, "granitemoe")?;
    let mlp = model.llama_mlp()?;
    // A softmax over the top k equals a softmax over all that is renormalized.
    let mut experts = model.expert_options(mlp, "num_experts_per_tok")?;
    experts.needs_stacks = true;
    add_layers(model, |model| mixture(model, experts))
}

fn start(model: &mut Builder, architecture: &'static str) -> Result<()> {
    model.start(GgufModel::like_llama(architecture), &json!({"max_position_embeddings": 2048}))
}

fn add_layers(
    mut model: Builder,
    feed_forward: impl Fn(&mut Builder) -> FeedForward,
) -> Result<Spec> {
    let mut attention = model.llama_attention()?.with_biases(&model.config)?;
    let mut multiplier = |key: &str, gguf_key: &'static str| {
        let value = model.config.positive(key, Some(1.0))?;
        model.gguf.set_float(gguf_key, value);
        Result::Ok(value)
    };
    attention.scale = multiplier("attention_multiplier", "attention.scale")?;
    let embedding_scale = multiplier("embedding_multiplier", "embedding_scale")?;
    let residual_scale = multiplier("residual_multiplier", "residual_scale")?;
    let logit_divisor = multiplier("logits_scaling", "logit_scale")?;
    for _ in 0..model.layer_count {
        model.add_llama_layer(attention, &feed_forward);
    }
    let mut spec = model.finish()?;
    spec.embedding.scale = embedding_scale;
    spec.residual_scale = residual_scale;
    spec.head.logit_scale = logit_divisor.recip();
    Ok(spec)
}

/// Published checkpoints have older names, which transformers changes as it loads them.
fn mixture(model: &mut Builder, options: ExpertOptions) -> FeedForward {
    let router = match model.has("block_sparse_moe.router.layer.") {
        true => "block_sparse_moe.router.layer",
        false => "block_sparse_moe.router",
    };
    let experts = model.experts(router, "block_sparse_moe.experts", options);
    for (product, module) in [(experts.mlp.up, "input_linear"), (experts.mlp.down, "output_linear")]
    {
        let older_name = format!("block_sparse_moe.{module}.weight");
        let weight = model.weight_of(product);
        if model.has(&older_name) {
            model.weights[weight].name = model.name(&older_name);
        }
    }
    FeedForward::Experts(experts)
}

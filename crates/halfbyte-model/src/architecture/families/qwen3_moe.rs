//! Qwen3 with a mixture of experts.

use super::qwen2;
use crate::Result;
use crate::architecture::builder::Builder;
use crate::architecture::{FeedForward, Spec};
use serde_json::json;

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    model.config.fill(&json!({
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "decoder_sparse_step": 1,
    }));
    qwen2::start(&mut model, "qwen3moe")?;
    let mut attention = qwen2::qwen3_attention(&mut model)?;
    attention.window = qwen2::window(&model)?;
    let dense = model.llama_mlp()?;
    let expert = model.swiglu("moe_intermediate_size")?;
    let mut experts = model.expert_options(expert, "num_experts_per_tok")?;
    experts.renormalize = model.config.flag("norm_topk_prob")?;
    model.gguf.refuse_if(!experts.renormalize, "`norm_topk_prob` off");

    let dense_layers: Vec<usize> = model.config.get("mlp_only_layers")?.unwrap_or_default();
    let step = model.count("decoder_sparse_step")?;
    for index in 0..model.layer_count {
        let is_dense = dense_layers.contains(&index) || !(index + 1).is_multiple_of(step);
        model.gguf.refuse_if(is_dense, "dense layers (`mlp_only_layers`, `decoder_sparse_step`)");
        model.add_llama_layer(attention, |model| match is_dense {
            true => model.dense(dense),
            false => FeedForward::Experts(model.experts("mlp.gate", "mlp.experts", experts)),
        });
    }
    model.finish()
}

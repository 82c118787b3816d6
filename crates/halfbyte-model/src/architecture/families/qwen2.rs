//! Qwen2: Llama with biases on queries, keys and values. Qwen3 normalizes their heads instead.

use crate::Result;
use crate::architecture::Spec;
use crate::architecture::attention::AttentionOptions;
use crate::architecture::builder::Builder;
use crate::architecture::gguf::GgufModel;
use serde_json::json;

pub(super) fn describe_qwen2(mut model: Builder) -> Result<Spec> {
    start(&mut model, "qwen2")?;
    let attention = AttentionOptions { input_bias: true, ..model.llama_attention()? };
    add_layers(model, attention)
}

pub(super) fn describe_qwen3(mut model: Builder) -> Result<Spec> {
    model.config.fill(&json!({"head_dim": 128}));
    start(&mut model, "qwen3")?;
    let attention = qwen3_attention(&mut model)?;
    add_layers(model, attention)
}

pub(super) fn start(model: &mut Builder, architecture: &'static str) -> Result<()> {
    let defaults = json!({"max_position_embeddings": 32768, "sliding_window": 4096});
    model.start(GgufModel::named(architecture), &defaults)
}

pub(super) fn qwen3_attention(model: &mut Builder) -> Result<AttentionOptions> {
    let attention = model.llama_attention()?.with_biases(&model.config)?.with_head_norms();
    model.gguf.refuse_if(attention.output_bias, "`attention_bias`");
    Ok(attention)
}

pub(super) fn window(model: &Builder) -> Result<Option<usize>> {
    if model.config.flag("use_sliding_window")? { model.window() } else { Ok(None) }
}

fn add_layers(mut model: Builder, attention: AttentionOptions) -> Result<Spec> {
    let mlp = model.llama_mlp()?;
    let first_sliding = model.config.get("max_window_layers")?.unwrap_or(28);
    for window in model.windows(window(&model)?, |index| index >= first_sliding)? {
        model.add_llama_layer(AttentionOptions { window, ..attention }, |model| model.dense(mlp));
    }
    model.finish()
}

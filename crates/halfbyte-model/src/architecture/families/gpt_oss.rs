//! gpt-oss: attention sinks, alternating windows, biases everywhere, and a clamped SwiGLU.

use crate::Result;
use crate::architecture::attention::AttentionOptions;
use crate::architecture::builder::Builder;
use crate::architecture::feed_forward::MlpOptions;
use crate::architecture::gguf::{Field, GgufModel};
use crate::architecture::{FeedForward, GateRows, Layer, Mixer, Spec};
use halfbyte::ops::Activation;
use serde_json::json;

/// The only values that llama.cpp knows.
const USUAL_LIMIT: f32 = 7.0;
const USUAL_ALPHA: f32 = 1.702;

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    let defaults = json!({
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "attention_bias": true,
        "sliding_window": 128,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "rope_theta": 150000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "truncate": false,
            "original_max_position_embeddings": 4096,
        },
    });
    model.start(GgufModel { has_windows: true, ..GgufModel::named("gpt-oss") }, &defaults)?;
    let attention = model.llama_attention()?.with_biases(&model.config)?;
    let limit = model.config.positive("swiglu_limit", Some(USUAL_LIMIT))?;
    let alpha = model.config.positive("swiglu_alpha", Some(USUAL_ALPHA))?;
    let mlp = MlpOptions::new(model.llama_mlp()?.width, Activation::ClampedSwiglu { limit, alpha });
    let experts = model.expert_options(mlp, "num_experts_per_tok")?;
    let window = model.window()?;
    let windows = model.windows(window, |index| index.is_multiple_of(2))?;

    let pattern = Field::Bools(windows.iter().map(Option::is_some).collect());
    model.gguf.set("attention.sliding_window_pattern", pattern);
    model.gguf.set_count("attention.sliding_window", window.unwrap_or(model.context));
    model.gguf.refuse_if(
        (limit, alpha) != (USUAL_LIMIT, USUAL_ALPHA),
        "`swiglu_limit` or `swiglu_alpha` changed",
    );
    model.gguf.refuse_if(!attention.output_bias, "`attention_bias` off");
    for (index, window) in windows.into_iter().enumerate() {
        model.enter_layer(index);
        let norms =
            model.two_norms("input_layernorm", ("post_attention_layernorm", "post_attention_norm"));
        let mut mixer = model.attention(AttentionOptions { window, ..attention });
        mixer.sinks =
            Some(model.vector("self_attn.sinks", "attn_sinks.weight", attention.heads.queries));
        let router = model.router("mlp.router", "ffn_gate_inp", experts.count, true);
        let stacks = model.expert_stacks("mlp.experts", experts, GateRows::Even);
        let feed_forward = FeedForward::Experts(experts.around(router, stacks));
        model.layers.push(Layer::new(norms, Mixer::Attention(mixer), feed_forward));
    }
    let mut spec = model.finish()?;
    spec.gguf.refuse_if(spec.head.table.is_none(), "a tied head");
    Ok(spec)
}

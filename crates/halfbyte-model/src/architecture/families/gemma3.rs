//! Gemma 3: norms on both sides of each sublayer, gated GELU, and mostly sliding windows.

use crate::Result;
use crate::architecture::attention::{AttentionOptions, WINDOW};
use crate::architecture::builder::{Builder, NormKind};
use crate::architecture::feed_forward::MlpOptions;
use crate::architecture::gguf::{Field, GgufModel, ValueMap};
use crate::architecture::rope::Scaling;
use crate::architecture::{Heads, Layer, LayerNorms, Mixer, Spec};
use crate::settings::Settings;
use halfbyte::ops::Activation;
use serde_json::json;

/// llama.cpp tells the largest model by this, and scales its scores differently.
pub(super) const LAYERS_OF_27B: usize = 62;

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    model.config.fill(&json!({
        "vocab_size": 262208,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }));
    if model.is_wrapped {
        // transformers' wrapper has a head of its own, which caps nothing.
        model.config.values.shift_remove("final_logit_softcapping");
    }
    model.norm_kind = NormKind::OffsetRms;
    start(&mut model, "gemma3")?;
    let [global_rope, sliding_rope] = rope_parameters(&model.config)?;
    let mut global = model.attention_with_rope(&global_rope, &[])?.with_head_norms();
    global.scale = model.config.positive("query_pre_attn_scalar", None)?.sqrt().recip();
    let global = global.with_biases(&model.config)?;
    let rope = Some(model.rope(&sliding_rope, global.heads.size, &[])?);
    let mlp = geglu(&model, "intermediate_size")?;
    let interval = model.count("sliding_window_pattern")?;
    let windows = model.windows(model.window()?, |index| !(index + 1).is_multiple_of(interval))?;

    model.gguf.set_count("feed_forward_length", mlp.width);
    describe_windows(&mut model, &windows, &global)?;
    // llama.cpp derives the scores' scale, so the queries' gains make up any difference.
    let factor = global.scale / llama_cpp_scale(&model, global.heads);
    for (index, window) in windows.into_iter().enumerate() {
        let norms = four_norms(&mut model, index);
        let sliding = window.map(|_| AttentionOptions { window, rope, ..global });
        let attention = model.attention(sliding.unwrap_or(global));
        if let Some(gain) = attention.query_norm.and_then(|norm| model.norms[norm.0].gain) {
            model.gguf_of(gain).values = ValueMap::Affine { offset: 1.0, factor };
        }
        let feed_forward = model.dense(mlp);
        model.layers.push(Layer::new(norms, Mixer::Attention(attention), feed_forward));
    }
    finish(model)
}

/// What Gemma 3 and 4 begin with.
pub(super) fn start(model: &mut Builder, architecture: &'static str) -> Result<()> {
    let defaults = json!({
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": true,
    });
    model.caps_logits = true;
    model.start(GgufModel { has_windows: true, ..GgufModel::named(architecture) }, &defaults)
}

pub(super) fn finish(model: Builder) -> Result<Spec> {
    let mut spec = model.finish()?;
    spec.embedding.scale = (spec.hidden as f32).sqrt();
    Ok(spec)
}

pub(super) fn geglu(model: &Builder, key: &str) -> Result<MlpOptions> {
    model
        .config
        .allow_only("hidden_activation", &[json!("gelu_pytorch_tanh"), json!("gelu_new")])?;
    Ok(MlpOptions::new(model.width(key)?, Activation::GeluTanh))
}

pub(super) fn four_norms(model: &mut Builder, index: usize) -> LayerNorms {
    model.enter_layer(index);
    let mut norms = model.two_norms("input_layernorm", ("pre_feedforward_layernorm", "ffn_norm"));
    let hidden = model.hidden;
    norms.after_mixer = Some(model.norm("post_attention_layernorm", "post_attention_norm", hidden));
    norms.after_feed_forward =
        Some(model.norm("post_feedforward_layernorm", "post_ffw_norm", hidden));
    norms
}

/// Sets GGUF's keys for the sliding layers, whose RoPE was added after the global layers'.
pub(super) fn describe_windows(
    model: &mut Builder,
    windows: &[Option<usize>],
    global: &AttentionOptions,
) -> Result<()> {
    let size = model.config.count(WINDOW, Some(model.context), usize::MAX)?;
    let gguf = &mut model.gguf;
    let global_rope = &model.ropes[0];
    let sliding_rope = &model.ropes[1];
    gguf.set_count("attention.sliding_window", size);
    gguf.set(
        "attention.sliding_window_pattern",
        Field::Bools(windows.iter().map(Option::is_some).collect()),
    );
    gguf.set_float("rope.freq_base_swa", sliding_rope.theta);
    let has_yarn = matches!(global_rope.scaling, Scaling::Yarn { .. });
    gguf.refuse_if(has_yarn || sliding_rope.scaling != Scaling::None, "this RoPE scaling");
    gguf.refuse_if(global.output_bias, "`attention_bias`");
    Ok(())
}

/// RoPE's settings for the global layers, and for the sliding ones.
fn rope_parameters(config: &Settings) -> Result<[Settings; 2]> {
    let both = config.section("rope_parameters")?.unwrap_or_default();
    let of_type = |layer_type: &str, theta_key: &str| {
        let mut rope = both.section(layer_type)?.unwrap_or_else(|| Settings::empty(&config.path));
        rope.fill(&json!({"rope_theta": config.raw(theta_key)}));
        Result::Ok(rope)
    };
    let mut global = of_type("full_attention", "rope_theta")?;
    global.values.extend(config.section("rope_scaling")?.unwrap_or_default().values);
    Ok([global, of_type("sliding_attention", "rope_local_base_freq")?])
}

fn llama_cpp_scale(model: &Builder, heads: Heads) -> f32 {
    let size =
        if model.layer_count == LAYERS_OF_27B { model.hidden / heads.queries } else { heads.size };
    (size as f32).sqrt().recip()
}

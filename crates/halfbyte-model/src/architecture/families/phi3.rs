//! Phi-3 and Phi-4: fused projections, partial RoPE and LongRoPE.

use crate::Result;
use crate::architecture::builder::Builder;
use crate::architecture::gguf::GgufModel;
use crate::architecture::rope::{self, PARTIAL};
use crate::architecture::{Epilogue, FeedForward, GateRows, Heads, Layer, Mixer, Mlp, Spec};
use serde_json::json;

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    let defaults = json!({
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    });
    model.start(GgufModel { has_rope_tables: true, ..GgufModel::named("phi3") }, &defaults)?;
    let original_context = model.config.require("original_max_position_embeddings")?;
    model.gguf.set_count("rope.scaling.original_context_length", original_context);
    let mut parameters = rope::parameters(&model.config)?;
    // Early configs have these two names for LongRoPE.
    if parameters
        .raw(rope::type_key(&parameters))
        .is_some_and(|kind| kind == "su" || kind == "yarn")
    {
        parameters.values.insert("rope_type".into(), json!("longrope"));
    }
    let mut attention = model.attention_with_rope(&parameters, &[PARTIAL])?;
    attention.window = model.window()?;
    model.gguf.set_count("attention.sliding_window", attention.window.unwrap_or(0));
    let mlp = model.llama_mlp()?;
    let (Heads { queries, keys, size }, hidden) = (attention.heads, model.hidden);
    model.gguf.refuse_if(queries * size != hidden, "this `head_dim`");

    for index in 0..model.layer_count {
        let norms = model.llama_layer(index);
        let rows = (queries + 2 * keys) * size;
        let input = model.projection("self_attn.qkv_proj", "attn_qkv", [rows, hidden], false);
        let mixer = Mixer::Attention(attention.around(input, model.attention_output(&attention)));
        let gate_up = model.linear("mlp.gate_up_proj", "ffn_up", [2 * mlp.width, hidden], false);
        let gated = Epilogue::Gated(GateRows::FirstHalf, mlp.activation);
        let up = model.product(vec![gate_up], 1, gated);
        let down = model.projection("mlp.down_proj", "ffn_down", [hidden, mlp.width], false);
        model.layers.push(Layer::new(norms, mixer, FeedForward::Dense(Mlp { up, down })));
    }
    model.finish()
}

//! LFM2: most layers mix tokens with a short gated convolution.

use crate::Result;
use crate::architecture::attention::AttentionOptions;
use crate::architecture::builder::{Builder, MAX_WIDTH, Outline};
use crate::architecture::feed_forward::{MlpOptions, NUMBERED_MODULES};
use crate::architecture::gguf::{Field, GgufModel};
use crate::architecture::{FeedForward, GatedConvolution, Layer, Mixer, Spec};
use halfbyte::ops::Activation;
use serde_json::json;

const OUTLINE: Outline = Outline {
    epsilon: "norm_eps",
    final_norm: ("embedding_norm", "token_embd_norm"),
    ..Outline::LLAMA
};

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    // These older keys win over the usual ones.
    for (older, usual) in
        [("tie_embedding", "tie_word_embeddings"), ("block_ff_dim", "intermediate_size")]
    {
        let value = model.config.raw(older).cloned();
        model.config.values.extend(value.map(|value| (usual.into(), value)));
    }
    let defaults = json!({
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": true,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": true,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    });
    model.start_as(OUTLINE, GgufModel::named("lfm2"), &defaults)?;
    let attention = AttentionOptions {
        head_norms: Some(["q_layernorm", "k_layernorm"]),
        output_module: "out_proj",
        ..model.llama_attention()?
    };
    let mut mlp = MlpOptions::new(mlp_width(&model)?, Activation::Silu);
    mlp.modules = NUMBERED_MODULES;
    let (taps, has_bias) = (model.count("conv_L_cache")?, model.config.flag("conv_bias")?);
    let attending: Option<Vec<usize>> = model.config.get("full_attn_idxs")?;
    let is_usually_convolution =
        |index| attending.as_ref().is_some_and(|list| !list.contains(&index));
    let convolves = model.layers_of_type("conv", is_usually_convolution)?;

    // llama.cpp knows a convolution by its lack of key heads.
    let key_heads =
        convolves.iter().map(|&convolves| if convolves { 0 } else { attention.heads.keys });
    model.gguf.set("attention.head_count_kv", Field::per_layer(key_heads));
    model.gguf.set_count("feed_forward_length", mlp.width);
    model.gguf.set_count("shortconv.l_cache", taps);
    model.gguf.refuse_if(has_bias, "`conv_bias`");
    for (index, convolves) in convolves.into_iter().enumerate() {
        model.enter_layer(index);
        let norms = model.two_norms("operator_norm", ("ffn_norm", "ffn_norm"));
        let mixer = match convolves {
            true => Mixer::Convolution(convolution(&mut model, taps, has_bias)),
            false => Mixer::Attention(model.attention(attention)),
        };
        let feed_forward = FeedForward::Dense(model.mlp("feed_forward", "", mlp));
        model.layers.push(Layer::new(norms, mixer, feed_forward));
    }
    model.finish()
}

fn convolution(model: &mut Builder, taps: usize, has_bias: bool) -> GatedConvolution {
    let hidden = model.hidden;
    let input =
        model.projection("conv.in_proj", "shortconv.in_proj", [3 * hidden, hidden], has_bias);
    let convolution =
        model.convolution("conv.conv", "shortconv.conv", [hidden, taps], has_bias, false);
    let output =
        model.projection("conv.out_proj", "shortconv.out_proj", [hidden, hidden], has_bias);
    for product in [input, output] {
        model.gguf_of(model.weight_of(product)).takes_scale = false;
    }
    GatedConvolution { input, convolution, output }
}

fn mlp_width(model: &Builder) -> Result<usize> {
    const MULTIPLIER: &str = "block_ffn_dim_multiplier";
    let stated = model.width("intermediate_size")?;
    if !model.config.flag("block_auto_adjust_ff_dim")? {
        return Ok(stated);
    }
    let width = match model.config.get::<f64>(MULTIPLIER)? {
        Some(multiplier) => {
            let multiplied = (multiplier * (2 * stated / 3) as f64) as usize;
            multiplied.min(MAX_WIDTH + 1).next_multiple_of(model.width("block_multiple_of")?)
        }
        None => 2 * stated / 3,
    };
    match width {
        1..=MAX_WIDTH => Ok(width),
        _ => Err(model.config.invalid(MULTIPLIER, format!("it gives the MLP a width of {width}"))),
    }
}

//! SmolLM3: Llama, with no RoPE in every fourth layer.

use crate::Result;
use crate::architecture::Spec;
use crate::architecture::attention::AttentionOptions;
use crate::architecture::builder::Builder;
use crate::architecture::gguf::{Field, GgufModel};
use serde_json::json;

/// The only pattern that llama.cpp knows.
const USUAL_INTERVAL: usize = 4;

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    let defaults = json!({
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": true,
        "no_rope_layer_interval": USUAL_INTERVAL,
    });
    let gguf = GgufModel { has_rope_tables: false, ..GgufModel::like_llama("smollm3") };
    model.start(gguf, &defaults)?;
    let attention = model.llama_attention()?.with_biases(&model.config)?;
    let mut mlp = model.llama_mlp()?;
    mlp.has_bias = model.config.flag("mlp_bias")?;

    let rotates = rotating_layers(&model)?;
    let is_usual = rotates == all_but_every(USUAL_INTERVAL, model.layer_count);
    model.gguf.set("attention.rope_pattern", Field::Bools(rotates.clone()));
    model.gguf.refuse_if(!is_usual, "other `no_rope_layers` than every fourth");
    model.gguf.refuse_if(attention.output_bias || mlp.has_bias, "biases");
    let window = if model.config.flag("use_sliding_window")? { model.window()? } else { None };
    for (window, &rotates) in
        model.windows(window, |index| !rotates[index])?.into_iter().zip(&rotates)
    {
        let rope = attention.rope.filter(|_| rotates);
        model.add_llama_layer(AttentionOptions { window, rope, ..attention }, |model| {
            model.dense(mlp)
        });
    }
    model.finish()
}

/// Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE.
fn rotating_layers(model: &Builder) -> Result<Vec<bool>> {
    const KEY: &str = "no_rope_layers";
    let count = model.layer_count;
    match model.config.get::<Vec<u8>>(KEY)? {
        None => Ok(all_but_every(model.count("no_rope_layer_interval")?, count)),
        Some(flags) if flags.len() >= count => {
            Ok(flags[..count].iter().map(|&flag| flag != 0).collect())
        }
        Some(_) => Err(model.config.invalid(KEY, format!("there are {count} layers"))),
    }
}

fn all_but_every(interval: usize, count: usize) -> Vec<bool> {
    (1..=count).map(|number| !number.is_multiple_of(interval)).collect()
}

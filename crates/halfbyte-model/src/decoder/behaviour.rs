//! The part of a config that decides what a model computes with its tensors.

use super::dimensions::{Dimensions, Family};
use super::rope::Rope;
use crate::Result;
use crate::settings::Settings;
use halfbyte::kv::{Attention, LayerCache, Options, Shape};
use serde_json::json;

pub(crate) struct Behaviour {
    pub(crate) epsilon: f32,
    pub(crate) rope: Option<Rope>,
    /// An entry per layer.
    pub(crate) attention: Vec<LayerAttention>,
}

#[derive(Clone, Copy)]
pub(crate) struct LayerAttention {
    pub(crate) scores: Attention<'static>,
    pub(crate) window: Option<usize>,
}

impl LayerAttention {
    pub(super) fn cache(
        &self,
        sizes: &Dimensions,
        batch: usize,
        options: &Options,
    ) -> Result<LayerCache> {
        let mut options = options.clone();
        options.window = self.window;
        Ok(LayerCache::new(
            Shape { batch, heads: sizes.kv_heads, head_size: sizes.head_size },
            &options,
        )?)
    }
}

impl Behaviour {
    /// Refuses, by name, each known setting that would change the result and is not implemented.
    pub(crate) fn from_config(config: &Settings, sizes: &Dimensions) -> Result<Self> {
        config.allow_only("is_causal", &[json!(true)])?;
        for key in ["add_cross_attention", "use_bidirectional_attention", "rope_interleaved"] {
            config.allow_only(key, &[json!(false)])?;
        }
        for key in [
            "attention_chunk_size",
            "dual_chunk_attention_config",
            "attn_logit_softcapping",
            "final_logit_softcapping",
            "pruned_heads",
        ] {
            config.allow_only(key, &[])?;
        }
        let plain = Attention::new(sizes.heads, (sizes.head_size as f32).sqrt().recip());
        let mut attention = vec![LayerAttention { scores: plain, window: None }; sizes.layers];
        if sizes.family == Family::Gpt2 {
            config.allow_only(
                "activation_function",
                &[json!("gelu_new"), json!("gelu_pytorch_tanh")],
            )?;
            let by_size = config.get("scale_attn_weights")?.unwrap_or(true);
            let by_depth = config.get("scale_attn_by_inverse_layer_idx")?.unwrap_or(false);
            for (depth, attention) in (1u16..).zip(&mut attention) {
                attention.scores.scale = if by_size { plain.scale } else { 1.0 };
                attention.scores.scale /= if by_depth { depth.into() } else { 1.0 };
            }
            let epsilon = config.positive("layer_norm_epsilon", Some(1e-5))?;
            return Ok(Self { epsilon, rope: None, attention });
        }
        config.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
        for (attention, window) in attention.iter_mut().zip(windows(config, sizes)?) {
            attention.window = window;
        }
        let epsilon = config.positive("rms_norm_eps", Some(1e-6))?;
        Ok(Self { epsilon, rope: Some(Rope::from_config(config, sizes)?), attention })
    }
}

/// Each layer's sliding window.
fn windows(config: &Settings, sizes: &Dimensions) -> Result<Vec<Option<usize>>> {
    const WINDOW: &str = "sliding_window";
    // The first sliding layer, in a config that does not list the layers' types.
    let first = match sizes.family {
        Family::Mistral => Some(0),
        Family::Qwen2 | Family::Qwen3 if config.get("use_sliding_window")? == Some(true) => {
            Some(config.get("max_window_layers")?.unwrap_or(28))
        }
        Family::Llama if config.get(WINDOW)?.is_some_and(|size: usize| size < sizes.context) => {
            return Err(config.unsupported(WINDOW, "llama has none; is `model_type` mistral?"));
        }
        _ => None,
    };
    // Null switches the window off, whereas an absent key means the default.
    let is_on = first.is_some() && config.values.get(WINDOW).is_none_or(|size| !size.is_null());
    let window = is_on.then(|| config.count(WINDOW, Some(4096), usize::MAX)).transpose()?;

    let Some(kinds) = config.get::<Vec<String>>("layer_types")? else {
        return Ok((0..sizes.layers)
            .map(|layer| window.filter(|_| Some(layer) >= first))
            .collect());
    };
    if kinds.len() != sizes.layers {
        return Err(config.invalid("layer_types", format!("there are {} layers", sizes.layers)));
    }
    let window_of = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" if is_on => Ok(window),
        "sliding_attention" => Err(config.invalid("layer_types", "no sliding window is in use")),
        _ => Err(config.unsupported("layer_types", format!("{kind} is not implemented"))),
    };
    kinds.iter().map(window_of).collect()
}

//! The part of a config that decides which tensors a model has, and their shapes.

use crate::Result;
use crate::settings::Settings;

/// Far above any real model, and low enough that no product of sizes overflows.
const MAX_WIDTH: usize = 1 << 24;
const MAX_COUNT: usize = 1 << 12;
const MAX_CONTEXT: usize = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gpt2,
}

impl Family {
    pub(crate) fn from_config(config: &Settings) -> Result<Self> {
        Ok(match &*config.require::<String>("model_type")? {
            "llama" => Self::Llama,
            "mistral" => Self::Mistral,
            "qwen2" => Self::Qwen2,
            "qwen3" => Self::Qwen3,
            "gpt2" => Self::Gpt2,
            _ => {
                let remedy = "the decoder runs only llama, mistral, qwen2, qwen3 and gpt2; \
                              use `halfbyte quantize` and load the result in transformers";
                return Err(config.unsupported("model_type", remedy));
            }
        })
    }
}

/// Keys that a config omits take transformers' defaults, except for the main sizes.
#[derive(Debug, Clone)]
pub(crate) struct Dimensions {
    pub(crate) family: Family,
    pub(crate) vocabulary: usize,
    pub(crate) context: usize,
    pub(crate) layers: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_size: usize,
    pub(crate) tied: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
}

impl Dimensions {
    pub(crate) fn from_config(config: &Settings) -> Result<Self> {
        match Family::from_config(config)? {
            Family::Gpt2 => Self::gpt2(config),
            family => Self::llama_like(config, family),
        }
    }

    fn llama_like(config: &Settings, family: Family) -> Result<Self> {
        let hidden = config.count("hidden_size", None, MAX_WIDTH)?;
        let heads = config.count("num_attention_heads", None, MAX_COUNT)?;
        let kv_heads = config.count("num_key_value_heads", Some(heads), MAX_COUNT)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(config.invalid("num_key_value_heads", format!("it must divide {heads}")));
        }
        let head_size = if family == Family::Qwen3 { 128 } else { hidden / heads };
        let context = match family {
            Family::Llama => 2048,
            Family::Mistral => 131_072,
            _ => 32_768,
        };
        let flag = |key| config.get(key).map(Option::unwrap_or_default);
        let attention_bias =
            matches!(family, Family::Llama | Family::Qwen3) && flag("attention_bias")?;
        Ok(Self {
            family,
            vocabulary: config.count("vocab_size", None, MAX_WIDTH)?,
            context: config.count("max_position_embeddings", Some(context), MAX_CONTEXT)?,
            layers: config.count("num_hidden_layers", None, MAX_COUNT)?,
            hidden,
            intermediate: config.count("intermediate_size", None, MAX_WIDTH)?,
            heads,
            kv_heads,
            head_size: config.count("head_dim", Some(head_size), MAX_COUNT)?,
            tied: flag("tie_word_embeddings")?,
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: family == Family::Llama && flag("mlp_bias")?,
        })
    }

    fn gpt2(config: &Settings) -> Result<Self> {
        let hidden = config.count("n_embd", None, MAX_WIDTH / 4)?;
        let heads = config.count("n_head", None, MAX_COUNT)?;
        if !hidden.is_multiple_of(heads) {
            return Err(config.invalid("n_head", format!("it must divide {hidden}")));
        }
        Ok(Self {
            family: Family::Gpt2,
            vocabulary: config.count("vocab_size", None, MAX_WIDTH)?,
            context: config.count("n_positions", Some(1024), MAX_CONTEXT)?,
            layers: config.count("n_layer", None, MAX_COUNT)?,
            hidden,
            intermediate: config.count("n_inner", Some(4 * hidden), MAX_WIDTH)?,
            heads,
            kv_heads: heads,
            head_size: hidden / heads,
            tied: config.get("tie_word_embeddings")?.unwrap_or(true),
            qkv_bias: true,
            output_bias: true,
            mlp_bias: true,
        })
    }

    pub(crate) fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    pub(crate) fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }
}

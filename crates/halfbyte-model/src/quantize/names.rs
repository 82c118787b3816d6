//! What a tensor's name says about its layer. A checkpoint records no module types.

use crate::checkpoint::Tensor;
use safetensors::Dtype;
use serde_json::{Map, Value};

const EMBEDDINGS: &[&str] = &[
    "embed_tokens",
    "embed_positions",
    "embed_in",
    "wte",
    "wpe",
    "shared",
    "tok_embeddings",
    "word_embeddings",
    "position_embeddings",
    "token_type_embeddings",
    "token_embedding",
    "position_embedding",
    "relative_attention_bias",
];
const HEADS: &[&str] = &["lm_head", "embed_out", "proj_out", "classifier", "score"];
const ROUTERS: &[&str] = &["gate", "router", "shared_expert_gate"];
/// Linear layers whose names do not contain `_proj` and that are fused with no other.
const LINEARS: &[&str] = &[
    "o",
    "wo",
    "w2",
    "wi",
    "dense",
    "dense_h_to_4h",
    "dense_4h_to_h",
    "query_key_value",
    "qkv",
    "wqkv",
    "Wqkv",
    "Wi",
    "Wo",
    "proj",
    "fc1",
    "fc2",
    "fc_in",
    "fc_out",
    "lin1",
    "lin2",
    "out_lin",
    "linear1",
    "linear2",
    "linear_1",
    "linear_2",
    "linear_fc1",
    "linear_fc2",
    "c_attn",
    "c_fc",
    "q_attn",
    "intermediate_dense",
    "output_dense",
];
/// Sibling layers that serving engines join into one matrix with one global scale.
const FUSED: &[&[&str]] = &[
    &["q_proj", "k_proj", "v_proj"],
    &["gate_proj", "up_proj"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["query", "key", "value"],
    &["q_lin", "k_lin", "v_lin"],
    &["q", "k", "v"],
    &["wq", "wk", "wv"],
    &["w1", "w3"],
    &["wi_0", "wi_1"],
];
/// Architectures that store these layers as `Conv1D`, with a row per input.
const CONV1D_MODELS: &[&str] = &["gpt2", "openai-gpt", "imagegpt", "decision_transformer"];
const CONV1D_LAYERS: &[&str] = &["c_attn", "c_proj", "c_fc", "q_attn"];

#[derive(Debug, PartialEq)]
pub(crate) enum Role {
    /// A Linear layer in a repeated block, and the name that it shares with those it is fused to.
    Linear {
        group: String,
    },
    Embedding,
    Head,
    Router,
    Unknown,
}

/// The role of a module with a two-dimensional weight.
pub(crate) fn role(module: &str) -> Role {
    let (parent, leaf) = module.rsplit_once('.').unwrap_or(("", module));
    let in_block = parent.split('.').any(|part| part.parse::<usize>().is_ok());
    let fused = FUSED.iter().find(|group| group.contains(&leaf));
    if EMBEDDINGS.contains(&leaf) {
        Role::Embedding
    } else if ROUTERS.contains(&leaf) || parent.ends_with("router") {
        Role::Router
    } else if !in_block {
        if HEADS.contains(&leaf) { Role::Head } else { Role::Unknown }
    } else if has_linear_name(module) {
        Role::Linear { group: format!("{parent}.{}", fused.map_or(leaf, |group| group[0])) }
    } else {
        Role::Unknown
    }
}

pub(crate) fn has_linear_name(module: &str) -> bool {
    let leaf = module.rsplit('.').next().unwrap_or(module);
    leaf.contains("_proj") || LINEARS.contains(&leaf) || FUSED.iter().any(|own| own.contains(&leaf))
}

/// Whether a tensor outside the recognized layers holds codes or scales all the same.
pub(crate) fn is_foreign(tensor: &Tensor) -> bool {
    let is_narrow = matches!(tensor.dtype, Dtype::U8 | Dtype::I8 | Dtype::F8_E4M3 | Dtype::F8_E5M2);
    is_quantized_part(&tensor.name)
        || is_narrow && tensor.shape.len() > 1 && !is_derived_buffer(&tensor.name)
}

/// Whether `module` of a model with this config is a `Conv1D`.
pub(crate) fn is_transposed(config: &Map<String, Value>, module: &str) -> bool {
    fn has_conv1d(config: &Map<String, Value>) -> bool {
        let kind = config.get("model_type").and_then(Value::as_str).unwrap_or_default();
        CONV1D_MODELS.contains(&kind)
            || config.values().filter_map(Value::as_object).any(has_conv1d)
    }
    module.rsplit('.').next().is_some_and(|leaf| CONV1D_LAYERS.contains(&leaf))
        && has_conv1d(config)
}

/// Whether this is a mask or table that old checkpoints store and models now compute.
pub(crate) fn is_derived_buffer(name: &str) -> bool {
    [".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias"]
        .iter()
        .any(|end| name.ends_with(end))
}

/// Whether this is the scale of an engine's 8-bit cache.
pub(crate) fn is_cache_scale(name: &str) -> bool {
    name.ends_with(".k_scale") || name.ends_with(".v_scale")
}

/// Whether only a quantized checkpoint has a tensor of this name.
pub(crate) fn is_quantized_part(name: &str) -> bool {
    const PARTS: &[&str] = &[
        "weight_packed",
        "weight_scale",
        "weight_scale_inv",
        "weight_global_scale",
        "weight_tensor_scale",
        "weight_scale_2",
        "weight_zero_point",
        "weight_g_idx",
        "input_global_scale",
        "input_scale",
        "pre_quant_scale",
        "qweight",
        "absmax",
    ];
    name.rsplit('.').next().is_some_and(|leaf| PARTS.contains(&leaf))
}

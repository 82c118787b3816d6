//! What a tensor's name says about its layer, for a model of no known family. A checkpoint records
//! no module types.

use super::{ExpertPlace, Projection, Role, Spared, USUAL_MODULES, Weight};
use serde_json::{Map, Value};
use std::collections::BTreeMap;

const EMBEDDINGS: &[&str] = &[
    "embed_tokens",
    "embed_tokens_per_layer",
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
    &["fc1", "fc3"],
    &["in_proj_qkv", "in_proj_z"],
    &["in_proj_b", "in_proj_a"],
];
/// Architectures that store these layers as `Conv1D`, with a row per input.
const CONV1D_MODELS: &[&str] = &["gpt2", "openai-gpt", "imagegpt", "decision_transformer"];
const CONV1D_LAYERS: &[&str] = &["c_attn", "c_proj", "c_fc", "q_attn"];
/// Modules that turn images or sound into tokens.
const TOWERS: &[&str] = &[
    "visual",
    "vision_tower",
    "vision_model",
    "vision_encoder",
    "audio_tower",
    "audio_model",
    "audio_encoder",
    "multi_modal_projector",
    "embed_vision",
    "embed_audio",
];
/// Modules that vLLM or SGLang build unquantized, or with all that is inside them.
const BUILT_DENSE: &[&str] = &["kv_b_proj", "indexer", "eh_proj", "mamba", "x_proj", "dt_proj"];
const RECURRENCE_GATES: &[&str] = &["in_proj_a", "in_proj_b", "in_proj_ba"];

/// Describes the tensor `name`, which is one of `shapes`.
pub(crate) fn weight(
    config: &Map<String, Value>,
    name: &str,
    shapes: &BTreeMap<String, Vec<usize>>,
) -> Weight {
    let mut weight = Weight::new(name.into(), shapes[name].clone(), Role::Unknown);
    let module = weight.stem.clone();
    match weight.shape[..] {
        [] | [_] => weight.role = Role::Vector,
        [(1..), (1..)] if name.ends_with(".weight") => {
            weight.role = role(&module);
            weight.group = fused_group(&module);
            weight.transposed = is_conv1d(config, &module);
            weight.is_regrouped = module.ends_with(".query_key_value")
                && config.get("model_type").is_some_and(|kind| kind == "bloom");
            weight.expert = expert_apart(&module);
        }
        [(1..), (1..), (1..)] if name.contains("expert") || name.contains("moe") => {
            make_stack(&mut weight, shapes);
        }
        _ => {}
    }
    weight
}

/// The role of a module with a two-dimensional weight.
fn role(module: &str) -> Role {
    let (parent, leaf) = module.rsplit_once('.').unwrap_or(("", module));
    let in_block = parent.split('.').any(|part| part.parse::<usize>().is_ok());
    if EMBEDDINGS.contains(&leaf) {
        Role::Embedding { tied: false }
    } else if ROUTERS.contains(&leaf) || parent.ends_with("router") {
        Role::Router
    } else if !in_block {
        if HEADS.contains(&leaf) { Role::Head } else { Role::Unknown }
    } else if has_linear_name(module) {
        linear_role(module)
    } else {
        Role::Unknown
    }
}

/// The role of a module that is known to be Linear.
pub(crate) fn linear_role(module: &str) -> Role {
    let lies_in = |names: &[&str]| module.split('.').any(|part| names.contains(&part));
    let is_mamba = module.ends_with("mixer.in_proj") || module.ends_with("mixer.out_proj");
    if lies_in(TOWERS) {
        Role::Spared(Spared::Tower)
    } else if lies_in(&["mtp"]) {
        Role::Spared(Spared::Draft)
    } else if lies_in(BUILT_DENSE) || is_mamba {
        Role::Spared(Spared::BuiltDense)
    } else if lies_in(RECURRENCE_GATES) {
        Role::Spared(Spared::RecurrenceGate)
    } else {
        Role::Linear
    }
}

/// The name of the first of the layers that engines fuse with this one.
fn fused_group(module: &str) -> String {
    let (parent, leaf) = module.rsplit_once('.').unwrap_or(("", module));
    let group = FUSED.iter().find(|group| group.contains(&leaf));
    group.map_or(module.into(), |group| format!("{parent}.{}", group[0]))
}

/// The place of a module such as `mlp.experts.3.up_proj`.
fn expert_apart(module: &str) -> Option<ExpertPlace> {
    let (expert, leaf) = module.rsplit_once('.')?;
    let (mixture, index) = expert.rsplit_once('.').filter(|pair| pair.0.ends_with("experts"))?;
    let projection = match leaf {
        "gate_proj" | "w1" => Projection::Gate,
        "up_proj" | "w3" => Projection::Up,
        "down_proj" | "w2" => Projection::Down,
        _ => Projection::Other,
    };
    let index = Some(index.parse().ok()?);
    Some(ExpertPlace {
        mixture: mixture.into(),
        projection,
        index,
        modules: USUAL_MODULES,
        stack_len: None,
    })
}

/// Takes `weight` for a stack of experts. Only the shapes of both of a layer's stacks show which way
/// round their matrices lie.
pub(crate) fn make_stack(weight: &mut Weight, shapes: &BTreeMap<String, Vec<usize>>) {
    let name = &weight.name;
    let stack = name.strip_suffix(".weight").unwrap_or(name);
    let (mixture, leaf) = stack.rsplit_once('.').unwrap_or(("", stack));
    let shape_of = |leaf: &str| shapes.get(&format!("{mixture}.{leaf}")).map(Vec::as_slice);
    let is_usual = match (shape_of("gate_up_proj"), shape_of("down_proj")) {
        (Some(&[_, gate_up, hidden]), Some(&[_, outputs, width])) => {
            gate_up == 2 * width && hidden == outputs && shape_of("down_proj_bias").is_none()
        }
        _ => false,
    };
    let projection = match leaf {
        "gate_up_proj" if is_usual => Projection::GateUp,
        "down_proj" if is_usual => Projection::Down,
        _ => Projection::Other,
    };
    weight.expert = Some(ExpertPlace {
        mixture: mixture.into(),
        projection,
        index: None,
        modules: USUAL_MODULES,
        stack_len: None,
    });
    weight.role = linear_role(name);
    weight.stem = name.clone();
}

pub(crate) fn has_linear_name(module: &str) -> bool {
    let leaf = module.rsplit('.').next().unwrap_or(module);
    leaf.contains("_proj")
        || LINEARS.contains(&leaf)
        || FUSED.iter().any(|group| group.contains(&leaf))
}

/// Whether `module` of a model with this config is a `Conv1D`.
fn is_conv1d(config: &Map<String, Value>, module: &str) -> bool {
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

//! Gemma 4: sliding and global layers with different heads, shared caches, an embedding for each
//! layer, and experts beside a dense MLP.

use super::gemma3;
use crate::Result;
use crate::architecture::Spared;
use crate::architecture::attention::AttentionOptions;
use crate::architecture::builder::{Builder, MAX_COUNT};
use crate::architecture::feed_forward::{ExpertOptions, MlpOptions};
use crate::architecture::gguf::Field;
use crate::architecture::spec::*;
use crate::settings::Settings;
use serde_json::json;

const SHARED: &str = "num_kv_shared_layers";
const PER_LAYER: &str = "hidden_size_per_layer_input";

pub(super) fn describe(mut model: Builder) -> Result<Spec> {
    model.config.fill(&json!({
        "vocab_size": 262144,
        "sliding_window": 512,
        PER_LAYER: 256,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }));
    gemma3::start(&mut model, "gemma4")?;
    let mut windows = model.windows(model.window()?, |index| !(index + 1).is_multiple_of(6))?;
    // transformers makes the last layer global, whatever the config says.
    windows[model.layer_count - 1] = None;
    let layers = attention_layers(&mut model, &windows)?;
    let mlp = gemma3::geglu(&model, "intermediate_size")?;
    let doubles = model.config.flag("use_double_wide_mlp")?;
    let mlp_of = |attention: &AttentionOptions| {
        let is_double = doubles && matches!(attention.keys_and_values, KeysAndValues::Shared(_));
        MlpOptions { width: if is_double { 2 * mlp.width } else { mlp.width }, ..mlp }
    };
    model.gguf.set(
        "feed_forward_length",
        Field::per_layer(layers.iter().map(|layer| mlp_of(layer).width)),
    );
    let experts = expert_options(&mut model)?;
    let per_layer = per_layer_embedding(&mut model)?;

    for (index, options) in layers.into_iter().enumerate() {
        let norms = gemma3::four_norms(&mut model, index);
        let mut attention = model.attention(options);
        if attention.shared_layer().is_some() {
            let leftovers = ["k_proj", "v_proj", "k_norm"]
                .map(|part| model.name(&format!("self_attn.{part}.")));
            model.unused.extend(leftovers);
        } else {
            attention.value_norm = Some(model.norm_with(None, options.heads.size));
        }
        let dense = model.mlp("mlp", "", mlp_of(&options));
        let feed_forward = match experts {
            Some(experts) => FeedForward::Experts(mixture(&mut model, experts, dense)),
            None => FeedForward::Dense(dense),
        };
        let mut layer = Layer::new(norms, Mixer::Attention(attention), feed_forward);
        layer.per_layer_input =
            per_layer.as_ref().map(|embedding| per_layer_input(&mut model, embedding.width));
        layer.scale = Some(model.vector("layer_scalar", "layer_output_scale.weight", 1));
        model.layers.push(layer);
    }
    let mut spec = gemma3::finish(model)?;
    spec.embedding.per_layer = per_layer;
    Ok(spec)
}

fn attention_layers(
    model: &mut Builder,
    windows: &[Option<usize>],
) -> Result<Vec<AttentionOptions>> {
    let keys_are_values = model.config.flag("attention_k_eq_v")?;
    let sliding_heads = Heads::read(&model.config, model.hidden)?;
    let global_heads = global_heads(model, windows, keys_are_values)?;
    let parameters = model.config.section("rope_parameters")?.unwrap_or_default();
    let mut of_type = |layer_type: &str, heads: Heads| {
        let rope = parameters.section(layer_type)?;
        let rope = rope.ok_or_else(|| parameters.invalid(layer_type, "it is needed"))?;
        let rope = Some(model.rope(&rope, heads.size, &[])?);
        let options = AttentionOptions { rope, scale: 1.0, ..AttentionOptions::new(heads) };
        options.with_head_norms().with_biases(&model.config)
    };
    let mut global = of_type("full_attention", global_heads)?;
    let sliding = of_type("sliding_attention", sliding_heads)?;
    if keys_are_values {
        global.keys_and_values = KeysAndValues::KeysAsValues;
    }
    let of_layer =
        |&window: &Option<usize>| window.map_or(global, |_| AttentionOptions { window, ..sliding });
    let mut layers = Vec::from_iter(windows.iter().map(of_layer));
    share_caches(model, &mut layers)?;

    model.set_gguf_heads(global_heads);
    gemma3::describe_windows(model, windows, &global)?;
    let gguf = &mut model.gguf;
    let rope = &model.ropes[0];
    gguf.set(
        "attention.head_count_kv",
        Field::per_layer(layers.iter().map(|layer| layer.heads.keys)),
    );
    for key in
        ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"]
    {
        gguf.set_count(key, sliding_heads.size);
    }
    // llama.cpp always wants the table of divisors, so that carries any scaling.
    gguf.set_count("rope.dimension_count", global_heads.size);
    gguf.set_float("rope.freq_base", rope.theta);
    gguf.constants.push(("rope_freqs.weight", rope.divisors(false)));
    gguf.refuse_if(rope.is_long(usize::MAX), "LongRoPE");
    Ok(layers)
}

/// transformers 5 lists the global layers' heads under `per_layer_config`, in place of two keys.
fn global_heads(
    model: &Builder,
    windows: &[Option<usize>],
    keys_are_values: bool,
) -> Result<Heads> {
    const LISTED: &str = "per_layer_config";
    let config = &model.config;
    let with = |changes: Settings| {
        let mut changed = config.clone();
        changed.values.extend(changes.values.into_iter().filter(|(_, value)| !value.is_null()));
        Heads::read(&changed, model.hidden)
    };
    let Some(listed) = config.section(LISTED)? else {
        let key_heads = config.raw("num_global_key_value_heads").filter(|_| keys_are_values);
        let size = config.count("global_head_dim", Some(512), MAX_COUNT)?;
        let mut changes = Settings::default();
        changes.fill(&json!({"head_dim": size, "num_key_value_heads": key_heads}));
        return with(changes);
    };
    let mut heads = vec![Heads::read(config, model.hidden)?; windows.len()];
    let sliding = heads[0];
    for key in listed.values.keys() {
        let changes = listed.section(key)?.unwrap_or_default();
        let is_known = |key: &&String| ["head_dim", "num_key_value_heads"].contains(&key.as_str());
        if let Some(other) = changes.values.keys().find(|key| !is_known(key)) {
            return Err(changes.unsupported(other, "only the heads may differ between layers"));
        }
        let layer = key.parse().ok().and_then(|index: usize| heads.get_mut(index));
        *layer.ok_or_else(|| listed.invalid(key, "there is no such layer"))? = with(changes)?;
    }
    let global = heads[windows.len() - 1];
    let expected = windows.iter().map(|window| if window.is_some() { sliding } else { global });
    match expected.eq(heads) {
        true => Ok(global),
        false => Err(config.unsupported(LISTED, "layers of one type must have the same heads")),
    }
}

/// Each of the last layers reads the cache of the latest earlier layer of its type.
fn share_caches(model: &mut Builder, layers: &mut [AttentionOptions]) -> Result<()> {
    let shared: usize = model.config.get(SHARED)?.unwrap_or(0);
    let (owners, readers) = layers.split_at_mut(layers.len().saturating_sub(shared));
    model.gguf.set_count("attention.shared_kv_layers", shared);
    model.gguf.refuse_if(owners.len() < 2, "fewer than two caches");
    for reader in readers {
        let owner = owners.iter().rposition(|owner| owner.window == reader.window);
        let owner = owner.ok_or_else(|| {
            model.config.invalid(SHARED, "it leaves a layer with no cache to read")
        })?;
        reader.keys_and_values = KeysAndValues::Shared(owner);
        // llama.cpp assumes that a sliding and then a global layer come last among the owners.
        let assumed = owners.len().checked_sub(if reader.window.is_some() { 2 } else { 1 });
        model.gguf.refuse_if(Some(owner) != assumed, "caches shared in this way");
    }
    Ok(())
}

fn expert_options(model: &mut Builder) -> Result<Option<ExpertOptions>> {
    if !model.config.flag("enable_moe_block")? {
        return Ok(None);
    }
    let mlp = gemma3::geglu(model, "moe_intermediate_size")?;
    Ok(Some(ExpertOptions { needs_stacks: true, ..model.expert_options(mlp, "top_k_experts")? }))
}

fn mixture(model: &mut Builder, options: ExpertOptions, mlp: Mlp) -> Experts {
    let hidden = model.hidden;
    let mut experts = model.experts("router.proj", "experts", options);
    experts.scales =
        Some(model.vector("router.per_expert_scale", "ffn_down_exps.scale", options.count));
    let router_gain = model.vector("router.scale", "ffn_gate_inp.scale", hidden);
    let before_router = model.norm_with(Some(router_gain), hidden);
    model.norms[before_router.0].factor = (hidden as f32).sqrt().recip();
    experts.shared = Some(SharedExpert::Normalized {
        mlp,
        after_mlp: model.norm("post_feedforward_layernorm_1", "post_ffw_norm_1", hidden),
        before_router,
        before_experts: model.norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2", hidden),
        after_experts: model.norm("post_feedforward_layernorm_2", "post_ffw_norm_2", hidden),
    });
    experts
}

fn per_layer_embedding(model: &mut Builder) -> Result<Option<PerLayerEmbedding>> {
    let is_absent = model.config.get::<usize>(PER_LAYER)?.unwrap_or(0) == 0;
    let width = if is_absent { 0 } else { model.count(PER_LAYER)? };
    model.gguf.set_count("embedding_length_per_layer_input", width);
    if is_absent {
        return Ok(None);
    }
    model.config.allow_only("vocab_size_per_layer_input", &[json!(model.vocabulary)])?;
    let all_layers = model.layer_count * width;
    let table = model.table("embed_tokens_per_layer.weight", "per_layer_token_embd", all_layers);
    let shape = [all_layers, model.hidden];
    let matrix = model.linear("per_layer_model_projection", "per_layer_model_proj", shape, false);
    model.spare(matrix, Spared::InputProjection);
    model.gguf_of(matrix.weight).takes_scale = false;
    let projection = model.product(vec![matrix], 1, Epilogue::None);
    let norm = model.norm("per_layer_projection_norm", "per_layer_proj_norm", width);
    Ok(Some(PerLayerEmbedding { table, width, projection, norm }))
}

fn per_layer_input(model: &mut Builder, width: usize) -> PerLayerInput {
    let hidden = model.hidden;
    let gate = model.projection("per_layer_input_gate", "inp_gate", [width, hidden], false);
    let output = model.projection("per_layer_projection", "proj", [hidden, width], false);
    model.products[gate.0].epilogue = Epilogue::Gelu;
    for product in [gate, output] {
        model.gguf_of(model.weight_of(product)).takes_scale = false;
    }
    PerLayerInput {
        gate,
        output,
        norm: model.norm("post_per_layer_input_norm", "post_norm", hidden),
    }
}

//! Qwen3.5: three gated delta nets for each layer of gated attention, and a draft layer.

use crate::Result;
use crate::architecture::attention::AttentionOptions;
use crate::architecture::builder::{Builder, NormKind};
use crate::architecture::gguf::{Field, GgufModel, RowOrder, ValueHeads, ValueMap};
use crate::architecture::rope::{self, PARTIAL, SECTIONS};
use crate::architecture::spec::*;
use crate::architecture::{Role, Spared};
use halfbyte::ops::DeltaRule;
use serde_json::json;

pub(super) fn describe_dense(mut model: Builder) -> Result<Spec> {
    start(&mut model, "qwen35")?;
    let mlp = model.llama_mlp()?;
    add_layers(model, |model| model.dense(mlp))
}

pub(super) fn describe_mixture(mut model: Builder) -> Result<Spec> {
    model.config.fill(&json!({
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }));
    start(&mut model, "qwen35moe")?;
    let expert = model.swiglu("moe_intermediate_size")?;
    let shared = model.swiglu("shared_expert_intermediate_size")?;
    let options = model.expert_options(expert, "num_experts_per_tok")?;
    model.gguf.set_count("expert_shared_feed_forward_length", shared.width);
    if let Some(unused_width) = model.config.get("intermediate_size")? {
        model.gguf.set_count("feed_forward_length", unused_width);
    }
    add_layers(model, |model| {
        let mut experts = model.experts("mlp.gate", "mlp.experts", options);
        let mlp = model.mlp("mlp.shared_expert", "_shexp", shared);
        let gate = model.router("mlp.shared_expert_gate", "ffn_gate_inp_shexp", 1, false);
        experts.shared = Some(SharedExpert::Gated { mlp, gate });
        FeedForward::Experts(experts)
    })
}

fn start(model: &mut Builder, architecture: &'static str) -> Result<()> {
    let defaults = json!({
        "max_position_embeddings": 32768,
        "head_dim": 256,
        PARTIAL: 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    });
    model.norm_kind = NormKind::OffsetRms;
    model.start(GgufModel::named(architecture), &defaults)
}

fn add_layers(
    mut model: Builder,
    feed_forward: impl Fn(&mut Builder) -> FeedForward,
) -> Result<Spec> {
    let attention = gated_attention(&mut model)?;
    let rule = delta_rule(&mut model)?;
    let taps = model.count("linear_conv_kernel_dim")?;
    model.gguf.set_count("ssm.conv_kernel", taps);
    let interval = model.count("full_attention_interval")?;
    let mut recurs =
        model.layers_of_type("linear_attention", |index| !(index + 1).is_multiple_of(interval))?;
    let layer = |model: &mut Builder, recurs: bool| {
        let norms =
            model.two_norms("input_layernorm", ("post_attention_layernorm", "post_attention_norm"));
        let mixer = match recurs {
            true => Mixer::DeltaNet(delta_net(model, rule, taps)),
            false => Mixer::Attention(model.attention(attention)),
        };
        Layer::new(norms, mixer, feed_forward(model))
    };
    for (index, &recurs) in recurs.iter().enumerate() {
        model.enter_layer(index);
        let layer = layer(&mut model, recurs);
        model.layers.push(layer);
    }
    let drafts = draft_layers(&mut model, |model| _ = layer(model, false));

    recurs.resize(model.layer_count + drafts, false);
    let mut spec = model.finish()?;
    spec.gguf.set_count("block_count", recurs.len());
    spec.gguf.set_count("full_attention_interval", interval);
    spec.gguf.set("attention.recurrent_layers", Field::Bools(recurs));
    if drafts > 0 {
        spec.gguf.set_count("nextn_predict_layers", drafts);
    }
    Ok(spec)
}

fn gated_attention(model: &mut Builder) -> Result<AttentionOptions> {
    model.config.allow_only("attn_output_gate", &[json!(true)])?;
    let parameters = rope::parameters(&model.config)?;
    // Text has the same position on all of an image's axes, so the sections change nothing here.
    let options = model.attention_with_rope(&parameters, &[PARTIAL, SECTIONS])?;
    let mut sections: Vec<i32> = parameters.get(SECTIONS)?.unwrap_or(vec![11, 11, 10]);
    sections.resize(4, 0);
    model.gguf.set("rope.dimension_sections", Field::I32s(sections));
    let options = options.with_biases(&model.config)?.with_head_norms();
    model.gguf.refuse_if(options.output_bias, "`attention_bias`");
    Ok(AttentionOptions { has_gate: true, ..options })
}

fn delta_rule(model: &mut Builder) -> Result<DeltaRule> {
    let rule = DeltaRule {
        key_heads: model.count("linear_num_key_heads")?,
        value_heads: model.count("linear_num_value_heads")?,
        key_size: model.count("linear_key_head_dim")?,
        value_size: model.count("linear_value_head_dim")?,
    };
    if !rule.value_heads.is_multiple_of(rule.key_heads) {
        let why = format!("it must divide {}", rule.value_heads);
        return Err(model.config.invalid("linear_num_key_heads", why));
    }
    model.gguf.set_count("ssm.state_size", rule.key_size);
    model.gguf.set_count("ssm.group_count", rule.key_heads);
    model.gguf.set_count("ssm.time_step_rank", rule.value_heads);
    model.gguf.set_count("ssm.inner_size", rule.value_heads * rule.value_size);
    model
        .gguf
        .refuse_if(rule.key_size != rule.value_size, "`linear_value_head_dim` unlike the keys'");
    Ok(rule)
}

fn delta_net(model: &mut Builder, rule: DeltaRule, taps: usize) -> DeltaNet {
    let DeltaRule { key_heads, value_heads, key_size, value_size } = rule;
    let hidden = model.hidden;
    let values = value_heads * value_size;
    let channels = 2 * key_heads * key_size + values;
    let whole_heads = ValueHeads { key_heads, count: value_heads, size: value_size };
    let single_rows = ValueHeads { size: 1, ..whole_heads };

    let matrices = [
        ("in_proj_qkv", "attn_qkv", channels, whole_heads),
        ("in_proj_z", "attn_gate", values, whole_heads),
        ("in_proj_b", "ssm_beta", value_heads, single_rows),
        ("in_proj_a", "ssm_alpha", value_heads, single_rows),
    ]
    .map(|(module, gguf_name, rows, heads)| {
        let matrix =
            model.linear(&format!("linear_attn.{module}"), gguf_name, [rows, hidden], false);
        model.gguf_of(matrix.weight).rows = RowOrder::ValueHeads(heads);
        matrix
    });
    model.fuse(&matrices[..2]);
    model.fuse(&matrices[2..]);
    matrices[2..].iter().for_each(|&matrix| model.spare(matrix, Spared::RecurrenceGate));
    let input = model.product(matrices.into(), 1, Epilogue::None);

    let convolution =
        model.convolution("linear_attn.conv1d", "ssm_conv1d", [channels, taps], false, true);
    model.gguf_of(model.convolutions[convolution.0].taps).rows = RowOrder::ValueHeads(whole_heads);
    let log_rates = model.vector("linear_attn.A_log", "ssm_a", value_heads);
    let step_biases = model.vector("linear_attn.dt_bias", "ssm_dt.bias", value_heads);
    model.gguf_of(log_rates).values = ValueMap::NegatedExp;
    for vector in [log_rates, step_biases] {
        model.gguf_of(vector).rows = RowOrder::ValueHeads(single_rows);
    }
    // Unlike the model's other norms, this one has plain gains.
    let gain = model.vector("linear_attn.norm.weight", "ssm_norm.weight", value_size);
    let norm = model.norm_with(Some(gain), value_size);
    let output = model.projection("linear_attn.out_proj", "ssm_out", [hidden, values], false);
    model.gguf_of(model.weight_of(output)).columns =
        Some(whole_heads).filter(|_| value_heads > key_heads);
    DeltaNet { rule, input, convolution, log_rates, step_biases, norm, output }
}

/// Adds the weights of the layers that engines draft with, which the decoder does not run.
/// Returns how many the checkpoint has.
fn draft_layers(model: &mut Builder, add_layer: impl Fn(&mut Builder)) -> usize {
    let Some(root) = ["mtp.", "model.mtp."].into_iter().find(|root| model.has_prefix(root)) else {
        return 0;
    };
    let first = model.layer_count;
    let hidden = model.hidden;
    let products = model.products.len();
    model.linear_role = Role::Spared(Spared::Draft);
    model.enter(root.into(), first);
    model.linear("fc", "nextn.eh_proj", [hidden, 2 * hidden], false);
    model.norm("pre_fc_norm_embedding", "nextn.enorm", hidden);
    model.norm("pre_fc_norm_hidden", "nextn.hnorm", hidden);
    model.norm("norm", "nextn.shared_head_norm", hidden);
    let scopes = (0..).map(|index| format!("{root}layers.{index}."));
    let scopes = Vec::from_iter(scopes.take_while(|scope| model.has_prefix(scope)));
    for (index, scope) in scopes.iter().enumerate() {
        model.enter(scope.clone(), first + index);
        add_layer(model);
    }
    model.products.truncate(products);
    scopes.len()
}

//! The config that each family would have, from the keys of a GGUF file.
//!
//! The result is described again and compared with the file's keys, so that a setting which these
//! rules miss is refused and not misread.

use crate::architecture::Spec;
use crate::architecture::gguf::Field;
use crate::architecture::rope::{PARTIAL, QUERY_GROWTH, SECTIONS, yarn_magnitude};
use crate::settings::Settings;
use crate::{Observer, Result};
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;

const ARCHITECTURE: &str = "general.architecture";
const PATTERN: &str = "attention.sliding_window_pattern";
const KEY_HEADS: &str = "attention.head_count_kv";
const DRAFTS: &str = "nextn_predict_layers";
const MAX_LAYERS: usize = 1 << 12;

/// A config's keys, each with the file's. Those that the file lacks keep transformers' defaults.
const COMMON: &[(&str, &str)] = &[
    ("hidden_size", "embedding_length"),
    ("max_position_embeddings", "context_length"),
    ("intermediate_size", "feed_forward_length"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", KEY_HEADS),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("num_experts_per_tok", "expert_used_count"),
    ("final_logit_softcapping", "final_logit_softcapping"),
];
/// Keys that the rules read and no family writes, or that change no prediction.
const ALSO_KNOWN: &[&str] = &[
    "attention.sliding_window",
    "expert_feed_forward_length",
    "feed_forward_length",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.type",
    "rope.scaling.yarn_log_multiplier",
    DRAFTS,
];

/// What a config is made from.
pub(crate) struct GgufFacts<'a> {
    pub(crate) keys: &'a Settings,
    pub(crate) has_tensor: &'a dyn Fn(&str) -> bool,
    pub(crate) vector: &'a dyn Fn(&str) -> Result<Option<Vec<f32>>>,
    /// The rows of the embedding table.
    pub(crate) vocabulary: Option<usize>,
}

struct Reader<'a> {
    facts: &'a GgufFacts<'a>,
    /// The keys of the architecture, without its name.
    keys: Settings,
    config: Map<String, Value>,
    layers: usize,
}

pub(crate) fn config_from_gguf(
    facts: &GgufFacts,
    observer: &dyn Observer,
) -> Result<Map<String, Value>> {
    let architecture: String = facts.keys.require(ARCHITECTURE)?;
    let (model_type, class, more) = family(facts, &architecture)?;
    let keys = facts.keys.under(&architecture);
    let drafts: usize = keys.get(DRAFTS)?.unwrap_or(0);
    let layers = keys.count("block_count", None, MAX_LAYERS)?.saturating_sub(drafts);
    let mut reader = Reader { facts, keys, config: Map::new(), layers };
    reader.set("model_type", model_type);
    reader.set("architectures", [class]);
    reader.set("vocab_size", facts.vocabulary);
    reader.set("num_hidden_layers", layers);
    reader.set("tie_word_embeddings", !(facts.has_tensor)("output.weight"));
    reader.copy(COMMON);
    reader.set("rope_parameters", reader.rope()?);
    more(&mut reader)?;
    reader.config.retain(|key, value| !value.is_null() || key == "sliding_window");
    reader.verify(observer)?;
    Ok(reader.config)
}

/// Tensor names with which [`Spec::new`] describes what a file with these keys holds.
pub(crate) fn gguf_name_hints(keys: &Settings) -> BTreeSet<String> {
    let architecture = keys.raw(ARCHITECTURE).and_then(Value::as_str).unwrap_or_default();
    let drafts = keys.raw(&format!("{architecture}.{DRAFTS}")).and_then(Value::as_u64).unwrap_or(0);
    (0..drafts.min(MAX_LAYERS as u64)).map(|layer| format!("mtp.layers.{layer}.")).collect()
}

type Rules = fn(&mut Reader) -> Result<()>;

fn family(facts: &GgufFacts, architecture: &str) -> Result<(&'static str, &'static str, Rules)> {
    let has_experts = (facts.has_tensor)("blk.0.ffn_gate_inp.weight");
    Ok(match architecture {
        "gemma3" => ("gemma3_text", "Gemma3ForCausalLM", gemma3),
        "gemma4" => ("gemma4_text", "Gemma4ForCausalLM", gemma4),
        "gpt2" => ("gpt2", "GPT2LMHeadModel", gpt2),
        "gpt-oss" => ("gpt_oss", "GptOssForCausalLM", gpt_oss),
        "granite" => ("granite", "GraniteForCausalLM", granite),
        "granitemoe" => ("granitemoe", "GraniteMoeForCausalLM", granite),
        "lfm2" => ("lfm2", "Lfm2ForCausalLM", lfm2),
        "llama" if has_experts => ("mixtral", "MixtralForCausalLM", llama),
        "llama" => ("llama", "LlamaForCausalLM", llama),
        "mistral3" => ("ministral3", "Ministral3ForCausalLM", ministral3),
        "phi3" => ("phi3", "Phi3ForCausalLM", phi3),
        "qwen2" => ("qwen2", "Qwen2ForCausalLM", |_| Ok(())),
        "qwen3" => ("qwen3", "Qwen3ForCausalLM", |_| Ok(())),
        "qwen3moe" => ("qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe),
        "qwen35" => ("qwen3_5_text", "Qwen3_5ForCausalLM", qwen3_5),
        "qwen35moe" => ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", qwen3_5),
        "smollm3" => ("smollm3", "SmolLM3ForCausalLM", |_| Ok(())),
        _ => {
            let remedy = "halfbyte does not run that family; load the file in llama.cpp";
            return Err(facts.keys.unsupported(ARCHITECTURE, remedy));
        }
    })
}

fn llama(reader: &mut Reader) -> Result<()> {
    reader.copy(&[("num_local_experts", "expert_count")]);
    reader.set("attention_bias", (reader.facts.has_tensor)("blk.0.attn_q.bias"));
    reader.set("mlp_bias", (reader.facts.has_tensor)("blk.0.ffn_up.bias"));
    Ok(())
}

fn granite(reader: &mut Reader) -> Result<()> {
    reader.keys.allow_only("rope.scaling.finetuned", &[json!(true)])?;
    reader.copy(&[
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ]);
    llama(reader)
}

fn ministral3(reader: &mut Reader) -> Result<()> {
    let rate: f64 = reader.keys.get("attention.temperature_scale")?.unwrap_or(0.0);
    reader.config["rope_parameters"][QUERY_GROWTH] = json!(rate);
    Ok(())
}

fn qwen3_moe(reader: &mut Reader) -> Result<()> {
    reader.copy(&[("num_experts", "expert_count")]);
    reader.set("norm_topk_prob", true);
    Ok(())
}

fn qwen3_5(reader: &mut Reader) -> Result<()> {
    reader.copy(&[
        ("num_experts", "expert_count"),
        ("full_attention_interval", "full_attention_interval"),
        ("mtp_num_hidden_layers", DRAFTS),
        ("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ("linear_key_head_dim", "ssm.state_size"),
        ("linear_value_head_dim", "ssm.state_size"),
        ("linear_num_key_heads", "ssm.group_count"),
        ("linear_num_value_heads", "ssm.time_step_rank"),
    ]);
    let has_tensor = reader.facts.has_tensor;
    reader.set_layer_types("linear_attention", |layer| has_tensor(&format!("blk.{layer}.ssm_a")));
    let sections: Vec<i64> = reader.keys.require("rope.dimension_sections")?;
    reader.config["rope_parameters"][SECTIONS] = Value::from_iter(sections.into_iter().take(3));
    Ok(())
}

fn gpt_oss(reader: &mut Reader) -> Result<()> {
    reader.copy(&[
        ("num_local_experts", "expert_count"),
        ("intermediate_size", "expert_feed_forward_length"),
    ]);
    reader.windows(2)?;
    Ok(())
}

fn phi3(reader: &mut Reader) -> Result<()> {
    reader.copy(&[("original_max_position_embeddings", "rope.scaling.original_context_length")]);
    let window = reader.keys.get::<usize>("attention.sliding_window")?;
    reader.set("sliding_window", window.filter(|&window| window > 0));
    Ok(())
}

fn gpt2(reader: &mut Reader) -> Result<()> {
    let kept = ["model_type", "architectures", "vocab_size", "tie_word_embeddings"];
    reader.config.retain(|key, _| kept.contains(&key.as_str()));
    reader.set("n_layer", reader.layers);
    reader.copy(&[
        ("n_embd", "embedding_length"),
        ("n_inner", "feed_forward_length"),
        ("n_head", "attention.head_count"),
        ("n_positions", "context_length"),
        ("layer_norm_epsilon", "attention.layer_norm_epsilon"),
    ]);
    Ok(())
}

fn lfm2(reader: &mut Reader) -> Result<()> {
    reader.copy(&[
        ("norm_eps", "attention.layer_norm_rms_epsilon"),
        ("conv_L_cache", "shortconv.l_cache"),
    ]);
    let heads = reader.per_layer(KEY_HEADS)?;
    reader.set("num_key_value_heads", heads.iter().max().copied().filter(|&count| count > 0));
    reader.set("block_auto_adjust_ff_dim", false);
    reader.set_layer_types("conv", |layer| heads[layer] == 0);
    Ok(())
}

fn gemma3(reader: &mut Reader) -> Result<()> {
    // The queries' gains are stored for the scale that llama.cpp derives.
    let (hidden, heads) =
        (reader.count("embedding_length")?, reader.count("attention.head_count")?);
    let size = reader.count("attention.key_length")?;
    let is_27b = reader.layers == super::gemma3::LAYERS_OF_27B;
    reader.set("query_pre_attn_scalar", if is_27b { hidden / heads } else { size });
    reader.windows(6)?;
    reader.split_rope(reader.config["rope_parameters"].clone())
}

fn gemma4(reader: &mut Reader) -> Result<()> {
    reader.copy(&[
        ("head_dim", "attention.key_length_swa"),
        ("global_head_dim", "attention.key_length"),
        ("num_kv_shared_layers", "attention.shared_kv_layers"),
        ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
        ("num_experts", "expert_count"),
        ("top_k_experts", "expert_used_count"),
    ]);
    reader.set("vocab_size_per_layer_input", reader.facts.vocabulary);
    reader.set("enable_moe_block", reader.keys.raw("expert_count").is_some());
    let slides = reader.windows(6)?;
    let heads = reader.per_layer(KEY_HEADS)?;
    let widths = reader.per_layer("feed_forward_length")?;
    let first = |sliding: bool| slides.iter().position(|&slides| slides == sliding).unwrap_or(0);
    let has_values = (reader.facts.has_tensor)(&format!("blk.{}.attn_v.weight", first(false)));
    reader.set("attention_k_eq_v", !has_values);
    reader.set("num_key_value_heads", heads.get(first(true)).copied());
    reader.set("num_global_key_value_heads", heads.get(first(false)).copied());
    reader.set("intermediate_size", widths.first().copied());
    reader.set("use_double_wide_mlp", widths.first() != widths.last());

    // The pairs that do not rotate have huge divisors.
    let divisors = (reader.facts.vector)("rope_freqs.weight")?.unwrap_or(vec![1.0]);
    let rotating = divisors.iter().filter(|&&divisor| divisor < 1e20).count();
    reader.split_rope(json!({
        "rope_type": "proportional",
        "rope_theta": reader.keys.raw("rope.freq_base"),
        "factor": divisors[0],
        PARTIAL: rotating as f64 / divisors.len() as f64,
    }))
}

impl Reader<'_> {
    fn set(&mut self, key: &str, value: impl serde::Serialize) {
        self.config.insert(key.into(), json!(value));
    }

    fn copy(&mut self, pairs: &[(&str, &str)]) {
        for &(ours, theirs) in pairs {
            let value = self.keys.raw(theirs).cloned();
            self.config.extend(value.map(|value| (ours.into(), value)));
        }
    }

    fn count(&self, key: &str) -> Result<usize> {
        self.keys.count(key, None, u32::MAX as usize)
    }

    /// A key that holds a number for each layer, or one for all.
    fn per_layer(&self, key: &str) -> Result<Vec<usize>> {
        if !self.keys.raw(key).is_some_and(Value::is_array) {
            return Ok(vec![self.keys.require(key)?; self.layers]);
        }
        let numbers =
            Some(self.keys.require::<Vec<usize>>(key)?).filter(|list| list.len() == self.layers);
        numbers.ok_or_else(|| self.keys.invalid(key, format!("there are {} layers", self.layers)))
    }

    fn set_layer_types(&mut self, kind: &str, is_of_kind: impl Fn(usize) -> bool) {
        let types =
            (0..self.layers).map(|layer| if is_of_kind(layer) { kind } else { "full_attention" });
        self.set("layer_types", Vec::from_iter(types));
    }

    /// Which layers slide. Unless the file says otherwise, all but every `period`-th do.
    fn windows(&mut self, period: usize) -> Result<Vec<bool>> {
        self.set("sliding_window", self.keys.raw("attention.sliding_window").cloned());
        let mut slides: Vec<bool> = match self.keys.raw(PATTERN).is_some_and(Value::is_array) {
            true => self.keys.require(PATTERN)?,
            false => {
                let period = self.keys.count(PATTERN, Some(period), MAX_LAYERS)?;
                (1..=self.layers).map(|number| !number.is_multiple_of(period)).collect()
            }
        };
        slides.resize(self.layers, false);
        self.set_layer_types("sliding_attention", |layer| slides[layer]);
        Ok(slides)
    }

    /// Gives the sliding layers a RoPE of their own.
    fn split_rope(&mut self, global: Value) -> Result<()> {
        let theta: f64 = self.keys.get("rope.freq_base_swa")?.unwrap_or(1e4);
        let sliding = json!({"rope_type": "default", "rope_theta": theta});
        self.set(
            "rope_parameters",
            json!({"full_attention": global, "sliding_attention": sliding}),
        );
        Ok(())
    }

    fn rope(&self) -> Result<Value> {
        const KIND: &str = "rope.scaling.type";
        let (keys, vector) = (&self.keys, self.facts.vector);
        let scaling = |leaf: &str| keys.get::<f32>(&format!("rope.scaling.{leaf}"));
        let mut rope = json!({
            "rope_theta": keys.get::<f64>("rope.freq_base")?.unwrap_or(1e4),
            "original_max_position_embeddings": keys.raw("rope.scaling.original_context_length"),
        });
        let usual_size = self.count("embedding_length")? / self.count("attention.head_count")?;
        let size = keys.get("attention.key_length")?.unwrap_or(usual_size);
        if let Some(channels) =
            keys.get::<usize>("rope.dimension_count")?.filter(|&rotated| rotated != size)
        {
            rope[PARTIAL] = json!(channels as f64 / size as f64);
        }
        let kind = keys.get::<String>(KIND)?;
        let factor = scaling("factor")?.unwrap_or(1.0);
        let magnitude = scaling("attn_factor")?.unwrap_or(1.0);
        let scaled = match (kind.as_deref(), vector("rope_factors_long.weight")?) {
            (_, Some(long)) => json!({
                "rope_type": "longrope",
                "short_factor": vector("rope_factors_short.weight")?,
                "long_factor": long,
                "attention_factor": magnitude,
            }),
            (Some("linear"), _) => json!({"rope_type": "linear", "factor": factor}),
            (Some("yarn"), _) => {
                let divisor =
                    yarn_magnitude(factor, scaling("yarn_log_multiplier")?.unwrap_or(0.0));
                json!({
                    "rope_type": "yarn",
                    "factor": factor,
                    "beta_fast": scaling("yarn_beta_fast")?,
                    "beta_slow": scaling("yarn_beta_slow")?,
                    "truncate": keys.raw("rope.scaling.yarn_truncate"),
                    "attention_factor": magnitude * yarn_magnitude(factor, 1.0) / divisor,
                })
            }
            // The file has only the divisors. All of Llama 3's come from these settings.
            (None | Some("none"), _) => match vector("rope_freqs.weight")? {
                Some(divisors) => json!({
                    "rope_type": "llama3",
                    "factor": divisors.last(),
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 8192,
                }),
                None => json!({"rope_type": "default"}),
            },
            _ => return Err(keys.unsupported(KIND, "halfbyte does not implement that")),
        };
        let both =
            [rope, scaled].into_iter().filter_map(|part| part.as_object().cloned()).flatten();
        Ok(Map::from_iter(both.filter(|(_, value)| !value.is_null())).into())
    }

    fn verify(&self, observer: &dyn Observer) -> Result<()> {
        const REMEDY: &str = "halfbyte would not compute the model so; load the file in llama.cpp";
        let mut config = Settings::empty(&self.keys.path);
        config.values = self.config.clone();
        let model = Spec::new(&config, &gguf_name_hints(self.facts.keys))?.gguf;
        for (key, field) in &model.keys {
            if *key != PATTERN && self.keys.raw(key).is_some_and(|stored| !agrees(field, stored)) {
                return Err(self.keys.unsupported(key, REMEDY));
            }
        }
        for (name, expected) in &model.constants {
            let stored = (self.facts.vector)(name)?.unwrap_or_default();
            let is_near = |(a, b): (&f32, &f32)| (a / b - 1.0).abs() < 1e-3 || a.min(*b) > 1e20;
            if stored.len() != expected.len() || !stored.iter().zip(expected).all(is_near) {
                let path = self.keys.path.display();
                return Err(crate::Error::Unsupported(format!(
                    "{path}: `{name}` is unusual, and {REMEDY}"
                )));
            }
        }
        let is_known =
            |key: &str| ALSO_KNOWN.contains(&key) || model.keys.iter().any(|known| known.0 == key);
        for key in self.keys.values.keys().filter(|key| !is_known(key)) {
            observer.notice(&format!("not using the file's {key:.60?}"));
        }
        Ok(())
    }
}

/// A single number stands for a list of it.
fn agrees(ours: &Field, stored: &Value) -> bool {
    let ours = match ours {
        Field::U32(value) => vec![*value as f64],
        Field::I32(value) => vec![f64::from(*value)],
        Field::F32(value) => vec![f64::from(*value)],
        Field::Bool(value) => vec![f64::from(*value)],
        Field::I32s(list) => list.iter().copied().map(f64::from).collect(),
        Field::F32s(list) => list.iter().copied().map(f64::from).collect(),
        Field::Bools(list) => list.iter().copied().map(f64::from).collect(),
        Field::Text(text) => return stored == text,
        Field::Texts(list) => return *stored == json!(list),
    };
    let stored = stored.as_array().map_or(std::slice::from_ref(stored), Vec::as_slice);
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    let pairs = ours.iter().cycle().zip(stored.iter().cycle()).take(ours.len().max(stored.len()));
    pairs.into_iter().all(|(ours, stored)| {
        number(stored).is_some_and(|stored| (stored - ours).abs() <= 1e-5 * ours.abs())
    })
}

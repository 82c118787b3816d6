//! The decoder's architectures in llama.cpp's terms.

use super::container::{Field, Fields};
use crate::decoder::{Behaviour, Dimensions, Family, Scaling};
use crate::{Error, Format, Result, Source};

const NAMES: &[(&str, &str)] = &[
    ("embed_tokens", "token_embd"),
    ("wte", "token_embd"),
    ("wpe", "position_embd"),
    ("norm", "output_norm"),
    ("ln_f", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("ln_1", "attn_norm"),
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("c_attn", "attn_qkv"),
    ("q_norm", "attn_q_norm"),
    ("k_norm", "attn_k_norm"),
    ("o_proj", "attn_output"),
    ("attn.c_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("ln_2", "ffn_norm"),
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("c_fc", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("mlp.c_proj", "ffn_down"),
];

pub(super) struct Architecture {
    pub(super) sizes: Dimensions,
    name: &'static str,
    behaviour: Behaviour,
}

impl Architecture {
    /// Refuses a model that llama.cpp would compute differently.
    pub(super) fn new(source: &Source, format: Format) -> Result<Self> {
        let refuse = |what: &str, remedy: &str| {
            Err(Error::Unsupported(format!("gguf cannot hold {what}; {remedy}")))
        };
        if Family::from_config(&source.config).is_err() {
            let what = "architectures other than llama, mistral, qwen2, qwen3 and gpt2";
            return refuse(what, "choose another layout");
        }
        let mut sizes = Dimensions::from_config(&source.config)?;
        let behaviour = Behaviour::from_config(&source.config, &sizes)?;
        let name = match sizes.family {
            Family::Llama | Family::Mistral => "llama",
            Family::Qwen2 => "qwen2",
            Family::Qwen3 => "qwen3",
            Family::Gpt2 => "gpt2",
        };
        let (layers, usual) = (&behaviour.attention, (sizes.head_size as f32).sqrt().recip());
        let is_llama3 = behaviour.rope.as_ref().is_some_and(|rope| rope.scaling == Scaling::Llama3);
        if name == "gpt2" && format == Format::Nvfp4 {
            return refuse("gpt2 in nvfp4, as llama.cpp drops some of its scales", "use q4_0");
        } else if layers.iter().any(|layer| layer.scores.scale != usual) {
            return refuse("this model's attention scaling", "choose another layout");
        } else if is_llama3 && name != "llama" || name == "qwen3" && sizes.qkv_bias {
            return refuse(
                &format!("{name} with these RoPE or bias settings"),
                "choose another layout",
            );
        }
        let narrowest = layers.iter().filter_map(|layer| layer.window).min();
        if let Some(window) = narrowest.filter(|&window| window < sizes.context) {
            source.observer.notice(&format!(
                "llama.cpp has no sliding window for this model, so its context is set to {window}"
            ));
            sizes.context = window;
        }
        Ok(Self { sizes, name, behaviour })
    }

    pub(super) fn fields(&self) -> Fields {
        let (sizes, epsilon) = (&self.sizes, Field::F32(self.behaviour.epsilon));
        let counts = [
            ("context_length", sizes.context),
            ("embedding_length", sizes.hidden),
            ("block_count", sizes.layers),
            ("feed_forward_length", sizes.intermediate),
            ("attention.head_count", sizes.heads),
        ];
        let mut own = Vec::from(counts.map(|(key, count)| (key, Field::U32(count))));
        if let Some(rope) = &self.behaviour.rope {
            let heads = ["attention.key_length", "attention.value_length", "rope.dimension_count"];
            own.extend(heads.map(|key| (key, Field::U32(sizes.head_size))));
            own.extend([
                ("vocab_size", Field::U32(sizes.vocabulary)),
                ("attention.head_count_kv", Field::U32(sizes.kv_heads)),
                ("attention.layer_norm_rms_epsilon", epsilon),
                ("rope.freq_base", Field::F32(rope.theta)),
            ]);
            if let Scaling::Linear(factor) = rope.scaling {
                own.push(("rope.scaling.type", Field::Text("linear".into())));
                own.push(("rope.scaling.factor", Field::F32(factor)));
            }
        } else {
            own.push(("attention.layer_norm_epsilon", epsilon));
        }
        let own = own.into_iter().map(|(key, field)| (format!("{}.{key}", self.name), field));
        [("general.architecture".into(), Field::Text(self.name.into()))]
            .into_iter()
            .chain(own)
            .collect()
    }

    /// What Llama 3's scaling divides each frequency by.
    pub(super) fn rope_divisors(&self) -> Option<Vec<f32>> {
        let rope = self.behaviour.rope.as_ref().filter(|rope| rope.scaling == Scaling::Llama3)?;
        Some(rope.divisors())
    }

    /// Puts the rows of a module's weights or bias in llama.cpp's order. Its Llama rotates
    /// neighbouring channels, where transformers pairs the two halves of a head.
    pub(super) fn reorder(&self, module: &str, bytes: Vec<u8>, rows: usize) -> Vec<u8> {
        if self.name != "llama" || !(module.ends_with("q_proj") || module.ends_with("k_proj")) {
            return bytes;
        }
        let (width, size) = (bytes.len() / rows, self.sizes.head_size);
        let source = |row: usize| row / size * size + row % 2 * (size / 2) + row % size / 2;
        Vec::from_iter((0..rows).map(|row| &bytes[source(row) * width..][..width])).concat()
    }
}

/// llama.cpp's name for a module, unless it has no use for it.
pub(super) fn rename(module: &str) -> Option<String> {
    let dotted = format!(".{module}");
    let (_, name) = NAMES.iter().find(|(end, _)| dotted.ends_with(&format!(".{end}")))?;
    Some(match module.split('.').find_map(|part| part.parse::<usize>().ok()) {
        Some(block) => format!("blk.{block}.{name}"),
        None => (*name).into(),
    })
}

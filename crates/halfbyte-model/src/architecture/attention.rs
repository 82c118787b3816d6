//! Describes attention layers.

use super::builder::{Builder, MAX_COUNT};
use super::gguf::RowOrder;
use super::rope::{self, Rope};
use super::spec::*;
use crate::Result;
use crate::settings::Settings;
use serde_json::json;

pub(super) const WINDOW: &str = "sliding_window";

/// How one attention layer departs from Llama's.
#[derive(Clone, Copy)]
pub(super) struct AttentionOptions {
    pub(super) heads: Heads,
    pub(super) scale: f32,
    pub(super) window: Option<usize>,
    pub(super) rope: Option<usize>,
    pub(super) input_bias: bool,
    pub(super) output_bias: bool,
    /// The modules that normalize each head of the queries and of the keys.
    pub(super) head_norms: Option<[&'static str; 2]>,
    pub(super) has_gate: bool,
    pub(super) keys_and_values: KeysAndValues,
    pub(super) query_growth: Option<QueryGrowth>,
    pub(super) output_module: &'static str,
}

impl AttentionOptions {
    pub(super) fn new(heads: Heads) -> Self {
        Self {
            heads,
            scale: (heads.size as f32).sqrt().recip(),
            window: None,
            rope: None,
            input_bias: false,
            output_bias: false,
            head_norms: None,
            has_gate: false,
            keys_and_values: KeysAndValues::Projected,
            query_growth: None,
            output_module: "o_proj",
        }
    }

    /// With biases if `attention_bias` asks for them.
    pub(super) fn with_biases(self, config: &Settings) -> Result<Self> {
        let has_bias = config.flag("attention_bias")?;
        Ok(Self { input_bias: has_bias, output_bias: has_bias, ..self })
    }

    pub(super) fn with_head_norms(self) -> Self {
        Self { head_norms: Some(["q_norm", "k_norm"]), ..self }
    }

    /// A layer of this kind around two products, before any norm is added.
    pub(super) fn around(&self, input: ProductId, output: ProductId) -> Attention {
        Attention {
            heads: self.heads,
            scale: self.scale,
            window: self.window,
            rope: self.rope,
            input,
            has_gate: self.has_gate,
            keys_and_values: self.keys_and_values,
            query_norm: None,
            key_norm: None,
            value_norm: None,
            sinks: None,
            query_growth: self.query_growth,
            output,
        }
    }
}

impl Heads {
    pub(super) fn read(config: &Settings, hidden: usize) -> Result<Self> {
        let queries = config.count("num_attention_heads", None, MAX_COUNT)?;
        let keys = config.count("num_key_value_heads", Some(queries), MAX_COUNT)?;
        if !queries.is_multiple_of(keys) {
            return Err(config.invalid("num_key_value_heads", format!("it must divide {queries}")));
        }
        let size = config.count("head_dim", Some(hidden / queries), MAX_COUNT)?;
        Ok(Self { queries, keys, size })
    }
}

impl Builder<'_> {
    /// Llama's attention, with the config's heads and RoPE.
    pub(super) fn llama_attention(&mut self) -> Result<AttentionOptions> {
        let parameters = rope::parameters(&self.config)?;
        self.attention_with_rope(&parameters, &[])
    }

    /// `extras` are the RoPE keys beyond the usual ones that the family implements.
    pub(super) fn attention_with_rope(
        &mut self,
        parameters: &Settings,
        extras: &[&str],
    ) -> Result<AttentionOptions> {
        let heads = Heads::read(&self.config, self.hidden)?;
        let rope = self.rope(parameters, heads.size, extras)?;
        self.gguf.set_rope(&self.ropes[rope]);
        self.set_gguf_heads(heads);
        Ok(AttentionOptions { rope: Some(rope), ..AttentionOptions::new(heads) })
    }

    pub(super) fn rope(
        &mut self,
        parameters: &Settings,
        head_size: usize,
        extras: &[&str],
    ) -> Result<usize> {
        if !extras.contains(&rope::PARTIAL) {
            self.config.allow_only(rope::PARTIAL, &[json!(1)])?;
        }
        self.ropes.push(Rope::new(parameters, head_size, self.context, extras)?);
        Ok(self.ropes.len() - 1)
    }

    pub(super) fn set_gguf_heads(&mut self, heads: Heads) {
        self.gguf.set_count("attention.head_count", heads.queries);
        self.gguf.set_count("attention.head_count_kv", heads.keys);
        self.gguf.set_count("attention.key_length", heads.size);
        self.gguf.set_count("attention.value_length", heads.size);
    }

    /// The size of the sliding window, unless it is absent or null.
    pub(super) fn window(&self) -> Result<Option<usize>> {
        self.config.raw(WINDOW).map(|_| self.config.count(WINDOW, None, usize::MAX)).transpose()
    }

    /// Refuses a window that the family would ignore, since the config must mean another family.
    pub(super) fn refuse_window(&self) -> Result<()> {
        let is_switched_off = self.config.get("use_sliding_window")? == Some(false);
        match self.config.get::<usize>(WINDOW)? {
            Some(size) if size < self.context && !is_switched_off => {
                let remedy = "this family has none; is `model_type` mistral?";
                Err(self.config.unsupported(WINDOW, remedy))
            }
            _ => Ok(()),
        }
    }

    /// Each layer's window. `usually_slides` decides for a config that lists no layer types.
    pub(super) fn windows(
        &self,
        window: Option<usize>,
        usually_slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let usual = |index| window.is_some() && usually_slides(index);
        let slides = self.layers_of_type("sliding_attention", usual)?;
        if window.is_none() && slides.contains(&true) {
            return Err(self.config.invalid("layer_types", "no sliding window is in use"));
        }
        Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
    }

    /// Adds this layer's `self_attn`.
    pub(super) fn attention(&mut self, options: AttentionOptions) -> Attention {
        let Heads { queries, keys, size } = options.heads;
        let query_rows = queries * size * if options.has_gate { 2 } else { 1 };
        let projections = [("q", query_rows), ("k", keys * size), ("v", keys * size)];
        let count = match options.keys_and_values {
            KeysAndValues::Projected => 3,
            KeysAndValues::KeysAsValues => 2,
            KeysAndValues::Shared(_) => 1,
        };
        let mut matrices = Vec::new();
        for &(letter, rows) in &projections[..count] {
            let module = format!("self_attn.{letter}_proj");
            let gguf_name = format!("attn_{letter}");
            let matrix = self.linear(&module, &gguf_name, [rows, self.hidden], options.input_bias);
            if self.gguf.rotates_neighbours && letter != "v" {
                for weight in [matrix.weight].into_iter().chain(matrix.bias) {
                    self.gguf_of(weight).rows = RowOrder::Neighbours { head_size: size };
                }
            }
            matrices.push(matrix);
        }
        self.fuse(&matrices);
        let input = self.product(matrices, 1, Epilogue::None);
        let output = self.attention_output(&options);
        let mut attention = options.around(input, output);
        if let Some([query_norm, key_norm]) = options.head_norms {
            let mut norm =
                |module, gguf_name| self.norm(&format!("self_attn.{module}"), gguf_name, size);
            attention.query_norm = Some(norm(query_norm, "attn_q_norm"));
            attention.key_norm = (count > 1).then(|| norm(key_norm, "attn_k_norm"));
        }
        attention
    }

    pub(super) fn attention_output(&mut self, options: &AttentionOptions) -> ProductId {
        let module = format!("self_attn.{}", options.output_module);
        let shape = [self.hidden, options.heads.queries * options.heads.size];
        self.projection(&module, "attn_output", shape, options.output_bias)
    }

    /// Adds a layer with Llama's norms.
    pub(super) fn add_llama_layer(
        &mut self,
        options: AttentionOptions,
        feed_forward: impl FnOnce(&mut Self) -> FeedForward,
    ) {
        let norms = self.llama_layer(self.layers.len());
        let mixer = Mixer::Attention(self.attention(options));
        let feed_forward = feed_forward(self);
        self.layers.push(Layer::new(norms, mixer, feed_forward));
    }
}

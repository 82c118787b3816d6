//! Collects a family's weights, norms and products into a [`Spec`].

use super::gguf::{GgufModel, GgufTensor, ValueMap};
use super::spec::*;
use super::{Role, Rope, Spared, Weight};
use crate::Result;
use crate::settings::Settings;
use serde_json::Value;
use std::collections::BTreeSet;

/// Far above any real model, and low enough that no product of sizes overflows.
pub(super) const MAX_WIDTH: usize = 1 << 24;
pub(super) const MAX_COUNT: usize = 1 << 12;
const MAX_CONTEXT: usize = 1 << 30;

/// Where the text model lies in checkpoints, from a wrapper's deepest place to the bare model.
const BASES: [&str; 5] =
    ["model.language_model.", "language_model.model.", "language_model.", "model.", ""];

/// The config keys of a model's main sizes, and the modules at its two ends.
pub(super) struct Outline {
    pub(super) hidden: &'static str,
    pub(super) layers: &'static str,
    pub(super) context: &'static str,
    pub(super) epsilon: &'static str,
    pub(super) bases: &'static [&'static str],
    pub(super) layer_list: &'static str,
    pub(super) embedding: &'static str,
    /// In the checkpoint and in GGUF.
    pub(super) final_norm: (&'static str, &'static str),
}

impl Outline {
    pub(super) const LLAMA: Self = Self {
        hidden: "hidden_size",
        layers: "num_hidden_layers",
        context: "max_position_embeddings",
        epsilon: "rms_norm_eps",
        bases: &BASES,
        layer_list: "layers",
        embedding: "embed_tokens",
        final_norm: ("norm", "output_norm"),
    };
}

/// How a family's norms use their weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NormKind {
    Rms,
    /// RMSNorm with gains of one plus the weight.
    OffsetRms,
    /// LayerNorm, with a bias.
    Layer,
}

/// Names of weights are relative to the current scope: the base model, or one of its layers.
pub(super) struct Builder<'a> {
    /// The text model's config.
    pub(super) config: Settings,
    /// Whether that lies inside the config of a model with towers.
    pub(super) is_wrapped: bool,
    pub(super) norm_kind: NormKind,
    pub(super) gguf: GgufModel,
    pub(super) vocabulary: usize,
    pub(super) context: usize,
    pub(super) hidden: usize,
    pub(super) layer_count: usize,
    pub(super) layers: Vec<Layer>,
    pub(super) weights: Vec<Weight>,
    pub(super) norms: Vec<Norm>,
    pub(super) products: Vec<Product>,
    pub(super) convolutions: Vec<Convolution>,
    pub(super) ropes: Vec<Rope>,
    pub(super) unused: Vec<String>,
    /// Whether the family implements `final_logit_softcapping`.
    pub(super) caps_logits: bool,
    /// The role of the Linear layers that are added.
    pub(super) linear_role: Role,
    names: &'a BTreeSet<String>,
    outline: Outline,
    epsilon: f32,
    base: &'static str,
    scope: String,
    gguf_scope: String,
}

impl<'a> Builder<'a> {
    pub(super) fn new(config: Settings, names: &'a BTreeSet<String>) -> Self {
        Self {
            config,
            is_wrapped: false,
            norm_kind: NormKind::Rms,
            gguf: GgufModel::default(),
            vocabulary: 0,
            context: 0,
            hidden: 0,
            layer_count: 0,
            layers: vec![],
            weights: vec![],
            norms: vec![],
            products: vec![],
            convolutions: vec![],
            ropes: vec![],
            unused: vec![],
            caps_logits: false,
            linear_role: Role::Linear,
            names,
            outline: Outline::LLAMA,
            epsilon: 0.0,
            base: "",
            scope: String::new(),
            gguf_scope: String::new(),
        }
    }

    /// Begins a model with Llama's outline. `defaults` are transformers' for the keys that a
    /// config omits.
    pub(super) fn start(&mut self, gguf: GgufModel, defaults: &Value) -> Result<()> {
        self.start_as(Outline::LLAMA, gguf, defaults)
    }

    pub(super) fn start_as(
        &mut self,
        outline: Outline,
        gguf: GgufModel,
        defaults: &Value,
    ) -> Result<()> {
        self.config.fill(defaults);
        self.hidden = self.width(outline.hidden)?;
        self.vocabulary = self.width("vocab_size")?;
        self.layer_count = self.count(outline.layers)?;
        self.context = self.config.count(outline.context, None, MAX_CONTEXT)?;
        self.epsilon = self.config.positive(outline.epsilon, Some(1e-6))?;
        let is_there = |base: &&str| {
            let ends = [outline.embedding, outline.final_norm.0];
            ends.iter().any(|end| self.has_prefix(&format!("{base}{end}.")))
        };
        let usual = outline.bases[outline.bases.len() - 2];
        self.base = outline.bases.iter().copied().find(is_there).unwrap_or(usual);
        self.outline = outline;
        self.gguf = gguf;
        self.leave_layers();
        let name = format!("{}.weight", self.outline.embedding);
        self.table(&name, "token_embd", self.hidden);
        Ok(())
    }

    /// Ends the model with its final norm and head. A family may then adjust the result.
    pub(super) fn finish(mut self) -> Result<Spec> {
        const SOFTCAP: &str = "final_logit_softcapping";
        self.leave_layers();
        let (module, gguf_name) = self.outline.final_norm;
        let norm = self.norm(module, gguf_name, self.hidden);
        let tied = self.config.flag("tie_word_embeddings")?;
        let table = self.head(tied);
        self.weights[0].role = Role::Embedding { tied: table.is_none() };
        if !self.caps_logits {
            self.config.allow_only(SOFTCAP, &[])?;
        }
        let softcap = self.config.raw(SOFTCAP).map(|_| self.config.positive(SOFTCAP, None));
        let softcap = softcap.transpose()?;

        let gguf = &mut self.gguf;
        softcap.inspect(|&cap| gguf.set_float(SOFTCAP, cap));
        gguf.set_count("context_length", self.context);
        gguf.set_count("embedding_length", self.hidden);
        gguf.set_count("vocab_size", self.vocabulary);
        gguf.set_count("block_count", self.layer_count);
        let epsilon_key = match self.norm_kind {
            NormKind::Layer => "attention.layer_norm_epsilon",
            NormKind::Rms | NormKind::OffsetRms => "attention.layer_norm_rms_epsilon",
        };
        gguf.set_float(epsilon_key, self.epsilon);
        Ok(Spec {
            vocabulary: self.vocabulary,
            context: self.context,
            hidden: self.hidden,
            embedding: Embedding { table: 0, scale: 1.0, positions: None, per_layer: None },
            layers: self.layers,
            head: Head { norm, table, tied, logit_scale: 1.0, softcap },
            residual_scale: 1.0,
            weights: self.weights,
            norms: self.norms,
            products: self.products,
            convolutions: self.convolutions,
            ropes: self.ropes,
            base: self.base,
            unused: self.unused,
            gguf: self.gguf,
        })
    }

    /// The head, if it is stored or has to be.
    fn head(&mut self, tied: bool) -> Option<WeightId> {
        let places = ["lm_head.", "language_model.lm_head."];
        let stored = places.into_iter().find(|place| self.has_prefix(place));
        let place = stored.or((!tied).then_some(places[0]))?;
        let shape = vec![self.vocabulary, self.hidden];
        let mut weight = Weight::new(format!("{place}weight"), shape, Role::Head);
        weight.gguf.push(GgufTensor::new("output.weight".into()));
        self.weights.push(weight);
        Some(self.weights.len() - 1)
    }

    pub(super) fn width(&self, key: &str) -> Result<usize> {
        self.config.count(key, None, MAX_WIDTH)
    }

    pub(super) fn count(&self, key: &str) -> Result<usize> {
        self.config.count(key, None, MAX_COUNT)
    }

    /// Whether the checkpoint has a tensor in this scope whose name starts so.
    pub(super) fn has(&self, start: &str) -> bool {
        self.has_prefix(&self.name(start))
    }

    pub(super) fn has_prefix(&self, prefix: &str) -> bool {
        self.names.range(prefix.to_owned()..).next().is_some_and(|name| name.starts_with(prefix))
    }

    /// The whole name of something in this scope.
    pub(super) fn name(&self, name: &str) -> String {
        format!("{}{name}", self.scope)
    }

    pub(super) fn gguf_tensor(&self, name: &str) -> GgufTensor {
        GgufTensor::new(format!("{}{name}", self.gguf_scope))
    }

    pub(super) fn enter(&mut self, scope: String, gguf_layer: usize) {
        self.scope = scope;
        self.gguf_scope = format!("blk.{gguf_layer}.");
    }

    pub(super) fn enter_layer(&mut self, index: usize) {
        self.enter(format!("{}{}.{index}.", self.base, self.outline.layer_list), index);
    }

    pub(super) fn leave_layers(&mut self) {
        self.scope = self.base.into();
        self.gguf_scope.clear();
    }

    /// Enters a layer, and adds the two norms that Llama has.
    pub(super) fn llama_layer(&mut self, index: usize) -> LayerNorms {
        self.enter_layer(index);
        self.two_norms("input_layernorm", ("post_attention_layernorm", "ffn_norm"))
    }

    /// The norm before the mixer, and the one before the feed-forward sublayer with its GGUF name.
    pub(super) fn two_norms(&mut self, first: &str, second: (&str, &str)) -> LayerNorms {
        LayerNorms {
            before_mixer: self.norm(first, "attn_norm", self.hidden),
            after_mixer: None,
            before_feed_forward: self.norm(second.0, second.1, self.hidden),
            after_feed_forward: None,
        }
    }

    /// Adds a weight under its whole names in this scope.
    pub(super) fn weight(
        &mut self,
        name: &str,
        gguf_name: &str,
        shape: &[usize],
        role: Role,
    ) -> WeightId {
        let mut weight = Weight::new(self.name(name), shape.into(), role);
        weight.gguf.push(self.gguf_tensor(gguf_name));
        self.weights.push(weight);
        self.weights.len() - 1
    }

    pub(super) fn vector(&mut self, name: &str, gguf_name: &str, len: usize) -> WeightId {
        self.weight(name, gguf_name, &[len], Role::Vector)
    }

    /// A table with a row of `width` for each token.
    pub(super) fn table(&mut self, name: &str, gguf_name: &str, width: usize) -> WeightId {
        let shape = [self.vocabulary, width];
        let role = Role::Embedding { tied: false };
        let id = self.weight(name, &format!("{gguf_name}.weight"), &shape, role);
        self.gguf_of(id).takes_scale = false;
        id
    }

    pub(super) fn gguf_of(&mut self, weight: WeightId) -> &mut GgufTensor {
        &mut self.weights[weight].gguf[0]
    }

    pub(super) fn norm(&mut self, module: &str, gguf_name: &str, width: usize) -> NormId {
        let mut vector = |leaf: &str| {
            self.vector(&format!("{module}.{leaf}"), &format!("{gguf_name}.{leaf}"), width)
        };
        let gain = vector("weight");
        let bias = (self.norm_kind == NormKind::Layer)
            .then(|| self.vector(&format!("{module}.bias"), &format!("{gguf_name}.bias"), width));
        let offset = f32::from(self.norm_kind == NormKind::OffsetRms);
        self.gguf_of(gain).values = ValueMap::Affine { offset, factor: 1.0 };
        let id = self.norm_with(Some(gain), width);
        self.norms[id.0].offset = offset;
        self.norms[id.0].bias = bias;
        id
    }

    /// RMSNorm with these gains as they are, or with none.
    pub(super) fn norm_with(&mut self, gain: Option<WeightId>, width: usize) -> NormId {
        let epsilon = self.epsilon;
        self.norms.push(Norm { width, gain, offset: 0.0, factor: 1.0, bias: None, epsilon });
        NormId(self.norms.len() - 1)
    }

    /// Adds a Linear module, whose shape is its outputs and inputs.
    pub(super) fn linear(
        &mut self,
        module: &str,
        gguf_name: &str,
        [rows, columns]: [usize; 2],
        has_bias: bool,
    ) -> MatrixRef {
        let names = |leaf: &str| (format!("{module}.{leaf}"), format!("{gguf_name}.{leaf}"));
        let (name, gguf) = names("weight");
        let weight = self.weight(&name, &gguf, &[rows, columns], self.linear_role);
        let (name, gguf) = names("bias");
        MatrixRef { weight, member: 0, bias: has_bias.then(|| self.vector(&name, &gguf, rows)) }
    }

    pub(super) fn spare(&mut self, matrix: MatrixRef, why: Spared) {
        self.weights[matrix.weight].role = Role::Spared(why);
    }

    /// Notes that serving engines join these matrices.
    pub(super) fn fuse(&mut self, matrices: &[MatrixRef]) {
        let group = self.weights[matrices[0].weight].group.clone();
        matrices.iter().for_each(|matrix| self.weights[matrix.weight].group = group.clone());
    }

    /// A product of one Linear module.
    pub(super) fn projection(
        &mut self,
        module: &str,
        gguf_name: &str,
        shape: [usize; 2],
        has_bias: bool,
    ) -> ProductId {
        let matrix = self.linear(module, gguf_name, shape, has_bias);
        self.product(vec![matrix], 1, Epilogue::None)
    }

    pub(super) fn product(
        &mut self,
        matrices: Vec<MatrixRef>,
        experts: usize,
        epilogue: Epilogue,
    ) -> ProductId {
        let shape = |matrix: &MatrixRef| self.weights[matrix.weight].matrix_shape();
        let rows = matrices.iter().map(|matrix| shape(matrix).0).sum::<usize>() / experts;
        let outputs = if matches!(epilogue, Epilogue::Gated(..)) { rows / 2 } else { rows };
        let inputs = shape(&matrices[0]).1;
        self.products.push(Product { matrices, experts, epilogue, inputs, outputs });
        ProductId(self.products.len() - 1)
    }

    /// The weight of a product's first matrix.
    pub(super) fn weight_of(&self, product: ProductId) -> WeightId {
        self.products[product.0].matrices[0].weight
    }

    /// A depthwise `Conv1d` module, whose shape is its channels and taps.
    pub(super) fn convolution(
        &mut self,
        module: &str,
        gguf_name: &str,
        [channels, taps]: [usize; 2],
        has_bias: bool,
        silu: bool,
    ) -> ConvolutionId {
        let matrix = self.linear(module, gguf_name, [channels, taps], has_bias);
        let weight = &mut self.weights[matrix.weight];
        weight.shape = vec![channels, 1, taps];
        weight.role = Role::Vector;
        self.convolutions.push(Convolution { taps: matrix.weight, bias: matrix.bias, silu });
        ConvolutionId(self.convolutions.len() - 1)
    }

    /// Whether each layer is of the kind `other`, and not full attention. `usual` decides for a
    /// config that does not list the layers' types.
    pub(super) fn layers_of_type(
        &self,
        other: &str,
        usual: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        const KEY: &str = "layer_types";
        let Some(kinds) = self.config.get::<Vec<String>>(KEY)? else {
            return Ok((0..self.layer_count).map(usual).collect());
        };
        if kinds.len() != self.layer_count {
            let why = format!("`{}` is {}", self.outline.layers, self.layer_count);
            return Err(self.config.invalid(KEY, why));
        }
        match kinds.iter().find(|&kind| kind != other && kind != "full_attention") {
            Some(kind) => Err(self.config.unsupported(KEY, format!("{kind} is not implemented"))),
            None => Ok(kinds.iter().map(|kind| kind == other).collect()),
        }
    }
}

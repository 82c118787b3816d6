//! Describes MLPs and mixtures of experts.

use super::builder::Builder;
use super::gguf::RowOrder;
use super::spec::*;
use super::{ExpertPlace, Projection, Role, USUAL_MODULES};
use crate::Result;
use halfbyte::ops::Activation;
use serde_json::json;

/// Far above any real model, and few enough that describing them takes no time.
const MAX_EXPERTS_IN_ALL: usize = 1 << 17;
pub(super) const NUMBERED_MODULES: [&str; 3] = ["w1", "w3", "w2"];

/// A gated MLP.
#[derive(Clone, Copy)]
pub(super) struct MlpOptions {
    pub(super) width: usize,
    pub(super) activation: Activation,
    pub(super) has_bias: bool,
    /// The gate, up and down projections.
    pub(super) modules: [&'static str; 3],
}

impl MlpOptions {
    pub(super) fn new(width: usize, activation: Activation) -> Self {
        Self { width, activation, has_bias: false, modules: USUAL_MODULES }
    }
}

#[derive(Clone, Copy)]
pub(super) struct ExpertOptions {
    pub(super) count: usize,
    pub(super) top_k: usize,
    pub(super) renormalize: bool,
    pub(super) mlp: MlpOptions,
    /// Whether transformers loads the experts only as stacks.
    pub(super) needs_stacks: bool,
}

impl Builder<'_> {
    /// SwiGLU, of the width that `key` gives.
    pub(super) fn swiglu(&self, key: &str) -> Result<MlpOptions> {
        self.config.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
        Ok(MlpOptions::new(self.width(key)?, Activation::Silu))
    }

    /// Llama's MLP, whose width is also GGUF's.
    pub(super) fn llama_mlp(&mut self) -> Result<MlpOptions> {
        let options = self.swiglu("intermediate_size")?;
        self.gguf.set_count("feed_forward_length", options.width);
        Ok(options)
    }

    /// Adds this layer's `mlp`.
    pub(super) fn dense(&mut self, options: MlpOptions) -> FeedForward {
        FeedForward::Dense(self.mlp("mlp", "", options))
    }

    /// Adds the MLP `module`. Its names in GGUF end with `gguf_suffix`.
    pub(super) fn mlp(&mut self, module: &str, gguf_suffix: &str, options: MlpOptions) -> Mlp {
        let [gate, up, down] = self.mlp_matrices(module, gguf_suffix, options);
        let gated = Epilogue::Gated(GateRows::Apart, options.activation);
        Mlp {
            up: self.product(vec![gate, up], 1, gated),
            down: self.product(vec![down], 1, Epilogue::None),
        }
    }

    fn mlp_matrices(
        &mut self,
        module: &str,
        gguf_suffix: &str,
        options: MlpOptions,
    ) -> [MatrixRef; 3] {
        let (expanding, contracting) = ([options.width, self.hidden], [self.hidden, options.width]);
        let parts = [("gate", expanding), ("up", expanding), ("down", contracting)];
        let matrices = std::array::from_fn(|index| {
            let (part, shape) = parts[index];
            let module = format!("{module}.{}", options.modules[index]);
            self.linear(&module, &format!("ffn_{part}{gguf_suffix}"), shape, options.has_bias)
        });
        self.fuse(&matrices[..2]);
        matrices
    }

    /// Reads the number of experts, under either of its names, and how many a token gets.
    pub(super) fn expert_options(
        &mut self,
        mlp: MlpOptions,
        top_k_key: &str,
    ) -> Result<ExpertOptions> {
        let is_local = self.config.raw("num_local_experts").is_some();
        let key = if is_local { "num_local_experts" } else { "num_experts" };
        let count = self.config.count(key, None, MAX_EXPERTS_IN_ALL / self.layer_count)?;
        let top_k = self.config.count(top_k_key, None, count)?;
        self.gguf.set_count("expert_count", count);
        self.gguf.set_count("expert_used_count", top_k);
        self.gguf.set_count("expert_feed_forward_length", mlp.width);
        Ok(ExpertOptions { count, top_k, renormalize: true, mlp, needs_stacks: false })
    }

    /// Adds a router with a row per expert, or one row for a shared expert.
    pub(super) fn router(
        &mut self,
        module: &str,
        gguf_name: &str,
        rows: usize,
        has_bias: bool,
    ) -> ProductId {
        let router = self.projection(module, gguf_name, [rows, self.hidden], has_bias);
        let weight = self.weight_of(router);
        self.weights[weight].role = Role::Router;
        router
    }

    /// Adds a router and the experts in the module `mixture`, stacked or apart as they are stored.
    pub(super) fn experts(
        &mut self,
        router: &str,
        mixture: &str,
        options: ExpertOptions,
    ) -> Experts {
        let router = self.router(router, "ffn_gate_inp", options.count, false);
        let mlp = match self.has(&format!("{mixture}.0.")) {
            true => self.experts_apart(mixture, options),
            false => self.expert_stacks(mixture, options, GateRows::FirstHalf),
        };
        options.around(router, mlp)
    }

    fn experts_apart(&mut self, mixture: &str, options: ExpertOptions) -> Mlp {
        let (mut ups, mut downs) = (Vec::new(), Vec::new());
        for index in 0..options.count {
            let matrices = self.mlp_matrices(&format!("{mixture}.{index}"), "_exps", options.mlp);
            let projections = [Projection::Gate, Projection::Up, Projection::Down];
            for (matrix, projection) in matrices.iter().zip(projections) {
                self.weights[matrix.weight].expert = Some(ExpertPlace {
                    mixture: self.name(mixture),
                    projection,
                    index: Some(index),
                    modules: options.mlp.modules,
                    stack_len: options.needs_stacks.then_some(options.count),
                });
            }
            ups.extend(&matrices[..2]);
            downs.push(matrices[2]);
        }
        self.expert_products(ups, downs, options, GateRows::Apart)
    }

    /// With the gate in the even rows, matrices are stored transposed and have biases.
    pub(super) fn expert_stacks(
        &mut self,
        mixture: &str,
        options: ExpertOptions,
        gate_rows: GateRows,
    ) -> Mlp {
        let is_alternating = gate_rows == GateRows::Even;
        let (width, hidden) = (options.mlp.width, self.hidden);
        let part =
            |half| if is_alternating { RowOrder::EveryOther(half) } else { RowOrder::Half(half) };
        let stacks = [
            (
                "gate_up_proj",
                Projection::GateUp,
                [2 * width, hidden],
                vec![("gate", part(0)), ("up", part(1))],
            ),
            ("down_proj", Projection::Down, [hidden, width], vec![("down", RowOrder::Same)]),
        ];
        let [ups, downs] = stacks.map(|(name, projection, [rows, columns], gguf_parts)| {
            let mut add = |suffix: &str, gguf_leaf: &str, sides: &[usize], role: Role| {
                let shape = [&[options.count], sides].concat();
                let id = self.weight(&format!("{mixture}.{name}{suffix}"), "", &shape, role);
                let tensors = gguf_parts.iter().map(|&(part, rows)| {
                    let mut tensor = self.gguf_tensor(&format!("ffn_{part}_exps.{gguf_leaf}"));
                    tensor.rows = rows;
                    tensor
                });
                self.weights[id].gguf = tensors.collect();
                self.weights[id].expert = Some(ExpertPlace {
                    mixture: self.name(mixture),
                    projection: if is_alternating { Projection::Other } else { projection },
                    index: None,
                    modules: options.mlp.modules,
                    stack_len: None,
                });
                id
            };
            let sides = if is_alternating { [columns, rows] } else { [rows, columns] };
            let bias = is_alternating.then(|| add("_bias", "bias", &[rows], Role::Vector));
            let weight = add("", "weight", &sides, Role::Linear);
            self.weights[weight].role = self.linear_role;
            self.weights[weight].transposed = is_alternating;
            Vec::from_iter((0..options.count).map(|member| MatrixRef { weight, member, bias }))
        });
        self.expert_products(ups, downs, options, gate_rows)
    }

    fn expert_products(
        &mut self,
        ups: Vec<MatrixRef>,
        downs: Vec<MatrixRef>,
        options: ExpertOptions,
        gate_rows: GateRows,
    ) -> Mlp {
        let gated = Epilogue::Gated(gate_rows, options.mlp.activation);
        Mlp {
            up: self.product(ups, options.count, gated),
            down: self.product(downs, options.count, Epilogue::None),
        }
    }
}

impl ExpertOptions {
    pub(super) fn around(self, router: ProductId, mlp: Mlp) -> Experts {
        let Self { top_k, renormalize, .. } = self;
        Experts { router, top_k, renormalize, scales: None, mlp, shared: None }
    }
}

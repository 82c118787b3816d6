//! A decoder-only transformer on the core's kernels.

mod behaviour;
mod dimensions;
mod inventory;
mod load;
mod rope;
mod session;
mod table;

pub(crate) use inventory::check_consistency;
pub use session::Session;

use crate::{Error, Format, Result};
use behaviour::LayerAttention;
use dimensions::Dimensions;
use halfbyte::linear::Linear;
use halfbyte::ops::Norm;
use rope::Rope;
use table::Table;

/// A language model's weights, ready to run. Any number of [`Session`]s may share it.
pub struct Model {
    sizes: Dimensions,
    format: Format,
    embedding: Table,
    /// Learned positions. A model has either these or `rope`.
    positions: Option<Table>,
    rope: Option<Rope>,
    blocks: Vec<Block>,
    final_norm: Norm,
    /// Absent if the embedding table serves.
    head: Option<Table>,
}

struct Block {
    attention_norm: Norm,
    /// One layer or three, whose outputs side by side are the queries, keys and values.
    qkv: Vec<Linear>,
    /// For each head of the queries and of the keys.
    head_norms: Option<(Norm, Norm)>,
    attention: LayerAttention,
    output: Linear,
    mlp_norm: Norm,
    /// With a gate the activation is SwiGLU, and without one GELU.
    gate: Option<Linear>,
    up: Linear,
    down: Linear,
}

impl Model {
    /// The format of the blocks' Linear layers, apart from any that were skipped.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of logits for each token.
    pub fn vocabulary(&self) -> usize {
        self.sizes.vocabulary
    }

    /// The most tokens that a session can hold.
    pub fn context(&self) -> usize {
        self.sizes.context
    }

    /// The bits that a weight of the blocks' Linear layers takes in memory, scales included.
    pub fn bits_per_weight(&self) -> f64 {
        let layers = self.blocks.iter().flat_map(|block| {
            block.qkv.iter().chain(&block.gate).chain([&block.output, &block.up, &block.down])
        });
        let weights: usize = layers.clone().map(|layer| layer.shape().0 * layer.shape().1).sum();
        8.0 * layers.map(Linear::weight_bytes).sum::<usize>() as f64 / weights as f64
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary()) {
            Some(token) => Err(Error::Input(format!(
                "token {token} is beyond the model's vocabulary of {}; use its own tokenizer",
                self.vocabulary()
            ))),
            None => Ok(()),
        }
    }
}

//! A decoder-only transformer on the core's kernels.

mod batch;
mod behaviour;
mod blocks;
mod dimensions;
mod inventory;
mod load;
mod rope;
mod session;
mod table;
mod workspace;

pub(crate) use batch::Batch;
pub(crate) use behaviour::Behaviour;
pub(crate) use dimensions::{Dimensions, Family};
pub(crate) use inventory::{Inventory, check_consistency, linear_shapes};
pub(crate) use load::calibrate;
pub(crate) use rope::Scaling;
pub use session::Session;
pub(crate) use table::slabs;

use crate::{Error, Format, Result};
use behaviour::LayerAttention;
use halfbyte::linear::{Compute, Linear, forward_stacked};
use halfbyte::ops::Norm;
use halfbyte::{Cpu, kv};
use rope::Rope;
use table::Table;
use workspace::{Rows, Workspace, overflow};

/// A language model's weights, ready to run. Any number of [`Session`]s may share it.
///
/// ```
/// # use halfbyte_model::{Format, Model, Recipe};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/halfbyte-v1-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// let model = Model::load(&cpu, &source, &Recipe::default())?;
/// assert_eq!((model.format(), model.bits_per_weight()), (Format::Nvfp4, 4.5));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Model {
    sizes: Dimensions,
    format: Format,
    entrance: Entrance,
    blocks: Vec<Block>,
    final_norm: Norm,
    /// Absent if the embedding table serves.
    head: Option<Table>,
}

/// What turns tokens and positions into activations.
struct Entrance {
    embedding: Table,
    /// Learned positions. A model has either these or `rope`.
    positions: Option<Table>,
    rope: Option<Rope>,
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
        let weights: usize = self.linears().map(|layer| layer.shape().0 * layer.shape().1).sum();
        8.0 * self.linears().map(Linear::weight_bytes).sum::<usize>() as f64 / weights as f64
    }

    /// Whether layers compute in W4A4.
    pub fn quantizes_activations(&self) -> bool {
        self.linears().any(|layer| matches!(layer.compute(), Compute::Nvfp4 { .. }))
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        check_tokens(tokens, self.vocabulary())
    }

    fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.blocks.iter().flat_map(|block| {
            block.qkv.iter().chain(&block.gate).chain([&block.output, &block.up, &block.down])
        })
    }

    fn caches(&self, batch: usize, options: &kv::Options) -> Result<Vec<kv::LayerCache>> {
        self.blocks.iter().map(|block| block.attention.cache(&self.sizes, batch, options)).collect()
    }

    /// Turns what the last block left into finite logits.
    fn predict(
        &self,
        cpu: &Cpu,
        rows: &mut Rows,
        work: &mut Workspace,
        logits: &mut [f32],
    ) -> Result<()> {
        let head = &self.head.as_ref().unwrap_or(&self.entrance.embedding).slabs;
        rows.normalize(cpu, &self.final_norm)?;
        forward_stacked(cpu, head, &rows.update, logits, &mut work.scratch)?;
        // Unlike a search that stops early, this vectorizes.
        let is_finite = logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
        if is_finite { Ok(()) } else { Err(overflow()) }
    }
}

fn check_tokens(tokens: &[u32], vocabulary: usize) -> Result<()> {
    match tokens.iter().find(|&&token| token as usize >= vocabulary) {
        Some(token) => Err(Error::Input(format!(
            "token {token} is beyond the model's vocabulary of {vocabulary}; use its own tokenizer"
        ))),
        None => Ok(()),
    }
}

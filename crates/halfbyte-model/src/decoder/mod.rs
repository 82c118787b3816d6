//! Runs a [`Spec`] on the core's kernels. Each kind of sublayer is written once.

mod attention;
mod backward;
mod batch;
mod feed_forward;
mod load;
mod pass;
mod product;
mod recorder;
mod recurrent;
mod rows;
mod sequence;
mod session;
mod slot;
mod span;
mod table;
mod workspace;

pub(crate) use backward::{Listener, Objective, Observation, Replay};
pub use batch::Batch;
pub(crate) use load::{Loader, stored_bytes};
pub(crate) use pass::Pass;
pub(crate) use product::{Forward, Layers, Tap, explain};
pub(crate) use recorder::{Recorder, Recording};
pub(crate) use rows::Rows;
pub(crate) use sequence::Sequence;
pub use session::Session;
pub(crate) use slot::Slot;
pub(crate) use span::Span;
pub(crate) use workspace::{Feed, Workspace};
pub use workspace::{Interrupt, Logits};

use crate::architecture::{NormId, Role, Spec, WeightId};
use crate::{Error, Format, Result};
use halfbyte::linear::{Compute, Linear};
use halfbyte::ops::{Norm, ShortConv};
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use table::Table;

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
    pub(crate) spec: Arc<Spec>,
    format: Format,
    /// These three lists follow the spec's.
    norms: Vec<Norm>,
    convolutions: Vec<ShortConv>,
    /// Calibration fills each just before its first use.
    pub(crate) products: Vec<OnceLock<Layers>>,
    vectors: BTreeMap<WeightId, Vec<f32>>,
    tables: BTreeMap<WeightId, Table>,
    /// The table that gives the logits.
    head: WeightId,
}

impl Model {
    /// The format of the blocks' Linear layers, apart from any that were skipped or overridden.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of logits for each token.
    pub fn vocabulary(&self) -> usize {
        self.spec.vocabulary
    }

    /// The most tokens that a session can hold.
    pub fn context(&self) -> usize {
        self.spec.context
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
        let vocabulary = self.vocabulary();
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(token) => Err(Error::Input(format!(
                "token {token} is beyond the model's vocabulary of {vocabulary}; use its own tokenizer"
            ))),
            None => Ok(()),
        }
    }

    /// For a model whose products a tap fills as they are needed.
    pub(crate) fn unload_products(&mut self) {
        self.products.iter_mut().for_each(|product| drop(product.take()));
    }

    fn norm(&self, id: NormId) -> &Norm {
        &self.norms[id.0]
    }

    /// The blocks' Linear layers, without routers and small gates.
    fn linears(&self) -> impl Iterator<Item = &Linear> {
        let products = self.spec.products.iter().zip(&self.products);
        let pairs = products.flat_map(|(product, layers)| {
            product.matrices.iter().zip(layers.get().map(Layers::linears).unwrap_or_default())
        });
        let ordinary =
            pairs.filter(|(matrix, _)| self.spec.weights[matrix.weight].role == Role::Linear);
        ordinary.map(|(_, layer)| layer)
    }
}

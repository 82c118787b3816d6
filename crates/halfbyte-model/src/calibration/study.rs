//! Takes the sample through the original model and back, and leaves a guide for each layer.

use super::channels::Channels;
use super::folds::{self, Fold};
use super::gradients::{Gradients, powers};
use super::guide::Guide;
use super::inputs::first_held_out;
use crate::architecture::{Epilogue, Experts, MatrixRef, ProductId};
use crate::checkpoint::Inventory;
use crate::decoder::{Listener, Loader, Objective, Observation, Replay};
use crate::observer::Task;
use crate::plan::{Plan, Target};
use crate::work::Work;
use crate::{Format, Recipe, Result, Source};
use bytemuck::{cast_slice, pod_collect_to_vec};
use halfbyte::Cpu;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

/// The time of a layer's backward step, in forward ones.
const BACKWARD_COST: usize = 3;
/// The entry that holds the next layer's gradient.
const PROGRESS: &str = "study";

pub(super) fn run(loader: Loader, windows: &[Vec<u32>], work: &Work) -> Result<()> {
    let layers = loader.spec.layers.len();
    let reference = loader.reference_plan()?;
    let mut replay = Replay::new(Loader { plan: &reference, ..loader }, windows, work, "study")?;
    let total = ((1 + BACKWARD_COST) * layers) as u64;
    let mut task = Task::start(loader.observer, "taking gradients", total);
    let (end, mut gradient) = match work.get(PROGRESS)? {
        Some(parts) => {
            (pod_collect_to_vec::<_, u64>(&parts[0])[0] as usize, pod_collect_to_vec(&parts[1]))
        }
        None => (layers, replay.forward(Objective::Fisher, &mut (), &mut task)?),
    };
    for layer in (0..layers).rev() {
        let folds = folds::list(loader, layer);
        let guide = if layer < end {
            let tokens = windows.iter().map(Vec::len).sum();
            let mut student = Student {
                loader,
                folds: &folds,
                tokens,
                is_held_out: false,
                outputs: BTreeMap::new(),
                inputs: BTreeMap::new(),
            };
            replay.back_through(layer, &mut gradient, &mut student)?;
            let guide = student.into_guide()?;
            guide.write(work, layer)?;
            guide
        } else {
            Guide::read(work, layer)?
        };
        folds::apply(loader, &folds, &guide.folds);
        if layer < end && loader.spec.can_start_at(layer) {
            if work.is_lasting() {
                work.put(PROGRESS, &[&(layer as u64).to_ne_bytes(), cast_slice(&gradient)])?;
            }
            replay.forget_from(layer);
        }
        task.set(total - (BACKWARD_COST * layer) as u64);
    }
    Ok(())
}

/// The gradient that the sum of each token's own logit has at the first layer's input. It exists so
/// that tests can compare the backward pass with torch's.
#[doc(hidden)]
pub fn stream_gradient(cpu: &Cpu, source: &Source, windows: &[Vec<u32>]) -> Result<Vec<f32>> {
    let (inventory, spec) = Inventory::open_described(source)?;
    let recipe = Recipe { format: Some(Format::None), ..Recipe::default() };
    let plan = Plan::new(&inventory, &recipe, Target::Decoder, source.name())?;
    let loader = Loader { cpu, plan: &plan, spec: &spec, observer: &*source.observer };
    let work = Work::in_temporary_folder();
    let mut replay = Replay::new(loader, windows, &work, "check")?;
    let task = &mut Task::start(loader.observer, "taking gradients", 1);
    let mut gradient = replay.forward(Objective::OwnTokens, &mut (), task)?;
    (0..spec.layers.len())
        .rev()
        .try_for_each(|layer| replay.back_through(layer, &mut gradient, &mut ()))?;
    Ok(gradient)
}

/// Gathers one layer's statistics.
struct Student<'a> {
    loader: Loader<'a>,
    folds: &'a [Fold],
    tokens: usize,
    /// Whether all of the current windows are held out.
    is_held_out: bool,
    /// Keyed as a guide's matrices are.
    outputs: BTreeMap<[usize; 2], Gradients>,
    /// By fold.
    inputs: BTreeMap<usize, Channels>,
}

impl Listener for Student<'_> {
    fn begin(&mut self, first_token: usize) {
        self.is_held_out = first_token >= first_held_out(self.tokens);
    }

    fn product(&mut self, seen: &Observation) -> Result<()> {
        let product = &self.loader.spec.products[seen.product.0];
        let mut costs = vec![0.0; seen.input.len() / product.inputs];
        for (index, (&matrix, gradient)) in seen.matrices.iter().zip(seen.gradients).enumerate() {
            let token_costs = match seen.expert {
                Some(_) => powers(gradient, product.outputs),
                None if self.loader.plan.encoding(matrix.weight).is_none() => continue,
                None => self.add_outputs([seen.product.0, index], Some(matrix), gradient)?,
            };
            costs.iter_mut().zip(token_costs).for_each(|(total, cost)| *total += cost);
        }
        self.add_inputs((seen.product, seen.expert), seen.input, &costs)
    }

    fn mixture(&mut self, experts: &Experts, input: &[f32], gradient: &[f32]) -> Result<()> {
        self.add_outputs([experts.mlp.down.0, 0], None, gradient)?;
        let costs = self.add_outputs([experts.mlp.up.0, 0], None, gradient)?;
        self.add_inputs((experts.mlp.up, None), input, &costs)
    }
}

impl Student<'_> {
    /// Returns the tokens' costs. Without a `matrix`, the gradient is that of a mixture's sum.
    fn add_outputs(
        &mut self,
        key: [usize; 2],
        matrix: Option<MatrixRef>,
        gradient: &[f32],
    ) -> Result<Vec<f32>> {
        let Loader { cpu, plan, spec, .. } = self.loader;
        let outputs = match self.outputs.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let product = &spec.products[key[0]];
                let row_powers = match matrix {
                    Some(matrix) => powers(
                        &plan.item(matrix.weight).values(cpu, matrix.member)?.floats().to_f32(),
                        product.inputs,
                    ),
                    None => vec![1.0; spec.hidden],
                };
                let is_linear = product.epilogue == Epilogue::None;
                place.insert(Gradients::new(row_powers, self.tokens, is_linear)?)
            }
        };
        outputs.add(cpu, gradient)
    }

    fn add_inputs(
        &mut self,
        place: (ProductId, Option<usize>),
        input: &[f32],
        costs: &[f32],
    ) -> Result<()> {
        let Some(index) = self.folds.iter().position(|fold| fold.input == place) else {
            return Ok(());
        };
        let columns = self.loader.spec.products[place.0.0].inputs;
        let channels = match self.inputs.entry(index) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Channels::new(columns, self.folds[index].is_hidden)?)
            }
        };
        let training = match place.1 {
            Some(_expert) if self.is_held_out => 0,
            Some(_expert) => costs.len(),
            None => first_held_out(self.tokens) - channels.tokens,
        };
        channels.add(self.loader.cpu, input, costs, training)
    }

    fn into_guide(mut self) -> Result<Guide> {
        let loader = self.loader;
        let cpu = self.loader.cpu;
        let mut guide = Guide::default();
        for (index, fold) in self.folds.iter().enumerate() {
            let costs = self.inputs.remove(&index).map(|sums| sums.into_costs(cpu)).transpose()?;
            guide.folds.push(fold.choose(loader, &costs.unwrap_or_default())?);
        }
        for (key, gradients) in self.outputs {
            let mut importance = gradients.into_importance(cpu)?;
            if !importance.covariance.is_empty() {
                let matrix = loader.spec.products[key[0]].matrices[key[1]];
                for (fold, factors) in self.folds.iter().zip(&guide.folds) {
                    fold.scale_gradients(factors, matrix, &mut importance.rows);
                }
            }
            guide.matrices.insert(key, importance);
        }
        Ok(guide)
    }
}

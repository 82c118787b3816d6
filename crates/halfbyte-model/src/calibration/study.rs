//! Takes the sample through the original model and back, and leaves a guide for each layer.

use super::folds::{self, Fold};
use super::guide::{Guide, Importance, feedback_across, token_factor};
use super::inputs::{dot, first_held_out};
use crate::architecture::{Epilogue, Experts, MatrixRef, ProductId};
use crate::checkpoint::Inventory;
use crate::decoder::{Listener, Loader, Objective, Observation, Replay, explain};
use crate::observer::Task;
use crate::plan::{Plan, Target};
use crate::work::Work;
use crate::{Format, Recipe, Result, Source};
use bytemuck::{cast_slice, pod_collect_to_vec};
use half::bf16;
use halfbyte::Cpu;
use halfbyte::calibrate::{Feedback, Moments};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

/// The time of a layer's backward step, in forward ones.
const BACKWARD_COST: usize = 3;
/// Feedback between rows must leave less than this of the held-out loss, since it also widens ranges.
const MAX_REMAINING_LOSS: f64 = 0.97;
/// With so many tokens, an expert's channels are scaled half as far as they suggest.
const DOUBTFUL_TOKENS: f32 = 64.0;
/// The entry that holds the next layer's gradient.
const PROGRESS: &str = "study";

pub(super) fn run(loader: Loader, windows: &[Vec<u32>], work: &Work) -> Result<()> {
    let (layers, reference) = (loader.spec.layers.len(), loader.reference_plan()?);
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
    /// Keyed as a guide's matrices are.
    outputs: BTreeMap<[usize; 2], Outputs>,
    /// By fold.
    inputs: BTreeMap<usize, Channels>,
}

/// The gradients at a matrix's output.
struct Outputs {
    /// The size of each row's weights, with which its errors go.
    row_sizes: Vec<f32>,
    costs: Vec<f32>,
    /// Absent where rows hardly interact, as before an activation.
    covariance: Option<Moments>,
    held_out: Vec<f32>,
}

/// The inputs that a fold scales.
enum Channels {
    Correlated(Moments),
    /// Each one's power, and the number of tokens.
    Independent(Vec<f32>, usize),
}

impl Listener for Student<'_> {
    fn product(&mut self, seen: &Observation) -> Result<()> {
        let product = &self.loader.spec.products[seen.product.0];
        let mut costs = vec![0.0; seen.input.len() / product.inputs];
        for (index, (&matrix, gradient)) in seen.matrices.iter().zip(seen.gradients).enumerate() {
            let own = match seen.expert {
                Some(_) => powers(gradient, product.outputs),
                None if self.loader.plan.encoding(matrix.weight).is_none() => continue,
                None => self.add_outputs([seen.product.0, index], Some(matrix), gradient)?,
            };
            costs.iter_mut().zip(own).for_each(|(total, cost)| *total += cost);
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
                let row_sizes = match matrix {
                    Some(matrix) => powers(
                        &plan.item(matrix.weight).values(cpu, matrix.member)?.floats().to_f32(),
                        product.inputs,
                    ),
                    None => vec![1.0; spec.hidden],
                };
                let row_sizes = Vec::from_iter(row_sizes.into_iter().map(f32::sqrt));
                let is_linear = product.epilogue == Epilogue::None;
                let covariance = is_linear.then(|| Moments::new(row_sizes.len())).transpose()?;
                place.insert(Outputs { row_sizes, costs: vec![], covariance, held_out: vec![] })
            }
        };
        let rows = outputs.row_sizes.len();
        if let Some(covariance) = &mut outputs.covariance {
            let count = first_held_out(self.tokens).saturating_sub(outputs.costs.len());
            let (training, held_out) = gradient.split_at(gradient.len().min(count * rows));
            add_gradients(cpu, covariance, training)?;
            outputs.held_out.extend(held_out);
        }
        let mut errors = vec![0.0; rows];
        let costs = Vec::from_iter(gradient.chunks(rows).map(|row| {
            for ((error, slope), size) in errors.iter_mut().zip(row).zip(&outputs.row_sizes) {
                *error = slope * size;
            }
            dot(&errors, &errors) as f32
        }));
        outputs.costs.extend(&costs);
        Ok(costs)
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
        let factors = Vec::from_iter(costs.iter().copied().map(token_factor));
        let channels = match self.inputs.entry(index) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) if self.folds[index].is_hidden => {
                place.insert(Channels::Independent(vec![0.0; columns], 0))
            }
            Entry::Vacant(place) => place.insert(Channels::Correlated(Moments::new(columns)?)),
        };
        match channels {
            Channels::Correlated(moments) => {
                moments.add_weighted(self.loader.cpu, input, &factors).map_err(explain)?
            }
            Channels::Independent(powers, tokens) => {
                for (row, factor) in input.chunks(columns).zip(&factors) {
                    powers
                        .iter_mut()
                        .zip(row)
                        .for_each(|(power, value)| *power += (value * factor).powi(2));
                }
                *tokens += factors.len();
            }
        }
        Ok(())
    }

    fn into_guide(self) -> Result<Guide> {
        let (loader, cpu, mut guide) = (self.loader, self.loader.cpu, Guide::default());
        for (index, fold) in self.folds.iter().enumerate() {
            guide.folds.push(match self.inputs.get(&index) {
                Some(Channels::Correlated(moments)) => {
                    fold.choose(loader, &Feedback::new(cpu, moments, None)?.column_costs(), 1.0)?
                }
                Some(Channels::Independent(powers, tokens)) => fold.choose(
                    loader,
                    powers,
                    *tokens as f32 / (*tokens as f32 + DOUBTFUL_TOKENS),
                )?,
                None => fold.choose(loader, &[], 0.0)?,
            });
        }
        for (key, outputs) in self.outputs {
            let mut importance = Importance {
                rows: vec![1.0; outputs.row_sizes.len()],
                tokens: outputs.costs,
                covariance: vec![],
            };
            if let Some(mut covariance) = outputs.covariance {
                let across = feedback_across(
                    cpu,
                    &covariance.to_triangle(),
                    &importance.rows,
                    covariance.tokens(),
                )?;
                if across.remaining_loss(cpu, &outputs.held_out)? < MAX_REMAINING_LOSS {
                    add_gradients(cpu, &mut covariance, &outputs.held_out)?;
                    importance.covariance =
                        covariance.to_triangle().into_iter().map(bf16::from_f32).collect();
                    let matrix = loader.spec.products[key[0]].matrices[key[1]];
                    for (fold, factors) in self.folds.iter().zip(&guide.folds) {
                        fold.scale_gradients(factors, matrix, &mut importance.rows);
                    }
                }
            }
            guide.matrices.insert(key, importance);
        }
        Ok(guide)
    }
}

/// Each token is divided by the factor that its input is multiplied with, so it counts once in all.
fn add_gradients(cpu: &Cpu, covariance: &mut Moments, gradients: &[f32]) -> Result<()> {
    let inverse = |power: f32| if power.is_normal() { token_factor(power).recip() } else { 0.0 };
    let factors = Vec::from_iter(powers(gradients, covariance.columns()).into_iter().map(inverse));
    covariance.add_weighted(cpu, gradients, &factors).map_err(explain)
}

/// Each row's sum of squares.
fn powers(matrix: &[f32], width: usize) -> Vec<f32> {
    matrix.chunks(width).map(|row| dot(row, row) as f32).collect()
}

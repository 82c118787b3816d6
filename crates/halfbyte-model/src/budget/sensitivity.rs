//! What each unit costs in KL under each of its options.
//!
//! A unit is rounded as it will be, under error feedback if the output is calibrated. Its errors are
//! then added to an otherwise unchanged model, whose predictions show what they cost. KL grows with
//! the errors' square, so the options follow from their own errors on some of the unit's rows.

use super::units::Unit;
use crate::architecture::{MatrixRef, WeightId};
use crate::calibration::calibrate;
use crate::checkpoint::{Quantized, Values};
use crate::decoder::{Loader, Model, Place, Probe};
use crate::observer::Task;
use crate::plan::{Decision, Plan, Target};
use crate::{Encoding, Format, Recipe, Result, Scheme};
use halfbyte::format::{BlockSize, Levels, Matrix, Packed, Range};
use halfbyte::linear::Linear;
use halfbyte::{Cpu, ScaleRule};
use std::collections::BTreeMap;

/// One layer's errors would drown in those of the activations' rounding, so they are enlarged.
const LAYER_GAIN: f32 = 4.0;
/// A table's errors are large enough as they are.
const TABLE_GAIN: f32 = 1.0;
const PROBE_WINDOWS: usize = 4;
const PROBE_TOKENS: usize = 96;
/// The least share of a measured KL that is put down to the unit.
const LEAST_SHARE: f64 = 0.1;
const SAMPLE_ROWS: usize = 64;

/// Plain integers in blocks of 32 suit any width, and are quick to encode.
fn integers(bits: u32) -> Encoding {
    Encoding { scheme: Scheme::absmax(Levels::Int(bits), 32), rule: ScaleRule::Max, clip: None }
}

pub(super) fn measure(
    loader: Loader,
    units: &[Unit],
    windows: &[Vec<u32>],
    calibrates: bool,
) -> Result<Vec<Vec<f64>>> {
    let (cpu, inventory) = (loader.cpu, loader.plan.inventory);
    let recipe = Recipe {
        format: Some(Format::Blockwise(Levels::Int(4))),
        block_size: Some(BlockSize::Values(32)),
        range: Some(Range::Absmax),
        scale: Some(ScaleRule::Max),
        ..Recipe::default()
    };
    let recipe = recipe.for_tables_too(inventory.items.iter().map(|item| &item.weight));
    let trial = Plan::new(inventory, &recipe, Target::Decoder, "the model")?;
    let trial = Loader { plan: &trial, ..loader };

    // The probe's tokens are kept apart from those that steer the rounding, where there are enough.
    let probed = windows.iter().rev().take(PROBE_WINDOWS);
    let probed = probed.map(|window| window[..window.len().min(PROBE_TOKENS)].to_vec());
    let model = loader.load_stand_in()?;
    let probe = Probe::new(cpu, &model, probed.collect())?;
    let mut meter = Meter::new(trial, units, model, probe);
    let name = "measuring sensitivity".to_owned();
    if calibrates {
        let windows = &windows[..windows.len().div_ceil(2)];
        // The calibration proper makes the same remarks.
        let observer = &crate::observer::OnlyProgress(loader.observer);
        let consumer = &mut |matrix, quantized: &Quantized| meter.add(matrix, &quantized.packed);
        calibrate(Loader { observer, ..trial }, windows, name, Some(consumer))?;
    } else {
        let matrices = loader.spec.products.iter().flat_map(|product| &product.matrices);
        let mut task = Task::start(loader.observer, name, matrices.clone().count() as u64);
        for &matrix in matrices {
            if let Some(quantized) = trial.plan.matrix(cpu, matrix.weight, matrix.member, None)? {
                meter.add(matrix, &quantized.packed)?;
            }
            task.advance(1);
        }
    }
    meter.add_tables()?;

    // A unit that the decoder does not run counts as an average one.
    let sizes = Vec::from_iter(units.iter().map(|unit| weight_count(loader.plan, unit)));
    let measured =
        sizes.iter().zip(&meter.divergences).filter_map(|(size, kl)| Some(((*kl)?, size)));
    let (kl, size) = measured.fold((0.0, 0.0), |sums, (kl, size)| (sums.0 + kl, sums.1 + size));
    let average = (kl / size).max(f64::MIN_POSITIVE);
    let found = meter.divergences.iter().zip(sizes).map(|(kl, size)| kl.unwrap_or(average * size));
    units.iter().zip(found).map(|(unit, kl)| costs(cpu, loader.plan, unit, kl)).collect()
}

/// Costs for which every weight matters alike.
pub(super) fn assume(cpu: &Cpu, plan: &Plan, units: &[Unit]) -> Result<Vec<Vec<f64>>> {
    units.iter().map(|unit| costs(cpu, plan, unit, weight_count(plan, unit))).collect()
}

fn weight_count(plan: &Plan, unit: &Unit) -> f64 {
    let count = |&id: &WeightId| plan.item(id).weight.shape.iter().product::<usize>() as f64;
    unit.members.iter().map(count).sum()
}

/// The cost of each option, if that of 4-bit [`integers`] is `kl`.
fn costs(cpu: &Cpu, plan: &Plan, unit: &Unit, kl: f64) -> Result<Vec<f64>> {
    let item = plan.item(unit.members[0]);
    let (rows, columns) = item.weight.matrix_shape();
    let (first, count) = (rows.saturating_sub(SAMPLE_ROWS) / 2, rows.min(SAMPLE_ROWS));
    let range = first * columns..(first + count) * columns;
    let values = match item.dense().filter(|_| !item.weight.transposed) {
        Some(tensor) => tensor.finite_values(range)?,
        None => item.values(cpu, 0)?.floats().to_f32()[range].to_vec(),
    };
    let error = |encoding: &Encoding| {
        let encoded = encoding.encode(cpu, Matrix::new(&values[..], count, columns)?, 0.0, None);
        let decoded = encoded.map_err(|error| item.tensor().blame(error))?.0.decode(cpu);
        let misses = decoded.iter().zip(&values).map(|(a, b)| f64::from(a - b).powi(2));
        Result::Ok(misses.sum::<f64>())
    };
    let unit_error = error(&integers(4))?.max(f64::MIN_POSITIVE);
    let cost = |decision: &Decision| match decision {
        Decision::Encode(encoding) => Ok(kl * (error(encoding)? / unit_error)),
        Decision::Keep(_) | Decision::CopyCodes => Ok(0.0),
    };
    unit.options.iter().map(|option| cost(&option.decision)).collect()
}

/// Gathers each unit's rounded matrices, and measures it once it has them all.
struct Meter<'a> {
    trial: Loader<'a>,
    model: Model,
    probe: Probe,
    /// The unit of each weight, and the matrices that each unit still lacks.
    units: BTreeMap<WeightId, usize>,
    lacking: Vec<usize>,
    places: BTreeMap<(WeightId, usize), Place>,
    gathered: BTreeMap<usize, Vec<Change>>,
    /// The latest layer, and the KL that any change there brings by moving later roundings.
    floor: Option<(usize, f64)>,
    divergences: Vec<Option<f64>>,
}

/// Rounded rows of a matrix.
struct Change {
    place: Place,
    matrix: MatrixRef,
    /// Absent if they are all of its rows.
    rows: Option<std::ops::Range<usize>>,
    rounded: Packed,
}

impl<'a> Meter<'a> {
    fn new(trial: Loader<'a>, units: &[Unit], model: Model, probe: Probe) -> Self {
        let members = units.iter().enumerate();
        let members =
            members.flat_map(|(index, unit)| unit.members.iter().map(move |&id| (id, index)));
        let unit_of = BTreeMap::from_iter(members);
        let (mut lacking, mut places) = (vec![0; units.len()], BTreeMap::new());
        for (product, described) in trial.spec.products.iter().enumerate() {
            for (index, matrix) in described.matrices.iter().enumerate() {
                places.insert((matrix.weight, matrix.member), Place::Product { product, index });
                unit_of.get(&matrix.weight).inspect(|&&unit| lacking[unit] += 1);
            }
        }
        Self {
            trial,
            model,
            probe,
            units: unit_of,
            lacking,
            places,
            gathered: BTreeMap::new(),
            floor: None,
            divergences: vec![None; units.len()],
        }
    }

    fn add(&mut self, matrix: MatrixRef, rounded: &Packed) -> Result<()> {
        let Some(&unit) = self.units.get(&matrix.weight) else { return Ok(()) };
        let place = self.places[&(matrix.weight, matrix.member)];
        let change = Change { place, matrix, rows: None, rounded: rounded.clone() };
        self.gathered.entry(unit).or_default().push(change);
        self.lacking[unit] -= 1;
        if self.lacking[unit] == 0 {
            let changes = self.gathered.remove(&unit).unwrap_or_default();
            self.measure(unit, &changes, LAYER_GAIN)?;
        }
        Ok(())
    }

    fn add_tables(&mut self) -> Result<()> {
        for (table, slabs) in self.model.slabs() {
            let Some(&unit) = self.units.get(&table) else { continue };
            let mut changes = Vec::new();
            for (slab, rows) in slabs.into_iter().enumerate() {
                let (_, rounded) = self.trial.plan.slab(self.trial.cpu, table, rows.clone())?;
                let matrix = MatrixRef { weight: table, member: 0, bias: None };
                let (place, rows) = (Place::Slab { table, slab }, Some(rows));
                changes.extend(rounded.map(|rounded| Change { place, matrix, rows, rounded }));
            }
            self.measure(unit, &changes, TABLE_GAIN)?;
        }
        Ok(())
    }

    fn measure(&mut self, unit: usize, changes: &[Change], gain: f32) -> Result<()> {
        let layers = changes.iter().map(|change| self.probe.layer_of(change.place));
        let Some(layer) = layers.min() else { return Ok(()) };
        self.probe.start_at(self.trial.cpu, &self.model, layer)?;
        let floor = match self.floor.filter(|&(known, _)| known == layer) {
            Some((_, floor)) => floor,
            None => self.divergence(changes, 0.0)?,
        };
        self.floor = Some((layer, floor));
        let kl = self.divergence(changes, gain)?;
        let own = (kl - floor).max(LEAST_SHARE * kl).max(f64::MIN_POSITIVE);
        self.divergences[unit] = Some(own / f64::from(gain * gain));
        Ok(())
    }

    /// The KL while the model has `gain` times the errors of `changes`.
    fn divergence(&mut self, changes: &[Change], gain: f32) -> Result<f64> {
        let mut originals = Vec::new();
        for change in changes {
            let disturbed = self.disturb(change, gain)?;
            originals.push(std::mem::replace(self.model.linear_mut(change.place), disturbed));
        }
        let kl = self.probe.divergence(self.trial.cpu, &self.model);
        for (change, original) in changes.iter().zip(originals) {
            *self.model.linear_mut(change.place) = original;
        }
        kl
    }

    fn disturb(&mut self, change: &Change, gain: f32) -> Result<Linear> {
        let (cpu, item) = (self.trial.cpu, self.trial.plan.item(change.matrix.weight));
        let (rows, columns) = change.rounded.shape();
        let exact: Values = match &change.rows {
            Some(rows) => item.tensor().values(rows.start * columns..rows.end * columns)?,
            None => item.values(cpu, change.matrix.member)?,
        };
        let mut values = vec![0.0; rows * columns];
        self.model.linear_mut(change.place).read_rows(cpu, 0..rows, &mut values)?;
        let pairs = change.rounded.decode(cpu).into_iter().zip(exact.floats().to_f32());
        for (value, (rounded, exact)) in values.iter_mut().zip(pairs) {
            *value += gain * (rounded - exact);
        }
        let matrix = Matrix::new(&values[..], rows, columns)?;
        let (packed, _) = integers(8).encode(cpu, matrix, 0.0, None)?;
        self.trial.linear(change.matrix, Some(&Quantized { packed, input_scale: None }))
    }
}

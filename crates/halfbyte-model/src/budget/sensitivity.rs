//! What each unit costs in KL under each of its options.
//!
//! Each unit is rounded to four bits as it will be, under error feedback if the output is calibrated.
//! One backward pass then shows what all those errors cost. KL grows with the errors' square, so the
//! options follow from their own errors on some of the unit's rows.

use super::meter::Meter;
use super::units::Unit;
use crate::architecture::{MatrixRef, WeightId};
use crate::calibration::Calibrator;
use crate::checkpoint::Quantized;
use crate::decoder::{Loader, Objective, Replay};
use crate::observer::{OnlyProgress, Task};
use crate::plan::{Decision, Plan, Target};
use crate::work::Work;
use crate::{Effort, Encoding, Format, Recipe, Result, Scheme};
use halfbyte::format::{BlockSize, Levels, Matrix, Range};
use halfbyte::linear::Linear;
use halfbyte::{Cpu, ScaleRule};
use std::collections::BTreeMap;

/// The backward pass takes windows from the sample's end until it has so many tokens.
const MEASURED_TOKENS: usize = 2048;
const SAMPLE_ROWS: usize = 64;

/// Plain integers in blocks of 32 suit any width, and are quick to encode.
fn integers(bits: u32) -> Encoding {
    Encoding { scheme: Scheme::absmax(Levels::Int(bits), 32), rule: ScaleRule::Max, clip: None }
}

pub(super) fn measure(
    loader: Loader,
    units: &[Unit],
    (calibrator, calibrates): (&Calibrator, bool),
    work: &Work,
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

    let mut rounded = BTreeMap::new();
    if calibrates {
        // The calibration proper makes the same remarks.
        let observer = &OnlyProgress(loader.observer);
        let paging = &work.paging(cpu)?;
        let consumer = &mut |matrix: MatrixRef, quantized: &Quantized| {
            let linear = Linear::from_packed(paging, &quantized.packed)?;
            rounded.insert((matrix.weight, matrix.member), linear);
            Ok(())
        };
        calibrator.try_out(Loader { observer, ..trial }, "trying four bits".into(), consumer)?;
    }
    let are_rows_coupled = calibrator.effort == Effort::High;
    let meter = Meter {
        trial,
        rounded,
        are_rows_coupled,
        table_errors: BTreeMap::new(),
        sums: BTreeMap::new(),
    };
    let by_weight = divergences(loader, meter, &calibrator.windows, work)?;
    let of_unit = |unit: &Unit| {
        unit.members.iter().filter_map(|id| by_weight.get(id).copied()).reduce(|a, b| a + b)
    };
    let divergences = Vec::from_iter(units.iter().map(of_unit));

    // A unit that the decoder does not run counts as an average one.
    let sizes = Vec::from_iter(units.iter().map(|unit| weight_count(loader.plan, unit)));
    let measured = sizes.iter().zip(&divergences).filter_map(|(size, kl)| Some(((*kl)?, size)));
    let (kl, size) = measured.fold((0.0, 0.0), |sums, (kl, size)| (sums.0 + kl, sums.1 + size));
    let average = (kl / size).max(f64::MIN_POSITIVE);
    let found = divergences.iter().zip(sizes).map(|(kl, size)| kl.unwrap_or(average * size));
    units.iter().zip(found).map(|(unit, kl)| costs(cpu, loader.plan, unit, kl)).collect()
}

/// The KL of each weight's errors. The windows at the end steered no rounding, if there are several.
fn divergences(
    loader: Loader,
    mut meter: Meter,
    windows: &[Vec<u32>],
    work: &Work,
) -> Result<BTreeMap<WeightId, f64>> {
    let unused = if meter.rounded.is_empty() {
        windows
    } else {
        &windows[windows.len().div_ceil(2).min(windows.len() - 1)..]
    };
    let count_tokens = |windows: &[Vec<u32>]| windows.iter().map(Vec::len).sum::<usize>();
    let mut ends = (0..unused.len()).rev().map(|first| &unused[first..]);
    let windows = ends.find(|end| count_tokens(end) >= MEASURED_TOKENS).unwrap_or(unused);
    let layers = loader.spec.layers.len();
    let reference = loader.reference_plan()?;
    let mut task = Task::start(loader.observer, "measuring sensitivity", 4 * layers as u64);
    let mut replay =
        Replay::new(Loader { plan: &reference, ..loader }, windows, work, "sensitivity")?;
    let mut gradient = replay.forward(Objective::FisherInContext, &mut meter, &mut task)?;
    for layer in (0..layers).rev() {
        replay.back_through(layer, &mut gradient, &mut meter)?;
        task.advance(3);
    }
    replay.finish(gradient, &mut meter)?;
    let tokens = count_tokens(windows) as f64;
    Ok(meter
        .sums
        .into_iter()
        .map(|(id, sum)| (id, (sum / (2.0 * tokens)).max(f64::MIN_POSITIVE)))
        .collect())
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
    let first = rows.saturating_sub(SAMPLE_ROWS) / 2;
    let count = rows.min(SAMPLE_ROWS);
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

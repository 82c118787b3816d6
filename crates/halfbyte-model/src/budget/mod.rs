//! Chooses the mix of formats that loses least within a size.

mod knapsack;
mod meter;
mod sensitivity;
mod units;

use crate::calibration::Calibrator;
use crate::checkpoint::Inventory;
use crate::decoder::Loader;
use crate::export::{Budget, Export};
use crate::plan::{Plan, Target};
use crate::work::Work;
use crate::{Error, Format, Layout, Output, Recipe, Result, Source};
use halfbyte::Cpu;
use knapsack::Choice;
use units::Unit;

/// The share of a budget that may go unused without a note.
const SLACK: f64 = 0.015;

/// The mixes that a layout holds for a model, and the size that they must keep to.
pub(crate) struct Allocator<'a> {
    /// The source without its observer, since trying a mix is no news.
    source: Source,
    output: &'a Output,
    recipe: &'a Recipe,
    budget: Budget,
    /// Any plan will do here. Its decisions are replaced.
    template: Plan<'a>,
    units: Vec<Unit>,
}

/// A mix, and what it is expected to lose.
pub(crate) struct Mix<'a> {
    pub(crate) plan: Plan<'a>,
    pub(crate) kl: f64,
    /// The single format that loses least within the budget, and its KL.
    pub(crate) uniform: Option<(Format, f64)>,
}

/// Refuses what cannot go with a budget, and gives the output's layout.
pub(crate) fn check(recipe: &Recipe, budget: Budget, asked: Option<Layout>) -> Result<Layout> {
    if let Some(flag) = recipe.flag_of_one_format() {
        return Err(Error::Input(format!("{} chooses the formats, so drop {flag}", budget.flag())));
    }
    if matches!(budget, Budget::Bits(bits) if !(bits.is_finite() && bits > 0.0)) {
        return Err(Error::Input("--bits must be a number above zero".into()));
    }
    match asked.unwrap_or(Layout::Halfbyte) {
        layout @ (Layout::Halfbyte | Layout::Gguf | Layout::CompressedTensors) => Ok(layout),
        layout @ (Layout::ModelOpt | Layout::Bitsandbytes | Layout::Dense) => {
            Err(Error::Input(format!(
                "{} holds no mix of formats; drop {}, or use --layout halfbyte",
                layout.name(),
                budget.flag()
            )))
        }
    }
}

impl<'a> Allocator<'a> {
    /// Refuses a budget that no mix can meet.
    pub(crate) fn new(
        source: &Source,
        inventory: &'a Inventory,
        recipe: &'a Recipe,
        output: &'a Output,
        (budget, layout): (Budget, Layout),
    ) -> Result<Self> {
        let (template, units) = units::list(inventory, recipe, layout, source.name())?;
        let allocator = Self { source: source.silenced(), output, recipe, budget, template, units };
        let (needed, allowed) = allocator.size(&allocator.plan(&allocator.smallest()))?;
        if needed <= allowed {
            return Ok(allocator);
        }
        let least = match budget {
            Budget::Bytes(_) if needed < 10_000_000 => format!("{}KB", needed.div_ceil(1000)),
            Budget::Bytes(_) => format!("{}MB", needed.div_ceil(100_000) as f64 / 10.0),
            Budget::Bits(bits) => {
                format!("{}", (100.0 * bits * needed as f64 / allowed.max(1) as f64).ceil() / 100.0)
            }
        };
        Err(Error::Input(format!(
            "{} does not get that small in the {} layout; the least is {} {least}",
            source.name(),
            layout.name(),
            budget.flag()
        )))
    }

    pub(crate) fn template(&self) -> &Plan<'a> {
        &self.template
    }

    /// Measures the model on the calibrator's sample, and chooses. `calibrates` says whether the output will be.
    pub(crate) fn choose(
        &self,
        loader: Loader,
        (calibrator, calibrates): (&Calibrator, bool),
        work: &Work,
    ) -> Result<Mix<'a>> {
        let costs = work.recall("costs", || {
            sensitivity::measure(loader, &self.units, (calibrator, calibrates), work)
        })?;
        let mix = self.choose_by(&costs)?;
        // The room for weights depends on the other files too, which may change between runs.
        let chosen = vec![format!("{:?}", mix.plan.decisions).into_bytes()];
        if work.recall("mix", || Ok(chosen.clone()))? != chosen {
            return Err(work.for_another_job());
        }
        let (size, allowed) = self.size(&mix.plan)?;
        if (size as f64) < (1.0 - SLACK) * allowed as f64 {
            let unused = 100.0 * (1.0 - size as f64 / allowed as f64);
            let flag = self.budget.flag();
            loader
                .observer
                .notice(&format!("no wider format fits the last {unused:.1}% of {flag}"));
        }
        Ok(mix)
    }

    /// A mix of the right size, as though every weight mattered alike.
    pub(crate) fn guess(&self, cpu: &Cpu) -> Result<Plan<'a>> {
        Ok(self.choose_by(&sensitivity::assume(cpu, &self.template, &self.units)?)?.plan)
    }

    /// `costs` has the KL of each of each unit's options.
    fn choose_by(&self, costs: &[Vec<f64>]) -> Result<Mix<'a>> {
        let choices = Vec::from_iter(self.units.iter().zip(costs).map(|(unit, costs)| {
            let pairs = unit.options.iter().zip(costs);
            Vec::from_iter(pairs.map(|(option, &cost)| Choice { bytes: option.bytes, cost }))
        }));
        let total = |picks: &[usize]| knapsack::total(&choices, picks);
        let smallest = self.smallest();
        let (size, allowed) = self.size(&self.plan(&smallest))?;
        let mut room = total(&smallest).bytes + (allowed - size);
        // Headers and configs grow a little with the mix.
        let picks = loop {
            let picks = knapsack::solve(&choices, room);
            match self.size(&self.plan(&picks))?.0.checked_sub(allowed) {
                None | Some(0) => break picks,
                _ if total(&picks).bytes == total(&smallest).bytes => break smallest,
                Some(excess) => room = total(&picks).bytes.saturating_sub(excess),
            }
        };
        let uniform = (0..self.units.first().map_or(0, |unit| unit.under.len()))
            .map(|format| Vec::from_iter(self.units.iter().map(|unit| unit.under[format])))
            .filter(|uniform| total(uniform).bytes <= room)
            .min_by(|a, b| total(a).cost.total_cmp(&total(b).cost))
            .map(|uniform| (self.plan(&uniform).format, total(&uniform).cost));
        Ok(Mix { plan: self.plan(&picks), kl: total(&picks).cost, uniform })
    }

    fn smallest(&self) -> Vec<usize> {
        let least = |unit: &Unit| (0..unit.options.len()).min_by_key(|&i| unit.options[i].bytes);
        self.units.iter().filter_map(least).collect()
    }

    fn plan(&self, picks: &[usize]) -> Plan<'a> {
        let mut decisions = self.template.decisions.clone();
        for (unit, &pick) in self.units.iter().zip(picks) {
            for &member in &unit.members {
                decisions[member] = unit.options[pick].decision.clone();
            }
        }
        self.template.with_decisions(decisions)
    }

    /// The bytes of a plan that count toward the budget, and the bytes that are allowed.
    fn size(&self, plan: &Plan) -> Result<(u64, u64)> {
        debug_assert!(matches!(plan.target, Target::File(_)));
        let scheme = plan.main_scheme(self.source.name())?;
        let export = Export::start(&self.source, self.output, plan, scheme, Some(self.recipe))?;
        let report = export.preview();
        Ok(match self.budget {
            Budget::Bytes(bytes) => (report.file_bytes, bytes),
            Budget::Bits(bits) => (report.bytes_after, (bits * report.weights as f64 / 8.0) as u64),
        })
    }
}

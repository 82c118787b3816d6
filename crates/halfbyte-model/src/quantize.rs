//! Writes a quantized checkpoint, one tensor at a time.

use crate::architecture::MatrixRef;
use crate::architecture::guess::is_quantized_part;
use crate::budget::{self, Allocator, Mix};
use crate::calibration::{Calibrator, Sample};
use crate::checkpoint::{Inventory, Quantized, Survey};
use crate::decoder::Loader;
use crate::estimate::{self, Estimate};
use crate::export::{Budget, Export, check_family, check_scheme, fits, objection};
use crate::judge::Judge;
use crate::observer::Task;
use crate::plan::{Plan, Target};
use crate::work::Work;
use crate::{Effort, Error, Layout, Output, Recipe, Report, Result, Scheme, Source, fingerprint};
use halfbyte::Cpu;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

/// Quantizes the Linear layers of any model and writes it with its config and tokenizer.
///
/// Memory holds one tensor at a time, or one block and the sample's activations when calibrating.
/// Choosing a mix for [`Output::budget`] holds the model in four bits too. The output appears whole
/// or not at all.
///
/// ```no_run
/// # use halfbyte_model::{Output, Recipe, quantize};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// let report = quantize(&cpu, &source, &Recipe::default(), &Output::new("small-model"))?;
/// report.skipped.iter().for_each(|(name, why)| println!("{name}: {why}"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn quantize(cpu: &Cpu, source: &Source, recipe: &Recipe, output: &Output) -> Result<Report> {
    let already_quantized = || {
        let model = source.name();
        Err(Error::Input(format!("{model} is already quantized; start from the original model")))
    };
    if !source.is_original() {
        return already_quantized();
    }
    let asked = output.asked_layout()?;
    let budget =
        output.budget.map(|budget| Result::Ok((budget, budget::check(recipe, budget, asked)?)));
    let budget = budget.transpose()?;
    let scheme = recipe.encoding()?.scheme();
    if budget.is_none() {
        check_scheme(asked.unwrap_or(Layout::usual(scheme)), scheme)?;
    }
    if asked == Some(Layout::Gguf) {
        check_family(source)?;
    }
    if output.resume && recipe.calibration.is_none() {
        return Err(Error::Input("--resume needs --calibrate or --self-calibrate; drop it".into()));
    }
    let path = output.resolve(source)?;
    let judge = output.evaluate.as_ref().map(|text| Judge::new(source, text)).transpose()?;
    let sample = match (Sample::read(source, recipe)?, budget) {
        (None, Some((budget, _))) => {
            Some(Sample::short(source, &format!("{} takes", budget.flag()))?)
        }
        (sample, _) => sample,
    };
    let survey = Survey::new(source, asked == Some(Layout::Gguf) || sample.is_some())?;
    if survey.inventory.dense().any(|(weight, _)| is_quantized_part(&weight.name)) {
        return already_quantized();
    }
    let inventory = survey.into_result(&*source.observer)?;
    if !source.is_quantized() {
        inventory.warn_if_near_grid(&*source.observer)?;
    }
    let job = Job { cpu, source, recipe, output, path, judge };
    match (budget, sample) {
        (Some(budget), Some(sample)) => job.write_mix(&inventory, budget, sample),
        (_, sample) => {
            job.write_uniform(&plan(source, &inventory, recipe, scheme, asked)?, scheme, sample)
        }
    }
}

struct Job<'a> {
    cpu: &'a Cpu,
    source: &'a Source,
    recipe: &'a Recipe,
    output: &'a Output,
    /// Where the output really goes.
    path: PathBuf,
    judge: Option<Judge>,
}

impl Job<'_> {
    fn write_uniform(&self, plan: &Plan, scheme: Scheme, sample: Option<Sample>) -> Result<Report> {
        let start = || Export::start(self.source, self.output, plan, scheme, Some(self.recipe));
        if self.output.dry_run {
            let report = start()?.preview();
            let Some(sample) = sample.filter(|_| self.recipe.calibration.is_some()) else {
                return Ok(report);
            };
            let Estimate { seconds, memory } = estimate::calibration(
                self.cpu,
                plan,
                (self.recipe, &sample),
                self.output.budget.is_some(),
            )?;
            return Ok(Report {
                estimated_seconds: Some(seconds),
                estimated_memory: Some(memory),
                ..report
            });
        }
        let work =
            sample.as_ref().map(|sample| self.open_work(plan.inventory, sample)).transpose()?;
        let mut export = start()?;
        // These go first, so that a damaged one is found before the long work. But high effort
        // changes some of them.
        let folds = self.recipe.effort() == Effort::High;
        if !folds {
            self.put_unquantized(&mut export, plan)?;
        }
        let Some((sample, work)) = sample.zip(work) else { return self.finish(export, plan, None) };
        let loader = self.loader(plan);
        let calibrator =
            Calibrator::new(loader, sample.windows(loader, &work)?, self.recipe.effort(), &work)?;
        if folds {
            self.put_unquantized(&mut export, plan)?;
        }
        let report = self.finish(export, plan, Some(&calibrator))?;
        work.finish();
        Ok(report)
    }

    fn write_mix(
        &self,
        inventory: &Inventory,
        budget: (Budget, Layout),
        sample: Sample,
    ) -> Result<Report> {
        let &Self { cpu, source, recipe, output, .. } = self;
        let model = source.name();
        let observer = &*source.observer;
        let allocator = Allocator::new(source, inventory, recipe, output, budget)?;
        if output.dry_run {
            observer
                .notice("a dry run measures nothing, so the real mix will differ from this one");
            let plan = allocator.guess(cpu)?;
            return self.write_uniform(&plan, plan.main_scheme(model)?, Some(sample));
        }
        let loader = self.loader(allocator.template());
        let work = self.open_work(inventory, &sample)?;
        let calibrator =
            Calibrator::new(loader, sample.windows(loader, &work)?, recipe.effort(), &work)?;
        let calibrates = recipe.calibration.is_some();
        let Mix { plan, kl, uniform } =
            allocator.choose(loader, (&calibrator, calibrates), &work)?;
        plan.announce(observer, model)?;
        let mut export =
            Export::start(source, output, &plan, plan.main_scheme(model)?, Some(recipe))?;
        self.put_unquantized(&mut export, &plan)?;
        let report = self.finish(export, &plan, calibrates.then_some(&calibrator))?;
        work.finish();
        Ok(Report { estimated_kl: Some(kl), uniform, ..report })
    }

    fn loader<'l>(&'l self, plan: &'l Plan) -> Loader<'l> {
        let spec = plan.inventory.spec.as_ref().expect("the family is known");
        Loader { cpu: self.cpu, plan, spec, observer: &*self.source.observer }
    }

    fn open_work(&self, inventory: &Inventory, sample: &Sample) -> Result<Work> {
        if !self.output.resume {
            return Ok(Work::temporary(&self.path));
        }
        let job = fingerprint::of_job(
            self.cpu,
            (self.source, inventory),
            (self.recipe, sample),
            self.output,
        )?;
        Work::resume(&self.path, &job, &*self.source.observer)
    }

    fn put_unquantized(&self, export: &mut Export, plan: &Plan) -> Result<()> {
        let mut kept = (0..plan.decisions.len()).filter(|&id| plan.scheme(id).is_none());
        kept.try_for_each(|id| export.put_item(self.cpu, id, None))
    }

    /// Writes what is quantized, and moves the output into place.
    fn finish(
        &self,
        mut export: Export,
        plan: &Plan,
        calibrator: Option<&Calibrator>,
    ) -> Result<Report> {
        let (&Self { cpu, source, .. }, observer) = (self, &*self.source.observer);
        let mut pending = BTreeSet::from_iter(plan.quantized());
        let mut input_scales = BTreeMap::new();
        if let Some(calibrator) = calibrator {
            let consumer = &mut |matrix: MatrixRef, quantized: &Quantized| {
                pending.remove(&matrix.weight);
                input_scales.insert(&plan.item(matrix.weight).weight.group, quantized.input_scale);
                export.put_matrix(cpu, matrix.weight, matrix.member, quantized)
            };
            calibrator.calibrate(self.loader(plan), "calibrating".into(), Some(consumer))?;
        }
        let total = pending.iter().map(|&id| plan.item(id).bytes() as u64).sum();
        let mut task = (total > 0).then(|| Task::start(observer, "quantizing", total));
        for id in pending {
            let item = plan.item(id);
            let input_scale = input_scales.get(&item.weight.group).copied().flatten();
            export.put_item(cpu, id, input_scale.filter(|_| plan.gets_input_scale(id)))?;
            task.iter_mut().for_each(|task| task.advance(item.bytes()));
        }
        // A failure to measure the output is no reason to lose it.
        export.finish(|path| {
            let measured = self.judge.as_ref()?.measure(cpu, source, path);
            measured.inspect_err(|why| observer.notice(&format!("not evaluating: {why}"))).ok()
        })
    }
}

/// Unless a layout was asked for, the scheme's usual one gives way where it would fail the model.
fn plan<'a>(
    source: &Source,
    inventory: &'a Inventory,
    recipe: &Recipe,
    scheme: Scheme,
    asked: Option<Layout>,
) -> Result<Plan<'a>> {
    let plan_for = |layout| Plan::new(inventory, recipe, Target::File(layout), source.name());
    let layout = asked.unwrap_or(Layout::usual(scheme));
    let mut plan = plan_for(layout)?;
    if let Some(why) = objection(&plan).filter(|_| asked.is_none()) {
        source.observer.notice(&format!("{why}, so the output has the halfbyte layout"));
        plan = plan_for(Layout::Halfbyte)?;
    }
    plan.announce(&*source.observer, source.name())?;
    let gave_way = asked.is_none() && plan.target.layout() == Layout::Halfbyte;
    if gave_way
        && Layout::CompressedTensors.holds(scheme)
        && fits(&plan_for(Layout::CompressedTensors)?)
    {
        source.observer.notice("for vLLM and its like, add --layout compressed-tensors");
    }
    Ok(plan)
}

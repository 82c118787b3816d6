//! From a source and a recipe to a model that is ready to run.

use crate::architecture::Spec;
use crate::architecture::guess::{is_cache_scale, is_derived_buffer};
use crate::calibration::{Calibrator, Sample};
use crate::checkpoint::{Inventory, Storage};
use crate::decoder::Loader;
use crate::observer::summarize;
use crate::plan::{Plan, Target};
use crate::work::Work;
use crate::{Format, Model, Recipe, Result, Source};
use halfbyte::Cpu;
use std::collections::BTreeSet;

impl Model {
    /// Loads a model of a known family, or the text model inside it. An unquantized one is
    /// quantized as [`quantize`](crate::quantize) would, unless the recipe's format is
    /// [`Format::None`].
    pub fn load(cpu: &Cpu, source: &Source, recipe: &Recipe) -> Result<Self> {
        // All that can be refused without the weights is refused before they are downloaded.
        Spec::new(&source.config, &BTreeSet::new())?;
        let storage = Storage::of(source)?.filter(|_| !source.is_original());
        let stored_format = storage.map(|storage| storage.scheme.format());
        match stored_format {
            Some(format) => recipe.check_stored(source.name(), format)?,
            None => recipe.check()?,
        }
        let sample = Sample::read(source, recipe)?;

        let (inventory, spec) = Inventory::open_described(source)?;
        let plan = match stored_format {
            Some(format) => Plan::for_stored(&inventory, format, Target::Decoder),
            None => Plan::new(&inventory, recipe, Target::Decoder, source.name())?,
        };
        plan.announce(&*source.observer, source.name())?;
        announce_unused(source, &inventory);
        let loader = Loader { cpu, plan: &plan, spec: &spec, observer: &*source.observer };
        let name = plan.format.name();
        let Some(sample) = sample else {
            let quantizes = stored_format.is_none() && plan.format != Format::None;
            return loader.load(if quantizes {
                format!("loading as {name}")
            } else {
                "loading".into()
            });
        };
        let work = Work::in_temporary_folder();
        let calibrator =
            Calibrator::new(loader, sample.windows(loader, &work)?, recipe.effort(), &work)?;
        let mut model = calibrator.calibrate(loader, format!("calibrating {name}"), None)?;
        loader.load_tables(&mut model)?;
        Ok(model)
    }
}

fn announce_unused(source: &Source, inventory: &Inventory) {
    let names = inventory.extras().iter().map(|item| &item.weight.name);
    let (scales, others): (Vec<_>, Vec<_>) = names.partition(|name| is_cache_scale(name));
    if !scales.is_empty() {
        source.observer.notice("not using the checkpoint's cache scales; --kv sets the cache");
    }
    let others = others.into_iter().filter(|name| !is_derived_buffer(name));
    let remarks = others.map(|name| (name.clone(), "the text model does not read it".into()));
    summarize(&*source.observer, "not using ", remarks);
}

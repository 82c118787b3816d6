//! Moves quantized weights to another layout, with the same codes.

use crate::architecture::guess::is_cache_scale;
use crate::checkpoint::{Inventory, MarlinFloors, Storage, Survey};
use crate::export::{Export, check_family};
use crate::observer::Task;
use crate::plan::{Plan, Target};
use crate::{Error, Layout, Output, Report, Result, Source};
use halfbyte::Cpu;

/// Writes a quantized model in the layout that `output` asks for, or says why that would change it.
/// For serving engines, NVFP4 blocks whose scales they would read as zero are rounded again.
///
/// Memory holds one tensor at a time. The output appears whole or not at all.
///
/// ```
/// # use halfbyte_model::{Layout, Output, convert};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/compressed-tensors-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let folder = tempfile::tempdir()?;
/// let mut output = Output::new(folder.path().join("for-tensorrt"));
/// output.layout = Some(Layout::ModelOpt);
/// assert_eq!(convert(&cpu, &source, &output)?.layout, Layout::ModelOpt);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn convert(cpu: &Cpu, source: &Source, output: &Output) -> Result<Report> {
    let model = source.name();
    let storage = Storage::of(source)?.ok_or_else(|| {
        let state = if source.is_quantized() { "is in FP8" } else { "is not quantized" };
        Error::Input(format!("{model} {state}; use `halfbyte quantize`"))
    })?;
    if output.budget.is_some() || output.evaluate.is_some() {
        return Err(Error::Input(
            "a conversion keeps the codes, so drop --size, --bits and --evaluate".into(),
        ));
    }
    let layout = output.asked_layout()?.ok_or_else(|| Error::Input("give a --layout".into()))?;
    if layout == Layout::Gguf {
        check_family(source)?;
    }
    output.resolve(source)?;
    let inventory = Survey::new(source, layout == Layout::Gguf)?.into_result(&*source.observer)?;
    // Some layouts leave the block size to each layer's tensors.
    let schemes = || inventory.packed().map(|(_, matrix)| matrix.header.scheme);
    let scheme = schemes().find(|scheme| scheme.format() == storage.scheme.format());
    let Some(scheme) = scheme.or(schemes().next()) else {
        return Err(Error::damaged(&inventory.path, "no tensor is quantized as the config says"));
    };
    if let Some(why) = obstacle(layout, &inventory) {
        return Err(Error::Unsupported(format!(
            "cannot convert {model} to {}: {why}",
            layout.name()
        )));
    }

    let plan = Plan::for_stored(&inventory, scheme.format(), Target::File(layout));
    plan.announce(&*source.observer, model)?;
    let mut export = Export::start(source, output, &plan, scheme, None)?;
    if output.dry_run {
        return Ok(export.preview());
    }
    let mut task = Task::start(&*source.observer, "converting", inventory.bytes);
    let floors = layout.fuses().then(|| MarlinFloors::new(&inventory));
    let mut raised = 0;
    for (id, item) in inventory.items.iter().enumerate() {
        let floor = floors.as_ref().and_then(|floors| floors.of(&item.weight));
        match floor.filter(|_| item.dense().is_none()) {
            Some(floor) => {
                for (member, stored) in item.packed().iter().enumerate() {
                    let mut matrix = stored.read()?;
                    raised += matrix.raise_scales(floor);
                    export.put_matrix(cpu, id, member, &matrix)?;
                }
            }
            None => export.put_item(cpu, id, None)?,
        }
        task.advance(item.bytes());
    }
    task.set(u64::MAX);
    if raised > 0 {
        source.observer.notice(&format!(
            "rounding {raised} blocks of tiny weights again, since vLLM's Marlin kernels would read \
             their scales as zero"
        ));
    }
    export.finish(|_| None)
}

fn obstacle(layout: Layout, inventory: &Inventory) -> Option<String> {
    let keeps_cache_scales = !matches!(layout, Layout::Dense | Layout::Gguf);
    let mut tensors = inventory.dense().map(|(_, tensor)| tensor);
    if let Some(tensor) = tensors
        .find(|tensor| tensor.is_foreign() || keeps_cache_scales && is_cache_scale(&tensor.name))
    {
        return Some(format!(
            "`{}` would lose its meaning; quantize the original instead",
            tensor.name
        ));
    }
    let unequal = layout.fuses().then(|| inventory.unequal_fused_scales().into_iter().next())??;
    Some(format!("{unequal}; quantize the original with `halfbyte quantize`"))
}

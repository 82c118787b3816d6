//! Writes a quantized checkpoint, one tensor at a time.

pub(crate) mod names;
mod plan;

pub(crate) use plan::Plan;

use crate::calibration::Sample;
use crate::checkpoint::{Checkpoint, Quantized};
use crate::decoder::{calibrate, check_consistency};
use crate::export::{Export, Manifest, check_scheme};
use crate::observer::Task;
use crate::{Error, Format, Layout, Output, Recipe, Result, Source};
use halfbyte::Cpu;

/// What [`quantize`] or [`convert`](crate::convert) did. Sizes count the tensors' data.
///
/// ```
/// # use halfbyte_model::{Layout, Output, Report, convert};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/halfbyte-v1-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let folder = tempfile::tempdir()?;
/// let mut output = Output::new(folder.path().join("decoded"));
/// output.layout = Some(Layout::Dense);
/// let report: Report = convert(&cpu, &source, &output)?;
/// assert!(report.bytes_after > report.bytes_before);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The format of the quantized layers.
    pub format: Format,
    /// The layout that was written.
    pub layout: Layout,
    /// The size of the source.
    pub bytes_before: u64,
    /// The size of the output.
    pub bytes_after: u64,
    /// The part of `bytes_before` that was quantized.
    pub bytes_quantized: u64,
    /// The number of layers that were quantized.
    pub layers: usize,
    /// The number of weights that were clipped.
    pub outliers: usize,
    /// The name of each tensor that was copied unchanged, and the reason.
    pub skipped: Vec<(String, String)>,
}

/// Quantizes the Linear layers of any model and writes it with its config and tokenizer.
///
/// Memory holds one tensor at a time, or one block and the sample's activations when calibrating.
/// The output appears whole or not at all.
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
    if source.is_quantized() {
        return already_quantized();
    }
    let (scheme, asked) = (recipe.encoding()?.scheme(), output.asked_layout()?);
    if scheme.format == Format::None {
        return Err(Error::Input(
            "--format none leaves nothing to quantize; choose another".into(),
        ));
    }
    let layout = asked.unwrap_or(Layout::usual(scheme));
    check_scheme(layout, scheme)?;
    output.resolve(source)?;
    let sample = Sample::read(source, recipe)?;
    let checkpoint = Checkpoint::open(source)?;
    if checkpoint.tensors.keys().any(|name| names::is_quantized_part(name)) {
        return already_quantized();
    }
    check_consistency(&source.config, &checkpoint, None)?;
    let plan = Plan::new(source, &checkpoint, recipe, layout)?;
    let others = plan.skipped.keys().map(|name| checkpoint.tensors[name].clone()).collect();
    let mut manifest = Manifest { layout, scheme, layers: plan.sketches(), others };
    if let Some(why) = manifest.objection(source).filter(|_| asked.is_none()) {
        source.observer.notice(&format!("{why}, so the output has the halfbyte layout"));
        manifest.layout = Layout::Halfbyte;
    }

    if asked.is_none() && layout == Layout::Halfbyte && Layout::CompressedTensors.holds(scheme) {
        source.observer.notice("for vLLM and its like, add --layout compressed-tensors");
    }

    let mut export = Export::start(source, output, &manifest)?;
    // These go first, so that a damaged one is found before the long work.
    manifest.others.iter().try_for_each(|tensor| export.put_tensor(cpu, tensor))?;
    let bytes_quantized = plan.targets.values().map(|target| target.tensor.bytes as u64).sum();
    let windows = sample.windows(cpu, source)?;
    if windows.is_empty() {
        let mut task = Task::start(&*source.observer, "quantizing", bytes_quantized);
        for (name, target) in &plan.targets {
            let weights = Quantized { packed: plan.encode(cpu, name, None)?, input_scale: None };
            export.put_layer(cpu, target.tensor.module(), &weights)?;
            task.advance(target.tensor.bytes);
        }
    } else {
        calibrate(cpu, source, &plan, &windows, &mut |module, own| {
            export.put_layer(cpu, module, own)
        })?;
    }
    Ok(Report {
        format: scheme.format,
        layout: manifest.layout,
        bytes_before: checkpoint.bytes(),
        bytes_after: export.finish()?,
        bytes_quantized,
        layers: plan.targets.len(),
        outliers: plan.outliers.get(),
        skipped: plan.skipped.into_iter().map(|(name, why)| (name, why.to_string())).collect(),
    })
}

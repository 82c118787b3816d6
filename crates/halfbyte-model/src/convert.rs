//! Moves quantized weights to another layout, with the same codes.

use crate::checkpoint::{Checkpoint, Contents, Storage, Stored, Tensor, unequal_fused_scales};
use crate::decoder::{check_consistency, linear_shapes};
use crate::export::{Export, Manifest};
use crate::observer::{Task, summarize};
use crate::quantize::names::{is_cache_scale, is_foreign};
use crate::{Error, Layout, Output, Report, Result, Source};
use halfbyte::Cpu;

/// Writes a quantized model in the layout that `output` asks for, or says why that would change it.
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
    let storage = Storage::from_config(&source.config)?.ok_or_else(|| {
        Error::Input(format!("{model} is not quantized; use `halfbyte quantize`"))
    })?;
    let layout = output.asked_layout()?.ok_or_else(|| Error::Input("give a --layout".into()))?;
    output.resolve(source)?;
    let checkpoint = Checkpoint::open(source)?;
    check_consistency(&source.config, &checkpoint, Some(storage))?;
    let mut contents =
        Contents::sort(&checkpoint, Some(storage), &linear_shapes(source, &checkpoint));
    let layers = contents.layers.into_iter().collect::<Result<Vec<_>>>()?;
    let Some(scheme) = layers.first().map(|layer| layer.storage.scheme) else {
        return Err(Error::damaged(&checkpoint.path, "no tensor is quantized as the config says"));
    };
    if matches!(layout, Layout::Dense | Layout::Gguf) {
        let scales = contents.others.extract_if(.., |tensor| is_cache_scale(&tensor.name));
        let remark = |tensor: Tensor| (tensor.name, "this layout has no cache scales".into());
        summarize(&*source.observer, "leaving out ", scales.map(remark));
    }
    let stacks = contents.has_stacks.then(|| {
        "its experts are stacked; quantize the original with `halfbyte quantize`".to_owned()
    });
    if let Some(why) = stacks.or_else(|| obstacle(layout, &layers, &contents.others)) {
        return Err(Error::Unsupported(format!(
            "cannot convert {model} to {}: {why}",
            layout.name()
        )));
    }

    let sketches = layers.iter().map(|layer| layer.sketch.clone()).collect();
    let manifest = Manifest { layout, scheme, layers: sketches, others: contents.others };
    let mut export = Export::start(source, output, &manifest)?;
    let mut task = Task::start(&*source.observer, "converting", checkpoint.bytes());
    for layer in &layers {
        export.put_layer(cpu, &layer.sketch.module, &layer.read()?)?;
        task.advance(layer.bytes());
    }
    for tensor in &manifest.others {
        export.put_tensor(cpu, tensor)?;
        task.advance(tensor.bytes);
    }
    Ok(Report {
        format: scheme.format,
        layout,
        bytes_before: checkpoint.bytes(),
        bytes_after: export.finish()?,
        bytes_quantized: layers.iter().map(|layer| layer.bytes() as u64).sum(),
        layers: layers.len(),
        outliers: 0,
        skipped: vec![],
    })
}

fn obstacle(layout: Layout, layers: &[Stored], others: &[Tensor]) -> Option<String> {
    if let Some(tensor) = others.iter().find(|one| is_foreign(one) || is_cache_scale(&one.name)) {
        return Some(format!(
            "`{}` would lose its meaning; quantize the original instead",
            tensor.name
        ));
    }
    let odd = layers.iter().find(|layer| layer.storage.scheme != layers[0].storage.scheme);
    if let Some(layer) = odd.filter(|_| layout != Layout::Dense) {
        return Some(format!(
            "{} has a block size of its own; use --layout dense",
            layer.sketch.module
        ));
    }
    let unequal = unequal_fused_scales(layers.iter().filter(|_| layout.fuses())).into_iter().next();
    unequal.map(|why| format!("{why}; quantize the original with `halfbyte quantize`"))
}

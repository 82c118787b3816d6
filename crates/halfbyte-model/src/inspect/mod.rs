//! What a checkpoint holds, and what is wrong with it.

mod faults;
mod memory;
mod shapes;

pub use memory::MemoryNeeds;

use crate::checkpoint::{Checkpoint, Contents, Storage, Stored, Tensor};
use crate::decoder::linear_shapes;
use crate::observer::Task;
use crate::quantize::names::{Role, is_transposed, role};
use crate::{Error, Format, Layout, Result, Source};
use halfbyte::Cpu;
use halfbyte::format::Packed;
use std::collections::BTreeMap;

/// Tensors of one kind and type.
///
/// ```
/// # use halfbyte_model::{Group, inspect};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/compressed-tensors-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// let unquantized: Vec<Group> = inspect(&cpu, &source, None)?.unquantized;
/// assert!(unquantized.iter().any(|group| group.names.contains(&"model.norm.weight".into())));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Group {
    /// Such as `linear`, `embedding` or `vector`.
    pub kind: &'static str,
    /// A format's name, or an unquantized type.
    pub format: String,
    /// The modules if they are quantized, and else the tensors.
    pub names: Vec<String>,
    /// The number of weights.
    pub weights: u64,
    /// Their size, with every scale.
    pub bytes: u64,
}

/// What [`inspect`] found.
///
/// ```
/// # use halfbyte_model::{Format, Inspection, Layout, inspect};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/compressed-tensors-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// let found: Inspection = inspect(&cpu, &source, None)?;
/// assert_eq!((found.layout, found.format), (Layout::CompressedTensors, Format::Nvfp4));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Inspection {
    /// [`Layout::Dense`] if nothing is quantized.
    pub layout: Layout,
    /// The format that the config declares.
    pub format: Format,
    /// Whether layers have input scales for W4A4.
    pub activations: bool,
    /// The layers that are quantized, if any.
    pub quantized: Option<Group>,
    /// Everything else.
    pub unquantized: Vec<Group>,
    /// Each says what would make a reader fail or compute wrongly.
    pub faults: Vec<String>,
    /// Each quantized module's root-mean-square error, relative to its original's size.
    pub errors: Vec<(String, f64)>,
    /// Each parameter's shape and role, as training would see it.
    parameters: Vec<(Vec<usize>, &'static str)>,
}

/// Reads every tensor of a checkpoint of any architecture, one at a time, and compares its layers
/// with those of `original` if that is given.
///
/// Only what keeps the tensors from being listed is an error. The rest are faults.
///
/// ```
/// # use halfbyte_model::inspect;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/compressed-tensors-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// assert!(inspect(&cpu, &source, None)?.faults.is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn inspect(cpu: &Cpu, source: &Source, original: Option<&Source>) -> Result<Inspection> {
    let storage = Storage::from_config(&source.config)?;
    if let Some(name) = original.filter(|one| one.is_quantized()).map(Source::name) {
        return Err(Error::Input(format!(
            "--against {name} is quantized; name the unquantized model"
        )));
    } else if original.is_some() && storage.is_none() {
        return Err(Error::Input(format!("{} is not quantized, so drop --against", source.name())));
    }
    let (checkpoint, original) =
        (Checkpoint::open(source)?, original.map(Checkpoint::open).transpose()?);
    let contents = Contents::sort(&checkpoint, storage, &linear_shapes(source, &checkpoint));
    let mut task = Task::start(&*source.observer, "inspecting", checkpoint.bytes());
    let (mut faults, mut layers, mut errors) = (Vec::new(), Vec::new(), Vec::new());
    for layer in contents.layers {
        match layer {
            Ok(layer) => layers.push(layer),
            Err(error) => faults.push(faults::describe(error)?),
        }
    }
    let is_whole = faults.is_empty();
    for layer in &layers {
        match (layer.read(), &original) {
            (Err(error), _) => faults.push(faults::describe(error)?),
            (Ok(read), Some(original)) if !contents.has_stacks || !layer.is_in_stack() => {
                let error = relative_error(cpu, source, original, layer, &read.packed)?;
                errors.push((layer.sketch.module.clone(), error));
            }
            _ => {}
        }
        task.advance(layer.bytes());
    }
    for tensor in &contents.others {
        faults.extend(tensor.scan(cpu, |_| Ok(())).err().map(faults::describe).transpose()?);
        task.advance(tensor.bytes);
    }
    task.set(u64::MAX);
    if original.is_some() && contents.has_stacks {
        source.observer.notice("stacked experts are not compared with the original");
    }
    faults.extend(faults::against_config(
        source,
        &checkpoint,
        storage,
        &layers,
        &contents.others,
        is_whole,
    )?);
    errors.sort_by_cached_key(|(module, _)| in_model_order(module));

    let shapes =
        layers.iter().map(|layer| (vec![layer.sketch.shape.0, layer.sketch.shape.1], "linear"));
    let others = contents.others.iter().map(|tensor| (tensor.shape.clone(), kind_of(tensor)));
    Ok(Inspection {
        layout: storage.map_or(Layout::Dense, |storage| storage.layout),
        format: storage.map_or(Format::None, |storage| storage.scheme.format),
        activations: layers.iter().any(|layer| layer.sketch.has_input_scale),
        quantized: quantized_group(&layers),
        unquantized: unquantized_groups(&contents.others),
        faults,
        errors,
        parameters: shapes.chain(others).collect(),
    })
}

fn quantized_group(layers: &[Stored]) -> Option<Group> {
    Some(Group {
        kind: "linear",
        format: layers.first()?.storage.scheme.format.name().into(),
        names: layers.iter().map(|layer| layer.sketch.module.clone()).collect(),
        weights: layers
            .iter()
            .map(|layer| (layer.sketch.shape.0 * layer.sketch.shape.1) as u64)
            .sum(),
        bytes: layers.iter().map(|layer| layer.bytes() as u64).sum(),
    })
}

fn unquantized_groups(tensors: &[Tensor]) -> Vec<Group> {
    let mut groups = BTreeMap::new();
    for tensor in tensors {
        let (kind, format) = (kind_of(tensor), tensor.dtype.to_string().to_lowercase());
        let empty = Group { kind, format: format.clone(), names: vec![], weights: 0, bytes: 0 };
        let group = groups.entry((kind, format)).or_insert(empty);
        group.names.push(tensor.name.clone());
        group.weights += tensor.len() as u64;
        group.bytes += tensor.bytes as u64;
    }
    groups.into_values().collect()
}

fn kind_of(tensor: &Tensor) -> &'static str {
    match role(tensor.module()) {
        _ if tensor.shape.len() < 2 => "vector",
        _ if !tensor.is_matrix() => "other",
        Role::Linear { .. } => "linear",
        Role::Embedding => "embedding",
        Role::Head => "head",
        Role::Router => "router",
        Role::Unknown => "other",
    }
}

fn relative_error(
    cpu: &Cpu,
    source: &Source,
    original: &Checkpoint,
    layer: &Stored,
    packed: &Packed,
) -> Result<f64> {
    let (module, (rows, columns)) = (&layer.sketch.module, layer.sketch.shape);
    let transposed = is_transposed(&source.config.values, module);
    let wanted = if transposed { [columns, rows] } else { [rows, columns] };
    // Saving may have added the name of the base model.
    let names = [Some(module.as_str()), module.split_once('.').map(|(_, rest)| rest)];
    let found =
        names.iter().flatten().find_map(|name| original.tensors.get(&format!("{name}.weight")));
    let tensor = found.filter(|tensor| tensor.shape == wanted).ok_or_else(|| {
        let path = original.path.display();
        Error::Input(format!(
            "{path} has no {wanted:?} `{module}.weight`; name the original in --against"
        ))
    })?;
    let (mut missed, mut total) = (0.0, 0.0);
    for (own, value) in
        packed.decode(cpu).into_iter().zip(tensor.matrix(transposed)?.floats().to_f32())
    {
        missed += (f64::from(own) - f64::from(value)).powi(2);
        total += f64::from(value).powi(2);
    }
    if !total.is_finite() {
        return Err(tensor.fault("holds NaN or infinite values"));
    }
    Ok(if total > 0.0 { (missed / total).sqrt() } else { f64::from(missed > 0.0) })
}

/// Sorts `layers.2` before `layers.10`.
fn in_model_order(module: &str) -> Vec<(Option<u64>, String)> {
    module.split('.').map(|part| (part.parse().ok(), part.into())).collect()
}

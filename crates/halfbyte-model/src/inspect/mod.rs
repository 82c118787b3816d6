//! What a checkpoint holds, and what is wrong with it.

mod comparison;
mod faults;
mod memory;
mod shapes;

pub use memory::MemoryNeeds;

use crate::architecture::{Role, Weight};
use crate::checkpoint::{Inventory, MarlinFloors, Repair, Survey};
use crate::observer::Task;
use crate::{Error, Format, Layout, Result, Source};
use comparison::Original;
use halfbyte::Cpu;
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
    /// The layers and tables that are quantized, if any. Its format is `mixed` if theirs differ.
    pub quantized: Option<Group>,
    /// The same, by kind and format.
    pub formats: Vec<Group>,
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
    if let Some(name) = original.filter(|model| !model.is_original()).map(Source::name) {
        return Err(Error::Input(format!(
            "--against {name} is quantized; name the unquantized model"
        )));
    } else if original.is_some() && source.is_original() {
        return Err(Error::Input(format!("{} is not quantized, so drop --against", source.name())));
    }
    let Survey { inventory, broken, disagreement } = Survey::new(source, false)?;
    let original = original.map(|model| Survey::new(model, false)).transpose()?;
    let mut original = original.as_ref().map(|survey| Original::new(&survey.inventory));
    let mut task = Task::start(&*source.observer, "inspecting", inventory.bytes);
    let is_whole = broken.is_empty();
    let mut faults = broken.into_iter().map(faults::describe).collect::<Result<Vec<_>>>()?;
    faults.extend(inventory.repairs.iter().map(Repair::fault));
    let is_served = inventory.storage.is_some_and(|storage| storage.layout.fuses());
    let floors = is_served.then(|| MarlinFloors::new(&inventory));
    for item in &inventory.items {
        if let Some(tensor) = item.dense() {
            faults.extend(tensor.scan(cpu, |_| Ok(())).err().map(faults::describe).transpose()?);
        }
        for (member, stored) in item.packed().iter().enumerate() {
            let mut matrix = match stored.read() {
                Ok(matrix) => matrix,
                Err(error) => {
                    faults.push(faults::describe(error)?);
                    continue;
                }
            };
            if let Some(original) = &mut original {
                original.compare(cpu, &item.weight, member, &matrix.packed)?;
            }
            let floor = floors.as_ref().and_then(|floors| floors.of(&item.weight));
            if let Some(count @ 1..) = floor.map(|floor| matrix.raise_scales(floor)) {
                faults.push(format!(
                    "vLLM's Marlin kernels read {count} of the block scales of {} as zero; \
                     `halfbyte convert` rounds those blocks again",
                    stored.header.module
                ));
            }
        }
        task.advance(item.bytes());
    }
    task.set(u64::MAX);
    let errors = original.map(|original| original.finish(&*source.observer)).unwrap_or_default();
    faults.extend(faults::against_config(source, &inventory, disagreement, is_whole)?);

    let storage = inventory.storage;
    let parameters =
        inventory.items.iter().map(|item| (item.weight.shape.clone(), kind_of(&item.weight)));
    let formats = quantized_groups(&inventory);
    Ok(Inspection {
        layout: storage.map_or(Layout::Dense, |storage| storage.layout),
        format: storage.map_or(Format::None, |storage| storage.scheme.format()),
        activations: inventory.packed().any(|(_, matrix)| matrix.header.has_input_scale),
        quantized: formats.iter().cloned().reduce(merge),
        formats,
        unquantized: unquantized_groups(&inventory),
        faults,
        errors,
        parameters: parameters.collect(),
    })
}

fn quantized_groups(inventory: &Inventory) -> Vec<Group> {
    gather(inventory.packed().map(|(weight, matrix)| {
        let (header, (rows, columns)) = (&matrix.header, matrix.header.shape);
        Group {
            kind: if weight.is_table() { kind_of(weight) } else { "linear" },
            format: header.scheme.format().name().into(),
            names: vec![header.module.clone()],
            weights: (rows * columns) as u64,
            bytes: matrix.bytes() as u64,
        }
    }))
}

fn unquantized_groups(inventory: &Inventory) -> Vec<Group> {
    gather(inventory.dense().map(|(weight, tensor)| {
        let (dtype, bytes) = tensor.stored();
        Group {
            kind: kind_of(weight),
            format: dtype.to_string().to_lowercase(),
            names: vec![tensor.name.clone()],
            weights: tensor.len() as u64,
            bytes: bytes as u64,
        }
    }))
}

/// Merges the groups of one kind and format.
fn gather(groups: impl Iterator<Item = Group>) -> Vec<Group> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    groups
        .for_each(|group| alike.entry((group.kind, group.format.clone())).or_default().push(group));
    let merged = alike.into_values().filter_map(|groups| groups.into_iter().reduce(merge));
    let mut merged = Vec::from_iter(merged);
    merged.iter_mut().for_each(|group| group.names.sort());
    merged
}

fn merge(mut group: Group, other: Group) -> Group {
    if group.kind != other.kind {
        group.kind = "linear";
    }
    if group.format != other.format {
        group.format = "mixed".into();
    }
    group.names.extend(other.names);
    group.weights += other.weights;
    group.bytes += other.bytes;
    group
}

fn kind_of(weight: &Weight) -> &'static str {
    match weight.role {
        Role::Vector => "vector",
        Role::Linear | Role::Spared(_) => "linear",
        Role::Embedding { .. } | Role::Positions => "embedding",
        Role::Head => "head",
        Role::Router => "router",
        Role::Unknown => "other",
    }
}

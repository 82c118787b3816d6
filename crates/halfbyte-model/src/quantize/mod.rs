//! Writes a quantized checkpoint, one tensor at a time.

mod companions;
pub(crate) mod names;
mod plan;

pub(crate) use plan::Plan;

use crate::checkpoint::{Checkpoint, Entry, Storage, Tensor, Writer, float_type};
use crate::decoder::check_consistency;
use crate::error::IoContext;
use crate::observer::Task;
use crate::source::CONFIG;
use crate::staging::Staging;
use crate::{Error, Format, Layout, Recipe, Result, Source};
use halfbyte::Cpu;
use halfbyte::format::FloatType;
use plan::Reason;
use serde_json::{Map, Value, json};
use std::path::{Path, PathBuf};

/// Where and how a checkpoint is written.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// The folder to create.
    pub path: PathBuf,
    /// By default compressed-tensors, or halfbyte's own where that cannot hold the model.
    pub layout: Option<Layout>,
    /// Whether to replace what is at `path`.
    pub force: bool,
    /// The size above which the weights are divided among several files.
    pub shard_bytes: u64,
}

impl Output {
    /// A new folder in the default layout, with shards of up to 5 GB.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), layout: None, force: false, shard_bytes: 5_000_000_000 }
    }

    /// The real path to write, once it is clear that nothing is lost by doing so.
    fn resolve(&self, source: &Source) -> Result<PathBuf> {
        let refuse = |why: &str| Err(Error::Input(format!("{} {why}", self.path.display())));
        if self.path.extension().is_some_and(|end| end == "gguf" || end == "safetensors") {
            return refuse("names a single file, but the output is a folder; choose another name");
        }
        let given = std::path::absolute(&self.path).writing(&self.path)?;
        let Ok(path) = given.canonicalize() else {
            let mut missing = given.ancestors().take_while(|path| !path.exists());
            // Once the missing folders were made, `..` could lead to something that exists.
            if missing.any(|path| path.ends_with("..")) {
                return refuse("goes through a folder that does not exist; choose another output");
            }
            if given.ancestors().any(Path::is_file) {
                return refuse("lies inside a file; choose another output");
            }
            return Ok(given);
        };
        let holds = |inner: &Path| inner.canonicalize().is_ok_and(|inner| inner.starts_with(&path));
        // The source's files may be links to somewhere else.
        let mut files = source.listing().into_iter().map(|name| source.folder().join(name));
        if holds(source.folder()) || files.any(|file| file.is_file() && holds(&file)) {
            return refuse("holds the source model; choose another output");
        }
        if holds(Path::new(".")) {
            return refuse("holds the current folder; choose another output");
        }
        let is_empty = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if !is_empty && !self.force {
            return refuse("already exists; pass --force to replace it");
        }
        Ok(path)
    }
}

/// What [`quantize`] did. Sizes count the tensors' data.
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
/// Memory holds one tensor at a time. The output appears whole or not at all.
pub fn quantize(cpu: &Cpu, source: &Source, recipe: &Recipe, output: &Output) -> Result<Report> {
    let already_quantized = || {
        let model = source.name();
        Err(Error::Input(format!("{model} is already quantized; start from the original model")))
    };
    if source.is_quantized() {
        return already_quantized();
    }
    if recipe.encoding()?.scheme().format == Format::None {
        return Err(Error::Input(
            "--format none leaves nothing to quantize; choose another".into(),
        ));
    }
    let path = output.resolve(source)?;
    let staging = Staging::new(&path)?;
    let checkpoint = Checkpoint::open(source)?;
    if checkpoint.tensors.keys().any(|name| names::is_quantized_part(name)) {
        return already_quantized();
    }
    check_consistency(&source.config, &checkpoint)?;
    let plan = Plan::new(source, &checkpoint, recipe)?;
    let storage = choose_storage(source, &plan, output.layout)?;
    if storage.layout == Layout::CompressedTensors
        && plan.targets.keys().any(|name| name.contains(".experts."))
    {
        source.observer.notice(
            "do not load this mixture of experts in transformers 5.27: it ignores the global scale \
             of NVFP4 experts and gives wrong output without an error",
        );
    }

    let entries = |tensor: &Tensor| match plan.targets.get(&tensor.name) {
        Some(target) => {
            let source_type = float_type(tensor.dtype).unwrap_or(FloatType::F32);
            storage.entries(tensor.module(), target.shape, plan.encoding.end_type(source_type))
        }
        None => vec![Entry {
            name: tensor.name.clone(),
            dtype: tensor.dtype,
            shape: tensor.shape.clone(),
        }],
    };
    let bundles: Vec<_> = checkpoint.tensors.values().map(entries).collect();
    let bytes_after = bundles.iter().flatten().map(Entry::bytes).sum();
    let mut writer = Writer::create(staging.path(), &output.path, bundles, output.shard_bytes)?;
    writer.add_json(CONFIG, &config(source, &checkpoint, &plan, storage))?;
    companions::copy(source, &writer)?;

    let mut task = Task::start(&*source.observer, "quantizing", checkpoint.bytes());
    let mut outliers = 0;
    for (name, tensor) in &checkpoint.tensors {
        match plan.encode(cpu, name)? {
            Some((packed, clipped)) => {
                storage.write(&mut writer, tensor.module(), &packed)?;
                outliers += clipped;
            }
            None => drop(tensor.scan(cpu, |piece| writer.append(name, piece))?),
        }
        task.advance(tensor.bytes);
    }
    writer.finish()?;
    // Something may have appeared there in the meantime.
    output.resolve(source)?;
    staging.commit()?;
    Ok(Report {
        format: plan.format,
        layout: storage.layout,
        bytes_before: checkpoint.bytes(),
        bytes_after,
        bytes_quantized: plan.targets.values().map(|target| target.tensor.bytes as u64).sum(),
        layers: plan.targets.len(),
        outliers,
        skipped: plan.skipped.into_iter().map(|(name, why)| (name, why.to_string())).collect(),
    })
}

fn choose_storage(source: &Source, plan: &Plan, asked: Option<Layout>) -> Result<Storage> {
    let misfit = if plan.format != Format::Nvfp4 {
        Some(plan.format.name())
    } else {
        plan.targets.values().any(|target| target.transposed).then_some("Conv1D layers")
    };
    let layout = match (asked, misfit) {
        (Some(Layout::CompressedTensors), Some(what)) => {
            let problem = format!("compressed-tensors cannot hold {what}; use --layout halfbyte");
            return Err(Error::Unsupported(problem));
        }
        (None, Some(what)) => {
            source.observer.notice(&format!(
                "compressed-tensors cannot hold {what}, so the output has the halfbyte layout"
            ));
            Layout::Halfbyte
        }
        (asked, _) => asked.unwrap_or(Layout::CompressedTensors),
    };
    Ok(Storage { layout, scheme: plan.encoding.scheme() })
}

fn config(source: &Source, checkpoint: &Checkpoint, plan: &Plan, storage: Storage) -> Value {
    let quantized: Vec<_> = plan.targets.values().map(|target| target.tensor.module()).collect();
    let dense = plan.skipped.iter().filter(|(_, reason)| **reason != Reason::Embedding);
    let dense: Vec<_> = dense
        .map(|(name, _)| &checkpoint.tensors[name])
        .filter(|tensor| tensor.shape.len() == 2 && tensor.name.ends_with(".weight"))
        .map(Tensor::module)
        .collect();
    let mut config = source.config.values.clone();
    if storage.layout == Layout::CompressedTensors {
        config.insert("dtype".into(), Value::Null);
        set_bfloat16(&mut config);
    }
    config.insert("quantization_config".into(), storage.config(&quantized, &dense));
    config.into()
}

/// transformers decodes NVFP4 to bfloat16, and fails in a model of any other type.
fn set_bfloat16(config: &mut Map<String, Value>) {
    for (key, value) in config {
        match value {
            Value::Object(part) => set_bfloat16(part),
            _ if key == "dtype" || key == "torch_dtype" => *value = json!("bfloat16"),
            _ => {}
        }
    }
}

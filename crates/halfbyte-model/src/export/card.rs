//! The model card of an output folder: what it was made from and how, and how to load it.

use super::front_matter::{self, CARD};
use super::{Budget, Output, Report};
use crate::error::IoContext;
use crate::{Effort, Layout, Recipe, Result, Source, read_text};
use halfbyte::format::{BlockSize, Range};
use halfbyte::{Clip, ScaleRule};
use serde_json::{Map, Value, json};
use std::fmt::Write;
use std::fs;
use std::path::Path;

/// What a measured KL may add to a card.
pub(super) const SPARE_BYTES: u64 = 200;
/// Tells our own cards, which a new one replaces, from others, which it keeps beside it.
const MARK: &str = "<!-- Written by halfbyte -->";
/// The keys of the source's card that hold for the output too.
const INHERITED: [&str; 6] =
    ["license", "license_name", "license_link", "language", "pipeline_tag", "tags"];

pub(super) struct Card {
    front_matter: Map<String, Value>,
    command: String,
}

impl Card {
    /// Without a recipe, the output is a conversion. `folder` has the source's other files already.
    pub(super) fn new(
        source: &Source,
        output: &Output,
        recipe: Option<&Recipe>,
        folder: &Path,
    ) -> Result<Self> {
        let inherited = front_matter::read(source)?;
        let is_ours = read_text(&folder.join(CARD)).is_ok_and(|card| card.contains(MARK));
        if !is_ours && folder.join(CARD).exists() {
            let names = (1..).map(|count| folder.join("ORIGINAL_".repeat(count) + CARD));
            let free = names.into_iter().find(|path| !path.exists()).unwrap_or_default();
            fs::rename(folder.join(CARD), free).writing(&output.path)?;
        }
        let base = match source.hub_id() {
            _ if is_ours => inherited.get("base_model").cloned(),
            id => id.map(Value::from),
        };
        let mut front_matter = Map::new();
        front_matter.extend(
            INHERITED.iter().filter_map(|&key| Some((key.into(), inherited.get(key)?.clone()))),
        );
        if let Some(base) = base {
            front_matter.insert("base_model".into(), base);
            let relation = if source.adapter.is_some() { "finetune" } else { "quantized" };
            front_matter.insert("base_model_relation".into(), json!(relation));
        }
        Ok(Self { front_matter, command: command(source, output, recipe) })
    }

    pub(super) fn write(&self, folder: &Path, report: &Report, destination: &Path) -> Result<()> {
        let mut text = String::new();
        if !self.front_matter.is_empty() {
            // JSON is YAML, and keeps any text on its line.
            let lines = self.front_matter.iter().map(|(key, value)| format!("{key}: {value}\n"));
            text = format!("---\n{}---\n", String::from_iter(lines));
        }
        let formats =
            report.formats.iter().map(|(format, count)| format!("{count} in {}", format.name()));
        let _ = write!(
            text,
            "{MARK}\n\nThis model was quantized with halfbyte {}:\n\n    {}\n\n\
             | | |\n|---|---|\n| Layout | {} |\n| Layers | {} |\n\
             | Weights | {:.1} MB, {:.2} bits each |\n",
            env!("CARGO_PKG_VERSION"),
            self.command,
            report.layout.name(),
            Vec::from_iter(formats).join(", "),
            report.bytes_after as f64 / 1e6,
            8.0 * report.bytes_after as f64 / report.weights as f64,
        );
        if let Some((kl, tokens)) =
            report.quality.and_then(|quality| Some((quality.kl?, quality.tokens)))
        {
            let _ = writeln!(text, "| KL from the original | {kl:.4}, over {tokens} tokens |");
        }
        let _ = write!(text, "\n## Loading\n\n{}", loading(report.layout));
        fs::write(folder.join(CARD), text).writing(destination)
    }
}

fn loading(layout: Layout) -> String {
    let (import, engine) = match layout {
        Layout::Halfbyte => ("import halfbyte  # teaches transformers this layout\n", ""),
        Layout::CompressedTensors | Layout::ModelOpt | Layout::Dense => ("", "vllm serve FOLDER\n"),
        Layout::Bitsandbytes | Layout::Gguf => ("", ""),
    };
    let shell = format!("```sh\nhalfbyte run FOLDER\n{engine}```\n");
    if layout == Layout::ModelOpt {
        return shell;
    }
    format!(
        "{shell}\n```python\n{import}from transformers import AutoModelForCausalLM\n\n\
         model = AutoModelForCausalLM.from_pretrained(\"FOLDER\")\n```\n"
    )
}

/// Paths are left out. They would mean nothing to a reader, and may be private.
fn command(source: &Source, output: &Output, recipe: Option<&Recipe>) -> String {
    let verb = if recipe.is_some() { "quantize" } else { "convert" };
    let mut words =
        vec![format!("halfbyte {verb} {} -o FOLDER", source.hub_id().unwrap_or("MODEL"))];
    words.extend(source.adapter.as_ref().map(|_| "--adapter ADAPTER".into()));
    words.extend(output.layout.map(|layout| format!("--layout {}", layout.name())));
    words.extend(output.budget.map(|budget| match budget {
        Budget::Bytes(bytes) => format!("--size {bytes}"),
        Budget::Bits(bits) => format!("--bits {bits}"),
    }));
    words.extend(recipe.into_iter().flat_map(flags));
    words.join(" ")
}

fn flags(recipe: &Recipe) -> Vec<String> {
    let mut flags =
        Vec::from_iter(recipe.format.map(|format| format!("--format {}", format.name())));
    let either = |is_first: bool, first: &str, second: &str| {
        String::from(if is_first { first } else { second })
    };
    flags.extend(
        recipe.scale.map(|rule| either(rule == ScaleRule::Max, "--scale max", "--scale search")),
    );
    flags.extend(
        recipe
            .range
            .map(|range| either(range == Range::Absmax, "--range absmax", "--range minmax")),
    );
    flags.extend(recipe.block_size.map(|size| match size {
        BlockSize::Values(size) => format!("--block-size {size}"),
        BlockSize::Tensor => "--block-size tensor".into(),
    }));
    flags.extend(
        recipe.clip.map(Clip::parts).map(|(method, setting)| format!("--clip {method}:{setting}")),
    );
    flags.extend(recipe.scale_shift.then(|| "--scale-shift".into()));
    flags.extend(recipe.skip.iter().map(|glob| format!("--skip {}", quoted(glob))));
    let overrides = recipe.overrides.iter();
    flags.extend(
        overrides.map(|(glob, format)| format!("--override {}={}", quoted(glob), format.name())),
    );
    if let Some(calibration) = &recipe.calibration {
        flags.extend(calibration.file.as_ref().map(|_| "--calibrate FILE".into()));
        let writes = calibration.file.is_none() || calibration.mixes_own_text;
        flags.extend(writes.then(|| "--self-calibrate".into()));
        flags.extend((calibration.effort == Effort::High).then(|| "--effort high".into()));
        flags.push(format!(
            "--calibration-windows {} --seed {}",
            calibration.windows, calibration.seed
        ));
    }
    flags.extend(recipe.activations.then(|| "--activations".into()));
    flags
}

/// For a shell, and on one line so that it stays inside its block of code.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''").replace(char::is_control, "?"))
}

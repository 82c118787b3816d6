//! `halfbyte inspect`

use crate::console::{Console, print_line, printable, size};
use crate::options::{Common, at_least};
use anyhow::bail;
use halfbyte_model::{Group, Inspection, MemoryNeeds, Source, inspect};
use serde_json::{Map, Value, json};
use std::sync::Arc;

const BAR_CELLS: f64 = 30.0;
const SHOWN_FAULTS: usize = 20;
const SHOWN_LAYERS: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    common: Common,
    /// The unquantized model, for each layer's error
    #[arg(long, value_name = "ORIGINAL", help_heading = "Report")]
    against: Option<String>,
    /// Also calculate the memory for this many tokens
    #[arg(long, value_name = "N", value_parser = at_least(1), help_heading = "Report")]
    context: Option<usize>,
    /// Sequences of that length [default: 1]
    #[arg(long, value_name = "B", requires = "context", value_parser = at_least(1), help_heading = "Report")]
    batch: Option<usize>,
}

pub(crate) fn execute(arguments: &Arguments, console: &Arc<Console>) -> anyhow::Result<()> {
    let (cpu, source) = arguments.common.open(console)?;
    let original = arguments.against.as_ref().map(|name| Source::open(name, None, console.clone()));
    let found = inspect(&cpu, &source, original.transpose()?.as_ref())?;
    let memory =
        arguments.context.map(|tokens| found.memory(&source, tokens, arguments.batch.unwrap_or(1)));
    let memory = memory.transpose()?;
    let printed = match arguments.common.json {
        true => print_line(to_json(&found, memory.as_ref())),
        false => to_lines(&found, memory.as_ref())
            .iter()
            .try_for_each(|line| print_line(printable(line))),
    };
    // A closed pipe must not hide the verdict.
    match found.faults.len() {
        0 => printed,
        1 => bail!("{} has a fault", source.name()),
        count => bail!("{} has {count} faults", source.name()),
    }
}

fn bits(group: &Group) -> f64 {
    8.0 * group.bytes as f64 / group.weights.max(1) as f64
}

fn to_json(found: &Inspection, memory: Option<&MemoryNeeds>) -> Value {
    let unquantized = found.unquantized.iter().map(|group| {
        json!({"kind": group.kind, "dtype": group.format, "weights": group.weights, "bytes": group.bytes, "tensors": group.names})
    });
    let formats = found.formats.iter().map(|group| {
        json!({"kind": group.kind, "format": group.format, "weights": group.weights, "bytes": group.bytes, "modules": group.names})
    });
    let errors = found.errors.iter().map(|(name, error)| json!({"name": name, "error": error}));
    let groups = found.quantized.iter().chain(&found.unquantized);
    let quantized = found.quantized.as_ref();
    json!({
        "layout": found.layout.name(),
        "format": found.format.name(),
        "activations": found.activations,
        "layers": quantized.map_or(0, |group| group.names.len()),
        "bits_per_weight": quantized.map(bits),
        "weights": groups.clone().map(|group| group.weights).sum::<u64>(),
        "bytes": groups.map(|group| group.bytes).sum::<u64>(),
        "formats": Vec::from_iter(formats),
        "unquantized": Vec::from_iter(unquantized),
        "errors": Vec::from_iter(errors),
        "memory": memory.map(|memory| json!({
            "weights": memory.weights,
            "cache": Map::from_iter(memory.cache.iter().map(|(bits, bytes)| (bits.to_string(), json!(bytes)))),
            "recurrent_state": memory.recurrent_state,
            "optimizers": Map::from_iter(memory.optimizers.iter().map(|&(name, bytes)| (name.into(), json!(bytes)))),
        })),
        "faults": found.faults,
    })
}

fn to_lines(found: &Inspection, memory: Option<&MemoryNeeds>) -> Vec<String> {
    let inputs = if found.activations { ", with input scales for W4A4" } else { "" };
    let mut lines = vec![
        format!("Layout: {}{inputs}", found.layout.name()),
        String::new(),
        "kind       format   count       weights        size   bits".into(),
    ];
    for group in found.formats.iter().chain(&found.unquantized) {
        let Group { kind, format, names, weights, bytes, .. } = group;
        let count = names.len();
        let bytes = size(*bytes);
        let bits = bits(group);
        lines.push(format!(
            "{kind:9}  {format:7}  {count:5}  {weights:12}  {bytes:>10}  {bits:5.2}"
        ));
    }
    let plain = found
        .unquantized
        .iter()
        .filter(|group| group.kind == "linear" && found.quantized.is_some());
    lines.extend(plain.flat_map(|group| &group.names).map(|name| format!("Not quantized: {name}")));
    lines.extend(error_lines(&found.errors));
    if let Some(memory) = memory {
        let line = |what: String, bytes: u64| format!("  {what:20}  {:>10}", size(bytes));
        lines.extend([
            String::new(),
            "Memory, calculated:".into(),
            line("weights".into(), memory.weights),
        ]);
        lines.extend(
            memory.cache.iter().map(|&(bits, bytes)| line(format!("cache at {bits} bits"), bytes)),
        );
        if memory.recurrent_state > 0 {
            lines.push(line("recurrent state".into(), memory.recurrent_state));
        }
        lines.extend(
            memory.optimizers.iter().map(|&(name, bytes)| line(format!("state of {name}"), bytes)),
        );
    }
    lines.extend([
        String::new(),
        if found.faults.is_empty() { "No faults found" } else { "Faults:" }.into(),
    ]);
    lines.extend(found.faults.iter().take(SHOWN_FAULTS).map(|fault| format!("  {fault}")));
    if let Some(more @ 1..) = found.faults.len().checked_sub(SHOWN_FAULTS) {
        lines.push(format!("  and {more} more, which --json lists"));
    }
    lines
}

fn error_lines(errors: &[(String, f64)]) -> Vec<String> {
    let mut worst_first = Vec::from_iter(errors);
    worst_first.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let Some((_, worst)) = worst_first.first() else { return vec![] };
    let (shown, hidden) = worst_first.split_at(worst_first.len().min(SHOWN_LAYERS));
    let width = shown.iter().map(|(name, _)| name.len()).max().unwrap_or(0).min(100);
    let mut lines =
        vec![String::new(), "Error of the weights relative to their size, the worst first:".into()];
    for (name, error) in shown {
        let bar = "█".repeat((error / worst.max(f64::MIN_POSITIVE) * BAR_CELLS).round() as usize);
        lines.push(format!("  {name:width$}  {:6.2}%  {bar}", 100.0 * error));
    }
    if let Some((_, least)) = hidden.last() {
        let count = hidden.len();
        let percent = 100.0 * least;
        lines.push(format!("  and {count} more, down to {percent:.2}%, which --json lists"));
    }
    lines
}

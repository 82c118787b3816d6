//! `halfbyte quantize`

use crate::console::{Console, print_line, size};
use crate::options::{Common, OneFormat, one_of};
use halfbyte_model::{Layout, Output, Report, quantize};
use serde_json::json;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The folder to create
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// [default: compressed-tensors, or halfbyte where that cannot hold the model]
    #[arg(long, value_parser = one_of(Layout::ALL, Layout::name))]
    layout: Option<Layout>,
    /// The largest weights file, such as 500MB [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_shard_size: Option<u64>,
    /// Replace OUT if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: OneFormat,
    #[command(flatten)]
    common: Common,
}

pub(crate) fn execute(arguments: &Arguments, console: &Arc<Console>) -> anyhow::Result<()> {
    let (cpu, source) = arguments.common.open(console)?;
    let mut output = Output::new(&arguments.output);
    (output.layout, output.force) = (arguments.layout, arguments.force);
    output.shard_bytes = arguments.max_shard_size.unwrap_or(output.shard_bytes);
    let report =
        quantize(&cpu, &source, &arguments.common.recipe(arguments.format.format), &output)?;
    let (path, format, layout) =
        (output.path.display(), report.format.name(), report.layout.name());
    if arguments.common.json {
        let skipped = report.skipped.iter().map(|(name, why)| json!({"name": name, "reason": why}));
        return print_line(json!({
            "output": path.to_string(),
            "format": format,
            "layout": layout,
            "bytes_before": report.bytes_before,
            "bytes_after": report.bytes_after,
            "bytes_quantized": report.bytes_quantized,
            "layers": report.layers,
            "outliers": report.outliers,
            "skipped": skipped.collect::<Vec<_>>(),
        }));
    }
    print_line(format!("Wrote {path}: {format} in the {layout} layout"))?;
    print_summary(&report)
}

fn print_summary(report: &Report) -> anyhow::Result<()> {
    let (before, after) = (report.bytes_before, report.bytes_after);
    print_line(format!("Size: {} before, {} after", size(before), size(after)))?;
    let share = 100.0 * report.bytes_quantized as f64 / before as f64;
    print_line(format!("Quantized: {} layers, {share:.1}% of the bytes", report.layers))?;
    if report.outliers > 0 {
        print_line(format!("Clipped: {} weights", report.outliers))?;
    }
    print_line("Skipped:")?;
    // Tensors that differ only in their layer's number share a line.
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (name, reason) in &report.skipped {
        let parts =
            name.split('.').map(|part| if part.parse::<u32>().is_ok() { "*" } else { part });
        alike.entry((parts.collect::<Vec<_>>().join("."), reason)).or_default().push(name);
    }
    for ((pattern, reason), names) in alike {
        match names[..] {
            [_, _, _, _, _, ..] => {
                print_line(format!("  {pattern} ({} tensors): {reason}", names.len()))?
            }
            _ => names.iter().try_for_each(|name| print_line(format!("  {name}: {reason}")))?,
        }
    }
    Ok(())
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let text = text.to_uppercase();
    let units = [("GB", 1e9), ("MB", 1e6), ("KB", 1e3), ("", 1.0)];
    let bytes = units
        .iter()
        .find_map(|(name, unit)| Some(text.strip_suffix(name)?.parse::<f64>().ok()? * unit));
    bytes
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as u64)
        .ok_or("write a size such as 500MB or 2GB")
}

//! `halfbyte quantize`

use crate::console::{Console, print_line, size};
use crate::options::{Common, Destination, Method, OneFormat};
use halfbyte_model::{Output, Report, quantize};
use serde_json::{Map, json};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    format: OneFormat,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    method: Method,
}

pub(crate) fn execute(arguments: &Arguments, console: &Arc<Console>) -> anyhow::Result<()> {
    let (recipe, output) =
        (arguments.method.recipe(arguments.format.format)?, arguments.destination.output());
    let (cpu, source) = arguments.common.open(console)?;
    print_report(&quantize(&cpu, &source, &recipe, &output)?, &output, arguments.common.json)
}

pub(crate) fn print_report(report: &Report, output: &Output, json: bool) -> anyhow::Result<()> {
    let (path, format, layout) =
        (output.path.display(), report.format.name(), report.layout.name());
    if json {
        let skipped = report.skipped.iter().map(|(name, why)| json!({"name": name, "reason": why}));
        return print_line(json!({
            "output": path.to_string(),
            "format": format,
            "layout": layout,
            "bytes_before": report.bytes_before,
            "bytes_after": report.bytes_after,
            "bytes_quantized": report.bytes_quantized,
            "layers": report.layers,
            "formats": Map::from_iter(report.formats.iter().map(|&(format, count)| (format.name().into(), json!(count)))),
            "outliers": report.outliers,
            "skipped": skipped.collect::<Vec<_>>(),
        }));
    }
    print_line(format!("Wrote {path}: {format} in the {layout} layout"))?;
    print_summary(report)
}

fn print_summary(report: &Report) -> anyhow::Result<()> {
    let (before, after) = (report.bytes_before, report.bytes_after);
    print_line(format!("Size: {} before, {} after", size(before), size(after)))?;
    let share = 100.0 * report.bytes_quantized as f64 / before as f64;
    print_line(format!("Quantized: {} layers, {share:.1}% of the bytes", report.layers))?;
    if report.formats.iter().any(|&(format, _)| format != report.format) {
        let counts =
            report.formats.iter().map(|(format, count)| format!("{count} in {}", format.name()));
        print_line(format!("Formats: {}", Vec::from_iter(counts).join(", ")))?;
    }
    if report.outliers > 0 {
        print_line(format!("Clipped: {} weights", report.outliers))?;
    }
    if !report.skipped.is_empty() {
        print_line("Skipped:")?;
    }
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

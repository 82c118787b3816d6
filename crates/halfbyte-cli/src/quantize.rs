//! `halfbyte quantize`

use crate::console::{Console, print_line, printable, size};
use crate::options::{Common, Destination, Method, one_of, parse_size};
use halfbyte::format::Levels;
use halfbyte_model::{Budget, Format, Observer, Output, Quality, Report, quantize};
use serde_json::{Map, json};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

/// llama.cpp's mixes, and the bits a weight that each takes in a model of 8 billion.
const MIXES: &[(&str, f64)] = &[
    ("q3_k_s", 3.64),
    ("q3_k_m", 4.0),
    ("q3_k_l", 4.3),
    ("q4_k_s", 4.67),
    ("q4_k_m", 4.89),
    ("q5_k_s", 5.57),
    ("q5_k_m", 5.7),
];

const SHOWN_PATTERNS: usize = 6;

static FORMATS: LazyLock<Vec<FormatOrMix>> = LazyLock::new(|| {
    let mixes = MIXES.iter().map(|&(name, bits)| FormatOrMix::Mix(name, bits));
    Format::ALL.iter().copied().map(FormatOrMix::Format).chain(mixes).collect()
});

#[derive(Clone, Copy)]
enum FormatOrMix {
    Format(Format),
    Mix(&'static str, f64),
}

impl FormatOrMix {
    fn name(self) -> &'static str {
        match self {
            Self::Format(format) => format.name(),
            Self::Mix(name, _) => name,
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    destination: Destination,
    /// The format of the Linear layers, or a mix such as Q4_K_M for its size [default: nvfp4]
    #[arg(long, ignore_case = true, group = "formats", value_parser = one_of(&FORMATS, FormatOrMix::name), help_heading = "Quantization")]
    format: Option<FormatOrMix>,
    /// Choose the best mix of formats for an output of at most this size, such as 940MB
    #[arg(long, group = "formats", value_parser = parse_size, help_heading = "Quantization")]
    size: Option<u64>,
    /// The same, for this many bits a weight over the whole model
    #[arg(long, group = "formats", help_heading = "Quantization")]
    bits: Option<f64>,
    /// Merge this LoRA adapter, as peft saved it, into the original weights first
    #[arg(long, value_name = "DIR", help_heading = "Quantization")]
    adapter: Option<PathBuf>,
    /// Measure the output against the original on this text
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    evaluate: Option<PathBuf>,
    /// Report the formats, the size and calibration's time and memory, and write nothing
    #[arg(long, help_heading = "Output")]
    dry_run: bool,
    /// Keep calibration's finished work beside OUT, and continue from any that is there
    #[arg(long, requires = "calibration", help_heading = "Calibration")]
    resume: bool,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    method: Method,
}

pub(crate) fn execute(arguments: &Arguments, console: &Arc<Console>) -> anyhow::Result<()> {
    let mut output = arguments.destination.output();
    output.budget = arguments.size.map(Budget::Bytes).or(arguments.bits.map(Budget::Bits));
    output.evaluate = arguments.evaluate.clone();
    output.dry_run = arguments.dry_run;
    output.resume = arguments.resume;
    let format = match arguments.format {
        Some(FormatOrMix::Format(format)) => Some(format),
        Some(FormatOrMix::Mix(name, bits)) => {
            console.notice(&format!("{name} is a mix, so this chooses its own at --bits {bits}"));
            output.budget = Some(Budget::Bits(bits));
            None
        }
        None => None,
    };
    let recipe = arguments.method.recipe(format)?;
    let (cpu, mut source) = arguments.common.open(console)?;
    if let Some(folder) = &arguments.adapter {
        source = source.with_adapter(folder)?;
    }
    let report = quantize(&cpu, &source, &recipe, &output)?;
    print_report(&report, &output, arguments.common.json)?;
    let is_nearly_exact =
        matches!(format, Some(Format::Q8_0 | Format::Blockwise(Levels::Int(7..))));
    let could_gain =
        !arguments.method.calibrates() && !is_nearly_exact && source.has_known_family();
    if could_gain && !arguments.common.json {
        print_line("With --self-calibrate, the same size would lose about half as much, in KL.")?;
    }
    Ok(())
}

pub(crate) fn print_report(report: &Report, output: &Output, json: bool) -> anyhow::Result<()> {
    let path = output.path.display();
    let format = report.format.name();
    let layout = report.layout.name();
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
            "tables": Map::from_iter(report.tables.iter().map(|(name, format)| (name.clone(), json!(format.name())))),
            "weights": report.weights,
            "file_bytes": report.file_bytes,
            "estimated_kl": report.estimated_kl,
            "estimated_seconds": report.estimated_seconds,
            "estimated_memory": report.estimated_memory,
            "uniform": report.uniform.map(|(format, kl)| json!({"format": format.name(), "estimated_kl": kl})),
            "kl": report.quality.and_then(|quality| quality.kl),
        }));
    }
    let verb = if output.dry_run { "Would write" } else { "Wrote" };
    print_line(format!("{verb} {path}: {format} in the {layout} layout"))?;
    print_summary(report)
}

fn print_summary(report: &Report) -> anyhow::Result<()> {
    let bits = 8.0 * report.bytes_after as f64 / report.weights as f64;
    print_line(format!(
        "Size: {} on disk, at {bits:.2} bits a weight; the weights took {} before",
        size(report.file_bytes),
        size(report.bytes_before)
    ))?;
    let share = 100.0 * report.bytes_quantized as f64 / report.bytes_before as f64;
    print_line(format!("Quantized: {} layers, {share:.1}% of the bytes", report.layers))?;
    if report.formats.iter().any(|&(format, _)| format != report.format) {
        let counts =
            report.formats.iter().map(|(format, count)| format!("{count} in {}", format.name()));
        print_line(format!("Formats: {}", Vec::from_iter(counts).join(", ")))?;
    }
    for (name, format) in &report.tables {
        print_line(format!("Table: {name} in {}", format.name()))?;
    }
    if let Some(kl) = report.estimated_kl {
        let uniform = report
            .uniform
            .map(|(format, kl)| format!("; {kl:.4} with {} throughout", format.name()));
        print_line(format!("Estimated KL: {kl:.4}{}", uniform.unwrap_or_default()))?;
    }
    if let Some(Quality { kl: Some(kl), tokens, .. }) = report.quality {
        print_line(format!("Measured KL: {kl:.4}, over {tokens} tokens"))?;
    }
    if let Some((seconds, memory)) = report.estimated_seconds.zip(report.estimated_memory) {
        let time = indicatif::HumanDuration(std::time::Duration::from_secs(seconds.ceil() as u64));
        print_line(format!("Calibration: about {time} and {} of memory", size(memory)))?;
    }
    if report.outliers > 0 {
        print_line(format!("Clipped: {} weights", report.outliers))?;
    }
    print_skipped(&report.skipped)
}

/// Groups tensors by their reason. Those that differ only in their layer's number share a line.
fn print_skipped(skipped: &[(String, String)]) -> anyhow::Result<()> {
    let mut groups = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for (name, reason) in skipped {
        let unnumbered = |part| if str::parse::<u32>(part).is_ok() { "*" } else { part };
        let pattern = Vec::from_iter(name.split('.').map(unnumbered)).join(".");
        groups.entry(reason).or_default().entry(pattern).or_default().push(name);
    }
    for (reason, patterns) in groups {
        let count: usize = patterns.values().map(Vec::len).sum();
        print_line(printable(&format!("Skipped {count}: {reason}")))?;
        for (pattern, names) in patterns.iter().take(SHOWN_PATTERNS) {
            let line = match names[..] {
                [name] => format!("  {name}"),
                _ => format!("  {pattern} ({} tensors)", names.len()),
            };
            print_line(printable(&line))?;
        }
        if let more @ 1.. = patterns.values().skip(SHOWN_PATTERNS).map(Vec::len).sum::<usize>() {
            print_line(format!("  and {more} more, which --json lists"))?;
        }
    }
    Ok(())
}

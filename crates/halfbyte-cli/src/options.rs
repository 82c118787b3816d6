//! The arguments that commands share.

use crate::console::Console;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{ArgGroup, Args};
use halfbyte::format::{BlockSize, Range};
use halfbyte::{Clip, Cpu, ScaleRule, kv};
use halfbyte_model::{Calibration, Effort, Format, Layout, Observer, Output, Recipe, Source};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Args)]
pub(crate) struct Common {
    /// A Hugging Face id, a folder, a .safetensors file beside its config, a .gguf file, or ID:FILE.gguf
    model: String,
    /// The branch, tag or commit of a hub model [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// [default: HALFBYTE_THREADS, or else every processor]
    #[arg(long, value_name = "N", value_parser = at_least(1))]
    threads: Option<usize>,
    /// Print one JSON object per result and line
    #[arg(long)]
    pub(crate) json: bool,
}

impl Common {
    pub(crate) fn open(&self, console: &Arc<Console>) -> anyhow::Result<(Cpu, Source)> {
        let cpu = Cpu::from_env(self.threads)?;
        Ok((cpu, Source::open(&self.model, self.revision.as_deref(), console.clone())?))
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("calibration").multiple(true))]
pub(crate) struct Method {
    /// How scales are chosen: by least error, or from a block's extremes [default: search, but max with --clip or --scale-shift]
    #[arg(long, value_parser = one_of(&[ScaleRule::Search, ScaleRule::Max], scale_name), help_heading = "Quantization")]
    scale: Option<ScaleRule>,
    /// For int and nf formats: the weights that share a range [default: 64]
    #[arg(long, value_name = "N|tensor", value_parser = parse_block_size, help_heading = "Quantization")]
    block_size: Option<BlockSize>,
    /// For int and nf formats: one magnitude per block, or both ends [default: absmax for nf, minmax for int]
    #[arg(long, value_parser = one_of(&[Range::Absmax, Range::MinMax], range_name), help_heading = "Quantization")]
    range: Option<Range>,
    /// For int and nf formats: clip outliers by block_percentage, tensor_percentage, zscore or iqr
    #[arg(long, value_name = "METHOD:THRESHOLD", value_parser = parse_clip, help_heading = "Quantization")]
    clip: Option<Clip>,
    /// For int formats: codes stand for the middles of equal bins
    #[arg(long, help_heading = "Quantization")]
    scale_shift: bool,
    /// Leave matching layers unquantized; may be repeated
    #[arg(long, value_name = "GLOB", help_heading = "Quantization")]
    skip: Vec<String>,
    /// Give matching layers or tables another format; may be repeated, and the last match decides
    #[arg(long = "override", value_name = "GLOB=FORMAT", value_parser = parse_override, help_heading = "Quantization")]
    overrides: Vec<(String, Format)>,
    /// Round so that outputs change least on this text, or JSON Lines with `text` or `messages`
    #[arg(long, value_name = "FILE", group = "calibration", help_heading = "Calibration")]
    calibrate: Option<PathBuf>,
    /// The same, on text that the model writes itself. With --calibrate, half of each
    #[arg(long, group = "calibration", help_heading = "Calibration")]
    self_calibrate: bool,
    /// Windows of 512 tokens to calibrate on [default: 32]
    #[arg(long, value_name = "N", requires = "calibration", value_parser = RangedU64ValueParser::<usize>::new().range(1..=65536), help_heading = "Calibration")]
    calibration_windows: Option<usize>,
    /// How hard calibration tries. High takes gradients, and about four times as long [default: fast]
    #[arg(long, requires = "calibration", value_parser = one_of(&[Effort::Fast, Effort::High], effort_name), help_heading = "Calibration")]
    effort: Option<Effort>,
    /// For nvfp4: calibrate input scales too, and compute in W4A4
    #[arg(long, requires = "calibration", help_heading = "Calibration")]
    activations: bool,
    /// Decides the calibration sample [default: 0], and in run the sampling [default: random]
    #[arg(long, value_name = "N", help_heading = "Calibration")]
    pub(crate) seed: Option<u64>,
}

impl Method {
    pub(crate) fn calibrates(&self) -> bool {
        self.self_calibrate || self.calibrate.is_some()
    }

    pub(crate) fn recipe(&self, format: Option<Format>) -> anyhow::Result<Recipe> {
        if self.seed.is_some() && !self.calibrates() {
            return Err(usage_error("--seed needs --calibrate or --self-calibrate; drop it"));
        }
        Ok(self.recipe_beside_sampling(format))
    }

    /// For a command that has its own use for the seed.
    pub(crate) fn recipe_beside_sampling(&self, format: Option<Format>) -> Recipe {
        let mut recipe = Recipe::default();
        let mut calibration = Calibration::new(self.calibrate.clone());
        calibration.windows = self.calibration_windows.unwrap_or(calibration.windows);
        calibration.seed = self.seed.unwrap_or(calibration.seed);
        calibration.effort = self.effort.unwrap_or_default();
        calibration.mixes_own_text = self.self_calibrate && self.calibrate.is_some();
        (recipe.format, recipe.scale, recipe.skip) = (format, self.scale, self.skip.clone());
        (recipe.block_size, recipe.range) = (self.block_size, self.range);
        (recipe.clip, recipe.scale_shift) = (self.clip, self.scale_shift);
        recipe.calibration = self.calibrates().then_some(calibration);
        recipe.overrides = self.overrides.clone();
        recipe.activations = self.activations;
        recipe
    }
}

#[derive(Args)]
pub(crate) struct Destination {
    /// The folder to create, or a file that ends in .gguf
    #[arg(short, long, value_name = "OUT", help_heading = "Output")]
    output: PathBuf,
    /// [default in quantize: compressed-tensors for nvfp4, bitsandbytes for nf4, and else halfbyte]
    #[arg(long, value_parser = one_of(Layout::ALL, Layout::name), help_heading = "Output")]
    layout: Option<Layout>,
    /// The largest weights file, such as 500MB [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Output")]
    max_shard_size: Option<u64>,
    /// Replace OUT if it exists
    #[arg(long, help_heading = "Output")]
    force: bool,
}

impl Destination {
    pub(crate) fn output(&self) -> Output {
        let mut output = Output::new(&self.output);
        (output.layout, output.force) = (self.layout, self.force);
        output.shard_bytes = self.max_shard_size.unwrap_or(output.shard_bytes);
        output
    }
}

#[derive(Args)]
pub(crate) struct OneFormat {
    /// The format of the Linear layers [default: nvfp4, or that of a quantized model]
    #[arg(long, ignore_case = true, value_parser = one_of(Format::ALL, Format::name), help_heading = "Quantization")]
    pub(crate) format: Option<Format>,
}

#[derive(Args)]
pub(crate) struct Cache {
    /// Bits of the key-value cache: 16, 8 or 4, or K,V for each half [default: 8,4, but 16 in eval]
    #[arg(long, value_name = "BITS", value_parser = parse_cache_bits, help_heading = "Cache")]
    kv: Option<[u32; 2]>,
}

impl Cache {
    /// Four-bit keys cost recall from long contexts.
    pub(crate) const USUAL_BITS: [u32; 2] = [8, 4];

    pub(crate) fn options(&self, default_bits: [u32; 2]) -> kv::Options {
        let [keys, values] = self.kv.unwrap_or(default_bits);
        kv::Options::new(keys, values)
    }
}

/// The bits as `K,V`.
pub(crate) fn cache_name(options: &kv::Options) -> String {
    format!("{},{}", options.keys.bits, options.values.bits)
}

pub(crate) fn report_widening(console: &Console, layers: usize) {
    if layers > 0 {
        console.notice(&format!(
            "{layers} of the layers keep their keys wider than --kv says, \
             because large offsets would drown them"
        ));
    }
}

fn parse_cache_bits(text: &str) -> Result<[u32; 2], &'static str> {
    let (keys, values) = text.split_once(',').unwrap_or((text, text));
    match [keys, values].map(|bits| bits.trim().parse()) {
        [Ok(keys @ (4 | 8 | 16)), Ok(values @ (4 | 8 | 16))] => Ok([keys, values]),
        _ => Err("it must be 16, 8 or 4, or two of those for keys and values, such as 8,4"),
    }
}

fn parse_block_size(text: &str) -> Result<BlockSize, &'static str> {
    match text.parse() {
        Ok(size @ 1..) => Ok(BlockSize::Values(size)),
        _ if text == "tensor" => Ok(BlockSize::Tensor),
        _ => Err("it must be a number from 1 up, or `tensor`"),
    }
}

fn parse_override(text: &str) -> Result<(String, Format), String> {
    let parts = text.rsplit_once('=').filter(|(glob, _)| !glob.is_empty());
    let (glob, name) = parts.ok_or("write a pattern and a format, such as down_proj=q8_0")?;
    match Format::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(name)) {
        Some(&format) => Ok((glob.into(), format)),
        None => {
            let names = Vec::from_iter(Format::ALL.iter().map(|format| format.name()));
            Err(format!("the format must be one of {}", names.join(", ")))
        }
    }
}

fn parse_clip(text: &str) -> Result<Clip, String> {
    let parts =
        text.split_once(':').and_then(|(method, setting)| Some((method, setting.parse().ok()?)));
    let (method, setting) = parts.ok_or("write a method and a number, such as zscore:3")?;
    Clip::new(method, setting).map_err(|error| error.to_string())
}

fn range_name(range: Range) -> &'static str {
    if range == Range::Absmax { "absmax" } else { "minmax" }
}

fn effort_name(effort: Effort) -> &'static str {
    if effort == Effort::High { "high" } else { "fast" }
}

fn scale_name(rule: ScaleRule) -> &'static str {
    if rule == ScaleRule::Max { "max" } else { "search" }
}

/// Parses one of `choices` by its name.
pub(crate) fn one_of<T: Copy + Send + Sync>(
    choices: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().copied().map(name)).try_map(move |text| {
        choices
            .iter()
            .copied()
            .find(|&choice| name(choice).eq_ignore_ascii_case(&text))
            .ok_or("no such choice")
    })
}

pub(crate) fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=u32::MAX.into())
}

/// An error with exit code 2, for a misuse that parsing alone does not show.
pub(crate) fn usage_error(message: &str) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).into()
}

pub(crate) fn parse_size(text: &str) -> Result<u64, &'static str> {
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

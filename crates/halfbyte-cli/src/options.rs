//! The arguments that commands share.

use crate::console::Console;
use clap::Args;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use halfbyte::{Cpu, ScaleRule, kv};
use halfbyte_model::{Format, Observer, Recipe, Source};
use std::sync::Arc;

#[derive(Args)]
pub(crate) struct Common {
    /// A Hugging Face id, a folder, or a .safetensors file beside its config
    model: String,
    /// The branch, tag or commit of a hub model [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// How NVFP4 block scales are chosen: by least error, or from the block maximum [default: search]
    #[arg(long, value_parser = one_of(&[ScaleRule::Search, ScaleRule::Max], scale_name))]
    scale: Option<ScaleRule>,
    /// Leave matching layers unquantized; may be repeated
    #[arg(long, value_name = "GLOB")]
    skip: Vec<String>,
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

    pub(crate) fn recipe(&self, format: Option<Format>) -> Recipe {
        let mut recipe = Recipe::default();
        (recipe.format, recipe.scale, recipe.skip) = (format, self.scale, self.skip.clone());
        recipe
    }
}

#[derive(Args)]
pub(crate) struct OneFormat {
    /// The format of the Linear layers [default: nvfp4, or that of a quantized model]
    #[arg(long, value_parser = one_of(Format::ALL, Format::name))]
    pub(crate) format: Option<Format>,
}

#[derive(Args)]
pub(crate) struct Cache {
    /// Bits of the key-value cache: 16, 8 or 4, or K,V for each half [default: 4, but 16 in eval]
    #[arg(long, value_name = "BITS", value_parser = parse_cache_bits)]
    kv: Option<[u32; 2]>,
}

impl Cache {
    pub(crate) fn options(&self, default_bits: u32) -> kv::Options {
        let [keys, values] = self.kv.unwrap_or([default_bits; 2]);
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

fn scale_name(rule: ScaleRule) -> &'static str {
    if rule == ScaleRule::Max { "max" } else { "search" }
}

/// Parses one of `choices` by its name.
pub(crate) fn one_of<T: Copy + Send + Sync>(
    choices: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().copied().map(name)).try_map(move |text| {
        choices.iter().copied().find(|&choice| name(choice) == text).ok_or("no such choice")
    })
}

pub(crate) fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=u32::MAX.into())
}

/// An error with exit code 2, for a misuse that parsing alone does not show.
pub(crate) fn usage_error(message: &str) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).into()
}

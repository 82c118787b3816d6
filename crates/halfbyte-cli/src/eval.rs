//! `halfbyte eval`

use crate::console::{Console, print_line};
use crate::options::{Cache, Common, Method, at_least, cache_name, one_of, report_widening};
use crate::plot::{self, Point};
use anyhow::{Context, bail};
use halfbyte::Cpu;
use halfbyte_model::{
    Format, Model, Observer, Quality, Recipe, Source, Tokenizer, Windows, evaluate, write_whole,
};
use serde_json::json;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The text to predict: plain text, JSON or JSON Lines, also in gzip
    #[arg(long, value_name = "FILE", help_heading = "Measurement")]
    text: PathBuf,
    /// The unquantized model to compare with, when MODEL is quantized already
    #[arg(long, value_name = "ORIGINAL", help_heading = "Measurement")]
    against: Option<String>,
    /// Tokens in a window
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = at_least(2), help_heading = "Measurement")]
    context: usize,
    /// Windows to read from the start of the text
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = at_least(1), help_heading = "Measurement")]
    windows: usize,
    /// The formats to compare [default: nvfp4, or that of a quantized model]
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = one_of(Format::ALL, Format::name), help_heading = "Quantization")]
    format: Vec<Format>,
    /// Draw quality against bits
    #[arg(long, value_name = "FILE.svg", help_heading = "Measurement")]
    plot: Option<PathBuf>,
    /// Replace the plot if it exists
    #[arg(long, requires = "plot", help_heading = "Measurement")]
    force: bool,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    method: Method,
}

pub(crate) fn execute(arguments: &Arguments, console: &Arc<Console>) -> anyhow::Result<()> {
    match &arguments.plot {
        Some(path) if path.extension().is_none_or(|end| !end.eq_ignore_ascii_case("svg")) => {
            bail!("--plot {} does not end in .svg; rename it", path.display())
        }
        Some(path) if path.exists() && !arguments.force => {
            bail!("{} already exists; pass --force to replace it", path.display())
        }
        _ => {}
    }
    let (cpu, source) = arguments.common.open(console)?;
    let original = arguments.against.as_ref().map(|name| Source::open(name, None, console.clone()));
    let original = original.transpose()?;
    let tokenizer = Tokenizer::load(&source)?;
    let tokens = arguments.context.saturating_mul(arguments.windows);
    let text = Windows::read_start(&arguments.text, &tokenizer, tokens, &**console)?;
    let windows = cut_windows(arguments, &tokenizer, &text)?;
    if let Some(original) = &original {
        if !original.is_original() {
            bail!("--against {} is quantized; name the unquantized model", original.name());
        } else if cut_windows(arguments, &Tokenizer::load(original)?, &text)? != windows {
            bail!("--against {} has another tokenizer; name the original model", original.name());
        }
    }

    let mut models = Vec::new();
    for recipe in recipes(arguments)? {
        models.push(Model::load(&cpu, &source, &recipe)?);
    }
    let unquantized = models.iter().find(|model| model.format() == Format::None);
    let loaded = match &original {
        Some(original) => Some(load_unquantized(&cpu, original)?),
        None if unquantized.is_some() => None,
        None if !source.is_original() => {
            console.notice("pass --against ORIGINAL to get KL and top-1 agreement too");
            None
        }
        None => Some(load_unquantized(&cpu, &source)?),
    };
    if windows.count() < arguments.windows {
        let count = windows.count();
        let asked = arguments.windows;
        console.notice(&format!("the text fills only {count} of the {asked} windows"));
    }
    let (models, reference): (Vec<_>, _) =
        (models.iter().collect(), loaded.as_ref().or(unquantized));
    let cache = arguments.cache.options([16, 16]);
    let results = evaluate(&cpu, &models, &cache, reference, &windows, &**console)?;
    report_widening(
        console,
        results.iter().map(|quality| quality.widened_layers).max().unwrap_or(0),
    );
    if !arguments.common.json {
        print_line("format  bits/weight   tokens  perplexity        KL   top-1")?;
    }
    for (model, &quality) in models.iter().zip(&results) {
        report(model, &cache_name(&cache), quality, arguments.common.json)?;
    }
    if let Some(path) = &arguments.plot {
        write_whole(path, draw(&models, &results)?.as_bytes())?;
    }
    Ok(())
}

fn cut_windows(
    arguments: &Arguments,
    tokenizer: &Tokenizer,
    text: &str,
) -> anyhow::Result<Windows> {
    Windows::new(tokenizer, text, arguments.context, arguments.windows)
        .with_context(|| arguments.text.display().to_string())
}

fn recipes(arguments: &Arguments) -> anyhow::Result<Vec<Recipe>> {
    let recipe = arguments.method.recipe(None)?;
    Ok(if arguments.format.is_empty() { vec![recipe] } else { recipe.for_each(&arguments.format) })
}

/// KL if there is one, which leaves out the reference itself, and else perplexity.
fn draw(models: &[&Model], results: &[Quality]) -> anyhow::Result<String> {
    let has_kl = results.iter().any(|quality| quality.kl > Some(0.0));
    let point = |(model, quality): (&&Model, &Quality)| Point {
        label: model.format().name(),
        bits: model.bits_per_weight(),
        loss: quality.kl.filter(|_| has_kl).unwrap_or(quality.perplexity).min(1e30),
    };
    let points =
        Vec::from_iter(models.iter().zip(results).map(point).filter(|point| point.loss > 0.0));
    Ok(plot::draw(&points, if has_kl { "KL divergence" } else { "perplexity" })?)
}

fn load_unquantized(cpu: &Cpu, source: &Source) -> halfbyte_model::Result<Model> {
    let mut recipe = Recipe::default();
    recipe.format = Some(Format::None);
    Model::load(cpu, source, &recipe)
}

fn report(model: &Model, kv: &str, quality: Quality, json: bool) -> anyhow::Result<()> {
    let Quality { tokens, perplexity, kl, top1, .. } = quality;
    let format = model.format().name();
    let bits = model.bits_per_weight();
    if json {
        return print_line(json!({
            "format": format,
            "bits_per_weight": bits,
            "activations": model.quantizes_activations(),
            "kv": kv,
            "tokens": tokens,
            "perplexity": perplexity,
            "kl": kl,
            "top1": top1,
        }));
    }
    let format = if model.quantizes_activations() { "w4a4" } else { format };
    let kl = kl.map_or("-".into(), |kl| format!("{kl:.5}"));
    let top1 = top1.map_or("-".into(), |share| format!("{:.1}%", 100.0 * share));
    print_line(format!(
        "{format:6}  {bits:11.2}  {tokens:7}  {perplexity:10.3}  {kl:>8}  {top1:>6}"
    ))
}

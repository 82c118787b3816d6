//! `halfbyte bench`

use crate::console::{Console, print_line, size};
use crate::options::{Cache, Common, Method, OneFormat, at_least, cache_name, report_widening};
use anyhow::bail;
use clap::builder::RangedU64ValueParser;
use halfbyte_model::{Batch, Logits, Model, Observer, Result};
use serde_json::json;
use std::sync::Arc;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Tokens to prefill, from an empty cache
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = at_least(1), help_heading = "Measurement")]
    prompt_tokens: usize,
    /// Tokens to decode, one at a time
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = at_least(1), help_heading = "Measurement")]
    tokens: usize,
    /// Tokens already in the cache when decoding starts
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = at_least(0), help_heading = "Measurement")]
    depth: usize,
    /// Sequences to decode at once. The rate is their total
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024), help_heading = "Measurement")]
    batch: usize,
    /// Timed runs of each kind, of which the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = at_least(1), help_heading = "Measurement")]
    repetitions: usize,
    #[command(flatten)]
    format: OneFormat,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    method: Method,
}

pub(crate) fn execute(arguments: &Arguments, console: &Arc<Console>) -> anyhow::Result<()> {
    let &Arguments { prompt_tokens, tokens, depth, batch, repetitions, .. } = arguments;
    let (cpu, source) = arguments.common.open(console)?;
    let model = Model::load(&cpu, &source, &arguments.method.recipe(arguments.format.format)?)?;
    let lengths = [("--prompt-tokens", prompt_tokens), ("--depth plus --tokens", depth + tokens)];
    if let Some((what, len)) = lengths.iter().find(|(_, len)| *len > model.context()) {
        bail!("{what} is {len}, but the model's context holds {}; lower it", model.context());
    }
    // Sequences differ, so that they do not all choose the same experts.
    let text = |sequence: usize| {
        let positions = 0..prompt_tokens.max(depth + tokens);
        Vec::from_iter(
            positions.map(|i| ((i * 7919 + sequence * 104_729) % model.vocabulary()) as u32),
        )
    };
    let texts = Vec::from_iter((0..batch).map(text));

    let cache = arguments.cache.options(Cache::USUAL_BITS);
    let mut timer = Timer { batch: Batch::new(&cpu, &model, batch, &cache)?, repetitions, console };
    let prefill = timer.prefill(&texts[0][..prompt_tokens])?;
    let decode = timer.decode(&texts, depth, tokens)?;

    report_widening(console, timer.batch.widened_layers());
    let memory = timer.batch.kv_memory();
    let kernels = cpu.kernels().name();
    let threads = cpu.threads();
    let format = model.format().name();
    let kv = cache_name(&cache);
    if arguments.common.json {
        return print_line(json!({
            "format": format,
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
            "batch": batch,
            "kv": kv,
            "kv_bytes": memory.bytes,
            "kv_fp16_bytes": memory.fp16_bytes,
            "kernels": kernels,
            "threads": threads,
        }));
    }
    print_line(format!("prefill  {prefill:.1} tokens/s ({prompt_tokens} tokens)"))?;
    let each = if batch > 1 { format!(", in each of {batch} sequences") } else { String::new() };
    print_line(format!("decode   {decode:.1} tokens/s ({tokens} tokens after {depth}{each})"))?;
    let [used, plain] = [memory.bytes, memory.fp16_bytes].map(|bytes| size(bytes as u64));
    print_line(format!("cache    {used} at {kv} bits (fp16: {plain})"))?;
    print_line(format!("setup    {format}, {kernels} kernels, {threads} threads"))
}

struct Timer<'a> {
    batch: Batch<'a>,
    repetitions: usize,
    console: &'a Console,
}

impl Timer<'_> {
    /// Tokens a second, into one empty sequence.
    fn prefill(&mut self, tokens: &[u32]) -> Result<f64> {
        // An untimed pass allocates the working memory.
        self.batch.prefill(0, &tokens[..tokens.len().min(256)])?;
        let seconds = self.median_seconds("timing prefill", |batch| {
            batch.truncate(0);
            let start = Instant::now();
            batch.prefill(0, tokens)?;
            Ok(start.elapsed())
        })?;
        Ok(tokens.len() as f64 / seconds)
    }

    /// Tokens a second over all sequences, as in greedy decoding without drafts.
    fn decode(&mut self, texts: &[Vec<u32>], depth: usize, tokens: usize) -> Result<f64> {
        let step = |batch: &mut Batch, position: usize| {
            let next = Vec::from_iter(texts.iter().map(|text| &text[position..=position]));
            batch.step(&next, Logits::Top(1)).map(drop)
        };
        self.batch.truncate(0);
        for (index, text) in texts.iter().enumerate().filter(|_| depth > 0) {
            self.batch.prefill(index, &text[..depth])?;
        }
        let seconds = self.median_seconds("timing decode", |batch| {
            // Feeding the last token again brings back, untimed, what a sliding window has freed.
            batch.truncate(depth.saturating_sub(1));
            if depth > 0 {
                step(batch, depth - 1)?;
            }
            let start = Instant::now();
            (depth..depth + tokens).try_for_each(|position| step(batch, position))?;
            Ok(start.elapsed())
        })?;
        Ok((tokens * texts.len()) as f64 / seconds)
    }

    fn median_seconds(
        &mut self,
        task: &str,
        time: impl Fn(&mut Batch) -> Result<Duration>,
    ) -> Result<f64> {
        let mut times = Vec::new();
        for done in 0..self.repetitions {
            self.console.progress(task, done as u64, self.repetitions as u64);
            times.push(time(&mut self.batch)?);
        }
        self.console.clear();
        times.sort();
        Ok(times[times.len() / 2].as_secs_f64())
    }
}

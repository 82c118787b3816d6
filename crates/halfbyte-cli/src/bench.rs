//! `halfbyte bench`

use crate::console::{Console, print_line, size};
use crate::options::{Cache, Common, Method, OneFormat, at_least, cache_name, report_widening};
use anyhow::bail;
use halfbyte_model::{Model, Observer, Result, Session};
use serde_json::json;
use std::sync::Arc;
use std::time::Instant;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Tokens to prefill, from an empty cache
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = at_least(1))]
    prompt_tokens: usize,
    /// Tokens to decode, one at a time
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = at_least(1))]
    tokens: usize,
    /// Tokens already in the cache when decoding starts
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = at_least(0))]
    depth: usize,
    /// Timed runs of each kind, of which the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = at_least(1))]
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
    let &Arguments { prompt_tokens, tokens, depth, repetitions, .. } = arguments;
    let (cpu, source) = arguments.common.open(console)?;
    let model = Model::load(&cpu, &source, &arguments.method.recipe(arguments.format.format)?)?;
    let lengths = [("--prompt-tokens", prompt_tokens), ("--depth plus --tokens", depth + tokens)];
    if let Some((what, len)) = lengths.iter().find(|(_, len)| *len > model.context()) {
        bail!("{what} is {len}, but the model's context holds {}; lower it", model.context());
    }
    // Speed does not depend on which tokens they are.
    let text =
        (0..prompt_tokens.max(depth + tokens)).map(|i| (i * 7919 % model.vocabulary()) as u32);
    let text: Vec<_> = text.collect();

    let cache = arguments.cache.options(4);
    let mut timer =
        Timer { session: Session::with_cache(&cpu, &model, &cache)?, repetitions, console };
    // An untimed pass allocates the working memory.
    timer.session.feed(&text[..prompt_tokens.min(256)])?;
    let prefill =
        timer.tokens_per_second("timing prefill", 0, &text[..prompt_tokens], prompt_tokens)?;
    timer.session.truncate(0);
    if depth > 0 {
        timer.session.feed(&text[..depth])?;
    }
    let decode = timer.tokens_per_second("timing decode", depth, &text[depth..][..tokens], 1)?;

    report_widening(console, timer.session.widened_layers());
    let (memory, kernels, threads) =
        (timer.session.kv_memory(), cpu.kernels().name(), cpu.threads());
    let (format, kv) = (model.format().name(), cache_name(&cache));
    if arguments.common.json {
        return print_line(json!({
            "format": format,
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
            "kv": kv,
            "kv_bytes": memory.bytes,
            "kv_fp16_bytes": memory.fp16_bytes,
            "kernels": kernels,
            "threads": threads,
        }));
    }
    print_line(format!("prefill  {prefill:.1} tokens/s ({prompt_tokens} tokens)"))?;
    print_line(format!("decode   {decode:.1} tokens/s ({tokens} tokens after {depth})"))?;
    let [used, plain] = [memory.bytes, memory.fp16_bytes].map(|bytes| size(bytes as u64));
    print_line(format!("cache    {used} at {kv} bits (fp16: {plain})"))?;
    print_line(format!("setup    {format}, {kernels} kernels, {threads} threads"))
}

struct Timer<'a> {
    session: Session<'a>,
    repetitions: usize,
    console: &'a Console,
}

impl Timer<'_> {
    /// The median rate of feeding `tokens` in batches, after the first `depth` of the session.
    fn tokens_per_second(
        &mut self,
        task: &str,
        depth: usize,
        tokens: &[u32],
        batch: usize,
    ) -> Result<f64> {
        let mut times = Vec::new();
        for done in 0..self.repetitions {
            self.console.progress(task, done as u64, self.repetitions as u64);
            // Feeding the last token again brings back, untimed, what a sliding window has freed.
            let last = depth.checked_sub(1).map(|last| self.session.tokens()[last]);
            self.session.truncate(depth.saturating_sub(1));
            if let Some(last) = last {
                self.session.feed(&[last])?;
            }
            let start = Instant::now();
            for batch in tokens.chunks(batch) {
                self.session.feed(batch)?;
            }
            times.push(start.elapsed());
        }
        self.console.clear();
        times.sort();
        Ok(tokens.len() as f64 / times[times.len() / 2].as_secs_f64())
    }
}

//! Times attention at 4,096 tokens for each kernel set and width. Prints a JSON object per line.

use halfbyte::kv::{Attention, LayerCache, Options, Shape, View};
use halfbyte::{Cpu, Kernels, Result};
use std::time::{Duration, Instant};

const TOKENS: usize = 4096;
/// Enough layers to hold this many values, so that decoding reads from memory as a model's does.
const VALUES: usize = 200_000_000;

fn best_seconds(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed() < Duration::from_millis(300) {
        let before = Instant::now();
        work()?;
        times.push(before.elapsed().as_secs_f64());
    }
    Ok(times.into_iter().fold(f64::INFINITY, f64::min))
}

fn main() -> Result<()> {
    let (fastest, mut rng) = (Cpu::from_env(None)?, fastrand::Rng::with_seed(0));
    let data: Vec<f32> = (0..TOKENS * 1024).map(|_| rng.f32() + rng.f32() - 1.0).collect();
    for (heads, group, head_size) in [(3, 3, 64), (16, 1, 64), (4, 4, 128), (2, 8, 128)] {
        let (shape, width) = (Shape { batch: 1, heads, head_size }, heads * head_size);
        let (tokens, attention) = (&data[..TOKENS * width], Attention::new(heads * group, 0.1));
        for bits in [4, 8, 16] {
            let empty = LayerCache::new(shape, &Options::new(bits, bits))?;
            let (mut layers, start) = (vec![empty; VALUES / 2 / tokens.len()], Instant::now());
            for layer in &mut layers {
                layer.append(&fastest, tokens, tokens)?;
            }
            let append = VALUES as f64 / start.elapsed().as_secs_f64() / 1e6;
            for kernels in Kernels::available().into_iter().skip(1) {
                let cpu = Cpu::new(fastest.threads(), kernels)?;
                let attend = |view: &View, output: &mut [f32]| {
                    view.attend(&cpu, &attention, &data[..output.len()], output)
                };
                let mut output = vec![0.0; 256 * group * width];
                let decode = best_seconds(|| {
                    layers
                        .iter()
                        .try_for_each(|cache| attend(cache.view(), &mut output[..group * width]))
                })? / layers.len() as f64;
                let prefill = best_seconds(|| attend(layers[0].view(), &mut output))?;
                println!(
                    r#"{{"heads":{heads},"group":{group},"size":{head_size},"bits":{bits},"kernels":"{}","decode_us":{:.0},"decode_GB/s":{:.1},"prefill_GFLOP/s":{:.0},"append_M/s":{append:.0}}}"#,
                    kernels.name(),
                    decode * 1e6,
                    layers[0].memory().bytes as f64 / decode / 1e9,
                    (4 * output.len() * (TOKENS - 128)) as f64 / prefill / 1e9,
                );
            }
        }
    }
    Ok(())
}

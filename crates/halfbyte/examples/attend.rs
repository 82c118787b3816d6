//! Prefills a 4-bit and a 16-bit cache from plain slices, decodes a token, and compares them.

use halfbyte::kv::{Attention, LayerCache, Options, Shape};
use halfbyte::{Cpu, Result};

const SHAPE: Shape = Shape { batch: 1, heads: 2, head_size: 64 };
const QUERY_HEADS: usize = 8;
const PROMPT_TOKENS: usize = 4095;

/// Returns the last token's output, as `[head][channel]`.
fn decode_after_prompt(cpu: &Cpu, bits: u32) -> Result<Vec<f32>> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut random = |len: usize| Vec::from_iter((0..len).map(|_| 4.0 * rng.f32() - 2.0));
    let attention = Attention::new(QUERY_HEADS, (SHAPE.head_size as f32).sqrt().recip());
    let (mut cache, mut output) = (LayerCache::new(SHAPE, &Options::new(bits, bits))?, vec![]);

    for tokens in [PROMPT_TOKENS, 1] {
        // Each is `[token][head][channel]`, as a projection leaves it.
        let [queries, keys, values] = [QUERY_HEADS, SHAPE.heads, SHAPE.heads]
            .map(|heads| random(tokens * heads * SHAPE.head_size));
        output.resize(queries.len(), 0.0);
        cache.append(cpu, &keys, &values)?.attend(cpu, &attention, &queries, &mut output)?;
    }
    let memory = cache.memory();
    println!(
        "{bits:2} bits: {:7} bytes, {:.2} times smaller than fp16",
        memory.bytes,
        memory.ratio()
    );
    Ok(output)
}

fn main() -> Result<()> {
    let cpu = Cpu::from_env(None)?;
    let (exact, packed) = (decode_after_prompt(&cpu, 16)?, decode_after_prompt(&cpu, 4)?);
    let error: f32 = exact.iter().zip(&packed).map(|(a, b)| (a - b).powi(2)).sum();
    let size: f32 = exact.iter().map(|a| a * a).sum();
    println!("relative difference of the outputs: {:.3}", (error / size).sqrt());
    Ok(())
}

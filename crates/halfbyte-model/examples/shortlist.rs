//! Counts how often the narrow head misses: `shortlist MODEL TEXT WINDOWS`.
//!
//! At each position of the text, it misses if the largest logits are not just those of the full
//! head. A JSON object is printed for greedy decoding, and one for the default `top_k`.

use halfbyte::{Cpu, kv};
use halfbyte_model::{Batch, Logits, Model, Recipe, Source, Tokenizer, read_text};
use serde_json::json;
use std::sync::Arc;

const WINDOW_TOKENS: usize = 512;
const STEP_TOKENS: usize = 32;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, text, windows] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: shortlist MODEL TEXT WINDOWS".into());
    };
    let cpu = Cpu::from_env(None)?;
    let source = Source::open(model, None, Arc::new(|notice: &str| eprintln!("{notice}")))?;
    let model = Model::load(&cpu, &source, &Recipe::default())?;
    let tokens = Tokenizer::load(&source)?.encode(&read_text(text.as_ref())?, false)?;
    let (cache, vocabulary) = (kv::Options::new(16, 16), model.vocabulary());

    let mut batch = Batch::new(&cpu, &model, 1, &cache)?;
    let (mut positions, mut misses) = (0, [(1, 0), (50, 0)]);
    for window in tokens.chunks(WINDOW_TOKENS).take(windows.parse()?) {
        batch.truncate(0);
        for (step, tokens) in window.chunks(STEP_TOKENS).enumerate() {
            let exact = batch.step(&[tokens], Logits::All)?.to_vec();
            for (count, misses) in &mut misses {
                batch.truncate(step * STEP_TOKENS);
                let found = batch.step(&[tokens], Logits::Top(*count))?;
                let rows = exact.chunks(vocabulary).zip(found.chunks(vocabulary));
                *misses +=
                    rows.filter(|(exact, found)| top(exact, *count) != top(found, *count)).count();
            }
            positions += tokens.len();
        }
    }
    for (count, misses) in misses {
        println!("{}", json!({"top_k": count, "positions": positions, "misses": misses}));
    }
    Ok(())
}

fn top(logits: &[f32], count: usize) -> Vec<(usize, f32)> {
    let by_logit = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut ranked = Vec::from_iter(logits.iter().copied().enumerate());
    ranked.select_nth_unstable_by(count, by_logit);
    ranked.truncate(count);
    ranked.sort_by(by_logit);
    ranked
}

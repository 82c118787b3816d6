//! Checks that drafts change no logit: `drafts MODEL CACHE_BITS TOKENS`.
//!
//! One sequence takes random tokens one at a time. Two more take them in drafts of random lengths,
//! whose ends are wrong and are taken back. It prints how many rows were compared, or fails.

use halfbyte::{Cpu, kv};
use halfbyte_model::{Batch, Logits, Model, Recipe, Source};
use std::sync::Arc;

const PROMPT_TOKENS: usize = 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, bits, len] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: drafts MODEL CACHE_BITS TOKENS".into());
    };
    let cpu = Cpu::from_env(None)?;
    let source = Source::open(model, None, Arc::new(|notice: &str| eprintln!("{notice}")))?;
    let model = Model::load(&cpu, &source, &Recipe::default())?;
    let (cache, vocabulary) = (kv::Options::new(bits.parse()?, bits.parse()?), model.vocabulary());
    let (len, mut rng) = (len.parse::<usize>()?, fastrand::Rng::with_seed(0));
    let mut draw = |count: usize| Vec::from_iter((0..count).map(|_| rng.u32(..vocabulary as u32)));

    let prompt = draw(PROMPT_TOKENS);
    let mut plain = Batch::new(&cpu, &model, 1, &cache)?;
    let mut drafting = Batch::new(&cpu, &model, 2, &cache)?;
    plain.prefill(0, &prompt)?;
    drafting.prefill(0, &prompt)?;
    drafting.prefill(1, &prompt)?;
    let mut position = PROMPT_TOKENS;
    while position < len {
        let right = draw(1 + position % 7);
        let drafts = [position % 5, position % 9].map(|wrong| [&right[..], &draw(wrong)].concat());
        let found = drafting.step(&[&drafts[0], &drafts[1]], Logits::All)?;
        let (first, second) = found.split_at(drafts[0].len() * vocabulary);
        let rows = first.chunks(vocabulary).zip(second.chunks(vocabulary));
        for (&token, (first, second)) in right.iter().zip(rows) {
            let expected = plain.step(&[&[token]], Logits::All)?;
            if first != expected || second != expected {
                return Err(format!("the logits differ at position {position}").into());
            }
            position += 1;
        }
        drafting.truncate(position);
    }
    println!("{}", position - PROMPT_TOKENS);
    Ok(())
}

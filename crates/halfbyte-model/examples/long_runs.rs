//! Measures what long runs add to the KL from the unquantized model: `long_runs MODEL TEXT WINDOWS`.
//!
//! It prints a JSON object with the KL of NVFP4 weights on the block kernels and with long runs, and
//! the standard error of their difference. Without VNNI both are the same.

use halfbyte::Cpu;
use halfbyte_model::{Format, Model, Recipe, Session, Source, Tokenizer, read_text};
use serde_json::json;
use std::sync::Arc;

const WINDOW_TOKENS: usize = 512;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, text, windows] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: long_runs MODEL TEXT WINDOWS".into());
    };
    let cpu = Cpu::from_env(None)?;
    let source = Source::open(model, None, Arc::new(|notice: &str| eprintln!("{notice}")))?;
    let mut unquantized = Recipe::default();
    unquantized.format = Some(Format::None);
    let original = Model::load(&cpu, &source, &unquantized)?;
    let model = Model::load(&cpu, &source, &Recipe::default())?;
    let tokens = Tokenizer::load(&source)?.encode(&read_text(text.as_ref())?, false)?;

    let (mut in_blocks, mut in_runs) = (Vec::new(), Vec::new());
    for window in tokens.chunks(WINDOW_TOKENS).take(windows.parse()?) {
        let expected = log_probabilities(Session::new(&cpu, &original)?, window)?;
        let divergences = |session| -> halfbyte_model::Result<Vec<f64>> {
            let found = log_probabilities(session, window)?;
            Ok(expected.iter().zip(&found).map(|(p, q)| divergence(p, q)).collect())
        };
        in_blocks.extend(divergences(Session::new(&cpu, &model)?.precise())?);
        in_runs.extend(divergences(Session::new(&cpu, &model)?)?);
    }
    let changes =
        Vec::from_iter(in_runs.iter().zip(&in_blocks).map(|(runs, blocks)| runs - blocks));
    let added = mean(&changes);
    let variance = mean(&Vec::from_iter(changes.iter().map(|change| (change - added).powi(2))));
    let error = (variance / changes.len() as f64).sqrt();
    let (blocks, runs) = (mean(&in_blocks), mean(&in_runs));
    println!("{}", json!({"blocks": blocks, "long_runs": runs, "added": added, "error": error}));
    Ok(())
}

fn log_probabilities(
    mut session: Session,
    tokens: &[u32],
) -> halfbyte_model::Result<Vec<Vec<f32>>> {
    let logits = session.feed_all(tokens)?;
    let normalize = |row: &[f32]| {
        let peak = row.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = row.iter().map(|logit| f64::from((logit - peak).exp())).sum();
        let shift = peak + total.ln() as f32;
        row.iter().map(|logit| logit - shift).collect()
    };
    Ok(logits.chunks(logits.len() / tokens.len()).map(normalize).collect())
}

fn divergence(expected: &[f32], found: &[f32]) -> f64 {
    expected.iter().zip(found).map(|(p, q)| f64::from(p.exp() * (p - q))).sum()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

//! Computes logits: `logits MODEL FORMAT BATCHES`, where `BATCHES` is JSON such as `[[5, 9], [2]]`.
//!
//! The batches are fed one after another. Each token's logits go to stdout as little-endian `f32`.

use halfbyte::Cpu;
use halfbyte_model::{Format, Model, Recipe, Session, Source};
use std::io::Write;
use std::sync::Arc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, format, batches] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: logits MODEL FORMAT BATCHES".into());
    };
    let cpu = Cpu::from_env(None)?;
    let source = Source::open(model, None, Arc::new(|notice: &str| eprintln!("{notice}")))?;
    let mut recipe = Recipe::default();
    recipe.format = Some(*Format::ALL.iter().find(|f| f.name() == format).ok_or("unknown format")?);
    let model = Model::load(&cpu, &source, &recipe)?;

    let mut session = Session::new(&cpu, &model)?;
    for batch in serde_json::from_str::<Vec<Vec<u32>>>(batches)? {
        std::io::stdout().write_all(bytemuck::cast_slice(session.feed_all(&batch)?))?;
    }
    Ok(())
}

//! Computes logits: `logits MODEL FORMAT STEPS [CACHE_BITS]`, where `STEPS` is JSON such as
//! `[[5, 9], [2], 1, {"last": [7, 3]}]`.
//!
//! The format may be `stored`, for a quantized model.
//! A list of tokens is fed, and a number truncates the sequence to that length.
//! The step `"precise"` turns long runs off, as `eval` does.
//! Each token's logits, or only the last one's, go to stdout as little-endian `f32`.

use halfbyte::{Cpu, kv};
use halfbyte_model::{Format, Model, Recipe, Session, Source};
use serde_json::{Value, from_value};
use std::io::Write;
use std::sync::Arc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, format, steps, bits @ ..] = &std::env::args().skip(1).collect::<Vec<_>>()[..]
    else {
        return Err("usage: logits MODEL FORMAT STEPS [CACHE_BITS]".into());
    };
    let cpu = Cpu::from_env(None)?;
    let source = Source::open(model, None, Arc::new(|notice: &str| eprintln!("{notice}")))?;
    let mut recipe = Recipe::default();
    if format != "stored" {
        let known = Format::ALL.iter().find(|known| known.name() == format);
        recipe.format = Some(*known.ok_or("unknown format")?);
    }
    let model = Model::load(&cpu, &source, &recipe)?;

    let bits = bits.first().map_or(Ok(16), |bits| bits.parse())?;
    let mut session = Session::with_cache(&cpu, &model, &kv::Options::new(bits, bits))?;
    for step in serde_json::from_str::<Vec<Value>>(steps)? {
        let logits = match step {
            Value::Array(_) => session.feed_all(&from_value::<Vec<u32>>(step)?)?,
            Value::Object(_) => session.feed(&from_value::<Vec<u32>>(step["last"].clone())?)?,
            Value::String(word) if word == "precise" => {
                session = session.precise();
                continue;
            }
            _ => {
                session.truncate(from_value(step)?);
                continue;
            }
        };
        std::io::stdout().write_all(bytemuck::cast_slice(logits))?;
    }
    Ok(())
}

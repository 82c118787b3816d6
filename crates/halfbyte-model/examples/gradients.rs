//! Runs the backward pass: `gradients MODEL WINDOWS`, where `WINDOWS` is JSON such as `[[5, 9], [2]]`.
//!
//! The gradient of the sum of each token's own logit, at the first layer's input, goes to stdout as
//! little-endian `f32`.

use halfbyte::Cpu;
use halfbyte_model::{Source, stream_gradient};
use std::io::Write;
use std::sync::Arc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, windows] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: gradients MODEL WINDOWS".into());
    };
    let source = Source::open(model, None, Arc::new(|notice: &str| eprintln!("{notice}")))?;
    let windows: Vec<Vec<u32>> = serde_json::from_str(windows)?;
    let gradient = stream_gradient(&Cpu::from_env(None)?, &source, &windows)?;
    Ok(std::io::stdout().write_all(bytemuck::cast_slice(&gradient))?)
}

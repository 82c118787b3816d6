//! Times the encoder and the packed products for each kernel set. Prints a JSON object per line.

mod common;

use common::median_seconds;
use half::bf16;
use halfbyte::format::{Matrix, Nvfp4};
use halfbyte::linear::{Linear, Scratch};
use halfbyte::{Cpu, Kernels, Result, ScaleRule};

const SIDE: usize = 4096;

fn main() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    let values: Vec<f32> = (0..SIDE * SIDE).map(|_| rng.f32() + rng.f32() - 1.0).collect();
    let narrow: Vec<_> = values.iter().copied().map(bf16::from_f32).collect();
    let matrix = Matrix::new(&narrow[..], SIDE, SIDE)?;
    let (threads, weights) = (Cpu::from_env(None)?.threads(), (SIDE * SIDE) as f64);
    for kernels in Kernels::available().into_iter().skip(1) {
        let cpu = Cpu::new(threads, kernels)?;
        let report = |what: &str, unit: &str, rate: f64| {
            let kernels = kernels.name();
            println!(
                r#"{{"kernels":"{kernels}","what":"{what}","unit":"{unit}","rate":{rate:.1}}}"#
            );
        };
        for (what, rule) in [("encode max", ScaleRule::Max), ("encode search", ScaleRule::Search)] {
            let seconds = median_seconds(|| Nvfp4::encode(&cpu, matrix, rule))?;
            report(what, "M weights/s", weights / seconds / 1e6);
        }
        let layer = Linear::from_nvfp4(&cpu, &Nvfp4::encode(&cpu, matrix, ScaleRule::Max)?)?;
        for tokens in [1, 8, 256] {
            let (input, mut output) = (&values[..tokens * SIDE], vec![0.0; tokens * SIDE]);
            let scratch = &mut Scratch::default();
            let seconds = median_seconds(|| layer.forward(&cpu, input, &mut output, scratch))?;
            let operations = 2.0 * weights * tokens as f64;
            report(&format!("product, batch of {tokens}"), "GOP/s", operations / seconds / 1e9);
        }
    }
    Ok(())
}

//! Times the kernels of mixtures of experts, gated delta nets and MXFP4, each product beside a dense
//! NVFP4 one. Prints a JSON object per line. Arguments choose among the groups in `main`.

mod common;

use common::best_seconds;
use fastrand::Rng;
use halfbyte::calibrate::{Feedback, Moments};
use halfbyte::format::{Blocks, Blockwise, Levels, Matrix, Mxfp4, Nvfp4, Packed, Q8_0};
use halfbyte::linear::{GateUp, Linear, Routing, Scratch, experts_down, experts_up};
use halfbyte::ops::{Activation, DeltaRule, ShortConv, Strided, gate, softcap};
use halfbyte::{Cpu, Result, ScaleRule};

/// Products take turns among layers with this many weights in all, so that they come from memory.
const COLD_WEIGHTS: usize = 1 << 28;

fn report(cpu: &Cpu, what: &str, unit: &str, rate: f64) {
    let kernels = cpu.kernels().name();
    println!(r#"{{"kernels":"{kernels}","what":"{what}","unit":"{unit}","rate":{rate:.1}}}"#);
}

fn random(len: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(len as u64);
    (0..len).map(|_| rng.f32() + rng.f32() - 1.0).collect()
}

fn encode(cpu: &Cpu, format: &str, rows: usize, columns: usize) -> Result<Packed> {
    let values = random(rows * columns);
    let matrix = Matrix::new(&values[..], rows, columns)?;
    let levels = match format {
        "nvfp4" => return Nvfp4::encode(cpu, matrix, ScaleRule::Max).map(Packed::Nvfp4),
        "mxfp4" => return Mxfp4::encode(cpu, matrix, ScaleRule::Max).map(Packed::Mxfp4),
        "q8_0" => return Q8_0::encode(cpu, matrix).map(Packed::Q8_0),
        "q4_0" => Levels::Q4_0,
        "nf4" => Levels::Nf4,
        "int5" => Levels::Int(5),
        other => unreachable!("no format is called {other}"),
    };
    let (encoded, _) = Blockwise::encode(cpu, matrix, Blocks::new(levels), ScaleRule::Max, None)?;
    Ok(Packed::Blockwise(encoded))
}

/// `count` gated units, each with a copy of the same weights.
fn units(
    cpu: &Cpu,
    format: &str,
    count: usize,
    (columns, width): (usize, usize),
) -> Result<(Vec<GateUp>, Vec<Linear>)> {
    let up = encode(cpu, format, 2 * width, columns)?;
    let down = encode(cpu, format, columns, width)?;
    let unit =
        |_| Ok((GateUp::Halves(Linear::from_packed(cpu, &up)?), Linear::from_packed(cpu, &down)?));
    (0..count).map(unit).collect()
}

fn experts(cpu: &Cpu) -> Result<()> {
    const TOP_K: usize = 8;
    for (format, count, columns, width) in [
        ("nvfp4", 32, 1024, 512),
        ("mxfp4", 32, 1024, 512),
        ("q4_0", 32, 1024, 512),
        ("nvfp4", 128, 2048, 768),
    ] {
        let token_weights = 3 * TOP_K * columns * width;
        let layers = COLD_WEIGHTS.div_ceil(3 * count * columns * width);
        let (ups, downs) = units(cpu, format, layers * count, (columns, width))?;
        let dense_layers = COLD_WEIGHTS.div_ceil(token_weights);
        let dense = units(cpu, format, dense_layers, (columns, TOP_K * width))?;

        for tokens in [1, 16, 512] {
            let (input, mut logits) = (random(tokens * columns), random(64 * tokens * count));
            if tokens > 1 {
                // Trained routers favour some experts.
                let biases = random(count);
                logits.iter_mut().zip(biases.iter().cycle()).for_each(|(x, bias)| *x += bias);
            }
            let mut hidden = vec![0.0; tokens * TOP_K * width];
            let mut output = vec![0.0; tokens * columns];
            let (mut routing, scratch) = (Routing::default(), &mut Scratch::default());
            let layers = ups.chunks(count).zip(downs.chunks(count));
            let mut cases = layers.cycle().zip(logits.chunks(tokens * count).cycle());
            let sparse_seconds = best_seconds(|| {
                let ((ups, downs), logits) = cases.next().expect("a cycle never ends");
                routing.fill(logits, count, TOP_K, true, None)?;
                experts_up(cpu, ups, Activation::Silu, &routing, &input, &mut hidden, scratch)?;
                experts_down(cpu, downs, &routing, &hidden, &mut output, scratch)
            })?;
            let mut cases = dense.0.iter().zip(&dense.1).cycle();
            let dense_seconds = best_seconds(|| {
                let (up, down) = cases.next().expect("a cycle never ends");
                up.forward(cpu, Activation::Silu, &input, &mut hidden, scratch)?;
                down.forward(cpu, &hidden, &mut output, scratch)
            })?;
            let operations = (2 * tokens * token_weights) as f64 / 1e9;
            let what = format!(
                "{TOP_K} of {count} {format} experts of {columns} × {width}, batch of {tokens}"
            );
            report(cpu, &what, "GOP/s", operations / sparse_seconds);
            report(cpu, &format!("dense, as {what}"), "GOP/s", operations / dense_seconds);
        }
    }
    Ok(())
}

fn delta_rule(cpu: &Cpu) -> Result<()> {
    /// As many states as a small Qwen3.5 has, so that they do not stay in the caches.
    const LAYERS: usize = 18;
    for value_heads in [16, 32] {
        let rule = DeltaRule { key_heads: 16, value_heads, key_size: 128, value_size: 128 };
        let mut states = vec![vec![0.0; rule.state_len()]; LAYERS];
        for tokens in [1, 4, 8, 12, 16, 512] {
            let qkv = random(tokens * (2 * rule.key_heads + value_heads) * 128);
            let (log_decay, beta) =
                (vec![-0.1; tokens * value_heads], vec![0.5; tokens * value_heads]);
            let (mut output, mut layer) = (vec![0.0; tokens * value_heads * 128], 0);
            let seconds = best_seconds(|| {
                layer = (layer + 1) % LAYERS;
                rule.apply(cpu, &mut states[layer], &qkv, &log_decay, &beta, &mut output)
            })?;
            // Only the three products with the state count.
            let operations = (6 * tokens * rule.state_len()) as f64;
            let what = format!("delta rule, {value_heads} value heads, batch of {tokens}");
            report(cpu, &what, "GFLOP/s", operations / seconds / 1e9);
        }
    }
    Ok(())
}

fn elementwise(cpu: &Cpu) -> Result<()> {
    const CHANNELS: usize = 6144;
    let conv = ShortConv::new(&random(4 * CHANNELS), None, CHANNELS, true)?;
    let mut state = vec![0.0; conv.state_len()];
    for tokens in [1, 512] {
        let (values, mut output) = (random(tokens * CHANNELS), vec![0.0; tokens * CHANNELS]);
        let input = Strided { values: &values, stride: CHANNELS };
        let times = [
            ("convolution", best_seconds(|| conv.apply(cpu, &mut state, input, &mut output))?),
            (
                "soft cap",
                best_seconds(|| {
                    softcap(cpu, &mut output, 30.0);
                    Ok(())
                })?,
            ),
            (
                "copy and gate with GELU",
                best_seconds(|| {
                    output.copy_from_slice(&values);
                    gate(cpu, Activation::GeluTanh, input, &mut output, CHANNELS)
                })?,
            ),
        ];
        for (what, seconds) in times {
            let rate = values.len() as f64 / seconds / 1e6;
            report(cpu, &format!("{what}, batch of {tokens}"), "M values/s", rate);
        }
    }
    Ok(())
}

fn formats(cpu: &Cpu) -> Result<()> {
    const SIDE: usize = 2048;
    let (values, weights) = (random(SIDE * SIDE), (SIDE * SIDE) as f64);
    let matrix = Matrix::new(&values[..], SIDE, SIDE)?;
    for rule in [ScaleRule::Max, ScaleRule::Search] {
        let seconds = best_seconds(|| Mxfp4::encode(cpu, matrix, rule))?;
        report(cpu, &format!("mxfp4, encode {rule:?}"), "M weights/s", weights / seconds / 1e6);
    }
    for name in ["nvfp4", "mxfp4", "q8_0", "q4_0", "nf4", "int5"] {
        let packed = encode(cpu, name, SIDE, SIDE)?;
        let (layer, scratch) = (Linear::from_packed(cpu, &packed)?, &mut Scratch::default());
        for tokens in [1, 4, 32, 64] {
            let (input, mut output) = (&values[..tokens * SIDE], vec![0.0; tokens * SIDE]);
            let seconds = best_seconds(|| layer.forward(cpu, input, &mut output, scratch))?;
            let rate = 2.0 * weights * tokens as f64 / seconds / 1e9;
            report(cpu, &format!("{name}, cached product, batch of {tokens}"), "GOP/s", rate);
        }
        let mut output = vec![0.0; SIDE];
        let seconds = best_seconds(|| {
            (0..SIDE).step_by(16).try_for_each(|row| layer.read_row(row, &mut output))
        })?;
        report(cpu, &format!("{name}, read a row"), "M weights/s", weights / 16.0 / seconds / 1e6);
    }
    Ok(())
}

fn calibration(cpu: &Cpu) -> Result<()> {
    const ROWS: usize = 1024;
    for columns in [512, 1024] {
        let time = |what: &str, seconds: f64| {
            report(cpu, &format!("{what}, {columns} columns"), "µs", seconds * 1e6);
        };
        let mut moments = Moments::new(columns)?;
        for tokens in [16, 128, 512] {
            let inputs = random(tokens * columns);
            time(&format!("add {tokens} tokens"), best_seconds(|| moments.add(cpu, &inputs))?);
        }
        let mut leaning = Moments::new(columns)?;
        time("add a prior", best_seconds(|| leaning.add_prior(cpu, &moments, 64.0))?);
        let factor = || Feedback::new(cpu, &moments, Some(Nvfp4::BLOCK));
        time("factor", best_seconds(factor)?);
        let (feedback, values) = (factor()?, random(ROWS * columns));
        let matrix = Matrix::new(&values[..], ROWS, columns)?;
        let plain = encode(cpu, "nvfp4", ROWS, columns)?;
        let seconds = best_seconds(|| feedback.refine(cpu, matrix, &plain, ScaleRule::Search))?;
        time(&format!("refine {ROWS} rows"), seconds);
    }
    Ok(())
}

fn main() -> Result<()> {
    let cpu = Cpu::from_env(None)?;
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|name| !name.starts_with('-')));
    let groups = [
        ("experts", experts as fn(&Cpu) -> Result<()>),
        ("delta-rule", delta_rule),
        ("elementwise", elementwise),
        ("formats", formats),
        ("calibration", calibration),
    ];
    for (name, run) in groups {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            run(&cpu)?;
        }
    }
    Ok(())
}

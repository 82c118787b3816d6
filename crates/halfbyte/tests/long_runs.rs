//! Long runs against the scalar kernels, and against `f64` arithmetic on decoded weights.

mod common;

use common::{cpus, normal};
use fastrand::Rng;
use halfbyte::format::{
    Blocks, Blockwise, Ggml, GgmlType, Levels, Matrix, Mxfp4, Nvfp4, Packed, Q8_0, Range,
};
use halfbyte::linear::{
    Compute, GateUp, Linear, Routing, Scratch, experts_down, experts_up, forward_stacked,
};
use halfbyte::ops::Activation;
use halfbyte::{Cpu, ScaleRule};

const FORMATS: usize = 14;

/// The formats that take long runs. Those from the ninth on need a multiple of 256 columns.
fn encode(cpu: &Cpu, format: usize, values: &[f32], columns: usize) -> Packed {
    let matrix = Matrix::new(values, values.len() / columns, columns).unwrap();
    let rule = ScaleRule::Max;
    let blockwise = |levels, range| {
        let mut blocks = Blocks::new(levels);
        blocks.range = range;
        Packed::Blockwise(Blockwise::encode(cpu, matrix, blocks, rule, None).unwrap().0)
    };
    let ggml = |kind| Packed::Ggml(Ggml::encode(cpu, matrix, kind, rule).unwrap());
    match format {
        0 => Packed::Nvfp4(Nvfp4::encode(cpu, matrix, rule).unwrap()),
        1 => Packed::Mxfp4(Mxfp4::encode(cpu, matrix, rule).unwrap()),
        2 => blockwise(Levels::Int(2), Range::MinMax),
        3 => blockwise(Levels::Int(4), Range::Absmax),
        4 => blockwise(Levels::Int(6), Range::MinMax),
        5 => blockwise(Levels::Int(3), Range::MinMax),
        6 => ggml(GgmlType::Iq4Nl),
        7 => ggml(GgmlType::Q5_1),
        8 => ggml(GgmlType::Q3K),
        9 => ggml(GgmlType::Q4K),
        10 => ggml(GgmlType::Q6K),
        11 => ggml(GgmlType::Iq4Xs),
        12 => blockwise(Levels::Nf4, Range::Absmax),
        _ => blockwise(Levels::Nf3, Range::Absmax),
    }
}

fn random_layer(cpu: &Cpu, rng: &mut Rng, format: usize, rows: usize, columns: usize) -> Linear {
    let packed = encode(cpu, format, &normal(rng, rows * columns), columns);
    Linear::from_packed(cpu, &packed).unwrap().with_bias(&normal(rng, rows)).unwrap()
}

fn scratch(allows_long_runs: bool) -> Scratch {
    let mut scratch = Scratch::default();
    scratch.allows_long_runs = allows_long_runs;
    scratch
}

fn forward(cpu: &Cpu, layers: &[&Linear], input: &[f32], scratch: &mut Scratch) -> Vec<f32> {
    let width: usize = layers.iter().map(|layer| layer.shape().0).sum();
    let mut output = vec![f32::NAN; input.len() / layers[0].shape().1 * width];
    forward_stacked(cpu, layers, input, &mut output, scratch).unwrap();
    output
}

fn distance(a: &[f32], b: &[f32]) -> f64 {
    let squares = a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2));
    (squares.sum::<f64>() / a.len() as f64).sqrt()
}

fn size(values: &[f32]) -> f64 {
    distance(values, &vec![0.0; values.len()])
}

/// Checks that each set with long runs gives the scalar bits, and each other set those of its block
/// kernels. Returns the scalar results with long runs and without.
fn compare_sets(
    cpus: &[Cpu],
    case: &str,
    run: impl Fn(&Cpu, &mut Scratch) -> Vec<f32>,
) -> [Vec<f32>; 2] {
    let reused = &mut scratch(true);
    let [long, short] = [true, false].map(|allowed| run(&cpus[0], &mut scratch(allowed)));
    for cpu in &cpus[2..] {
        let name = cpu.kernels().name();
        let expected =
            if name.ends_with("vnni") { long.clone() } else { run(cpu, &mut scratch(false)) };
        assert!(run(cpu, reused) == expected, "{case} on {name}");
    }
    [long, short]
}

#[test]
fn every_format_and_shape_is_near_the_block_kernels() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    for case in 0..3 * FORMATS {
        let format = case % FORMATS;
        let columns = match format {
            0 => [16, 272, 592][case / FORMATS],
            1..8 => 64 * rng.usize(1..10),
            _ => 256 * rng.usize(1..3),
        };
        let (rows, tokens) = (rng.usize(1..40), [32, 33, 39, 43, 57, 64, 70, 261][case % 8]);
        let layer = random_layer(&cpus[0], &mut rng, format, rows, columns);
        let input = normal(&mut rng, tokens * columns);
        let name = format!("format {format}, {rows} × {columns}, {tokens} tokens");
        let [long, short] =
            compare_sets(&cpus, &name, |cpu, scratch| forward(cpu, &[&layer], &input, scratch));
        assert!(long != short, "{name} took no long runs");
        let error = distance(&long, &short) / size(&short);
        assert!(error < 0.016, "{name}: {error}");
    }
}

#[test]
fn strong_columns_do_not_coarsen_their_runs() {
    let (cpu, mut rng) = (cpus().pop().unwrap(), Rng::with_seed(2));
    let (rows, columns, tokens) = (32, 768, 48);
    let weights = encode(&cpu, 0, &normal(&mut rng, rows * columns), columns);
    let (layer, weights) = (Linear::from_packed(&cpu, &weights).unwrap(), weights.decode(&cpu));
    let mut input = normal(&mut rng, tokens * columns);
    for column in (5..columns).step_by(49) {
        input[column..].iter_mut().step_by(columns).for_each(|value| *value *= 300.0);
    }
    let dot = |x: &[f32], w: &[f32]| {
        x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>()
    };
    let exact =
        input.chunks(columns).flat_map(|x| weights.chunks(columns).map(move |w| dot(x, w) as f32));
    let scalar = &cpus()[0];
    let error =
        distance(&forward(scalar, &[&layer], &input, &mut scratch(true)), &Vec::from_iter(exact));
    // That is as much as without them.
    assert!(error < 0.013 * (columns as f64).sqrt(), "{error}");
}

#[test]
fn small_batches_and_other_layers_keep_their_bits() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(3));
    let (cpu, columns) = (&cpus[0], 64);
    let values = normal(&mut rng, 16 * columns);
    let matrix = Matrix::new(&values[..], 16, columns).unwrap();
    let mut nvfp4 =
        |compute| random_layer(cpu, &mut rng, 0, 16, columns).with_compute(compute).unwrap();
    let layers = [
        nvfp4(Compute::Int8),
        nvfp4(Compute::Float),
        nvfp4(Compute::Nvfp4 { input_scale: 0.01 }),
        Linear::from_q8_0(cpu, &Q8_0::encode(cpu, matrix).unwrap()).unwrap(),
        Linear::from_floats(cpu, matrix).unwrap(),
    ];
    let layers = Vec::from_iter(&layers);
    for tokens in [31, 330] {
        let input = normal(&mut rng, tokens * columns);
        let [long, short] =
            compare_sets(&cpus, "a stack", |cpu, scratch| forward(cpu, &layers, &input, scratch));
        for (index, (long, short)) in long.chunks(16).zip(short.chunks(16)).enumerate() {
            assert_eq!(long == short, tokens < 32 || index % layers.len() > 0, "{tokens}, {index}");
        }
    }
}

#[test]
fn extreme_tokens_stay_in_their_own_rows() {
    let mut rng = Rng::with_seed(4);
    for cpu in cpus() {
        let (layer, mut input) =
            (random_layer(&cpu, &mut rng, 0, 16, 512), normal(&mut rng, 64 * 512));
        // Even tokens rank the columns, and odd ones do not.
        let broken = [(2, f32::NAN), (5, f32::NAN), (8, f32::INFINITY), (11, f32::NEG_INFINITY)];
        broken.iter().for_each(|&(token, value)| input[token * 512 + 37 * token] = value);
        input[20 * 512..22 * 512].fill(0.0);
        input[23 * 512..24 * 512].fill(1e-40);
        input[25 * 512..26 * 512].fill(1e25);
        let output = forward(&cpu, &[&layer], &input, &mut scratch(true));
        for (token, row) in output.chunks(16).enumerate() {
            let is_broken = broken.iter().any(|&(other, _)| other == token);
            assert!(
                row.iter().all(|value| value.is_finite() != is_broken),
                "token {token}: {row:?}"
            );
        }
    }
}

#[test]
fn gated_layers_and_experts_of_any_load_are_near_the_block_kernels() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(5));
    let (cpu, (hidden, width, tokens)) = (&cpus[0], (128, 64, 150));
    let mut layer = |format, rows, columns| random_layer(cpu, &mut rng, format, rows, columns);
    let ups = [
        GateUp::Apart { gate: layer(0, width, hidden), up: layer(6, width, hidden) },
        GateUp::Halves(layer(1, 2 * width, hidden)),
        GateUp::Alternating(layer(3, 2 * width, hidden)),
        GateUp::Halves(layer(0, 2 * width, hidden)),
    ];
    let downs = [0, 1, 4, 0].map(|format| layer(format, hidden, width));
    let (input, mut routing) = (normal(&mut rng, tokens * hidden), Routing::default());
    // The third expert gets too few tokens for long runs, and the fourth gets one.
    let logits = (0..tokens).flat_map(|token| {
        [3.0, 1.0, if token % 8 == 0 { 2.0 } else { 0.0 }, if token == 77 { 4.0 } else { 0.0 }]
    });
    routing.fill(&Vec::from_iter(logits), 4, 2, true, None).unwrap();
    let (rows, silu) = (routing.tokens().len(), Activation::Silu);
    let inner = normal(&mut rng, rows * width);

    let check = |name: &str, len: usize, run: &dyn Fn(&Cpu, &mut [f32], &mut Scratch)| {
        let [long, short] = compare_sets(&cpus, name, |cpu, scratch| {
            let mut output = vec![f32::NAN; len];
            run(cpu, &mut output, scratch);
            output
        });
        assert!(long != short, "{name} took no long runs");
        assert!(distance(&long, &short) < 0.025 * size(&short), "{name}");
    };
    for unit in &ups {
        check("a gated layer", tokens * width, &|cpu, output, scratch| {
            unit.forward(cpu, silu, &input, output, scratch).unwrap();
        });
    }
    check("experts_up", rows * width, &|cpu, output, scratch| {
        experts_up(cpu, &ups, silu, &routing, &input, output, scratch).unwrap();
    });
    check("experts_down", tokens * hidden, &|cpu, output, scratch| {
        experts_down(cpu, &downs, &routing, &inner, output, scratch).unwrap();
    });
}

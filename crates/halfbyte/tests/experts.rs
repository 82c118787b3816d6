//! Gated layers and mixtures of experts against plain layers, joined in `f64`.

mod common;

use common::{ACTIVATIONS, assert_close, cpus, gated, normal, widen};
use fastrand::Rng;
use halfbyte::format::{Blocks, Blockwise, Levels, Matrix, Mxfp4, Nvfp4, Packed, Q8_0};
use halfbyte::linear::{Compute, GateUp, Linear, Routing, Scratch, experts_down, experts_up};
use halfbyte::ops::Activation;
use halfbyte::{Cpu, Error, ScaleRule};

/// A layer in any format that fits, with any way of computing, and perhaps a bias.
fn random_layer(cpu: &Cpu, rng: &mut Rng, rows: usize, columns: usize) -> Linear {
    let size = (columns as f32).sqrt();
    let weights = Vec::from_iter(normal(rng, rows * columns).iter().map(|w| w / size));
    let (matrix, rule) = (Matrix::new(&weights[..], rows, columns).unwrap(), ScaleRule::Max);
    let kind = rng.usize(..7);
    let packed = match kind {
        0 | 1 => Nvfp4::encode(cpu, matrix, rule).map(Packed::Nvfp4).ok(),
        2 | 3 => Mxfp4::encode(cpu, matrix, rule).map(Packed::Mxfp4).ok(),
        4 => Q8_0::encode(cpu, matrix).map(Packed::Q8_0).ok(),
        5 => Blockwise::encode(cpu, matrix, Blocks::new(Levels::Int(5)), rule, None)
            .map(|(encoded, _)| Packed::Blockwise(encoded))
            .ok(),
        _ => None,
    };
    let compute = match kind {
        1 if packed.is_some() => Compute::Nvfp4 { input_scale: 0.01 },
        3 => Compute::Float,
        _ => Compute::Int8,
    };
    let layer = match packed {
        Some(packed) => Linear::from_packed(cpu, &packed),
        None => Linear::from_floats(cpu, matrix),
    };
    let layer = layer.unwrap().with_compute(compute).unwrap();
    if rng.bool() { layer.with_bias(&normal(rng, rows)).unwrap() } else { layer }
}

fn random_gate_up(cpu: &Cpu, rng: &mut Rng, width: usize, columns: usize) -> GateUp {
    let arrangement = rng.usize(..3);
    let mut layer = |rows| random_layer(cpu, rng, rows, columns);
    match arrangement {
        0 => GateUp::Apart { gate: layer(width), up: layer(width) },
        1 => GateUp::Halves(layer(2 * width)),
        _ => GateUp::Alternating(layer(2 * width)),
    }
}

fn forward(cpu: &Cpu, layer: &Linear, token: &[f32]) -> Vec<f32> {
    let mut output = vec![f32::NAN; layer.shape().0];
    layer.forward(cpu, token, &mut output, &mut Scratch::default()).unwrap();
    output
}

fn gate_apart(cpu: &Cpu, unit: &GateUp, activation: Activation, token: &[f32]) -> Vec<f64> {
    let rows = Vec::from_iter(unit.layers().flat_map(|layer| forward(cpu, layer, token)));
    let at = |i: usize| match unit {
        GateUp::Alternating(_) => gated(activation, rows[2 * i], rows[2 * i + 1]),
        GateUp::Apart { .. } | GateUp::Halves(_) => {
            gated(activation, rows[i], rows[unit.width() + i])
        }
    };
    (0..unit.width()).map(at).collect()
}

#[test]
fn gated_layers_match() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    let scratch = &mut Scratch::default();
    for case in 0..60 {
        let (width, columns) =
            ([1, 8, 16, 23, 41, 64, 530][case % 7], [64, 96, 21][rng.usize(..3)]);
        let tokens = if width > 100 { 2 } else { [0, 1, 3, 70][rng.usize(..4)] };
        let unit = random_gate_up(&cpus[0], &mut rng, width, columns);
        let (input, activation) = (normal(&mut rng, tokens * columns), ACTIVATIONS[case % 5]);
        for cpu in &cpus {
            let mut output = vec![f32::NAN; tokens * width];
            unit.forward(cpu, activation, &input, &mut output, scratch).unwrap();
            let expected =
                input.chunks(columns).flat_map(|x| gate_apart(cpu, &unit, activation, x));
            assert_close(&output, &Vec::from_iter(expected), 2e-5, &format!("case {case}"));
        }
    }
}

#[test]
fn routing_takes_the_highest_logits() {
    let (mut rng, mut routing) = (Rng::with_seed(2), Routing::default());
    for _ in 0..200 {
        let (experts, tokens, renormalize) = (rng.usize(1..40), rng.usize(..20), rng.bool());
        let top_k = rng.usize(1..=experts);
        let scales = rng.bool().then(|| normal(&mut rng, experts));
        // Rounding makes ties.
        let logits = normal(&mut rng, tokens * experts);
        let logits = Vec::from_iter(logits.iter().map(|x| (3.0 * x).round() + 200.0));
        routing.fill(&logits, experts, top_k, renormalize, scales.as_deref()).unwrap();

        let mut expected = vec![Vec::new(); experts];
        for (logits, token) in widen(&logits).chunks(experts).zip(0u32..) {
            let mut order = Vec::from_iter(0..experts);
            order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            let counted = if renormalize { &order[..top_k] } else { &order };
            let total: f64 = counted.iter().map(|&expert| logits[expert].exp()).sum();
            for &expert in &order[..top_k] {
                let scale = scales.as_ref().map_or(1.0, |scales| scales[expert].into());
                expected[expert].push((token, logits[expert].exp() / total * scale));
            }
        }
        assert_eq!(routing.tokens().len(), tokens * top_k);
        for (expert, routes) in expected.into_iter().enumerate() {
            let (tokens, weights): (Vec<_>, Vec<_>) = routes.into_iter().unzip();
            assert_eq!(routing.tokens()[routing.rows(expert)], tokens);
            assert_close(&routing.weights()[routing.rows(expert)], &weights, 2e-6, "weights");
        }
    }
    routing.fill(&[f32::NEG_INFINITY, 1.0], 2, 2, false, None).unwrap();
    for bad in [f32::NAN, f32::INFINITY] {
        let result = routing.fill(&[0.0, 0.0, 0.0, bad], 2, 1, true, None);
        assert_eq!(result, Err(Error::NonFinite { row: 1, column: 1 }));
    }
    assert!(routing.fill(&[f32::NEG_INFINITY; 2], 2, 1, true, None).is_err());
    assert_eq!(routing.weights(), [0.0, 1.0]);
}

#[test]
fn a_mixture_matches_its_experts_and_gives_a_token_the_same_bits_alone() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(3));
    let scratch = &mut Scratch::default();
    for case in 0..15 {
        let (experts, tokens) = [(5, 0), (9, 1), (20, 7), (3, 140), (1, 3)][case % 5];
        let (columns, width, outputs) = [(64, 32, 70), (32, 288, 16), (21, 7, 150)][case % 3];
        let (top_k, activation) = (rng.usize(1..=experts.min(3)), ACTIVATIONS[rng.usize(..5)]);
        let ups = Vec::from_iter(
            (0..experts).map(|_| random_gate_up(&cpus[0], &mut rng, width, columns)),
        );
        let downs =
            Vec::from_iter((0..experts).map(|_| random_layer(&cpus[0], &mut rng, outputs, width)));
        let (input, logits) =
            (normal(&mut rng, tokens * columns), normal(&mut rng, tokens * experts));
        let mut run = |cpu, input: &[f32], logits: &[f32]| {
            let mut routing = Routing::default();
            routing.fill(logits, experts, top_k, true, None).unwrap();
            let mut hidden = vec![f32::NAN; routing.tokens().len() * width];
            let mut output = vec![f32::NAN; input.len() / columns * outputs];
            experts_up(cpu, &ups, activation, &routing, input, &mut hidden, scratch).unwrap();
            experts_down(cpu, &downs, &routing, &hidden, &mut output, scratch).unwrap();
            (routing, hidden, output)
        };
        for pair in cpus.chunks(2) {
            let (cpu, name) = (&pair[0], format!("case {case}"));
            let (routing, hidden, output) = run(cpu, &input, &logits);
            let mut expected = vec![0.0; output.len()];
            for (expert, row) in (0..experts).flat_map(|e| routing.rows(e).map(move |row| (e, row)))
            {
                let (token, hidden) =
                    (routing.tokens()[row] as usize, &hidden[row * width..][..width]);
                let input = &input[token * columns..][..columns];
                assert_close(
                    hidden,
                    &gate_apart(cpu, &ups[expert], activation, input),
                    2e-5,
                    &name,
                );
                let terms = widen(&forward(cpu, &downs[expert], hidden));
                for (sum, term) in expected[token * outputs..].iter_mut().zip(terms) {
                    *sum += f64::from(routing.weights()[row]) * term;
                }
            }
            assert_close(&output, &expected, 1e-5, &name);
            assert_eq!(output, run(&pair[1], &input, &logits).2, "{name}: threads");
            let rows = input.chunks(columns).zip(logits.chunks(experts));
            let alone = rows.flat_map(|(input, logits)| run(cpu, input, logits).2);
            assert_eq!(output, Vec::from_iter(alone), "{name}: batching");
        }
    }
}

#[test]
fn wrong_shapes_are_refused() {
    let (cpu, rng) = (&Cpu::from_env(None).unwrap(), &mut Rng::with_seed(4));
    let is_refused = |result| matches!(result, Err(Error::Shape(_)));
    let (mut routing, scratch) = (Routing::default(), &mut Scratch::default());
    for (experts, top_k, scales) in [(0, 1, 0), (3, 1, 3), (2, 0, 2), (2, 3, 2), (2, 1, 1)] {
        assert!(is_refused(routing.fill(
            &[0.0; 2],
            experts,
            top_k,
            true,
            Some(&vec![1.0; scales])
        )));
    }
    routing.fill(&[0.0; 2], 2, 2, true, None).unwrap();

    let mut up = |rows: &[usize], input: usize, hidden: usize| {
        let experts = rows.iter().map(|&rows| GateUp::Halves(random_layer(cpu, rng, rows, 32)));
        let (input, hidden) = (&vec![0.0; input], &mut vec![0.0; hidden]);
        experts_up(
            cpu,
            &Vec::from_iter(experts),
            Activation::Silu,
            &routing,
            input,
            hidden,
            scratch,
        )
    };
    up(&[8, 8], 32, 8).unwrap();
    for result in [
        up(&[8], 32, 8),
        up(&[8, 9], 32, 8),
        up(&[8, 10], 32, 8),
        up(&[8, 8], 64, 8),
        up(&[8, 8], 32, 4),
    ] {
        assert!(is_refused(result));
    }
    let mut down = |rows: &[usize], hidden: usize, output: usize| {
        let experts = Vec::from_iter(rows.iter().map(|&rows| random_layer(cpu, rng, rows, 32)));
        experts_down(cpu, &experts, &routing, &vec![0.0; hidden], &mut vec![0.0; output], scratch)
    };
    down(&[8, 8], 64, 8).unwrap();
    for result in
        [down(&[], 64, 8), down(&[8, 9], 64, 8), down(&[8, 8], 32, 8), down(&[8, 8], 64, 16)]
    {
        assert!(is_refused(result));
    }
}

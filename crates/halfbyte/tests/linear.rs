//! Packed products against the scalar kernels and against `f64` arithmetic on decoded weights.

mod common;

use common::{assert_close, cpus, normal};
use fastrand::Rng;
use half::{bf16, f16};
use halfbyte::format::{Floats, Matrix, Mxfp4, Nvfp4, Packed, Q8_0};
use halfbyte::linear::{
    Blueprint, Compute, Linear, Scratch, forward_shortlisted, forward_stacked, forward_swiglu,
};
use halfbyte::{Cpu, ScaleRule};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Nvfp4,
    Mxfp4,
    Q8_0,
    F32,
    F16,
    Bf16,
}
const KINDS: [Kind; 6] = [Kind::Nvfp4, Kind::Q8_0, Kind::F32, Kind::F16, Kind::Bf16, Kind::Mxfp4];

/// A layer, and the weights that it stands for.
fn layer(cpu: &Cpu, kind: Kind, values: &[f32], columns: usize) -> (Linear, Vec<f32>) {
    let rows = values.len() / columns;
    let matrix = Matrix::new(values, rows, columns).unwrap();
    let dense = |values: Floats| {
        (
            Linear::from_floats(cpu, Matrix::new(values, rows, columns).unwrap()).unwrap(),
            values.to_f32(),
        )
    };
    match kind {
        Kind::Nvfp4 => {
            let encoded = Nvfp4::encode(cpu, matrix, ScaleRule::Max).unwrap();
            (Linear::from_nvfp4(cpu, &encoded).unwrap(), encoded.decode(cpu))
        }
        Kind::Mxfp4 => {
            let encoded = Packed::Mxfp4(Mxfp4::encode(cpu, matrix, ScaleRule::Max).unwrap());
            (Linear::from_packed(cpu, &encoded).unwrap(), encoded.decode(cpu))
        }
        Kind::Q8_0 => {
            let encoded = Q8_0::encode(cpu, matrix).unwrap();
            (Linear::from_q8_0(cpu, &encoded).unwrap(), encoded.decode(cpu))
        }
        Kind::F32 => dense(Floats::F32(values)),
        Kind::F16 => dense(Floats::F16(&Vec::from_iter(values.iter().copied().map(f16::from_f32)))),
        Kind::Bf16 => {
            dense(Floats::Bf16(&Vec::from_iter(values.iter().copied().map(bf16::from_f32))))
        }
    }
}

fn forward(cpu: &Cpu, layer: &Linear, input: &[f32]) -> Vec<f32> {
    let (rows, columns) = layer.shape();
    let mut output = vec![f32::NAN; input.len() / columns * rows];
    layer.forward(cpu, input, &mut output, &mut Scratch::default()).unwrap();
    output
}

fn product(weights: &[f32], input: &[f32], bias: &[f32]) -> Vec<f64> {
    let columns = weights.len() / bias.len();
    let dot = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
    };
    let rows = || weights.chunks(columns).zip(bias);
    input
        .chunks(columns)
        .flat_map(|x| rows().map(move |(w, &b)| dot(w, x) + f64::from(b)))
        .collect()
}

#[test]
fn any_shape_matches_the_references() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    for case in 0..120 {
        let kind = KINDS[case % KINDS.len()];
        let columns = rng.usize(1..12) * [16, 32, 7, 16, 1, 32][case % KINDS.len()];
        let rows = rng.usize(1..if case < 10 { 700 } else { 50 });
        let tokens = [0, 1, 2 + case / 6 % 8, 2 + case / 6 % 8, 63, 64, 65, 130][rng.usize(..8)];
        let (input, bias) = (normal(&mut rng, tokens * columns), normal(&mut rng, rows));
        let (layer, weights) = layer(&cpus[0], kind, &normal(&mut rng, rows * columns), columns);
        let layer = layer.with_bias(&bias).unwrap();
        let name = format!("{kind:?}, {rows} × {columns}, {tokens} tokens");

        let reference = forward(&cpus[0], &layer, &input);
        let rounding =
            if matches!(kind, Kind::Nvfp4 | Kind::Mxfp4 | Kind::Q8_0) { 0.04 } else { 1e-5 };
        let size = (columns as f64).sqrt();
        assert_close(&reference, &product(&weights, &input, &bias), rounding * size, &name);
        for pair in cpus.chunks(2) {
            let output = forward(&pair[0], &layer, &input);
            assert_eq!(output, reference, "{name}: kernels");
            assert_eq!(output, forward(&pair[1], &layer, &input), "{name}: threads");
            let alone = input.chunks(columns).take(3).flat_map(|x| forward(&pair[0], &layer, x));
            assert!(alone.zip(&output).all(|(a, &b)| a == b), "{name}: batching");
        }
        let (row, mut read) = (rng.usize(..rows), vec![0.0; columns]);
        layer.read_row(row, &mut read).unwrap();
        let expected =
            Vec::from_iter(weights[row * columns..][..columns].iter().map(|&w| w.into()));
        assert_close(&read, &expected, 1e-6, &name);
    }
}

/// Random bytes, under scales from 1/128 to 1/64.
fn random_q8_0(rng: &mut Rng, rows: usize, columns: usize) -> Q8_0 {
    let mut bytes = vec![0; rows * columns / Q8_0::BLOCK * Q8_0::BLOCK_BYTES];
    rng.fill(&mut bytes);
    bytes.chunks_mut(Q8_0::BLOCK_BYTES).for_each(|block| block[1] = 0x20 | block[1] & 3);
    Q8_0::from_bytes(rows, columns, &bytes).unwrap()
}

#[test]
fn a_split_layer_is_the_plain_one() {
    let mut rng = Rng::with_seed(5);
    for cpu in cpus() {
        for tokens in [1, 3, 70] {
            let (rows, columns) = (rng.usize(1..60), 32 * rng.usize(1..12));
            let weights = random_q8_0(&mut rng, rows, columns);
            let input = normal(&mut rng, tokens * columns);
            for compute in [Compute::Int8, Compute::Float] {
                let [plain, split] = [Linear::from_q8_0, Linear::split_q8_0]
                    .map(|pack| pack(&cpu, &weights).unwrap().with_compute(compute).unwrap());
                assert_eq!(forward(&cpu, &split, &input), forward(&cpu, &plain, &input));
                assert_eq!(split.weight_bytes(), plain.weight_bytes());
                assert_eq!(split.to_packed(&cpu).unwrap(), Packed::Q8_0(weights.clone()));
            }
        }
    }
}

#[test]
fn a_shortlist_makes_the_largest_outputs_exact_and_leaves_the_others_near() {
    let (cpus, mut rng, columns) = (cpus(), Rng::with_seed(6), 96);
    let weights = [1000, 531].map(|rows| random_q8_0(&mut rng, rows, columns));
    let layers = weights.map(|weights| Linear::split_q8_0(&cpus[0], &weights).unwrap());
    let (mut input, scratch) = (normal(&mut rng, 70 * columns), &mut Scratch::default());
    input.iter_mut().for_each(|value| *value *= 0.3);
    // As in GPT-2, one input of this token would drown the others in four bits.
    input[5 * columns] = 100.0;
    let mut exact = vec![0.0; 70 * 1531];
    forward_stacked(&cpus[0], &layers, &input, &mut exact, scratch).unwrap();
    let mut shortlisted = |cpu: &Cpu, input: &[f32]| {
        let mut output = vec![f32::NAN; input.len() / columns * 1531];
        forward_shortlisted(cpu, &layers, 3, input, &mut output, scratch).unwrap();
        output
    };

    let reference = shortlisted(&cpus[0], &input);
    assert_close(&reference, &common::widen(&exact), 1.1, "four bits");
    for (token, (found, exact)) in reference.chunks(1531).zip(exact.chunks(1531)).enumerate() {
        let mut ranked = Vec::from_iter(0..1531);
        ranked.sort_by(|&a, &b| exact[b].total_cmp(&exact[a]));
        assert!(ranked[..3].iter().all(|&row| found[row] == exact[row]));
        let rescored = found.iter().zip(exact).filter(|(a, b)| a == b).count();
        assert!(if token == 5 { rescored == 1531 } else { rescored < 500 }, "{rescored}");
    }
    for cpu in &cpus {
        assert_eq!(shortlisted(cpu, &input), reference);
        assert_eq!(shortlisted(cpu, &input[..columns]), reference[..1531]);
    }
}

#[test]
fn the_largest_codes_do_not_saturate_and_zero_weights_give_zero() {
    for cpu in cpus() {
        for (w, x) in [(1.0, 1.0), (1.0, -1.0), (-1.0, 1.0), (-1.0, -1.0), (0.0, 0.7)] {
            for kind in [Kind::Nvfp4, Kind::Mxfp4, Kind::Q8_0] {
                let output = forward(&cpu, &layer(&cpu, kind, &[w; 64], 64).0, &[x; 128]);
                let expected = f64::from(64.0 * w * x);
                assert_close(&output, &[expected; 2], expected.abs() * 1e-3, "constant");
            }
        }
        let lowest = [&[0x00, 0x3c][..], &[0x80; 32]].concat();
        let layer = Linear::from_q8_0(&cpu, &Q8_0::from_bytes(1, 32, &lowest).unwrap()).unwrap();
        assert_eq!(forward(&cpu, &layer, &[-127.0; 32]), [32.0 * 128.0 * 127.0]);
    }
}

#[test]
fn a_non_finite_input_reaches_its_own_outputs_only() {
    for cpu in cpus() {
        for (kind, bad) in
            KINDS.into_iter().flat_map(|kind| [(kind, f32::NAN), (kind, f32::INFINITY)])
        {
            let mut input = [1e-41; 64];
            input[40] = bad;
            let output = forward(&cpu, &layer(&cpu, kind, &[1.0; 32], 32).0, &input);
            assert!(output[0].abs() < 1e-36 && !output[1].is_finite(), "{kind:?}: {output:?}");
        }
    }
}

#[test]
fn fused_products_match_separate_ones() {
    let mut rng = Rng::with_seed(2);
    for cpu in cpus() {
        for tokens in [1, 70] {
            let (input, scratch) = (normal(&mut rng, tokens * 64), &mut Scratch::default());
            let shapes =
                [(Kind::Nvfp4, 531), (Kind::Q8_0, 531), (Kind::Bf16, 5), (Kind::Nvfp4, 48)];
            let layers =
                shapes.map(|(kind, rows)| layer(&cpu, kind, &normal(&mut rng, rows * 64), 64).0);

            let expected =
                input.chunks(64).flat_map(|x| layers.iter().flat_map(|l| forward(&cpu, l, x)));
            let mut output = vec![0.0; tokens * 1115];
            forward_stacked(&cpu, &layers, &input, &mut output, scratch).unwrap();
            assert_eq!(output, Vec::from_iter(expected));

            let [gate, up] =
                [0, 1].map(|i| forward(&cpu, &layers[i], &input).into_iter().map(f64::from));
            let expected = Vec::from_iter(gate.zip(up).map(|(g, u)| g / (1.0 + (-g).exp()) * u));
            let mut output = vec![0.0; tokens * 531];
            forward_swiglu(&cpu, &layers[0], &layers[1], &input, &mut output, scratch).unwrap();
            assert_close(&output, &expected, 5e-4, "swiglu");
        }
    }
}

#[test]
fn packed_sizes_and_wrong_shapes() {
    let cpu = Cpu::from_env(None).unwrap();
    let bits =
        KINDS.map(|kind| layer(&cpu, kind, &[1.0; 2048], 64).0.weight_bytes() as f32 / 256.0);
    assert_eq!(bits, [4.5, 8.5, 32.0, 16.0, 16.0, 4.25]);

    let (layer, scratch) = (layer(&cpu, Kind::Nvfp4, &[1.0; 64], 32).0, &mut Scratch::default());
    assert!(layer.forward(&cpu, &[0.0; 33], &mut [0.0; 2], scratch).is_err());
    assert!(layer.forward(&cpu, &[0.0; 32], &mut [0.0; 3], scratch).is_err());
    assert!(layer.read_row(2, &mut [0.0; 32]).is_err());
    assert!(layer.with_bias(&[0.0; 3]).is_err());
}

#[test]
fn a_layer_in_borrowed_bytes_gives_the_same_products() {
    let (cpu, mut rng) = (cpus().pop().unwrap(), Rng::with_seed(9));
    let (values, input) = (normal(&mut rng, 21 * 96), normal(&mut rng, 3 * 96));
    for kind in [Kind::Nvfp4, Kind::Mxfp4, Kind::Q8_0] {
        let owned = layer(&cpu, kind, &values, 96).0.with_compute(Compute::Int8).unwrap();
        let blueprint = Blueprint::of(&owned).unwrap();
        let mut memory = vec![0u8; blueprint.bytes() + 65];
        let start = memory.as_ptr().align_offset(64);
        let place = start..start + blueprint.bytes();
        Blueprint::store(&owned, &mut memory[place.clone()]).unwrap();
        let borrowed = blueprint.borrow(&memory[place.clone()], Compute::Int8).unwrap();
        assert_eq!(forward(&cpu, &borrowed, &input), forward(&cpu, &owned, &input));
        for wrong in [start + 1..place.end + 1, start..place.end - 1] {
            assert!(blueprint.borrow(&memory[wrong], Compute::Int8).is_err());
        }
    }
    assert!(Blueprint::of(&layer(&cpu, Kind::F32, &values, 96).0).is_err());
}

#[test]
fn the_transposed_product_has_the_same_bits_everywhere_and_is_near_the_true_one() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(9));
    let shapes = [(1, 32, 1), (21, 64, 0), (100, 224, 7), (200, 416, 300), (40, 67, 50)];
    for (rows, columns, tokens) in shapes {
        let (values, input) = (normal(&mut rng, rows * columns), normal(&mut rng, tokens * rows));
        let kinds = if columns % 32 == 0 { &KINDS[..] } else { &[Kind::F32, Kind::Bf16] };
        for &kind in kinds {
            let case = format!("{kind:?}, {rows} × {columns}, {tokens} tokens");
            let (layer, weights) = layer(&cpus[0], kind, &values, columns);
            let sum = |index: usize| {
                let column = weights[index % columns..].iter().step_by(columns);
                let terms = column.zip(&input[index / columns * rows..]);
                terms.map(|(&weight, &x)| f64::from(weight) * f64::from(x)).sum()
            };
            let outputs = Vec::from_iter(cpus.iter().map(|cpu| {
                let mut output = vec![f32::NAN; tokens * columns];
                layer.multiply_transposed(cpu, &input, &mut output).unwrap();
                output
            }));
            assert_close(&outputs[0], &Vec::from_iter((0..tokens * columns).map(sum)), 1e-4, &case);
            assert!(outputs.iter().all(|output| *output == outputs[0]), "{case}");
            let mut too_long = vec![0.0; tokens * columns + 1];
            assert!(layer.multiply_transposed(&cpus[0], &input, &mut too_long).is_err());
        }
    }
}

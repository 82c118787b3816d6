//! llama.cpp's formats on every instruction set. tests/test_ggml.py compares them with gguf's own.

mod common;

use common::{assert_close, cpus, normal};
use fastrand::Rng;
use halfbyte::calibrate::{Feedback, Moments};
use halfbyte::format::{Ggml, GgmlType, Matrix, Packed};
use halfbyte::linear::{Compute, Linear, Scratch};
use halfbyte::{Cpu, Error, ScaleRule};

fn squared_distance(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum()
}

/// `inputs · weightsᵀ`
fn product(inputs: &[f32], weights: &[f32], columns: usize) -> Vec<f64> {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a * b)).sum();
    let rows = inputs.chunks(columns);
    rows.flat_map(|input| weights.chunks(columns).map(move |row| dot(input, row))).collect()
}

#[test]
fn every_instruction_set_gives_the_same_bytes_and_the_search_loses_less() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    let mut values = normal(&mut rng, 45 * 768);
    for (index, run) in values.chunks_mut(48).enumerate() {
        let size = [1.0, 0.02, 0.0, 1e-7, 1e-42, 3000.0, -0.0][index / 16 % 7];
        let shift = [0.0, 0.0, 3.0, -3.0][index % 4];
        run.iter_mut().for_each(|value| *value = size * (value.clamp(-2.0, 2.0) + shift));
    }
    let matrix = Matrix::new(&values[..], 45, 768).unwrap();
    for &kind in GgmlType::ALL {
        let [standard, searched] = [ScaleRule::Max, ScaleRule::Search].map(|rule| {
            let encoded = Ggml::encode(&cpus[0], matrix, kind, rule).unwrap();
            for cpu in &cpus {
                assert!(Ggml::encode(cpu, matrix, kind, rule).unwrap() == encoded, "{kind:?}");
            }
            let stored = Ggml::from_bytes(kind, 45, 768, encoded.as_bytes().into()).unwrap();
            stored.decode(&cpus[0])
        });
        for (row, values) in values.chunks(768).enumerate() {
            let error = |decoded: &[f32]| squared_distance(&decoded[row * 768..], values);
            assert!(error(&searched) <= error(&standard) * 1.0001 + 1e-30, "{kind:?}, row {row}");
        }
    }
}

#[test]
fn normal_weights_lose_no_more_than_their_bits_explain() {
    let (cpu, values) = (Cpu::from_env(None).unwrap(), normal(&mut Rng::with_seed(2), 1 << 16));
    let matrix = Matrix::new(&values[..], 64, 1024).unwrap();
    let limits = [0.146, 0.075, 0.074, 0.072, 0.071, 0.041, 0.036, 0.035, 0.018];
    for (&kind, limit) in GgmlType::ALL.iter().zip(limits) {
        let decoded = Ggml::encode(&cpu, matrix, kind, ScaleRule::Search).unwrap().decode(&cpu);
        let error = (squared_distance(&decoded, &values) / values.len() as f64).sqrt();
        assert!(error < limit, "{kind:?} leaves {error}");
    }
}

#[test]
fn layers_keep_any_bytes_and_multiply_by_their_values() {
    let (cpus, mut rng, rows, columns) = (cpus(), Rng::with_seed(3), 21, 512);
    for &kind in GgmlType::ALL {
        let len = rows * columns / kind.block_len() * kind.block_bytes();
        let mut bytes = Vec::from_iter((0..len).map(|_| rng.u8(..)));
        // These bytes may be the top of a scale, which then stays finite and small.
        for block in bytes.chunks_mut(kind.block_bytes()) {
            [1, 3, block.len() - 1].into_iter().for_each(|top| block[top] &= 0x9f);
        }
        let matrix = Ggml::from_bytes(kind, rows, columns, bytes).unwrap();
        let (weights, packed) = (matrix.decode(&cpus[0]), Packed::Ggml(matrix));
        let largest = weights.iter().fold(0f32, |largest, weight| largest.max(weight.abs()));
        for tokens in [1, 5, 40] {
            let input = normal(&mut rng, tokens * columns);
            let expected = product(&input, &weights, columns);
            for cpu in &cpus {
                let case = format!("{kind:?}, {tokens} tokens, {}", cpu.kernels().name());
                let mut layer = Linear::from_packed(cpu, &packed).unwrap();
                for (compute, tolerance) in [(Compute::Int8, 0.3), (Compute::Float, 1e-4)] {
                    layer = layer.with_compute(compute).unwrap();
                    let mut output = vec![f32::NAN; tokens * rows];
                    layer.forward(cpu, &input, &mut output, &mut Scratch::default()).unwrap();
                    assert_close(&output, &expected, f64::from(largest) * tolerance, &case);
                }
                let mut row = vec![0.0; columns];
                layer.read_row(17, &mut row).unwrap();
                assert_eq!(row, weights[17 * columns..][..columns], "{case}");
                assert!(layer.to_packed(cpu).unwrap() == packed, "{case}");
            }
        }
    }
}

#[test]
fn integer_kernels_agree_with_the_scalar_ones_and_stay_near_the_stored_size() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(4));
    let (weights, input) = (normal(&mut rng, 32 * 512), normal(&mut rng, 35 * 512));
    let matrix = Matrix::new(&weights[..], 32, 512).unwrap();
    for &kind in GgmlType::ALL {
        let packed = Packed::Ggml(Ggml::encode(&cpus[0], matrix, kind, ScaleRule::Max).unwrap());
        let outputs = |cpu: &Cpu, tokens: usize| {
            let layer = Linear::from_packed(cpu, &packed).unwrap();
            assert!(layer.weight_bytes() as f64 <= 1.04 * packed.bytes() as f64, "{kind:?}");
            let mut output = vec![0.0; tokens * 32];
            layer
                .forward(cpu, &input[..tokens * 512], &mut output, &mut Scratch::default())
                .unwrap();
            output
        };
        let expected = common::widen(&outputs(&cpus[0], 35));
        for cpu in &cpus {
            let batch = outputs(cpu, 35);
            assert_close(&batch, &expected, 1e-3, kind.name());
            assert_eq!(outputs(cpu, 1), batch[..32], "{kind:?}");
        }
    }
}

#[test]
fn feedback_lowers_the_error_of_the_outputs() {
    let (cpus, mut rng, columns) = (cpus(), Rng::with_seed(5), 256);
    let weights = normal(&mut rng, 50 * columns);
    // Each input is mostly the one before it.
    let mut inputs = normal(&mut rng, 2000 * columns);
    (1..inputs.len()).for_each(|index| inputs[index] += 0.9 * inputs[index - 1]);
    let matrix = Matrix::new(&weights[..], 50, columns).unwrap();
    let mut moments = Moments::new(columns).unwrap();
    moments.add(&cpus[cpus.len() - 1], &inputs).unwrap();
    let error = |packed: &Packed| {
        let misses = packed.decode(&cpus[0]).into_iter().zip(&weights).map(|(a, b)| a - b);
        let outputs = product(&inputs[..100 * columns], &Vec::from_iter(misses), columns);
        outputs.iter().map(|miss| miss * miss).sum::<f64>()
    };
    for &kind in GgmlType::ALL {
        let plain = Packed::Ggml(Ggml::encode(&cpus[0], matrix, kind, ScaleRule::Search).unwrap());
        for block in [Some(kind.group_len()), None] {
            let feedback = Feedback::new(&cpus[cpus.len() - 1], &moments, block).unwrap();
            let refine = |cpu| feedback.refine(cpu, matrix, &plain, ScaleRule::Search).unwrap();
            let refined = refine(&cpus[0]);
            assert!(cpus.iter().all(|cpu| refine(cpu) == refined), "{kind:?}");
            assert!(error(&refined) < 0.75 * error(&plain), "{kind:?}, {block:?}");
        }
    }
}

#[test]
fn bad_input_is_refused() {
    let (cpu, kind) = (Cpu::from_env(None).unwrap(), GgmlType::Q4K);
    let encode = |value: f32, columns| {
        let values = vec![value; columns];
        Ggml::encode(&cpu, Matrix::new(&values[..], 1, columns)?, kind, ScaleRule::Search)
    };
    assert!(matches!(encode(1.0, 128), Err(Error::Shape(_))));
    assert!(matches!(encode(1e6, 256), Err(Error::Scale(_))));
    assert!(matches!(encode(f32::NAN, 256), Err(Error::NonFinite { .. })));
    assert!(matches!(Ggml::from_bytes(kind, 1, 256, vec![0; 143]), Err(Error::Shape(_))));
    assert!(matches!(Ggml::from_bytes(kind, 1, 256, vec![255; 144]), Err(Error::Scale(_))));
}

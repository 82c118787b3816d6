//! MXFP4 against its definition, and its layers against its decoded values.

mod common;

use common::{assert_close, cpus, normal, widen};
use fastrand::Rng;
use halfbyte::format::{Matrix, Mxfp4, Packed};
use halfbyte::linear::{Compute, Linear, Scratch};
use halfbyte::{Cpu, Error, ScaleRule};

const LEVELS: [f64; 16] =
    [0., 0.5, 1., 1.5, 2., 3., 4., 6., 0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// The codes of a block under a scale, each the first of the nearest, and their squared error.
fn nearest(block: &[f32], scale: u8) -> (Vec<u8>, f64) {
    let miss = |x: f64, code: u8| {
        (LEVELS[usize::from(code)] * 2f64.powi(i32::from(scale) - 127) - x).abs()
    };
    let best = |&x: &f64| (0..16).min_by(|&a, &b| miss(x, a).total_cmp(&miss(x, b))).unwrap();
    let codes = Vec::from_iter(widen(block).iter().map(best));
    let error = block.iter().zip(&codes).map(|(&x, &code)| miss(x.into(), code).powi(2)).sum();
    (codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect(), error)
}

#[test]
fn every_instruction_set_encodes_by_the_definition() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    let mut values = normal(&mut rng, 1100 * 32);
    for (index, block) in values.chunks_mut(32).enumerate() {
        let size = [1.0, 0.02, 0.0, 1e-38, 1e-42, 5e37, 256.0][index % 7];
        for value in &mut *block {
            // Eighths include every tie.
            *value = size * if index % 2 == 0 { (*value * 8.0).round() / 8.0 } else { *value };
        }
        if index % 50 < 2 {
            block[3] = [f32::MIN, 1024f32.next_down()][index % 50];
        }
    }
    let matrix = Matrix::new(&values[..], 100, 11 * 32).unwrap();
    let [standard, searched] = [ScaleRule::Max, ScaleRule::Search].map(|rule| {
        let encoded = Mxfp4::encode(&cpus[0], matrix, rule).unwrap();
        assert!(cpus.iter().all(|cpu| Mxfp4::encode(cpu, matrix, rule).unwrap() == encoded));
        encoded
    });
    let decoded = searched.decode(&cpus[0]);
    assert!(cpus.iter().all(|cpu| searched.decode(cpu) == decoded));
    for (index, block) in values.chunks(32).enumerate() {
        let largest = block.iter().fold(0f32, |largest, x| largest.max(x.abs()));
        let scale = (largest.log2().floor() + 125.0).min(252.0) as u8;
        assert_eq!(standard.scales()[index], scale, "block {index}");
        assert_eq!(standard.codes()[index * 16..][..16], nearest(block, scale).0, "block {index}");

        let neighbours = scale.saturating_sub(1)..=252.min(scale + 1);
        let least = neighbours.map(|scale| nearest(block, scale).1).fold(f64::MAX, f64::min);
        let misses = block.iter().zip(&decoded[index * 32..]).map(|(a, b)| f64::from(a - b));
        assert!(misses.map(|miss| miss * miss).sum::<f64>() <= least * 1.0001, "block {index}");
    }
}

#[test]
fn a_layer_keeps_the_bytes_and_computes_in_floats_too() {
    let (rows, columns, mut rng) = (21, 320, Rng::with_seed(2));
    let codes = Vec::from_iter((0..rows * columns / 2).map(|_| rng.u8(..)));
    let scales = (0..rows * columns / 32).map(|i| if i % 7 == 0 { 0 } else { rng.u8(120..126) });
    let packed = Packed::Mxfp4(Mxfp4::from_parts(rows, columns, codes, scales.collect()).unwrap());
    let input = normal(&mut rng, 3 * columns);
    for cpu in cpus() {
        let layer =
            Linear::from_packed(&cpu, &packed).unwrap().with_compute(Compute::Float).unwrap();
        assert_eq!(layer.to_packed(&cpu).unwrap(), packed);
        let (weights, mut read) = (widen(&packed.decode(&cpu)), vec![f32::NAN; rows * columns]);
        layer.read_rows(&cpu, 0..rows, &mut read).unwrap();
        assert_close(&read, &weights, 1e-37, "rows");

        let mut output = vec![f32::NAN; 3 * rows];
        layer.forward(&cpu, &input, &mut output, &mut Scratch::default()).unwrap();
        let dot = |w: &[f64], x: &[f32]| w.iter().zip(x).map(|(w, &x)| w * f64::from(x)).sum();
        let expected =
            input.chunks(columns).flat_map(|x| weights.chunks(columns).map(|w| dot(w, x)));
        assert_close(&output, &Vec::from_iter(expected), 1e-4, "product");
    }
}

#[test]
fn bad_parts_are_refused() {
    let cpu = Cpu::from_env(None).unwrap();
    assert!(matches!(Mxfp4::from_parts(1, 32, vec![0; 16], vec![255]), Err(Error::Scale(_))));
    for (columns, codes, scales) in [(16, 8, 1), (32, 15, 1), (32, 16, 2)] {
        let result = Mxfp4::from_parts(1, columns, vec![0; codes], vec![0; scales]);
        assert!(matches!(result, Err(Error::Shape(_))));
    }
    let matrix = Matrix::new(&[f32::NAN; 32][..], 1, 32).unwrap();
    assert!(matches!(Mxfp4::encode(&cpu, matrix, ScaleRule::Max), Err(Error::NonFinite { .. })));
}

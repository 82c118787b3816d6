//! The row-wise operations against `f64` arithmetic.

mod common;

use common::{ACTIVATIONS, assert_close, cpus, gated, normal, widen};
use fastrand::Rng;
use halfbyte::Error;
use halfbyte::ops::{Norm, Strided, gate, gelu, rotate, rotate_partial, softcap, softmax};

#[test]
fn row_operations_match() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(2));
    for width in [2, 14, 16, 50, 576] {
        let rows = Vec::from_iter(normal(&mut rng, 40 * width).iter().map(|x| 4.0 * x + 1.0));
        let (weight, bias, wide) = (normal(&mut rng, width), normal(&mut rng, width), widen(&rows));
        let per_row = |rule: &dyn Fn(&[f64], usize) -> f64| {
            Vec::from_iter(wide.chunks(width).flat_map(|row| (0..width).map(|i| rule(row, i))))
        };
        let mean = |row: &[f64], of: &dyn Fn(f64) -> f64| {
            row.iter().map(|&x| of(x)).sum::<f64>() / width as f64
        };
        let normed = |row: &[f64], i: usize, centre: f64| {
            (row[i] - centre) / (mean(row, &|x| (x - centre).powi(2)) + 0.5).sqrt()
                * f64::from(weight[i])
        };
        let turned = |row: &[f64], i: usize| {
            let (j, half) = (i % (width / 2), width / 2);
            let other = if i < half { -row[i + half] } else { row[j] };
            row[i] * f64::from(bias[j]) + other * f64::from(bias[half + j])
        };
        let smooth =
            |x: f64| x / 2.0 * (1.0 + (0.7978845608028654 * (x + 0.044715 * x.powi(3))).tanh());
        let expected = [
            per_row(&|row, i| normed(row, i, 0.0)),
            per_row(&|row, i| normed(row, i, mean(row, &|x| x)) + f64::from(bias[i])),
            per_row(&|row, i| smooth(row[i])),
            per_row(&|row, i| row[i].exp() / mean(row, &f64::exp) / width as f64),
            per_row(&turned),
        ];
        for cpu in &cpus {
            let mut actual: [_; 5] = std::array::from_fn(|_| rows.clone());
            Norm::rms(weight.clone(), 0.5).apply(cpu, &mut actual[0]).unwrap();
            Norm::layer(weight.clone(), bias.clone(), 0.5)
                .unwrap()
                .apply(cpu, &mut actual[1])
                .unwrap();
            gelu(cpu, &mut actual[2]);
            let logs = softmax(cpu, &mut actual[3], width).unwrap();
            rotate(cpu, &mut actual[4], &bias.repeat(40), width).unwrap();
            for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                assert_close(actual, expected, 1e-5, &format!("operation {index}, width {width}"));
            }
            let sums = wide.chunks(width).map(|row| row.iter().map(|x| x.exp()).sum::<f64>().ln());
            assert_close(&logs, &Vec::from_iter(sums), 1e-5, "log-sum-exp");
        }
    }
}

#[test]
fn gating_matches() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(3));
    for (tokens, width, stride) in [(0, 5, 5), (1, 16, 40), (3, 7, 9), (70, 500, 1001)] {
        let gates = normal(&mut rng, (tokens * stride + width).max(stride) - stride);
        let ups = normal(&mut rng, tokens * width);
        for activation in ACTIVATIONS {
            let at = |i: usize| gated(activation, gates[i / width * stride + i % width], ups[i]);
            let expected = Vec::from_iter((0..ups.len()).map(at));
            let run = |cpu| {
                let mut values = ups.clone();
                gate(cpu, activation, Strided { values: &gates, stride }, &mut values, width)
                    .unwrap();
                values
            };
            for cpu in &cpus {
                let (values, name) = (run(cpu), format!("{activation:?}, width {width}"));
                assert_close(&values, &expected, 1e-5, &name);
                assert_eq!(values, run(&cpus[0]), "{name}: threads and kernels");
            }
        }
    }
    let short = Strided { values: &[0.0; 8], stride: 5 };
    let result = gate(&cpus[0], ACTIVATIONS[0], short, &mut [0.0; 8], 4);
    assert!(matches!(result, Err(Error::Shape(_))));
}

#[test]
fn soft_capping_is_accurate_at_every_size() {
    let sizes = (-3000..=500).map(|step| 10f32.powf(step as f32 / 100.0));
    let inputs = Vec::from_iter(sizes.flat_map(|x| [x, -x]).chain([0.0, f32::INFINITY, f32::MIN]));
    for cpu in cpus() {
        let mut values = [&inputs[..], &[f32::NAN]].concat();
        softcap(&cpu, &mut values, 30.0);
        for (&x, &capped) in inputs.iter().zip(&values) {
            let exact = 30.0 * (f64::from(x) / 30.0).tanh();
            assert!((f64::from(capped) - exact).abs() <= 5e-7 * exact.abs(), "{x}: {capped}");
        }
        assert!(values[inputs.len()].is_nan());
    }
}

#[test]
fn a_partial_rotation_leaves_the_other_channels() {
    let (tokens, head_size, rotated, mut rng) = (200, 37, 10, Rng::with_seed(4));
    let heads = normal(&mut rng, tokens * 3 * head_size);
    let angles = normal(&mut rng, tokens * rotated);
    for cpu in cpus() {
        let fronts = heads.chunks(head_size).flat_map(|head| &head[..rotated]);
        let mut fronts = Vec::from_iter(fronts.copied());
        rotate(&cpu, &mut fronts, &angles, rotated).unwrap();
        let mut actual = heads.clone();
        rotate_partial(&cpu, &mut actual, &angles, head_size, rotated).unwrap();
        let expected = fronts.chunks(rotated).zip(heads.chunks(head_size));
        let expected = expected.flat_map(|(front, head)| [front, &head[rotated..]].concat());
        assert_eq!(actual, Vec::from_iter(expected));
        assert!(rotate_partial(&cpu, &mut actual, &angles, head_size, 5).is_err());
        assert!(rotate_partial(&cpu, &mut actual, &angles, 5, rotated).is_err());
        rotate_partial(&cpu, &mut [], &[], head_size, rotated).unwrap();
    }
}

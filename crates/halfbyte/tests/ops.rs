//! The row-wise operations against `f64` arithmetic.

mod common;

use common::{assert_close, cpus, normal};
use fastrand::Rng;
use halfbyte::ops::{Norm, gelu, rotate, softmax};

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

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

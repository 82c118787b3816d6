//! The cache, attention and the row-wise operations against `f64` arithmetic.

mod common;

use common::{assert_close, cpus, normal};
use fastrand::Rng;
use half::f16;
use halfbyte::kv::{Attention, LayerCache};
use halfbyte::ops::{Norm, gelu, rotate, softmax};

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn attend_plainly(
    attention: Attention,
    size: usize,
    len: usize,
    [q, k, v]: [&[f32]; 3],
) -> Vec<f64> {
    let (heads, kv_heads) = (attention.heads, k.len() / len / size);
    let mut output = Vec::new();
    for (row, query) in q.chunks(size).enumerate() {
        let (position, head) = (row / heads, row % heads / (heads / kv_heads));
        let stored = |data: &[f32], token: usize, channel: usize| {
            f16::from_f32(data[(token * kv_heads + head) * size + channel]).to_f64()
        };
        let visible = (position + 1).saturating_sub(attention.window.unwrap_or(len))..=position;
        let score = |t| {
            (0..size).map(|c| f64::from(query[c] * attention.scale) * stored(k, t, c)).sum::<f64>()
        };
        let weights = Vec::from_iter(visible.map(|token| (token, score(token).exp())));
        let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
        output.extend(
            (0..size)
                .map(|c| weights.iter().map(|&(t, w)| w * stored(v, t, c)).sum::<f64>() / total),
        );
    }
    output
}

#[test]
fn attention_matches_for_any_heads_window_and_chunking() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    for (case, size) in [2, 10, 16, 64, 80, 96, 128, 256, 24, 64].into_iter().enumerate() {
        let (kv_heads, len) = (rng.usize(1..3), rng.usize(60..if size > 64 { 80 } else { 200 }));
        let mut attention = Attention::new(kv_heads * rng.usize(1..5), 3.0 / (size as f32).sqrt());
        attention.window = [None, Some(1), Some(5), None, Some(64), Some(70)][case % 6];
        let (wide, narrow) = (attention.heads * size, kv_heads * size);
        let [q, k, v] = [wide, narrow, narrow].map(|width| normal(&mut rng, len * width));
        let expected = attend_plainly(attention, size, len, [&q, &k, &v]);
        for cpu in &cpus {
            let mut cache = LayerCache::new(kv_heads, size).unwrap();
            let mut output = vec![0.0; q.len()];
            while cache.len() < len {
                let start = cache.len();
                let end = len.min(start + [1, 2, 30, 70][rng.usize(..4)]);
                // What was truncated must leave no trace, however poisonous.
                cache
                    .append(cpu, &vec![f32::NAN; 3 * narrow], &vec![f32::NAN; 3 * narrow])
                    .unwrap();
                cache.truncate(start);
                let (new, asking) = (start * narrow..end * narrow, start * wide..end * wide);
                cache.append(cpu, &k[new.clone()], &v[new]).unwrap();
                cache.attend(cpu, attention, &q[asking.clone()], &mut output[asking]).unwrap();
            }
            assert_close(&output, &expected, 5e-5, &format!("{attention:?}, size {size}"));
            assert_eq!(cache.bytes() % (kv_heads * len.next_multiple_of(64)), 0);
        }
    }
}

#[test]
fn the_cache_saturates_and_refuses_wrong_shapes() {
    for cpu in cpus() {
        let (mut cache, mut output) = (LayerCache::new(1, 2).unwrap(), [0.0; 2]);
        assert!(cache.attend(&cpu, Attention::new(1, 1.0), &[1.0; 2], &mut output).is_err());
        assert!(cache.append(&cpu, &[0.0; 2], &[0.0; 4]).is_err() && cache.is_empty());
        cache.append(&cpu, &[1e9; 2], &[1e9, -1e9]).unwrap();
        cache.attend(&cpu, Attention::new(1, 1.0), &[1.0; 2], &mut output).unwrap();
        assert_eq!(output, [65504.0, -65504.0]);
    }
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

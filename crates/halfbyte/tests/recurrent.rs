//! The operations with a state against `f64` arithmetic, however a sequence is split.

mod common;

use common::{assert_close, cpus, normal, widen};
use fastrand::Rng;
use halfbyte::ops::{DeltaRule, ShortConv, Strided};
use halfbyte::{Cpu, Error};
use std::ops::Range;

/// Consecutive parts of a sequence, some of them empty.
fn random_parts(rng: &mut Rng, tokens: usize) -> Vec<Range<usize>> {
    let (mut parts, mut start) = (Vec::new(), 0);
    while start < tokens {
        let end = tokens.min(start + [0, 1, 1, 2, 5, 9, 13, 16, 19, 47][rng.usize(..10)]);
        parts.push(start..end);
        start = end;
    }
    parts
}

#[test]
fn the_convolution_matches() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(1));
    for case in 0..30 {
        let (taps, channels, tokens) = (1 + case % 5, [1, 16, 37, 96, 530, 8219][case % 6], 70);
        let (stride, silu) = (channels + rng.usize(..3), rng.bool());
        let weights = normal(&mut rng, channels * taps);
        let bias = rng.bool().then(|| normal(&mut rng, channels));
        let input = normal(&mut rng, (tokens - 1) * stride + channels);
        let at = |token: usize, channel: usize| {
            let term = |age: usize| {
                let weight = weights[channel * taps + taps - 1 - age];
                f64::from(weight) * f64::from(input[(token - age) * stride + channel])
            };
            let sum = (0..taps.min(token + 1)).map(term).sum::<f64>()
                + bias.as_ref().map_or(0.0, |bias| bias[channel].into());
            if silu { sum / (1.0 + (-sum).exp()) } else { sum }
        };
        let expected =
            Vec::from_iter((0..tokens * channels).map(|i| at(i / channels, i % channels)));
        let conv = ShortConv::new(&weights, bias, channels, silu).unwrap();
        let mut run = |cpu| {
            let (mut state, mut output) =
                (vec![0.0; conv.state_len()], vec![f32::NAN; expected.len()]);
            for part in random_parts(&mut rng, tokens) {
                let input = Strided { values: &input[part.start * stride..], stride };
                let output = &mut output[part.start * channels..part.end * channels];
                conv.apply(cpu, &mut state, input, output).unwrap();
            }
            output
        };
        let scalar = run(&cpus[0]);
        assert_close(&scalar, &expected, 1e-5, &format!("{taps} taps, {channels} channels"));
        assert!(cpus[1..].iter().all(|cpu| run(cpu) == scalar));
    }
}

struct Sequence {
    rule: DeltaRule,
    tokens: usize,
    qkv: Vec<f32>,
    log_decay: Vec<f32>,
    beta: Vec<f32>,
}

impl Sequence {
    fn random(rng: &mut Rng, rule: DeltaRule, tokens: usize, log_decays: &[f32]) -> Self {
        let width = 2 * rule.key_heads * rule.key_size + rule.value_heads * rule.value_size;
        let gates = 0..tokens * rule.value_heads;
        // The offset makes keys alike, so that tokens overwrite each other.
        let qkv = normal(rng, tokens * width).iter().map(|x| x + 0.7).collect();
        let log_decay = gates.clone().map(|_| log_decays[rng.usize(..log_decays.len())]).collect();
        Self { rule, tokens, qkv, log_decay, beta: gates.map(|_| rng.f32()).collect() }
    }

    fn reference(&self) -> Vec<f64> {
        let DeltaRule { key_heads, value_heads, key_size, value_size } = self.rule;
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let unit = |x: &[f64]| Vec::from_iter(x.iter().map(|a| a / (dot(x, x) + 1e-6).sqrt()));
        let mut columns = vec![vec![0.0; key_size]; value_heads * value_size];
        let mut output = Vec::new();
        for (token, row) in widen(&self.qkv).chunks(self.qkv.len() / self.tokens).enumerate() {
            for (head, columns) in columns.chunks_mut(value_size).enumerate() {
                let key_head = head / (value_heads / key_heads);
                let query = unit(&row[key_head * key_size..][..key_size]);
                let key = unit(&row[(key_heads + key_head) * key_size..][..key_size]);
                let values = &row[2 * key_heads * key_size + head * value_size..];
                let decay = f64::from(self.log_decay[token * value_heads + head]).exp();
                let beta = f64::from(self.beta[token * value_heads + head]);
                for (column, value) in columns.iter_mut().zip(values) {
                    let update = beta * (value - decay * dot(column, &key));
                    column.iter_mut().zip(&key).for_each(|(s, k)| *s = *s * decay + k * update);
                    output.push(dot(column, &query) / (key_size as f64).sqrt());
                }
            }
        }
        output
    }

    /// The outputs and the last state.
    fn run(&self, cpu: &Cpu, parts: &[Range<usize>]) -> (Vec<f32>, Vec<f32>) {
        let mut state = vec![0.0; self.rule.state_len()];
        let mut outputs = Vec::new();
        for part in parts {
            let [qkv, log_decay, beta] = [&self.qkv, &self.log_decay, &self.beta].map(|all| {
                let width = all.len() / self.tokens;
                &all[part.start * width..part.end * width]
            });
            let mut output = vec![f32::NAN; beta.len() * self.rule.value_size];
            self.rule.apply(cpu, &mut state, qkv, log_decay, beta, &mut output).unwrap();
            outputs.extend(output);
        }
        (outputs, state)
    }
}

#[test]
fn the_delta_rule_matches() {
    let (cpus, mut rng) = (cpus(), Rng::with_seed(2));
    let decays: [&[f32]; 4] =
        [&[0.0], &[-0.01, -0.3], &[-80.0, -6.0], &[0.0, -0.1, -0.1, -95.0, f32::NEG_INFINITY]];
    for case in 0..32 {
        let key_heads = rng.usize(1..4);
        let value_heads = key_heads * rng.usize(1..4);
        let [key_size, value_size] = [(); 2].map(|_| if case < 2 { 128 } else { rng.usize(1..50) });
        let rule = DeltaRule { key_heads, value_heads, key_size, value_size };
        let tokens = rng.usize(1..90);
        let sequence = Sequence::random(&mut rng, rule, tokens, decays[case % 4]);
        let expected = sequence.reference();
        let whole = Vec::from_iter(std::iter::once(0..tokens));
        for parts in [whole, random_parts(&mut rng, tokens)] {
            let scalar = sequence.run(&cpus[0], &parts);
            let (output, state) = &scalar;
            assert_close(output, &expected, 5e-6, &format!("{rule:?} in {parts:?}"));
            assert!(!output.iter().chain(state).any(|value| value.is_subnormal()));
            assert!(cpus[1..].iter().all(|cpu| sequence.run(cpu, &parts) == scalar));
        }
    }
}

#[test]
fn wrong_shapes_are_refused() {
    let cpu = Cpu::from_env(None).unwrap();
    let is_refused = |result| matches!(result, Err(Error::Shape(_)));
    let rule = DeltaRule { key_heads: 2, value_heads: 2, key_size: 3, value_size: 4 };
    let apply = |rule: DeltaRule, lens: [usize; 5]| {
        let [mut state, qkv, log_decay, beta, mut output] = lens.map(|len| vec![0.0; len]);
        rule.apply(&cpu, &mut state, &qkv, &log_decay, &beta, &mut output)
    };
    let lens = [rule.state_len(), 20, 2, 2, 8];
    apply(rule, lens).unwrap();
    for wrong in 0..lens.len() {
        assert!(is_refused(apply(
            rule,
            std::array::from_fn(|i| lens[i] + usize::from(i == wrong))
        )));
    }
    assert!(is_refused(apply(DeltaRule { key_heads: 0, ..rule }, lens)));
    assert!(is_refused(apply(DeltaRule { value_heads: 3, ..rule }, lens)));

    for (weights, bias, channels) in [(0, 2, 2), (5, 2, 2), (4, 3, 2), (4, 0, 0)] {
        let conv = ShortConv::new(&vec![0.0; weights], Some(vec![0.0; bias]), channels, true);
        assert!(is_refused(conv.map(drop)));
    }
    let conv = ShortConv::new(&[0.0; 6], None, 2, true).unwrap();
    let input = Strided { values: &[0.0; 4], stride: 3 };
    assert!(is_refused(conv.apply(&cpu, &mut [0.0; 3], input, &mut [0.0; 2])));
    assert!(is_refused(conv.apply(&cpu, &mut [0.0; 4], input, &mut [0.0; 4])));
}

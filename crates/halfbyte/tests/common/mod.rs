//! What the tests share: every kernel set, and seeded data.
#![allow(dead_code, reason = "each test file uses a part")]

use fastrand::Rng;
use halfbyte::kv::{Options, Per, Scales, View};
use halfbyte::ops::Activation;
use halfbyte::{Cpu, Kernels};
use std::io::Write;
use std::ops::Range;

/// Each kernel set of this processor on one and on three threads, the scalar reference first.
pub fn cpus() -> Vec<Cpu> {
    let sets = Kernels::available();
    let names: Vec<_> = sets.iter().map(|set| set.name()).collect();
    // Written directly, so that the test harness does not hide it.
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let line = format!("{test} runs on: {}\n", names.join(", "));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    sets.into_iter().flat_map(|set| [1, 3].map(|threads| Cpu::new(threads, set).unwrap())).collect()
}

/// Standard normal values.
pub fn normal(rng: &mut Rng, len: usize) -> Vec<f32> {
    let mut draw =
        || (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
    (0..len).map(|_| draw()).collect()
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

pub const ACTIVATIONS: [Activation; 5] = [
    Activation::Silu,
    Activation::GeluTanh,
    Activation::Sigmoid,
    Activation::Identity,
    Activation::ClampedSwiglu { limit: 1.5, alpha: 1.702 },
];

pub fn gated(activation: Activation, gate: f32, up: f32) -> f64 {
    let (gate, up) = (f64::from(gate), f64::from(up));
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::Silu => gate * sigmoid(gate) * up,
        Activation::GeluTanh => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (gate + 0.044715 * gate.powi(3));
            gate / 2.0 * (1.0 + inner.tanh()) * up
        }
        Activation::Sigmoid => sigmoid(gate) * up,
        Activation::Identity => gate * up,
        Activation::ClampedSwiglu { limit, alpha } => {
            let gate = gate.min(limit.into());
            (up.clamp((-limit).into(), limit.into()) + 1.0)
                * gate
                * sigmoid(f64::from(alpha) * gate)
        }
    }
}

pub fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64, case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let miss = (f64::from(actual) - expected).abs();
        assert!(miss <= tolerance, "{case}: value {index} is {actual}, not {expected}");
    }
}

/// The default schemes for the first few cases, and then any that a cache takes.
pub fn random_options(rng: &mut Rng, head_size: usize, case: usize) -> Options {
    let mut bits = || if case < 5 { 4 } else { [4, 4, 8, 8, 16][rng.usize(..5)] };
    let mut options = Options::new(bits(), bits());
    options.window = [None, None, None, Some(1), Some(40), Some(70), None][case % 7];
    for scheme in [&mut options.keys, &mut options.values] {
        if case >= 5 && scheme.bits < 16 {
            scheme.per = [Per::Channel, Per::Token, Per::Tensor][rng.usize(..3)];
            scheme.symmetric = rng.bool();
            let (count, top) =
                (if scheme.per == Per::Channel { head_size } else { 1 }, 1 << scheme.bits);
            scheme.fixed = (scheme.per != Per::Token && rng.bool()).then(|| Scales {
                scales: (0..count).map(|_| (9.0 + rng.f32()) / top as f32).collect(),
                zero_points: (!scheme.symmetric).then(|| vec![(top / 2) as f32]),
            });
        }
    }
    options
}

/// Some positions of `[sequence][token][…]`.
pub fn tokens_of(data: &[f32], batch: usize, len: usize, positions: Range<usize>) -> Vec<f32> {
    let width = data.len() / batch / len;
    let wanted = positions.start * width..positions.end * width;
    data.chunks(len * width).flat_map(|sequence| &sequence[wanted.clone()]).copied().collect()
}

/// The keys and the values.
pub fn read_all(cpu: &Cpu, view: &View) -> [Vec<f32>; 2] {
    let shape = view.shape();
    let len = shape.batch * view.positions().len() * shape.heads * shape.head_size;
    let (mut keys, mut values) = (vec![f32::NAN; len], vec![f32::NAN; len]);
    view.read(cpu, view.positions(), &mut keys, &mut values).unwrap();
    [keys, values]
}

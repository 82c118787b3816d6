//! What the tests share: every kernel set, and seeded data.
#![allow(dead_code, reason = "each test file uses a part")]

use fastrand::Rng;
use halfbyte::{Cpu, Kernels};
use std::io::Write;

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

pub fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64, case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let miss = (f64::from(actual) - expected).abs();
        assert!(miss <= tolerance, "{case}: value {index} is {actual}, not {expected}");
    }
}

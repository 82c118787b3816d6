//! What the benchmarks share.
#![allow(dead_code, reason = "each benchmark uses a part")]

use halfbyte::Result;
use std::hint::black_box;
use std::time::{Duration, Instant};

pub fn median_seconds<T>(work: impl FnMut() -> Result<T>) -> Result<f64> {
    let times = sorted_times(work)?;
    Ok(times[times.len() / 2].as_secs_f64())
}

/// Holds up on a busy machine, where the median does not.
pub fn best_seconds<T>(work: impl FnMut() -> Result<T>) -> Result<f64> {
    Ok(sorted_times(work)?[0].as_secs_f64())
}

fn sorted_times<T>(mut work: impl FnMut() -> Result<T>) -> Result<Vec<Duration>> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5 || start.elapsed() < Duration::from_millis(500) {
        let before = Instant::now();
        black_box(work()?);
        times.push(before.elapsed());
    }
    times.sort();
    Ok(times)
}

//! Notices keys that would lose too much at the width asked for.
//!
//! RoPE turns a constant offset, such as a key bias, into a sinusoid in each channel. That widens
//! the channel's range, and so its steps, without telling tokens apart. A sinusoid obeys
//! `x[t − 1] + x[t + 1] = c·x[t]`; what is left after fitting `c` is the tokens' own spread.

use super::Shape;

/// The most that the steps may exceed those of the tokens' own spread.
const TOLERANCE: f64 = 1.9;
/// The expected range of a page of normal values, in standard deviations.
const NORMAL_RANGE: f64 = 4.7;

/// The width for keys that were asked to have `bits`. Each sample is a run of at least three
/// consecutive tokens, as `[token][head][channel]`.
pub(super) fn key_bits(shape: Shape, bits: u32, samples: &[Vec<f32>]) -> u32 {
    let mut excesses = Vec::new();
    for sample in samples {
        for head in 0..shape.heads {
            let series = |channel: usize| {
                let values = sample[head * shape.head_size + channel..].iter();
                Vec::from_iter(values.step_by(shape.token_len()).map(|&value| f64::from(value)))
            };
            let channels = Vec::from_iter((0..shape.head_size).map(series));
            // A run of one repeated token is all sinusoid, yet says nothing against narrow keys.
            let least = median_power(&channels) / 2.0;
            let ranges: f64 = channels.iter().map(|series| range(series).powi(2)).sum();
            let variances = channels.iter().map(|series| own_variance(series).max(least));
            let spreads = variances.sum::<f64>() * NORMAL_RANGE.powi(2);
            excesses.push(if ranges > 0.0 { ranges / spreads } else { 0.0 });
        }
    }
    let excess = (excesses.iter().sum::<f64>() / excesses.len() as f64).sqrt();
    let steps = |bits: u32| f64::from((1 << bits) - 1);
    let is_enough =
        |&wider: &u32| wider >= bits && excess * steps(bits) <= TOLERANCE * steps(wider);
    [4, 8].into_iter().find(is_enough).unwrap_or(16)
}

fn median_power(channels: &[Vec<f64>]) -> f64 {
    let power = |series: &Vec<f64>| series.iter().map(|x| x * x).sum::<f64>() / series.len() as f64;
    let mut powers = Vec::from_iter(channels.iter().map(power));
    *powers.select_nth_unstable_by((channels.len() - 1) / 2, f64::total_cmp).1
}

fn range(series: &[f64]) -> f64 {
    let extreme = |pick: fn(f64, f64) -> f64| series.iter().copied().fold(series[0], pick);
    extreme(f64::max) - extreme(f64::min)
}

/// The variance of the independent noise on the best-fitting sinusoid.
fn own_variance(series: &[f64]) -> f64 {
    let pairs = || series.windows(3).map(|three| (three[0] + three[2], three[1]));
    let mean = |of: &dyn Fn((f64, f64)) -> f64| pairs().map(of).sum::<f64>() / pairs().len() as f64;
    let (outer, inner) = (mean(&|pair| pair.0), mean(&|pair| pair.1));
    let covariance = mean(&|(around, inside)| (around - outer) * (inside - inner));
    let variance = mean(&|(_, inside)| (inside - inner).powi(2));
    let factor = if variance > 0.0 { (covariance / variance).clamp(-2.0, 2.0) } else { 0.0 };
    mean(&|(around, inside)| (around - outer - factor * (inside - inner)).powi(2))
        / (2.0 + factor * factor)
}

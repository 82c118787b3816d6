//! The online softmax, in base 2, and the sums that it weights.
//!
//! Milakov and Gimelshein, <https://arxiv.org/abs/1805.02867>

use super::PAGE_TOKENS;
use super::microkernel::{Row, Target};
use super::rotation::Rotation;
use crate::Kernels;
use crate::cpu::aligned::Aligned;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd, exp};

/// Weights below 2⁻⁵⁰ of the peak are zero, so that no product meets a subnormal number.
const CUTOFF: i32 = 50;

/// The running state of some query rows over some pages.
pub(super) struct Softmax {
    rows: usize,
    /// The rows of one token.
    group: usize,
    channels: usize,
    /// The largest score so far. It starts finite, so that hidden scores give weights of zero.
    peaks: Vec<f32>,
    /// `[row][lane]`, the sums of the weights, followed by `[rotated or not][row][channel]`, the
    /// weighted values.
    sums: Aligned<f32>,
}

impl Softmax {
    pub(super) fn new(rows: usize, group: usize, channels: usize) -> Self {
        let sums = Aligned::zeroed(rows * (LANES + 2 * channels));
        Self { rows, group, channels, peaks: vec![f32::MIN; rows], sums }
    }

    /// Where weighted values go.
    pub(super) fn sums(&mut self, rotated: bool) -> Target<'_> {
        let len = self.rows * self.channels;
        let sums = &mut self.sums[self.rows * LANES + usize::from(rotated) * len..][..len];
        Target { values: sums.as_chunks_mut().0, stride: self.channels / LANES, adds: true }
    }

    /// Turns scores into weights. Consecutive rows share an entry of `visible`.
    pub(super) fn weigh(
        &mut self,
        kernels: Kernels,
        scores: &mut [Row],
        visible: &[u64],
        cap: Option<f32>,
    ) {
        let (rows, channels, group) = (self.rows, self.channels, self.group);
        let (totals, sums) = self.sums.split_at_mut(rows * LANES);
        let states = totals.as_chunks_mut().0.iter_mut().zip(&mut self.peaks);
        dispatch!(kernels, |simd| {
            if let Some(cap) = cap {
                soften(simd, scores.as_flattened_mut().as_chunks_mut().0, cap);
            }
            for (token, &bits) in visible.iter().enumerate() {
                if bits != u64::MAX {
                    hide(simd, &mut scores[token * group..][..group], bits);
                }
            }
            for (row, (scores, (total, peak))) in scores.iter_mut().zip(states).enumerate() {
                let scores = scores.as_chunks_mut().0;
                let mut sum = simd.load(total);
                let mut largest = simd.load(&scores[0]);
                for scores in &scores[1..] {
                    largest = simd.load(scores).max(largest);
                }
                if simd.splat(*peak).any_less_than(largest) {
                    let largest = largest.largest();
                    let shrink = exp2(simd, simd.splat(*peak - largest));
                    for half in [0, rows] {
                        for sums in sums[(half + row) * channels..][..channels].as_chunks_mut().0 {
                            *sums = (simd.load(sums) * shrink).to_array();
                        }
                    }
                    (*peak, sum) = (largest, sum * shrink);
                }
                let peak = simd.splat(*peak);
                for scores in scores {
                    let weights = exp2(simd, simd.load(scores) - peak);
                    (*scores, sum) = (weights.to_array(), sum + weights);
                }
                *total = sum.to_array();
            }
        });
    }

    /// Rotates the rotated sums back and joins them with the others.
    pub(super) fn unrotate(&mut self, kernels: Kernels, rotation: &Rotation) {
        let (plain, rotated) =
            self.sums[self.rows * LANES..].split_at_mut(self.rows * self.channels);
        rotation.apply(kernels, rotated);
        plain.iter_mut().zip(rotated).for_each(|(plain, rotated)| *plain += *rotated);
    }

    /// Writes one row's result over all of `parts`. `sink` is the score of a token without a value.
    /// A row that has seen nothing gets zeros.
    pub(super) fn merge(parts: &[Self], row: usize, sink: Option<f32>, output: &mut [f32]) {
        let peak = parts.iter().map(|part| part.peaks[row]).chain(sink).fold(f32::MIN, f32::max);
        let share = |score: f32| if score == peak { 1.0 } else { (score - peak).exp2() };
        let weight = |part: &Self| {
            share(part.peaks[row]) * part.sums[row * LANES..][..LANES].iter().sum::<f32>()
        };
        let total = parts.iter().map(weight).sum::<f32>() + sink.map_or(0.0, share);
        output.fill(0.0);
        for part in parts.iter().filter(|_| total != 0.0) {
            let factor = share(part.peaks[row]) / total;
            let sums = &part.sums[part.rows * LANES + row * part.channels..];
            output.iter_mut().zip(sums).for_each(|(output, sum)| *output += sum * factor);
        }
    }
}

/// Sets the scores whose bit is clear to −∞.
#[inline(always)]
fn hide<S: Simd>(simd: S, rows: &mut [Row], bits: u64) {
    let lanes = simd.load_ints(&std::array::from_fn(|lane| 1 << lane));
    for vector in 0..PAGE_TOKENS / LANES {
        let lane_bits = simd.splat_int((bits >> (vector * LANES)) as i32) & lanes;
        let is_seen = simd.splat(0.0).less_than(lane_bits.to_floats());
        for row in &mut *rows {
            let scores = &mut row.as_chunks_mut().0[vector];
            let hidden = simd.splat(f32::NEG_INFINITY).to_bits();
            *scores = is_seen.select(simd.load(scores).to_bits(), hidden).as_floats().to_array();
        }
    }
}

/// `cap × tanh(score / cap)`
#[inline(always)]
fn soften<S: Simd>(simd: S, scores: &mut [[f32; LANES]], cap: f32) {
    let one = simd.splat(1.0);
    for scores in scores {
        let grown = exp(simd, simd.load(scores) * simd.splat(2.0 / cap));
        *scores = ((grown - one) / (grown + one) * simd.splat(cap)).to_array();
    }
}

/// 2ˣ for x ≤ 0, within 3e-7 relative. It is zero below −[`CUTOFF`] and keeps NaN.
#[inline(always)]
fn exp2<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    // Adding this leaves the nearest integer plus the cutoff in the low bits. As an exponent, that
    // is zero at the cutoff and otherwise too low by a factor that the coefficients make up for.
    const ROUNDER: f32 = ((3 << 22) + CUTOFF) as f32;
    const RAISE: f32 = (1u128 << (127 - CUTOFF)) as f32;
    // A minimax fit on ±½ that is exact at zero.
    #[expect(clippy::approx_constant, reason = "the fit moves the term away from ln 2")]
    const COEFFICIENTS: [f32; 6] =
        [0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0];
    let clamped = simd.splat(-CUTOFF as f32).max(x);
    let shifted = clamped + simd.splat(ROUNDER);
    let rest = clamped - (shifted - simd.splat(ROUNDER));
    let mut series = simd.splat(COEFFICIENTS[0] * RAISE);
    for coefficient in &COEFFICIENTS[1..] {
        series = series.mul_add(rest, simd.splat(coefficient * RAISE));
    }
    series * shifted.to_bits().shift_left(23).as_floats()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp2_is_accurate_down_to_its_cutoff() {
        for kernels in Kernels::available() {
            println!("kernels: {}", kernels.name());
            let at = |x: f32| dispatch!(kernels, |simd| exp2(simd, simd.splat(x)).to_array()[0]);
            for x in (0..49_000).map(|step| step as f32 / -1000.0) {
                assert!((f64::from(at(x)) / f64::from(x).exp2() - 1.0).abs() < 3e-7, "exp2({x})");
            }
            assert_eq!([at(0.0), at(-50.0), at(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
            assert!(at(f32::NAN).is_nan());
        }
    }
}

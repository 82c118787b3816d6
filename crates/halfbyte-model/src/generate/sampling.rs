//! Chooses the next token, with transformers' rules in transformers' order.

use crate::decoder::Logits;
use crate::settings::Settings;
use crate::{Error, Result};
use halfbyte::Cpu;
use halfbyte::ops::softmax;

/// How tokens are drawn.
///
/// ```no_run
/// # use halfbyte_model::{GenerationConfig, Sampling};
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let tokenizer = halfbyte_model::Tokenizer::load(&source)?;
/// let mut config = GenerationConfig::load(&source, &tokenizer)?;
/// let sampling: &mut Sampling = &mut config.sampling;
/// (sampling.temperature, sampling.top_p, sampling.seed) = (0.7, 0.9, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. Zero always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: usize,
    /// Then keeps the fewest whose probabilities add up to this.
    pub top_p: f32,
    /// Then drops those less likely than this share of the likeliest.
    pub min_p: f32,
    /// Above 1, lowers the logit of every token that has already appeared.
    pub repetition_penalty: f32,
    /// The same seed, prompt and kernels give the same text.
    pub seed: u64,
}

impl Sampling {
    /// Draws from the model's own distribution.
    pub(crate) fn unshaped(seed: u64) -> Self {
        Self { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, repetition_penalty: 1.0, seed }
    }

    pub(super) fn from_config(config: &Settings) -> Result<Self> {
        let temperature = config.get("temperature")?.unwrap_or(1.0);
        let sampling = Self {
            temperature: if config.get("do_sample")? == Some(true) { temperature } else { 0.0 },
            // Configs written for vLLM switch it off with −1.
            top_k: config.get::<isize>("top_k")?.unwrap_or(50).max(0).unsigned_abs(),
            top_p: config.get("top_p")?.unwrap_or(1.0),
            min_p: config.get("min_p")?.unwrap_or(0.0),
            repetition_penalty: config.get("repetition_penalty")?.unwrap_or(1.0),
            seed: fastrand::u64(..),
        };
        match sampling.fault() {
            Some((key, why)) => Err(config.invalid(key, why)),
            None => Ok(sampling),
        }
    }

    /// The first setting that is out of range, and its range.
    fn fault(&self) -> Option<(&'static str, &'static str)> {
        let unit = "it must be from 0 to 1";
        let penalty = self.repetition_penalty;
        let checks = [
            (
                "temperature",
                (0.0..f32::INFINITY).contains(&self.temperature),
                "it must be 0 or more",
            ),
            ("top_p", (0.0..=1.0).contains(&self.top_p), unit),
            ("min_p", (0.0..=1.0).contains(&self.min_p), unit),
            (
                "repetition_penalty",
                (0.01..=100.0).contains(&penalty),
                "it must be from 0.01 to 100",
            ),
        ];
        checks.into_iter().find(|(_, valid, _)| !valid).map(|(key, _, why)| (key, why))
    }
}

pub(crate) struct Sampler {
    rules: Sampling,
    rng: fastrand::Rng,
    candidates: Vec<u32>,
}

impl Sampler {
    pub(crate) fn new(rules: Sampling) -> Result<Self> {
        if let Some((key, why)) = rules.fault() {
            return Err(Error::Input(format!("{key} is out of range: {why}")));
        }
        Ok(Self { rng: fastrand::Rng::with_seed(rules.seed), rules, candidates: Vec::new() })
    }

    /// The logits on which a draw depends.
    pub(crate) fn exact_logits(&self) -> Logits {
        let Sampling { temperature, top_k, repetition_penalty, .. } = self.rules;
        // A penalty can change which tokens are on top.
        if repetition_penalty != 1.0 {
            Logits::All
        } else if temperature == 0.0 {
            Logits::Top(1)
        } else if top_k > 0 {
            Logits::Top(top_k)
        } else {
            Logits::All
        }
    }

    /// Draws from finite `logits` that follow the tokens `seen`.
    pub(crate) fn draw(&mut self, cpu: &Cpu, logits: &mut [f32], seen: &[u32]) -> Result<u32> {
        self.penalize(logits, seen);
        let best = likeliest(logits);
        if self.rules.temperature == 0.0 {
            return Ok(best as u32);
        }
        let weights = self.weigh(cpu, logits, logits[best])?;
        let mut rest =
            self.rng.f64() * weights.iter().map(|&weight| f64::from(weight)).sum::<f64>();
        let drawn = weights.iter().position(|&weight| {
            rest -= f64::from(weight);
            rest < 0.0
        });
        Ok(drawn.map_or(best as u32, |index| self.candidates[index]))
    }

    fn penalize(&mut self, logits: &mut [f32], seen: &[u32]) {
        let penalty = self.rules.repetition_penalty;
        if penalty == 1.0 {
            return;
        }
        // All are read before any is written, so a token that appears twice is penalized once.
        let before: Vec<_> = seen.iter().map(|&token| logits[token as usize]).collect();
        for (&token, logit) in seen.iter().zip(before) {
            logits[token as usize] = if logit < 0.0 { logit * penalty } else { logit / penalty };
        }
    }

    /// Fills `candidates`, and returns the weights of those that may be drawn.
    fn weigh(&mut self, cpu: &Cpu, logits: &[f32], peak: f32) -> Result<Vec<f32>> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.rules;
        let by_logit =
            |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
        let has_top_k = (1..logits.len()).contains(&top_k);
        let floor = if has_top_k { floor_of_top(logits, top_k) } else { f32::MIN };
        self.candidates.clear();
        self.candidates.extend(
            (0..).zip(logits).filter(|(_, logit)| **logit >= floor).map(|(token, _)| token),
        );
        if has_top_k {
            self.candidates.select_nth_unstable_by(top_k - 1, by_logit);
            self.candidates.truncate(top_k);
        }
        // After a selection, their order would depend on the logits that were dropped.
        if has_top_k || top_p < 1.0 {
            self.candidates.sort_unstable_by(by_logit);
        }
        let scaled =
            self.candidates.iter().map(|&token| (logits[token as usize] - peak) / temperature);
        let mut weights: Vec<_> = scaled.collect();
        let log_total = softmax(cpu, &mut weights, self.candidates.len())?[0];
        let floor = min_p * (-log_total).exp() * (1.0 - 1e-5);
        let mut before = 0.0;
        for weight in &mut weights {
            let is_kept = (top_p == 1.0 || before == 0.0 || before < top_p) && *weight >= floor;
            before += *weight;
            *weight = if is_kept { *weight } else { 0.0 };
        }
        Ok(weights)
    }
}

/// A value that at least `count` logits reach, and not many more.
fn floor_of_top(logits: &[f32], count: usize) -> f32 {
    let mut peaks = Vec::from_iter(logits.chunks((logits.len() / count / 4).max(1)).map(largest));
    *peaks.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1
}

/// The index of the first largest value.
pub(crate) fn likeliest(logits: &[f32]) -> usize {
    let peak = largest(logits);
    logits.iter().position(|&logit| logit == peak).unwrap_or(0)
}

fn largest(logits: &[f32]) -> f32 {
    let larger = |peak: f32, &logit: &f32| if logit > peak { logit } else { peak };
    // Lanes of running maxima vectorize, where a single one would not.
    let (body, tail) = logits.as_chunks::<16>();
    let peaks = body
        .iter()
        .fold([f32::MIN; 16], |peaks, run| std::array::from_fn(|i| larger(peaks[i], &run[i])));
    peaks.iter().chain(tail).fold(f32::MIN, larger)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of four tokens with probabilities 0.1, 0.4, 0.2 and 0.3 is drawn.
    fn assert_shares(change: impl FnOnce(&mut Sampling), expected: [f32; 4]) {
        let cpu = Cpu::from_env(Some(1)).unwrap();
        let mut rules = Sampling::from_config(&Settings::default()).unwrap();
        (rules.temperature, rules.seed) = (1.0, 7);
        change(&mut rules);
        let mut sampler = Sampler::new(rules).unwrap();
        let mut shares = [0.0; 4];
        for _ in 0..10_000 {
            let mut logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
            shares[sampler.draw(&cpu, &mut logits, &[1, 1]).unwrap() as usize] += 1e-4;
        }
        let total: f32 = expected.iter().sum();
        for (share, weight) in shares.iter().zip(expected) {
            let tolerance = if weight == 0.0 { 0.0 } else { 0.02 };
            assert!((share - weight / total).abs() <= tolerance, "{shares:?} for {expected:?}");
        }
    }

    #[test]
    fn each_rule_shapes_the_distribution() {
        assert_shares(|_| (), [1.0, 4.0, 2.0, 3.0]);
        assert_shares(|rules| rules.temperature = 0.5, [1.0, 16.0, 4.0, 9.0]);
        assert_shares(|rules| rules.top_k = 2, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(|rules| rules.top_p = 0.75, [0.0, 4.0, 2.0, 3.0]);
        assert_shares(|rules| rules.min_p = 0.6, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(|rules| rules.repetition_penalty = 2.0, [1.0, 1.6, 2.0, 3.0]);
    }

    #[test]
    fn top_k_keeps_just_the_largest() {
        let cpu = Cpu::from_env(Some(1)).unwrap();
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..200 {
            let logits = Vec::from_iter((0..rng.usize(2..900)).map(|_| f32::from(rng.u8(..))));
            let top_k = rng.usize(1..logits.len().min(80));
            let mut sampler = Sampler::new(Sampling { top_k, ..Sampling::unshaped(0) }).unwrap();
            sampler.weigh(&cpu, &logits, largest(&logits)).unwrap();
            let mut expected = Vec::from_iter(0..logits.len() as u32);
            expected.sort_by_key(|&token| -logits[token as usize] as i32);
            assert_eq!(sampler.candidates, expected[..top_k]);
        }
    }

    #[test]
    fn extreme_rules_take_the_likeliest_token() {
        let only_best = [0.0, 1.0, 0.0, 0.0];
        assert_shares(|rules| rules.temperature = 0.0, only_best);
        assert_shares(|rules| rules.temperature = 1e-44, only_best);
        assert_shares(|rules| rules.top_p = 0.0, only_best);
        assert_shares(|rules| rules.min_p = 1.0, only_best);
    }
}

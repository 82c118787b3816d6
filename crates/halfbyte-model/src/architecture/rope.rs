//! The angles of rotary position embedding. They are computed in `f32`, as in transformers, so
//! that distant positions round as they did in training.

use crate::Result;
use crate::settings::Settings;
use serde_json::json;
use std::f32::consts::TAU;
use std::ops::Range;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
pub(super) const PARTIAL: &str = "partial_rotary_factor";
pub(super) const SECTIONS: &str = "mrope_section";
pub(super) const QUERY_GROWTH: &str = "llama_4_scaling_beta";

/// How the frequencies depart from the plain ones.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Scaling {
    None,
    Linear(f32),
    /// Each pair of channels has its own divisor.
    PerPair,
    /// By Peng and others (<https://arxiv.org/abs/2309.00071>).
    Yarn {
        factor: f32,
        original_context: usize,
        has_usual_betas: bool,
        truncates: bool,
    },
    /// By Ding and others (<https://arxiv.org/abs/2402.13753>). A sequence that is longer than the
    /// original context has other frequencies throughout.
    Long {
        original_context: usize,
    },
}

pub(crate) struct Rope {
    pub(crate) theta: f32,
    pub(crate) scaling: Scaling,
    /// Multiplies the rotated channels.
    pub(crate) magnitude: f32,
    /// Radians per position, for each pair of channels.
    frequencies: Vec<f32>,
    long_frequencies: Option<Vec<f32>>,
}

/// RoPE's settings: `rope_scaling` or transformers 5's `rope_parameters`, and the older keys beside.
pub(super) fn parameters(config: &Settings) -> Result<Settings> {
    let scaling = config.section("rope_scaling")?.filter(|old| !old.values.is_empty());
    let mut rope = match scaling.or(config.section("rope_parameters")?) {
        Some(rope) => rope,
        None => Settings::empty(&config.path),
    };
    for key in ["rope_theta", PARTIAL] {
        rope.fill(&json!({key: config.raw(key)}));
    }
    // In transformers, this key at the top wins.
    rope.values
        .extend(config.raw(ORIGINAL_CONTEXT).map(|top| (ORIGINAL_CONTEXT.into(), top.clone())));
    Ok(rope)
}

/// The key that names the kind of scaling.
pub(super) fn type_key(rope: &Settings) -> &'static str {
    if rope.raw("rope_type").is_some() { "rope_type" } else { "type" }
}

impl Rope {
    /// `extras` are the keys beyond the usual ones that the family implements.
    pub(super) fn new(
        rope: &Settings,
        head_size: usize,
        context: usize,
        extras: &[&str],
    ) -> Result<Self> {
        let kind = rope.get::<String>(type_key(rope))?.unwrap_or_else(|| "default".into());
        let is_proportional = kind == "proportional";
        if !extras.contains(&PARTIAL) && !is_proportional {
            rope.allow_only(PARTIAL, &[json!(1)])?;
        }
        for key in [SECTIONS, QUERY_GROWTH, "full_attention", "sliding_attention"] {
            if !extras.contains(&key) {
                rope.allow_only(key, &[])?;
            }
        }
        let share: f64 = rope.get(PARTIAL)?.unwrap_or(1.0);
        let rotated = (head_size as f64 * share) as usize;
        let channels = if is_proportional { head_size } else { rotated };
        if !(2..=head_size).contains(&rotated) || channels % 2 == 1 {
            let key = if share == 1.0 { "head_dim" } else { PARTIAL };
            let why = format!("rotation needs an even number of channels, from 2 to {head_size}");
            return Err(rope.invalid(key, why));
        }
        let theta = rope.positive("rope_theta", Some(1e4))?;
        let frequencies = plain_frequencies(theta, channels / 2).collect();
        let mut result = Self {
            theta,
            scaling: Scaling::None,
            magnitude: 1.0,
            frequencies,
            long_frequencies: None,
        };
        match kind.as_str() {
            // Dynamic scaling sets in only beyond the context.
            "default" | "dynamic" => {}
            "linear" => result.scale_linearly(rope.positive("factor", None)?),
            "llama3" => result.scale_as_llama3(rope, context)?,
            "yarn" => result.scale_as_yarn(rope, context)?,
            "longrope" => result.scale_as_longrope(rope, context)?,
            "proportional" => {
                result.scale_linearly(rope.positive("factor", Some(1.0))?);
                result.frequencies[rotated / 2..].fill(0.0);
                result.scaling = Scaling::PerPair;
            }
            _ => {
                let remedy = "only default, dynamic, linear, llama3, yarn, longrope and proportional are implemented";
                return Err(rope.unsupported(type_key(rope), remedy));
            }
        }
        Ok(result)
    }

    /// The channels of a head that are rotated. They come first.
    pub(crate) fn channels(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Whether a sequence of `len` tokens takes LongRoPE's second set of frequencies.
    pub(crate) fn is_long(&self, len: usize) -> bool {
        matches!(self.scaling, Scaling::Long { original_context } if len > original_context)
    }

    /// Each position's cosines followed by its sines.
    pub(crate) fn angles(&self, positions: Range<usize>, is_long: bool) -> Vec<f32> {
        let mut table = Vec::with_capacity(positions.len() * self.channels());
        for position in positions {
            let frequencies = self.frequencies(is_long).iter();
            let angles = frequencies.map(|frequency| position as f32 * frequency);
            let both = angles.clone().map(f32::cos).chain(angles.map(f32::sin));
            table.extend(both.map(|value| value * self.magnitude));
        }
        table
    }

    /// What scaling has divided each frequency by.
    pub(super) fn divisors(&self, is_long: bool) -> Vec<f32> {
        // This stops a pair as well as infinity would.
        const LARGEST: f32 = 1e30;
        let plain = plain_frequencies(self.theta, self.frequencies.len());
        plain
            .zip(self.frequencies(is_long))
            .map(|(plain, scaled)| LARGEST.min(plain / scaled))
            .collect()
    }

    fn frequencies(&self, is_long: bool) -> &[f32] {
        self.long_frequencies.as_ref().filter(|_| is_long).unwrap_or(&self.frequencies)
    }

    fn scale_linearly(&mut self, factor: f32) {
        self.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        self.scaling = Scaling::Linear(factor);
    }

    /// Slows the pairs that turn rarely within the original context, and blends those in between.
    fn scale_as_llama3(&mut self, rope: &Settings, context: usize) -> Result<()> {
        let factor = rope.positive("factor", None)?;
        let original = rope.positive(ORIGINAL_CONTEXT, Some(context as f32))?;
        let low = rope.positive("low_freq_factor", None)?;
        let high = rope.positive("high_freq_factor", None)?;
        if high <= low {
            return Err(rope.invalid("high_freq_factor", "it must be above `low_freq_factor`"));
        }
        for frequency in &mut self.frequencies {
            let kept = ((original * *frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
        }
        self.scaling = Scaling::PerPair;
        Ok(())
    }

    /// The same, with a blend that is linear in the pair's index.
    fn scale_as_yarn(&mut self, rope: &Settings, context: usize) -> Result<()> {
        const USUAL_BETAS: [f32; 2] = [32.0, 1.0];
        let (original_context, factor) = extension(rope, context)?;
        let fast = rope.positive("beta_fast", Some(USUAL_BETAS[0]))?;
        let slow = rope.positive("beta_slow", Some(USUAL_BETAS[1]))?;
        let truncates = rope.get("truncate")?.unwrap_or(true);
        if self.theta <= 1.0 {
            return Err(rope.invalid("rope_theta", "YaRN needs it above 1"));
        }
        let channels = self.channels() as f64;
        let pair_that_turns = |times: f32| {
            let wavelength = original_context as f64 / (f64::from(times) * std::f64::consts::TAU);
            channels * wavelength.ln() / (2.0 * f64::from(self.theta).ln())
        };
        let (mut first, mut last) = (pair_that_turns(fast), pair_that_turns(slow));
        if truncates {
            (first, last) = (first.floor(), last.ceil());
        }
        let first = first.max(0.0) as f32;
        let last = last.min(channels - 1.0) as f32;
        let span = if first == last { 0.001 } else { last - first };
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f32 - first) / span).clamp(0.0, 1.0);
            *frequency = slowed * *frequency / factor + (1.0 - slowed) * *frequency;
        }
        let weight = |key| rope.get::<f32>(key).map(|weight| weight.filter(|&value| value != 0.0));
        let usual = match (weight("mscale")?, weight("mscale_all_dim")?) {
            (Some(above), Some(below)) => {
                yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
            }
            _ => yarn_magnitude(factor, 1.0),
        };
        self.magnitude = rope.positive("attention_factor", Some(usual))?;
        let has_usual_betas = [fast, slow] == USUAL_BETAS;
        self.scaling = Scaling::Yarn { factor, original_context, has_usual_betas, truncates };
        Ok(())
    }

    fn scale_as_longrope(&mut self, rope: &Settings, context: usize) -> Result<()> {
        let (original_context, factor) = extension(rope, context)?;
        let divided = |key: &str| {
            let divisors = rope.require::<Vec<f32>>(key)?;
            let pairs = self.frequencies.len();
            if divisors.len() != pairs || !divisors.iter().all(|&divisor| divisor > 0.0) {
                return Err(rope.invalid(key, format!("it must hold {pairs} numbers above zero")));
            }
            Ok(self.frequencies.iter().zip(divisors).map(|(plain, by)| plain / by).collect())
        };
        let (short, long) = (divided("short_factor")?, divided("long_factor")?);
        self.frequencies = short;
        self.long_frequencies = Some(long);
        let usual = (1.0 + factor.max(1.0).ln() / (original_context as f32).ln()).sqrt();
        self.magnitude = rope.positive("attention_factor", Some(usual))?;
        self.scaling = Scaling::Long { original_context };
        Ok(())
    }
}

/// The context that the model was trained with, and how far it has been extended.
pub(super) fn extension(rope: &Settings, context: usize) -> Result<(usize, f32)> {
    let original = rope.count(ORIGINAL_CONTEXT, Some(context), u32::MAX as usize)?;
    Ok((original, rope.positive("factor", Some(context as f32 / original as f32))?))
}

pub(super) fn yarn_magnitude(factor: f32, weight: f32) -> f32 {
    0.1 * weight * factor.max(1.0).ln() + 1.0
}

fn plain_frequencies(theta: f32, pairs: usize) -> impl Iterator<Item = f32> {
    (0..pairs).map(move |pair| theta.powf(pair as f32 / pairs as f32).recip())
}

//! The angles of rotary position embedding. They are computed in `f32`, as in transformers, so
//! that distant positions round as they did in training.

use super::dimensions::Dimensions;
use crate::Result;
use crate::settings::Settings;
use serde_json::json;
use std::f32::consts::TAU;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scaling {
    None,
    Linear(f32),
    Llama3,
}

pub(crate) struct Rope {
    pub(crate) theta: f32,
    pub(crate) scaling: Scaling,
    /// Radians per position, for each pair of channels.
    frequencies: Vec<f32>,
}

impl Rope {
    /// Reads `rope_theta` with `rope_scaling`, or transformers 5's `rope_parameters`.
    pub(crate) fn from_config(config: &Settings, sizes: &Dimensions) -> Result<Self> {
        if sizes.head_size % 2 == 1 {
            return Err(config.invalid("head_dim", "rotation needs an even head size"));
        }
        let scaling = config.section("rope_scaling")?.filter(|old| !old.values.is_empty());
        let rope = scaling.or(config.section("rope_parameters")?).unwrap_or_default();
        for settings in [config, &rope] {
            settings.allow_only("partial_rotary_factor", &[json!(1)])?;
        }
        for key in ["mrope_section", "full_attention", "sliding_attention", "llama_4_scaling_beta"]
        {
            rope.allow_only(key, &[])?;
        }
        let theta = rope.positive("rope_theta", Some(config.positive("rope_theta", Some(1e4))?))?;
        let plain = plain_frequencies(theta, sizes.head_size / 2);

        let key = if rope.raw("rope_type").is_some() { "rope_type" } else { "type" };
        let (scaling, frequencies) = match rope.get::<String>(key)?.as_deref() {
            None | Some("default") => (Scaling::None, plain.collect()),
            Some("linear") => {
                let factor = rope.positive("factor", None)?;
                (Scaling::Linear(factor), plain.map(|frequency| frequency / factor).collect())
            }
            Some("llama3") => {
                (Scaling::Llama3, plain.map(llama3_scaling(&rope, sizes.context)?).collect())
            }
            _ => {
                return Err(
                    rope.unsupported(key, "only default, linear and llama3 are implemented")
                );
            }
        };
        Ok(Self { theta, scaling, frequencies })
    }

    /// What scaling has divided each frequency by.
    pub(crate) fn divisors(&self) -> Vec<f32> {
        let plain = plain_frequencies(self.theta, self.frequencies.len());
        plain.zip(&self.frequencies).map(|(plain, scaled)| plain / scaled).collect()
    }

    /// Sets `turns` to each position's cosines followed by its sines.
    pub(crate) fn fill(&self, positions: impl Iterator<Item = usize>, turns: &mut Vec<f32>) {
        turns.clear();
        for position in positions {
            let angles = self.frequencies.iter().map(|frequency| position as f32 * frequency);
            turns.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        }
    }
}

fn plain_frequencies(theta: f32, pairs: usize) -> impl Iterator<Item = f32> {
    (0..pairs).map(move |pair| theta.powf(pair as f32 / pairs as f32).recip())
}

/// Slows the pairs that turn rarely within the original context, and blends those in between.
fn llama3_scaling(rope: &Settings, context: usize) -> Result<impl Fn(f32) -> f32 + use<>> {
    let factor = rope.positive("factor", None)?;
    let original = rope.positive("original_max_position_embeddings", Some(context as f32))?;
    let (low, high) =
        (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
    if high <= low {
        return Err(rope.invalid("high_freq_factor", "it must be above `low_freq_factor`"));
    }
    Ok(move |frequency: f32| {
        let kept = ((original * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 - kept) * frequency / factor + kept * frequency
    })
}

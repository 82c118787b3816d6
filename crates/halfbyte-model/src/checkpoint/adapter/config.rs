//! What `adapter_config.json` says about merging.

use super::MERGE_WITH_PEFT;
use crate::Result;
use crate::settings::Settings;
use fancy_regex::Regex;
use serde_json::{Map, Value, json};

/// Variants of LoRA whose effect is no fixed sum of the weights and B·A.
const VARIANTS: [&str; 8] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
];

pub(super) struct Config {
    pub(super) base_model: Option<String>,
    /// Whether the adapted layers have a row per input.
    pub(super) fan_in_fan_out: bool,
    alpha: f64,
    /// Other alphas, for the modules that match.
    alpha_patterns: Vec<(Regex, f64)>,
    /// Whether alpha is divided by the rank's root, as in rsLoRA (Kalajdzievski, 2023).
    is_rank_stabilized: bool,
}

impl Config {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        if settings.require::<String>("peft_type")? != "LORA" {
            return Err(settings.unsupported("peft_type", MERGE_WITH_PEFT));
        }
        let is_set = |key: &&str| settings.raw(key).is_some_and(|value| *value != json!(false));
        if let Some(key) = VARIANTS.into_iter().find(is_set) {
            return Err(settings.unsupported(key, MERGE_WITH_PEFT));
        }
        // The others, such as PiSSA and LoftQ, change the model's own weights before training.
        let leaves_weights = |start: &Value| {
            start.is_boolean() || ["gaussian", "eva", "orthogonal"].iter().any(|name| start == name)
        };
        if !settings.raw("init_lora_weights").is_none_or(leaves_weights) {
            return Err(settings.unsupported("init_lora_weights", MERGE_WITH_PEFT));
        }
        let patterns: Map<String, Value> = settings.get("alpha_pattern")?.unwrap_or_default();
        let compile = |(pattern, alpha): (String, Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            let regex = regex.map_err(|error| settings.invalid("alpha_pattern", error))?;
            let alpha =
                alpha.as_f64().ok_or_else(|| settings.invalid("alpha_pattern", "no number"))?;
            Ok((regex, alpha))
        };
        Ok(Self {
            base_model: settings
                .get("base_model_name_or_path")?
                .filter(|name: &String| !name.is_empty()),
            fan_in_fan_out: settings.flag("fan_in_fan_out")?,
            alpha: settings.require("lora_alpha")?,
            alpha_patterns: patterns.into_iter().map(compile).collect::<Result<_>>()?,
            is_rank_stabilized: settings.flag("use_rslora")?,
        })
    }

    /// The factor on a module's B·A.
    pub(super) fn scale(&self, module: &str, rank: usize) -> f32 {
        let mut matches =
            self.alpha_patterns.iter().filter(|(regex, _)| regex.is_match(module).unwrap_or(false));
        let alpha = matches.next().map_or(self.alpha, |&(_, alpha)| alpha);
        let divisor = if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        (alpha / divisor) as f32
    }
}

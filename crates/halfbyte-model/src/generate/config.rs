//! A model's own settings for generation, and a caller's changes to them.

use super::{Sampler, Sampling};
use crate::settings::Settings;
use crate::{Error, Result, Source, Tokenizer};
use serde_json::{Value, json};

const DEFAULT_MAX_TOKENS: usize = 1024;

/// When to stop and how to draw tokens.
///
/// ```no_run
/// # use halfbyte_model::GenerationConfig;
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let tokenizer = halfbyte_model::Tokenizer::load(&source)?;
/// let mut config = GenerationConfig::load(&source, &tokenizer)?;
/// config.max_tokens = 100;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct GenerationConfig {
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// Tokens that end an answer.
    pub stop_tokens: Vec<u32>,
    /// Texts that end an answer, which leaves them out.
    pub stop_strings: Vec<String>,
    /// The longest answer.
    pub max_tokens: usize,
}

impl GenerationConfig {
    /// The model's own defaults, from `generation_config.json` or else from `config.json`.
    pub fn load(source: &Source, tokenizer: &Tokenizer) -> Result<Self> {
        let stored = source.settings("generation_config.json")?;
        let config = stored.as_ref().unwrap_or(&source.config);
        refuse_unimplemented(config)?;
        let sampling = Sampling::from_config(config)?;
        match refuse_unimplemented_filters(config) {
            Err(error) if sampling.temperature > 0.0 => return Err(error),
            Err(error) => source.observer.notice(&format!("{error}; greedy decoding is the same")),
            Ok(()) => {}
        }
        Ok(Self {
            sampling,
            stop_tokens: stop_tokens(source, tokenizer)?,
            stop_strings: vec![],
            max_tokens: config.count("max_new_tokens", Some(DEFAULT_MAX_TOKENS), usize::MAX)?,
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.max_tokens == 0 {
            return Err(Error::Input("max_tokens must be at least 1".into()));
        }
        if self.stop_strings.iter().any(String::is_empty) {
            return Err(Error::Input("a stop string is empty; drop it".into()));
        }
        Sampler::new(self.sampling.clone()).map(drop)
    }
}

/// Changes to a [`GenerationConfig`], as every front takes them.
#[doc(hidden)]
#[derive(Debug, Clone, Default)]
pub struct GenerationOptions {
    pub max_tokens: Option<usize>,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub seed: Option<u64>,
    pub stop: Option<Vec<String>>,
}

impl GenerationOptions {
    pub fn has_filter(&self) -> bool {
        self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some()
    }

    pub fn apply(&self, base: &GenerationConfig) -> Result<GenerationConfig> {
        let mut config = base.clone();
        config.max_tokens = self.max_tokens.unwrap_or(base.max_tokens);
        config.stop_strings = self.stop.clone().unwrap_or(config.stop_strings);
        let sampling = &mut config.sampling;
        // Asking for a filter is asking to sample, even from a model that is greedy by default.
        if self.has_filter() && sampling.temperature == 0.0 {
            sampling.temperature = 1.0;
        }
        sampling.temperature = self.temperature.unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.seed = self.seed.unwrap_or(sampling.seed);
        config.check()?;
        Ok(config)
    }
}

pub(crate) fn stop_tokens(source: &Source, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let generation = source.settings("generation_config.json")?.unwrap_or_default();
    let text_model = source.config.section("text_config")?.unwrap_or_default();
    let given =
        end_tokens(&generation)?.or(end_tokens(&source.config)?).or(end_tokens(&text_model)?);
    let mut tokens = given.unwrap_or_default();
    let is_wrapped = !text_model.values.is_empty();
    // A wrapper's config may list only the end of a document.
    if tokens.is_empty() || is_wrapped && generation.values.is_empty() {
        tokens.extend(tokenizer.special("eos_token").filter(|token| !tokens.contains(token)));
    }
    Ok(tokens)
}

fn end_tokens(config: &Settings) -> Result<Option<Vec<u32>>> {
    const KEY: &str = "eos_token_id";
    if config.raw(KEY).is_some_and(Value::is_array) {
        return config.get(KEY);
    }
    Ok(config.get(KEY)?.map(|token| vec![token]))
}

fn refuse_unimplemented(config: &Settings) -> Result<()> {
    for key in ["num_beams", "guidance_scale", "encoder_repetition_penalty"] {
        config.allow_only(key, &[json!(1)])?;
    }
    for key in ["min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"] {
        config.allow_only(key, &[json!(0)])?;
    }
    for key in [
        "bad_words_ids",
        "suppress_tokens",
        "begin_suppress_tokens",
        "sequence_bias",
        "stop_strings",
        "forced_bos_token_id",
        "forced_eos_token_id",
    ] {
        config.allow_only(key, &[])?;
    }
    Ok(())
}

/// These only limit the tokens that sampling draws from.
fn refuse_unimplemented_filters(config: &Settings) -> Result<()> {
    config.allow_only("typical_p", &[json!(1)])?;
    config.allow_only("epsilon_cutoff", &[json!(0)])?;
    config.allow_only("eta_cutoff", &[json!(0)])?;
    config.allow_only("top_h", &[])
}

//! Speculative decoding (Leviathan, Kalman and Matias, <https://arxiv.org/abs/2211.17192>).

use crate::{Error, Model, Observer, Recipe, Result, Source, Tokenizer};
use halfbyte::Cpu;
use std::sync::Arc;

/// Where drafted tokens come from. The model checks several in one step, and the text is always
/// that of plain decoding.
///
/// ```no_run
/// # use halfbyte_model::{Generator, Session, Source, Speculation};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let notices = std::sync::Arc::new(|_: &str| ());
/// # let source = Source::open("my-model", None, notices.clone())?;
/// # let model = halfbyte_model::Model::load(&cpu, &source, &Default::default())?;
/// # let tokenizer = halfbyte_model::Tokenizer::load(&source)?;
/// # let config = halfbyte_model::GenerationConfig::load(&source, &tokenizer)?;
/// let small = Speculation::load(&cpu, &Source::open("my-small-model", None, notices)?, &tokenizer)?;
/// let generator = Generator::new(Session::new(&cpu, &model)?, &tokenizer, config)?;
/// let generator = generator.with_speculation(&small);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[non_exhaustive]
pub enum Speculation {
    /// Nothing is drafted.
    Off,
    /// The text so far.
    Lookup,
    /// A smaller model, from [`load`](Self::load).
    #[non_exhaustive]
    Model(Box<Model>),
}

impl Speculation {
    /// Loads a draft model, whose vocabulary must be that of `tokenizer`. An unquantized one is
    /// quantized by the default recipe.
    pub fn load(cpu: &Cpu, draft: &Source, tokenizer: &Tokenizer) -> Result<Self> {
        let difference = Tokenizer::load(draft)?.first_difference(tokenizer);
        if let Some((id, [theirs, ours])) = difference {
            return Err(Error::Input(format!(
                "{} has another vocabulary: its token {id} is {theirs:?}, not {ours:?}; give \
                 --speculate a smaller model of the same family, or lookup",
                draft.name()
            )));
        }
        Ok(Self::Model(Model::load(cpu, draft, &Recipe::default())?.into()))
    }

    /// `off`, `lookup`, or a draft model's id or path.
    #[doc(hidden)]
    pub fn named(
        name: &str,
        cpu: &Cpu,
        tokenizer: &Tokenizer,
        observer: Arc<dyn Observer>,
    ) -> Result<Self> {
        match name {
            "off" => Ok(Self::Off),
            "lookup" => Ok(Self::Lookup),
            _ => {
                let explain = |error| {
                    Error::Input(format!("--speculate takes lookup, off or a model: {error}"))
                };
                Self::load(cpu, &Source::open(name, None, observer).map_err(explain)?, tokenizer)
            }
        }
    }
}

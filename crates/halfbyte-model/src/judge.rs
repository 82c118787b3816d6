//! Compares a finished output with the model that it was made from.

use crate::architecture::Spec;
use crate::{Error, Format, Model, Quality, Recipe, Result, Source, Tokenizer, Windows, evaluate};
use halfbyte::{Cpu, kv};
use std::path::Path;
use std::sync::Arc;

/// `eval`'s defaults.
const WINDOW_TOKENS: usize = 512;
const WINDOWS: usize = 8;

pub(crate) struct Judge(Windows);

impl Judge {
    /// Reads the text, so that a fault in it shows before the long work.
    pub(crate) fn new(source: &Source, text: &Path) -> Result<Self> {
        let spec = Spec::require(&source.config, "--evaluate takes", "drop it")?;
        let tokenizer = Tokenizer::load(source)?;
        let len = WINDOW_TOKENS.min(spec.context);
        let start = Windows::read_start(text, &tokenizer, len * WINDOWS, &*source.observer)?;
        let windows = Windows::new(&tokenizer, &start, len, WINDOWS).map_err(|_| {
            Error::Input(format!(
                "--evaluate {} has under {len} tokens; use a longer text",
                text.display()
            ))
        });
        windows.map(Self)
    }

    pub(crate) fn measure(&self, cpu: &Cpu, original: &Source, output: &Path) -> Result<Quality> {
        let output = Source::open(&output.to_string_lossy(), None, Arc::new(|_: &str| ()))?;
        let unquantized = Recipe { format: Some(Format::None), ..Recipe::default() };
        let as_stored = if output.is_quantized() { &Recipe::default() } else { &unquantized };
        let model = Model::load(cpu, &output, as_stored)?;
        let reference = Model::load(cpu, &original.silenced(), &unquantized)?;
        let cache = kv::Options::new(16, 16);
        let observer = &*original.observer;
        Ok(evaluate(cpu, &[&model], &cache, Some(&reference), &self.0, observer)?[0])
    }
}

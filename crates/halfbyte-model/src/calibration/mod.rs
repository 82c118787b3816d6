//! The text on which a model is calibrated.

mod file;
mod writing;

use crate::decoder::{Behaviour, Dimensions, Family};
use crate::{Error, Recipe, Result, Source, Tokenizer};
use halfbyte::Cpu;
use std::path::PathBuf;

const WINDOW_TOKENS: usize = 512;

/// Sample text whose activations steer the rounding.
///
/// ```
/// # use halfbyte_model::{Calibration, Recipe};
/// let (mut recipe, mut calibration) = (Recipe::default(), Calibration::new(Some("a.txt".into())));
/// calibration.windows = 64;
/// recipe.calibration = Some(calibration);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Calibration {
    /// Plain text, or JSON Lines with `text` or `messages`. Without it the model writes its own.
    pub file: Option<PathBuf>,
    /// How many windows of 512 tokens are used.
    pub windows: usize,
    /// Decides which parts of a file are used, or what the model writes.
    pub seed: u64,
}

impl Calibration {
    /// 32 windows from `file`, or from the model itself.
    pub fn new(file: Option<PathBuf>) -> Self {
        Self { file, windows: 32, seed: 0 }
    }
}

/// How much is wanted.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    windows: usize,
    /// The tokens of a window.
    len: usize,
    seed: u64,
}

/// A sample whose file, if it has one, has been read and found sound.
pub(crate) enum Sample {
    Ready(Vec<Vec<u32>>),
    Unwritten(Order),
}

impl Sample {
    /// It has no windows unless the recipe asks for calibration.
    pub(crate) fn read(source: &Source, recipe: &Recipe) -> Result<Self> {
        let Some(&Calibration { ref file, windows, seed }) = recipe.calibration.as_ref() else {
            return Ok(Self::Ready(vec![]));
        };
        if windows == 0 {
            return Err(Error::Input("calibration needs at least one window".into()));
        }
        if Family::from_config(&source.config).is_err() {
            let remedy = "only llama, mistral, qwen2, qwen3 and gpt2 are calibrated here; use \
                          halfbyte.quantize_model(model, calibration=batches) in Python";
            return Err(source.config.unsupported("model_type", remedy));
        }
        let sizes = Dimensions::from_config(&source.config)?;
        Behaviour::from_config(&source.config, &sizes)?;
        let order = Order { windows, len: WINDOW_TOKENS.min(sizes.context), seed };
        let Some(path) = file else { return Ok(Self::Unwritten(order)) };
        let found = file::windows(path, &Tokenizer::load(source)?, order)?;
        if found.len() < windows {
            let (path, tokens) = (path.display(), found.iter().map(Vec::len).sum::<usize>());
            source.observer.notice(&format!(
                "{path} has only {tokens} tokens, short of {windows} windows; more text calibrates better"
            ));
        }
        Ok(Self::Ready(found))
    }

    pub(crate) fn windows(self, cpu: &Cpu, source: &Source) -> Result<Vec<Vec<u32>>> {
        match self {
            Self::Ready(windows) => Ok(windows),
            Self::Unwritten(order) => writing::windows(cpu, source, order),
        }
    }
}

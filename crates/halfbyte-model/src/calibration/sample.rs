//! The text on which a model is calibrated.

use super::{file, writing};
use crate::architecture::Spec;
use crate::decoder::Loader;
use crate::{Calibration, Error, Recipe, Result, Source, Tokenizer};

const WINDOW_TOKENS: usize = 512;

/// How much text is wanted, and the seed that picks it.
#[derive(Clone, Copy)]
pub(crate) struct SampleSize {
    pub(super) windows: usize,
    /// The tokens of a window.
    pub(super) len: usize,
    pub(super) seed: u64,
}

/// A sample whose file, if it has one, has been read and found sound.
#[derive(Clone)]
pub(crate) enum Sample {
    Ready(Vec<Vec<u32>>),
    Unwritten(SampleSize),
}

impl Sample {
    /// The sample that the recipe asks for, if any.
    pub(crate) fn read(source: &Source, recipe: &Recipe) -> Result<Option<Self>> {
        let Some(&Calibration { ref file, windows, seed }) = recipe.calibration.as_ref() else {
            return Ok(None);
        };
        if windows == 0 {
            return Err(Error::Input("calibration needs at least one window".into()));
        }
        let remedy = "use halfbyte.quantize_model(model, calibration=batches) in Python";
        let spec = Spec::require(&source.config, "calibration here takes", remedy)?;
        let size = SampleSize { windows, len: WINDOW_TOKENS.min(spec.context), seed };
        let Some(path) = file else { return Ok(Some(Self::Unwritten(size))) };
        let found = file::windows(path, &Tokenizer::load(source)?, size, &*source.observer)?;
        if found.len() < windows {
            let (path, tokens) = (path.display(), found.iter().map(Vec::len).sum::<usize>());
            source.observer.notice(&format!(
                "{path} has only {tokens} tokens, short of {windows} windows; more text calibrates better"
            ));
        }
        Ok(Some(Self::Ready(found)))
    }

    /// A few short windows, for measuring a model that is not calibrated.
    pub(crate) fn short(source: &Source, ability: &str) -> Result<Self> {
        let spec = Spec::require(&source.config, ability, "choose a --format")?;
        Ok(Self::Unwritten(SampleSize { windows: 4, len: spec.context.min(128), seed: 0 }))
    }

    pub(crate) fn windows(self, loader: Loader, source: &Source) -> Result<Vec<Vec<u32>>> {
        match self {
            Self::Ready(windows) => Ok(windows),
            Self::Unwritten(size) => writing::windows(loader, source, size),
        }
    }
}

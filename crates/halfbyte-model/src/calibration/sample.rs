//! The text on which a model is calibrated.

use super::{file, openings, writing};
use crate::architecture::Spec;
use crate::decoder::Loader;
use crate::work::Work;
use crate::{Calibration, Error, Recipe, Result, Source, Tokenizer};
use fastrand::Rng;

const WINDOW_TOKENS: usize = 512;

/// How much text is wanted, and the seed that picks it.
#[derive(Debug, Clone, Copy)]
pub(super) struct SampleSize {
    pub(super) windows: usize,
    /// The tokens of a window.
    pub(super) len: usize,
    pub(super) seed: u64,
}

/// A sample whose file, if it has one, has been read and found sound.
#[derive(Debug)]
pub(crate) struct Sample {
    from_file: Vec<Vec<u32>>,
    /// The first tokens of the windows that the model has yet to write.
    openings: Vec<Vec<u32>>,
    size: SampleSize,
}

impl Sample {
    /// The sample that the recipe asks for, if any.
    pub(crate) fn read(source: &Source, recipe: &Recipe) -> Result<Option<Self>> {
        let Some(&Calibration { ref file, windows, seed, mixes_own_text, .. }) =
            recipe.calibration.as_ref()
        else {
            return Ok(None);
        };
        if windows == 0 {
            return Err(Error::Input("calibration needs at least one window".into()));
        }
        let remedy = "use halfbyte.quantize_model(model, calibration=batches) in Python";
        let spec = Spec::require(&source.config, "calibration here takes", remedy)?;
        let size = SampleSize { windows, len: WINDOW_TOKENS.min(spec.context), seed };
        let Some(path) = file else { return Self::new(source, &spec, size, vec![]).map(Some) };
        let share = SampleSize {
            windows: if mixes_own_text { windows.div_ceil(2) } else { windows },
            ..size
        };
        let from_file =
            file::windows(path, &Tokenizer::load_timeless(source)?, share, &*source.observer)?;
        if from_file.len() < share.windows {
            let path = path.display();
            let tokens = from_file.iter().map(Vec::len).sum::<usize>();
            let outcome = if mixes_own_text {
                "the model writes the rest"
            } else {
                "more text calibrates better"
            };
            source.observer.notice(&format!(
                "{path} has only {tokens} tokens, short of {} windows; {outcome}",
                share.windows
            ));
        }
        if mixes_own_text {
            return Self::new(source, &spec, size, from_file).map(Some);
        }
        Ok(Some(Self { from_file, openings: vec![], size }))
    }

    /// A few short windows, for measuring a model that is not calibrated.
    pub(crate) fn short(source: &Source, ability: &str) -> Result<Self> {
        let spec = Spec::require(&source.config, ability, "choose a --format")?;
        Self::new(
            source,
            &spec,
            SampleSize { windows: 8, len: spec.context.min(128), seed: 0 },
            vec![],
        )
    }

    /// The model writes the windows that `from_file` lacks.
    fn new(
        source: &Source,
        spec: &Spec,
        size: SampleSize,
        from_file: Vec<Vec<u32>>,
    ) -> Result<Self> {
        let count = size.windows.saturating_sub(from_file.len());
        let rng = &mut Rng::with_seed(size.seed);
        let openings = openings::draw(
            &Tokenizer::load_timeless(source)?,
            (spec.vocabulary, size.len),
            count,
            rng,
        )?;
        Ok(Self { from_file, openings, size })
    }

    pub(crate) fn window_len(&self) -> usize {
        self.size.len
    }

    /// All its tokens, and those that are yet to be written.
    pub(crate) fn token_counts(&self) -> [usize; 2] {
        let written = self.openings.len() * self.size.len;
        [written + self.from_file.iter().map(Vec::len).sum::<usize>(), written]
    }

    /// The file's windows are spread evenly among those that the model writes.
    pub(crate) fn windows(self, loader: Loader, work: &Work) -> Result<Vec<Vec<u32>>> {
        let written = writing::windows(loader, &self.openings, self.size, work)?;
        let mut placed = Vec::new();
        for windows in [self.from_file, written] {
            let count = windows.len() as f64;
            placed.extend(
                windows
                    .into_iter()
                    .enumerate()
                    .map(|(index, window)| (index as f64 / count, window)),
            );
        }
        placed.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(placed.into_iter().map(|(_, window)| window).collect())
    }
}

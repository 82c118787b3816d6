//! What to do to a model's weights.

use crate::architecture::Weight;
use crate::{Encoding, Error, Format, Result, Scheme};
use halfbyte::format::{BlockSize, Levels, Range};
use halfbyte::{Clip, ScaleRule};
use std::path::PathBuf;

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
    /// Whether the model writes half of the windows although there is a file.
    pub mixes_own_text: bool,
    /// How hard it tries.
    pub effort: Effort,
}

/// How hard calibration tries.
///
/// ```
/// # use halfbyte_model::{Calibration, Effort};
/// let mut calibration = Calibration::new(None);
/// calibration.effort = Effort::High;
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// Each layer keeps its own outputs as close as it can.
    #[default]
    Fast,
    /// Errors are weighed by their effect on the predictions, and layers make up for those before
    /// them. Channels are rescaled, so adapters for the original do not fit the result.
    High,
}

impl Calibration {
    /// 32 windows from `file`, or from the model itself.
    pub fn new(file: Option<PathBuf>) -> Self {
        Self { file, windows: 32, seed: 0, mixes_own_text: false, effort: Effort::Fast }
    }
}

/// How to quantize. The default is NVFP4 with scale search, or whatever a quantized source holds.
/// An option that could not take effect is an error.
///
/// ```
/// # use halfbyte::format::Levels;
/// # use halfbyte_model::{Format, Recipe};
/// let mut recipe = Recipe::default();
/// recipe.format = Some(Format::Blockwise(Levels::Nf4));
/// recipe.skip.push("layers.0".into());
/// recipe.overrides.push(("*.down_proj".into(), Format::Q8_0));
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Recipe {
    /// The format of the Linear layers.
    pub format: Option<Format>,
    /// How scales or ranges are chosen. By default they are searched, unless `clip` or
    /// `scale_shift` is given.
    pub scale: Option<ScaleRule>,
    /// For integers and NormalFloat, as are the next two: the weights that share a range.
    pub block_size: Option<BlockSize>,
    /// What is stored of a range.
    pub range: Option<Range>,
    /// How outliers are clipped.
    pub clip: Option<Clip>,
    /// For integers: see [`Blocks::scale_shift`].
    pub scale_shift: bool,
    /// Glob patterns of layers to leave unquantized. A pattern may match any run of whole parts of
    /// a tensor's dotted name, such as `down_proj` or `layers.0`.
    pub skip: Vec<String>,
    /// Glob patterns like those of `skip`, each with the format of the layers and tables that it
    /// matches. The last match decides.
    pub overrides: Vec<(String, Format)>,
    /// Text on which each layer's output is kept as close as can be to the unquantized layer's.
    pub calibration: Option<Calibration>,
    /// For NVFP4 with calibration: layers get static input scales, and compute in W4A4.
    pub activations: bool,
}

/// One of a recipe's options.
struct Setting {
    flag: &'static str,
    is_given: fn(&Recipe) -> bool,
    clear: fn(&mut Recipe),
    suits: fn(Format) -> bool,
}

const SETTINGS: [Setting; 9] = [
    Setting {
        flag: "--scale",
        is_given: |recipe| recipe.scale.is_some(),
        clear: |recipe| recipe.scale = None,
        suits: |format| {
            matches!(format, Format::Nvfp4 | Format::Mxfp4 | Format::Blockwise(_) | Format::Ggml(_))
        },
    },
    Setting {
        flag: "--block-size",
        is_given: |recipe| recipe.block_size.is_some(),
        clear: |recipe| recipe.block_size = None,
        suits: Format::is_adjustable,
    },
    Setting {
        flag: "--range",
        is_given: |recipe| recipe.range.is_some(),
        clear: |recipe| recipe.range = None,
        suits: Format::is_adjustable,
    },
    Setting {
        flag: "--clip",
        is_given: |recipe| recipe.clip.is_some(),
        clear: |recipe| recipe.clip = None,
        suits: Format::is_adjustable,
    },
    Setting {
        flag: "--scale-shift",
        is_given: |recipe| recipe.scale_shift,
        clear: |recipe| recipe.scale_shift = false,
        suits: |format| matches!(format, Format::Blockwise(Levels::Int(_))),
    },
    Setting {
        flag: "--skip",
        is_given: |recipe| !recipe.skip.is_empty(),
        clear: |recipe| recipe.skip.clear(),
        suits: |format| format != Format::None,
    },
    Setting {
        flag: "--override",
        is_given: |recipe| !recipe.overrides.is_empty(),
        clear: |recipe| recipe.overrides.clear(),
        suits: |format| format != Format::None,
    },
    Setting {
        flag: "--calibrate or --self-calibrate",
        is_given: |recipe| recipe.calibration.is_some(),
        clear: |recipe| recipe.calibration = None,
        suits: |format| format != Format::None,
    },
    Setting {
        flag: "--activations",
        is_given: |recipe| recipe.activations,
        clear: |recipe| recipe.activations = false,
        suits: |format| format == Format::Nvfp4,
    },
];

impl Recipe {
    /// A recipe for each of `formats`. An option is dropped for those that have no use for it,
    /// unless none has.
    #[doc(hidden)]
    pub fn for_each(&self, formats: &[Format]) -> Vec<Self> {
        let recipe_for = |&format: &Format| {
            let mut recipe = Self { format: Some(format), ..self.clone() };
            for Setting { suits, clear, .. } in SETTINGS {
                let is_used = match format {
                    Format::None => false,
                    _ => recipe.formats().any(suits),
                };
                if !is_used && formats.iter().copied().any(suits) {
                    clear(&mut recipe);
                }
            }
            recipe
        };
        formats.iter().map(recipe_for).collect()
    }

    /// How a matrix is encoded in the main format, if every option has an effect.
    #[doc(hidden)]
    pub fn encoding(&self) -> Result<Encoding> {
        self.check()?;
        self.encoding_for(self.format.unwrap_or_default())?.ok_or_else(|| {
            Error::Input("--format none leaves nothing to quantize; choose another".into())
        })
    }

    /// Refuses an option that suits none of the recipe's formats.
    pub(crate) fn check(&self) -> Result<()> {
        let main = self.format.unwrap_or_default();
        let is_idle = |setting: &&Setting| {
            let is_used = main != Format::None && self.formats().any(setting.suits);
            (setting.is_given)(self) && !is_used
        };
        if let Some(Setting { flag, suits, .. }) = SETTINGS.iter().find(is_idle) {
            let suited = Format::ALL.iter().filter(|&&format| suits(format));
            return Err(Error::Input(format!(
                "{flag} has no effect with --format {}; drop it, or use one of {}",
                main.name(),
                Vec::from_iter(suited.map(|format| format.name())).join(", ")
            )));
        }
        if self.activations && self.calibration.is_none() {
            return Err(Error::Input("--activations needs --calibrate or --self-calibrate".into()));
        }
        self.formats().try_for_each(|format| self.encoding_for(format).map(drop))
    }

    /// How a matrix is encoded in `format`, with those options that suit it.
    pub(crate) fn encoding_for(&self, format: Format) -> Result<Option<Encoding>> {
        let Some(mut scheme) = Scheme::new(format) else { return Ok(None) };
        let mut suited = self.clone();
        for setting in SETTINGS.iter().filter(|setting| !(setting.suits)(format)) {
            (setting.clear)(&mut suited);
        }
        if let Scheme::Blockwise(blocks) = &mut scheme {
            blocks.size = suited.block_size.unwrap_or(blocks.size);
            blocks.range = suited.range.unwrap_or(blocks.range);
            blocks.scale_shift = suited.scale_shift;
            blocks.check()?;
        }
        let is_plain = suited.clip.is_some() || suited.scale_shift;
        let usual_rule = if is_plain { ScaleRule::Max } else { ScaleRule::Search };
        Ok(Some(Encoding { scheme, rule: suited.scale.unwrap_or(usual_rule), clip: suited.clip }))
    }

    /// The same, with the main format for the tables among `weights` too.
    pub(crate) fn for_tables_too<'a>(mut self, weights: impl Iterator<Item = &'a Weight>) -> Self {
        let format = self.format.unwrap_or_default();
        let tables = weights.filter(|weight| weight.is_table());
        self.overrides
            .splice(..0, tables.map(|table| (glob::Pattern::escape(&table.name), format)));
        self
    }

    /// The first option that is given and that describes one format.
    pub(crate) fn flag_of_one_format(&self) -> Option<&'static str> {
        let is_particular =
            |setting: &&Setting| (setting.is_given)(self) && !(setting.suits)(Format::Q8_0);
        self.format
            .map(|_| "--format")
            .or(SETTINGS.iter().find(is_particular).map(|setting| setting.flag))
    }

    pub(crate) fn effort(&self) -> Effort {
        self.calibration.as_ref().map_or(Effort::Fast, |calibration| calibration.effort)
    }

    /// The main format, and those of the overrides.
    pub(crate) fn formats(&self) -> impl Iterator<Item = Format> {
        let overrides = self.overrides.iter().map(|&(_, format)| format);
        [self.format.unwrap_or_default()].into_iter().chain(overrides)
    }

    /// Checks that nothing is asked of `model`, which is stored as `format`, but what it holds.
    pub(crate) fn check_stored(&self, model: &str, format: Format) -> Result<()> {
        let other_format = self.format.is_some_and(|asked| asked != format).then_some("--format");
        let given = SETTINGS.iter().find(|setting| (setting.is_given)(self));
        match other_format.or(given.map(|setting| setting.flag)) {
            Some(unused) => Err(Error::Input(format!(
                "{model} is already quantized to {}; drop {unused}, or use the original model",
                format.name()
            ))),
            None => Ok(()),
        }
    }
}

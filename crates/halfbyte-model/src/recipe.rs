//! What to do to a model's weights.

use crate::{Calibration, Error, Result, Scheme};
use halfbyte::calibrate::{Feedback, Moments};
use halfbyte::format::{
    BlockSize, Blocks, Blockwise, FloatType, Levels, Matrix, Nvfp4, Packed, Q8_0, Range,
};
use halfbyte::{Clip, Cpu, ScaleRule};

/// How the weights of a model's Linear layers are held.
///
/// ```
/// # use halfbyte::format::Levels;
/// # use halfbyte_model::Format;
/// assert_eq!(Format::Blockwise(Levels::Int(3)).name(), "int3");
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// NVFP4, at 4.5 bits a weight.
    #[default]
    Nvfp4,
    /// Integers, NormalFloat or Q4_0, under a range per block.
    Blockwise(Levels),
    /// llama.cpp's Q8_0, at 8.5 bits a weight.
    Q8_0,
    /// Unquantized, in the checkpoint's own type.
    None,
}

impl Format {
    /// Every format.
    pub const ALL: &[Self] = &[
        Self::Nvfp4,
        Self::Blockwise(Levels::Nf4),
        Self::Blockwise(Levels::Nf3),
        Self::Blockwise(Levels::Int(2)),
        Self::Blockwise(Levels::Int(3)),
        Self::Blockwise(Levels::Int(4)),
        Self::Blockwise(Levels::Int(5)),
        Self::Blockwise(Levels::Int(6)),
        Self::Blockwise(Levels::Int(7)),
        Self::Blockwise(Levels::Int(8)),
        Self::Blockwise(Levels::Q4_0),
        Self::Q8_0,
        Self::None,
    ];

    /// The name that the command line and checkpoints use.
    pub fn name(self) -> &'static str {
        const INTEGERS: [&str; 7] = ["int2", "int3", "int4", "int5", "int6", "int7", "int8"];
        match self {
            Self::Nvfp4 => "nvfp4",
            Self::Blockwise(Levels::Nf4) => "nf4",
            Self::Blockwise(Levels::Nf3) => "nf3",
            Self::Blockwise(Levels::Int(bits @ 2..=8)) => INTEGERS[bits as usize - 2],
            Self::Blockwise(Levels::Q4_0) => "q4_0",
            Self::Blockwise(_) => "an unknown format",
            Self::Q8_0 => "q8_0",
            Self::None => "none",
        }
    }

    /// What a layer's number of inputs must divide by.
    #[doc(hidden)]
    pub fn width_multiple(self) -> usize {
        match self {
            Self::Nvfp4 => Nvfp4::BLOCK,
            Self::Q8_0 | Self::Blockwise(Levels::Q4_0) => Q8_0::BLOCK,
            Self::Blockwise(_) | Self::None => 1,
        }
    }

    /// Whether the format's blocks can be chosen.
    pub(crate) fn is_adjustable(self) -> bool {
        matches!(self, Self::Blockwise(levels) if levels != Levels::Q4_0)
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
/// recipe.skip.push("*.down_proj".into());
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

const SETTINGS: [Setting; 8] = [
    Setting {
        flag: "--scale",
        is_given: |recipe| recipe.scale.is_some(),
        clear: |recipe| recipe.scale = None,
        suits: |format| matches!(format, Format::Nvfp4 | Format::Blockwise(_)),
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
                if !suits(format) && formats.iter().copied().any(suits) {
                    clear(&mut recipe);
                }
            }
            recipe
        };
        formats.iter().map(recipe_for).collect()
    }

    /// How a matrix is encoded, if the options suit the format.
    #[doc(hidden)]
    pub fn encoding(&self) -> Result<Encoding> {
        let format = self.format.unwrap_or_default();
        if let Some(Setting { flag, suits, .. }) =
            SETTINGS.iter().find(|setting| (setting.is_given)(self) && !(setting.suits)(format))
        {
            let suited =
                Vec::from_iter(Format::ALL.iter().filter(|&&one| suits(one)).map(|one| one.name()));
            return Err(Error::Input(format!(
                "{flag} has no effect with --format {}; drop it, or use one of {}",
                format.name(),
                suited.join(", ")
            )));
        }
        if self.activations && self.calibration.is_none() {
            return Err(Error::Input("--activations needs --calibrate or --self-calibrate".into()));
        }
        let mut scheme = Scheme::new(format);
        if let Some(blocks) = &mut scheme.blocks {
            blocks.size = self.block_size.unwrap_or(blocks.size);
            (blocks.range, blocks.scale_shift) =
                (self.range.unwrap_or(blocks.range), self.scale_shift);
            blocks.check()?;
        }
        let is_plain = self.clip.is_some() || self.scale_shift;
        let rule = self.scale.unwrap_or(if is_plain { ScaleRule::Max } else { ScaleRule::Search });
        Ok(Encoding { scheme, rule, clip: self.clip })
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

/// A checked recipe for single matrices.
#[derive(Debug, Clone, Copy, PartialEq)]
#[doc(hidden)]
pub struct Encoding {
    scheme: Scheme,
    rule: ScaleRule,
    clip: Option<Clip>,
}

impl Encoding {
    /// What a checkpoint has to say about the result.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// Encodes a matrix, and counts the values that were clipped. `group_max` is for NVFP4: see
    /// [`Nvfp4::encode_in_group`]. With `feedback`, the codes are calibrated.
    pub fn encode(
        &self,
        cpu: &Cpu,
        matrix: Matrix,
        group_max: f32,
        feedback: Option<&Feedback>,
    ) -> halfbyte::Result<(Packed, usize)> {
        let (plain, outliers) = self.round(cpu, matrix, group_max)?;
        match feedback {
            Some(feedback) => Ok((feedback.refine(cpu, matrix, &plain, self.rule)?, outliers)),
            None => Ok((plain, outliers)),
        }
    }

    /// What [`encode`](Self::encode) needs to calibrate the layers that read one input. Ranges that
    /// are clipped, very long or shared among rows stay as they would be without calibration.
    pub fn feedback(&self, cpu: &Cpu, moments: &Moments) -> halfbyte::Result<Feedback> {
        let plain = self.scheme.format.width_multiple();
        let block = self.scheme.blocks.map_or(plain, |blocks| blocks.block_len(usize::MAX));
        let is_searched =
            block <= Feedback::LONGEST_BLOCK && moments.columns().is_multiple_of(block);
        Feedback::new(cpu, moments, Some(block).filter(|_| is_searched && self.clip.is_none()))
    }

    fn round(
        &self,
        cpu: &Cpu,
        matrix: Matrix,
        group_max: f32,
    ) -> halfbyte::Result<(Packed, usize)> {
        match (self.scheme.format, self.scheme.blocks) {
            (_, Some(blocks)) => Blockwise::encode(cpu, matrix, blocks, self.rule, self.clip)
                .map(|(matrix, outliers)| (Packed::Blockwise(matrix), outliers)),
            (Format::Nvfp4, _) => {
                Ok((Packed::Nvfp4(Nvfp4::encode_in_group(cpu, matrix, self.rule, group_max)?), 0))
            }
            (Format::Q8_0, _) => Ok((Packed::Q8_0(Q8_0::encode(cpu, matrix)?), 0)),
            _ => Err(halfbyte::Error::Setting("the format none encodes nothing".into())),
        }
    }

    pub(crate) fn end_type(&self, source: FloatType) -> FloatType {
        let for_blocks = |blocks: Blocks| Blockwise::end_type_for(blocks, self.rule, source);
        self.scheme.blocks.map_or(source, for_blocks)
    }
}

//! A product's input, from the caller's values to the forms that its layers read.

use super::activations::{ActivationBlock, BLOCK, GROUP, Grouping, Scratch};
use super::runs::{self, LONG_GROUP, RunInput, Runs};
use super::{Compute, Group, Linear};
use crate::error::{check_len, count_rows};
use crate::format::{Matrix, Nvfp4};
use crate::ops::Strided;
use crate::{Cpu, Error, Kernels, Result};
use bytemuck::Zeroable;
use std::ops::Range;

/// A product's input, with a row per token.
///
/// ```
/// # use halfbyte::format::{Matrix, Nvfp4};
/// # use halfbyte::linear::{Compute, Inputs, Scratch, forward_stacked};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// # let nvfp4 = halfbyte::format::Nvfp4::encode(&cpu, matrix, halfbyte::ScaleRule::Max)?;
/// # let layer = halfbyte::linear::Linear::from_nvfp4(&cpu, &nvfp4)?;
/// let input_scale = 1.0 / 2688.0;
/// let w4a4 = [layer.with_compute(Compute::Nvfp4 { input_scale })?];
/// let encoded = Nvfp4::encode_input(&cpu, Matrix::new(&[1f32; 32][..], 1, 32)?, input_scale)?;
/// let mut output = [0.0; 2];
/// forward_stacked(&cpu, &w4a4, Inputs::Encoded(&encoded), &mut output, &mut Scratch::default())?;
/// assert_eq!(output.map(f32::round), [48.0; 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Inputs<'a> {
    /// Each layer rounds them as its [`Compute`] says.
    Floats(&'a [f32]),
    /// For W4A4 layers: already encoded, under their own global scale.
    Encoded(&'a Nvfp4),
}

impl<'a, T: AsRef<[f32]> + ?Sized> From<&'a T> for Inputs<'a> {
    fn from(floats: &'a T) -> Self {
        Self::Floats(floats.as_ref())
    }
}

/// An input that fits its layers, and the ways in which they round it.
pub(super) struct Input<'a> {
    values: Inputs<'a>,
    pub(super) tokens: usize,
    columns: usize,
    needs_int8: bool,
    /// Whether any layer takes long runs, and whether all that round to eight bits do.
    some_take_runs: bool,
    all_take_runs: bool,
    /// The global scale of the W4A4 layers.
    input_scale: Option<f32>,
}

impl<'a> Input<'a> {
    pub(super) fn new<'l>(
        layers: impl Iterator<Item = &'l Linear> + Clone,
        values: Inputs<'a>,
    ) -> Result<Self> {
        let Some(&Linear { columns, .. }) = layers.clone().next() else {
            return Err(Error::Shape("a product needs at least one layer".into()));
        };
        if let Some(other) = layers.clone().find(|layer| layer.columns != columns) {
            return Err(Error::Shape(format!(
                "layers with {columns} and {} inputs cannot share an input",
                other.columns
            )));
        }
        let mut rounding = layers.clone().filter(|layer| layer.compute == Compute::Int8);
        let some_take_runs = rounding.clone().any(Linear::takes_long_runs);
        let all_take_runs = rounding.all(Linear::takes_long_runs);
        let mut modes = layers.map(Linear::compute);
        let needs_int8 = modes.clone().any(|mode| mode == Compute::Int8);
        let mut scales = modes.clone().filter_map(|mode| match mode {
            Compute::Nvfp4 { input_scale } => Some(input_scale),
            Compute::Int8 | Compute::Float => None,
        });
        let input_scale = scales.next();
        if let Some((first, other)) =
            input_scale.zip(scales.find(|&scale| Some(scale) != input_scale))
        {
            return Err(Error::Setting(format!(
                "layers with the input scales {first} and {other} cannot share an input"
            )));
        }
        let tokens = match values {
            Inputs::Floats(floats) => count_rows("the input", floats.len(), columns)?,
            Inputs::Encoded(encoded) => {
                check_len("a row of the input", encoded.shape().1, 1, columns)?;
                if !modes.all(|mode| matches!(mode, Compute::Nvfp4 { .. })) {
                    return Err(Error::Setting(
                        "encoded input needs layers with an input scale".into(),
                    ));
                }
                encoded.shape().0
            }
        };
        Ok(Self { values, tokens, columns, needs_int8, some_take_runs, all_take_runs, input_scale })
    }

    /// Whether a batch of `tokens` should take long runs.
    pub(super) fn wants_runs(&self, cpu: &Cpu, scratch: &Scratch, tokens: usize) -> bool {
        scratch.allows_long_runs
            && tokens >= runs::MIN_TOKENS
            && self.some_take_runs
            && runs::are_faster(cpu.kernels())
    }

    /// Rounds the input of a dense product, and returns how many tokens pass a tile together.
    pub(super) fn round_dense(
        mut self,
        cpu: &Cpu,
        scratch: &'a mut Scratch,
    ) -> Result<(Rounded<'a>, usize)> {
        let grouping = Grouping::Every(GROUP);
        if !self.wants_runs(cpu, scratch, self.tokens) {
            return Ok((self.round(cpu, grouping, &[], scratch)?, GROUP));
        }
        self.needs_int8 = !self.all_take_runs;
        let all = 0..self.tokens;
        Ok((self.round(cpu, grouping, &[all], scratch)?, LONG_GROUP))
    }

    /// Rounds every token once for each way that the layers ask for, and each part in long runs.
    pub(super) fn round(
        self,
        cpu: &Cpu,
        grouping: Grouping,
        parts: &[Range<usize>],
        scratch: &'a mut Scratch,
    ) -> Result<Rounded<'a>> {
        let Self { tokens, columns, .. } = self;
        let (floats, nvfp4_factor) = match (self.values, self.input_scale) {
            (Inputs::Encoded(encoded), _) => {
                (&[][..], Some(scratch.take_encoded(cpu, encoded, grouping)))
            }
            (Inputs::Floats(floats), Some(scale)) => {
                let encoded =
                    Nvfp4::encode_input(cpu, Matrix::new(floats, tokens, columns)?, scale)?;
                (floats, Some(scratch.take_encoded(cpu, &encoded, grouping)))
            }
            (Inputs::Floats(floats), None) => (floats, None),
        };
        if self.needs_int8 {
            scratch.quantize(cpu, floats, columns, grouping);
        }
        scratch.runs.resize_with(parts.len().max(scratch.runs.len()), RunInput::default);
        let fill = |(runs, tokens): (&mut RunInput, &Range<usize>)| {
            runs.fill(cpu, &floats[tokens.start * columns..tokens.end * columns], columns);
        };
        let targets = scratch.runs.iter_mut().zip(parts);
        if parts.len() > 1 {
            cpu.pool.map(targets, fill);
        } else {
            targets.for_each(fill);
        }
        Ok(Rounded {
            parts: parts.iter().cloned().zip(&scratch.runs).collect(),
            kernels: cpu.kernels(),
            columns,
            floats,
            int8: if self.needs_int8 { &scratch.int8 } else { &[] },
            nvfp4: if nvfp4_factor.is_some() { &scratch.nvfp4 } else { &[] },
            nvfp4_factor: nvfp4_factor.unwrap_or(1.0),
        })
    }
}

/// All tokens of a product, in the forms that its layers read. The other forms are empty.
pub(super) struct Rounded<'a> {
    kernels: Kernels,
    pub(super) columns: usize,
    /// The tokens that are rounded in long runs, in order.
    parts: Vec<(Range<usize>, &'a RunInput)>,
    floats: &'a [f32],
    int8: &'a [ActivationBlock],
    nvfp4: &'a [ActivationBlock],
    nvfp4_factor: f32,
}

/// The tokens that pass a tile together: at most [`GROUP`], or [`LONG_GROUP`] with long runs.
pub(super) struct Batch<'a> {
    pub(super) kernels: Kernels,
    pub(super) floats: Strided<'a>,
    /// If present, the layers that take long runs read these.
    pub(super) runs: Option<Runs<'a>>,
    /// One group after another, as is `nvfp4`.
    pub(super) int8: &'a Group,
    pub(super) nvfp4: &'a Group,
    /// Multiplies every value of `nvfp4`.
    pub(super) nvfp4_factor: f32,
}

/// Room for a batch of tokens that are not neighbours.
#[derive(Default)]
pub(super) struct Gathered {
    floats: Vec<f32>,
    runs: RunInput,
    int8: Vec<ActivationBlock>,
    nvfp4: Vec<ActivationBlock>,
}

impl Rounded<'_> {
    /// The tokens of one of the groups in which the input was rounded.
    pub(super) fn batch(&self, tokens: Range<usize>) -> Batch<'_> {
        let per_token = self.columns / BLOCK;
        let blocks = tokens.start * per_token..tokens.end * per_token;
        let floats = self.floats.get(tokens.start * self.columns..).unwrap_or_default();
        let next_part = self.parts.partition_point(|(part, _)| part.end <= tokens.start);
        let part = self.parts.get(next_part).filter(|(part, _)| part.contains(&tokens.start));
        Batch {
            kernels: self.kernels,
            runs: part.map(|(part, runs)| runs.tokens_from(tokens.start - part.start)),
            floats: Strided { values: floats, stride: self.columns },
            int8: self.int8.get(blocks.clone()).unwrap_or_default(),
            nvfp4: self.nvfp4.get(blocks).unwrap_or_default(),
            nvfp4_factor: self.nvfp4_factor,
        }
    }

    /// Any `tokens` of an input that was rounded in groups of one, in the forms that `layers` read.
    pub(super) fn gather<'a, 'l>(
        &'a self,
        tokens: &[u32],
        layers: impl Iterator<Item = &'l Linear>,
        room: &'a mut Gathered,
    ) -> Batch<'a> {
        if let [token] = *tokens {
            return Batch { runs: None, ..self.batch(token as usize..token as usize + 1) };
        }
        let whole = self.parts.first().filter(|_| tokens.len() >= runs::MIN_TOKENS);
        if let Some((_, runs)) = whole {
            room.runs.gather(runs.tokens_from(0), tokens);
        }
        let layers = layers.filter(|layer| whole.is_none() || !layer.takes_long_runs());
        let mut previous = None;
        for mode in layers.map(Linear::compute).filter(|&mode| previous.replace(mode) != Some(mode))
        {
            match mode {
                Compute::Int8 => self.gather_blocks(self.int8, tokens, &mut room.int8),
                Compute::Nvfp4 { .. } => self.gather_blocks(self.nvfp4, tokens, &mut room.nvfp4),
                Compute::Float => {
                    room.floats.clear();
                    for &token in tokens {
                        let row = &self.floats[token as usize * self.columns..][..self.columns];
                        room.floats.extend_from_slice(row);
                    }
                }
            }
        }
        Batch {
            kernels: self.kernels,
            runs: whole.map(|_| room.runs.tokens_from(0)),
            floats: Strided { values: &room.floats, stride: self.columns },
            int8: &room.int8,
            nvfp4: &room.nvfp4,
            nvfp4_factor: self.nvfp4_factor,
        }
    }

    fn gather_blocks(
        &self,
        all: &[ActivationBlock],
        tokens: &[u32],
        group: &mut Vec<ActivationBlock>,
    ) {
        let per_token = self.columns / BLOCK;
        group.resize(tokens.len() * per_token, ActivationBlock::zeroed());
        for (place, &token) in tokens.iter().enumerate() {
            let row = &all[token as usize * per_token..][..per_token];
            for (targets, block) in group.chunks_exact_mut(tokens.len()).zip(row) {
                targets[place] = *block;
            }
        }
    }
}

//! Calibrates a matrix on what another library has seen of it.

use super::activations;
use super::gradients::{Gradients, Importance, powers};
use super::inputs::Inputs;
use crate::checkpoint::Values;
use crate::encoding::Steering;
use crate::{Encoding, Error, Result};
use halfbyte::Cpu;
use halfbyte::calibrate::Shortfall;
use halfbyte::format::{Floats, Matrix, Packed};

/// A matrix with more outputs than this for each input is taken to feed an activation.
const MAX_INTERACTING_RATIO: usize = 2;

/// Each slice has a row per token.
#[doc(hidden)]
pub struct Observed<'a> {
    /// What the partly quantized model gives the matrix.
    pub inputs: &'a [f32],
    /// What the original gives it. Empty if that is unknown, or came from other tokens.
    pub original: &'a [f32],
    /// The gradients at its output in the original, if they are known.
    pub gradients: &'a [f32],
    /// Whether the layer will compute in W4A4.
    pub rounds_inputs: bool,
}

#[doc(hidden)]
pub struct Calibrated {
    pub packed: Packed,
    pub outliers: usize,
    pub input_scale: Option<f32>,
    pub shortfall: Option<Shortfall>,
}

impl Observed<'_> {
    /// `group_max` is as for [`Encoding::encode`].
    pub fn calibrate(
        &self,
        cpu: &Cpu,
        encoding: &Encoding,
        weights: Floats,
        (rows, columns): (usize, usize),
        group_max: f32,
    ) -> Result<Calibrated> {
        Matrix::new(weights, rows, columns)?.max_magnitude(cpu)?;
        self.check(cpu, rows, columns)?;
        let mut inputs = Inputs::new(self.inputs, columns);
        let importance = self.importance(cpu, weights, rows, columns)?;
        let mut factors = Vec::new();
        if !self.original.is_empty() {
            inputs.follow(self.original.to_vec(), vec![]);
            if importance.tokens.len() == inputs.tokens() {
                factors = importance.factors(inputs.tokens());
            }
        }
        if self.rounds_inputs && self.inputs.iter().any(|&value| value != 0.0) {
            inputs.scale = Some(activations::choose_scale(cpu, &inputs)?);
            activations::apply_scale(cpu, &mut inputs)?;
        }
        let feedback = encoding.feedback(cpu, &inputs.judged_moments(cpu, &mut factors)?)?;
        let values = inputs.refit(cpu, Values::from(weights), &factors, &feedback, group_max)?;
        let across = importance.across(cpu)?;
        let steering = Steering { feedback: &feedback, across: across.as_ref() };
        let matrix = Matrix::new(values.floats(), rows, columns)?;
        let (packed, outliers) = encoding.encode_steered(cpu, matrix, group_max, Some(steering))?;
        let shortfall = feedback.shortfall();
        Ok(Calibrated { packed, outliers, input_scale: inputs.scale, shortfall })
    }

    fn check(&self, cpu: &Cpu, rows: usize, columns: usize) -> Result<()> {
        let parts = [
            ("inputs", self.inputs, columns),
            ("original's inputs", self.original, columns),
            ("gradients", self.gradients, rows),
        ];
        for (name, values, width) in parts {
            Matrix::new(values, values.len() / width.max(1), width)
                .and_then(|matrix| matrix.max_magnitude(cpu))
                .map_err(|error| Error::Input(format!("in the {name}, {error}")))?;
        }
        if rows == 0 || columns == 0 || ![0, self.inputs.len()].contains(&self.original.len()) {
            return Err(Error::Input("the inputs do not fit the matrix".into()));
        }
        Ok(())
    }

    fn importance(
        &self,
        cpu: &Cpu,
        weights: Floats,
        rows: usize,
        columns: usize,
    ) -> Result<Importance> {
        if self.gradients.is_empty() {
            return Ok(Importance::default());
        }
        let row_powers = powers(&weights.to_f32(), columns);
        let rows_interact = rows <= MAX_INTERACTING_RATIO * columns;
        let mut gradients = Gradients::new(row_powers, self.gradients.len() / rows, rows_interact)?;
        gradients.add(cpu, self.gradients)?;
        gradients.into_importance(cpu)
    }
}

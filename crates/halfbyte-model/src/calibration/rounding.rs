//! Quantizes matrices that read one input.

use super::inputs::Inputs;
use crate::Result;
use crate::architecture::MatrixRef;
use crate::checkpoint::Quantized;
use crate::decoder::Loader;
use crate::encoding::Steering;
use halfbyte::calibrate::{Feedback, Moments};
use halfbyte::linear::Linear;

/// A matrix that is ready to run.
pub(super) struct Rounded {
    pub(super) matrix: MatrixRef,
    pub(super) quantized: Option<Quantized>,
    pub(super) linear: Linear,
    pub(super) remark: Option<String>,
}

impl Rounded {
    pub(super) fn new(
        loader: Loader,
        matrix: MatrixRef,
        quantized: Option<Quantized>,
        remark: Option<String>,
    ) -> Result<Self> {
        Ok(Self { linear: loader.linear(matrix, quantized.as_ref())?, matrix, quantized, remark })
    }
}

pub(super) struct Rounding<'a> {
    pub(super) loader: Loader<'a>,
    pub(super) inputs: &'a Inputs<'a>,
    /// What each token's input is multiplied by in the statistics. Empty if all count alike.
    pub(super) factors: &'a [f32],
    /// The feedback between rows.
    pub(super) across: Option<&'a Feedback>,
}

impl Rounding<'_> {
    /// The `moments` are computed only if needed.
    pub(super) fn run(
        &self,
        matrices: &[MatrixRef],
        moments: impl FnOnce() -> Result<Moments>,
    ) -> Result<Vec<Rounded>> {
        let (cpu, plan) = (self.loader.cpu, self.loader.plan);
        let is_encoded = matrices.iter().any(|matrix| plan.encoding(matrix.weight).is_some());
        let moments = is_encoded.then(moments).transpose()?;
        // Formats with the same blocks share their feedback.
        let mut latest: Option<(Option<usize>, Feedback)> = None;
        let mut rounded = Vec::new();
        for &matrix in matrices {
            let Some((encoding, moments)) = plan.encoding(matrix.weight).zip(moments.as_ref())
            else {
                let quantized = plan.matrix(cpu, matrix.weight, matrix.member)?;
                rounded.push(Rounded::new(self.loader, matrix, quantized, None)?);
                continue;
            };
            let block = encoding.searched_block(moments.columns());
            let mut remark = None;
            let feedback = match latest.take().filter(|(known, _)| *known == block) {
                Some((_, feedback)) => feedback,
                None => {
                    let feedback = encoding.feedback(cpu, moments)?;
                    remark = feedback.shortfall().map(|shortfall| shortfall.to_string());
                    feedback
                }
            };
            rounded.push(Rounded::new(
                self.loader,
                matrix,
                Some(self.encode(matrix, &feedback)?),
                remark,
            )?);
            latest = Some((block, feedback));
        }
        Ok(rounded)
    }

    fn encode(&self, matrix: MatrixRef, feedback: &Feedback) -> Result<Quantized> {
        let (cpu, plan, id) = (self.loader.cpu, self.loader.plan, matrix.weight);
        let values = plan.item(id).values(cpu, matrix.member)?;
        let group_max = if self.inputs.drift.is_empty() { 0.0 } else { plan.group_max(cpu, id)? };
        let values = self.inputs.refit(cpu, values, self.factors, feedback, group_max)?;
        let packed =
            plan.encode(cpu, id, &values, Some(Steering { feedback, across: self.across }))?;
        Ok(Quantized {
            packed,
            input_scale: self.inputs.scale.filter(|_| plan.gets_input_scale(id)),
        })
    }
}

//! What the gradients say about one layer, as it is kept until that layer's turn.
//!
//! Tokens are weighted by their gradients as in GuidedQuant (<https://arxiv.org/abs/2505.07004>).

use super::inputs::Inputs;
use crate::Result;
use crate::architecture::ProductId;
use crate::work::Work;
use bytemuck::{cast_slice, pod_collect_to_vec};
use half::bf16;
use halfbyte::Cpu;
use halfbyte::calibrate::{Feedback, Moments};
use std::collections::BTreeMap;

/// Gradients have heavy tails, so their covariance is damped as that of so many times fewer tokens.
const DISCOUNT: usize = 4;

#[derive(Default)]
pub(super) struct Guide {
    /// By product, and then by matrix. A mixture's products have one for all experts.
    pub(super) matrices: BTreeMap<[usize; 2], Importance>,
    /// For each of the layer's folds, the factors on its channels.
    pub(super) folds: Vec<Vec<f32>>,
}

#[derive(Default)]
pub(super) struct Importance {
    /// What rounding errors cost at each token.
    pub(super) tokens: Vec<f32>,
    /// The upper triangle of the gradients' covariance. Empty if feedback between rows would not pay.
    pub(super) covariance: Vec<bf16>,
    /// What folding multiplies each row's gradient by.
    pub(super) rows: Vec<f32>,
}

/// The factor on a token's input. Its square is only the root of the cost, which is noisy.
pub(super) fn token_factor(cost: f32) -> f32 {
    cost.sqrt().sqrt()
}

pub(super) fn feedback_across(
    cpu: &Cpu,
    covariance: &[f32],
    rows: &[f32],
    tokens: usize,
) -> Result<Feedback> {
    let moments = Moments::from_triangle(covariance, rows, tokens.div_ceil(DISCOUNT))?;
    Ok(Feedback::new(cpu, &moments, None)?)
}

impl Guide {
    pub(super) fn is_empty(&self) -> bool {
        self.matrices.is_empty()
    }

    /// What each token's input is multiplied by in a matrix's statistics. Empty if all count alike.
    pub(super) fn factors(&self, id: ProductId, matrix: usize, inputs: &Inputs) -> Vec<f32> {
        let Some(importance) = self.matrices.get(&[id.0, matrix]) else { return vec![] };
        let costs = &importance.tokens[..inputs.tokens()];
        let mean = costs.iter().sum::<f32>() / costs.len() as f32;
        costs.iter().filter(|_| mean.is_normal()).map(|cost| token_factor(cost / mean)).collect()
    }

    /// The feedback between a matrix's rows.
    pub(super) fn across(
        &self,
        cpu: &Cpu,
        id: ProductId,
        matrix: usize,
    ) -> Result<Option<Feedback>> {
        let importance =
            self.matrices.get(&[id.0, matrix]).filter(|own| !own.covariance.is_empty());
        let feedback = |Importance { tokens, covariance, rows }: &Importance| {
            feedback_across(
                cpu,
                &Vec::from_iter(covariance.iter().map(|&value| value.into())),
                rows,
                tokens.len(),
            )
        };
        importance.map(feedback).transpose()
    }

    pub(super) fn write(&self, work: &Work, layer: usize) -> Result<()> {
        let keys = Vec::from_iter(self.matrices.keys().map(|key| key.map(|index| index as u64)));
        let mut parts = vec![cast_slice(&keys)];
        for Importance { tokens, covariance, rows } in self.matrices.values() {
            parts.extend([cast_slice::<_, u8>(tokens), cast_slice(covariance), cast_slice(rows)]);
        }
        parts.extend(self.folds.iter().map(|factors| cast_slice::<_, u8>(factors)));
        work.put(&format!("guide-{layer}"), &parts)
    }

    pub(super) fn read(work: &Work, layer: usize) -> Result<Self> {
        let parts = work.require(&format!("guide-{layer}"))?;
        let keys: Vec<[u64; 2]> = pod_collect_to_vec(&parts[0]);
        let (matrices, folds) = parts[1..].split_at(3 * keys.len());
        let matrices = matrices.as_chunks().0.iter().map(|[tokens, covariance, rows]| Importance {
            tokens: pod_collect_to_vec(tokens),
            covariance: pod_collect_to_vec(covariance),
            rows: pod_collect_to_vec(rows),
        });
        Ok(Self {
            matrices: keys
                .iter()
                .map(|key| key.map(|index| index as usize))
                .zip(matrices)
                .collect(),
            folds: folds.iter().map(|factors| pod_collect_to_vec(factors)).collect(),
        })
    }
}

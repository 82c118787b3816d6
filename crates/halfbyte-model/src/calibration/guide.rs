//! What the gradients say about one layer, as it is kept until that layer's turn.

use super::gradients::Importance;
use super::inputs::Inputs;
use crate::Result;
use crate::architecture::ProductId;
use crate::work::Work;
use bytemuck::{cast_slice, pod_collect_to_vec};
use halfbyte::Cpu;
use halfbyte::calibrate::Feedback;
use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct Guide {
    /// By product, and then by matrix. A mixture's products have one for all experts.
    pub(super) matrices: BTreeMap<[usize; 2], Importance>,
    /// For each of the layer's folds, the factors on its channels.
    pub(super) folds: Vec<Vec<f32>>,
}

impl Guide {
    pub(super) fn is_empty(&self) -> bool {
        self.matrices.is_empty()
    }

    /// What each token's input is multiplied by in a matrix's statistics. Empty if all count alike.
    pub(super) fn factors(&self, id: ProductId, matrix: usize, inputs: &Inputs) -> Vec<f32> {
        self.matrices.get(&[id.0, matrix]).map_or(vec![], |costs| costs.factors(inputs.tokens()))
    }

    /// The feedback between a matrix's rows.
    pub(super) fn across(
        &self,
        cpu: &Cpu,
        id: ProductId,
        matrix: usize,
    ) -> Result<Option<Feedback>> {
        self.matrices.get(&[id.0, matrix]).map_or(Ok(None), |costs| costs.across(cpu))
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

//! Gradients through matrix products and their activations.

use super::layer::Backward;
use super::{Observation, columns, join};
use crate::Result;
use crate::architecture::{Epilogue, GateRows, ProductId};
use crate::decoder::explain;
use crate::decoder::rows::add;
use halfbyte::calibrate::RoughMatrix;
use halfbyte::linear::{Linear, forward_stacked};
use halfbyte::ops::{Activation, gate_backward};
use std::collections::btree_map::Entry;
use std::ops::Range;

impl<'a> Backward<'a> {
    /// What a product's matrices gave, side by side and before any activation.
    pub(super) fn outputs(&mut self, id: ProductId) -> Result<Vec<f32>> {
        self.multiply(&self.linears(id, None), &self.recording.products[&id.0])
    }

    /// From the gradient of a product's result to that of its input.
    pub(super) fn product(&mut self, id: ProductId, gradient: Vec<f32>) -> Result<Vec<f32>> {
        self.matrices(id, None, &self.recording.products[&id.0], gradient)
    }

    /// The same for one expert's matrices, or for all of a dense product's.
    pub(super) fn matrices(
        &mut self,
        id: ProductId,
        expert: Option<usize>,
        input: &[f32],
        gradient: Vec<f32>,
    ) -> Result<Vec<f32>> {
        let cpu = self.cpu;
        let product = &self.model.spec.products[id.0];
        let (indices, linears) = (self.indices(id, expert), self.linears(id, expert));
        let gradients = match product.epilogue {
            Epilogue::None => split(gradient, &linears),
            Epilogue::Gelu => {
                let mut gates = self.multiply(&linears, input)?;
                let ones = &mut vec![1.0; gradient.len()];
                gate_backward(cpu, Activation::GeluTanh, [&mut gates, ones], &gradient)?;
                split(gates, &linears)
            }
            Epilogue::Gated(rows, activation) => {
                self.gated(&linears, (rows, activation), input, &gradient)?
            }
        };
        let matrices = &product.matrices[indices.clone()];
        self.listener.product(&Observation {
            product: id,
            expert,
            matrices,
            input,
            gradients: &gradients,
        })?;

        let mut total = Vec::new();
        for ((index, linear), gradient) in indices.zip(linears).zip(&gradients) {
            let transposed = match self.transposed.entry((id.0, index)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    let (rows, columns) = linear.shape();
                    let mut weights = vec![0.0; rows * columns];
                    linear.read_rows(cpu, 0..rows, &mut weights)?;
                    place.insert(RoughMatrix::transposed(cpu, &weights, columns)?)
                }
            };
            let part = transposed.multiply(cpu, gradient)?;
            if total.is_empty() { total = part } else { add(&mut total, &part) }
        }
        Ok(total)
    }

    pub(super) fn linears(&self, id: ProductId, expert: Option<usize>) -> Vec<&'a Linear> {
        let layers = self.model.products[id.0].get().expect("the layer has run");
        layers.linears()[self.indices(id, expert)].to_vec()
    }

    pub(super) fn multiply(&mut self, linears: &[&Linear], input: &[f32]) -> Result<Vec<f32>> {
        let width: usize = linears.iter().map(|linear| linear.shape().0).sum();
        let mut output = vec![0.0; input.len() / linears[0].shape().1 * width];
        forward_stacked(self.cpu, linears, input, &mut output, self.scratch).map_err(explain)?;
        Ok(output)
    }

    fn indices(&self, id: ProductId, expert: Option<usize>) -> Range<usize> {
        let product = &self.model.spec.products[id.0];
        let count = product.matrices.len() / product.experts;
        let expert = expert.unwrap_or(0);
        expert * count..(expert + 1) * count
    }

    fn gated(
        &mut self,
        linears: &[&Linear],
        (rows, activation): (GateRows, Activation),
        input: &[f32],
        gradient: &[f32],
    ) -> Result<Vec<Vec<f32>>> {
        let first = self.multiply(&linears[..1], input)?;
        // One matrix holds both, in runs of this length.
        let run = if rows == GateRows::Even { 1 } else { linears[0].shape().0 / 2 };
        let [mut gates, mut ups] = match rows {
            GateRows::Apart => [first, self.multiply(&linears[1..], input)?],
            GateRows::FirstHalf | GateRows::Even => {
                [0..run, run..2 * run].map(|half| columns(&first, 2 * run, half))
            }
        };
        gate_backward(self.cpu, activation, [&mut gates, &mut ups], gradient)?;
        Ok(match rows {
            GateRows::Apart => vec![gates, ups],
            GateRows::FirstHalf | GateRows::Even => vec![join(&[&gates, &ups], gates.len() / run)],
        })
    }
}

/// Each layer's columns of `outputs`.
fn split(outputs: Vec<f32>, linears: &[&Linear]) -> Vec<Vec<f32>> {
    if linears.len() == 1 {
        return vec![outputs];
    }
    let width = linears.iter().map(|linear| linear.shape().0).sum();
    let mut end = 0;
    let columns_of = |linear: &&Linear| {
        end += linear.shape().0;
        columns(&outputs, width, end - linear.shape().0..end)
    };
    linears.iter().map(columns_of).collect()
}

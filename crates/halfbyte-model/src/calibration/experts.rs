//! The statistics of each expert's inputs.
//!
//! An expert's own tokens count by their routing weights. To those come as many of the whole
//! layer's tokens as it has inputs, which matters the more the fewer it has of its own.

use super::inputs::{Inputs, first_held_out};
use crate::Result;
use crate::architecture::{Product, ProductId};
use crate::decoder::{Layers, Model, explain};
use halfbyte::Cpu;
use halfbyte::calibrate::Moments;
use halfbyte::linear::{Routing, Scratch};

/// What is known of the inputs of one of a mixture's two products.
pub(super) struct ExpertInputs {
    first_product: ProductId,
    /// How much each of the sample's tokens counts.
    factors: Vec<f32>,
    /// Some of those tokens from all over the sample, and their inputs.
    picked: Vec<usize>,
    picked_inputs: Vec<f32>,
    /// The moments of all tokens, while the first product is calibrated.
    layer: Option<Moments>,
}

impl ExpertInputs {
    pub(super) fn first(
        cpu: &Cpu,
        id: ProductId,
        product: &Product,
        inputs: &Inputs,
        mut factors: Vec<f32>,
    ) -> Result<Self> {
        let tokens = inputs.tokens();
        let count = product.outputs.min(inputs.tokens());
        normalize(&mut factors);
        let layer = Some(inputs.judged_moments(cpu, &mut factors)?);
        factors.resize(tokens, 1.0);
        // An even stride would meet the windows' first tokens, which are unlike all others, too often.
        let mut rng = fastrand::Rng::with_seed(0);
        let picked = Vec::from_iter(
            (0..count).map(|index| index * tokens / count + rng.usize(..tokens / count)),
        );
        let picked_inputs = gather(&inputs.values, inputs.columns, &picked);
        Ok(Self { first_product: id, factors, picked, picked_inputs, layer })
    }

    pub(super) fn second(self) -> Self {
        Self { layer: None, ..self }
    }

    pub(super) fn is_first(&self) -> bool {
        self.layer.is_some()
    }

    /// One expert's rows of the layer's inputs, and how much each counts.
    pub(super) fn of_expert(
        &self,
        all: &Inputs,
        routing: &Routing,
        expert: usize,
    ) -> (Inputs<'static>, Vec<f32>) {
        let routed = routing.rows(expert);
        let sample_len = self.factors.len();
        let tokens =
            Vec::from_iter(routing.tokens()[routed.clone()].iter().map(|&token| token as usize));
        let weights = tokens.iter().zip(&routing.weights()[routed.clone()]);
        let mut factors =
            Vec::from_iter(weights.map(|(&token, weight)| weight * self.factors[token]));
        normalize(&mut factors);
        let rows = if self.is_first() { tokens.clone() } else { routed.collect() };
        let inputs = Inputs {
            values: gather(&all.values, all.columns, &rows).into(),
            drift: gather(&all.drift, all.columns, &rows),
            stream_drift: gather(&all.stream_drift, all.stream_drift.len() / sample_len, &tokens),
            first_held_out: tokens.partition_point(|&token| token < first_held_out(sample_len)),
            ..*all
        };
        (inputs, factors)
    }

    pub(super) fn moments(
        &self,
        cpu: &Cpu,
        model: &Model,
        expert: usize,
        inputs: &Inputs,
        factors: &[f32],
    ) -> Result<Moments> {
        let mut moments = self.prior(cpu, model, expert)?;
        moments.add_weighted(cpu, &inputs.values, factors).map_err(explain)?;
        Ok(moments)
    }

    fn prior(&self, cpu: &Cpu, model: &Model, expert: usize) -> Result<Moments> {
        let product = &model.spec.products[self.first_product.0];
        if let Some(layer) = &self.layer {
            let mut moments = Moments::new(product.inputs)?;
            moments.add_prior(cpu, layer, product.inputs.min(layer.tokens()) as f32)?;
            return Ok(moments);
        }
        // Experts share no hidden channels, so the layer's tokens pass through this one.
        let Some(Layers::Gated(experts, activation)) = model.products[self.first_product.0].get()
        else {
            unreachable!("a mixture's first product is gated, and has run")
        };
        let mut hidden = vec![0.0; self.picked.len() * product.outputs];
        let scratch = &mut Scratch::default();
        experts[expert]
            .forward(cpu, *activation, &self.picked_inputs, &mut hidden, scratch)
            .map_err(explain)?;
        let mut moments = Moments::new(product.outputs)?;
        moments
            .add_weighted(cpu, &hidden, &gather(&self.factors, 1, &self.picked))
            .map_err(explain)?;
        Ok(moments)
    }
}

/// The `original` input of a mixture's second product, in the rows of this model's `routing`.
/// Where the original model chose another expert, the row is this model's own.
pub(super) fn align(
    original: &[f32],
    original_routing: &Routing,
    quantized_inputs: &[f32],
    routing: &Routing,
    product: &Product,
) -> Vec<f32> {
    let mut aligned = quantized_inputs.to_vec();
    let width = product.inputs;
    for expert in 0..product.experts {
        let theirs = original_routing.rows(expert);
        for row in routing.rows(expert) {
            if let Ok(index) =
                original_routing.tokens()[theirs.clone()].binary_search(&routing.tokens()[row])
            {
                let values = &original[(theirs.start + index) * width..][..width];
                aligned[row * width..][..width].copy_from_slice(values);
            }
        }
    }
    aligned
}

/// Gives the factors a mean square of 1, unless all are zero.
fn normalize(factors: &mut [f32]) {
    let typical =
        (factors.iter().map(|factor| factor * factor).sum::<f32>() / factors.len() as f32).sqrt();
    factors
        .iter_mut()
        .for_each(|factor| *factor = if typical.is_normal() { *factor / typical } else { 0.0 });
}

/// Nothing, from an empty matrix.
fn gather(matrix: &[f32], width: usize, rows: &[usize]) -> Vec<f32> {
    Vec::from_iter(rows.iter().filter_map(|row| matrix.get(row * width..(row + 1) * width)))
        .concat()
}

//! The statistics of each expert's inputs.
//!
//! An expert's own tokens count by their routing weights. To those come as many of the whole
//! layer's tokens as it has inputs, which matters the more the fewer it has of its own.

use crate::Result;
use crate::architecture::{Product, ProductId};
use crate::decoder::{Layers, Model, explain};
use halfbyte::Cpu;
use halfbyte::calibrate::Moments;
use halfbyte::linear::{Routing, Scratch};

/// Rows that are weighted and added at once.
const CHUNK_ROWS: usize = 512;

/// What is known of the inputs of one of a mixture's two products.
pub(super) struct ExpertInputs {
    first_product: ProductId,
    /// Some of the layer's tokens, from all over the sample.
    tokens: Vec<f32>,
    /// The moments of all its tokens, while the first product is calibrated.
    layer: Option<Moments>,
}

impl ExpertInputs {
    pub(super) fn first(
        cpu: &Cpu,
        id: ProductId,
        product: &Product,
        input: &[f32],
    ) -> Result<Self> {
        let mut layer = Moments::new(product.inputs)?;
        layer.add(cpu, input).map_err(explain)?;
        let count = product.outputs.min(layer.tokens());
        let rows = (0..count).map(|index| index * layer.tokens() / count);
        let tokens = rows.flat_map(|row| &input[row * product.inputs..][..product.inputs]).copied();
        Ok(Self { first_product: id, tokens: tokens.collect(), layer: Some(layer) })
    }

    pub(super) fn second(self) -> Self {
        Self { layer: None, ..self }
    }

    pub(super) fn is_first(&self) -> bool {
        self.layer.is_some()
    }

    pub(super) fn moments(
        &self,
        cpu: &Cpu,
        model: &Model,
        routing: &Routing,
        expert: usize,
        input: &[f32],
    ) -> Result<Moments> {
        let mut moments = self.prior(cpu, model, expert)?;
        let (rows, columns) = (routing.rows(expert), moments.columns());
        let weights = routing.weights();
        let squares: f32 = weights[rows.clone()].iter().map(|weight| weight * weight).sum();
        let typical = (squares / rows.len() as f32).sqrt();
        let mut weighted = Vec::new();
        for chunk in Vec::from_iter(rows.filter(|_| typical.is_normal())).chunks(CHUNK_ROWS) {
            weighted.clear();
            for &row in chunk {
                let source = if self.is_first() { routing.tokens()[row] as usize } else { row };
                let factor = weights[row] / typical;
                weighted.extend(
                    input[source * columns..][..columns].iter().map(|value| value * factor),
                );
            }
            moments.add(cpu, &weighted).map_err(explain)?;
        }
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
        let mut hidden = vec![0.0; self.tokens.len() / product.inputs * product.outputs];
        let scratch = &mut Scratch::default();
        experts[expert]
            .forward(cpu, *activation, &self.tokens, &mut hidden, scratch)
            .map_err(explain)?;
        let mut moments = Moments::new(product.outputs)?;
        moments.add(cpu, &hidden).map_err(explain)?;
        Ok(moments)
    }
}

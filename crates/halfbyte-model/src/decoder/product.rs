//! Matrix products. Every one of them passes the tap first.

use super::Model;
use super::rows::Buffer;
use crate::architecture::{Epilogue, GateRows, NormId, Product, ProductId};
use crate::{Error, Result};
use halfbyte::Cpu;
use halfbyte::linear::{
    GateUp, Linear, Routing, Scratch, experts_down, experts_up, forward_stacked,
};
use halfbyte::ops::{Activation, gelu};

/// The most tokens that are rounded at once, which keeps them in the processor's caches.
const MAX_ROWS: usize = 512;

/// The matrices of a [`Product`], ready to multiply.
pub(crate) enum Layers {
    /// Side by side, or one for each expert.
    Plain(Vec<Linear>),
    /// One, or one for each expert.
    Gated(Vec<GateUp>, Activation),
}

impl Layers {
    /// `linears` are in the order of the product's matrices.
    pub(super) fn new(product: &Product, linears: Vec<Linear>) -> Self {
        let Epilogue::Gated(gate_rows, activation) = product.epilogue else {
            return Self::Plain(linears);
        };
        let mut linears = linears.into_iter();
        let next_pair = || {
            let first = linears.next()?;
            Some(match gate_rows {
                GateRows::Apart => GateUp::Apart { gate: first, up: linears.next()? },
                GateRows::FirstHalf => GateUp::Halves(first),
                GateRows::Even => GateUp::Alternating(first),
            })
        };
        Self::Gated(std::iter::from_fn(next_pair).collect(), activation)
    }

    pub(super) fn linears(&self) -> Vec<&Linear> {
        match self {
            Self::Plain(linears) => linears.iter().collect(),
            Self::Gated(pairs, _) => pairs.iter().flat_map(GateUp::layers).collect(),
        }
    }
}

/// Listens to the input of each product.
pub(crate) trait Tap {
    /// `routing` is given for experts. The input of their first product has a row per token, and
    /// that of their second has the routing's rows.
    fn before(
        &mut self,
        model: &Model,
        product: ProductId,
        input: &[f32],
        routing: Option<&Routing>,
    ) -> Result<()>;

    /// The input of a norm over whole rows. Those within heads pass no tap.
    fn before_norm(&mut self, norm: NormId, input: &[f32]);
}

/// What every step of a pass needs.
pub(crate) struct Forward<'a> {
    pub(crate) cpu: &'a Cpu,
    pub(crate) model: &'a Model,
    pub(crate) scratch: &'a mut Scratch,
    pub(crate) tap: Option<&'a mut dyn Tap>,
}

impl<'a> Forward<'a> {
    pub(super) fn multiply(
        &mut self,
        id: ProductId,
        input: &[f32],
        output: &mut Buffer,
    ) -> Result<()> {
        let cpu = self.cpu;
        let product = &self.model.spec.products[id.0];
        let layers = self.tapped(id, input, None)?;
        let output = output.sized(input.len() / product.inputs * product.outputs);
        let inputs = input.chunks(MAX_ROWS * product.inputs);
        for (input, output) in inputs.zip(output.chunks_mut(MAX_ROWS * product.outputs)) {
            let result = match layers {
                Layers::Plain(linears) => {
                    forward_stacked(cpu, linears, input, output, self.scratch)
                }
                Layers::Gated(pairs, activation) => {
                    pairs[0].forward(cpu, *activation, input, output, self.scratch)
                }
            };
            result.map_err(explain)?;
            match product.epilogue {
                Epilogue::Gelu => gelu(cpu, output),
                Epilogue::None | Epilogue::Gated(..) => {}
            }
        }
        Ok(())
    }

    /// Either product of a mixture's experts.
    pub(super) fn multiply_routed(
        &mut self,
        id: ProductId,
        routing: &Routing,
        input: &[f32],
        output: &mut Buffer,
    ) -> Result<()> {
        let cpu = self.cpu;
        let product = &self.model.spec.products[id.0];
        let result = match self.tapped(id, input, Some(routing))? {
            Layers::Gated(experts, activation) => {
                let output = output.sized(routing.tokens().len() * product.outputs);
                experts_up(cpu, experts, *activation, routing, input, output, self.scratch)
            }
            // The output replaces the mixture's input, so it has its size already.
            Layers::Plain(experts) => {
                experts_down(cpu, experts, routing, input, output, self.scratch)
            }
        };
        result.map_err(explain)
    }

    pub(super) fn normalize(&mut self, norm: NormId, rows: &mut [f32]) -> Result<()> {
        self.tap_norm(norm, rows);
        Ok(self.model.norm(norm).apply(self.cpu, rows)?)
    }

    pub(super) fn tap_norm(&mut self, norm: NormId, input: &[f32]) {
        if let Some(tap) = &mut self.tap {
            tap.before_norm(norm, input);
        }
    }

    fn tapped(
        &mut self,
        id: ProductId,
        input: &[f32],
        routing: Option<&Routing>,
    ) -> Result<&'a Layers> {
        if let Some(tap) = &mut self.tap {
            tap.before(self.model, id, input, routing)?;
        }
        Ok(self.model.products[id.0].get().expect("a product is loaded before its use"))
    }
}

pub(super) fn overflow() -> Error {
    Error::Input("the model's activations overflowed; its weights or scales are damaged".into())
}

/// Gives a refusal of NaN or infinite activations its likely cause.
pub(crate) fn explain(error: halfbyte::Error) -> Error {
    match error {
        halfbyte::Error::NonFiniteToken { .. } | halfbyte::Error::NonFinite { .. } => overflow(),
        other => other.into(),
    }
}

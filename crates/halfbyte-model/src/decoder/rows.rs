//! The activations of a pass, each with a row per token. Their memory is reused.

use halfbyte::linear::Routing;
use std::ops::{Deref, DerefMut};

/// Values whose memory only grows, so that nothing is cleared between uses.
#[derive(Default)]
pub(super) struct Buffer {
    values: Vec<f32>,
    len: usize,
}

impl Buffer {
    /// Sets the length. Values beyond the old length are arbitrary.
    pub(super) fn sized(&mut self, len: usize) -> &mut [f32] {
        self.values.resize(len.max(self.values.len()), 0.0);
        self.len = len;
        self
    }

    pub(super) fn copy(&mut self, values: &[f32]) {
        self.sized(values.len()).copy_from_slice(values);
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[..self.len]
    }
}

/// What a mixer needs while it works on one sequence.
pub(super) type Temporaries = [Buffer; 4];

#[derive(Default)]
pub(crate) struct Rows {
    /// The residual stream, which still lacks `update`.
    pub(super) stream: Buffer,
    /// A sublayer's normalized input, and then its output.
    pub(super) update: Buffer,
    /// The output of a sublayer's first product.
    pub(super) wide: Buffer,
    /// The input of a mixer's last product, or the output of a shared expert.
    pub(super) mixed: Buffer,
    pub(super) router_logits: Buffer,
    /// `[token][layer][channel]`, for a model that gives each layer an input of its own.
    pub(super) layer_inputs: Buffer,
    pub(super) routing: Routing,
    pub(super) temporaries: Temporaries,
}

pub(super) fn scale(values: &mut [f32], factor: f32) {
    if factor != 1.0 {
        values.iter_mut().for_each(|value| *value *= factor);
    }
}

pub(super) fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

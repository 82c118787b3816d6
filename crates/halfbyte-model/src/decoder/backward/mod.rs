//! The backward pass, which tells calibration how much each error matters to the predictions.
//!
//! It gives no gradients of weights. Memory holds one layer: the stream that enters each is kept
//! in a file, and the layer runs again before its gradients are taken.

mod attention;
mod feed_forward;
mod head;
mod layer;
mod product;
mod recurrent;
mod replay;

pub(crate) use head::Objective;
pub(crate) use replay::Replay;

use crate::Result;
use crate::architecture::{Experts, MatrixRef, ProductId, WeightId};

/// Some tokens at a product, or at one expert's part of it.
pub(crate) struct Observation<'a> {
    pub(crate) product: ProductId,
    pub(crate) expert: Option<usize>,
    pub(crate) matrices: &'a [MatrixRef],
    pub(crate) input: &'a [f32],
    /// At the output of each matrix.
    pub(crate) gradients: &'a [Vec<f32>],
}

/// Hears of gradients. Each product's tokens come in their order.
pub(crate) trait Listener {
    /// A layer begins with the next few windows.
    fn begin(&mut self, _first_token: usize) {}

    fn product(&mut self, _: &Observation) -> Result<()> {
        Ok(())
    }

    /// The input of the routed experts, and the gradient of their sum.
    fn mixture(&mut self, _: &Experts, _input: &[f32], _gradient: &[f32]) -> Result<()> {
        Ok(())
    }

    /// The gradient of each use of a table's `rows`, from the given column on.
    fn table(
        &mut self,
        _: WeightId,
        _rows: &[usize],
        _column: usize,
        _gradients: &[f32],
    ) -> Result<()> {
        Ok(())
    }
}

impl Listener for () {}

/// Some columns of a row-major matrix.
fn columns(matrix: &[f32], width: usize, wanted: std::ops::Range<usize>) -> Vec<f32> {
    Vec::from_iter(matrix.chunks(width).map(|row| &row[wanted.clone()])).concat()
}

/// Matrices of `rows` rows, side by side.
fn join(parts: &[&[f32]], rows: usize) -> Vec<f32> {
    let row = |row: usize| {
        parts.iter().map(move |part| &part[row * (part.len() / rows)..][..part.len() / rows])
    };
    Vec::from_iter((0..rows).flat_map(row)).concat()
}

fn times(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a * b).collect()
}

fn sigmoid(value: f32) -> f32 {
    (1.0 + (-value).exp()).recip()
}

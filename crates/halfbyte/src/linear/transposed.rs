//! The product with a layer's weights untransposed, which is the gradient of the layer's input.
//!
//! It runs in `f32`. A task decodes as many weights at a time as its products keep in the caches.

use super::Linear;
use super::decode::Strip as Decoded;
use super::tiles::TILE_ROWS;
use crate::cpu::dispatch;
use crate::cpu::pool::Patch;
use crate::cpu::simd::{FloatVector, LANES, Simd};
use crate::dense::panels::{PANEL, PANEL_VECTORS, Panels, Region};
use crate::dense::product::{DEPTH, Form, Strip};
use crate::error::check_len;
use crate::{Cpu, Kernels, Result};
use std::ops::Range;

const TASK_COLUMNS: usize = 4 * PANEL;
/// The most tokens that share one decoding of the weights.
const TASK_TOKENS: usize = 6 * PANEL;

impl Linear {
    /// Computes `input · weights` for any number of tokens, without the bias.
    #[doc(hidden)]
    pub fn multiply_transposed(&self, cpu: &Cpu, input: &[f32], output: &mut [f32]) -> Result<()> {
        let tokens = input.len() / self.rows;
        check_len("the input", input.len(), tokens, self.rows)?;
        check_len("the output", output.len(), tokens, self.columns)?;
        let groups = tokens.div_ceil(TASK_TOKENS).max(1);
        let task = (tokens.div_ceil(groups), TASK_COLUMNS);
        cpu.pool.for_each_patch(output, self.columns, task, |patch| {
            self.fill_patch(cpu.kernels(), input, patch);
        });
        Ok(())
    }

    fn fill_patch(&self, kernels: Kernels, input: &[f32], mut patch: Patch<f32>) {
        let (tokens, columns) = (patch.rows(), patch.columns());
        let [mut inputs, mut weights, mut sums] = <[Panels; 3]>::default();
        sums.reshape(tokens.len(), columns.len());
        for top in (0..self.rows).step_by(DEPTH) {
            let terms = top..self.rows.min(top + DEPTH);
            let region = Region {
                start: tokens.start * self.rows + top,
                stride: self.rows,
                rows: tokens.len(),
                columns: terms.len(),
            };
            dispatch!(kernels, |simd| inputs.read_as(simd, input, region, 1.0, false));
            self.decode_panels(kernels, terms, columns.clone(), &mut weights);
            add_product(kernels, &inputs, &weights, top > 0, &mut sums);
        }
        for (row, token) in tokens.enumerate() {
            for (panel, outputs) in patch.row(token).chunks_mut(PANEL).enumerate() {
                for (output, sum) in outputs.iter_mut().zip(sums.panel(panel)[row].as_flattened()) {
                    *output = sum * self.factor;
                }
            }
        }
    }

    /// Decodes a rectangle of the weights that starts at a tile, without the layer's factor.
    fn decode_panels(
        &self,
        kernels: Kernels,
        rows: Range<usize>,
        columns: Range<usize>,
        panels: &mut Panels,
    ) {
        panels.reshape(rows.len(), columns.len());
        let mut decoded = Decoded::new();
        for top in (0..rows.len()).step_by(TILE_ROWS) {
            let tile = (rows.start + top) / TILE_ROWS;
            self.decode_strip(kernels, tile, columns.clone(), &mut decoded);
            dispatch!(kernels, |simd| {
                let squares = decoded.0.as_chunks::<LANES>().0;
                for (left, square) in (0..columns.len()).step_by(LANES).zip(squares) {
                    let mut vectors = [simd.splat(0.0); LANES];
                    for (vector, column) in vectors.iter_mut().zip(square) {
                        *vector = simd.load(column);
                    }
                    panels.set_square(top, left, FloatVector::transpose(vectors));
                }
            });
        }
    }
}

/// Unless it `adds`, it replaces the sums.
fn add_product(kernels: Kernels, inputs: &Panels, weights: &Panels, adds: bool, sums: &mut Panels) {
    let height = sums.height();
    dispatch!(kernels, |simd| {
        for (panel, sums) in sums.all_mut().chunks_mut(height).enumerate() {
            let strip = Strip {
                form: Form::Full,
                a: inputs,
                b: &weights.panel(panel)[..weights.rows],
                terms: 0..weights.rows,
                panel,
                adds,
                vectors: (weights.columns - panel * PANEL).div_ceil(LANES).min(PANEL_VECTORS),
            };
            strip.add(simd, 0..inputs.rows, sums);
        }
    });
}

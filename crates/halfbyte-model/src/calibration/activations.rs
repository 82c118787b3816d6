//! W4A4: the scale of a product's input, and what rounding makes of that input.

use super::inputs::{Inputs, dot};
use crate::Result;
use crate::architecture::{MatrixRef, Product};
use crate::decoder::{Loader, explain};
use halfbyte::Cpu;
use halfbyte::format::{Matrix, Nvfp4};

/// The scales that are tried, over the one that just holds the largest input. None is smaller,
/// since other text may have larger inputs.
const CANDIDATES: [f32; 4] = [1.0, 1.19, 1.41, 1.68];
const SEARCHED_TOKENS: usize = 512;
const CHUNK_TOKENS: usize = 512;

/// Gives `inputs` their scale, if the product computes in W4A4. All experts of a layer share it.
/// The values become the rounded ones, so that the weights can be fitted to those.
pub(super) fn round(loader: Loader, product: &Product, inputs: &mut Inputs) -> Result<()> {
    let rounds = |matrix: &MatrixRef| loader.plan.gets_input_scale(matrix.weight);
    if !product.matrices.iter().any(rounds) {
        return Ok(());
    }
    inputs.scale = Some(choose_scale(loader.cpu, inputs)?);
    let mut encoded =
        product.matrices.iter().filter(|matrix| loader.plan.encoding(matrix.weight).is_some());
    if encoded.all(rounds) { apply_scale(loader.cpu, inputs) } else { Ok(()) }
}

/// Rounds the values, if they have a scale. Their errors count as drift only where the original is
/// followed: a refit for them alone costs more on other text than it gains on the sample's kind.
pub(super) fn apply_scale(cpu: &Cpu, inputs: &mut Inputs) -> Result<()> {
    let (columns, Some(scale)) = (inputs.columns, inputs.scale) else { return Ok(()) };
    let mut drifts = inputs.drift.iter_mut();
    for values in inputs.values.to_mut().chunks_mut(CHUNK_TOKENS * columns) {
        let rounded = rounded(cpu, values, columns, scale)?;
        for ((value, rounded), drift) in values.iter().zip(&rounded).zip(&mut drifts) {
            *drift += value - rounded;
        }
        values.copy_from_slice(&rounded);
    }
    Ok(())
}

pub(super) fn choose_scale(cpu: &Cpu, inputs: &Inputs) -> Result<f32> {
    let all = Matrix::new(&inputs.values[..], inputs.tokens(), inputs.columns)?;
    let largest = all.max_magnitude(cpu).map_err(explain)?;
    if largest == 0.0 {
        return Ok(1.0);
    }
    // An odd stride meets every position of the windows.
    let stride = (inputs.tokens() / SEARCHED_TOKENS) | 1;
    let sample = Vec::from_iter(inputs.values.chunks(inputs.columns).step_by(stride)).concat();
    let mut best = (f64::INFINITY, Nvfp4::global_scale_for(largest));
    for scale in CANDIDATES.map(|factor| Nvfp4::global_scale_for(factor * largest)) {
        let mut errors = rounded(cpu, &sample, inputs.columns, scale)?;
        errors.iter_mut().zip(&sample).for_each(|(rounded, exact)| *rounded -= exact);
        let error = dot(&errors, &errors);
        if error < best.0 {
            best = (error, scale);
        }
    }
    Ok(best.1)
}

fn rounded(cpu: &Cpu, values: &[f32], columns: usize, scale: f32) -> Result<Vec<f32>> {
    let matrix = Matrix::new(values, values.len() / columns, columns)?;
    let encoded = Nvfp4::encode_input(cpu, matrix, scale).map_err(explain)?;
    Ok(halfbyte::format::Packed::Nvfp4(encoded).decode(cpu))
}

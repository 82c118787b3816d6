//! Products of which only the largest outputs matter, such as a head's in greedy decoding.

use super::activations::{Grouping, Scratch};
use super::input::{Batch, Input};
use super::product::{forward_tiles, with_sums};
use super::split::SplitTiles;
use super::tiles::{PerRow, TILE_ROWS};
use super::{Compute, Linear, NibbleKernel, Sums, Weights, forward_stacked};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, Simd, load_partial};
use crate::error::check_len;
use crate::{Cpu, Result};

/// A tile is computed again if this many standard errors would lift it among the largest outputs.
const DEVIATIONS: f32 = 3.0;
/// Below a language model's top logits, their number grows by about this exponent for each nat.
const CROWDING: f32 = 0.8;
/// The share of tiles that a shortlist may be expected to take. Near a quarter, nothing would be saved.
const MOST_EXPECTED: f32 = 0.15;

/// Like [`forward_stacked`] for logits, of which only each token's `top` largest must be exact.
///
/// [Split](Linear::split_q8_0) layers are read in four bits, and the tiles that could hold one of
/// those are computed again in full. A token whose errors would be large is computed in full at
/// once. Either way, its outputs do not depend on the other tokens.
#[doc(hidden)]
pub fn forward_shortlisted(
    cpu: &Cpu,
    layers: &[Linear],
    top: usize,
    input: &[f32],
    output: &mut [f32],
    scratch: &mut Scratch,
) -> Result<()> {
    if top == 0 || layers.iter().any(|layer| layer.split().is_none()) {
        return forward_stacked(cpu, layers, input, output, scratch);
    }
    let tokens = Input::new(layers.iter(), input.into())?.tokens;
    let columns = layers[0].columns;
    let width = layers.iter().map(|layer| layer.rows).sum();
    check_len("the output", output.len(), tokens, width)?;
    let errors = Vec::from_iter(input.chunks(columns).map(|row| standard_errors(layers, row)));
    let suits_shortlist = |errors: &[f32]| {
        let typical = errors.iter().sum::<f32>() / errors.len() as f32;
        let expected = top as f32 * (CROWDING * DEVIATIONS * typical).exp();
        expected < MOST_EXPECTED * (width / TILE_ROWS) as f32
    };
    let (shortlisted, unsuited): (Vec<_>, Vec<_>) =
        (0..tokens).partition(|&token| suits_shortlist(&errors[token]));
    if shortlisted.is_empty() {
        return forward_stacked(cpu, layers, input, output, scratch);
    }

    forward_tiles(cpu, layers, input.into(), output, scratch, multiply_high_nibbles)?;
    let rounded =
        Input::new(layers.iter(), input.into())?.round(cpu, Grouping::Every(1), &[], scratch)?;
    let rows =
        output.chunks_mut(width).enumerate().filter(|(token, _)| shortlisted.contains(token));
    cpu.pool.map(rows, |(token, row)| {
        let batch = rounded.batch(token..token + 1);
        rescore_top(cpu, &batch, candidates(cpu, layers, &errors[token], row), top);
    });
    if !unsuited.is_empty() {
        let rows =
            Vec::from_iter(unsuited.iter().map(|token| &input[token * columns..][..columns]));
        let mut exact = vec![0.0; unsuited.len() * width];
        forward_stacked(cpu, layers, &rows.concat(), &mut exact, scratch)?;
        for (token, row) in unsuited.iter().zip(exact.chunks(width)) {
            output[token * width..][..width].copy_from_slice(row);
        }
    }
    Ok(())
}

impl Linear {
    fn split(&self) -> Option<&SplitTiles> {
        match &self.weights {
            Weights::Split(tiles) if self.compute == Compute::Int8 => Some(tiles),
            _ => None,
        }
    }
}

/// For each layer, the error of a typical output in four bits.
fn standard_errors(layers: &[Linear], input: &[f32]) -> Vec<f32> {
    let powers = SplitTiles::block_powers(input);
    let splits = layers.iter().filter_map(Linear::split);
    splits.map(|tiles| tiles.standard_error(&powers)).collect()
}

/// One token's outputs of a tile.
struct Candidate<'a> {
    layer: &'a Linear,
    tile: usize,
    outputs: &'a mut [f32],
    /// What the largest of them could be in truth.
    reach: f32,
}

fn candidates<'a>(
    cpu: &Cpu,
    layers: &'a [Linear],
    errors: &[f32],
    mut row: &'a mut [f32],
) -> Vec<Candidate<'a>> {
    let mut all = Vec::with_capacity(row.len() / TILE_ROWS + layers.len());
    for (layer, error) in layers.iter().zip(errors) {
        let outputs = row.split_off_mut(..layer.rows).unwrap_or_default();
        let spreads = &layer.split().expect("the layer is split").spreads;
        dispatch!(cpu.kernels(), |simd| {
            for (tile, outputs) in outputs.chunks_mut(TILE_ROWS).enumerate() {
                let values = match <&PerRow<f32>>::try_from(&*outputs) {
                    Ok(whole) => simd.load(whole),
                    Err(_) => load_partial(simd, outputs, f32::MIN),
                };
                let reach = values.largest() + DEVIATIONS * error * spreads[tile];
                all.push(Candidate { layer, tile, outputs, reach });
            }
        });
    }
    all
}

/// The `top` tiles that reach highest set a bar, and then all that reach the bar follow.
fn rescore_top(cpu: &Cpu, batch: &Batch, mut tiles: Vec<Candidate>, top: usize) {
    let rescore = |Candidate { layer, tile, outputs, .. }: &mut Candidate| {
        with_sums(1, |sums| {
            batch.multiply(layer, *tile, sums);
            outputs.copy_from_slice(&sums[0][..outputs.len()]);
        });
    };
    tiles.select_nth_unstable_by(top - 1, |a, b| b.reach.total_cmp(&a.reach));
    let (highest, others) = tiles.split_at_mut(top);
    cpu.pool.map(&mut *highest, rescore);
    let mut exact = Vec::from_iter(highest.iter().flat_map(|tile| tile.outputs.iter().copied()));
    let bar = *exact.select_nth_unstable_by(top - 1, |a, b| b.total_cmp(a)).1;
    cpu.pool.map(others.iter_mut().filter(|tile| tile.reach >= bar), rescore);
}

fn multiply_high_nibbles(batch: &Batch, layer: &Linear, tile: usize, sums: &mut Sums) {
    let weights = layer.split().expect("the layer is split");
    dispatch!(batch.kernels, |simd| {
        sums.fill([0.0; TILE_ROWS]);
        simd.multiply_nibbles(&weights.high, tile, batch.int8, sums);
        layer.finish_tile(simd, tile, 1.0, sums);
    });
}

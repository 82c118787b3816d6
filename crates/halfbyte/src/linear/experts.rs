//! The products of a mixture of experts, in which each expert multiplies only the tokens routed to
//! it. They run on the kernels of dense layers.

use super::activations::{Grouping, Scratch};
use super::input::{Gathered, Input};
use super::product::{task_width, with_sums};
use super::tiles::{PerRow, TILE_ROWS};
use super::{GateUp, Linear, Routing};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, Simd, store_first};
use crate::error::check_len;
use crate::ops::Activation;
use crate::{Cpu, Error, Result};

/// The outputs of a task that gathers its tokens: enough to hide the copy.
const GATHERING_WIDTH: usize = 16 * TILE_ROWS;
/// The outputs of a task that sums over all experts.
const SUMMING_WIDTH: usize = 2 * TILE_ROWS;

/// Sets each row of `hidden` to its expert's gated product with its token of `input`.
#[doc(hidden)]
pub fn experts_up(
    cpu: &Cpu,
    experts: &[GateUp],
    activation: Activation,
    routing: &Routing,
    input: &[f32],
    hidden: &mut [f32],
    scratch: &mut Scratch,
) -> Result<()> {
    let in_use = routing.in_use(experts)?;
    let width = experts[0].width();
    for expert in in_use.clone() {
        check_same_width(width, expert.borrowed().checked_width()?)?;
    }
    let input = Input::new(in_use.flat_map(GateUp::layers), input.into())?;
    if input.tokens != routing.token_count {
        return Err(Error::Shape(format!(
            "the input has {} tokens, but the routing is for {}",
            input.tokens, routing.token_count
        )));
    }
    check_len("the hidden state", hidden.len(), routing.tokens().len(), width)?;
    let longest = routing.batch_edges.array_windows().map(|[start, end]| end - start).max();
    let all = input.wants_runs(cpu, scratch, longest.unwrap_or(0)).then_some(0..input.tokens);
    let input = input.round(cpu, Grouping::Every(1), all.as_slice(), scratch)?;
    let patch_width =
        if routing.token_count == 1 { task_width(input.columns) } else { GATHERING_WIDTH };
    cpu.pool.for_each_band_patch(
        hidden,
        width,
        (&routing.batch_edges, patch_width),
        |batch, patch| {
            let expert = &experts[routing.batch_experts[batch]];
            let mut room = Gathered::default();
            let batch = input.gather(&routing.tokens()[patch.rows()], expert.layers(), &mut room);
            expert.borrowed().fill(activation, &batch, patch);
        },
    );
    Ok(())
}

/// Sets each token of `output` to the weighted sum of its experts' products with their rows of
/// `hidden`. The sum is in the order of the experts, so a token gets the same bits in any batch.
#[doc(hidden)]
pub fn experts_down(
    cpu: &Cpu,
    experts: &[Linear],
    routing: &Routing,
    hidden: &[f32],
    output: &mut [f32],
    scratch: &mut Scratch,
) -> Result<()> {
    let in_use = routing.in_use(experts)?;
    let (width, columns) = experts[0].shape();
    in_use.clone().try_for_each(|expert| check_same_width(width, expert.rows))?;
    let tokens = routing.token_count;
    check_len("the hidden state", hidden.len(), routing.tokens().len(), columns)?;
    check_len("the output", output.len(), tokens, width)?;
    let input = Input::new(in_use, hidden.into())?;
    let batches = routing.batch_edges.array_windows().map(|&[start, end]| start..end);
    let long = Vec::from_iter(batches.filter(|rows| input.wants_runs(cpu, scratch, rows.len())));
    let input = input.round(cpu, Grouping::At(&routing.batch_edges), &long, scratch)?;
    cpu.pool.for_each_patch(output, width, (tokens, SUMMING_WIDTH), |mut patch| {
        let tiles = patch.columns().start / TILE_ROWS..patch.columns().end.div_ceil(TILE_ROWS);
        // `[tile][token]`. The output's own rows are far apart, and would share few cache sets.
        let mut totals: Vec<PerRow<f32>> = vec![[0.0; TILE_ROWS]; tiles.len() * tokens];
        for (&expert, &[start, end]) in
            routing.batch_experts.iter().zip(routing.batch_edges.array_windows())
        {
            let batch = input.batch(start..end);
            let routes = routing.tokens()[start..end].iter().zip(&routing.weights()[start..end]);
            with_sums(end - start, |sums| {
                for (tile, totals) in tiles.clone().zip(totals.chunks_mut(tokens)) {
                    batch.multiply(&experts[expert], tile, sums);
                    dispatch!(cpu.kernels(), |simd| {
                        for ((&token, &weight), sums) in routes.clone().zip(&*sums) {
                            let total = &mut totals[token as usize];
                            let weight = simd.splat(weight);
                            *total = simd.load(sums).mul_add(weight, simd.load(total)).to_array();
                        }
                    });
                }
            });
        }
        dispatch!(cpu.kernels(), |simd| {
            for token in 0..tokens {
                for (tile, target) in patch.row(token).chunks_mut(TILE_ROWS).enumerate() {
                    store_first(simd.load(&totals[tile * tokens + token]), target);
                }
            }
        });
    });
    Ok(())
}

fn check_same_width(first: usize, other: usize) -> Result<()> {
    if first == other {
        return Ok(());
    }
    Err(Error::Shape(format!("experts with {first} and {other} outputs cannot share a layer")))
}

//! MLPs and mixtures of experts.

use super::product::{Forward, explain};
use super::rows::{Rows, add, scale};
use crate::Result;
use crate::architecture::{Experts, FeedForward, Mlp, NormId, SharedExpert};

/// Replaces `rows.update` with the sublayer's output.
pub(super) fn apply(
    forward: &mut Forward,
    feed_forward: &FeedForward,
    rows: &mut Rows,
) -> Result<()> {
    match feed_forward {
        FeedForward::Dense(mlp) => {
            forward.multiply(mlp.up, &rows.update, &mut rows.wide)?;
            forward.multiply(mlp.down, &rows.wide, &mut rows.update)
        }
        FeedForward::Experts(experts) => mixture(forward, experts, rows),
    }
}

fn mixture(forward: &mut Forward, experts: &Experts, rows: &mut Rows) -> Result<()> {
    let model = forward.model;
    match experts.shared {
        None => {
            route(forward, experts, rows)?;
            return run_routed(forward, experts.mlp, rows);
        }
        Some(SharedExpert::Gated { mlp, gate }) => {
            run_shared(forward, mlp, rows)?;
            forward.multiply(gate, &rows.update, &mut rows.router_logits)?;
            for (row, logit) in rows.mixed.chunks_mut(model.spec.hidden).zip(&*rows.router_logits) {
                scale(row, (1.0 + (-logit).exp()).recip());
            }
            route(forward, experts, rows)?;
            run_routed(forward, experts.mlp, rows)?;
        }
        Some(SharedExpert::Normalized {
            mlp,
            after_mlp,
            before_router,
            before_experts,
            after_experts,
        }) => {
            run_shared(forward, mlp, rows)?;
            forward.normalize(after_mlp, &mut rows.mixed)?;
            normalize_stream(forward, before_router, rows)?;
            route(forward, experts, rows)?;
            normalize_stream(forward, before_experts, rows)?;
            run_routed(forward, experts.mlp, rows)?;
            forward.normalize(after_experts, &mut rows.update)?;
        }
    }
    add(&mut rows.update, &rows.mixed);
    Ok(())
}

fn normalize_stream(forward: &mut Forward, norm: NormId, rows: &mut Rows) -> Result<()> {
    rows.update.copy(&rows.stream);
    forward.normalize(norm, &mut rows.update)
}

/// Leaves its output in `rows.mixed`.
fn run_shared(forward: &mut Forward, mlp: Mlp, rows: &mut Rows) -> Result<()> {
    forward.multiply(mlp.up, &rows.update, &mut rows.wide)?;
    forward.multiply(mlp.down, &rows.wide, &mut rows.mixed)
}

fn route(forward: &mut Forward, experts: &Experts, rows: &mut Rows) -> Result<()> {
    let model = forward.model;
    forward.multiply(experts.router, &rows.update, &mut rows.router_logits)?;
    let count = model.spec.products[experts.router.0].outputs;
    let scales = experts.scales.map(|id| &model.vectors[&id][..]);
    rows.routing
        .fill(&rows.router_logits, count, experts.top_k, experts.renormalize, scales)
        .map_err(explain)
}

fn run_routed(forward: &mut Forward, mlp: Mlp, rows: &mut Rows) -> Result<()> {
    forward.multiply_routed(mlp.up, &rows.routing, &rows.update, &mut rows.wide)?;
    forward.multiply_routed(mlp.down, &rows.routing, &rows.wide, &mut rows.update)
}

//! Gradients through MLPs and mixtures of experts.

use super::layer::Backward;
use super::sigmoid;
use crate::Result;
use crate::architecture::{Experts, FeedForward, Mlp, SharedExpert};
use crate::decoder::rows::{add, scale};
use halfbyte::ops::softmax;

impl Backward<'_> {
    /// From the gradient of the sublayer's output to that of its normalized input. What reads the
    /// stream itself adds to `stream`.
    pub(super) fn feed_forward(
        &mut self,
        feed_forward: &FeedForward,
        mut gradient: Vec<f32>,
        stream: &mut [f32],
    ) -> Result<Vec<f32>> {
        let experts = match feed_forward {
            FeedForward::Dense(mlp) => return self.mlp(*mlp, gradient),
            FeedForward::Experts(experts) => experts,
        };
        if let Some(SharedExpert::Normalized {
            mlp,
            after_mlp,
            before_router,
            before_experts,
            after_experts,
        }) = experts.shared
        {
            let [of_experts, of_router] =
                self.routed(experts, &self.norm(after_experts, gradient.clone())?)?;
            add(stream, &self.norm(before_experts, of_experts)?);
            add(stream, &self.norm(before_router, of_router)?);
            return self.mlp(mlp, self.norm(after_mlp, gradient)?);
        }
        let [mut input, of_router] = self.routed(experts, &gradient)?;
        add(&mut input, &of_router);
        if let Some(SharedExpert::Gated { mlp, gate }) = experts.shared {
            let hidden = self.model.spec.hidden;
            let outputs = self.outputs(mlp.down)?;
            let mut logits = self.outputs(gate)?;
            let rows = gradient.chunks_mut(hidden).zip(outputs.chunks(hidden));
            for (logit, (gradient, output)) in logits.iter_mut().zip(rows) {
                let share = sigmoid(*logit);
                *logit = dot(gradient, output) * share * (1.0 - share);
                scale(gradient, share);
            }
            add(&mut input, &self.product(gate, logits)?);
            add(&mut input, &self.mlp(mlp, gradient)?);
        }
        Ok(input)
    }

    fn mlp(&mut self, mlp: Mlp, gradient: Vec<f32>) -> Result<Vec<f32>> {
        let hidden = self.product(mlp.down, gradient)?;
        self.product(mlp.up, hidden)
    }

    /// The gradients of the experts' input and of the router's.
    fn routed(&mut self, experts: &Experts, gradient: &[f32]) -> Result<[Vec<f32>; 2]> {
        let (spec, recording, Mlp { up, down }) = (&*self.model.spec, self.recording, experts.mlp);
        let routing = &recording.routing;
        let width = spec.hidden;
        let count = spec.products[up.0].experts;
        let input = &recording.products[&up.0];
        let inner = spec.products[up.0].outputs;
        self.listener.mixture(experts, input, gradient)?;
        let mut of_input = vec![0.0; input.len()];
        // For each token and chosen expert, the gradient of the logarithm of its weight.
        let mut of_weights = vec![None; input.len() / width * count];
        for expert in (0..count).filter(|&expert| !routing.rows(expert).is_empty()) {
            let rows = routing.rows(expert);
            let tokens = routing.tokens()[rows.clone()].iter().map(|&token| token as usize);
            let gather = |all: &[f32]| {
                Vec::from_iter(tokens.clone().map(|token| &all[token * width..][..width])).concat()
            };
            let hidden = &recording.products[&down.0][rows.start * inner..rows.end * inner];
            let outputs = self.multiply(&self.linears(down, Some(expert)), hidden)?;
            let mut of_output = gather(gradient);
            let pairs = of_output.chunks_mut(width).zip(outputs.chunks(width));
            for ((token, &weight), (slopes, output)) in
                tokens.clone().zip(&routing.weights()[rows]).zip(pairs)
            {
                scale(slopes, weight);
                of_weights[token * count + expert] = Some(dot(slopes, output));
            }
            let of_hidden = self.matrices(down, Some(expert), hidden, of_output)?;
            let of_routed = self.matrices(up, Some(expert), &gather(input), of_hidden)?;
            for (token, of_routed) in tokens.zip(of_routed.chunks(width)) {
                add(&mut of_input[token * width..], of_routed);
            }
        }
        Ok([of_input, self.router(experts, &of_weights)?])
    }

    fn router(&mut self, experts: &Experts, of_weights: &[Option<f32>]) -> Result<Vec<f32>> {
        let count = self.model.spec.products[experts.router.0].outputs;
        let mut values = self.outputs(experts.router)?;
        for (logit, slope) in values.iter_mut().zip(of_weights) {
            if experts.renormalize && slope.is_none() {
                *logit = f32::NEG_INFINITY;
            }
        }
        softmax(self.cpu, &mut values, count)?;
        for (shares, slopes) in values.chunks_mut(count).zip(of_weights.chunks(count)) {
            let total: f32 = slopes.iter().flatten().sum();
            for (share, slope) in shares.iter_mut().zip(slopes) {
                *share = slope.unwrap_or(0.0) - *share * total;
            }
        }
        self.product(experts.router, values)
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

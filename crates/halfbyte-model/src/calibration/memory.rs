//! What calibration holds at once.

use crate::architecture::{Epilogue, FeedForward, Mixer, Product, Spec};

/// A 4-bit cache's bytes for a value, over a window whose first and latest tokens are in 16 bits.
const CACHE_BYTES: f64 = 0.9;
/// With fewer sequences, writing would mostly wait for the weights.
const FEWEST_SEQUENCES: usize = 8;

/// The sample's activations in one layer, and the widest Hessian with its factor.
pub(crate) fn layer_bytes(spec: &Spec, tokens: usize) -> f64 {
    let widest =
        |size: &dyn Fn(&Product) -> f64| spec.products.iter().map(size).fold(0.0, f64::max);
    let outputs = widest(&|product| match product.epilogue {
        Epilogue::None => product.outputs as f64,
        _ => product.outputs as f64 * rows_per_token(spec, product),
    });
    let hessian = widest(&|product| (product.inputs as f64).powi(2));
    4.0 * (tokens as f64 * (4.0 * spec.hidden as f64 + outputs) + 2.0 * hessian)
}

pub(crate) fn rows_per_token(spec: &Spec, product: &Product) -> f64 {
    let top_k = spec.layers.iter().find_map(|layer| match &layer.feed_forward {
        FeedForward::Experts(experts) if product.experts > 1 => Some(experts.top_k),
        FeedForward::Experts(_) | FeedForward::Dense(_) => None,
    });
    top_k.unwrap_or(1) as f64
}

/// How many of `count` windows are written together. Their caches and states span all layers, so
/// a deep model takes fewer, and stays within half of what one layer will need.
pub(super) fn sequences_at_once(spec: &Spec, count: usize, window_len: usize) -> usize {
    let fitting = layer_bytes(spec, count * window_len) / 2.0 / sequence_bytes(spec, window_len);
    count.div_ceil(count.div_ceil((fitting as usize).max(FEWEST_SEQUENCES)))
}

fn sequence_bytes(spec: &Spec, window_len: usize) -> f64 {
    let bytes =
        spec.layers.iter().map(|layer| match (&layer.mixer, layer.mixer.cached_attention()) {
            (_, Some(attention)) => {
                CACHE_BYTES * (2 * attention.heads.keys * attention.heads.size * window_len) as f64
            }
            (Mixer::DeltaNet(mixer), _) => 4.0 * mixer.rule.state_len() as f64,
            _ => 0.0,
        });
    bytes.sum()
}

//! The memory that running or training a model would take, calculated from its shapes.

use super::Inspection;
use crate::architecture::{Spec, layer_types};
use crate::settings::Settings;
use crate::{Result, Source};
use halfbyte::kv;
use halfbyte::optim::{AdamW, Avalanche, Method, Muon, Shape};
use std::collections::BTreeSet;

const MAX_COUNT: usize = 1 << 16;

/// Sizes in bytes. Activations and gradients are not counted.
///
/// ```
/// # use halfbyte_model::{MemoryNeeds, inspect};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/halfbyte-v1-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// let needs: MemoryNeeds = inspect(&cpu, &source, None)?.memory(&source, 8, 1)?;
/// assert!(needs.cache.iter().any(|&(bits, _)| bits == 4));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryNeeds {
    /// The weights as they are stored.
    pub weights: u64,
    /// The key-value cache at each number of bits.
    pub cache: Vec<(u32, u64)>,
    /// The state of a known family's recurrent layers, which does not grow with the context.
    pub recurrent_state: u64,
    /// Each optimizer's state, for training every parameter.
    pub optimizers: Vec<(&'static str, u64)>,
}

impl Inspection {
    /// For `batch` sequences of `context` tokens of the model that was inspected.
    pub fn memory(&self, source: &Source, context: usize, batch: usize) -> Result<MemoryNeeds> {
        let (caches, state_len) = sequence_state(&source.config, batch)?;
        let cache = |bits: u32| {
            let mut options = kv::Options::new(bits, bits);
            let mut total = 0u64;
            for &(shape, window) in &caches {
                options.window = window;
                total = total.saturating_add(kv::estimate(shape, &options, context)?.bytes as u64);
            }
            Ok((bits, total))
        };
        let (adamw, avalanche) =
            (Method::from(AdamW::default()), Method::from(Avalanche::default()));
        let muon = |bits| {
            let mut muon = Muon::default();
            muon.momentum_bits = bits;
            Method::from(muon)
        };
        Ok(MemoryNeeds {
            weights: self.quantized.iter().chain(&self.unquantized).map(|group| group.bytes).sum(),
            cache: [16, 8, 4].into_iter().map(cache).collect::<Result<_>>()?,
            recurrent_state: ((state_len * size_of::<f32>()) as u64).saturating_mul(batch as u64),
            optimizers: vec![
                ("adamw", self.state_bytes(&adamw, &adamw)?),
                ("muon", self.state_bytes(&muon(32), &adamw)?),
                ("muon_4bit", self.state_bytes(&muon(4), &avalanche)?),
                ("avalanche", self.state_bytes(&avalanche, &avalanche)?),
            ],
        })
    }

    fn state_bytes(&self, hidden: &Method, rest: &Method) -> Result<u64> {
        let bytes = |(sides, kind): &(Vec<usize>, &str)| {
            let (method, shape) = match sides[..] {
                [count, rows, columns] => (hidden, Shape::Matrices { count, rows, columns }),
                [rows, ref inner @ ..] if !inner.is_empty() => {
                    let is_outer = ["embedding", "head"].contains(kind);
                    (
                        if is_outer { rest } else { hidden },
                        Shape::matrix(rows, inner.iter().product()),
                    )
                }
                _ => (rest, Shape::Vector(sides.iter().product())),
            };
            Ok(method.state_sizes(shape)?.bytes() as u64)
        };
        self.parameters.iter().filter(|(sides, _)| !sides.contains(&0)).map(bytes).sum()
    }
}

/// A layer's cache, and its window.
type Cache = (kv::Shape, Option<usize>);

/// The caches, and the numbers in a sequence's recurrent state.
fn sequence_state(config: &Settings, batch: usize) -> Result<(Vec<Cache>, usize)> {
    if let Ok(spec) = Spec::new(config, &BTreeSet::new()) {
        let mixers = || spec.layers.iter().map(|layer| &layer.mixer);
        let attention = mixers().filter_map(|mixer| mixer.cached_attention());
        let caches = attention.map(|attention| (attention.cache_shape(batch), attention.window));
        return Ok((caches.collect(), mixers().map(|mixer| spec.state_len(mixer)).sum()));
    }
    let config = config.section("text_config")?.unwrap_or_else(|| config.clone());
    let query_heads = config.count("num_attention_heads", None, MAX_COUNT)?;
    let usual_size = config.count("hidden_size", None, usize::MAX)? / query_heads;
    let heads = config.count("num_key_value_heads", Some(query_heads), MAX_COUNT)?;
    let head_size = config.count("head_dim", Some(usual_size), MAX_COUNT)?;
    let layers = config.count("num_hidden_layers", None, MAX_COUNT)?;
    let shape = kv::Shape { batch, heads, head_size };
    let is_windowed = config.get("use_sliding_window")? != Some(false);
    let window = config.get("sliding_window")?.filter(|&window| is_windowed && window > 0);
    let chunk = config.get("attention_chunk_size")?;
    let caches = layer_types(&config, layers)?.into_iter().filter_map(|kind| match kind.as_str() {
        "linear_attention" | "mamba" | "conv" | "moe" | "mlp" => None,
        "sliding_attention" | "hybrid_sliding" => Some((shape, window)),
        "chunked_attention" => Some((shape, chunk)),
        _ => Some((shape, None)),
    });
    Ok((caches.collect(), 0))
}

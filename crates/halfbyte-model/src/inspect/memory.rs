//! The memory that running or training a model would take, calculated from its shapes.

use super::Inspection;
use crate::decoder::{Behaviour, Dimensions};
use crate::settings::Settings;
use crate::{Result, Source};
use halfbyte::kv;
use halfbyte::optim::{AdamW, Avalanche, Method, Muon, Shape};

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
    /// Each optimizer's state, for training every parameter.
    pub optimizers: Vec<(&'static str, u64)>,
}

impl Inspection {
    /// For `batch` sequences of `context` tokens of the model that was inspected.
    pub fn memory(&self, source: &Source, context: usize, batch: usize) -> Result<MemoryNeeds> {
        let (heads, head_size, windows) = attention(&source.config)?;
        let cache = |bits: u32| {
            let (mut options, mut total) = (kv::Options::new(bits, bits), 0u64);
            for &window in &windows {
                options.window = window;
                let layer = kv::estimate(kv::Shape { batch, heads, head_size }, &options, context)?;
                total = total.saturating_add(layer.bytes as u64);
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

/// The key heads, their size, and each layer's window. Only the decoder's windows are known.
fn attention(config: &Settings) -> Result<(usize, usize, Vec<Option<usize>>)> {
    if let Ok(sizes) = Dimensions::from_config(config) {
        let known =
            Behaviour::from_config(config, &sizes).map(|own| own.attention).unwrap_or_default();
        let windows = (0..sizes.layers).map(|layer| known.get(layer).and_then(|own| own.window));
        return Ok((sizes.kv_heads, sizes.head_size, windows.collect()));
    }
    let config = config.section("text_config")?.unwrap_or_else(|| config.clone());
    let heads = config.count("num_attention_heads", None, MAX_COUNT)?;
    let head_size = config.count("hidden_size", None, usize::MAX)? / heads;
    Ok((
        config.count("num_key_value_heads", Some(heads), MAX_COUNT)?,
        config.count("head_dim", Some(head_size), MAX_COUNT)?,
        vec![None; config.count("num_hidden_layers", None, MAX_COUNT)?],
    ))
}

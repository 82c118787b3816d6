//! What a cache takes, counted or predicted.

use super::codec::Codec;
use super::exact::Exact;
use super::{Options, PAGE_TOKENS, SIDES, SINK_TOKENS, Shape, freed_pages, sealed_pages};
use crate::{Error, Result};
use std::iter::Sum;

/// A cache's size beside that of plain half precision.
///
/// ```
/// # use halfbyte::kv::{Memory, Options, Shape, estimate};
/// let shape = Shape { batch: 1, heads: 8, head_size: 128 };
/// let memory: Memory = estimate(shape, &Options::new(8, 8), 4096)?;
/// assert_eq!(memory.ratio(), memory.fp16_bytes as f64 / memory.bytes as f64);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// Codes, ranges and 16-bit tokens. A page that sequences share counts once.
    pub bytes: usize,
    /// Two bytes for each value of each token, or of each token in the window.
    pub fp16_bytes: usize,
}

impl Memory {
    pub(super) fn new(bytes: usize, shape: Shape, tokens: usize, window: Option<usize>) -> Self {
        let tokens = tokens.min(window.unwrap_or(tokens));
        Self { bytes, fp16_bytes: 2 * 2 * shape.batch * tokens * shape.token_len() }
    }

    /// How many times smaller than half precision the cache is.
    pub fn ratio(self) -> f64 {
        if self.bytes == 0 { 1.0 } else { self.fp16_bytes as f64 / self.bytes as f64 }
    }
}

impl Sum for Memory {
    fn sum<I: Iterator<Item = Self>>(layers: I) -> Self {
        layers.fold(Self::default(), |total, layer| Self {
            bytes: total.bytes + layer.bytes,
            fp16_bytes: total.fp16_bytes + layer.fp16_bytes,
        })
    }
}

/// Exactly what [`LayerCache::memory`](super::LayerCache::memory) reports once `tokens` have been
/// appended, if the keys keep the width in `options`. With a window, padding can delay the
/// release of the first 16 tokens.
///
/// ```
/// # use halfbyte::kv::{Options, Shape, estimate};
/// let shape = Shape { batch: 1, heads: 8, head_size: 128 };
/// assert!(estimate(shape, &Options::new(4, 4), 32_768)?.ratio() > 3.5);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn estimate(shape: Shape, options: &Options, tokens: usize) -> Result<Memory> {
    options.check(shape)?;
    options.check_capacity(tokens)?;
    let ceiling = tokens.checked_add(2 * PAGE_TOKENS).and_then(|tokens| {
        [4, shape.batch, shape.heads, shape.channels()]
            .into_iter()
            .try_fold(tokens, usize::checked_mul)
    });
    if ceiling.is_none() {
        return Err(Error::Shape(format!("a cache of {tokens} tokens is beyond any memory")));
    }
    let freed = freed_pages(tokens, options.window);
    let sealed = sealed_pages(tokens);
    let exact_from = |page: usize| Exact::bytes_for(shape, tokens - page * PAGE_TOKENS);
    let has_sinks = options.keys.bits.min(options.values.bits) < 16 && sealed > 0 && freed == 0;
    let mut bytes = if has_sinks { 2 * Exact::bytes_for(shape, SINK_TOKENS) } else { 0 };
    for (side, scheme) in SIDES.into_iter().zip([&options.keys, &options.values]) {
        bytes += match Codec::new(side, shape, scheme) {
            Some(codec) => (sealed - freed) * codec.page_bytes() + exact_from(sealed),
            None => exact_from(freed),
        };
    }
    Ok(Memory::new(shape.batch * bytes, shape, tokens, options.window))
}

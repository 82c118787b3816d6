//! A paged key-value cache in 4, 8 or 16 bits, and attention on its packed pages.
//!
//! After KIVI (<https://arxiv.org/abs/2402.02750>), StreamingLLM
//! (<https://arxiv.org/abs/2309.17453>) and QuaRot (<https://arxiv.org/abs/2404.00456>).
//!
//! Tokens arrive in 16 bits. A page of 64 is packed, or *sealed*, once 32 more tokens follow it,
//! and the first 16 tokens of a sequence keep their 16-bit copy for good. A query sees each page as
//! it would during generation, however many tokens were appended together.
//!
//! ```
//! use halfbyte::Cpu;
//! use halfbyte::kv::{Attention, LayerCache, Options, Shape};
//!
//! let cpu = Cpu::from_env(None)?;
//! let shape = Shape { batch: 1, heads: 2, head_size: 64 };
//! let mut cache = LayerCache::new(shape, &Options::new(4, 4))?;
//! cache.append(&cpu, &vec![0.5; 4095 * 128], &vec![2.0; 4095 * 128])?;
//!
//! let mut output = [0.0; 4 * 64];
//! let view = cache.append(&cpu, &[0.5; 128], &[2.0; 128])?;
//! view.attend(&cpu, &Attention::new(4, 0.125), &[1.0; 4 * 64], &mut output)?;
//! assert!((output[0] - 2.0).abs() < 1e-4);
//! assert!(cache.memory().ratio() > 3.2);
//! # Ok::<(), halfbyte::Error>(())
//! ```

mod attention;
mod cache;
mod codec;
mod exact;
mod integer;
mod memory;
mod microkernel;
mod options;
mod packed;
mod product;
mod quantizer;
mod rotation;
mod sequence;
mod softmax;
mod view;
mod visibility;
mod widening;

pub use attention::{Attention, invariant_run};
pub use cache::LayerCache;
pub use memory::{Memory, estimate};
pub use options::{Options, Per, Scales, Scheme, Shape};
pub use quantizer::Quantized;
pub use view::View;

const PAGE_TOKENS: usize = 64;
/// The tokens that must follow a page before it is sealed. Recent tokens draw the most attention.
const RECENT_TOKENS: usize = 32;
/// The first tokens of a sequence, which stay in 16 bits: most heads park their attention there.
const SINK_TOKENS: usize = 16;

/// The pages that are sealed in a cache of `len` tokens, and so for the query at position `len`.
fn sealed_pages(len: usize) -> usize {
    len.saturating_sub(RECENT_TOKENS) / PAGE_TOKENS
}

/// The first position that the query at `position` sees.
fn window_start(position: usize, window: Option<usize>) -> usize {
    (position + 1).saturating_sub(window.unwrap_or(usize::MAX))
}

/// The pages that a cache of `len` tokens has freed. The margin lets a short crop always succeed.
fn freed_pages(len: usize, window: Option<usize>) -> usize {
    window_start(len.saturating_sub(RECENT_TOKENS), window) / PAGE_TOKENS
}

/// Either half of the cache. It indexes arrays of two.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Side {
    Keys,
    Values,
}

const SIDES: [Side; 2] = [Side::Keys, Side::Values];

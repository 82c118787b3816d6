//! A paged key-value cache in 16 bits, and attention on its pages.

mod attention;

pub use attention::Attention;

use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Simd, load_partial};
use crate::error::{check_len, count_rows};
use crate::{Cpu, Error, Result};
use half::f16;

const PAGE_TOKENS: usize = 64;

/// One head's keys and values for [`PAGE_TOKENS`] positions. Both are laid out as the right-hand
/// side of their product, so attention never sums across lanes.
#[derive(Debug, Clone)]
struct Page {
    /// `[channel][token]`
    keys: Vec<f16>,
    /// `[token][channel]`, with rows padded to a multiple of [`LANES`].
    values: Vec<f16>,
}

/// The keys and values of one attention layer. Memory grows a page of 64 tokens at a time.
#[derive(Debug, Clone)]
pub struct LayerCache {
    /// `[head][page]`
    heads: Vec<Vec<Page>>,
    head_size: usize,
    len: usize,
}

impl LayerCache {
    /// An empty cache for `heads` key-value heads.
    pub fn new(heads: usize, head_size: usize) -> Result<Self> {
        const LIMIT: usize = 1 << 16;
        if !(1..=LIMIT).contains(&heads) || !(1..=LIMIT).contains(&head_size) {
            return Err(Error::Shape(format!(
                "a cache cannot have {heads} heads of size {head_size}; both must be from 1 to {LIMIT}"
            )));
        }
        Ok(Self { heads: vec![Vec::new(); heads], head_size, len: 0 })
    }

    /// The number of tokens held.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token is held.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes that the pages occupy.
    pub fn bytes(&self) -> usize {
        let page_bytes = |page: &Page| size_of_val(&*page.keys) + size_of_val(&*page.values);
        self.heads.iter().flatten().map(page_bytes).sum()
    }

    /// Forgets every token from position `len` on.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        for pages in &mut self.heads {
            pages.truncate(self.len.div_ceil(PAGE_TOKENS));
        }
    }

    /// Appends tokens given as `[token][head][channel]`. Values beyond `f16`'s range saturate.
    pub fn append(&mut self, cpu: &Cpu, keys: &[f32], values: &[f32]) -> Result<()> {
        let (start, size, padded) = (self.len, self.head_size, self.padded_head_size());
        let width = self.heads.len() * size;
        let tokens = count_rows("keys", keys.len(), width)?;
        check_len("values", values.len(), tokens, width)?;
        self.len += tokens;
        cpu.pool.for_each_chunk(&mut self.heads, 1, |head, pages| {
            let pages = &mut pages[0];
            pages.resize_with((start + tokens).div_ceil(PAGE_TOKENS), || Page {
                keys: bytemuck::zeroed_vec(size * PAGE_TOKENS),
                values: bytemuck::zeroed_vec(PAGE_TOKENS * padded),
            });
            dispatch!(cpu.kernels(), |simd| {
                for (token, position) in (start..start + tokens).enumerate() {
                    let (page, slot) = (&mut pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
                    let source = token * width + head * size;
                    narrow(simd, &keys[source..][..size], &mut page.keys[slot..], PAGE_TOKENS);
                    narrow(simd, &values[source..][..size], &mut page.values[slot * padded..], 1);
                }
            });
        });
        Ok(())
    }

    fn padded_head_size(&self) -> usize {
        self.head_size.next_multiple_of(LANES)
    }
}

/// Writes `source` to every `stride`-th place of `target`.
#[inline(always)]
fn narrow<S: Simd>(simd: S, source: &[f32], target: &mut [f16], stride: usize) {
    let (lowest, highest) =
        (simd.splat(f16::MIN.to_f32_const()), simd.splat(f16::MAX.to_f32_const()));
    let (body, tail) = source.as_chunks();
    for (source, target) in body.iter().zip(target.chunks_mut(LANES * stride)) {
        let narrowed = highest.min(lowest.max(simd.load(source))).to_f16();
        for (lane, value) in narrowed.into_iter().enumerate() {
            target[lane * stride] = value;
        }
    }
    if !tail.is_empty() {
        let narrowed = highest.min(lowest.max(load_partial(simd, tail, 0.0))).to_f16();
        for (channel, value) in (body.len() * LANES..source.len()).zip(narrowed) {
            target[channel * stride] = value;
        }
    }
}

//! The pages of one sequence. Every buffer is shared on cloning and copied on writing.

use super::exact::Exact;
use super::packed::Packed;
use super::product::Head;
use super::{PAGE_TOKENS, SINK_TOKENS, Shape, Side};
use crate::Kernels;
use crate::cpu::simd::Simd;
use std::ops::Range;
use std::sync::Arc;

/// One side of a page. It has both forms only while queries in the page still need 16 bits.
#[derive(Debug, Clone, Default)]
pub(super) struct Part {
    pub(super) exact: Option<Arc<Exact>>,
    pub(super) packed: Option<Arc<Packed>>,
}

impl Part {
    /// Asks for what [`head`](Self::head) reads, so that the misses of many pages overlap.
    #[inline(always)]
    pub(super) fn prefetch(&self, simd: impl Simd) {
        let exact = self.exact.as_ref().map(|exact| Arc::as_ptr(exact).addr());
        if let Some(address) =
            self.packed.as_ref().map(|packed| Arc::as_ptr(packed).addr()).or(exact)
        {
            simd.prefetch(address);
            simd.prefetch(address + 63);
        }
    }

    #[inline(always)]
    pub(super) fn head(&self, head: usize, is_sealed: bool) -> Head<'_> {
        match (&self.exact, &self.packed) {
            (Some(exact), packed) if !is_sealed || packed.is_none() => Head::Exact(exact, head),
            (_, packed) => Head::Packed(packed.as_ref().expect("a part has one form").head(head)),
        }
    }
}

/// One side of a sequence.
#[derive(Debug, Clone, Default)]
pub(super) struct Track {
    /// From the first page that has not been freed.
    pub(super) parts: Vec<Part>,
    /// The tokens at [`Sequence::sink_positions`], once any page is sealed.
    pub(super) sinks: Option<Arc<Exact>>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Sequence {
    pub(super) tracks: [Track; 2],
    /// The leading positions that hold no token.
    pub(super) padding: usize,
}

impl Sequence {
    pub(super) fn sink_positions(&self) -> Range<usize> {
        self.padding..self.padding + SINK_TOKENS
    }

    /// The address and the size of every buffer.
    pub(super) fn buffers(&self) -> impl Iterator<Item = (usize, usize)> {
        let parts = self.tracks.iter().flat_map(|track| &track.parts);
        let sinks = self.tracks.iter().flat_map(|track| &track.sinks);
        let exact = parts.clone().flat_map(|part| &part.exact).chain(sinks);
        let packed = parts.flat_map(|part| &part.packed);
        (exact.map(|exact| (Arc::as_ptr(exact).addr(), exact.bytes())))
            .chain(packed.map(|packed| (Arc::as_ptr(packed).addr(), packed.bytes())))
    }
}

/// Tokens that go into one 16-bit buffer, which is made or grown to hold them.
pub(super) struct Write<'a> {
    pub(super) target: &'a mut Option<Arc<Exact>>,
    pub(super) side: Side,
    pub(super) first_slot: usize,
    /// `[token][head][channel]`
    pub(super) tokens: &'a [f32],
}

impl Write<'_> {
    pub(super) fn run(self, kernels: Kernels, shape: Shape) {
        let end = self.first_slot + self.tokens.len() / shape.token_len();
        let exact = self.target.get_or_insert_with(|| Arc::new(Exact::new(self.side, shape, end)));
        if exact.tokens() < end {
            *exact = Arc::new(exact.resized(end));
        }
        Arc::make_mut(exact).write(kernels, self.first_slot, self.tokens);
    }
}

pub(super) fn page_positions(page: usize) -> Range<usize> {
    page * PAGE_TOKENS..(page + 1) * PAGE_TOKENS
}

/// The pages that hold any of `positions`.
pub(super) fn pages_of(positions: &Range<usize>) -> Range<usize> {
    let first = positions.start / PAGE_TOKENS;
    first..if positions.is_empty() { first } else { positions.end.div_ceil(PAGE_TOKENS) }
}

/// The positions in both ranges. An empty result still starts within `b`.
pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.clamp(b.start, b.end)..a.end.max(a.start).clamp(b.start, b.end)
}

/// The values of `positions` in a slice of tokens that starts at position `origin`.
pub(super) fn values_of(positions: &Range<usize>, origin: usize, shape: Shape) -> Range<usize> {
    (positions.start - origin) * shape.token_len()..(positions.end - origin) * shape.token_len()
}

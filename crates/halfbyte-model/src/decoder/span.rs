//! One sequence's share of a pass.

use super::rows::{Buffer, Temporaries};
use super::{Logits, Sequence};
use crate::Result;
use crate::architecture::Spec;
use halfbyte::Cpu;
use halfbyte::kv::View;
use std::ops::Range;

/// Tokens that extend a sequence.
pub(crate) struct Span<'a> {
    pub(crate) sequence: &'a mut Sequence,
    pub(super) tokens: &'a [u32],
    /// How many of the last tokens need logits.
    pub(super) wanted: usize,
    pub(super) exact: Logits,
    /// How many of the last tokens enter the current layer.
    pub(super) rows: usize,
    /// How many of those go on beyond its mixer.
    pub(super) kept: usize,
    /// For each of the model's RoPEs, the cosines and sines of all tokens.
    angles: Vec<Vec<f32>>,
    /// The caches that later layers read.
    pub(super) shared: Vec<SharedView>,
}

/// A layer's cache just after it took a run of tokens.
pub(super) struct SharedView {
    pub(super) layer: usize,
    pub(super) tokens: usize,
    pub(super) view: View,
}

impl<'a> Span<'a> {
    pub(super) fn new(
        spec: &Spec,
        sequence: &'a mut Sequence,
        tokens: &'a [u32],
        wanted: usize,
        exact: Logits,
    ) -> Self {
        let positions = sequence.len()..sequence.len() + tokens.len();
        let angles = spec.ropes.iter().map(|rope| rope.angles(positions.clone(), sequence.is_long));
        let angles = angles.collect();
        let rows = tokens.len();
        Self { sequence, tokens, wanted, exact, rows, kept: rows, angles, shared: vec![] }
    }

    /// Each window in its sequence, with an output for every token.
    pub(crate) fn whole(
        spec: &Spec,
        sequences: &'a mut [Sequence],
        windows: &'a [Vec<u32>],
    ) -> Vec<Self> {
        let pairs = sequences.iter_mut().zip(windows);
        pairs
            .map(|(sequence, tokens)| Self::new(spec, sequence, tokens, tokens.len(), Logits::All))
            .collect()
    }

    /// The positions of the last `count` tokens.
    pub(super) fn positions(&self, count: usize) -> Range<usize> {
        let end = self.sequence.len() + self.tokens.len();
        end - count..end
    }

    /// A RoPE's angles for the last `count` tokens.
    pub(super) fn angles(&self, rope: usize, count: usize) -> &[f32] {
        let angles = &self.angles[rope];
        &angles[angles.len() / self.tokens.len() * (self.tokens.len() - count)..]
    }
}

/// Drops the rows of `buffer` that the spans do not keep.
pub(super) fn drop_unkept(spans: &[Span], buffer: &mut Buffer) {
    let width = buffer.len() / spans.iter().map(|span| span.rows).sum::<usize>();
    let (mut read, mut written) = (0, 0);
    for span in spans {
        read += span.rows * width;
        let start = read - span.kept * width;
        if start != written {
            buffer.copy_within(start..read, written);
        }
        written += span.kept * width;
    }
    buffer.sized(written);
}

/// A mixer's work on one sequence.
pub(super) struct Share<'a, 'b> {
    pub(super) span: &'a mut Span<'b>,
    pub(super) input: &'a [f32],
    pub(super) output: &'a mut [f32],
}

/// Gives each span its rows of `input`, and `output_len` values of `output`.
pub(super) fn divide<'a, 'b>(
    spans: &'a mut [Span<'b>],
    mut input: &'a [f32],
    output: &'a mut Buffer,
    output_len: impl Fn(&Span) -> usize,
) -> Vec<Share<'a, 'b>> {
    let width = input.len() / spans.iter().map(|span| span.rows).sum::<usize>();
    let mut output = output.sized(spans.iter().map(&output_len).sum());
    let shares = spans.iter_mut().filter(|span| span.rows > 0).map(|span| Share {
        input: input.split_off(..span.rows * width).unwrap_or_default(),
        output: output.split_off_mut(..output_len(span)).unwrap_or_default(),
        span,
    });
    shares.collect()
}

/// With enough sequences each thread takes whole ones. Otherwise the kernels divide the work.
pub(super) fn for_each(
    cpu: &Cpu,
    shares: Vec<Share>,
    temporaries: &mut Temporaries,
    visit: impl Fn(Share, &mut Temporaries) -> Result<()> + Sync,
) -> Result<()> {
    if shares.len() < 2 * cpu.threads() {
        return shares.into_iter().try_for_each(|share| visit(share, temporaries));
    }
    cpu.map(shares, |share| visit(share, &mut Temporaries::default())).into_iter().collect()
}

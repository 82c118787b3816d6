//! The layout of a sealed page, and the meaning of its codes.

use super::{PAGE_TOKENS, Per, Scales, Scheme, Shape, Side};

/// How one side's pages are packed.
///
/// A head is the same matrix as in [`Exact`](super::exact::Exact), of `depth` rows by `width`
/// columns. A 32-bit word holds consecutive rows of one column, the first in the lowest bits. A
/// value is `code × step + offset`, with a step and an offset for each row or for each column.
#[derive(Debug)]
pub(super) struct Codec {
    pub(super) side: Side,
    pub(super) shape: Shape,
    pub(super) bits: u32,
    pub(super) depth: usize,
    pub(super) width: usize,
    /// Whether the steps belong to rows.
    pub(super) by_rows: bool,
    pub(super) top_code: f32,
    pub(super) ranges: Ranges,
    /// Whether a head may be stored rotated. A flag after its bounds says if it is.
    pub(super) rotates: bool,
}

#[derive(Debug)]
pub(super) enum Ranges {
    /// Each head stores `count` highs, and then as many lows unless they are the highs' negatives.
    Stored {
        count: usize,
        symmetric: bool,
    },
    Fixed {
        steps: Vec<f32>,
        offsets: Vec<f32>,
    },
}

impl Codec {
    /// The codec of a checked scheme, or none for 16 bits.
    pub(super) fn new(side: Side, shape: Shape, scheme: &Scheme) -> Option<Self> {
        let &Scheme { bits, per, symmetric, .. } = scheme;
        let (depth, width, per_row) = match side {
            Side::Keys => (shape.channels(), PAGE_TOKENS, Per::Channel),
            Side::Values => (PAGE_TOKENS, shape.channels(), Per::Token),
        };
        let by_rows = per == per_row || per == Per::Tensor;
        let groups = if by_rows { depth } else { width };
        let top_code = scheme.steps();
        let ranges = match &scheme.fixed {
            None => {
                Ranges::Stored { count: if per == Per::Tensor { 1 } else { groups }, symmetric }
            }
            Some(Scales { scales, zero_points }) => {
                let steps: Vec<_> = scales.iter().copied().cycle().take(groups).collect();
                let zeros = zero_points.clone().unwrap_or_else(|| vec![top_code / 2.0]);
                let offsets =
                    steps.iter().zip(zeros.iter().cycle()).map(|(step, zero)| -zero * step);
                Ranges::Fixed { offsets: offsets.collect(), steps }
            }
        };
        let rotates = side == Side::Values && per == Per::Token && !symmetric;
        (bits < 16).then_some(Self {
            side,
            shape,
            bits,
            depth,
            width,
            by_rows,
            top_code,
            ranges,
            rotates,
        })
    }

    /// The number of steps that a head has.
    pub(super) fn groups(&self) -> usize {
        if self.by_rows { self.depth } else { self.width }
    }

    pub(super) fn words_per_head(&self) -> usize {
        self.depth * self.width * self.bits as usize / 32
    }

    pub(super) fn bounds_per_head(&self) -> usize {
        match self.ranges {
            Ranges::Stored { count, symmetric } => {
                count * if symmetric { 1 } else { 2 } + usize::from(self.rotates)
            }
            Ranges::Fixed { .. } => 0,
        }
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.shape.heads * (4 * self.words_per_head() + 2 * self.bounds_per_head())
    }
}

//! A cache's contents at one moment, and reading them back.

use super::packed::Grid;
use super::product::Head;
use super::rotation::Rotation;
use super::sequence::{Sequence, overlap, page_positions, pages_of, values_of};
use super::{PAGE_TOKENS, SIDES, Shape, Side, sealed_pages};
use crate::cpu::aligned::Aligned;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Simd};
use crate::error::check_len;
use crate::{Cpu, Error, Kernels, Result};
use std::ops::Range;
use std::sync::Arc;

/// The tokens of a cache. It shares their pages, and later changes to the cache do not reach it.
///
/// The view that an append returns also keeps what the new tokens' queries need and the cache no
/// longer does, so drop it after attending.
///
/// ```
/// # use halfbyte::kv::{LayerCache, Options, Shape};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let mut cache = LayerCache::new(Shape { batch: 1, heads: 1, head_size: 16 }, &Options::new(4, 4))?;
/// let view = cache.append(&cpu, &[1.0; 16], &[2.0; 16])?;
/// let (mut keys, mut values) = ([0.0; 16], [0.0; 16]);
/// view.read(&cpu, view.positions(), &mut keys, &mut values)?;
/// assert_eq!((keys, values), ([1.0; 16], [2.0; 16]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct View {
    pub(super) shape: Shape,
    pub(super) window: Option<usize>,
    pub(super) rotation: Arc<Rotation>,
    pub(super) sequences: Vec<Arc<Sequence>>,
    pub(super) first_page: usize,
    pub(super) len: usize,
    /// The position whose query decides which pages are read back from their packed form.
    pub(super) reader: usize,
}

impl View {
    /// The batch, heads and head size.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The positions that are held. They start at 0 until a window frees some.
    pub fn positions(&self) -> Range<usize> {
        self.first_page * PAGE_TOKENS..self.len
    }

    /// Decodes `positions` as `[sequence][token][head][channel]`. Padding reads as zeros.
    pub fn read(
        &self,
        cpu: &Cpu,
        positions: Range<usize>,
        keys: &mut [f32],
        values: &mut [f32],
    ) -> Result<()> {
        self.check_held(&positions)?;
        let per_sequence = positions.len() * self.shape.token_len();
        check_len("the buffer for keys", keys.len(), self.shape.batch, per_sequence)?;
        check_len("the buffer for values", values.len(), self.shape.batch, per_sequence)?;
        let mut tasks = Vec::new();
        for (side, mut rest) in SIDES.into_iter().zip([keys, values]) {
            for sequence in &self.sequences {
                for page in pages_of(&positions) {
                    let part = overlap(&positions, &page_positions(page));
                    let output = rest.split_off_mut(..part.len() * self.shape.token_len());
                    tasks.extend(output.map(|output| (sequence, side, part, output)));
                }
            }
        }
        cpu.pool.map(tasks, |(sequence, side, part, output)| {
            self.read_into(cpu.kernels(), sequence, side, &part, output);
        });
        Ok(())
    }

    pub(super) fn check_held(&self, positions: &Range<usize>) -> Result<()> {
        let held = self.positions();
        if (held.start..=positions.end).contains(&positions.start) && positions.end <= held.end {
            return Ok(());
        }
        Err(Error::Shape(format!(
            "positions {positions:?} are needed, but the cache holds {held:?}"
        )))
    }

    pub(super) fn read_tokens(
        &self,
        kernels: Kernels,
        sequence: &Sequence,
        side: Side,
        positions: &Range<usize>,
    ) -> Vec<f32> {
        let mut output = vec![0.0; positions.len() * self.shape.token_len()];
        self.read_into(kernels, sequence, side, positions, &mut output);
        output
    }

    fn read_into(
        &self,
        kernels: Kernels,
        sequence: &Sequence,
        side: Side,
        positions: &Range<usize>,
        output: &mut [f32],
    ) {
        let track = &sequence.tracks[side as usize];
        let shape = self.shape;
        let mut reader = Reader::new(self, kernels, side);
        let values = |part: &Range<usize>| values_of(part, positions.start, shape);
        for page in pages_of(positions) {
            let part = &track.parts[page - self.first_page];
            let covered = page_positions(page);
            let wanted = overlap(&covered, positions);
            let is_sealed = page < sealed_pages(self.reader);
            let heads = (0..shape.heads).map(|head| part.head(head, is_sealed));
            reader.read(heads, wanted.start - covered.start, &mut output[values(&wanted)]);
        }
        let wanted = overlap(&sequence.sink_positions(), positions);
        if let Some(sinks) = track.sinks.as_ref().filter(|_| !wanted.is_empty()) {
            let heads = (0..shape.heads).map(|head| Head::Exact(sinks, head));
            reader.read(heads, wanted.start - sequence.padding, &mut output[values(&wanted)]);
        }
        output[values(&overlap(&(0..sequence.padding), positions))].fill(0.0);
    }
}

struct Reader<'a> {
    view: &'a View,
    kernels: Kernels,
    side: Side,
    grid: Grid,
    /// A head as it is stored, and then as `[token][channel]`.
    matrices: Aligned<f32>,
}

impl<'a> Reader<'a> {
    fn new(view: &'a View, kernels: Kernels, side: Side) -> Self {
        let channels = view.shape.channels();
        let matrices =
            Aligned::zeroed(channels * PAGE_TOKENS * if side == Side::Keys { 2 } else { 1 });
        Self { view, kernels, side, grid: Grid::new(channels.max(PAGE_TOKENS)), matrices }
    }

    /// Fills `output` with the tokens from `first_slot` on.
    fn read<'b>(
        &mut self,
        heads: impl Iterator<Item = Head<'b>>,
        first_slot: usize,
        output: &mut [f32],
    ) {
        let (shape, kernels) = (self.view.shape, self.kernels);
        let (stored, spare) = self.matrices.split_at_mut(shape.channels() * PAGE_TOKENS);
        for (index, head) in heads.enumerate() {
            head.decode(kernels, &mut self.grid, stored);
            if head.is_rotated() {
                self.view.rotation.apply(kernels, stored);
            }
            let rows = match self.side {
                Side::Values => &*stored,
                Side::Keys => {
                    let (height, width) = head.size();
                    dispatch!(kernels, |simd| transpose(simd, stored, height, width, spare));
                    &*spare
                }
            };
            let rows = rows.chunks(shape.channels()).skip(first_slot);
            for (token, row) in output.chunks_mut(shape.token_len()).zip(rows) {
                token[index * shape.head_size..][..shape.head_size]
                    .copy_from_slice(&row[..shape.head_size]);
            }
        }
    }
}

#[inline(always)]
fn transpose<S: Simd>(simd: S, source: &[f32], height: usize, width: usize, target: &mut [f32]) {
    let source = source.as_chunks().0;
    let target = target.as_chunks_mut().0;
    let (down, across) = (height / LANES, width / LANES);
    for square in 0..down * across {
        let top = square / across;
        let left = square % across;
        let mut rows = [simd.splat(0.0); LANES];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = simd.load(&source[(top * LANES + index) * across + left]);
        }
        for (index, &column) in FloatVector::transpose(rows).iter().enumerate() {
            target[(left * LANES + index) * down + top] = column.to_array();
        }
    }
}

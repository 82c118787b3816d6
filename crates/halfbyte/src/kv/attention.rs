//! Attention on a view's pages: cutting it into tasks, and each task's pass over its pages.

use super::microkernel::{Target, most_rows_of};
use super::product::{Head, Multiplier};
use super::sequence::{Sequence, page_positions};
use super::softmax::Softmax;
use super::visibility::{Mask, Visibility, bits_of};
use super::{PAGE_TOKENS, RECENT_TOKENS, View, sealed_pages, window_start};
use crate::cpu::aligned::Aligned;
use crate::cpu::dispatch;
use crate::cpu::simd::LANES;
use crate::error::{check_len, count_rows};
use crate::{Cpu, Error, Kernels, Result};
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// The most query rows that share one unpacking of a page, unless one token has more.
const TASK_ROWS: usize = 96;
/// Contexts are split into spans of up to this many pages while there are fewer tasks than
/// [`ENOUGH_TASKS`]. Neither depends on the threads, so results do not either.
const SPAN_PAGES: usize = 16;
const ENOUGH_TASKS: usize = 64;

/// How queries attend to a cache.
///
/// ```
/// # use halfbyte::kv::{Attention, LayerCache, Options, Shape};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let mut cache = LayerCache::new(Shape { batch: 1, heads: 1, head_size: 16 }, &Options::new(4, 4))?;
/// let view = cache.append(&cpu, &[1.0; 16], &[3.0; 16])?;
/// let (mut attention, mut output) = (Attention::new(2, 0.25), [0.0; 32]);
/// attention.softcap = Some(30.0);
/// view.attend(&cpu, &attention, &[1.0; 32], &mut output)?;
/// assert_eq!(output, [3.0; 32]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Attention<'a> {
    /// Query heads: a multiple of the cache's heads, each of which serves consecutive ones.
    pub heads: usize,
    /// The factor on every score, usually 1/√(head size).
    pub scale: f32,
    /// Bounds the scores as `softcap × tanh(score / softcap)`.
    pub softcap: Option<f32>,
    /// For each query head, a score that takes part in the softmax and has no value.
    pub sink_scores: Option<&'a [f32]>,
    /// Replaces the causal rule and the window. It is `[sequence][query][position]` over the latest
    /// positions, as many as its length allows, and zero hides one.
    pub mask: Option<&'a [u8]>,
    /// Rounds queries and weights to eight bits where they meet packed pages, if that is faster.
    #[doc(hidden)]
    pub in_integers: bool,
}

impl Attention<'_> {
    /// Causal attention, within the cache's window.
    pub fn new(heads: usize, scale: f32) -> Self {
        Self { heads, scale, softcap: None, sink_scores: None, mask: None, in_integers: false }
    }
}

/// How many tokens from `position` on may be appended and attended with together, and still get
/// the bits that each gets alone. `group` query heads share a key head.
#[doc(hidden)]
pub fn invariant_run(cpu: &Cpu, position: usize, group: usize, window: Option<usize>) -> usize {
    // More rows would take another kernel.
    let most = dispatch!(cpu.kernels(), |simd| most_rows_of(simd)) / group;
    // Blocks, pages and the growth of the last page all begin on whole vectors. A page is sealed
    // by the token just before one.
    let place = |position: usize| {
        let first_page = window_start(position, window) / PAGE_TOKENS;
        (position / LANES, sealed_pages(position + 1), first_page)
    };
    1 + (1..most).take_while(|later| place(position + later) == place(position)).count()
}

/// Consecutive queries of one sequence, for all of which the same pages are sealed.
struct Block<'a> {
    sequence: &'a Sequence,
    visibility: Visibility<'a>,
    positions: Range<usize>,
    /// `[token][head][channel]`
    queries: &'a [f32],
}

impl View {
    /// Attends with the queries of the last tokens. `queries` and `output` are
    /// `[sequence][token][head][channel]`. A query that sees nothing gets zeros.
    pub fn attend(
        &self,
        cpu: &Cpu,
        attention: &Attention,
        queries: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        let shape = self.shape;
        let tokens = self.check(attention, queries.len(), output.len())?;
        let group = attention.heads / shape.heads;
        let blocks = self.cut_blocks(attention, queries, tokens);
        let most_pages =
            blocks.iter().map(|block| block.visibility.pages(&block.positions).len()).max();
        let wanted = ENOUGH_TASKS.checked_div(blocks.len() * shape.heads).unwrap_or(0);
        let spans = wanted.min(most_pages.unwrap_or(0).div_ceil(SPAN_PAGES)).max(1);

        let per_block = shape.heads * spans;
        let parts = cpu.pool.map(0..blocks.len() * per_block, |task| {
            let block = &blocks[task / per_block];
            let head = task % per_block / spans;
            let span = task % spans;
            let pages = block.visibility.pages(&block.positions);
            let edge = |span: usize| pages.start + pages.len() * span / spans;
            let tiles =
                self.tiles(cpu.kernels(), block, head, edge(span)..edge(span + 1), span == 0);
            self.attend_tiles(cpu.kernels(), attention, block, head, &tiles)
        });

        let mut rest = output;
        let outputs = blocks.iter().filter_map(|block| rest.split_off_mut(..block.queries.len()));
        cpu.pool.map(outputs.zip(parts.chunks(per_block)), |(output, parts)| {
            for (index, output) in output.chunks_mut(shape.head_size).enumerate() {
                let token = index / attention.heads;
                let head = index % attention.heads;
                let sink = attention.sink_scores.map(|scores| scores[head] * LOG2_E);
                let parts = &parts[head / group * spans..][..spans];
                Softmax::merge(parts, token * group + head % group, sink, output);
            }
        });
        Ok(())
    }

    /// Returns the number of queries in a sequence.
    fn check(&self, attention: &Attention, queries: usize, output: usize) -> Result<usize> {
        let (shape, heads) = (self.shape, attention.heads);
        if heads == 0 || !heads.is_multiple_of(shape.heads) {
            return Err(Error::Shape(format!(
                "{heads} query heads cannot share {} heads",
                shape.heads
            )));
        }
        let width = heads.saturating_mul(shape.head_size).saturating_mul(shape.batch);
        let tokens = count_rows("queries", queries, width)?;
        check_len("the output", output, tokens, width)?;
        check_len("the sink scores", attention.sink_scores.map_or(heads, <[_]>::len), heads, 1)?;
        if tokens > self.len {
            return Err(Error::Shape(format!(
                "{tokens} tokens attend to a cache of {}; append their keys and values first",
                self.len
            )));
        } else if !attention.scale.is_finite()
            || attention.softcap.is_some_and(|cap| !cap.is_normal())
        {
            return Err(Error::Setting(
                "the scale and the soft cap must be finite, and the cap not 0".into(),
            ));
        }
        let seen = match attention.mask {
            Some(mask) if tokens > 0 => count_rows("the mask", mask.len(), shape.batch * tokens)?,
            _ => self.len - window_start(self.len - tokens, self.window),
        };
        match self.len.checked_sub(seen) {
            Some(first) => self.check_held(&(first..self.len)).map(|()| tokens),
            None => {
                Err(Error::Shape(format!("the mask has {seen} positions for {} tokens", self.len)))
            }
        }
    }

    fn cut_blocks<'a>(
        &'a self,
        attention: &Attention<'a>,
        queries: &'a [f32],
        tokens: usize,
    ) -> Vec<Block<'a>> {
        let first_query = self.len - tokens;
        let width = attention.heads * self.shape.head_size;
        let fitting = (TASK_ROWS * self.shape.heads / attention.heads).clamp(1, PAGE_TOKENS);
        let most = 1 << fitting.ilog2();
        let mut blocks = Vec::new();
        for (index, sequence) in self.sequences.iter().enumerate() {
            let mut start = first_query;
            while start < self.len {
                let end = ((start + RECENT_TOKENS + 1).next_multiple_of(most) - RECENT_TOKENS)
                    .min(self.len);
                let mask = attention.mask.map(|bytes| {
                    let len = bytes.len() / self.shape.batch;
                    Mask {
                        bytes: &bytes[index * len..],
                        first_query,
                        positions: self.len - len / tokens..self.len,
                    }
                });
                let visibility =
                    Visibility { padding: sequence.padding, window: self.window, mask };
                let queries = &queries[(index * tokens + start - first_query) * width..]
                    [..(end - start) * width];
                blocks.push(Block { sequence, visibility, positions: start..end, queries });
                start = end;
            }
        }
        blocks
    }

    fn tiles<'a>(
        &self,
        kernels: Kernels,
        block: &Block<'a>,
        head: usize,
        pages: Range<usize>,
        with_sinks: bool,
    ) -> Vec<Tile<'a>> {
        let ([keys, values], sealed) =
            (&block.sequence.tracks, sealed_pages(block.positions.start));
        let sink_positions = block.sequence.sink_positions();
        let mut tiles = Vec::with_capacity(pages.len() + 1);
        dispatch!(kernels, |simd| {
            for index in pages.clone().map(|page| page - self.first_page) {
                keys.parts[index].prefetch(simd);
                values.parts[index].prefetch(simd);
            }
        });
        if let (Some(keys), Some(values), true) = (&keys.sinks, &values.sinks, with_sinks) {
            let (keys, values) = (Head::Exact(keys, head), Head::Exact(values, head));
            tiles.push(Tile { keys, values, positions: sink_positions.clone(), skipped: 0 });
        }
        for page in pages {
            let index = page - self.first_page;
            let positions = page_positions(page);
            tiles.push(Tile {
                keys: keys.parts[index].head(head, page < sealed),
                values: values.parts[index].head(head, page < sealed),
                skipped: if keys.sinks.is_some() {
                    bits_of(&sink_positions, &positions)
                } else {
                    0
                },
                positions,
            });
        }
        tiles
    }

    /// Has a row for each of the block's tokens and each query head that shares `head`.
    fn attend_tiles(
        &self,
        kernels: Kernels,
        attention: &Attention,
        block: &Block,
        head: usize,
        tiles: &[Tile],
    ) -> Softmax {
        let shape = self.shape;
        let channels = self.shape.channels();
        let group = attention.heads / shape.heads;
        let rows = block.positions.len() * group;
        let mut memory =
            Aligned::zeroed(rows * (PAGE_TOKENS + channels.next_multiple_of(PAGE_TOKENS)));
        let (scores, queries) = memory.as_chunks_mut().0.split_at_mut(rows);
        let groups = block.queries.chunks(group * shape.head_size).skip(head).step_by(shape.heads);
        for (row, query) in groups.flat_map(|group| group.chunks(shape.head_size)).enumerate() {
            for (panel, query) in query.chunks(PAGE_TOKENS).enumerate() {
                for (target, query) in queries[panel * rows + row].iter_mut().zip(query) {
                    *target = query * (attention.scale * LOG2_E);
                }
            }
        }

        let mut softmax = Softmax::new(rows, group, channels);
        let mut multiplier = Multiplier::new(kernels, shape, rows, attention.in_integers);
        let visible = &mut [0; PAGE_TOKENS][..block.positions.len()];
        for (index, tile) in tiles.iter().enumerate() {
            for (bits, query) in visible.iter_mut().zip(block.positions.clone()) {
                *bits = block.visibility.bits(query, &tile.positions) & !tile.skipped;
            }
            if visible.iter().all(|&bits| bits == 0) {
                continue;
            }
            let next = tiles.get(index + 1).unwrap_or(tile);
            let values = scores.as_flattened_mut().as_chunks_mut().0;
            let target = Target { values, stride: PAGE_TOKENS / LANES, adds: false };
            multiplier.multiply(queries, tile.keys, next.keys, target);
            softmax.weigh(kernels, scores, visible, attention.softcap.map(|cap| cap * LOG2_E));
            multiplier.multiply(
                scores,
                tile.values,
                next.values,
                softmax.sums(tile.values.is_rotated()),
            );
        }
        if tiles.iter().any(|tile| tile.values.is_rotated()) {
            softmax.unrotate(kernels, &self.rotation);
        }
        softmax
    }
}

/// One head's part of a page, or of the sinks.
struct Tile<'a> {
    keys: Head<'a>,
    values: Head<'a>,
    positions: Range<usize>,
    /// A bit for each token that is read from the sinks instead.
    skipped: u64,
}

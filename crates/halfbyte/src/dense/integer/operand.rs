//! Matrices rounded to seven bits, in the layouts that integer dot products read.
//!
//! A line is a row of the left operand or a column of the right one, and its values are the terms
//! of a sum. Each run of a line's terms has a scale.

use crate::Cpu;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Number, Simd};
use crate::dense::panels::{PANEL, PANEL_VECTORS, Panels, Region, Row};

/// The terms under one scale. Even beside an outlier, rounding adds only 1% to their power on average.
pub(crate) const RUN: usize = 512;
const WORD_TERMS: usize = 4;
const TILE_TERMS: usize = WORD_TERMS * LANES;
/// With seven bits, x86 without VNNI can sum four products in sixteen bits.
const TOP_CODE: f32 = 63.0;
/// Makes the right operand's codes unsigned, as x86 wants them.
const OFFSET: i32 = 64;
/// Smaller runs count as zero, since the inverse of their scale could overflow.
const LEAST_MAGNITUDE: f32 = 1e-30;
const TASK_LINES: usize = 4 * PANEL;

/// Words of four codes: `[line][word]` on the left, and `[word][line]` on the right.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Tile(pub(super) [[i32; LANES]; LANES]);

/// One run of sixteen lines.
pub(super) struct Block {
    pub(super) tiles: Vec<Tile>,
    pub(super) scales: [f32; LANES],
    /// What [`OFFSET`] adds to each line's dot products, once the block is on the left.
    pub(super) excess: [i32; LANES],
}

/// The values that an operand is made of.
#[derive(Clone, Copy)]
pub(crate) struct Lines<'a> {
    values: &'a [f32],
    width: usize,
    are_rows: bool,
    /// One for each term, or none.
    factors: &'a [f32],
}

impl<'a> Lines<'a> {
    pub(crate) fn rows(values: &'a [f32], width: usize) -> Self {
        Self { values, width, are_rows: true, factors: &[] }
    }

    /// Each row is multiplied by its factor, if there are any.
    pub(crate) fn columns(values: &'a [f32], width: usize, factors: &'a [f32]) -> Self {
        Self { values, width, are_rows: false, factors }
    }
}

/// A product's right operand.
pub(crate) struct Right {
    pub(crate) lines: usize,
    /// `[run][line / 16]`, with lines of zeros up to a whole panel.
    pub(super) blocks: Vec<Block>,
}

/// A product's left operand.
pub(crate) struct Left {
    pub(super) lines: usize,
    pub(super) blocks: Vec<Block>,
}

impl Right {
    pub(crate) fn new(cpu: &Cpu, source: Lines) -> Self {
        let Lines { values, width, are_rows, factors } = source;
        let height = values.len() / width;
        let (lines, terms) = if are_rows { (height, width) } else { (width, height) };
        let tasks = (0..terms)
            .step_by(RUN)
            .flat_map(|term| (0..lines).step_by(TASK_LINES).map(move |line| (term, line)));
        let parts = cpu.pool.map(tasks, |(term, line)| {
            let (len, count) = (RUN.min(terms - term), TASK_LINES.min(lines - line));
            let region = if are_rows {
                Region { start: line * width + term, stride: width, rows: count, columns: len }
            } else {
                Region { start: term * width + line, stride: width, rows: len, columns: count }
            };
            let factors = factors.get(term..term + len).unwrap_or_default();
            let mut by_term = Panels::default();
            let mut blocks = Vec::new();
            dispatch!(cpu.kernels(), |simd| {
                by_term.read_as(simd, values, region, 1.0, are_rows);
                let height = by_term.height();
                for panel in by_term.all_mut().chunks_mut(height) {
                    weigh(panel, factors);
                    for vector in 0..PANEL_VECTORS {
                        blocks.push(round(simd, &panel[..len], vector));
                    }
                }
            });
            blocks
        });
        Self { lines, blocks: parts.into_iter().flatten().collect() }
    }

    /// The same lines for the other side.
    pub(crate) fn to_left(&self, cpu: &Cpu) -> Left {
        let blocks = cpu.pool.map(&self.blocks, |block| {
            let mut tiles = block.tiles.clone();
            dispatch!(cpu.kernels(), |simd| {
                for tile in &mut tiles {
                    lower_and_transpose(simd, tile);
                }
            });
            Block { tiles, ..*block }
        });
        Left { lines: self.lines, blocks }
    }
}

impl Left {
    pub(crate) fn new(cpu: &Cpu, source: Lines) -> Self {
        Right::new(cpu, source).to_left(cpu)
    }
}

#[inline(always)]
fn weigh(terms: &mut [Row], factors: &[f32]) {
    for (term, factor) in terms.iter_mut().zip(factors) {
        for value in term.as_flattened_mut() {
            *value *= factor;
        }
    }
}

#[inline(always)]
fn round<S: Simd>(simd: S, terms: &[Row], vector: usize) -> Block {
    let mut largest = simd.splat(0.0);
    for term in terms {
        largest = simd.load(&term[vector]).abs().max(largest);
    }
    let largest = largest.to_array();
    let inverses = largest.map(|size| if size > LEAST_MAGNITUDE { TOP_CODE / size } else { 0.0 });
    let inverses = simd.load(&inverses);
    // Adding this leaves the raised code in the low bits.
    let rounder = simd.splat(1.5 * (1 << 23) as f32 + OFFSET as f32);
    let zeros = Tile([[OFFSET * 0x0101_0101; LANES]; LANES]);
    let mut tiles = vec![zeros; terms.len().div_ceil(TILE_TERMS)];
    let mut sum = simd.splat_int(0);
    for (index, terms) in terms.chunks(WORD_TERMS).enumerate() {
        let mut word = simd.splat_int(0);
        for byte in (0..WORD_TERMS).rev() {
            let values = match terms.get(byte) {
                Some(term) => simd.load(&term[vector]),
                None => simd.splat(0.0),
            };
            let code = values.fma(inverses, rounder).to_bits() & simd.splat_int(0x7f);
            word = word.shift_left(8) | code;
            sum = sum + code - simd.splat_int(OFFSET);
        }
        tiles[index / LANES].0[index % LANES] = word.to_array();
    }
    let excess = sum.shift_left(OFFSET.ilog2()).to_array();
    Block { tiles, scales: largest.map(|size| size / TOP_CODE), excess }
}

#[inline(always)]
fn lower_and_transpose<S: Simd>(simd: S, tile: &mut Tile) {
    let signs = simd.splat_int(0x8080_8080_u32 as i32);
    let mut words = [simd.splat(0.0); LANES];
    for (word, stored) in words.iter_mut().zip(&tile.0) {
        // To add 64 and flip the top bit takes 64 from each byte without a borrow.
        let raised = simd.load_ints(stored) + simd.splat_int(OFFSET * 0x0101_0101);
        *word = ((raised | signs) - (raised & signs)).as_floats();
    }
    for (stored, line) in tile.0.iter_mut().zip(S::F32::transpose(words)) {
        *stored = line.to_bits().to_array();
    }
}

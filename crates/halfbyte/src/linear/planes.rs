//! Blockwise weights as the kernels read them.
//!
//! Thirty-two columns of a tile form a unit of eight runs, each of four codes per row. A code's bits
//! are split into planes of 8, 4, 2 and 1, and a byte of a plane holds as many runs as fit. A unit
//! so takes one vector per bit, and a mask and a shift free each plane of a run.

use super::activations::{BLOCK, COLUMN_ORDER, LEVEL_OFFSET};
use super::tiles::{PerRow, TILE_ROWS, Tiled};
use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::format::levels::Codebook;
use crate::format::{Blocks, Blockwise, FloatType, Range, bits};
use crate::{Cpu, Result};

pub(super) const UNIT: usize = 2 * BLOCK;
const EACH_BYTE: u32 = 0x0101_0101;

#[derive(Debug)]
pub(super) struct PlaneTiles {
    pub(super) blocks: Blocks,
    pub(super) book: Codebook,
    pub(super) whole: WholeLevels,
    pub(super) words: Tiled<PerRow<i32>>,
    /// For each group, the rows' highs and then any lows.
    pub(super) ends: Tiled<u8>,
    end_type: FloatType,
    /// The columns that share a range in every row. A range is repeated in each of its groups.
    pub(super) group: usize,
}

/// Levels as `first + spacing × n` for the integer kernels, where `n` is the code or its entry in
/// the table.
#[derive(Debug)]
pub(super) struct WholeLevels {
    pub(super) table: [u8; 16],
    pub(super) first: f32,
    pub(super) spacing: f32,
}

impl WholeLevels {
    fn new(book: &Codebook) -> Self {
        let Some(levels) = book.table else {
            return Self { table: [0; 16], first: book.first, spacing: 1.0 };
        };
        // Levels within ±32 are the finest of which four products fit 16 bits.
        let center = f32::from(LEVEL_OFFSET);
        let miss = |&scale: &f32| {
            levels.iter().map(|x| ((x * scale).round() / scale - x).powi(2)).sum::<f32>()
        };
        let scales = (0..64).map(|eighths| center - eighths as f32 / 8.0);
        let scale = scales.min_by(|a, b| miss(a).total_cmp(&miss(b))).unwrap_or(center);
        let entry = |code: usize| {
            levels.get(code).map_or(0, |level| ((level * scale).round() + center) as u8)
        };
        Self { table: std::array::from_fn(entry), first: -center / scale, spacing: 1.0 / scale }
    }
}

/// Where one plane of a run lies.
struct Field {
    vector: usize,
    /// Its first bit in each byte of the vector, and in the code.
    stored_at: u32,
    code_bit: u32,
    mask: u32,
}

#[inline(always)]
fn field(bits: u32, width: u32, run: usize) -> Field {
    let (code_bit, place) = (bits & !(2 * width - 1), run as u32 * width);
    Field {
        vector: (code_bit + place / 8) as usize,
        stored_at: place % 8,
        code_bit,
        mask: ((1 << width) - 1) * EACH_BYTE,
    }
}

fn fields(bits: u32, run: usize) -> impl Iterator<Item = Field> {
    [8, 4, 2, 1]
        .into_iter()
        .filter(move |width| bits & width != 0)
        .map(move |width| field(bits, width, run))
}

/// The columns of a unit that a run holds.
#[inline(always)]
fn columns_of(run: usize) -> [usize; 4] {
    COLUMN_ORDER.as_chunks().0[run % 4].map(|column| run / 4 * BLOCK + column)
}

/// One run of a unit, with a code in each byte.
#[inline(always)]
pub(super) fn load_run<S: Simd>(simd: S, unit: &[PerRow<i32>], bits: u32, run: usize) -> S::I32 {
    let mut codes = simd.splat_int(0);
    for width in [8, 4, 2, 1] {
        if bits & width != 0 {
            let Field { vector, stored_at, code_bit, mask } = field(bits, width, run);
            let words = simd.load_ints(&unit[vector]);
            let moved = match stored_at.checked_sub(code_bit) {
                Some(distance) => words.shift_right(distance),
                None => words.shift_left(code_bit - stored_at),
            };
            codes = codes | (moved & simd.splat_int((mask << code_bit) as i32));
        }
    }
    codes
}

impl PlaneTiles {
    /// Whether the kernels count from the level that stands for zero, and so need no offset.
    #[inline(always)]
    pub(super) fn is_centered(&self) -> bool {
        self.blocks.range == Range::Absmax && self.blocks.bits() == 4
    }

    /// Nothing if some range ends inside a block of 16 columns.
    pub(super) fn new(cpu: &Cpu, matrix: &Blockwise) -> Result<Option<Self>> {
        let &Blockwise { blocks, rows, columns, end_type, .. } = matrix;
        let (bits, block_len, book) = (blocks.bits(), matrix.block_len(), blocks.codebook());
        let group = greatest_common_divisor(block_len, columns);
        if !group.is_multiple_of(BLOCK) {
            return Ok(None);
        }
        let units = columns.div_ceil(UNIT);
        let words =
            Tiled::<PerRow<i32>>::build(cpu, rows, units * bits as usize, |tile, lane, row| {
                let mut codes = vec![0; units * UNIT];
                bits::unpack(&matrix.codes, bits, row * columns, &mut codes[..columns]);
                for (unit, codes) in tile.chunks_mut(bits as usize).zip(codes.as_chunks::<UNIT>().0)
                {
                    for run in 0..8 {
                        let word = u32::from_le_bytes(columns_of(run).map(|column| codes[column]));
                        for Field { vector, stored_at, code_bit, mask } in fields(bits, run) {
                            unit[vector][lane] |= ((word >> code_bit & mask) << stored_at) as i32;
                        }
                    }
                }
            })?;
        let (size, per_group) = (end_type.bytes(), group_bytes(blocks, end_type));
        let ends = Tiled::build(cpu, rows, columns / group * per_group, |tile, lane, row| {
            for (start, target) in (row * columns..).step_by(group).zip(tile.chunks_mut(per_group))
            {
                for (target, ends) in
                    target.chunks_mut(TILE_ROWS * size).zip([&matrix.highs, &matrix.lows])
                {
                    target[lane * size..][..size]
                        .copy_from_slice(&ends[start / block_len * size..][..size]);
                }
            }
        })?;
        Ok(Some(Self {
            blocks,
            book,
            whole: WholeLevels::new(&book),
            words,
            ends,
            end_type,
            group,
        }))
    }

    /// The matrix that these tiles were made from.
    pub(super) fn restore(&self, cpu: &Cpu, rows: usize, columns: usize) -> Blockwise {
        let (&Self { blocks, end_type, .. }, size) = (self, self.end_type.bytes());
        let row_bytes = columns * blocks.bits() as usize / 8;
        let mut codes = vec![0; rows * row_bytes];
        cpu.pool.for_each_chunk(&mut codes, row_bytes, |start, stream| {
            bits::pack(&self.row_codes(start / row_bytes)[..columns], blocks.bits(), stream);
        });
        let (mut highs, mut lows) = (Vec::new(), Vec::new());
        for start in (0..rows * columns).step_by(blocks.block_len(rows * columns)) {
            let (row, column) = (start / columns, start % columns);
            let stored = self.group_ends(self.ends.tile(row / TILE_ROWS), column / self.group);
            for (ends, stored) in
                [&mut highs, &mut lows].into_iter().zip(stored.chunks(TILE_ROWS * size))
            {
                ends.extend(&stored[row % TILE_ROWS * size..][..size]);
            }
        }
        Blockwise { blocks, rows, columns, codes, end_type, lows, highs }
    }

    /// A row's codes, up to the end of its last unit.
    pub(super) fn row_codes(&self, row: usize) -> Vec<u8> {
        let (bits, tile) = (self.blocks.bits(), self.words.tile(row / TILE_ROWS));
        let mut units = vec![[0; UNIT]; tile.len() / bits as usize];
        for run in 0..8 {
            let columns = columns_of(run);
            for Field { vector, stored_at, code_bit, mask } in fields(bits, run) {
                for (codes, unit) in units.iter_mut().zip(tile.chunks_exact(bits as usize)) {
                    let word =
                        (unit[vector][row % TILE_ROWS] as u32 >> stored_at & mask) << code_bit;
                    for (column, plane) in columns.into_iter().zip(word.to_le_bytes()) {
                        codes[column] |= plane;
                    }
                }
            }
        }
        units.into_flattened()
    }

    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        let (codes, lane) = (self.row_codes(row), row % TILE_ROWS);
        let groups = out.chunks_mut(self.group).zip(codes.chunks(self.group));
        for (group, (out, codes)) in groups.enumerate() {
            let ends = self.group_ends(self.ends.tile(row / TILE_ROWS), group);
            let high = self.end_type.read(ends, lane);
            let low = match self.blocks.range {
                Range::MinMax => self.end_type.read(ends, TILE_ROWS + lane),
                Range::Absmax => 0.0 - high,
            };
            let [step, offset] = self.book.grid([low, high]);
            for (out, &code) in out.iter_mut().zip(codes) {
                *out = self.book.level(code) * step + offset;
            }
        }
    }

    #[inline(always)]
    pub(super) fn group_ends<'a>(&self, tile: &'a [u8], group: usize) -> &'a [u8] {
        let len = group_bytes(self.blocks, self.end_type);
        &tile[group * len..][..len]
    }

    /// [`Codebook::grid`] for each row of a group.
    #[inline(always)]
    pub(super) fn grid<S: Simd>(&self, simd: S, ends: &[u8]) -> [S::F32; 2] {
        let high = self.load_ends(simd, ends);
        let low = match self.blocks.range {
            Range::MinMax => self.load_ends(simd, &ends[ends.len() / 2..]),
            Range::Absmax => simd.splat(0.0) - high,
        };
        let span = high - low;
        [span * simd.splat(self.book.step_share), span * simd.splat(self.book.offset_share) + low]
    }

    #[inline(always)]
    fn load_ends<S: Simd>(&self, simd: S, ends: &[u8]) -> S::F32 {
        match self.end_type {
            FloatType::F32 => simd.load(&bytemuck::pod_read_unaligned(&ends[..64])),
            FloatType::F16 => simd.load_f16(&bytemuck::pod_read_unaligned(&ends[..32])),
            FloatType::Bf16 => simd.load_bf16(&bytemuck::pod_read_unaligned(&ends[..32])),
        }
    }

    #[inline(always)]
    pub(super) fn decode_block<S: Simd>(
        &self,
        simd: S,
        tile: usize,
        block: usize,
        out: &mut [PerRow<f32>; BLOCK],
    ) {
        let (bits, table) = (self.blocks.bits(), self.book.table.map(|table| table.as_chunks().0));
        let unit = &self.words.tile(tile)[block / 2 * bits as usize..];
        let [step, offset] =
            self.grid(simd, self.group_ends(self.ends.tile(tile), block * BLOCK / self.group));
        for run in 0..4 {
            let codes = load_run(simd, unit, bits, block % 2 * 4 + run);
            for (byte, column) in (0..).zip(columns_of(run)) {
                let code = codes.shift_right(8 * byte) & simd.splat_int(255);
                let level = match table {
                    Some([lower, upper]) => {
                        let (lower, upper) = (simd.lookup(lower, code), simd.lookup(upper, code));
                        (simd.splat_int(0) - code.shift_right(3))
                            .select(upper.to_bits(), lower.to_bits())
                            .as_floats()
                    }
                    Some(table) => simd.lookup(&table[0], code),
                    None => code.to_floats() + simd.splat(self.book.first),
                };
                out[column] = (level * step + offset).to_array();
            }
        }
    }
}

#[inline(always)]
fn group_bytes(blocks: Blocks, end_type: FloatType) -> usize {
    TILE_ROWS * end_type.bytes() * if blocks.range == Range::MinMax { 2 } else { 1 }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

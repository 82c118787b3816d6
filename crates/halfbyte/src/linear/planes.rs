//! Blockwise weights as the kernels read them.
//!
//! Thirty-two columns of a tile form a unit of eight runs, each of four codes per row. A code's bits
//! are split into planes of 8, 4, 2 and 1, and a byte of a plane holds as many runs as fit. A unit
//! so takes one vector per bit, and a mask and a shift free each plane of a run.

use super::activations::{BLOCK, COLUMN_ORDER, LEVEL_OFFSET};
use super::blueprint::Locate;
use super::ggml_scales::GgmlScales;
use super::ranges::RangeTiles;
use super::tiles::{PerRow, TILE_ROWS, Tiled};
use crate::cpu::portable::Portable;
use crate::cpu::simd::{FloatVector, IntVector, Simd};
use crate::format::ggml::types::Levels;
use crate::format::levels::Codebook;
use crate::format::{Blockwise, Ggml, Packed, Range, bits};
use crate::{Cpu, Result};

pub(super) const UNIT: usize = 2 * BLOCK;
const EACH_BYTE: u32 = 0x0101_0101;

#[derive(Debug)]
pub(super) struct PlaneTiles {
    pub(super) bits: u32,
    pub(super) book: Codebook,
    pub(super) whole: WholeLevels,
    pub(super) words: Tiled<PerRow<i32>>,
    scales: Scales,
    /// The columns that share a step in every row.
    pub(super) group: usize,
    /// Whether the kernels count from the level that stands for zero, and so need no offset.
    pub(super) is_centered: bool,
}

#[derive(Debug)]
enum Scales {
    Ranges(RangeTiles),
    Ggml(GgmlScales),
}

/// Levels as `first + spacing × n` for the integer kernels, where `n` is the code or its entry in
/// the table.
#[derive(Debug, Clone, Copy)]
pub(super) struct WholeLevels {
    pub(super) table: [u8; 16],
    /// The table's entries are at most two to the power of this. It is zero without a table.
    pub(super) table_bits: u32,
    pub(super) first: f32,
    pub(super) spacing: f32,
}

impl WholeLevels {
    fn new(book: &Codebook) -> Self {
        let Some(levels) = book.table else {
            return Self { table: [0; 16], table_bits: 0, first: book.first, spacing: 1.0 };
        };
        if levels.iter().all(|level| level.fract() == 0.0) {
            let table = std::array::from_fn(|code| (levels[code] + 128.0) as u8);
            return Self { table, table_bits: 8, first: -128.0, spacing: 1.0 };
        }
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
        let table_bits = LEVEL_OFFSET.ilog2() + 1;
        Self {
            table: std::array::from_fn(entry),
            table_bits,
            first: -center / scale,
            spacing: 1.0 / scale,
        }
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
    let code_bit = bits & !(2 * width - 1);
    let place = run as u32 * width;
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

/// `read_row` gives the codes of a row.
fn tile_codes(
    cpu: &Cpu,
    (rows, columns): (usize, usize),
    bits: u32,
    read_row: impl Fn(usize, &mut [u8]) + Sync,
) -> Result<Tiled<PerRow<i32>>> {
    let units = columns.div_ceil(UNIT);
    Tiled::<PerRow<i32>>::build(cpu, rows, units * bits as usize, |tile, lane, row| {
        let mut codes = vec![0; units * UNIT];
        read_row(row, &mut codes[..columns]);
        for (unit, codes) in tile.chunks_mut(bits as usize).zip(codes.as_chunks::<UNIT>().0) {
            for run in 0..8 {
                let word = u32::from_le_bytes(columns_of(run).map(|column| codes[column]));
                for Field { vector, stored_at, code_bit, mask } in fields(bits, run) {
                    unit[vector][lane] |= ((word >> code_bit & mask) << stored_at) as i32;
                }
            }
        }
    })
}

impl PlaneTiles {
    pub(super) fn relocated(&self, locate: &mut Locate) -> Self {
        let words = self.words.relocated(locate);
        let scales = match &self.scales {
            Scales::Ranges(ranges) => Scales::Ranges(ranges.relocated(locate)),
            Scales::Ggml(scales) => Scales::Ggml(scales.relocated(locate)),
        };
        Self { words, scales, ..*self }
    }

    /// Nothing if some range ends inside a block of 16 columns.
    pub(super) fn new(cpu: &Cpu, matrix: &Blockwise) -> Result<Option<Self>> {
        let &Blockwise { blocks, columns, .. } = matrix;
        let (bits, book) = (blocks.bits(), blocks.codebook());
        let group = greatest_common_divisor(matrix.block_len(), columns);
        if !group.is_multiple_of(BLOCK) {
            return Ok(None);
        }
        let read_row =
            |row, codes: &mut [u8]| bits::unpack(&matrix.codes, bits, row * columns, codes);
        Ok(Some(Self {
            bits,
            book,
            whole: WholeLevels::new(&book),
            words: tile_codes(cpu, matrix.shape(), bits, read_row)?,
            scales: Scales::Ranges(RangeTiles::new(cpu, matrix, group)?),
            group,
            is_centered: blocks.range == Range::Absmax && bits == 4,
        }))
    }

    pub(super) fn from_ggml(cpu: &Cpu, matrix: &Ggml) -> Result<Self> {
        let layout = matrix.kind.describe();
        let read_row = |row, codes: &mut [u8]| {
            for (block, codes) in matrix.row(row).zip(codes.chunks_mut(layout.block_len)) {
                layout.read_codes(block, codes);
            }
        };
        Ok(Self {
            bits: layout.bits,
            book: layout.codebook(),
            whole: WholeLevels::new(&layout.codebook()),
            words: tile_codes(cpu, matrix.shape(), layout.bits, read_row)?,
            scales: Scales::Ggml(GgmlScales::new(cpu, matrix)?),
            group: layout.group_len,
            is_centered: layout.levels == Levels::Centered,
        })
    }

    pub(super) fn bytes(&self) -> usize {
        let scales = match &self.scales {
            Scales::Ranges(ranges) => ranges.bytes(),
            Scales::Ggml(scales) => scales.bytes(),
        };
        self.words.bytes() + scales
    }

    /// The matrix that these tiles were made from.
    pub(super) fn restore(&self, cpu: &Cpu, rows: usize, columns: usize) -> Packed {
        match &self.scales {
            Scales::Ranges(ranges) => {
                let row_bytes = columns * self.bits as usize / 8;
                let mut codes = vec![0; rows * row_bytes];
                cpu.pool.for_each_chunk(&mut codes, row_bytes, |start, stream| {
                    bits::pack(&self.row_codes(start / row_bytes)[..columns], self.bits, stream);
                });
                Packed::Blockwise(ranges.restore((rows, columns), self.group, codes))
            }
            Scales::Ggml(scales) => {
                let layout = scales.kind.describe();
                let row_bytes = columns / layout.block_len * layout.block_bytes;
                let mut bytes = vec![0; rows * row_bytes];
                cpu.pool.for_each_chunk(&mut bytes, row_bytes, |start, blocks| {
                    let codes = self.row_codes(start / row_bytes);
                    let parts = scales.row(start / row_bytes).zip(codes.chunks(layout.block_len));
                    for (block, (scales, codes)) in blocks.chunks_mut(layout.block_bytes).zip(parts)
                    {
                        layout.write(&scales, codes, block);
                    }
                });
                Packed::Ggml(Ggml { kind: scales.kind, rows, columns, bytes })
            }
        }
    }

    /// A row's codes, up to the end of its last unit.
    pub(super) fn row_codes(&self, row: usize) -> Vec<u8> {
        let bits = self.bits;
        let tile = self.words.tile(row / TILE_ROWS);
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
        let codes = self.row_codes(row);
        let scales = self.tile_scales(row / TILE_ROWS);
        let groups = out.chunks_mut(self.group).zip(codes.chunks(self.group));
        for (group, (out, codes)) in groups.enumerate() {
            let grid = self.grid(Portable, scales, group);
            let [step, offset] = grid.map(|rows| rows.to_array()[row % TILE_ROWS]);
            for (out, &code) in out.iter_mut().zip(codes) {
                *out = self.book.level(code) * step + offset;
            }
        }
    }

    /// What [`grid`](Self::grid) reads.
    #[inline(always)]
    pub(super) fn tile_scales(&self, tile: usize) -> &[u8] {
        match &self.scales {
            Scales::Ranges(ranges) => ranges.tile(tile),
            Scales::Ggml(scales) => scales.tile(tile),
        }
    }

    /// Each row's step and offset in one of a tile's groups.
    #[inline(always)]
    pub(super) fn grid<S: Simd>(&self, simd: S, tile: &[u8], group: usize) -> [S::F32; 2] {
        match &self.scales {
            Scales::Ranges(ranges) => ranges.grid(simd, tile, group),
            Scales::Ggml(scales) => scales.grid(simd, tile, group),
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
        let bits = self.bits;
        let table = self.book.table.map(|table| table.as_chunks().0);
        let unit = &self.words.tile(tile)[block / 2 * bits as usize..];
        let [step, offset] = self.grid(simd, self.tile_scales(tile), block * BLOCK / self.group);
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

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

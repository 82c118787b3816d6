//! Integer and NormalFloat codes, bit-packed, under a range per block.

use super::{Blocks, FloatType, Levels, Range, TASK_VALUES, bits, blocks_per_row};
use crate::error::check_len;
use crate::{Cpu, Error, Result};

/// Beyond this, steps and sums could overflow.
pub(crate) const LARGEST: f32 = 1e36;
pub(crate) const Q4_0_BLOCK: usize = 32;

/// A matrix in a blockwise format.
///
/// ```
/// # use halfbyte::ScaleRule;
/// # use halfbyte::format::{Blocks, Blockwise, Levels};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let matrix = halfbyte::format::Matrix::new(&[1.5f32; 64][..], 2, 32)?;
/// let (nf4, _) = Blockwise::encode(&cpu, matrix, Blocks::new(Levels::Nf4), ScaleRule::Max, None)?;
/// assert_eq!((nf4.shape(), nf4.codes().len()), ((2, 32), 32));
/// assert_eq!(nf4.decode(&cpu), [1.5; 64]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Blockwise {
    pub(crate) blocks: Blocks,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) codes: Vec<u8>,
    pub(crate) end_type: FloatType,
    /// Empty unless both ends are stored.
    pub(crate) lows: Vec<u8>,
    pub(crate) highs: Vec<u8>,
}

impl Blockwise {
    /// The bytes of llama.cpp's Q4_0 block: an `f16` scale, then code `i` low and `i + 16` high.
    pub const Q4_0_BLOCK_BYTES: usize = 2 + Q4_0_BLOCK / 2;

    /// Takes stored bytes, laid out as [`codes`](Self::codes) and [`ends`](Self::ends) are.
    pub fn from_parts(
        blocks: Blocks,
        (rows, columns): (usize, usize),
        codes: Vec<u8>,
        end_type: FloatType,
        [lows, highs]: [Vec<u8>; 2],
    ) -> Result<Self> {
        blocks.check()?;
        let len = rows.saturating_mul(columns);
        check_len("codes", codes.len(), 1, len.saturating_mul(blocks.bits() as usize).div_ceil(8))?;
        let count = blocks.count(len);
        let has_lows = blocks.range == Range::MinMax;
        check_len("the maxima's data", highs.len(), count, end_type.bytes())?;
        check_len(
            "the minima's data",
            lows.len(),
            count * usize::from(has_lows),
            end_type.bytes(),
        )?;
        let matrix = Self { blocks, rows, columns, codes, end_type, lows, highs };
        let is_sound =
            |&block: &usize| matrix.ends_of(block).iter().all(|end| end.abs() <= 8.0 * LARGEST);
        match (0..count).find(|block| !is_sound(block)) {
            Some(block) => {
                Err(Error::Scale(format!("the range of block {block} is NaN or too large")))
            }
            None => Ok(matrix),
        }
    }

    /// Reads llama.cpp's Q4_0 blocks.
    pub fn from_q4_0(rows: usize, columns: usize, bytes: &[u8]) -> Result<Self> {
        let per_row = blocks_per_row("Q4_0", columns, Q4_0_BLOCK)?;
        check_len(
            "the block data",
            bytes.len(),
            rows,
            per_row.saturating_mul(Self::Q4_0_BLOCK_BYTES),
        )?;
        let mut codes = Vec::with_capacity(rows * columns / 2);
        let mut scales = Vec::new();
        for block in bytes.chunks(Self::Q4_0_BLOCK_BYTES) {
            let scale = &block[..2];
            let pairs = block[2..].as_chunks().0;
            scales.extend(scale);
            codes.extend(pairs.iter().map(|[a, b]| a & 15 | b << 4));
            codes.extend(pairs.iter().map(|[a, b]| a >> 4 | b & 0xf0));
        }
        Self::from_parts(
            Blocks::new(Levels::Q4_0),
            (rows, columns),
            codes,
            FloatType::F16,
            [vec![], scales],
        )
    }

    /// The blocks as llama.cpp stores them, if the format is Q4_0.
    pub fn to_q4_0(&self) -> Option<Vec<u8>> {
        (self.blocks.levels == Levels::Q4_0).then(|| {
            let mut bytes = Vec::with_capacity(self.bytes());
            for (scale, codes) in self.highs.chunks(2).zip(self.codes.chunks(Q4_0_BLOCK / 2)) {
                bytes.extend(scale);
                let halves = codes.iter().zip(&codes[Q4_0_BLOCK / 4..]);
                bytes.extend(halves.flat_map(|(a, b)| [a & 15 | b << 4, a >> 4 | b & 0xf0]));
            }
            bytes
        })
    }

    /// The values, row by row.
    pub fn decode(&self, cpu: &Cpu) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        cpu.pool.for_each_chunk(&mut values, TASK_VALUES, |start, values| {
            self.decode_from(start, values)
        });
        values
    }

    pub(crate) fn decode_from(&self, start: usize, values: &mut [f32]) {
        let (book, block_len) = (self.blocks.codebook(), self.block_len());
        let mut codes = vec![0; values.len()];
        let mut done = 0;
        bits::unpack(&self.codes, self.blocks.bits(), start, &mut codes);
        for block in start / block_len..(start + values.len()).div_ceil(block_len) {
            let end = values.len().min((block + 1) * block_len - start);
            let [step, offset] = book.grid(self.ends_of(block));
            for (value, &code) in values[done..end].iter_mut().zip(&codes[done..]) {
                *value = book.level(code) * step + offset;
            }
            done = end;
        }
    }

    /// The format.
    pub fn blocks(&self) -> Blocks {
        self.blocks
    }

    /// The numbers of rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    /// The codes of the flattened matrix as a little-endian stream of bits.
    pub fn codes(&self) -> &[u8] {
        &self.codes
    }

    /// Each block's low and high end, little-endian. There are no lows under [`Range::Absmax`].
    pub fn ends(&self) -> (FloatType, [&[u8]; 2]) {
        (self.end_type, [&self.lows, &self.highs])
    }

    /// The bytes of the codes and ranges.
    pub fn bytes(&self) -> usize {
        self.codes.len() + self.lows.len() + self.highs.len()
    }

    pub(crate) fn block_len(&self) -> usize {
        self.blocks.block_len(self.rows * self.columns)
    }

    pub(crate) fn ends_of(&self, block: usize) -> [f32; 2] {
        let high = self.end_type.read(&self.highs, block);
        [if self.lows.is_empty() { -high } else { self.end_type.read(&self.lows, block) }, high]
    }

    pub(crate) fn push_ends(&mut self, [low, high]: [f32; 2]) {
        self.end_type.push(&mut self.highs, high);
        if self.blocks.range == Range::MinMax {
            self.end_type.push(&mut self.lows, low);
        }
    }
}

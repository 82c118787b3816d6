//! MXFP4: E2M1 values under a power of two for each block of 32.

use super::{TASK_VALUES, blocks_per_row, e2m1, e8m0};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Simd};
use crate::error::check_len;
use crate::{Cpu, Error, Result};

pub(crate) const BLOCK: usize = 32;
/// The codes of one block. Even columns are in the low nibbles.
pub(crate) type BlockCodes = [u8; BLOCK / 2];

/// A matrix in the Open Compute Project's MXFP4 format, at 4.25 bits a value.
///
/// A value is its E2M1 code times its block's E8M0 scale, which is a power of two. See
/// [Microscaling Data Formats for Deep Learning](https://arxiv.org/abs/2310.10537).
///
/// ```
/// # use halfbyte::ScaleRule;
/// # use halfbyte::format::{Matrix, Mxfp4};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let mxfp4 = Mxfp4::encode(&cpu, Matrix::new(&[1.5f32; 64][..], 2, 32)?, ScaleRule::Search)?;
/// let (codes, scales) = (mxfp4.codes().to_vec(), mxfp4.scales().to_vec());
/// assert_eq!((codes.len(), scales.len()), (32, 2));
///
/// let stored = Mxfp4::from_parts(2, 32, codes, scales)?;
/// assert_eq!(stored.decode(&cpu), [1.5; 64]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Mxfp4 {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) codes: Vec<u8>,
    pub(crate) scales: Vec<u8>,
}

impl Mxfp4 {
    /// The columns that share a scale. A matrix's width must divide by this.
    pub const BLOCK: usize = BLOCK;

    /// Takes stored bytes, laid out as [`codes`](Self::codes) and [`scales`](Self::scales) are.
    /// The scale 255, which is NaN, is refused.
    pub fn from_parts(
        rows: usize,
        columns: usize,
        codes: Vec<u8>,
        scales: Vec<u8>,
    ) -> Result<Self> {
        let blocks = blocks_per_row("MXFP4", columns, BLOCK)?;
        check_len("codes", codes.len(), rows, columns / 2)?;
        check_len("scales", scales.len(), rows, blocks)?;
        if scales.contains(&e8m0::NAN) {
            let index = scales.iter().take_while(|&&scale| scale != e8m0::NAN).count();
            let row = index / blocks;
            let block = index % blocks;
            return Err(Error::Scale(format!("the scale of row {row}, block {block} is NaN")));
        }
        Ok(Self { rows, columns, codes, scales })
    }

    /// The values, row by row.
    pub fn decode(&self, cpu: &Cpu) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        cpu.pool.for_each_chunk(&mut values, TASK_VALUES, |start, values| {
            let words = self.codes[start / 2..].as_chunks().0;
            let scales = &self.scales[start / BLOCK..];
            dispatch!(cpu.kernels(), |simd| {
                for (i, values) in values.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let scale = e8m0::decode(scales[i * LANES / BLOCK]);
                    let codes = simd.load_nibbles(u64::from_le_bytes(words[i]));
                    *values = (e2m1::decode_lanes(simd, codes) * simd.splat(scale)).to_array();
                }
            });
        });
        values
    }

    /// The numbers of rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    /// E2M1 codes, `rows` × `columns / 2` bytes, with even columns in the low nibbles.
    pub fn codes(&self) -> &[u8] {
        &self.codes
    }

    /// E8M0 block scales, `rows` × `columns / 32` bytes, row by row. A byte `e` means 2^(e − 127).
    pub fn scales(&self) -> &[u8] {
        &self.scales
    }
}

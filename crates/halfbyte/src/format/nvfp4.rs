//! NVFP4: E2M1 values, an E4M3 scale per block of 16, and one `f32` scale per tensor.

use super::{TASK_VALUES, blocks_per_row, e2m1, e4m3};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, Simd};
use crate::error::check_len;
use crate::{Cpu, Error, Result};
use std::ops::Range;

pub(crate) const BLOCK: usize = 16;
/// The codes of one block. Even columns are in the low nibbles.
pub(crate) type BlockCodes = [u8; BLOCK / 2];

/// A matrix in NVIDIA's NVFP4 format, at 4.5 bits a value.
///
/// A value is its E2M1 code times its block's E4M3 scale times the global scale.
///
/// ```
/// # use halfbyte::ScaleRule;
/// # use halfbyte::format::{Matrix, Nvfp4};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let nvfp4 = Nvfp4::encode(&cpu, Matrix::new(&[1.5f32; 64][..], 2, 32)?, ScaleRule::Search)?;
/// let (codes, scales) = (nvfp4.codes().to_vec(), nvfp4.scales().to_vec());
/// assert_eq!((codes.len(), scales.len()), (32, 4));
///
/// let stored = Nvfp4::from_parts(2, 32, codes, scales, nvfp4.global_scale())?;
/// assert_eq!(stored.slice(0..1, 16..32)?.decode(&cpu), nvfp4.decode(&cpu)[16..32]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Nvfp4 {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) codes: Vec<u8>,
    pub(crate) scales: Vec<u8>,
    pub(crate) global_scale: f32,
}

impl Nvfp4 {
    /// The columns that share a scale. A matrix's width must divide by this.
    pub const BLOCK: usize = BLOCK;

    /// Takes stored bytes, laid out as [`codes`](Self::codes) and [`scales`](Self::scales) are.
    /// NaN and negative scales are refused.
    pub fn from_parts(
        rows: usize,
        columns: usize,
        codes: Vec<u8>,
        scales: Vec<u8>,
        global_scale: f32,
    ) -> Result<Self> {
        let blocks = blocks_per_row("NVFP4", columns, BLOCK)?;
        check_len("codes", codes.len(), rows, columns / 2)?;
        check_len("scales", scales.len(), rows, blocks)?;
        Self::check_global_scale(global_scale)?;
        // Unlike a search that stops early, the maximum vectorizes.
        if scales.iter().fold(0, |largest, &scale| scale.max(largest)) > e4m3::MAX_CODE {
            let index = scales.iter().take_while(|&&scale| scale <= e4m3::MAX_CODE).count();
            let row = index / blocks;
            let block = index % blocks;
            return Err(Error::Scale(format!(
                "the scale of row {row}, block {block} is NaN or negative"
            )));
        }
        Ok(Self { rows, columns, codes, scales, global_scale })
    }

    /// Refuses a global scale, of weights or of inputs, that is not finite and positive.
    #[doc(hidden)]
    pub fn check_global_scale(scale: f32) -> Result<()> {
        if scale.is_finite() && scale > 0.0 {
            return Ok(());
        }
        Err(Error::Scale(format!("the global scale is {scale}, not finite and positive")))
    }

    /// One rank's part for tensor parallelism, with the same codes. Columns are cut between blocks.
    pub fn slice(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Self> {
        let fits = |range: &Range<usize>, len| range.start <= range.end && range.end <= len;
        let is_aligned = columns.start.is_multiple_of(BLOCK) && columns.end.is_multiple_of(BLOCK);
        if !(fits(&rows, self.rows) && fits(&columns, self.columns) && is_aligned) {
            return Err(Error::Shape(format!(
                "cannot take rows {rows:?} and columns {columns:?} of {} × {}; \
                 stay inside it, and cut columns at multiples of {BLOCK}",
                self.rows, self.columns
            )));
        }
        let take = |data: &[u8], per_byte: usize| {
            let part = |row: usize| {
                &data[(row * self.columns + columns.start) / per_byte..][..columns.len() / per_byte]
            };
            rows.clone().flat_map(part).copied().collect()
        };
        let (codes, scales) = (take(&self.codes, 2), take(&self.scales, BLOCK));
        Ok(Self { rows: rows.len(), columns: columns.len(), codes, scales, ..*self })
    }

    /// The values, row by row.
    pub fn decode(&self, cpu: &Cpu) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        cpu.pool.for_each_chunk(&mut values, TASK_VALUES, |start, values| {
            let words = self.codes[start / 2..].as_chunks().0;
            let scales = &self.scales[start / BLOCK..];
            dispatch!(cpu.kernels(), |simd| {
                for (i, values) in values.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
                    let scale = e4m3::decode(scales[i]) * self.global_scale;
                    let codes = simd.load_nibbles(u64::from_le_bytes(words[i]));
                    *values = (e2m1::decode_lanes(simd, codes) * simd.splat(scale)).to_array();
                }
            });
        });
        values
    }

    /// The global scale under which values up to `max_magnitude` fit.
    #[doc(hidden)]
    pub fn global_scale_for(max_magnitude: f32) -> f32 {
        global_scale(max_magnitude)
    }

    /// The numbers of rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    /// E2M1 codes, `rows` × `columns / 2` bytes, with even columns in the low nibbles.
    pub fn codes(&self) -> &[u8] {
        &self.codes
    }

    /// E4M3 block scales, `rows` × `columns / 16` bytes, row by row.
    pub fn scales(&self) -> &[u8] {
        &self.scales
    }

    /// The factor on every value.
    pub fn global_scale(&self) -> f32 {
        self.global_scale
    }
}

/// Maps the largest magnitude to the largest code under the largest block scale.
pub(crate) fn global_scale(max_magnitude: f32) -> f32 {
    if max_magnitude == 0.0 {
        return 1.0;
    }
    // The floor keeps every block's step normal and the reciprocal, which some layouts store, finite.
    (max_magnitude / (e2m1::MAX * e4m3::MAX)).max(f32::MIN_POSITIVE / e4m3::MIN)
}

//! llama.cpp's Q8_0: blocks of 32 signed bytes under one `f16` scale.

use super::float::{Float, with_floats};
use super::{FloatType, Matrix, TASK_VALUES, blocks_per_row};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::error::check_len;
use crate::{Cpu, Error, Result};
use bytemuck::{Pod, Zeroable};
use half::f16;

pub(crate) const BLOCK: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block {
    scale: [u8; 2],
    pub(crate) codes: [i8; BLOCK],
}
const _: () = assert!(size_of::<Block>() == 34);

impl Block {
    pub(crate) fn scale(&self) -> f16 {
        f16::from_le_bytes(self.scale)
    }

    /// llama.cpp's rule: divide by the unrounded scale, and round halves away from zero.
    #[inline(always)]
    fn encode<S: Simd, T: Float>(simd: S, values: &[T; BLOCK]) -> Self {
        let mut scale = T::max_magnitude(values) / 127.0;
        // Here `f16` has so few steps that llama.cpp's rule loses the block.
        if scale < 16.0 * f16::MIN_POSITIVE_SUBNORMAL.to_f32_const() {
            scale = FloatType::F16.round_up(scale);
        }
        let inverse = simd.splat(if scale.is_normal() { 1.0 / scale } else { 0.0 });
        let almost_half = simd.splat(0.5f32.next_down()).to_bits();
        let mut codes = [[0; LANES]; BLOCK / LANES];
        for (codes, values) in codes.iter_mut().zip(values.as_chunks().0) {
            let scaled = T::load(simd, values) * inverse;
            let nudge = (scaled.to_bits() & simd.splat_int(i32::MIN)) | almost_half;
            *codes = (scaled + nudge.as_floats()).truncate().to_i8();
        }
        Self { scale: simd.splat(scale).to_f16()[0].to_le_bytes(), codes: bytemuck::cast(codes) }
    }
}

/// A matrix in llama.cpp's Q8_0 format, at 8.5 bits a value.
///
/// ```
/// # use halfbyte::format::{Matrix, Q8_0};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let q8_0 = Q8_0::encode(&cpu, Matrix::new(&[127f32; 32][..], 1, 32)?)?;
/// assert_eq!(Q8_0::from_bytes(1, 32, q8_0.as_bytes())?.decode(&cpu), [127.0; 32]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Q8_0 {
    rows: usize,
    columns: usize,
    pub(crate) blocks: Vec<Block>,
}

impl Q8_0 {
    /// The columns that share a scale. A matrix's width must divide by this.
    pub const BLOCK: usize = BLOCK;
    /// The bytes of a block: a little-endian `f16` scale, then 32 signed codes.
    pub const BLOCK_BYTES: usize = size_of::<Block>();

    /// Encodes `matrix` to the bytes that llama.cpp gives, except in blocks below 1.2e-4.
    pub fn encode(cpu: &Cpu, matrix: Matrix) -> Result<Self> {
        let Matrix { values, rows, columns } = matrix;
        let mut blocks = vec![Block::zeroed(); rows * blocks_per_row("Q8_0", columns, BLOCK)?];
        let largest = matrix.max_magnitude(cpu)?;
        if f16::from_f32(largest / 127.0).is_infinite() {
            return Err(Error::Scale(format!("{largest:e} is too large for Q8_0's 16-bit scales")));
        }
        cpu.pool.for_each_chunk(&mut blocks, TASK_VALUES / BLOCK, |start, blocks| {
            with_floats!(values, |values| dispatch!(cpu.kernels(), |simd| {
                for (block, values) in blocks.iter_mut().zip(&values.as_chunks().0[start..]) {
                    *block = Block::encode(simd, values);
                }
            }));
        });
        Ok(Self { rows, columns, blocks })
    }

    /// Copies stored blocks. NaN and infinite scales are refused.
    pub fn from_bytes(rows: usize, columns: usize, bytes: &[u8]) -> Result<Self> {
        let per_row = blocks_per_row("Q8_0", columns, BLOCK)?;
        check_len("the block data", bytes.len(), rows, per_row.saturating_mul(Self::BLOCK_BYTES))?;
        let blocks: &[Block] = bytemuck::cast_slice(bytes);
        if let Some(index) = blocks.iter().position(|block| !block.scale().is_finite()) {
            let row = index / per_row;
            let block = index % per_row;
            return Err(Error::Scale(format!(
                "the scale of row {row}, block {block} is NaN or infinite"
            )));
        }
        Ok(Self { rows, columns, blocks: blocks.to_vec() })
    }

    /// The values, row by row.
    pub fn decode(&self, cpu: &Cpu) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        cpu.pool.for_each_chunk(&mut values, TASK_VALUES, |start, values| {
            for (values, block) in values.chunks_mut(BLOCK).zip(&self.blocks[start / BLOCK..]) {
                let scale = block.scale().to_f32();
                values.copy_from_slice(&block.codes.map(|code| f32::from(code) * scale));
            }
        });
        values
    }

    /// The numbers of rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    /// The blocks, row by row, as GGUF stores them.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.blocks)
    }
}

//! Momentum packed in blocks of 4-bit codes. Blocks that are not whole vectors take the scalar
//! reference, which gives the same bytes.

use super::noise::{NOISE_BITS, Noise};
use super::span::{Cuts, Lookahead};
use super::state::StateSizes;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Number, Simd};
use crate::format::float::Float;
use std::ops::Range;

pub(super) const DEFAULT_BLOCK: usize = 2 * LANES;
const TOP: f32 = 7.0;
const ZERO_CODE: i32 = 8;
const RESIDUAL_UNITS: f32 = i16::MAX as f32;
/// Adding this leaves the nearest integer in the low bits.
pub(super) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
/// Momentum below this is dropped before it decays into subnormals, which are slow.
pub(super) const NEGLIGIBLE: f32 = 1e-30;
/// The scale that Avalanche4Bit's original gives a block of zeros.
const ZERO_SCALE: f32 = 1e-12 / TOP;

/// Drops a value that is negligible.
#[inline(always)]
pub(super) fn flush(value: f32) -> f32 {
    if value.abs() > NEGLIGIBLE { value } else { 0.0 }
}

/// A run of whole blocks. With no buffers it stands for no momentum: it reads as zeros.
#[derive(Debug)]
pub(super) struct Momentum<'a> {
    pub(super) block: usize,
    pub(super) codes: &'a mut [u8],
    pub(super) scales: &'a mut [f32],
    pub(super) residual: &'a mut [i16],
}

impl Momentum<'_> {
    pub(super) fn sizes(len: usize, block: usize, lossless: bool) -> StateSizes {
        let (scales, padded) = (len.div_ceil(block), len.next_multiple_of(block));
        let residual = if lossless { padded } else { 0 };
        StateSizes { codes: padded / 2, scales, residual, ..StateSizes::default() }
    }

    /// The part of each task.
    pub(super) fn split(&mut self, cuts: Cuts) -> impl Iterator<Item = Momentum<'_>> {
        let block = self.block;
        let mut codes = self.codes.chunks_mut(cuts.task / 2);
        let mut scales = self.scales.chunks_mut(cuts.task / block);
        let mut residual = self.residual.chunks_mut(cuts.task);
        std::iter::repeat_with(move || Momentum {
            block,
            codes: codes.next().unwrap_or_default(),
            scales: scales.next().unwrap_or_default(),
            residual: residual.next().unwrap_or_default(),
        })
    }

    /// The codes and scales of `range`, which is whole blocks of the default kind.
    #[inline(always)]
    pub(super) fn plain_blocks(&self, range: Range<usize>) -> (&[[[u8; LANES / 2]; 2]], &[f32]) {
        let first = range.start / DEFAULT_BLOCK;
        let count = range.len() / DEFAULT_BLOCK;
        (&self.codes.as_chunks().0.as_chunks().0[first..][..count], &self.scales[first..][..count])
    }

    /// Whether there is momentum, in blocks of the default size and without residuals.
    pub(super) fn is_plain(&self) -> bool {
        self.block == DEFAULT_BLOCK && self.residual.is_empty() && !self.codes.is_empty()
    }

    fn is_scalar<S: Simd>(&self) -> bool {
        S::IS_SCALAR || !self.block.is_multiple_of(LANES)
    }

    /// Fills `values`, which are whole blocks, from index `start` on.
    #[inline(always)]
    pub(super) fn decode<S: Simd>(
        &self,
        simd: S,
        start: usize,
        values: &mut [f32],
        ahead: Lookahead,
    ) {
        match (self.block, self.residual.is_empty()) {
            _ if self.codes.is_empty() => values.fill(0.0),
            _ if self.is_scalar::<S>() => self.decode_scalar(start, values),
            // The default size gets loops of a known length.
            (DEFAULT_BLOCK, true) => self.decode_lanes::<S, false>(simd, 2, start, values, ahead),
            (DEFAULT_BLOCK, false) => self.decode_lanes::<S, true>(simd, 2, start, values, ahead),
            (block, true) => {
                self.decode_lanes::<S, false>(simd, block / LANES, start, values, ahead)
            }
            (block, false) => {
                self.decode_lanes::<S, true>(simd, block / LANES, start, values, ahead)
            }
        }
    }

    /// Stores `values`, which are whole blocks, from index `start` on. Without `noise` they are
    /// rounded to the nearest code.
    #[inline(always)]
    pub(super) fn encode<S: Simd>(
        &mut self,
        simd: S,
        start: usize,
        values: &[f32],
        noise: Option<Noise>,
        ahead: Lookahead,
    ) {
        match (self.block, self.residual.is_empty()) {
            _ if self.codes.is_empty() => {}
            _ if self.is_scalar::<S>() => self.encode_scalar(start, values, noise),
            (DEFAULT_BLOCK, true) => {
                self.encode_lanes::<S, false>(simd, 2, start, values, noise, ahead)
            }
            (DEFAULT_BLOCK, false) => {
                self.encode_lanes::<S, true>(simd, 2, start, values, noise, ahead)
            }
            (block, true) => {
                self.encode_lanes::<S, false>(simd, block / LANES, start, values, noise, ahead)
            }
            (block, false) => {
                self.encode_lanes::<S, true>(simd, block / LANES, start, values, noise, ahead)
            }
        }
    }

    fn decode_scalar(&self, start: usize, values: &mut [f32]) {
        for (index, value) in (start..).zip(values) {
            let code = i32::from(self.codes[index / 2] >> (index % 2 * 4) & 15) - ZERO_CODE;
            let rest = self.residual.get(index).map_or(0.0, |&rest| f32::from(rest));
            *value =
                (code as f32 + rest * RESIDUAL_UNITS.recip()) * self.scales[index / self.block];
        }
    }

    fn encode_scalar(&mut self, start: usize, values: &[f32], noise: Option<Noise>) {
        for (first, block) in (start..).step_by(self.block).zip(values.chunks(self.block)) {
            let (scale, inverse) = scale_for(Float::max_magnitude(block));
            self.scales[first / self.block] = scale;
            for (index, value) in (first..).zip(block) {
                let exact = value * inverse;
                let code = match noise {
                    Some(noise) => {
                        let offset = f32::from_bits((FIXED_ZERO | noise.get(index - start)) as u32);
                        value.fma(inverse * FIXED_ONE, offset).to_bits() as i32 >> NOISE_BITS & 15
                    }
                    None => exact.round_ties_even() as i32 + ZERO_CODE,
                };
                let byte = &mut self.codes[index / 2];
                *byte = if index % 2 == 0 { code as u8 } else { *byte | (code as u8) << 4 };
                if let Some(rest) = self.residual.get_mut(index) {
                    *rest = ((exact - (code - ZERO_CODE) as f32) * RESIDUAL_UNITS).round_ties_even()
                        as i16;
                }
            }
        }
    }

    #[inline(always)]
    fn decode_lanes<S: Simd, const LOSSLESS: bool>(
        &self,
        simd: S,
        vectors: usize,
        start: usize,
        values: &mut [f32],
        mut ahead: Lookahead,
    ) {
        let words = self.codes[start / 2..].as_chunks().0.chunks_exact(vectors);
        let scales = &self.scales[start / (vectors * LANES)..];
        let mut residual = self.residual.as_chunks().0.iter().skip(start / LANES);
        let blocks = values.as_chunks_mut().0.chunks_exact_mut(vectors);
        for ((block, words), &scale) in blocks.zip(words).zip(scales) {
            for (values, word) in block.iter_mut().zip(words) {
                ahead.request(simd);
                *values = if LOSSLESS && let Some(rests) = residual.next() {
                    let rests =
                        simd.load_i16(rests).to_floats() * simd.splat(RESIDUAL_UNITS.recip());
                    (simd.load_levels(word, simd.splat(1.0)) + rests) * simd.splat(scale)
                } else {
                    simd.load_levels(word, simd.splat(scale))
                }
                .to_array();
            }
        }
    }

    #[inline(always)]
    fn encode_lanes<S: Simd, const LOSSLESS: bool>(
        &mut self,
        simd: S,
        vectors: usize,
        start: usize,
        values: &[f32],
        noise: Option<Noise>,
        mut ahead: Lookahead,
    ) {
        let is_stochastic = noise.is_some();
        let mut noise = noise.unwrap_or_default().lanes(simd, FIXED_ZERO);
        let groups = values.as_chunks::<LANES>().0.chunks(LANES * vectors);
        let words = self.codes[start / 2..].as_chunks_mut().0.chunks_mut(LANES * vectors);
        let scales = self.scales[start / (vectors * LANES)..].chunks_mut(LANES);
        let mut residual = self.residual.as_chunks_mut::<LANES>().0.iter_mut().skip(start / LANES);
        for ((group, words), scales) in groups.zip(words).zip(scales) {
            // Told that the group is whole, the compiler keeps its maxima in registers.
            let (own_scales, inverses) = match group.get(..LANES * vectors) {
                Some(whole) => scales_for(simd, whole, vectors),
                None => scales_for(simd, group, vectors),
            };
            match <&mut [f32; LANES]>::try_from(&mut *scales) {
                Ok(all) if group.len() == LANES * vectors => *all = own_scales,
                _ => scales[..group.len() / vectors]
                    .copy_from_slice(&own_scales[..group.len() / vectors]),
            }
            let blocks = group.chunks_exact(vectors).zip(words.chunks_exact_mut(vectors));
            for ((block, words), &inverse) in blocks.zip(&inverses) {
                let mut pair = [simd.splat_int(0); 2];
                for (index, values) in block.iter().enumerate() {
                    ahead.request(simd);
                    let (values, inverse) = (simd.load(values), simd.splat(inverse));
                    let exact = values * inverse * simd.splat(FIXED_ONE.recip());
                    let fixed = if is_stochastic {
                        values.fma(inverse, noise.draw().as_floats()).to_bits()
                    } else {
                        let rounded = exact + simd.splat(ROUNDER + ZERO_CODE as f32);
                        (rounded.to_bits() & simd.splat_int(15)).shift_left(NOISE_BITS)
                    };
                    match vectors {
                        2 => pair[index] = fixed,
                        _ => words[index] = fixed.to_nibbles().to_le_bytes(),
                    }
                    if LOSSLESS && let Some(rests) = residual.next() {
                        let codes = fixed.shift_right(NOISE_BITS) & simd.splat_int(15);
                        let levels = codes - simd.splat_int(ZERO_CODE);
                        let rest = exact - levels.to_floats();
                        let rest = rest * simd.splat(RESIDUAL_UNITS) + simd.splat(ROUNDER);
                        *rests = bytemuck::cast((rest.to_bits() & simd.splat_int(0xffff)).to_u16());
                    }
                }
                if vectors == 2 {
                    words.copy_from_slice(&pair[0].to_nibbles_with(pair[1]).map(u64::to_le_bytes));
                }
            }
        }
    }
}

/// Stochastic rounding works in fixed point, with as many fractional bits as the noise has.
const FIXED_ONE: f32 = (1 << NOISE_BITS) as f32;
/// The bits of 2²³ plus the fixed-point code of zero. Floats of that size are a unit apart, so one
/// multiply-add scales a value, adds the noise and leaves the code in the third byte.
const FIXED_ZERO: i32 = ((1 << 23) as f32).to_bits() as i32 | ZERO_CODE << NOISE_BITS;

/// A block's scale, and the factor that turns its values into codes.
fn scale_for(largest: f32) -> (f32, f32) {
    if NEGLIGIBLE < largest { (largest / TOP, TOP / largest) } else { (ZERO_SCALE, 0.0) }
}

/// [`scale_for`] on up to sixteen blocks at once, with factors that give fixed-point codes.
#[inline(always)]
fn scales_for<S: Simd>(
    simd: S,
    blocks: &[[f32; LANES]],
    vectors: usize,
) -> ([f32; LANES], [f32; LANES]) {
    let mut maxima = [simd.splat(0.0); LANES];
    for (largest, block) in maxima.iter_mut().zip(blocks.chunks_exact(vectors)) {
        *largest = simd.load(&block[0]).abs();
        for values in &block[1..] {
            *largest = largest.max(simd.load(values).abs());
        }
    }
    let largest = S::F32::largest_of_each(maxima);
    let top = simd.splat(TOP);
    let matters = simd.splat(NEGLIGIBLE).less_than(largest);
    let scales = matters.select((largest / top).to_bits(), simd.splat(ZERO_SCALE).to_bits());
    (
        scales.as_floats().to_array(),
        (matters & (top / largest * simd.splat(FIXED_ONE)).to_bits()).as_floats().to_array(),
    )
}

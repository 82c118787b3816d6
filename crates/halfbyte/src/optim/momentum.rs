//! Momentum packed in blocks of 4-bit codes. Blocks that are not whole vectors take the scalar
//! reference, which gives the same bytes.

use super::noise::{NOISE_BITS, Noise, NoiseLanes};
use super::span::Cuts;
use super::state::StateSizes;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Simd};
use crate::format::float::Float;

const TOP: f32 = 7.0;
const ZERO_CODE: i32 = 8;
const RESIDUAL_UNITS: f32 = i16::MAX as f32;
/// Adding this leaves the nearest integer in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
/// Momentum below this is dropped before it decays into subnormals, which are slow.
const NEGLIGIBLE: f32 = 1e-30;
/// The scale that Avalanche4Bit's original gives a block of zeros.
const ZERO_SCALE: f32 = 1e-12 / TOP;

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

    /// Fills `values`, which are whole blocks, from index `start` on.
    #[inline(always)]
    pub(super) fn decode<S: Simd>(&self, simd: S, start: usize, values: &mut [f32]) {
        match self.block {
            _ if self.codes.is_empty() => values.fill(0.0),
            _ if S::IS_SCALAR || !self.block.is_multiple_of(LANES) => {
                self.decode_scalar(start, values)
            }
            // The default size gets loops of a known length.
            32 if self.residual.is_empty() => self.decode_lanes::<S, false>(simd, 2, start, values),
            block if self.residual.is_empty() => {
                self.decode_lanes::<S, false>(simd, block / LANES, start, values)
            }
            block => self.decode_lanes::<S, true>(simd, block / LANES, start, values),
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
    ) {
        match (self.block, noise) {
            _ if self.codes.is_empty() => {}
            _ if S::IS_SCALAR || !self.block.is_multiple_of(LANES) => {
                self.encode_scalar(start, values, noise)
            }
            (32, Some(_)) if self.residual.is_empty() => {
                self.encode_lanes(simd, 2, start, values, noise, false)
            }
            (block, _) => {
                let lossless = !self.residual.is_empty();
                self.encode_lanes(simd, block / LANES, start, values, noise, lossless);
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
                        ((exact * FIXED_ONE + FIXED_ZERO) as i32 + noise.get(index - start))
                            >> NOISE_BITS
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
    ) {
        let words = self.codes[start / 2..].as_chunks().0.chunks_exact(vectors);
        let scales = &self.scales[start / (vectors * LANES)..];
        let mut residual = self.residual.as_chunks().0.iter().skip(start / LANES);
        for ((block, words), &scale) in
            values.as_chunks_mut().0.chunks_exact_mut(vectors).zip(words).zip(scales)
        {
            for (values, &word) in block.iter_mut().zip(words) {
                let mut levels = (simd.load_nibbles(u64::from_le_bytes(word))
                    - simd.splat_int(ZERO_CODE))
                .to_floats();
                if LOSSLESS && let Some(rests) = residual.next() {
                    levels = levels
                        + simd.load_i16(rests).to_floats() * simd.splat(RESIDUAL_UNITS.recip());
                }
                *values = (levels * simd.splat(scale)).to_array();
            }
        }
    }

    #[inline(always)]
    fn encode_lanes<S: Simd>(
        &mut self,
        simd: S,
        vectors: usize,
        start: usize,
        values: &[f32],
        noise: Option<Noise>,
        lossless: bool,
    ) {
        let (is_stochastic, mut noise) = (noise.is_some(), noise.unwrap_or_default().lanes(simd));
        let values = values.as_chunks::<LANES>().0;
        let mut words = self.codes[start / 2..].as_chunks_mut().0.chunks_exact_mut(vectors);
        let mut residual = self.residual.as_chunks_mut::<LANES>().0.iter_mut().skip(start / LANES);
        let scales = self.scales[start / (vectors * LANES)..].chunks_mut(LANES);
        for (blocks, scales) in values.chunks(LANES * vectors).zip(scales) {
            let (own_scales, inverses) = scales_for(simd, blocks, vectors);
            for (i, (block, words)) in blocks.chunks_exact(vectors).zip(&mut words).enumerate() {
                scales[i] = own_scales[i];
                for (values, word) in block.iter().zip(words) {
                    let exact = simd.load(values) * simd.splat(inverses[i]);
                    let codes = round(simd, exact, is_stochastic.then_some(&mut noise));
                    *word = codes.to_nibbles().to_le_bytes();
                    if lossless && let Some(rests) = residual.next() {
                        let rest = exact - (codes - simd.splat_int(ZERO_CODE)).to_floats();
                        let rest =
                            (rest * simd.splat(RESIDUAL_UNITS) + simd.splat(ROUNDER)).to_bits();
                        *rests = bytemuck::cast((rest & simd.splat_int(0xffff)).to_u16());
                    }
                }
            }
        }
    }
}

/// Stochastic rounding works in fixed point, with as many fractional bits as the noise has.
const FIXED_ONE: f32 = (1 << NOISE_BITS) as f32;
const FIXED_ZERO: f32 = ZERO_CODE as f32 * FIXED_ONE + 0.5;

#[inline(always)]
fn round<S: Simd>(simd: S, exact: S::F32, noise: Option<&mut NoiseLanes<S>>) -> S::I32 {
    match noise {
        Some(noise) => {
            let fixed = (exact * simd.splat(FIXED_ONE) + simd.splat(FIXED_ZERO)).truncate();
            (fixed + noise.draw()).shift_right(NOISE_BITS)
        }
        None => (exact + simd.splat(ROUNDER + ZERO_CODE as f32)).to_bits() & simd.splat_int(15),
    }
}

/// A block's scale, and the factor that turns its values into codes.
fn scale_for(largest: f32) -> (f32, f32) {
    if NEGLIGIBLE < largest { (largest / TOP, TOP / largest) } else { (ZERO_SCALE, 0.0) }
}

/// [`scale_for`] on up to sixteen blocks at once.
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
    let (top, matters) = (simd.splat(TOP), simd.splat(NEGLIGIBLE).less_than(largest));
    let scales = matters.select((largest / top).to_bits(), simd.splat(ZERO_SCALE).to_bits());
    (scales.as_floats().to_array(), (matters & (top / largest).to_bits()).as_floats().to_array())
}

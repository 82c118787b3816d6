//! Random numbers for stochastic rounding, as a function of the seed and the place.
//!
//! Value `i` of a span gets `offset + i · stride` modulo 2¹⁶, with both drawn afresh for
//! each span and step. Any two values' numbers are then as good as independent, which is all that
//! the mean and variance of the rounding errors depend on, at one addition per vector.

use crate::cpu::simd::{IntVector, LANES, Simd};

pub(super) const NOISE_BITS: u32 = 16;

/// A source of independent sources.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Noise(u64);

impl Noise {
    /// The sources for one step of one parameter: for its momentum, and for its weights.
    pub(super) fn for_step(seed: u64, parameter: u64, step: u64) -> [Self; 2] {
        let source = Self(0).branch(seed).branch(parameter).branch(step);
        [source.branch(0), source.branch(1)]
    }

    /// The source for the span that starts at `index`.
    #[inline(always)]
    pub(super) fn at(self, index: usize) -> Self {
        self.branch(index as u64)
    }

    /// Output `key` of a SplitMix64 generator.
    #[inline(always)]
    fn branch(self, key: u64) -> Self {
        let x = self.0.wrapping_add(key.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(x ^ x >> 31)
    }

    /// The number for value `i` of a span.
    #[inline(always)]
    pub(super) fn get(self, i: usize) -> i32 {
        (self.0 as u16).wrapping_add(self.stride().wrapping_mul(i as u16)).into()
    }

    #[inline(always)]
    fn stride(self) -> u16 {
        (self.0 >> 32) as u16
    }

    /// The numbers, each under the bits of `high`.
    #[inline(always)]
    pub(super) fn lanes<S: Simd>(self, simd: S, high: i32) -> NoiseLanes<S> {
        let numbers = simd.load_ints(&std::array::from_fn(|i| high | self.get(i)));
        NoiseLanes {
            numbers,
            stride: simd.splat_int(self.stride().wrapping_mul(LANES as u16).into()),
        }
    }
}

/// A span's numbers, a vector at a time.
pub(super) struct NoiseLanes<S: Simd> {
    numbers: S::I32,
    stride: S::I32,
}

impl<S: Simd> NoiseLanes<S> {
    #[inline(always)]
    pub(super) fn draw(&mut self) -> S::I32 {
        let numbers = self.numbers;
        self.numbers = numbers.add_u16(self.stride);
        numbers
    }
}

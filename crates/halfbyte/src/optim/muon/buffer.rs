//! Muon's momentum, in 32, 8 or 4 bits. It is rounded to the nearest code, which trains better here
//! than stochastic rounding does.

use crate::cpu::simd::Simd;
use crate::format::float::Float;
use crate::optim::StateSizes;
use crate::optim::momentum::{DEFAULT_BLOCK, Momentum, NEGLIGIBLE, ROUNDER};
use crate::optim::span::Lookahead;

pub(super) enum Buffer<'a> {
    Floats(&'a mut [f32]),
    Bytes { codes: &'a mut [u8], scales: &'a mut [f32] },
    Nibbles(Momentum<'a>),
}

impl<'a> Buffer<'a> {
    /// For `count` matrices of `len` values. No block spans two, so each is rounded as if alone.
    pub(super) fn sizes(bits: u32, count: usize, len: usize) -> StateSizes {
        let scales = count * len.div_ceil(DEFAULT_BLOCK);
        match bits {
            32 => StateSizes { momentum: count * len, ..StateSizes::default() },
            _ => StateSizes {
                codes: scales * DEFAULT_BLOCK * bits as usize / 8,
                scales,
                ..StateSizes::default()
            },
        }
    }

    pub(super) fn new(
        bits: u32,
        floats: &'a mut [f32],
        codes: &'a mut [u8],
        scales: &'a mut [f32],
    ) -> Self {
        match bits {
            32 => Self::Floats(floats),
            8 => Self::Bytes { codes, scales },
            _ => Self::Nibbles(Momentum { block: DEFAULT_BLOCK, codes, scales, residual: &mut [] }),
        }
    }

    pub(super) fn reborrow(&mut self) -> Buffer<'_> {
        match self {
            Self::Floats(values) => Buffer::Floats(values),
            Self::Bytes { codes, scales } => Buffer::Bytes { codes, scales },
            Self::Nibbles(Momentum { codes, scales, .. }) => Buffer::new(4, &mut [], codes, scales),
        }
    }

    /// Parts of `len` values each, filled up to whole blocks where there are any.
    pub(super) fn split(self, len: usize) -> Vec<Self> {
        let (blocks, padded) = (len.div_ceil(DEFAULT_BLOCK), len.next_multiple_of(DEFAULT_BLOCK));
        match self {
            Self::Floats(values) => values.chunks_mut(len).map(Self::Floats).collect(),
            Self::Bytes { codes, scales } => {
                let parts = codes.chunks_mut(padded).zip(scales.chunks_mut(blocks));
                parts.map(|(codes, scales)| Self::Bytes { codes, scales }).collect()
            }
            Self::Nibbles(Momentum { block, codes, scales, .. }) => {
                let parts = codes.chunks_mut(padded / 2).zip(scales.chunks_mut(blocks));
                parts
                    .map(|(codes, scales)| {
                        Self::Nibbles(Momentum { block, codes, scales, residual: &mut [] })
                    })
                    .collect()
            }
        }
    }

    /// Lets `change` alter the values from `start` on. `room` holds them, in whole blocks.
    #[inline(always)]
    pub(super) fn modify<S: Simd>(
        &mut self,
        simd: S,
        start: usize,
        room: &mut [f32],
        ahead: Lookahead,
        change: impl FnOnce(&mut [f32]),
    ) {
        if let Self::Floats(values) = self {
            let end = values.len().min(start + room.len());
            return change(&mut values[start..end]);
        }
        self.decode(simd, start, room, ahead);
        change(room);
        self.encode(simd, start, room, ahead);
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
        match self {
            Self::Floats(stored) => {
                values.iter_mut().zip(&stored[start..]).for_each(|(to, from)| *to = *from)
            }
            Self::Bytes { codes, scales } => {
                let codes = codes[start..].as_chunks::<DEFAULT_BLOCK>().0;
                let blocks = codes.iter().zip(&scales[start / DEFAULT_BLOCK..]);
                for (values, (codes, &scale)) in
                    values.as_chunks_mut::<DEFAULT_BLOCK>().0.iter_mut().zip(blocks)
                {
                    decode_bytes(codes, scale, values);
                }
            }
            Self::Nibbles(momentum) => momentum.decode(simd, start, values, ahead),
        }
    }

    /// Stores `values`, which are whole blocks, from index `start` on.
    #[inline(always)]
    pub(super) fn encode<S: Simd>(
        &mut self,
        simd: S,
        start: usize,
        values: &[f32],
        ahead: Lookahead,
    ) {
        match self {
            Self::Floats(stored) => {
                stored[start..].iter_mut().zip(values).for_each(|(to, from)| *to = *from)
            }
            Self::Bytes { codes, scales } => {
                let codes = codes[start..].as_chunks_mut::<DEFAULT_BLOCK>().0;
                let blocks = codes.iter_mut().zip(&mut scales[start / DEFAULT_BLOCK..]);
                for (values, (codes, scale)) in
                    values.as_chunks::<DEFAULT_BLOCK>().0.iter().zip(blocks)
                {
                    *scale = encode_bytes(values, codes);
                }
            }
            Self::Nibbles(momentum) => momentum.encode(simd, start, values, None, ahead),
        }
    }
}

#[inline(always)]
pub(super) fn decode_bytes(codes: &[u8], scale: f32, values: &mut [f32]) {
    for (value, &code) in values.iter_mut().zip(codes) {
        *value = f32::from(code as i8) * scale;
    }
}

/// Rounds to signed codes, and returns their scale.
#[inline(always)]
pub(super) fn encode_bytes(values: &[f32], codes: &mut [u8]) -> f32 {
    let largest = Float::max_magnitude(values);
    let inverse = if largest > NEGLIGIBLE { 127.0 / largest } else { 0.0 };
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * inverse + ROUNDER).to_bits() as u8;
    }
    largest / 127.0
}

//! Muon's momentum, in 32, 8 or 4 bits. It is rounded to the nearest code, which trains better here
//! than stochastic rounding does.

use crate::cpu::simd::Simd;
use crate::format::float::Float;
use crate::optim::momentum::{DEFAULT_BLOCK, Momentum, NEGLIGIBLE, ROUNDER};
use crate::optim::span::Lookahead;
use crate::optim::{StateMut, StateSizes};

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

    pub(super) fn new(bits: u32, state: &'a mut StateMut) -> Self {
        let StateMut { momentum, codes, scales, residual, .. } = state;
        match bits {
            32 => Self::Floats(momentum),
            8 => Self::Bytes { codes, scales },
            _ => Self::Nibbles(Momentum { block: DEFAULT_BLOCK, codes, scales, residual }),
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
        match self {
            Self::Floats(values) => {
                let end = values.len().min(start + room.len());
                change(&mut values[start..end]);
            }
            Self::Bytes { codes, scales } => {
                let (codes, scales) = (
                    codes[start..].as_chunks_mut::<DEFAULT_BLOCK>().0,
                    &mut scales[start / DEFAULT_BLOCK..],
                );
                for ((values, codes), scale) in
                    room.as_chunks_mut().0.iter_mut().zip(&*codes).zip(&*scales)
                {
                    *values = codes.map(|code| f32::from(code as i8) * scale);
                }
                change(room);
                for ((values, codes), scale) in
                    room.as_chunks::<DEFAULT_BLOCK>().0.iter().zip(codes).zip(scales)
                {
                    let largest = Float::max_magnitude(values);
                    let inverse = if largest > NEGLIGIBLE { 127.0 / largest } else { 0.0 };
                    (*codes, *scale) = (
                        values.map(|value| (value * inverse + ROUNDER).to_bits() as u8),
                        largest / 127.0,
                    );
                }
            }
            Self::Nibbles(momentum) => {
                momentum.decode(simd, start, room, ahead);
                change(room);
                momentum.encode(simd, start, room, None, ahead);
            }
        }
    }
}

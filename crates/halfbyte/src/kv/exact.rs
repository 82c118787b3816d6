//! Tokens in 16 bits.

use super::{PAGE_TOKENS, Shape, Side};
use crate::Kernels;
use crate::cpu::aligned::Aligned;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Simd, load_partial};
use crate::format::float::Float;
use half::f16;

/// Up to a page of one side's tokens, for every head.
///
/// Each head is the right-hand side of its product, so attention never sums across lanes: keys are
/// `[channel][token]` and values `[token][channel]`.
#[derive(Debug, Clone)]
pub(super) struct Exact {
    values: Aligned<f16>,
    side: Side,
    shape: Shape,
    /// The room for tokens, in whole vectors.
    tokens: usize,
    largest: f32,
    /// The power of two that the stored values are multiples of.
    unit: f32,
}

impl Exact {
    pub(super) fn new(side: Side, shape: Shape, tokens: usize) -> Self {
        let tokens = tokens.next_multiple_of(LANES);
        let values = Aligned::zeroed(shape.heads * shape.channels() * tokens);
        Self { values, side, shape, tokens, largest: 0.0, unit: 1.0 }
    }

    pub(super) fn bytes_for(shape: Shape, tokens: usize) -> usize {
        shape.heads * shape.channels() * tokens.next_multiple_of(LANES) * size_of::<f16>()
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.values)
    }

    pub(super) fn tokens(&self) -> usize {
        self.tokens
    }

    pub(super) fn unit(&self) -> f32 {
        self.unit
    }

    /// The rows and the columns of a head's matrix.
    pub(super) fn size(&self) -> (usize, usize) {
        let channels = self.shape.channels();
        if self.side == Side::Keys { (channels, self.tokens) } else { (self.tokens, channels) }
    }

    #[inline(always)]
    pub(super) fn head(&self, head: usize) -> &[f16] {
        let len = self.tokens * self.shape.channels();
        &self.values[head * len..][..len]
    }

    /// A copy of the first `tokens`, with room for that many.
    pub(super) fn resized(&self, tokens: usize) -> Self {
        debug_assert!(tokens <= PAGE_TOKENS);
        let blank = Self::new(self.side, self.shape, tokens);
        let mut resized = Self { largest: self.largest, unit: self.unit, ..blank };
        let per_token = if self.side == Side::Keys { 1 } else { self.shape.channels() };
        let (old, new) = (self.tokens * per_token, resized.tokens * per_token);
        for (target, source) in resized.values.chunks_mut(new).zip(self.values.chunks(old)) {
            target[..old.min(new)].copy_from_slice(&source[..old.min(new)]);
        }
        resized
    }

    /// Stores finite tokens, given as `[token][head][channel]`, from `first` on.
    pub(super) fn write(&mut self, kernels: Kernels, first: usize, tokens: &[f32]) {
        let (shape, room, side) = (self.shape, self.tokens, self.side);
        self.admit(dispatch!(kernels, |_| Float::max_magnitude(tokens)));
        let vectors = shape.channels() / LANES;
        let factor = 1.0 / self.unit;
        dispatch!(kernels, |simd| {
            for (head, target) in self.values.chunks_mut(room * shape.channels()).enumerate() {
                for vector in 0..vectors {
                    let start = head * shape.head_size + vector * LANES;
                    let source = Column {
                        values: &tokens[start.min(tokens.len())..],
                        stride: shape.token_len(),
                        lanes: LANES.min(shape.head_size - vector * LANES),
                        factor,
                    };
                    let count = tokens.len() / source.stride;
                    if side == Side::Keys {
                        source.transpose_into(
                            simd,
                            count,
                            &mut target[vector * LANES * room + first..],
                            room,
                        );
                        continue;
                    }
                    let rows = target.as_chunks_mut().0[vector..].iter_mut().step_by(vectors);
                    for (token, target) in rows.skip(first).take(count).enumerate() {
                        *target = source.load(simd, token).to_f16();
                    }
                }
            }
        });
    }

    /// Widens a head's matrix, with each value times `factor`.
    pub(super) fn widen(&self, kernels: Kernels, head: usize, factor: f32, target: &mut [f32]) {
        dispatch!(kernels, |simd| {
            for (target, source) in
                target.as_chunks_mut().0.iter_mut().zip(self.head(head).as_chunks().0)
            {
                *target = (simd.load_f16(source) * simd.splat(factor)).to_array();
            }
        });
    }

    /// Changes the unit if half precision would lose values of this magnitude. It is 1 for all
    /// ordinary ones.
    fn admit(&mut self, magnitude: f32) {
        const STRIDE: f32 = 65536.0;
        const LEAST_UNIT: f32 = 1.0 / (1u128 << 112) as f32;
        if magnitude <= self.largest {
            return;
        }
        let mut unit = 1.0;
        // The last 0.05% of the range of `f32` saturates.
        while magnitude / unit > f16::MAX.to_f32_const() && unit < 1.0 / LEAST_UNIT {
            unit *= STRIDE;
        }
        while magnitude / unit < 1.0 / 16.0 && unit > LEAST_UNIT {
            unit /= STRIDE;
        }
        if unit != self.unit && self.largest > 0.0 {
            let factor = self.unit / unit;
            self.values
                .iter_mut()
                .for_each(|value| *value = f16::from_f32(value.to_f32() * factor));
        }
        (self.largest, self.unit) = (magnitude, unit);
    }
}

/// The same vector of channels in consecutive tokens.
struct Column<'a> {
    values: &'a [f32],
    stride: usize,
    lanes: usize,
    factor: f32,
}

impl Column<'_> {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, token: usize) -> S::F32 {
        let values = &self.values[token * self.stride..][..self.lanes];
        let values = match values.try_into() {
            Ok(whole) => simd.load(whole),
            Err(_) => load_partial(simd, values, 0.0),
        };
        let highest = f16::MAX.to_f32_const();
        (values * simd.splat(self.factor)).max(simd.splat(-highest)).min(simd.splat(highest))
    }

    /// Writes `count` tokens to a row per channel, `stride` apart.
    #[inline(always)]
    fn transpose_into<S: Simd>(&self, simd: S, count: usize, target: &mut [f16], stride: usize) {
        for first in (0..count / LANES).map(|square| square * LANES) {
            let mut rows = [simd.splat(0.0); LANES];
            for (token, row) in (first..).zip(&mut rows) {
                *row = self.load(simd, token);
            }
            for (channel, &row) in FloatVector::transpose(rows).iter().enumerate() {
                target[channel * stride + first..][..LANES].copy_from_slice(&row.to_f16());
            }
        }
        for token in count / LANES * LANES..count {
            for (channel, value) in self.load(simd, token).to_f16().into_iter().enumerate() {
                target[channel * stride + token] = value;
            }
        }
    }
}

//! A floating-point type that is chosen at run time.

use half::{bf16, f16};

/// The three types that [`Floats`](super::Floats) holds.
///
/// ```
/// # use halfbyte::format::FloatType;
/// assert_eq!(FloatType::Bf16.bytes(), 2);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FloatType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// Brain floating point.
    Bf16,
}

impl FloatType {
    /// The size of a value.
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Value number `index` of little-endian data.
    #[inline]
    #[doc(hidden)]
    pub fn read(self, data: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(data.as_chunks().0[index]),
            Self::F16 => f16::from_le_bytes(data.as_chunks().0[index]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes(data.as_chunks().0[index]).to_f32(),
        }
    }

    /// Appends the nearest value to little-endian data.
    #[doc(hidden)]
    pub fn push(self, data: &mut Vec<u8>, value: f32) {
        match self {
            Self::F32 => data.extend(value.to_le_bytes()),
            Self::F16 => data.extend(f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => data.extend(bf16::from_f32(value).to_le_bytes()),
        }
    }

    /// The nearest value of this type. Half precision saturates.
    pub(crate) fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).clamp(f16::MIN, f16::MAX).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
        }
    }

    /// The least value of this type that is no less than `value`.
    pub(crate) fn round_up(self, value: f32) -> f32 {
        let nearest = self.round(value);
        let step = if value < 0.0 { -1 } else { 1 };
        match self {
            _ if nearest >= value => nearest,
            Self::F16 => f16::from_bits(f16::from_f32(nearest).to_bits().wrapping_add_signed(step))
                .min(f16::MAX)
                .to_f32(),
            _ => bf16::from_bits(bf16::from_f32(nearest).to_bits().wrapping_add_signed(step))
                .to_f32(),
        }
    }
}

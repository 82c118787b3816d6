//! Unquantized values in any of the three floating-point types.

use super::{FloatType, TASK_VALUES};
use crate::cpu::dispatch;
use crate::cpu::simd::{LANES, Simd};
use crate::error::check_len;
use crate::{Cpu, Error, Result};
use bytemuck::Pod;
use half::{bf16, f16};
use std::borrow::Cow;

/// A borrowed slice of floating-point values.
///
/// ```
/// # use halfbyte::format::Floats;
/// assert_eq!(Floats::Bf16(&[half::bf16::ONE]).to_f32(), [1.0]);
/// ```
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Floats<'a> {
    /// IEEE single precision.
    F32(&'a [f32]),
    /// IEEE half precision.
    F16(&'a [f16]),
    /// Brain floating point.
    Bf16(&'a [bf16]),
}

/// A mutable slice of floating-point values.
///
/// ```
/// # use halfbyte::format::FloatsMut;
/// let mut weights = [half::f16::ONE; 4];
/// assert!(matches!(FloatsMut::from(&mut weights[..]), FloatsMut::F16(_)));
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum FloatsMut<'a> {
    /// IEEE single precision.
    F32(&'a mut [f32]),
    /// IEEE half precision.
    F16(&'a mut [f16]),
    /// Brain floating point.
    Bf16(&'a mut [bf16]),
}

/// Evaluates `$body` with `$values` bound to the typed slice inside a [`Floats`].
macro_rules! with_floats {
    ($floats:expr, |$values:ident| $body:expr) => {
        match $floats {
            $crate::format::Floats::F32($values) => $body,
            $crate::format::Floats::F16($values) => $body,
            $crate::format::Floats::Bf16($values) => $body,
        }
    };
}
pub(crate) use with_floats;

/// A type that kernels widen to `f32` as they read it.
pub(crate) trait Float: Pod + Send + Sync {
    fn widen(self) -> f32;
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::F32;
    /// The largest magnitude, in which NaN outranks infinity.
    fn max_magnitude(values: &[Self]) -> f32;
}

macro_rules! float {
    ($type:ty, $variant:ident, $load:ident) => {
        impl Float for $type {
            #[inline(always)]
            fn widen(self) -> f32 {
                self.into()
            }
            #[inline(always)]
            fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::F32 {
                simd.$load(values)
            }
            #[inline(always)]
            fn max_magnitude(values: &[Self]) -> f32 {
                // Magnitudes order as their bits do, and an integer maximum vectorizes.
                let mut largest = 0;
                for value in values {
                    largest = largest.max(value.to_bits() << 1 >> 1);
                }
                Self::from_bits(largest).widen()
            }
        }

        impl<'a> From<&'a [$type]> for Floats<'a> {
            fn from(values: &'a [$type]) -> Self {
                Self::$variant(values)
            }
        }

        impl<'a> From<&'a mut [$type]> for FloatsMut<'a> {
            fn from(values: &'a mut [$type]) -> Self {
                Self::$variant(values)
            }
        }
    };
}
float!(f32, F32, load);
float!(f16, F16, load_f16);
float!(bf16, Bf16, load_bf16);

impl FloatsMut<'_> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::F16(values) => values.len(),
            Self::Bf16(values) => values.len(),
        }
    }
}

impl<'a> Floats<'a> {
    pub(crate) fn len(self) -> usize {
        with_floats!(self, |values| values.len())
    }

    pub(crate) fn kind(self) -> FloatType {
        match self {
            Self::F32(_) => FloatType::F32,
            Self::F16(_) => FloatType::F16,
            Self::Bf16(_) => FloatType::Bf16,
        }
    }

    pub(crate) fn as_f32(self) -> Cow<'a, [f32]> {
        match self {
            Self::F32(values) => values.into(),
            narrow => narrow.to_f32().into(),
        }
    }

    /// A copy in single precision, which is exact.
    pub fn to_f32(self) -> Vec<f32> {
        with_floats!(self, |values| values.iter().map(|value| value.widen()).collect())
    }
}

/// A borrowed row-major matrix. A layer's weights have a row per output and a column per input.
///
/// ```
/// # use halfbyte::format::Matrix;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let matrix = Matrix::new(&[1.0f32, -6.0, 3.0, 4.0, 5.0, 2.0][..], 2, 3)?;
/// assert_eq!(matrix.max_magnitude(&cpu)?, 6.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) values: Floats<'a>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl<'a> Matrix<'a> {
    /// Views `values` as `rows` × `columns`.
    pub fn new(values: impl Into<Floats<'a>>, rows: usize, columns: usize) -> Result<Self> {
        let values = values.into();
        check_len("the matrix", values.len(), rows, columns)?;
        Ok(Self { values, rows, columns })
    }

    /// The largest magnitude, or [`Error::NonFinite`] with the place of the first NaN or infinity.
    pub fn max_magnitude(self, cpu: &Cpu) -> Result<f32> {
        with_floats!(self.values, |values| {
            let maxima = cpu.pool.map(values.chunks(4 * TASK_VALUES), |chunk| {
                dispatch!(cpu.kernels(), |_| Float::max_magnitude(chunk))
            });
            let largest = Float::max_magnitude(&maxima);
            if largest.is_finite() {
                return Ok(largest);
            }
            let index = values.iter().take_while(|value| value.is_finite()).count();
            Err(Error::NonFinite { row: index / self.columns, column: index % self.columns })
        })
    }
}

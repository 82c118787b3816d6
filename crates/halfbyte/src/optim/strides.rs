//! Where a tensor's values lie when they are not in row-major order.

use crate::error::check_len;
use crate::{Error, Result};
use std::ops::Range;

#[derive(Debug, Clone)]
pub(super) enum Strides {
    Contiguous,
    /// The size and stride of each axis that is longer than one, the outermost first.
    Axes(Vec<(usize, usize)>),
}

impl Strides {
    pub(super) fn new(len: usize, sizes: &[usize], strides: &[usize]) -> Result<Self> {
        let product = sizes.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        if sizes.len() != strides.len() || product != Some(len) {
            return Err(Error::Shape(format!(
                "sizes {sizes:?} and strides {strides:?} do not describe {len} values"
            )));
        }
        let mut axes = Vec::<(usize, usize)>::new();
        for (&size, &stride) in sizes.iter().zip(strides).filter(|(size, _)| **size > 1) {
            match axes.last_mut() {
                Some(outer) if Some(outer.1) == size.checked_mul(stride) => {
                    *outer = (outer.0 * size, stride)
                }
                _ => axes.push((size, stride)),
            }
        }
        Ok(if len == 0 || matches!(axes[..], [] | [(_, 1)]) {
            Self::Contiguous
        } else {
            Self::Axes(axes)
        })
    }

    /// Checks that a slice of `available` values holds a tensor of `len`.
    pub(super) fn check(&self, name: &str, available: usize, len: usize) -> Result<()> {
        let Self::Axes(axes) = self else { return check_len(name, available, 1, len) };
        let reach = |last: usize, &(size, stride): &(usize, usize)| {
            last.saturating_add((size - 1).saturating_mul(stride))
        };
        if axes.iter().fold(0, reach) < available {
            return Ok(());
        }
        Err(Error::Shape(format!("the strides of {name} reach beyond its {available} values")))
    }

    /// Whether the axes have room for `len` values.
    pub(super) fn holds(&self, len: usize) -> bool {
        let Self::Axes(axes) = self else { return true };
        len <= axes.iter().map(|&(size, _)| size).product()
    }

    /// Whether two indices may name one place.
    pub(super) fn repeats(&self) -> bool {
        let Self::Axes(axes) = self else { return false };
        let mut axes = axes.clone();
        let mut last = 0;
        axes.sort_by_key(|&(_, stride)| stride);
        axes.into_iter().any(|(size, stride)| {
            let inner = last;
            last += (size - 1) * stride;
            stride <= inner
        })
    }

    /// Calls `visit(place, i)` for the `i`-th index of `range`, for every `i` in some order.
    #[inline]
    pub(super) fn for_each(&self, range: Range<usize>, mut visit: impl FnMut(usize, usize)) {
        self.runs(range).for_each(|runs| runs.for_each(&mut visit));
    }

    /// Cuts `range` into runs along the innermost axis, in order.
    #[inline]
    pub(super) fn runs(&self, range: Range<usize>) -> impl Iterator<Item = Runs> {
        let (&(size, stride), outer) = match self {
            Self::Axes(axes) => axes.split_last().unwrap_or((&(usize::MAX, 1), &[])),
            Self::Contiguous => (&(usize::MAX, 1), &[][..]),
        };
        let mut next = range.start;
        std::iter::from_fn(move || {
            let left = range.end.checked_sub(next).filter(|&left| left > 0)?;
            let mut rest = next / size;
            let within = next % size;
            let mut place = within * stride;
            for &(size, stride) in outer.iter().rev() {
                place += rest % size * stride;
                rest /= size;
            }
            let len = (size - within).min(left);
            let mut runs = Runs { place, index: next - range.start, count: 1, len, gap: 0, stride };
            // Where whole runs lie side by side in memory, going across them reads it in order.
            if let Some(&(count, gap)) = outer.last()
                && gap < stride
                && len == size
            {
                runs.count = (left / size).min(count - next / size % count);
                runs.gap = gap;
            }
            next += runs.count * len;
            Some(runs)
        })
    }
}

/// `count` runs of `len` values that follow each other in row-major order, from `index` on.
pub(super) struct Runs {
    /// Where the first value lies in memory.
    pub(super) place: usize,
    pub(super) index: usize,
    pub(super) count: usize,
    pub(super) len: usize,
    /// The distance in memory between runs, and that between a run's values.
    pub(super) gap: usize,
    pub(super) stride: usize,
}

impl Runs {
    /// Calls `visit(place, index)` for every value.
    #[inline(always)]
    pub(super) fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        let Self { place, index, count, len, gap, stride } = *self;
        if count == 1 {
            return (0..len).for_each(|i| visit(place + i * stride, index + i));
        }
        for i in 0..len {
            (0..count).for_each(|run| visit(place + i * stride + run * gap, index + run * len + i));
        }
    }
}

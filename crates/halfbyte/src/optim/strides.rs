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

    /// Whether two indices may name one place.
    pub(super) fn repeats(&self) -> bool {
        let Self::Axes(axes) = self else { return false };
        let (mut axes, mut last) = (axes.clone(), 0);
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
        let (&(size, stride), outer) = match self {
            Self::Axes(axes) => axes.split_last().unwrap_or((&(usize::MAX, 1), &[])),
            Self::Contiguous => (&(usize::MAX, 1), &[][..]),
        };
        let mut index = range.start;
        while index < range.end {
            let (mut rest, within) = (index / size, index % size);
            let mut place = within * stride;
            for &(size, stride) in outer.iter().rev() {
                place += rest % size * stride;
                rest /= size;
            }
            let (first, left) = (index - range.start, range.end - index);
            // Where whole runs lie side by side in memory, going across them reads it in order.
            if let Some(&(count, gap)) = outer.last()
                && gap < stride
                && within == 0
                && left >= size
            {
                let runs = (left / size).min(count - index / size % count);
                for i in 0..size {
                    (0..runs).for_each(|run| {
                        visit(place + i * stride + run * gap, first + run * size + i)
                    });
                }
                index += runs * size;
                continue;
            }
            let run = (size - within).min(left);
            (0..run).for_each(|i| visit(place + i * stride, first + i));
            index += run;
        }
    }
}

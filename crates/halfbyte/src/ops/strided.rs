//! Rows that lie inside a wider matrix, such as one projection's part of a stacked output.

use crate::{Error, Result};

/// Rows that start `stride` values apart. The last may end before a whole stride.
#[derive(Debug, Clone, Copy)]
pub struct Strided<'a> {
    /// The values from the start of the first row on.
    pub values: &'a [f32],
    /// The distance between the starts of two rows.
    pub stride: usize,
}

impl<'a> Strided<'a> {
    /// Checks that it holds `rows` rows of `width` values, which do not overlap.
    pub(super) fn check(self, name: &str, rows: usize, width: usize) -> Result<()> {
        let len = self.values.len();
        let stride = self.stride;
        let end_of = |row: usize| row.saturating_mul(stride).saturating_add(width);
        if stride >= width && rows.checked_sub(1).map_or(0, end_of) <= len {
            return Ok(());
        }
        Err(Error::Shape(format!(
            "{name} has {len} values at a stride of {stride}, but {rows} rows of {width} are needed"
        )))
    }

    #[inline(always)]
    pub(super) fn row(self, row: usize, width: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..width]
    }
}

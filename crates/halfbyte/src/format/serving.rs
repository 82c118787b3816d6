//! The orders in which Blackwell's kernels read NVFP4 scales and fused gate/up weights.

use crate::error::check_len;
use crate::{Error, Result};

/// The rows and columns of block scales once they are padded for [`swizzle_scales`].
///
/// ```
/// # use halfbyte::format::serving;
/// assert_eq!(serving::swizzled_shape(130, 5), (256, 8));
/// ```
pub fn swizzled_shape(rows: usize, columns: usize) -> (usize, usize) {
    (rows.next_multiple_of(128), columns.next_multiple_of(4))
}

/// Pads row-major block scales with zeros, and reorders them in tiles of 128 × 4.
///
/// ```
/// # use halfbyte::format::serving;
/// let swizzled = serving::swizzle_scales(&[1, 2, 3, 4], 2, 2)?;
/// assert_eq!((&swizzled[..2], &swizzled[16..18]), (&[1, 2][..], &[3, 4][..]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn swizzle_scales(scales: &[u8], rows: usize, columns: usize) -> Result<Vec<u8>> {
    check_len("`scales`", scales.len(), rows, columns)?;
    let (height, width) = swizzled_shape(rows, columns);
    let mut swizzled = vec![0; height * width];
    swizzled_places(rows, columns).zip(scales).for_each(|(place, &scale)| swizzled[place] = scale);
    Ok(swizzled)
}

/// The inverse of [`swizzle_scales`], given the shape before padding.
///
/// ```
/// # use halfbyte::format::serving;
/// let swizzled = serving::swizzle_scales(&[1, 2, 3, 4], 2, 2)?;
/// assert_eq!(serving::unswizzle_scales(&swizzled, 2, 2)?, [1, 2, 3, 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn unswizzle_scales(swizzled: &[u8], rows: usize, columns: usize) -> Result<Vec<u8>> {
    let (height, width) = swizzled_shape(rows.min(1 << 48), columns.min(1 << 48));
    check_len("`scales`", swizzled.len(), height, width)?;
    Ok(swizzled_places(rows, columns).map(|place| swizzled[place]).collect())
}

fn swizzled_places(rows: usize, columns: usize) -> impl Iterator<Item = usize> {
    (0..rows * columns).map(move |index| {
        let row = index / columns;
        let column = index % columns;
        let tile = row / 128 * columns.div_ceil(4) + column / 4;
        tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4
    })
}

/// For each row of the result, the row of `[linear; gate]` that goes there: the halves alternate in
/// runs of `group` rows.
#[doc(hidden)]
pub fn interleaved_rows(rows: usize, group: usize) -> Result<Vec<usize>> {
    if group == 0 || !rows.is_multiple_of(group.saturating_mul(2)) {
        return Err(Error::Shape(format!(
            "{rows} rows are not two halves of whole groups of {group}; choose a group size that divides a half"
        )));
    }
    let source =
        |row: usize| row / group % 2 * (rows / 2) + row / (2 * group) * group + row % group;
    Ok((0..rows).map(source).collect())
}

/// Puts the rows of a `[linear; gate]` matrix in the order of [`interleaved_rows`].
///
/// ```
/// # use halfbyte::format::serving;
/// assert_eq!(serving::interleave_linear_and_gate(&[1, 2, 11, 12], 4, 1)?, [1, 11, 2, 12]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn interleave_linear_and_gate<T: Copy>(
    values: &[T],
    rows: usize,
    group: usize,
) -> Result<Vec<T>> {
    gather_rows(values, &interleaved_rows(rows, group)?)
}

/// The inverse of [`interleave_linear_and_gate`].
///
/// ```
/// # use halfbyte::format::serving;
/// assert_eq!(serving::deinterleave_linear_and_gate(&[1, 11, 2, 12], 4, 1)?, [1, 2, 11, 12]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn deinterleave_linear_and_gate<T: Copy>(
    values: &[T],
    rows: usize,
    group: usize,
) -> Result<Vec<T>> {
    let forward = interleaved_rows(rows, group)?;
    let mut backward = Vec::from_iter(0..rows);
    backward.sort_by_key(|&row| forward[row]);
    gather_rows(values, &backward)
}

fn gather_rows<T: Copy>(values: &[T], sources: &[usize]) -> Result<Vec<T>> {
    let width = values.len().checked_div(sources.len()).unwrap_or(0);
    check_len("the matrix", values.len(), sources.len(), width)?;
    Ok(sources.iter().flat_map(|row| &values[row * width..][..width]).copied().collect())
}

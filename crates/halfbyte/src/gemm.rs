//! The floating-point matrix product behind unquantized layers.

use crate::cpu::simd::{FloatVector, LANES, Simd};
use crate::format::float::Float;

/// A row-major matrix whose rows start `stride` values apart.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a, T> {
    pub(crate) values: &'a [T],
    pub(crate) stride: usize,
}

/// `c += a · b`, where `b` has `depth` whole rows and `c` has rows as wide as `b`'s.
/// That width must divide by [`LANES`].
#[inline(always)]
pub(crate) fn multiply_add<S: Simd, T: Float>(
    simd: S,
    a: Strided<f32>,
    b: Strided<T>,
    depth: usize,
    c: &mut [f32],
) {
    const BAND: usize = 6;
    for (band, c) in c.chunks_mut(BAND * b.stride).enumerate() {
        let a = Strided { values: &a.values[band * BAND * a.stride..], ..a };
        match c.len() / b.stride {
            1 => multiply_band::<S, T, 1>(simd, a, b, depth, c),
            2 => multiply_band::<S, T, 2>(simd, a, b, depth, c),
            3 => multiply_band::<S, T, 3>(simd, a, b, depth, c),
            4 => multiply_band::<S, T, 4>(simd, a, b, depth, c),
            5 => multiply_band::<S, T, 5>(simd, a, b, depth, c),
            _ => multiply_band::<S, T, BAND>(simd, a, b, depth, c),
        }
    }
}

/// Covers a band with the widest tiles whose sums leave a quarter of the registers free.
#[inline(always)]
fn multiply_band<S: Simd, T: Float, const ROWS: usize>(
    simd: S,
    a: Strided<f32>,
    b: Strided<T>,
    depth: usize,
    c: &mut [f32],
) {
    let (widest, mut left) = (S::VECTORS * 3 / 4 / ROWS, 0);
    while widest >= 4 && left + 4 * LANES <= b.stride {
        multiply_tile::<S, T, ROWS, 4>(simd, a, b, depth, left, c);
        left += 4 * LANES;
    }
    while widest >= 2 && left + 2 * LANES <= b.stride {
        multiply_tile::<S, T, ROWS, 2>(simd, a, b, depth, left, c);
        left += 2 * LANES;
    }
    while left < b.stride {
        multiply_tile::<S, T, ROWS, 1>(simd, a, b, depth, left, c);
        left += LANES;
    }
}

#[inline(always)]
fn multiply_tile<S: Simd, T: Float, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a: Strided<f32>,
    b: Strided<T>,
    depth: usize,
    left: usize,
    c: &mut [f32],
) {
    let columns = left..left + VECTORS * LANES;
    let mut a_rows = [&a.values[..depth]; ROWS];
    let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
    for row in 0..ROWS {
        a_rows[row] = &a.values[row * a.stride..][..depth];
        let start = c[row * b.stride..][columns.clone()].as_chunks().0;
        for v in 0..VECTORS {
            sums[row][v] = simd.load(&start[v]);
        }
    }
    for (k, b_row) in (0..depth).zip(b.values.chunks_exact(b.stride)) {
        let b_row = b_row[columns.clone()].as_chunks().0;
        let mut b_lanes = [simd.splat(0.0); VECTORS];
        for v in 0..VECTORS {
            b_lanes[v] = T::load(simd, &b_row[v]);
        }
        for row in 0..ROWS {
            let a_lanes = simd.splat(a_rows[row][k]);
            for v in 0..VECTORS {
                sums[row][v] = a_lanes.mul_add(b_lanes[v], sums[row][v]);
            }
        }
    }
    for (row, sums) in sums.iter().enumerate() {
        let target = c[row * b.stride..][columns.clone()].as_chunks_mut().0;
        for v in 0..VECTORS {
            target[v] = sums[v].to_array();
        }
    }
}

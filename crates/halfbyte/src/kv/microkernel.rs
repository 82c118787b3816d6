//! The register tiles of attention's two products.

use super::PAGE_TOKENS;
use super::packed::{Grid, PackedHead, field_weight, load_field};
use crate::Kernels;
use crate::cpu::bytes::ByteOps;
use crate::cpu::simd::{FloatVector, LANES, Simd};
use crate::cpu::{CACHE_LINE, dispatch};
use crate::format::float::Float;

type Vector = [f32; LANES];
/// Part of a row of a left-hand side. The fixed length lets one pointer address a whole band.
pub(super) type Row = [f32; PAGE_TOKENS];

/// Rows that pass over a decoded head together.
const BAND: usize = 6;

/// Where a product goes.
pub(super) struct Target<'a> {
    pub(super) values: &'a mut [Vector],
    /// The vectors from one row to the next.
    pub(super) stride: usize,
    /// Whether the product is added to what is there.
    pub(super) adds: bool,
}

/// A packed right-hand side, and the addresses of the next one.
pub(super) struct Codes<'a> {
    pub(super) head: PackedHead<'a>,
    pub(super) grid: &'a mut Grid,
    pub(super) ahead: usize,
    pub(super) ranges_ahead: usize,
}

impl Codes<'_> {
    #[inline(always)]
    pub(super) fn prefetch_ranges(&self, simd: impl Simd) {
        for line in 0..=size_of_val(self.head.bounds).div_ceil(CACHE_LINE) {
            simd.prefetch(self.ranges_ahead + line * CACHE_LINE);
        }
    }
}

const fn most_rows<S: Simd>() -> usize {
    if S::VECTORS >= 32 { 8 } else { BAND }
}

/// The most rows that [`multiply_codes`] takes.
pub(super) fn most_rows_of<S: Simd>(_: S) -> usize {
    most_rows::<S>()
}

/// Evaluates `$body` with the constant `$name` equal to `$rows`.
macro_rules! with_rows {
    ($rows:expr, [$($count:literal)+], |$name:ident| $body:expr) => {
        match $rows {
            $($count => {
                const $name: usize = $count;
                $body
            })+
            rows => unreachable!("no kernel has {rows} rows"),
        }
    };
}
pub(super) use with_rows;

/// A product of `ROWS` rows that can be computed a few vectors of columns at a time.
pub(super) trait Tiles<const ROWS: usize> {
    fn tile<S: ByteOps, const WIDE: usize>(&self, simd: S, left: usize) -> [[S::F32; WIDE]; ROWS];

    /// Covers the columns with the widest tiles whose sums leave a quarter of the registers free.
    #[inline(always)]
    fn cover<S: ByteOps>(&self, simd: S, vectors: usize, c: &mut Target) {
        let mut left = 0;
        if const { !S::IS_SCALAR && 4 * ROWS <= S::VECTORS * 3 / 4 } {
            while left + 4 <= vectors {
                c.store(simd, left, self.tile::<S, 4>(simd, left));
                left += 4;
            }
        } else if const { !S::IS_SCALAR && 2 * ROWS < S::VECTORS * 3 / 4 } {
            while left + 2 <= vectors {
                c.store(simd, left, self.tile::<S, 2>(simd, left));
                left += 2;
            }
        }
        for left in left..vectors {
            c.store(simd, left, self.tile::<S, 1>(simd, left));
        }
    }
}

impl Target<'_> {
    #[inline(always)]
    fn store<S: Simd, const WIDE: usize, const ROWS: usize>(
        &mut self,
        simd: S,
        left: usize,
        tile: [[S::F32; WIDE]; ROWS],
    ) {
        for (row, sums) in tile.into_iter().enumerate() {
            let targets = &mut self.values[row * self.stride + left..][..WIDE];
            for (target, sum) in targets.iter_mut().zip(sums) {
                *target = if self.adds { sum + simd.load(target) } else { sum }.to_array();
            }
        }
    }
}

/// Multiplies `a`, which is `[64 of b's rows][row]`, by rows of `width` values. As much as `b` takes
/// in 16 bits is fetched from `ahead`.
pub(super) fn multiply_floats<T: Float>(
    kernels: Kernels,
    a: &[Row],
    rows: usize,
    b: &[T],
    width: usize,
    ahead: usize,
    c: Target,
) {
    // Two bands of four are faster than one of six and one of two.
    let band = rows.div_ceil(rows.div_ceil(BAND));
    for (panel, (a, b)) in a.chunks(rows).zip(b.chunks(PAGE_TOKENS * width)).enumerate() {
        let ahead = ahead + panel * PAGE_TOKENS * width * 2;
        let adds = c.adds || panel > 0;
        for (a, values) in a.chunks(band).zip(c.values.chunks_mut(band * c.stride)) {
            let c = Target { values, stride: c.stride, adds };
            with_rows!(a.len(), [1 2 3 4 5 6], |ROWS| {
                let a = &a.as_chunks().0[0];
                let b = b.as_chunks().0;
                let vectors = width / LANES;
                FloatBand::<T, ROWS> { a, b, vectors, ahead }.run(kernels, c)
            });
        }
    }
}

struct FloatBand<'a, T, const ROWS: usize> {
    a: &'a [Row; ROWS],
    b: &'a [[T; LANES]],
    vectors: usize,
    ahead: usize,
}

impl<T: Float, const ROWS: usize> FloatBand<'_, T, ROWS> {
    fn run(self, kernels: Kernels, mut c: Target) {
        dispatch!(kernels, |simd| self.cover(simd, self.vectors, &mut c));
    }
}

impl<T: Float, const ROWS: usize> Tiles<ROWS> for FloatBand<'_, T, ROWS> {
    #[inline(always)]
    fn tile<S: ByteOps, const WIDE: usize>(&self, simd: S, left: usize) -> [[S::F32; WIDE]; ROWS] {
        let mut sums = [[simd.splat(0.0); WIDE]; ROWS];
        for (k, b_row) in (0..PAGE_TOKENS).zip(self.b.chunks_exact(self.vectors)) {
            let b_row = &b_row[left..][..WIDE];
            let mut lanes = [simd.splat(0.0); WIDE];
            for v in 0..WIDE {
                lanes[v] = T::load(simd, &b_row[v]);
                if size_of::<T>() == 2 && v % 2 == 0 {
                    simd.prefetch(self.ahead + (k * self.vectors + left + v) * CACHE_LINE / 2);
                }
            }
            for (sums, a) in sums.iter_mut().zip(self.a) {
                let factor = simd.splat(a[k]);
                for v in 0..WIDE {
                    sums[v] = factor.mul_add(lanes[v], sums[v]);
                }
            }
        }
        sums
    }
}

/// Multiplies `a`, which is `[64 of b's rows][row]`, by the bare codes. Steps and offsets are applied
/// to `a` or to the sums, which are far smaller.
pub(super) fn multiply_codes(
    kernels: Kernels,
    a: &[Row],
    rows: usize,
    b: Codes,
    scratch: &mut [f32],
    c: Target,
) {
    with_rows!(rows, [1 2 3 4 5 6 7 8], |ROWS| match b.head.page.codec.bits {
        4 => CodeBand::<4, ROWS>::run(kernels, a, b, scratch, c),
        _ => CodeBand::<8, ROWS>::run(kernels, a, b, scratch, c),
    })
}

struct CodeBand<'a, const BITS: usize, const ROWS: usize> {
    /// `[vector of b's rows][row]`: `a` times the fields' weights and the rows' steps.
    scaled: &'a [[Vector; ROWS]],
    /// Each row's product with the rows' offsets, or its sum if the columns have them.
    biases: [f32; ROWS],
    b: Codes<'a>,
}

impl<'a, const BITS: usize, const ROWS: usize> CodeBand<'a, BITS, ROWS> {
    #[inline(never)]
    fn run(kernels: Kernels, a: &[Row], b: Codes<'a>, scratch: &'a mut [f32], mut c: Target) {
        dispatch!(kernels, |simd| Self::run_on(simd, a, b, scratch, &mut c));
    }

    #[inline(always)]
    fn run_on<S: ByteOps>(
        simd: S,
        a: &[Row],
        b: Codes<'a>,
        scratch: &'a mut [f32],
        c: &mut Target,
    ) {
        if const { ROWS > most_rows::<S>() } {
            unreachable!("{ROWS} rows do not fit the registers");
        }
        let codec = &*b.head.page.codec;
        b.prefetch_ranges(simd);
        b.grid.fill(simd, codec, b.head.bounds);
        let scaled = &mut scratch.as_chunks_mut().0.as_chunks_mut().0[..codec.depth / LANES];
        let biases = Self::scale(simd, a.as_chunks().0, codec.by_rows.then_some(b.grid), scaled);
        Self { scaled, biases, b }.cover(simd, codec.width / LANES, c);
    }

    #[inline(always)]
    fn scale<S: Simd>(
        simd: S,
        a: &[[Row; ROWS]],
        grid: Option<&Grid>,
        scaled: &mut [[Vector; ROWS]],
    ) -> [f32; ROWS] {
        const PER_ROW: usize = PAGE_TOKENS / LANES;
        let weights =
            simd.load(&std::array::from_fn(|lane| field_weight::<BITS>(lane % (32 / BITS))));
        let grid = grid.map(|grid| (grid.steps.as_chunks().0, grid.offsets.as_chunks().0));
        let mut sums = [simd.splat(0.0); ROWS];
        for (vector, scaled) in scaled.iter_mut().enumerate() {
            let (factor, offset) = match grid {
                Some((steps, offsets)) => {
                    (weights * simd.load(&steps[vector]), simd.load(&offsets[vector]))
                }
                None => (weights, simd.splat(1.0)),
            };
            for (row, a) in a[vector / PER_ROW].iter().enumerate() {
                let values = simd.load(&a.as_chunks().0[vector % PER_ROW]);
                (scaled[row], sums[row]) =
                    ((values * factor).to_array(), values.mul_add(offset, sums[row]));
            }
        }
        let mut biases = [0.0; ROWS];
        for (bias, sum) in biases.iter_mut().zip(sums) {
            *bias = sum.sum();
        }
        biases
    }

    /// Turns products with codes into products with values.
    #[inline(always)]
    fn finish<S: Simd, const WIDE: usize>(
        &self,
        simd: S,
        left: usize,
        sums: &mut [[S::F32; WIDE]; ROWS],
    ) {
        let (page, grid) = (self.b.head.page, &*self.b.grid);
        for v in 0..WIDE {
            let (mut step, mut offset) = (simd.splat(page.unit), simd.splat(page.unit));
            if !page.codec.by_rows {
                step = step * simd.load(&grid.steps.as_chunks().0[left + v]);
                offset = offset * simd.load(&grid.offsets.as_chunks().0[left + v]);
            }
            for (sums, &bias) in sums.iter_mut().zip(&self.biases) {
                sums[v] = sums[v].mul_add(step, simd.splat(bias) * offset);
            }
        }
    }
}

impl<const BITS: usize, const ROWS: usize> Tiles<ROWS> for CodeBand<'_, BITS, ROWS> {
    #[inline(always)]
    fn tile<S: ByteOps, const WIDE: usize>(&self, simd: S, left: usize) -> [[S::F32; WIDE]; ROWS] {
        let fields = 32 / BITS;
        let vectors = self.b.head.page.codec.width / LANES;
        let mut sums = [[simd.splat(0.0); WIDE]; ROWS];
        let mut index = left;
        for scaled in self.scaled {
            for band in 0..LANES / fields {
                let words = &self.b.head.words[index..][..WIDE];
                for v in 0..WIDE {
                    simd.prefetch(self.b.ahead + (index + v) * CACHE_LINE);
                }
                index += vectors;
                // Written out, so that every mask is a constant.
                macro_rules! each_field {
                    ($($field:literal)+) => {$(if $field < fields {
                        let mut codes = [simd.splat(0.0); WIDE];
                        for v in 0..WIDE {
                            codes[v] = load_field::<S, BITS>(simd, &words[v], $field);
                        }
                        for (sums, scaled) in sums.iter_mut().zip(scaled) {
                            let factor = simd.splat(scaled[band * fields + $field]);
                            for v in 0..WIDE {
                                sums[v] = codes[v].mul_add(factor, sums[v]);
                            }
                        }
                    })+};
                }
                each_field!(0 1 2 3 4 5 6 7);
            }
        }
        self.finish(simd, left, &mut sums);
        sums
    }
}

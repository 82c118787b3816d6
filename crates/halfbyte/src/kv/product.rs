//! Products of a few rows with one head of a page, whatever it is stored in.

use super::exact::Exact;
use super::packed::{Grid, PackedHead, field_weight, load_field};
use super::{PAGE_TOKENS, Shape};
use crate::Kernels;
use crate::cpu::aligned::Aligned;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Simd};
use crate::format::float::Float;
use crate::gemm::{Strided, multiply_add};

/// Up to this many rows meet codes that are unpacked in registers. More rows share a copy of the
/// head in the first-level cache.
const DIRECT_ROWS: usize = 6;

/// The right-hand side of a product.
#[derive(Clone, Copy)]
pub(super) enum Head<'a> {
    Exact(&'a Exact, usize),
    Packed(PackedHead<'a>),
}

impl Head<'_> {
    pub(super) fn width(self) -> usize {
        match self {
            Self::Exact(exact, _) => exact.width(),
            Self::Packed(head) => head.page.codec.width,
        }
    }

    pub(super) fn is_rotated(self) -> bool {
        matches!(self, Self::Packed(head) if head.is_rotated)
    }

    /// Writes the head's matrix, still rotated if it was stored so.
    pub(super) fn decode(self, kernels: Kernels, grid: &mut Grid, matrix: &mut [f32]) {
        match self {
            Self::Exact(exact, head) => exact.widen(kernels, head, exact.unit(), matrix),
            Self::Packed(head) => head.decode(kernels, grid, matrix),
        }
    }

    /// Asks for the ranges, and returns the address of the rest.
    #[inline(always)]
    fn prefetch<S: Simd>(self, simd: S) -> usize {
        match self {
            Self::Exact(exact, head) => exact.head(head).as_ptr().addr(),
            Self::Packed(head) => {
                for line in (0..size_of_val(head.bounds) + 63).step_by(64) {
                    simd.prefetch(head.bounds.as_ptr().addr() + line);
                }
                head.words.as_ptr().addr()
            }
        }
    }
}

/// One thread's working memory for products with a fixed number of rows.
pub(super) struct Multiplier {
    kernels: Kernels,
    rows: usize,
    grid: Grid,
    /// The left-hand side times the steps, or else a decoded head.
    scratch: Aligned<f32>,
}

impl Multiplier {
    pub(super) fn new(kernels: Kernels, shape: Shape, rows: usize) -> Self {
        let longest = shape.channels().max(PAGE_TOKENS);
        let len = if rows <= DIRECT_ROWS { rows * longest } else { shape.channels() * PAGE_TOKENS };
        Self { kernels, rows, grid: Grid::new(longest), scratch: Aligned::zeroed(len) }
    }

    /// `c += a · b`, where the rows of `a` are as long as `b` is deep. `next` is fetched meanwhile.
    pub(super) fn multiply_add(&mut self, a: &[f32], b: Head, next: Head, c: &mut [f32]) {
        let (kernels, depth, width) = (self.kernels, a.len() / self.rows, b.width());
        if self.rows > DIRECT_ROWS {
            b.decode(kernels, &mut self.grid, &mut self.scratch);
            return multiply_floats(kernels, a, depth, &self.scratch, width, c);
        }
        match b {
            Head::Exact(exact, head) if exact.unit() == 1.0 => {
                multiply_floats(kernels, a, depth, exact.head(head), width, c)
            }
            Head::Exact(exact, head) => {
                let mut matrix = vec![0.0; depth * width];
                exact.widen(kernels, head, exact.unit(), &mut matrix);
                multiply_floats(kernels, a, depth, &matrix, width, c);
            }
            Head::Packed(b) if b.page.codec.bits == 4 => self.multiply_codes::<4>(a, b, next, c),
            Head::Packed(b) => self.multiply_codes::<8>(a, b, next, c),
        }
    }

    fn multiply_codes<const BITS: usize>(
        &mut self,
        a: &[f32],
        b: PackedHead,
        next: Head,
        c: &mut [f32],
    ) {
        match self.rows {
            1 => self.multiply_rows::<BITS, 1>(a, b, next, c),
            2 => self.multiply_rows::<BITS, 2>(a, b, next, c),
            3 => self.multiply_rows::<BITS, 3>(a, b, next, c),
            4 => self.multiply_rows::<BITS, 4>(a, b, next, c),
            5 => self.multiply_rows::<BITS, 5>(a, b, next, c),
            _ => self.multiply_rows::<BITS, DIRECT_ROWS>(a, b, next, c),
        }
    }

    /// Multiplies by the bare codes. Steps and offsets are applied to `a` or to the sums, which are
    /// far smaller.
    #[inline(never)]
    fn multiply_rows<const BITS: usize, const ROWS: usize>(
        &mut self,
        a: &[f32],
        b: PackedHead,
        next: Head,
        c: &mut [f32],
    ) {
        let Self { kernels, grid, scratch, .. } = self;
        let codec = &*b.page.codec;
        let (vectors, c) = (codec.width / LANES, c.as_chunks_mut().0);
        dispatch!(*kernels, |simd| {
            let ahead = next.prefetch(simd);
            grid.fill(simd, codec, b.bounds);
            let scaled = &mut scratch.as_chunks_mut().0[..ROWS * codec.depth / LANES];
            let biases =
                scale_rows::<_, BITS, ROWS>(simd, a, codec.by_rows.then_some(grid), scaled);
            let product = Product::<BITS, ROWS> { scaled, biases, b, grid, ahead };
            product.add_to(simd, vectors, c);
        });
    }
}

#[inline(never)]
fn multiply_floats<T: Float>(
    kernels: Kernels,
    a: &[f32],
    depth: usize,
    b: &[T],
    width: usize,
    c: &mut [f32],
) {
    let (a, b) = (Strided { values: a, stride: depth }, Strided { values: b, stride: width });
    dispatch!(kernels, |simd| multiply_add(simd, a, b, depth, c));
}

/// Writes `a` times the fields' weights and the rows' steps as `[vector of depth][row]`. Returns
/// each row's product with the offsets; without a grid, its sum.
#[inline(always)]
fn scale_rows<S: Simd, const BITS: usize, const ROWS: usize>(
    simd: S,
    a: &[f32],
    grid: Option<&Grid>,
    scaled: &mut [[f32; LANES]],
) -> [f32; ROWS] {
    let weights = simd.load(&std::array::from_fn(|lane| field_weight::<BITS>(lane % (32 / BITS))));
    let (a, vectors) = (a.as_chunks().0, scaled.len() / ROWS);
    let grid = grid.map(|grid| (grid.steps.as_chunks().0, grid.offsets.as_chunks().0));
    let mut sums = [simd.splat(0.0); ROWS];
    for (vector, scaled) in scaled.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
        let (factor, offset) = match grid {
            Some((steps, offsets)) => {
                (weights * simd.load(&steps[vector]), simd.load(&offsets[vector]))
            }
            None => (weights, simd.splat(1.0)),
        };
        for row in 0..ROWS {
            let values = simd.load(&a[row * vectors + vector]);
            (scaled[row], sums[row]) =
                ((values * factor).to_array(), values.mul_add(offset, sums[row]));
        }
    }
    let mut biases = [0.0; ROWS];
    for row in 0..ROWS {
        biases[row] = sums[row].sum();
    }
    biases
}

struct Product<'a, const BITS: usize, const ROWS: usize> {
    scaled: &'a [[f32; LANES]],
    biases: [f32; ROWS],
    b: PackedHead<'a>,
    grid: &'a Grid,
    /// The address of the words to fetch.
    ahead: usize,
}

impl<const BITS: usize, const ROWS: usize> Product<'_, BITS, ROWS> {
    /// Covers the columns with the widest tiles whose sums leave a quarter of the registers free.
    #[inline(always)]
    fn add_to<S: Simd>(&self, simd: S, vectors: usize, c: &mut [[f32; LANES]]) {
        let (widest, mut left) = (S::VECTORS * 3 / 4 / (ROWS + 1), 0);
        while widest >= 4 && left + 4 <= vectors {
            self.add_tile::<S, 4>(simd, vectors, left, c);
            left += 4;
        }
        while widest >= 2 && left + 2 <= vectors {
            self.add_tile::<S, 2>(simd, vectors, left, c);
            left += 2;
        }
        while left < vectors {
            self.add_tile::<S, 1>(simd, vectors, left, c);
            left += 1;
        }
    }

    #[inline(always)]
    fn add_tile<S: Simd, const WIDE: usize>(
        &self,
        simd: S,
        vectors: usize,
        left: usize,
        c: &mut [[f32; LANES]],
    ) {
        let fields = 32 / BITS;
        let mut sums = [[simd.splat(0.0); WIDE]; ROWS];
        let mut index = left;
        for scaled in self.scaled.as_chunks::<ROWS>().0 {
            for band in 0..LANES / fields {
                let words = &self.b.words[index..][..WIDE];
                for v in 0..WIDE {
                    simd.prefetch(self.ahead + (index + v) * size_of::<[i32; LANES]>());
                }
                index += vectors;
                for field in 0..fields {
                    for v in 0..WIDE {
                        let codes = load_field::<S, BITS>(simd, &words[v], field);
                        for row in 0..ROWS {
                            let factor = simd.splat(scaled[row][band * fields + field]);
                            sums[row][v] = codes.mul_add(factor, sums[row][v]);
                        }
                    }
                }
            }
        }
        let (unit, by_rows) = (simd.splat(self.b.page.unit), self.b.page.codec.by_rows);
        for (row, sums) in sums.into_iter().enumerate() {
            let (bias, targets) =
                (simd.splat(self.biases[row]), &mut c[row * vectors + left..][..WIDE]);
            for v in 0..WIDE {
                let product = if by_rows {
                    sums[v] + bias
                } else {
                    let step = simd.load(&self.grid.steps.as_chunks().0[left + v]);
                    sums[v]
                        .mul_add(step, bias * simd.load(&self.grid.offsets.as_chunks().0[left + v]))
                };
                targets[v] = product.mul_add(unit, simd.load(&targets[v])).to_array();
            }
        }
    }
}

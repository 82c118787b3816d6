//! Products of query rows with one head of a page, whatever it is stored in.

use super::exact::Exact;
use super::integer::{self, RoundedRow};
use super::microkernel::{self, Codes, Row, Target};
use super::packed::{Grid, PackedHead};
use super::{PAGE_TOKENS, Shape};
use crate::Kernels;
use crate::cpu::aligned::Aligned;
use crate::cpu::dispatch;

/// The right-hand side of a product.
#[derive(Clone, Copy)]
pub(super) enum Head<'a> {
    Exact(&'a Exact, usize),
    Packed(PackedHead<'a>),
}

impl Head<'_> {
    /// The rows and the columns of the head's matrix.
    pub(super) fn size(self) -> (usize, usize) {
        match self {
            Self::Exact(exact, _) => exact.size(),
            Self::Packed(head) => (head.page.codec.depth, head.page.codec.width),
        }
    }

    pub(super) fn is_rotated(self) -> bool {
        matches!(self, Self::Packed(head) if head.is_rotated())
    }

    /// Writes the head's matrix, still rotated if it was stored so.
    pub(super) fn decode(self, kernels: Kernels, grid: &mut Grid, matrix: &mut [f32]) {
        match self {
            Self::Exact(exact, head) => exact.widen(kernels, head, exact.unit(), matrix),
            Self::Packed(head) => head.decode(kernels, grid, matrix),
        }
    }

    /// The addresses of the matrix and of the ranges.
    fn addresses(self) -> [usize; 2] {
        match self {
            Self::Exact(exact, head) => [exact.head(head).as_ptr().addr(); 2],
            Self::Packed(head) => [head.words.as_ptr().addr(), head.bounds.as_ptr().addr()],
        }
    }
}

/// One thread's working memory for products with a fixed number of rows.
///
/// As many rows as have their sums in registers meet the stored values directly. More rows share a
/// decoded copy of the head, which stays in the processor's cache.
pub(super) struct Multiplier {
    kernels: Kernels,
    rows: usize,
    is_direct: bool,
    grid: Grid,
    /// The left-hand side times the steps, or else the decoded head.
    scratch: Aligned<f32>,
    /// Room for each row, if products may be taken in integers.
    rounded: Option<Vec<RoundedRow>>,
}

impl Multiplier {
    pub(super) fn new(kernels: Kernels, shape: Shape, rows: usize, in_integers: bool) -> Self {
        let longest = shape.channels().max(PAGE_TOKENS);
        let is_direct = rows <= dispatch!(kernels, |simd| microkernel::most_rows_of(simd));
        let len = if is_direct { rows * longest } else { shape.channels() * PAGE_TOKENS };
        let rounded = in_integers.then(|| vec![RoundedRow::default(); rows]);
        Self {
            kernels,
            rows,
            is_direct,
            grid: Grid::new(longest),
            scratch: Aligned::zeroed(len),
            rounded,
        }
    }

    /// Multiplies `a`, which is `[64 of b's rows][row]`, by `b`, and fetches `next` meanwhile.
    pub(super) fn multiply(&mut self, a: &[Row], b: Head, next: Head, c: Target) {
        let Self { kernels, rows, is_direct, ref mut grid, ref mut scratch, ref mut rounded } =
            *self;
        let ((depth, width), [ahead, ranges_ahead]) = (b.size(), next.addresses());
        if let (Head::Packed(head), Some(rounded)) = (b, rounded)
            && integer::takes(kernels, &head.page.codec)
        {
            return integer::multiply(
                kernels,
                a,
                Codes { head, grid, ahead, ranges_ahead },
                rounded,
                c,
            );
        }
        match b {
            Head::Packed(head) if is_direct => {
                microkernel::multiply_codes(
                    kernels,
                    a,
                    rows,
                    Codes { head, grid, ahead, ranges_ahead },
                    scratch,
                    c,
                );
            }
            Head::Exact(exact, head) if is_direct && exact.unit() == 1.0 => {
                microkernel::multiply_floats(kernels, a, rows, exact.head(head), width, ahead, c);
            }
            _ => {
                if scratch.len() < depth * width {
                    *scratch = Aligned::zeroed(depth * width);
                }
                b.decode(kernels, grid, scratch);
                microkernel::multiply_floats(
                    kernels,
                    a,
                    rows,
                    &scratch[..depth * width],
                    width,
                    ahead,
                    c,
                );
            }
        }
    }
}

//! The dot products of two blocks, on each instruction set's vectors.

use super::Dots;
use super::operand::Block;
use crate::Kernels;
use crate::cpu::bytes::ByteOps;
use crate::cpu::dispatch_dots;
use crate::cpu::simd::{IntVector, LANES};
use crate::dense::panels::PANEL_VECTORS;

/// The left lines whose sums stay in registers.
const LINES: usize = 4;

pub(super) fn fill(
    kernels: Kernels,
    left: &Block,
    rights: &[Block; PANEL_VECTORS],
    dots: &mut Dots,
) {
    dispatch_dots!(kernels, |simd| fill_with(simd, left, rights, dots));
}

#[inline(always)]
fn fill_with<S: ByteOps>(simd: S, left: &Block, rights: &[Block; PANEL_VECTORS], dots: &mut Dots) {
    for top in (0..LANES).step_by(LINES) {
        if S::VECTORS >= 32 {
            fill_part::<S, PANEL_VECTORS>(simd, left, rights, (top, 0), dots);
            continue;
        }
        for first in 0..PANEL_VECTORS {
            fill_part::<S, 1>(simd, left, rights, (top, first), dots);
        }
    }
}

#[inline(always)]
fn fill_part<S: ByteOps, const VECTORS: usize>(
    simd: S,
    left: &Block,
    rights: &[Block; PANEL_VECTORS],
    (top, first): (usize, usize),
    dots: &mut Dots,
) {
    let zero = simd.splat_int(0);
    let mut sums = [[zero; VECTORS]; LINES];
    for (index, tile) in left.tiles.iter().enumerate() {
        let lines = &tile.0[top..top + LINES];
        let tiles: [_; VECTORS] = std::array::from_fn(|v| &rights[first + v].tiles[index].0);
        for word in (0..LANES / 2).map(|pair| 2 * pair) {
            let mut unsigned = [[zero; 2]; VECTORS];
            for (pair, tile) in unsigned.iter_mut().zip(tiles) {
                *pair = [simd.load_ints(&tile[word]), simd.load_ints(&tile[word + 1])];
            }
            for (sums, line) in sums.iter_mut().zip(lines) {
                for (sum, unsigned) in sums.iter_mut().zip(&unsigned) {
                    *sum = add_dot(simd, *sum, unsigned, [line[word], line[word + 1]]);
                }
            }
        }
    }
    for (dots, sums) in dots.0[top..].iter_mut().zip(&sums) {
        for (dots, sum) in dots[first..].iter_mut().zip(sums) {
            *dots = sum.to_array();
        }
    }
}

/// Adds to each lane the products of its eight `unsigned` codes with the eight `signed` ones. Codes
/// of seven bits let two words share a narrow sum.
#[inline(always)]
fn add_dot<S: ByteOps>(simd: S, sums: S::I32, unsigned: &[S::I32; 2], signed: [i32; 2]) -> S::I32 {
    let start = if S::HAS_NARROW_SUMS { simd.splat_int(0) } else { sums };
    let first = simd.add_products(start, unsigned[0], signed[0]);
    let both = simd.add_products(first, unsigned[1], signed[1]);
    if S::HAS_NARROW_SUMS { sums + simd.widen(both) } else { both }
}

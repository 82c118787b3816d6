//! Products of matrices that are rounded to seven bits, for statistics that need no more. Their
//! integer sums are exact, so every instruction set gives the same bits.

#[cfg_attr(not(all(target_arch = "x86_64", target_os = "linux")), path = "no_amx.rs")]
mod amx;
mod dot;
mod operand;

pub(crate) use operand::{Left, Lines, RUN, Right};

use super::panels::{PANEL, PANEL_VECTORS, Panels, Row, ZERO_ROW};
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Number, Simd};
use crate::{Cpu, Kernels};
use operand::Block;
use std::ops::Range;

/// A task's rows of the result, and its panels.
const TASK_ROWS: usize = 4 * PANEL;
const TASK_PANELS: usize = 4;

/// The dot products of sixteen lines with a panel's lines, as `[left line][vector][lane]`.
#[repr(align(64))]
struct Dots([[[i32; LANES]; PANEL_VECTORS]; LANES]);

/// Adds each left line's product with each right line to `result`. If `upper`, it leaves out the
/// panels below the diagonal.
pub(crate) fn add_product(cpu: &Cpu, left: &Left, right: &Right, upper: bool, result: &mut Panels) {
    let height = result.height();
    cpu.pool.for_each_patch(result.all_mut(), height, (TASK_PANELS, TASK_ROWS), |mut patch| {
        // The storage's rows are panels, and its columns are the matrix's rows.
        let (panels, rows) = (patch.rows(), patch.columns());
        for panel in panels {
            let end = if upper { rows.end.min((panel + 1) * PANEL) } else { rows.end };
            add_strip(cpu.kernels(), left, right, rows.start..end, panel, patch.row(panel));
        }
    });
}

/// The product as a row-major matrix.
pub(crate) fn multiply(cpu: &Cpu, left: &Left, right: &Right) -> Vec<f32> {
    let mut result = vec![0.0; left.lines * right.lines];
    let task = (TASK_ROWS, TASK_PANELS * PANEL);
    cpu.pool.for_each_patch(&mut result, right.lines, task, |mut patch| {
        let (rows, columns) = (patch.rows(), patch.columns());
        for (index, panel) in (columns.start / PANEL..columns.end.div_ceil(PANEL)).enumerate() {
            let mut strip = [ZERO_ROW; TASK_ROWS];
            add_strip(cpu.kernels(), left, right, rows.clone(), panel, &mut strip);
            for (row, sums) in rows.clone().zip(&strip) {
                let target = &mut patch.row(row)[index * PANEL..];
                let len = target.len().min(PANEL);
                target[..len].copy_from_slice(&sums.as_flattened()[..len]);
            }
        }
    });
    result
}

/// Adds some rows of one panel of the product to `sums`.
fn add_strip(
    kernels: Kernels,
    left: &Left,
    right: &Right,
    rows: Range<usize>,
    panel: usize,
    sums: &mut [Row],
) {
    let tile_unit = amx::Amx::start(kernels);
    let per_run = |lines: usize| lines.next_multiple_of(PANEL) / LANES;
    let runs =
        left.blocks.chunks(per_run(left.lines)).zip(right.blocks.chunks(per_run(right.lines)));
    let mut dots = Dots([[[0; LANES]; PANEL_VECTORS]; LANES]);
    for (lefts, rights) in runs {
        let rights = &rights.as_chunks().0[panel];
        for (top, sums) in rows.clone().step_by(LANES).zip(sums.chunks_mut(LANES)) {
            let left = &lefts[top / LANES];
            match &tile_unit {
                Some(tile_unit) => tile_unit.fill(left, rights, &mut dots),
                None => dot::fill(kernels, left, rights, &mut dots),
            }
            dispatch!(kernels, |simd| add_scaled(simd, &dots, left, rights, sums));
        }
    }
}

#[inline(always)]
fn add_scaled<S: Simd>(
    simd: S,
    dots: &Dots,
    left: &Block,
    rights: &[Block; PANEL_VECTORS],
    sums: &mut [Row],
) {
    for (line, (dots, sums)) in dots.0.iter().zip(sums).enumerate() {
        let (scale, excess) = (simd.splat(left.scales[line]), simd.splat_int(left.excess[line]));
        for ((dots, sums), right) in dots.iter().zip(sums).zip(rights) {
            let scaled = (simd.load_ints(dots) - excess).to_floats() * scale;
            *sums = scaled.fma(simd.load(&right.scales), simd.load(sums)).to_array();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_gives_the_same_bits_near_the_true_product() {
        let mut rng = fastrand::Rng::with_seed(0);
        for (rows, columns, terms) in [(1, 1, 1), (17, 50, 70), (200, 97, 1100), (48, 200, 512)] {
            // Extreme codes of both signs would show any saturation.
            let mut draw = |len: usize| {
                let value = |index| if index < 2 * terms { 1.0 } else { 2.0 * rng.f32() - 1.0 };
                Vec::from_iter((0..len).map(value))
            };
            let (mut a, b) = (draw(rows * terms), draw(columns * terms));
            a[..terms].fill(-1.0);
            let by_term =
                Vec::from_iter((0..b.len()).map(|i| b[i % columns * terms + i / columns]));
            let mut first = None;
            for kernels in Kernels::available() {
                let cpu = Cpu::new(2, kernels).unwrap();
                let left = Left::new(&cpu, Lines::rows(&a, terms));
                let right = Right::new(&cpu, Lines::columns(&by_term, columns, &[]));
                let found = multiply(&cpu, &left, &right);
                assert_eq!(&found, first.get_or_insert(found.clone()), "{}", kernels.name());

                // A tile unit takes the vector kernel's place above, so that one is checked here.
                let [expected, found] = [Kernels::available()[0], kernels].map(|kernels| {
                    let mut dots = Dots([[[0; LANES]; PANEL_VECTORS]; LANES]);
                    dot::fill(kernels, &left.blocks[0], &right.blocks.as_chunks().0[0], &mut dots);
                    dots.0
                });
                assert_eq!(found, expected, "{}", kernels.name());
            }
            for (index, found) in first.unwrap().into_iter().enumerate() {
                let pairs = a[index / columns * terms..].iter().zip(&b[index % columns * terms..]);
                let expected: f32 = pairs.take(terms).map(|(a, b)| a * b).sum();
                assert!((found - expected).abs() < 0.025 * (terms as f32).sqrt(), "{index}");
            }
        }
    }
}

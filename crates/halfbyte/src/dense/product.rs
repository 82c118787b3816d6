//! Products of matrices in panels. Each value is summed in the order of its terms, with fused
//! operations, so it is the same for any threads, tiles and instruction set.

use super::panels::{PANEL, PANEL_VECTORS, Panels, Row};
use crate::Cpu;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, LANES, Number, Simd};
use std::ops::Range;

/// The terms that a tile adds at a time. A panel's rows for them stay in L1 while tiles pass.
pub(crate) const DEPTH: usize = 2 * PANEL;
/// A task's panels and rows of the result. With their operands they stay in L2.
const TASK: (usize, usize) = (4, 4 * PANEL);

/// Both tile heights divide this.
pub(crate) const TILE_MULTIPLE: usize = 24;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// All of a·b.
    Full,
    /// The squares of a·b on and above the diagonal.
    Upper,
    /// The same of aᵀ·b.
    UpperOfTransposed,
}

pub(crate) fn multiply(cpu: &Cpu, form: Form, a: &Panels, b: &Panels, result: &mut Panels) {
    let rows = if form == Form::UpperOfTransposed { a.columns } else { a.rows };
    result.reshape(rows, b.columns);
    let height = result.height();
    cpu.pool.for_each_patch(result.all_mut(), height, TASK, |mut patch| {
        // The storage's rows are panels, and its columns are the matrix's rows.
        let (panels, patch_columns) = (patch.rows(), patch.columns());
        dispatch!(cpu.kernels(), |simd| {
            for start in (0..b.rows).step_by(DEPTH) {
                for panel in panels.clone() {
                    let terms = start..b.rows.min(start + DEPTH);
                    let vectors = (b.columns - panel * PANEL).div_ceil(LANES).min(PANEL_VECTORS);
                    let b = &b.panel(panel)[terms.clone()];
                    let adds = start > 0;
                    let strip = Strip { form, a, b, terms, panel, vectors, adds };
                    strip.add(
                        simd,
                        patch_columns.start..patch_columns.end.min(rows),
                        patch.row(panel),
                    );
                }
            }
        });
    });
}

/// Some terms of one panel of a product.
pub(crate) struct Strip<'a> {
    pub(crate) form: Form,
    pub(crate) a: &'a Panels,
    pub(crate) b: &'a [Row],
    /// They start at a panel's edge.
    pub(crate) terms: Range<usize>,
    pub(crate) panel: usize,
    /// Whether the result holds earlier terms.
    pub(crate) adds: bool,
    /// The vectors of a row that are not all padding.
    pub(crate) vectors: usize,
}

impl Strip<'_> {
    #[inline(always)]
    pub(crate) fn add<S: Simd>(&self, simd: S, rows: Range<usize>, result: &mut [Row]) {
        if S::VECTORS >= 32 {
            for (top, tile) in rows.step_by(8).zip(result.as_chunks_mut::<8>().0) {
                let first = self.first_vector(top);
                match self.vectors.saturating_sub(first) {
                    0 => break,
                    1 => self.add_tile::<S, 8, 1>(simd, top, first, tile),
                    2 => self.add_tile::<S, 8, 2>(simd, top, first, tile),
                    _ => self.add_tile::<S, 8, 3>(simd, top, 0, tile),
                }
            }
            return;
        }
        for (top, tile) in rows.step_by(6).zip(result.as_chunks_mut::<6>().0) {
            for vector in self.first_vector(top)..self.vectors {
                self.add_tile::<S, 6, 1>(simd, top, vector, tile);
            }
        }
    }

    /// The first vector of the panel that row `top` needs.
    #[inline(always)]
    fn first_vector(&self, top: usize) -> usize {
        if self.form == Form::Full {
            0
        } else {
            (top / LANES).saturating_sub(self.panel * PANEL_VECTORS)
        }
    }

    #[inline(always)]
    fn add_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        top: usize,
        first: usize,
        tile: &mut [Row; ROWS],
    ) {
        // Clamping changes nothing, but spares the loops their bounds checks.
        let first = first.min(PANEL_VECTORS - VECTORS);
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        if self.adds {
            for (sums, row) in sums.iter_mut().zip(&*tile) {
                for (v, sum) in sums.iter_mut().enumerate() {
                    *sum = simd.load(&row[first + v]);
                }
            }
        }
        if self.form == Form::UpperOfTransposed {
            let left = (top % PANEL).min(PANEL - ROWS);
            for (a, b) in self.a.panel(top / PANEL)[self.terms.clone()].iter().zip(self.b) {
                add_term(simd, &mut sums, |row| a.as_flattened()[left + row], b, first);
            }
        } else {
            for (panel, b) in (self.terms.start / PANEL..).zip(self.b.chunks(PANEL)) {
                let a = &self.a.panel(panel)[top..][..ROWS];
                let next_tile = a.as_ptr_range().end.addr();
                for (term, b) in (0..PANEL).zip(b) {
                    simd.prefetch(next_tile + term * ROWS * size_of::<f32>());
                    add_term(simd, &mut sums, |row| a[row].as_flattened()[term], b, first);
                }
            }
        }
        for (sums, row) in sums.iter().zip(tile) {
            for (v, sum) in sums.iter().enumerate() {
                row[first + v] = sum.to_array();
            }
        }
    }
}

#[inline(always)]
fn add_term<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::F32; VECTORS]; ROWS],
    a: impl Fn(usize) -> f32,
    b: &Row,
    first: usize,
) {
    let mut lanes = [simd.splat(0.0); VECTORS];
    for (v, lanes) in lanes.iter_mut().enumerate() {
        *lanes = simd.load(&b[first + v]);
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        let a = simd.splat(a(row));
        for (sum, &b) in sums.iter_mut().zip(&lanes) {
            *sum = a.fma(b, *sum);
        }
    }
}

//! Low-bit momentum as a low-rank part plus a residual whose columns are normalized.
//!
//! Orthogonalization magnifies the quiet directions, which rounding beside loud ones would erase.
//! Keeping the loudest directions in 8 bits follows GRASP (Wu et al., 2026):
//! <https://openreview.net/forum?id=g2l9bg9DWx>

use super::buffer::Buffer;
use super::low_rank::{self, Factors};
use crate::Cpu;
use crate::cpu::dispatch;
use crate::dense::panels::{PANEL, Panels};
use crate::optim::momentum::{DEFAULT_BLOCK, NEGLIGIBLE};
use crate::optim::span::{Aligned, Buffers, Cuts, Lookahead, pieces};
use crate::optim::{StateMut, StateSizes};
use std::ops::Range;

/// The rows that a task sums. Fixing it fixes the order of the additions.
const BAND: usize = 64;

/// One matrix's momentum.
pub(super) struct Packed<'a> {
    pub(super) residual: Buffer<'a>,
    /// Each column's unit. Zero stands for one, and an empty slice for plain rounding.
    pub(super) columns: &'a mut [f32],
    pub(super) factors: Factors<'a>,
}

/// Working memory for one matrix.
#[derive(Default)]
pub(super) struct Scratch {
    /// The momentum, between decoding and encoding.
    pub(super) momentum: Aligned,
    low_rank: low_rank::Scratch,
}

impl<'a> Packed<'a> {
    /// Adds the buffers that `count` matrices need beside their codes and scales.
    pub(super) fn sizes(
        plain: StateSizes,
        bits: u32,
        [count, rows, columns]: [usize; 3],
    ) -> StateSizes {
        if bits == 32 || rows * columns == 0 {
            return plain;
        }
        let rank = if bits == 4 { low_rank::rank(rows, columns) } else { 0 };
        StateSizes {
            columns: count * columns,
            left_codes: count * rows * rank,
            left_scales: if rank > 0 { count * rows } else { 0 },
            right_codes: count * rank * columns,
            right_scales: count * rank,
            ..plain
        }
    }

    /// The momentum of each of `count` matrices of `len` values.
    pub(super) fn split(bits: u32, state: &'a mut StateMut, count: usize, len: usize) -> Vec<Self> {
        let StateMut { momentum, codes, scales, columns, .. } = state;
        let residuals = Buffer::new(bits, momentum, codes, scales).split(len);
        let mut columns = equal_parts(columns, count);
        let mut left_codes = equal_parts(state.left_codes, count);
        let mut left_scales = equal_parts(state.left_scales, count);
        let mut right_codes = equal_parts(state.right_codes, count);
        let mut right_scales = equal_parts(state.right_scales, count);
        let packed = |residual| Self {
            residual,
            columns: columns(),
            factors: Factors {
                left_codes: left_codes(),
                left_scales: left_scales(),
                right_codes: right_codes(),
                right_scales: right_scales(),
            },
        };
        residuals.into_iter().map(packed).collect()
    }

    /// Sets the scratch's momentum, which has `len` values.
    pub(super) fn decode(
        &mut self,
        cpu: &Cpu,
        len: usize,
        scratch: &mut Scratch,
        spare: &mut Panels,
    ) {
        scratch.momentum.resize(len);
        let has_factors = self.factors.rank() > 0;
        if has_factors {
            self.factors.multiply_out(cpu, &mut scratch.low_rank, spare);
        }
        let units = units(self.columns);
        let low_rank = has_factors.then_some(&*spare);
        let cuts = Cuts::new(len, DEFAULT_BLOCK);
        let parts = self.residual.reborrow().split(cuts.task);
        let tasks = cuts.tasks().zip(parts).zip(scratch.momentum.chunks_mut(cuts.task));
        cpu.pool.map(tasks, |((task, residual), momentum)| {
            let mut buffers = Buffers::new(cuts);
            dispatch!(cpu.kernels(), |simd| {
                for (span, momentum) in cuts.spans(task.clone()).zip(momentum.chunks_mut(cuts.span))
                {
                    let [room] = buffers.get(cuts.padded(span.len()));
                    residual.decode(simd, span.start - task.start, room, Lookahead::new(momentum));
                    scale_columns(room, momentum, span, &units);
                }
                if let Some(low_rank) = low_rank {
                    add_panels(momentum, task, low_rank, 1.0);
                }
            });
        });
    }

    /// Stores the scratch's momentum, which is lost.
    pub(super) fn encode(&mut self, cpu: &Cpu, scratch: &mut Scratch, spare: &mut Panels) {
        let has_factors = self.factors.rank() > 0;
        if has_factors {
            self.factors.fit(cpu, &scratch.momentum, &mut scratch.low_rank, spare);
            self.factors.multiply_out(cpu, &mut scratch.low_rank, spare);
        }
        let low_rank = has_factors.then_some(&*spare);
        self.measure_residual(cpu, &mut scratch.momentum, low_rank);

        let inverses: Vec<f32> = units(self.columns).into_iter().map(f32::recip).collect();
        let cuts = Cuts::new(scratch.momentum.len(), DEFAULT_BLOCK);
        let tasks = cuts.tasks().zip(self.residual.reborrow().split(cuts.task));
        cpu.pool.map(tasks, |(task, mut residual)| {
            let mut buffers = Buffers::new(cuts);
            dispatch!(cpu.kernels(), |simd| {
                for span in cuts.spans(task.clone()) {
                    let [room] = buffers.get(cuts.padded(span.len()));
                    let values = &scratch.momentum[span.clone()];
                    scale_columns(values, room, span.clone(), &inverses);
                    room[span.len()..].fill(0.0);
                    let ahead = Lookahead::new(&scratch.momentum[span.end..]);
                    residual.encode(simd, span.start - task.start, room, ahead);
                }
            });
        });
    }

    /// Subtracts the low-rank part, and makes each column's mean magnitude its unit.
    fn measure_residual(&mut self, cpu: &Cpu, momentum: &mut [f32], low_rank: Option<&Panels>) {
        let width = self.columns.len();
        let rows = momentum.len() / width;
        let bands = (0..).step_by(BAND * width).zip(momentum.chunks_mut(BAND * width));
        let band_sums = cpu.pool.map(bands, |(start, band)| {
            let mut sums = vec![0.0f32; width];
            dispatch!(cpu.kernels(), |_| {
                for (start, row) in (start..).step_by(width).zip(band.chunks_mut(width)) {
                    if let Some(low_rank) = low_rank {
                        add_panels(row, start..start + width, low_rank, -1.0);
                    }
                    sums.iter_mut().zip(&*row).for_each(|(sum, value)| *sum += value.abs());
                }
            });
            sums
        });
        self.columns.fill(0.0);
        for sums in band_sums {
            self.columns.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        }
        self.columns.iter_mut().for_each(|total| *total /= rows as f32);
    }
}

/// Returns the next of `count` parts at each call. Those of an empty slice are empty.
fn equal_parts<'a, T>(values: &'a mut [T], count: usize) -> impl FnMut() -> &'a mut [T] {
    let mut parts = values.chunks_mut((values.len() / count.max(1)).max(1));
    move || parts.next().unwrap_or_default()
}

fn units(columns: &[f32]) -> Vec<f32> {
    columns.iter().map(|&unit| if unit > NEGLIGIBLE { unit } else { 1.0 }).collect()
}

/// Multiplies the values at `range` of a row-major matrix by their columns' factors.
#[inline(always)]
fn scale_columns(values: &[f32], scaled: &mut [f32], range: Range<usize>, factors: &[f32]) {
    for piece in pieces(range.clone(), factors.len()) {
        let within = piece.start - range.start..piece.end - range.start;
        let inputs = values[within.clone()].iter().zip(&factors[piece.start % factors.len()..]);
        for (scaled, (value, factor)) in scaled[within].iter_mut().zip(inputs) {
            *scaled = value * factor;
        }
    }
}

/// Adds `sign` times the values at the row-major `range` of `matrix`.
#[inline(always)]
fn add_panels(values: &mut [f32], range: Range<usize>, matrix: &Panels, sign: f32) {
    for piece in pieces(range.clone(), matrix.columns) {
        let row = piece.start / matrix.columns;
        let row_start = row * matrix.columns;
        for part in pieces(piece.start - row_start..piece.end - row_start, PANEL) {
            let terms = matrix.panel(part.start / PANEL)[row].as_flattened();
            let sums = &mut values[row_start + part.start - range.start..][..part.len()];
            // Whole panels get a loop of a known length.
            match sums.first_chunk_mut::<PANEL>() {
                Some(sums) => add_scaled(sums, &terms[..PANEL], sign),
                None => add_scaled(sums, &terms[part.start % PANEL..], sign),
            }
        }
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], terms: &[f32], factor: f32) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

//! Rounds a band of rows with error feedback. A lane is a row, so nothing is summed across lanes.

use super::Feedback;
use super::grids::{Ends, Grids};
use super::substitution::weighted_sum;
use crate::Kernels;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, IntVector, LANES, Number, Simd};
use crate::dense::panels::{PANEL, PANEL_VECTORS, Panels, Region, Row, ZERO_ROW};
use crate::dense::product::TILE_MULTIPLE;
use crate::quantize::blockwise::inverse;
use std::ops::Range;

/// The columns that are rounded together where scales are not chosen.
const FIXED_RUN: usize = TILE_MULTIPLE;

/// The step, its inverse and the offset, for each row.
type Grid = [Row; 3];

pub(super) struct Rounder<'a> {
    feedback: &'a Feedback,
    grids: &'a Grids<'a>,
    /// The matrix's rows that the band holds.
    rows: &'a [usize],
    /// Brings errors near 1, so that their squares neither overflow nor vanish.
    unit: f32,
}

/// A rounded band.
pub(super) struct Rounded {
    pub(super) codes: Vec<u8>,
    /// Those of its blocks, if they were chosen here.
    pub(super) ends: Vec<Ends>,
    /// The values less what they became, with a row for each place.
    errors: Panels,
}

impl Rounded {
    pub(super) fn errors_by_row(&self, order: &[usize], rows: usize) -> Vec<f32> {
        let mut errors = vec![0.0; rows * order.len()];
        for (lane, row) in errors.chunks_mut(order.len()).enumerate() {
            for (&column, place) in order.iter().zip(self.errors.panel(0)) {
                row[column] = place.as_flattened()[lane];
            }
        }
        errors
    }
}

/// Neighbouring places that are rounded together. Vectors have an entry per place.
#[derive(Default)]
struct Run {
    places: Range<usize>,
    /// The weights, moved to make up best for the errors so far.
    goals: Vec<Row>,
    /// The feedback among the places, as `[receiver][source]`.
    shares: Vec<f32>,
    /// One for all places, or one for each.
    grids: Vec<Grid>,
    /// What the last pass left of the goals, and the bits of its codes.
    misses: Vec<Row>,
    codes: Vec<Row>,
}

impl<'a> Rounder<'a> {
    pub(super) fn new(
        feedback: &'a Feedback,
        grids: &'a Grids,
        rows: &'a [usize],
        unit: f32,
    ) -> Self {
        Self { feedback, grids, rows, unit }
    }

    /// Rounds up to a panel's worth of rows.
    pub(super) fn round(&self, kernels: Kernels, values: &[f32]) -> Rounded {
        let order = &self.feedback.order;
        let block = self.grids.block_len();
        let columns = order.len();
        let rows = values.len() / order.len();
        let chooses = self.feedback.block == Some(block);
        let mut run = Run::default();
        // Rows lie far apart and share few cache sets, so weights and codes are kept by column.
        let mut by_column = Panels::default();
        let region = Region::whole(rows, columns);
        dispatch!(kernels, |simd| by_column.read_as(simd, values, region, 1.0, true));
        let mut codes = vec![[0; PANEL]; columns];
        let mut ends = vec![[0.0; 2]; if chooses { values.len() / block } else { 0 }];
        let mut errors = Panels::default();
        errors.reshape(columns, PANEL);
        let len = if chooses { block } else { FIXED_RUN };
        for start in (0..columns).step_by(len).rev() {
            run.places = start..columns.min(start + len);
            let run_columns = &order[run.places.clone()];
            let weights =
                Vec::from_iter(run_columns.iter().map(|&column| by_column.panel(0)[column]));
            self.aim(kernels, &mut run, &weights, errors.panel(0));
            if chooses {
                let chosen =
                    self.search(kernels, &mut run, |lane| self.block_of(lane, run_columns[0]));
                let targets = ends[run_columns[0] / block..].iter_mut().step_by(columns / block);
                targets.zip(chosen).for_each(|(target, ends)| *target = ends);
            } else {
                run.grids.clear();
                run.grids
                    .extend(run_columns.iter().map(|&column| self.plain_grid(kernels, column)));
            }
            dispatch!(kernels, |simd| self.pass::<_, true>(simd, &mut run));
            for (place, error) in errors.all_mut()[run.places.clone()].iter_mut().enumerate() {
                let [weight, goal, miss, code] = [&weights, &run.goals, &run.misses, &run.codes]
                    .map(|rows| rows[place].as_flattened());
                *error = row_of(|row| weight[row] - goal[row] + miss[row]);
                codes[run_columns[place]] = std::array::from_fn(|row| code[row].to_bits() as u8);
            }
        }
        let mut by_row = Vec::with_capacity(values.len());
        for row in 0..rows {
            by_row.extend(codes.iter().map(|column| column[row]));
        }
        Rounded { codes: by_row, ends, errors }
    }

    /// Sets the run's goals from the errors of the later places. Those of the others are zero.
    fn aim(&self, kernels: Kernels, run: &mut Run, weights: &[Row], errors: &[Row]) {
        self.feedback.shares_among(run.places.clone(), &mut run.shares);
        run.misses.resize(weights.len(), ZERO_ROW);
        run.codes.resize(weights.len(), ZERO_ROW);
        self.feedback.compensate(
            kernels,
            (run.places.clone(), &run.shares),
            errors,
            &mut run.goals,
        );
        for (goal, weights) in run.goals.iter_mut().zip(weights) {
            *goal = row_of(|row| weights.as_flattened()[row] + goal.as_flattened()[row]);
        }
    }

    /// Rounds the run under each candidate, and leaves it with each row's best.
    fn search(
        &self,
        kernels: Kernels,
        run: &mut Run,
        block_of: impl Fn(usize) -> usize,
    ) -> [Ends; PANEL] {
        let mut list = Vec::new();
        let [lows, highs] = dispatch!(kernels, |simd| extremes(simd, &run.goals));
        for v in 0..PANEL_VECTORS {
            let blocks = std::array::from_fn(|lane| block_of(v * LANES + lane));
            self.grids.candidates(kernels, blocks, [lows[v], highs[v]], &mut list);
        }
        let count = list.len() / PANEL;
        let mut least = [[f32::INFINITY; LANES]; PANEL_VECTORS];
        let mut best = [[0; LANES]; PANEL_VECTORS];
        for index in (0..count).filter(|_| count > 1) {
            run.grids.clear();
            run.grids.push(self.grid(kernels, |row| list[row * count + index]));
            dispatch!(kernels, |simd| {
                let losses = self.pass::<_, false>(simd, run);
                for ((best, least), loss) in best.iter_mut().zip(&mut least).zip(&losses) {
                    let is_better = simd.load(loss).less_than(simd.load(least));
                    let index = simd.splat_int(index as i32);
                    *best = is_better.select(index, simd.load_ints(best)).to_array();
                    *least = simd.load(loss).min(simd.load(least)).to_array();
                }
            });
        }
        let best = best.as_flattened();
        let chosen = std::array::from_fn(|row| list[row * count + best[row] as usize]);
        run.grids.clear();
        run.grids.push(self.grid(kernels, |row| chosen[row]));
        chosen
    }

    /// Rounds the run's goals from the last to the first, and returns what that costs each row.
    #[inline(always)]
    fn pass<S: Simd, const CODES: bool>(&self, simd: S, run: &mut Run) -> Row {
        let len = run.goals.len();
        let mut losses = [simd.splat(0.0); PANEL_VECTORS];
        for place in (0..len).rev() {
            let passed = weighted_sum(simd, &run.shares[place * len..][..len], &run.misses, place);
            let [steps, inverses, offsets] = &run.grids[place.min(run.grids.len() - 1)];
            let cost = simd.splat(self.feedback.costs[run.places.start + place] * self.unit);
            for (v, loss) in losses.iter_mut().enumerate() {
                let goal = simd.load(&run.goals[place][v]);
                let offset = simd.load(&offsets[v]);
                let scaled = (goal + passed[v] - offset) * simd.load(&inverses[v]);
                let (code, level) = self.grids.nearest(simd, scaled);
                let miss = goal - level.fma(simd.load(&steps[v]), offset);
                let term = (miss + passed[v]) * cost;
                (run.misses[place][v], *loss) = (miss.to_array(), term.fma(term, *loss));
                if CODES {
                    run.codes[place][v] = code.as_floats().to_array();
                }
            }
        }
        [losses[0].to_array(), losses[1].to_array(), losses[2].to_array()]
    }

    fn plain_grid(&self, kernels: Kernels, column: usize) -> Grid {
        self.grid(kernels, |lane| self.grids.plain(self.block_of(lane, column)))
    }

    /// Lanes beyond the band repeat its last row.
    fn block_of(&self, lane: usize, column: usize) -> usize {
        let row = self.rows[lane.min(self.rows.len() - 1)];
        (row * self.feedback.order.len() + column) / self.grids.block_len()
    }

    fn grid(&self, kernels: Kernels, ends: impl Fn(usize) -> Ends) -> Grid {
        let mut all_ends = [[0.0; 2]; PANEL];
        for (row, target) in all_ends.iter_mut().enumerate() {
            *target = ends(row);
        }
        let mut grid = [ZERO_ROW; 3];
        let [steps, inverses, offsets] = &mut grid;
        dispatch!(kernels, |simd| {
            for (v, ends) in all_ends.as_chunks().0.iter().enumerate() {
                [steps[v], offsets[v]] = self.grids.grids(simd, ends);
                for (target, &step) in inverses[v].iter_mut().zip(&steps[v]) {
                    *target = inverse(step);
                }
            }
        });
        grid
    }
}

/// Each row's lowest and highest value. NaN is passed over.
#[inline(always)]
fn extremes<S: Simd>(simd: S, places: &[Row]) -> [Row; 2] {
    let (mut lows, mut highs) = (ZERO_ROW, ZERO_ROW);
    for v in 0..PANEL_VECTORS {
        let (mut low, mut high) = (simd.splat(f32::MAX), simd.splat(f32::MIN));
        for values in places {
            low = simd.load(&values[v]).min(low);
            high = simd.load(&values[v]).max(high);
        }
        lows[v] = low.to_array();
        highs[v] = high.to_array();
    }
    [lows, highs]
}

#[inline(always)]
fn row_of(value: impl FnMut(usize) -> f32) -> Row {
    bytemuck::cast(std::array::from_fn::<_, PANEL, _>(value))
}

//! Triangular systems in a feedback's factor, for a panel of right-hand sides at a time.
//!
//! The factor is R = C·S, where C holds the costs and the shares S have a unit diagonal.

use super::Feedback;
use crate::Kernels;
use crate::cpu::dispatch;
use crate::cpu::simd::{FloatVector, Number, Simd};
use crate::dense::panels::{PANEL, PANEL_VECTORS, Panels, Row, ZERO_ROW};
use crate::dense::product::{DEPTH, Form, Strip, TILE_MULTIPLE};
use std::ops::Range;

impl Feedback {
    /// The shares among some places, as `[receiver][source]`.
    pub(super) fn shares_among(&self, places: Range<usize>, shares: &mut Vec<f32>) {
        shares.clear();
        for receiver in places.clone() {
            shares.extend(places.clone().map(|source| self.shares.at(receiver, source)));
        }
    }

    /// Sets `moves` to how far the places best move to make up for the `errors` of later places.
    /// Those of all others must be zero. `inner` are the [shares among](Self::shares_among) them.
    pub(super) fn compensate(
        &self,
        kernels: Kernels,
        (places, inner): (Range<usize>, &[f32]),
        errors: &[Row],
        moves: &mut Vec<Row>,
    ) {
        // Whole tiles must lie within the matrix's padding.
        let top =
            places.start.min(self.shares.height() - places.len().next_multiple_of(TILE_MULTIPLE));
        let mut sums = Panels::default();
        sums.reshape(places.end - top, PANEL);
        self.add_later(kernels, top..places.end, errors, sums.all_mut());
        moves.clear();
        moves.extend(&sums.all_mut()[places.start - top..][..places.len()]);
        dispatch!(kernels, |simd| substitute(simd, inner, moves));
    }

    /// Multiplies by the inverse of the damped Hessian. `places` must fill whole panels.
    pub(super) fn solve(&self, kernels: Kernels, places: &mut [Row]) {
        self.solve_transposed(kernels, places);
        for (place, cost) in places.iter_mut().zip(&self.costs) {
            let pivot = cost * self.highest_cost;
            place.as_flattened_mut().iter_mut().for_each(|value| *value = *value / pivot / pivot);
        }
        let len = self.order.len();
        let mut inner = Vec::new();
        for top in (0..len).step_by(PANEL).rev() {
            let band = top..len.min(top + PANEL);
            let mut sums = [ZERO_ROW; PANEL];
            self.add_later(kernels, top..top + PANEL, places, &mut sums);
            self.shares_among(band.clone(), &mut inner);
            dispatch!(kernels, |simd| {
                subtract(&mut places[band.clone()], &sums);
                substitute(simd, &inner, &mut places[band]);
            });
        }
    }

    /// Multiplies by the inverse of Sᵀ. `places` must fill whole panels.
    pub(super) fn solve_transposed(&self, kernels: Kernels, places: &mut [Row]) {
        let len = self.order.len();
        let a = &self.shares;
        for top in (0..len).step_by(PANEL) {
            let band = top..len.min(top + PANEL);
            let mut sums = [ZERO_ROW; PANEL];
            // Read backwards, the transposed shares are upper triangular too.
            let reversed = band.clone().rev();
            let inner = reversed.clone().flat_map(|i| reversed.clone().map(move |j| a.at(j, i)));
            let inner = Vec::from_iter(inner);
            dispatch!(kernels, |simd| {
                for start in (0..top).step_by(DEPTH) {
                    let terms = start..top.min(start + DEPTH);
                    // A panel beyond the diagonal is whole, even in this form.
                    let form = Form::UpperOfTransposed;
                    let panel = top / PANEL + 1;
                    let b = &places[terms.clone()];
                    let vectors = PANEL_VECTORS;
                    let strip = Strip { form, a, b, terms, panel, vectors, adds: true };
                    strip.add(simd, top..top + PANEL, &mut sums);
                }
                let places = &mut places[band];
                subtract(places, &sums);
                places.reverse();
                substitute(simd, &inner, places);
                places.reverse();
            });
        }
    }

    /// Adds the product of some rows of S with `values`, from the panel in which the rows end.
    fn add_later(&self, kernels: Kernels, rows: Range<usize>, values: &[Row], sums: &mut [Row]) {
        let a = &self.shares;
        dispatch!(kernels, |simd| {
            for start in (rows.end / PANEL * PANEL..a.rows).step_by(DEPTH) {
                let terms = start..a.rows.min(start + DEPTH);
                let b = &values[terms.clone()];
                let vectors = PANEL_VECTORS;
                let strip = Strip { form: Form::Full, a, b, terms, panel: 0, vectors, adds: true };
                strip.add(simd, rows.clone(), sums);
            }
        });
    }
}

#[inline(always)]
fn subtract(rows: &mut [Row], amounts: &[Row]) {
    for (row, amounts) in rows.iter_mut().zip(amounts) {
        for (value, amount) in row.as_flattened_mut().iter_mut().zip(amounts.as_flattened()) {
            *value -= amount;
        }
    }
}

/// Multiplies `rows` by the inverse of the unit upper triangle in `shares`.
#[inline(always)]
fn substitute<S: Simd>(simd: S, shares: &[f32], rows: &mut [Row]) {
    let len = rows.len();
    for place in (0..len).rev() {
        let passed = weighted_sum(simd, &shares[place * len..][..len], rows, place);
        for (target, passed) in rows[place].iter_mut().zip(passed) {
            *target = (simd.load(target) - passed).to_array();
        }
    }
}

/// Σ `shares[j] × rows[j]` over the places after `place`. The latest result is needed last.
#[inline(always)]
pub(super) fn weighted_sum<S: Simd>(
    simd: S,
    shares: &[f32],
    rows: &[Row],
    place: usize,
) -> [S::F32; PANEL_VECTORS] {
    let mut sums = [simd.splat(0.0); PANEL_VECTORS];
    for (&share, row) in shares[place + 1..].iter().zip(&rows[place + 1..]).rev() {
        for (sum, values) in sums.iter_mut().zip(row) {
            *sum = simd.splat(share).fma(simd.load(values), *sum);
        }
    }
    sums
}

//! What drafts cost on this machine, learned from the steps so far. It decides only how many
//! tokens are drafted, and so never changes a text.

use std::time::Duration;

/// The weight that a step keeps after each later one.
const MEMORY: f64 = 0.98;
/// A row's share of a one-row step, until steps of several sizes have been timed.
const PRIOR_ROW_SHARE: f64 = 0.2;
/// The same for a draft model's token.
const PRIOR_DRAFT_SHARE: f64 = 0.1;
/// Fewer steps than this tell less than those two guesses.
const WARM_UP_STEPS: usize = 8;
/// How much variance in rows the first of those is worth.
const PRIOR_WEIGHT: f64 = 0.05;
/// A step that takes this much longer than expected was disturbed.
const OUTLIER: f64 = 2.0;
/// Estimates are noisy, so a draft must promise a little more than it costs.
const MARGIN: f64 = 1.15;
/// A row is neither free nor as dear as a step of its own.
const ROW_PRICES: (f64, f64) = (0.08, 0.85);

/// Fading sums, for a line through each step's rows and seconds.
#[derive(Default)]
pub(super) struct Costs {
    recorded: usize,
    steps: f64,
    rows: f64,
    squared_rows: f64,
    seconds: f64,
    rows_times_seconds: f64,
    tokens: f64,
    drafting_seconds: f64,
    /// For one token of a draft model.
    draft_seconds: Option<f64>,
}

/// A step, as it was timed.
pub(super) struct Timing {
    pub(super) rows: usize,
    /// The tokens that it gave.
    pub(super) tokens: usize,
    pub(super) drafting: Duration,
    pub(super) verifying: Duration,
}

impl Costs {
    pub(super) fn record_step(&mut self, timing: &Timing) {
        self.recorded += 1;
        // The first step also allocates.
        if self.recorded == 1 {
            return;
        }
        let rows = timing.rows as f64;
        let mut seconds = timing.verifying.as_secs_f64();
        if self.steps > 0.0 {
            let more_rows = (rows - self.rows / self.steps).max(0.0);
            let expected = self.seconds / self.steps + self.row_seconds() * more_rows;
            seconds = seconds.min(OUTLIER * expected);
        }
        let add = |sum: &mut f64, value: f64| *sum = *sum * MEMORY + value;
        add(&mut self.steps, 1.0);
        add(&mut self.rows, rows);
        add(&mut self.squared_rows, rows * rows);
        add(&mut self.seconds, seconds);
        add(&mut self.rows_times_seconds, rows * seconds);
        add(&mut self.tokens, timing.tokens as f64);
        // A draft model's first turn also reads the prompt.
        add(&mut self.drafting_seconds, timing.drafting.as_secs_f64().min(OUTLIER * seconds));
    }

    pub(super) fn record_draft(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        let before = self.draft_seconds.unwrap_or(seconds);
        self.draft_seconds = Some(0.9 * before + 0.1 * seconds.min(OUTLIER * before));
    }

    /// Lets a draft model that seemed too slow have another try in time.
    pub(super) fn record_no_draft(&mut self) {
        self.draft_seconds = self.draft_seconds.map(|seconds| seconds * MEMORY);
    }

    /// The chance of acceptance at which a drafted token pays for its row.
    pub(super) fn row_price(&self) -> f64 {
        let price = self.in_tokens(self.row_seconds()).unwrap_or(PRIOR_ROW_SHARE);
        price.clamp(ROW_PRICES.0, ROW_PRICES.1)
    }

    /// What a draft model's token adds to that.
    pub(super) fn draft_price(&self) -> f64 {
        self.draft_seconds.and_then(|seconds| self.in_tokens(seconds)).unwrap_or(PRIOR_DRAFT_SHARE)
    }

    fn in_tokens(&self, seconds: f64) -> Option<f64> {
        let total = self.seconds + self.drafting_seconds;
        (self.recorded >= WARM_UP_STEPS && total > 0.0)
            .then(|| MARGIN * seconds * self.tokens / total)
    }

    /// The line's slope.
    fn row_seconds(&self) -> f64 {
        let (rows, seconds) = (self.rows / self.steps, self.seconds / self.steps);
        let variance = self.squared_rows / self.steps - rows * rows;
        let covariance = self.rows_times_seconds / self.steps - rows * seconds;
        let prior = PRIOR_ROW_SHARE * seconds / (1.0 + PRIOR_ROW_SHARE * (rows - 1.0));
        ((covariance + PRIOR_WEIGHT * prior) / (variance + PRIOR_WEIGHT)).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After steps of one to four rows that each gave a token, where a first row takes 10 ms.
    fn price_with(row_millis: u64, disturbance: u64) -> f64 {
        let mut costs = Costs::default();
        for step in 0..100 {
            let millis = 10 + row_millis * (step % 4) + if step == 95 { disturbance } else { 0 };
            let rows = 1 + step as usize % 4;
            let verifying = Duration::from_millis(millis);
            costs.record_step(&Timing { rows, tokens: 1, drafting: Duration::ZERO, verifying });
        }
        costs.row_price()
    }

    #[test]
    fn the_price_follows_what_a_row_takes() {
        assert!((price_with(1, 0) - MARGIN / 11.5).abs() < 0.01);
        assert!((price_with(8, 0) - MARGIN * 8.0 / 22.0).abs() < 0.02);
        assert_eq!(Costs::default().row_price(), PRIOR_ROW_SHARE);
    }

    #[test]
    fn one_pause_hardly_moves_it() {
        assert!((price_with(1, 5000) - price_with(1, 0)).abs() < 0.04);
    }
}

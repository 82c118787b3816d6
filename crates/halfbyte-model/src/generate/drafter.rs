//! Drafts for one sequence, as long as each token is likely enough to pay for itself.

use super::costs::Costs;
use super::{Engine, Speculation, likeliest, lookup};
use crate::decoder::{Feed, Logits, Slot, Workspace};
use crate::{Model, Result};
use halfbyte::kv;
use halfbyte::ops::softmax;
use std::time::Instant;

pub(super) const LONGEST_DRAFT: usize = 15;
/// The weight that a guess keeps after each later one of its class.
const MEMORY: f64 = 0.97;
/// The guesses that a prior is worth.
const PRIOR_WEIGHT: f64 = 3.0;
const CLASSES: usize = 7;
/// For lookup, each class's shortest match and its prior.
const MATCHES: [(usize, f64); CLASSES] =
    [(1, 0.1), (2, 0.2), (3, 0.3), (4, 0.45), (6, 0.6), (10, 0.8), (20, 0.92)];
/// The prior for a draft model's token whose probability is not yet known.
const MODEL_PRIOR: f64 = 0.65;

#[derive(Default)]
pub(super) struct Drafter {
    by_class: [Acceptance; CLASSES],
    overall: Acceptance,
    /// The last draft, and the token at which it was cut. That one teaches as much, for free.
    guesses: Vec<Guess>,
    /// The draft model's.
    slot: Option<Slot>,
}

struct Guess {
    token: u32,
    /// Guesses of a class are about equally often right.
    class: usize,
    prior: f64,
}

/// Fading counts.
#[derive(Default)]
struct Acceptance {
    hits: f64,
    guesses: f64,
}

impl Acceptance {
    fn rate(&self, prior: f64) -> f64 {
        (self.hits + PRIOR_WEIGHT * prior) / (self.guesses + PRIOR_WEIGHT)
    }

    fn record(&mut self, is_hit: bool) {
        self.hits = self.hits * MEMORY + f64::from(is_hit);
        self.guesses = self.guesses * MEMORY + 1.0;
    }
}

impl Drafter {
    /// At most `room` tokens that may follow `tokens`.
    pub(super) fn draft(
        &mut self,
        engine: Engine,
        workspace: &mut Workspace,
        costs: &mut Costs,
        tokens: &[u32],
        room: usize,
    ) -> Result<Vec<u32>> {
        self.guesses.clear();
        match engine.speculation {
            Speculation::Off => {}
            Speculation::Lookup => self.look_up(tokens, room),
            Speculation::Model(model) => self.ask(engine, model, workspace, costs, tokens, room)?,
        }
        let price = costs.row_price();
        let mut chance = 1.0;
        let paying = self.guesses.iter().take_while(|guess| {
            chance *= self.rate(guess);
            chance > price
        });
        Ok(paying.map(|guess| guess.token).collect())
    }

    /// `actual` are the tokens that followed the last draft's text.
    pub(super) fn learn(&mut self, actual: &[u32]) {
        for (guess, &token) in self.guesses.iter().zip(actual) {
            self.by_class[guess.class].record(guess.token == token);
            self.overall.record(guess.token == token);
        }
    }

    fn rate(&self, guess: &Guess) -> f64 {
        self.by_class[guess.class].rate(guess.prior)
    }

    fn look_up(&mut self, tokens: &[u32], room: usize) {
        self.guesses.extend(lookup::continuation(tokens).take(room).map(|(token, matched)| {
            let class = MATCHES.iter().rposition(|&(least, _)| matched >= least).unwrap_or(0);
            Guess { token, class, prior: MATCHES[class].1 }
        }));
    }

    /// Takes the draft model's likeliest tokens, which are classed by their probability.
    fn ask(
        &mut self,
        engine: Engine,
        model: &Model,
        workspace: &mut Workspace,
        costs: &mut Costs,
        tokens: &[u32],
        room: usize,
    ) -> Result<()> {
        let room = room.min((model.context() + 1).saturating_sub(tokens.len()));
        let rate = self.overall.rate(MODEL_PRIOR);
        let price = costs.row_price() + costs.draft_price();
        if room == 0 || rate <= price {
            costs.record_no_draft();
            // A low rate must fade too, or nothing would ever correct it.
            self.overall.record(false);
            self.overall.hits += MODEL_PRIOR;
            return Ok(());
        }
        let slot = match &mut self.slot {
            Some(slot) => slot,
            empty => empty.insert(Slot::new(model, &kv::Options::new(4, 4))?),
        };
        // Models of one family pad their vocabularies differently.
        let known = |&token: &u32| if (token as usize) < model.vocabulary() { token } else { 0 };
        let mut unfed = Vec::from_iter(tokens.iter().map(known));
        slot.keep_shared(engine.cpu, model, &unfed);
        unfed.drain(..slot.tokens().len());

        let mut chance = 1.0;
        while self.guesses.len() < room && chance * rate > price {
            let start = Instant::now();
            let feed = Feed { slot, tokens: &unfed, exact: Logits::Top(1) };
            let logits = workspace.prefill(engine.cpu, model, feed, 1)?;
            let best = likeliest(&logits[..model.vocabulary().min(engine.model.vocabulary())]);
            softmax(engine.cpu, logits, model.vocabulary())?;
            let probability = f64::from(logits[best]);
            if self.guesses.is_empty() {
                slot.take_snapshot();
            }
            if unfed.len() <= 2 {
                costs.record_draft(start.elapsed());
            }
            let class = ((probability * CLASSES as f64) as usize).min(CLASSES - 1);
            let guess = Guess { token: best as u32, class, prior: 0.25 + 0.7 * probability };
            chance *= self.by_class[class].rate(guess.prior);
            unfed = vec![guess.token];
            self.guesses.push(guess);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_follows_what_is_accepted() {
        let mut drafter = Drafter::default();
        let text = [1, 2, 3, 4, 1, 2];
        drafter.look_up(&text, 1);
        for (actual, range) in [(3, 0.9..1.0), (9, 0.0..0.1)] {
            (0..100).for_each(|_| drafter.learn(&[actual]));
            assert!(range.contains(&drafter.rate(&drafter.guesses[0])));
        }
    }
}

//! Several sequences that advance together, so that a step reads the weights once for all.

use super::{Feed, Logits, Model, Slot, Workspace};
use crate::Result;
use halfbyte::{Cpu, kv};

/// A fixed number of sequences, whose tokens the caller chooses.
#[doc(hidden)]
pub struct Batch<'a> {
    cpu: &'a Cpu,
    model: &'a Model,
    slots: Vec<Slot>,
    workspace: Workspace,
}

impl<'a> Batch<'a> {
    pub fn new(cpu: &'a Cpu, model: &'a Model, count: usize, cache: &kv::Options) -> Result<Self> {
        let slots = vec![Slot::new(model, cache)?; count];
        Ok(Self { cpu, model, slots, workspace: Workspace::default() })
    }

    /// Appends a prompt to one sequence, and returns the logits that follow it.
    pub fn prefill(&mut self, index: usize, tokens: &[u32]) -> Result<&mut [f32]> {
        let feed = Feed { slot: &mut self.slots[index], tokens, exact: Logits::All };
        self.workspace.prefill(self.cpu, self.model, feed, 1)
    }

    /// Appends a token and any drafted ones to each sequence, and returns logits for them all.
    pub fn step(&mut self, tokens: &[&[u32]], exact: Logits) -> Result<&mut [f32]> {
        let feeds = self.slots.iter_mut().zip(tokens);
        let mut feeds = Vec::from_iter(feeds.map(|(slot, tokens)| Feed { slot, tokens, exact }));
        self.workspace.step(self.cpu, self.model, &mut feeds)
    }

    /// Cuts every sequence to at most `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.slots.iter_mut().for_each(|slot| slot.truncate(self.cpu, self.model, len));
    }

    pub fn kv_memory(&self) -> kv::Memory {
        self.slots.iter().map(Slot::memory).sum()
    }

    /// The most that any sequence has.
    pub fn widened_layers(&self) -> usize {
        self.slots.iter().map(Slot::widened_layers).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Recipe, Session, Source};
    use std::sync::Arc;

    #[test]
    fn sequences_of_different_lengths_get_the_logits_that_they_get_alone() {
        let cpu = Cpu::from_env(Some(2)).unwrap();
        let mut rng = fastrand::Rng::with_seed(0);
        for fixture in ["halfbyte-v2-mix", "halfbyte-v1-mxfp4"] {
            let folder = format!("{}/tests/fixtures/{fixture}", env!("CARGO_MANIFEST_DIR"));
            let source = Source::open(&folder, None, Arc::new(|_: &str| ())).unwrap();
            let model = Model::load(&cpu, &source, &Recipe::default()).unwrap();
            let vocabulary = model.vocabulary();
            // Kernels divide the work of two sequences, and threads take whole ones of five.
            for count in [2, 5] {
                let mut batch = Batch::new(&cpu, &model, count, &kv::Options::new(16, 16)).unwrap();
                let mut sessions =
                    Vec::from_iter((0..count).map(|_| Session::new(&cpu, &model).unwrap()));
                for longest in [16, 1, 3, 16] {
                    let mut draw = |_| {
                        let len = rng.usize(1..=longest);
                        Vec::from_iter((0..len).map(|_| rng.u32(..vocabulary as u32)))
                    };
                    let tokens = Vec::from_iter((0..count).map(&mut draw));
                    let spans = Vec::from_iter(tokens.iter().map(Vec::as_slice));
                    let mut rows = batch.step(&spans, Logits::All).unwrap().chunks(vocabulary);
                    for (index, session) in sessions.iter_mut().enumerate() {
                        for &token in spans[index] {
                            let row = rows.next().unwrap();
                            let alone = session.feed(&[token]).unwrap();
                            assert_eq!(row, alone, "{fixture}, sequence {index} of {count}");
                        }
                    }
                }
            }
        }
    }
}

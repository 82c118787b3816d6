//! Several sequences that advance together, so that a step reads the weights once for all.

use super::{Forward, Model, Pass, Rows, Sequence, Span};
use crate::Result;
use halfbyte::linear::Scratch;
use halfbyte::{Cpu, kv};

pub(crate) struct Batch<'a> {
    model: &'a Model,
    sequences: Vec<Sequence>,
    rows: Rows,
    scratch: Scratch,
    logits: Vec<f32>,
}

impl<'a> Batch<'a> {
    /// `count` empty sequences, which will grow to about `len` tokens.
    pub(crate) fn new(
        model: &'a Model,
        count: usize,
        len: usize,
        options: &kv::Options,
    ) -> Result<Self> {
        let mut sequences =
            (0..count).map(|_| Sequence::new(&model.spec, options)).collect::<Result<Vec<_>>>()?;
        sequences.iter_mut().for_each(|sequence| sequence.aim_at(&model.spec, len));
        let logits = vec![0.0; count * model.vocabulary()];
        Ok(Self { model, sequences, rows: Rows::default(), scratch: Scratch::default(), logits })
    }

    /// Appends one or more tokens to each sequence, and returns the logits that follow for each.
    pub(crate) fn feed(&mut self, cpu: &Cpu, tokens: &[&[u32]]) -> Result<&mut [f32]> {
        let model = self.model;
        tokens.iter().try_for_each(|tokens| model.check_tokens(tokens))?;
        let pairs = self.sequences.iter_mut().zip(tokens);
        let spans = pairs.map(|(sequence, tokens)| Span::new(&model.spec, sequence, tokens, 1));
        let mut forward = Forward { cpu, model, scratch: &mut self.scratch, tap: None };
        Pass::run(&mut forward, spans.collect(), &mut self.rows, &mut self.logits)?;
        Ok(&mut self.logits)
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
                let mut batch = Batch::new(&model, count, 0, &kv::Options::new(16, 16)).unwrap();
                let mut sessions =
                    Vec::from_iter((0..count).map(|_| Session::new(&cpu, &model).unwrap()));
                for longest in [40, 1, 3] {
                    let mut draw = |_| {
                        let len = rng.usize(1..=longest);
                        Vec::from_iter((0..len).map(|_| rng.u32(..vocabulary as u32)))
                    };
                    let tokens = Vec::from_iter((0..count).map(&mut draw));
                    let spans = Vec::from_iter(tokens.iter().map(Vec::as_slice));
                    let logits = batch.feed(&cpu, &spans).unwrap();
                    for (index, row) in logits.chunks(vocabulary).enumerate() {
                        let alone = sessions[index].feed(spans[index]).unwrap();
                        assert_eq!(row, alone, "{fixture}, sequence {index} of {count}");
                    }
                }
            }
        }
    }
}

//! Measures how a change of some weights moves a model's predictions on a few tokens.

use super::{Forward, Layers, Model, Pass, Rows, Sequence, Span, Table, Tap};
use crate::Result;
use crate::architecture::{ProductId, WeightId};
use halfbyte::linear::{GateUp, Linear, Routing, Scratch};
use halfbyte::ops::softmax;
use halfbyte::{Cpu, kv};
use std::ops::Range;

/// Where a matrix lies in a [`Model`].
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Product { product: usize, index: usize },
    Slab { table: WeightId, slab: usize },
}

pub(crate) struct Probe {
    windows: Vec<Vec<u32>>,
    /// The layer in which each product runs.
    layers: Vec<usize>,
    /// What the unchanged model predicts, and the entropy of that.
    expected: Vec<f32>,
    entropy: f64,
    /// The first layer that a change reaches, and the stream and the update that enter it.
    start: usize,
    entering: [Vec<f32>; 2],
    rows: Rows,
    scratch: Scratch,
    logits: Vec<f32>,
}

/// Notes the products that run.
struct Seen(Vec<usize>);

impl Tap for Seen {
    fn before(&mut self, _: &Model, id: ProductId, _: &[f32], _: Option<&Routing>) -> Result<()> {
        self.0.push(id.0);
        Ok(())
    }
}

impl Probe {
    pub(crate) fn new(cpu: &Cpu, model: &Model, windows: Vec<Vec<u32>>) -> Result<Self> {
        windows.iter().try_for_each(|tokens| model.check_tokens(tokens))?;
        let tokens: usize = windows.iter().map(Vec::len).sum();
        let mut probe = Self {
            windows,
            layers: vec![0; model.products.len()],
            expected: vec![],
            entropy: 0.0,
            start: 0,
            entering: Default::default(),
            rows: Rows::default(),
            scratch: Scratch::default(),
            logits: vec![0.0; tokens * model.vocabulary()],
        };
        probe.run(cpu, model, None)?;
        probe.expected = probe.logits.clone();
        softmax(cpu, &mut probe.expected, model.vocabulary())?;
        probe.entropy = probe.cross_entropy(cpu, model)?;
        Ok(probe)
    }

    pub(crate) fn layer_of(&self, place: Place) -> usize {
        match place {
            Place::Product { product, .. } => self.layers[product],
            Place::Slab { .. } => 0,
        }
    }

    /// Spares later measurements the layers before `layer`. The model must be unchanged.
    pub(crate) fn start_at(&mut self, cpu: &Cpu, model: &Model, layer: usize) -> Result<()> {
        // A layer that reads an earlier one's cache needs that one to run.
        let shares_caches = model.spec.layers.iter().any(|layer| !layer.mixer.has_state());
        if layer < self.start {
            self.start = 0;
        }
        if layer > self.start && !shares_caches {
            self.run(cpu, model, Some(layer))?;
            self.entering = [self.rows.stream.to_vec(), self.rows.update.to_vec()];
            self.start = layer;
        }
        Ok(())
    }

    /// The mean KL from the unchanged model's predictions.
    pub(crate) fn divergence(&mut self, cpu: &Cpu, model: &Model) -> Result<f64> {
        self.run(cpu, model, None)?;
        Ok(self.cross_entropy(cpu, model)? - self.entropy)
    }

    /// Runs the layers before `end`, or else all that is left up to the logits.
    fn run(&mut self, cpu: &Cpu, model: &Model, end: Option<usize>) -> Result<()> {
        let (spec, scratch) = (&*model.spec, &mut self.scratch);
        let sequences = self.windows.iter().map(|_| Sequence::new(spec, &kv::Options::new(16, 16)));
        let mut sequences = sequences.collect::<Result<Vec<_>>>()?;
        let pairs = sequences.iter_mut().zip(&self.windows);
        let spans = pairs.map(|(sequence, tokens)| Span::new(spec, sequence, tokens, tokens.len()));
        let forward = &mut Forward { cpu, model, scratch, tap: None };
        let mut pass = Pass::start(forward, spans.collect(), &mut self.rows)?;
        if self.start > 0 {
            pass.rows.stream.copy(&self.entering[0]);
            pass.rows.update.copy(&self.entering[1]);
        }
        for layer in self.start..end.unwrap_or(spec.layers.len()) {
            let mut seen = Seen(vec![]);
            pass.layer(&mut Forward { cpu, model, scratch, tap: Some(&mut seen) }, layer)?;
            seen.0.into_iter().for_each(|product| self.layers[product] = layer);
        }
        if end.is_none() {
            pass.predict(&mut Forward { cpu, model, scratch, tap: None }, &mut self.logits)?;
        }
        Ok(())
    }

    /// Of the logits, which it uses up.
    fn cross_entropy(&mut self, cpu: &Cpu, model: &Model) -> Result<f64> {
        const LANES: usize = 8;
        let width = model.vocabulary();
        let rows = self.expected.chunks(width).zip(self.logits.chunks(width));
        let means = cpu.map(rows, |(shares, logits)| {
            let mut sums = [0.0; LANES];
            for (shares, logits) in shares.chunks(LANES).zip(logits.chunks(LANES)) {
                for (sum, (&share, &logit)) in sums.iter_mut().zip(shares.iter().zip(logits)) {
                    *sum += f64::from(share) * f64::from(logit);
                }
            }
            sums.iter().sum::<f64>()
        });
        let log_totals = softmax(cpu, &mut self.logits, width)?;
        let terms = log_totals.iter().zip(&means).map(|(&total, mean)| f64::from(total) - mean);
        Ok(terms.sum::<f64>() / means.len() as f64)
    }
}

impl Model {
    /// The rows in each slab of each loaded table.
    pub(crate) fn slabs(&self) -> Vec<(WeightId, Vec<Range<usize>>)> {
        let loaded = self.tables.iter().filter_map(|(&id, table)| {
            let Table::Loaded(slabs) = table else { return None };
            let starts = (0..).step_by(slabs[0].shape().0).zip(slabs);
            Some((id, starts.map(|(start, slab)| start..start + slab.shape().0).collect()))
        });
        loaded.collect()
    }

    pub(crate) fn linear_mut(&mut self, place: Place) -> &mut Linear {
        let (product, index) = match place {
            Place::Product { product, index } => (product, index),
            Place::Slab { table, slab } => match self.tables.get_mut(&table) {
                Some(Table::Loaded(slabs)) => return &mut slabs[slab],
                _ => unreachable!("only a loaded table has slabs"),
            },
        };
        let pairs = match self.products[product].get_mut().expect("the product is loaded") {
            Layers::Plain(linears) => return &mut linears[index],
            Layers::Gated(pairs, _) => pairs,
        };
        let per_pair = pairs[0].layers().count();
        match &mut pairs[index / per_pair] {
            GateUp::Apart { gate, .. } if index % per_pair == 0 => gate,
            GateUp::Apart { up: linear, .. }
            | GateUp::Halves(linear)
            | GateUp::Alternating(linear) => linear,
        }
    }
}

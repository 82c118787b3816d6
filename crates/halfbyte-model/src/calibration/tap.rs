//! The tap that quantizes each product from the input that is about to reach it.

use super::activations;
use super::experts::{ExpertInputs, align};
use super::guide::Guide;
use super::inputs::Inputs;
use super::journal::{Journal, Record};
use super::rounding::{Rounded, Rounding};
use crate::Result;
use crate::architecture::{FeedForward, MatrixRef, NormId, ProductId};
use crate::checkpoint::Quantized;
use crate::decoder::{Loader, Model, Recording, Tap, stored_bytes};
use crate::observer::Task;
use halfbyte::linear::{Linear, Routing};

/// Experts with up to so many inputs take a thread each. Wider ones would take too much memory.
const MAX_PARALLEL_WIDTH: usize = 4096;
/// Experts that are in memory at once, for each thread.
const EXPERTS_PER_THREAD: usize = 4;
const NEVER_ROUTED: &str =
    "no calibration token was routed to it, so it leans on its layer's inputs";

/// Takes each quantized matrix as soon as it is ready.
pub(super) type Consumer<'a> = &'a mut dyn FnMut(MatrixRef, &Quantized) -> Result<()>;

pub(super) struct Quantizer<'a, 'b> {
    loader: Loader<'a>,
    journal: Journal<'a>,
    consumer: Option<Consumer<'b>>,
    task: Task<'a>,
    layer: usize,
    guide: Guide,
    /// What the original model had in this layer, if it is followed. Parts go as they are used.
    pub(super) original: Recording,
    /// How far the original's stream is from this one, where the current sublayer began.
    stream_drift: Vec<f32>,
    /// What the current mixture's first product has left for its second.
    expert_inputs: Option<ExpertInputs>,
    /// The current product's matrices so far.
    linears: Vec<Linear>,
    record: Record,
    pub(super) finished: Vec<ProductId>,
    /// Modules, each with something that the user should know about it.
    pub(super) remarks: Vec<(String, String)>,
}

impl Tap for Quantizer<'_, '_> {
    fn before(
        &mut self,
        model: &Model,
        id: ProductId,
        input: &[f32],
        routing: Option<&Routing>,
    ) -> Result<()> {
        let loader = self.loader;
        let product = &self.loader.spec.products[id.0];
        // A mixture's second product needs what its first one has seen.
        if self.journal.has(id)? && routing.is_none() {
            self.deliver(self.journal.read(loader, id)?)?;
        } else {
            let outliers = loader.plan.outliers();
            let inputs = self.inputs(id, input, routing)?;
            match routing {
                None => self.round_dense(id, &inputs)?,
                Some(routing) => self.round_experts(model, id, &inputs, routing)?,
            }
            self.journal.put(id, &self.record, loader.plan.outliers() - outliers)?;
        }
        let layers =
            loader.layers(product, std::mem::take(&mut self.linears), &mut self.remarks)?;
        model.products[id.0].get_or_init(|| layers);
        self.finish(id);
        Ok(())
    }

    fn before_norm(&mut self, norm: NormId, input: &[f32]) {
        let norms = &self.loader.spec.layers[self.layer].norms;
        if [norms.before_mixer.0, norms.before_feed_forward.0].contains(&norm.0) {
            self.stream_drift = self.original.norms.remove(&norm.0).unwrap_or_default();
            self.stream_drift
                .iter_mut()
                .zip(input)
                .for_each(|(original, value)| *original -= value);
        }
    }
}

impl<'a, 'b> Quantizer<'a, 'b> {
    pub(super) fn new(
        loader: Loader<'a>,
        journal: Journal<'a>,
        task: String,
        consumer: Option<Consumer<'b>>,
    ) -> Self {
        let total = stored_bytes(loader.plan, &loader.spec.products) as u64;
        Self {
            loader,
            journal,
            consumer,
            task: Task::start(loader.observer, task, total),
            layer: 0,
            guide: Guide::default(),
            original: Recording::default(),
            stream_drift: vec![],
            expert_inputs: None,
            linears: vec![],
            record: Record::default(),
            finished: vec![],
            remarks: vec![],
        }
    }

    pub(super) fn begin_layer(&mut self, layer: usize, guide: Option<Guide>) {
        self.layer = layer;
        self.guide = guide.unwrap_or_default();
        self.original = Recording::default();
    }

    /// Delivers a product that an earlier run has finished.
    pub(super) fn replay(&mut self, id: ProductId) -> Result<()> {
        if !self.finished.contains(&id) {
            self.deliver(self.journal.read(self.loader, id)?)?;
            self.linears.clear();
            self.finish(id);
        }
        Ok(())
    }

    fn finish(&mut self, id: ProductId) {
        self.record = Record::default();
        self.finished.push(id);
        self.task.advance(stored_bytes(self.loader.plan, &self.loader.spec.products[id.0..=id.0]));
    }

    fn inputs<'i>(
        &mut self,
        id: ProductId,
        input: &'i [f32],
        routing: Option<&Routing>,
    ) -> Result<Inputs<'i>> {
        let loader = self.loader;
        let product = &self.loader.spec.products[id.0];
        let mut inputs = Inputs::new(input, product.inputs);
        if let Some(original) = self.original.products.remove(&id.0) {
            let original = match routing.filter(|_| self.expert_inputs.is_some()) {
                Some(routing) => align(&original, &self.original.routing, input, routing, product),
                None => original,
            };
            let mut stream_drift = Vec::new();
            if self.writes_stream(id) {
                stream_drift = std::mem::take(&mut self.stream_drift);
                stream_drift.iter_mut().for_each(|drift| *drift /= loader.spec.residual_scale);
            }
            inputs.follow(original, stream_drift);
        }
        activations::round(loader, product, &mut inputs)?;
        Ok(inputs)
    }

    /// Whether a product's output goes to the stream with no norm on the way.
    fn writes_stream(&self, id: ProductId) -> bool {
        let layer = &self.loader.spec.layers[self.layer];
        let last = match &layer.feed_forward {
            FeedForward::Dense(mlp) => mlp.down,
            FeedForward::Experts(experts) => experts.mlp.down,
        };
        id == layer.mixer.output() && layer.norms.after_mixer.is_none()
            || id == last && layer.norms.after_feed_forward.is_none()
    }

    fn round_dense(&mut self, id: ProductId, inputs: &Inputs) -> Result<()> {
        let loader = self.loader;
        let matrices = &self.loader.spec.products[id.0].matrices;
        // Without a guide the matrices weigh the tokens alike, and share their statistics.
        let at_once = if self.guide.is_empty() { matrices.len() } else { 1 };
        for (index, matrices) in matrices.chunks(at_once).enumerate() {
            let mut factors = self.guide.factors(id, index, inputs);
            let judged =
                (!factors.is_empty()).then(|| inputs.judged_moments(loader.cpu, &mut factors));
            let across = self.guide.across(loader.cpu, id, index)?;
            let rounding = Rounding { loader, inputs, factors: &factors, across: across.as_ref() };
            let moments = || judged.unwrap_or_else(|| inputs.moments(loader.cpu, &[]));
            self.deliver(rounding.run(matrices, moments)?)?;
        }
        Ok(())
    }

    fn round_experts(
        &mut self,
        model: &Model,
        id: ProductId,
        inputs: &Inputs,
        routing: &Routing,
    ) -> Result<()> {
        let (loader, cpu) = (self.loader, self.loader.cpu);
        let product = &loader.spec.products[id.0];
        let across = self.guide.across(cpu, id, 0)?;
        let mixture = match self.expert_inputs.take() {
            None => {
                ExpertInputs::first(cpu, id, product, inputs, self.guide.factors(id, 0, inputs))?
            }
            Some(mixture) => mixture.second(),
        };
        let round_expert = |(expert, matrices): (usize, &[MatrixRef])| {
            let (inputs, factors) = mixture.of_expert(inputs, routing, expert);
            let rounding =
                Rounding { loader, inputs: &inputs, factors: &factors, across: across.as_ref() };
            let mut rounded = rounding
                .run(matrices, || mixture.moments(cpu, model, expert, &inputs, &factors))?;
            if routing.rows(expert).is_empty() && rounded[0].quantized.is_some() {
                rounded[0].remark = Some(NEVER_ROUTED.into());
            }
            Result::Ok(rounded)
        };
        let experts = product.matrices.chunks(product.matrices.len() / product.experts);
        let is_parallel = product.inputs <= MAX_PARALLEL_WIDTH;
        let at_once = if is_parallel { EXPERTS_PER_THREAD * cpu.threads() } else { 1 };
        for group in Vec::from_iter(experts.enumerate()).chunks(at_once) {
            let results = match group {
                &[expert] => vec![round_expert(expert)],
                _ => cpu.map(group.iter().copied(), round_expert),
            };
            results.into_iter().try_for_each(|rounded| self.deliver(rounded?))?;
        }
        self.expert_inputs = mixture.is_first().then_some(mixture);
        Ok(())
    }

    fn deliver(&mut self, all: Vec<Rounded>) -> Result<()> {
        for rounded in all {
            self.journal.add(self.loader, &mut self.record, &rounded);
            let Rounded { matrix, quantized, linear, remark } = rounded;
            let module = || self.loader.spec.weights[matrix.weight].module(matrix.member);
            self.remarks.extend(remark.map(|remark| (module(), remark)));
            if let Some((consumer, quantized)) = self.consumer.as_mut().zip(quantized) {
                consumer(matrix, &quantized)?;
            }
            self.linears.push(linear);
        }
        Ok(())
    }
}

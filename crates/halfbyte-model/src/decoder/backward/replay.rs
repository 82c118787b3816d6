//! Takes a sample forward through a model and then back, a layer at a time.

use super::layer::{Backward, SharedGradients};
use super::{Listener, Objective, head};
use crate::Result;
use crate::architecture::Mixer;
use crate::decoder::rows::scale;
use crate::decoder::{Forward, Loader, Model, Pass, Recorder, Recording, Rows, Sequence, Span};
use crate::observer::Task;
use crate::work::Work;
use half::bf16;
use halfbyte::linear::Scratch;
use std::collections::BTreeMap;
use std::ops::Range;

/// Windows that pass a layer together.
const GROUP: usize = 4;

pub(crate) struct Replay<'a> {
    loader: Loader<'a>,
    windows: &'a [Vec<u32>],
    work: &'a Work,
    /// What the names of its work files start with.
    name: &'a str,
    model: Model,
    rows: Rows,
    scratch: Scratch,
    /// For each group.
    shared: Vec<SharedGradients>,
}

impl<'a> Replay<'a> {
    pub(crate) fn new(
        loader: Loader<'a>,
        windows: &'a [Vec<u32>],
        work: &'a Work,
        name: &'a str,
    ) -> Result<Self> {
        let model = loader.skeleton()?;
        windows.iter().try_for_each(|tokens| model.check_tokens(tokens))?;
        let shared = vec![SharedGradients::new(); windows.len().div_ceil(GROUP)];
        Ok(Self {
            loader,
            windows,
            work,
            name,
            model,
            rows: Rows::default(),
            scratch: Scratch::default(),
            shared,
        })
    }

    /// Runs the layers, and returns the gradient of what leaves the last. Each advances `task` by one.
    pub(crate) fn forward(
        &mut self,
        objective: Objective,
        listener: &mut dyn Listener,
        task: &mut Task,
    ) -> Result<Vec<f32>> {
        let layers = self.loader.spec.layers.len();
        for end in 0..=layers {
            if !self.work.has(&self.entry(end))? {
                let entering =
                    end.checked_sub(1).map_or(Ok(vec![]), |layer| self.entering(layer))?;
                let mut stream = Vec::new();
                for (windows, values) in self.groups() {
                    self.run(windows, &entering, values, None)?;
                    let sums = self.rows.stream.iter().zip(&*self.rows.update);
                    stream.extend(sums.map(|(stream, update)| bf16::from_f32(stream + update)));
                }
                self.work.put(&self.entry(end), &[bytemuck::cast_slice(&stream)])?;
                self.model.unload_products();
            }
            task.advance(end.min(1));
        }
        head::gradient(self.loader, objective, (self.windows, &self.stream(layers)?), listener)
    }

    /// Takes `gradient` from a layer's output to its input. The last layer must go first.
    pub(crate) fn back_through(
        &mut self,
        layer: usize,
        gradient: &mut [f32],
        listener: &mut dyn Listener,
    ) -> Result<()> {
        let entering = self.entering(layer)?;
        let transposed = &mut BTreeMap::new();
        for (group, (windows, values)) in self.groups().into_iter().enumerate() {
            let mut recording = Recording::default();
            self.run(windows, &entering, values.clone(), Some(&mut recording))?;
            listener.begin(values.start / self.loader.spec.hidden);
            let mut backward = Backward {
                cpu: self.loader.cpu,
                model: &self.model,
                layer,
                windows,
                recording: &recording,
                layer_inputs: &self.rows.layer_inputs,
                transposed,
                shared: &mut self.shared[group],
                scratch: &mut self.scratch,
                listener,
            };
            backward.run(&mut gradient[values])?;
        }
        self.model.unload_products();
        Ok(())
    }

    /// Takes the gradient that has passed all layers to the embedding table.
    pub(crate) fn finish(&self, mut gradient: Vec<f32>, listener: &mut dyn Listener) -> Result<()> {
        let embedding = &self.loader.spec.embedding;
        scale(&mut gradient, embedding.scale);
        let rows = Vec::from_iter(self.windows.iter().flatten().map(|&token| token as usize));
        self.forget_from(0);
        listener.table(embedding.table, &rows, 0, &gradient)
    }

    /// Deletes the streams that enter `layer` and all later ones.
    pub(crate) fn forget_from(&self, layer: usize) {
        (layer..=self.loader.spec.layers.len())
            .rev()
            .for_each(|layer| self.work.remove(&self.entry(layer)));
    }

    /// Runs the layers of `entering`, each from its own stream. With none, it embeds the tokens.
    fn run(
        &mut self,
        windows: &[Vec<u32>],
        entering: &[(usize, Vec<f32>)],
        values: Range<usize>,
        recording: Option<&mut Recording>,
    ) -> Result<()> {
        let cpu = self.loader.cpu;
        let model = &self.model;
        let spec = &**self.loader.spec;
        let mut sequences = Sequence::for_windows(spec, windows)?;
        let spans = Span::whole(spec, &mut sequences, windows);
        let tap = &mut Recorder { loader: self.loader, recording };
        let forward = &mut Forward { cpu, model, scratch: &mut self.scratch, tap: Some(tap) };
        let mut pass = if entering.is_empty() || spec.embedding.per_layer.is_some() {
            Pass::start(forward, spans, &mut self.rows)?
        } else {
            Pass { spans, rows: &mut self.rows }
        };
        for (layer, stream) in entering {
            pass.set_stream([&stream[values.clone()], &vec![0.0; values.len()]]);
            pass.layer(forward, *layer)?;
        }
        Ok(())
    }

    /// A layer with its stream, after any layer whose cache it reads.
    fn entering(&self, layer: usize) -> Result<Vec<(usize, Vec<f32>)>> {
        let owner = match &self.loader.spec.layers[layer].mixer {
            Mixer::Attention(attention) => attention.shared_layer(),
            Mixer::Convolution(_) | Mixer::DeltaNet(_) => None,
        };
        owner.into_iter().chain([layer]).map(|layer| Ok((layer, self.stream(layer)?))).collect()
    }

    fn stream(&self, layer: usize) -> Result<Vec<f32>> {
        let parts = self.work.require(&self.entry(layer))?;
        Ok(parts[0].as_chunks().0.iter().map(|&bytes| bf16::from_ne_bytes(bytes).into()).collect())
    }

    fn entry(&self, layer: usize) -> String {
        format!("{}-stream-{layer}", self.name)
    }

    /// The windows of each group, and its part of a stream.
    fn groups(&self) -> Vec<(&'a [Vec<u32>], Range<usize>)> {
        let mut end = 0;
        let group = |windows: &'a [Vec<u32>]| {
            let start = end;
            end += self.loader.spec.hidden * windows.iter().map(Vec::len).sum::<usize>();
            (windows, start..end)
        };
        self.windows.chunks(GROUP).map(group).collect()
    }
}

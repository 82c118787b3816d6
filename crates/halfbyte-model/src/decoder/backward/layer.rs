//! One layer's backward pass for a few sequences.

use super::{Listener, columns, times};
use crate::Result;
use crate::architecture::{Mixer, NormId, PerLayerInput};
use crate::decoder::rows::{add, scale};
use crate::decoder::{Model, Recording};
use halfbyte::Cpu;
use halfbyte::calibrate::RoughMatrix;
use halfbyte::linear::Scratch;
use std::collections::BTreeMap;
use std::f32::consts::FRAC_1_SQRT_2;

/// The gradients of keys and values that later layers have read, by the layer that owns them and
/// then by sequence.
pub(super) type SharedGradients = BTreeMap<usize, Vec<[Vec<f32>; 2]>>;

pub(super) struct Backward<'a> {
    pub(super) cpu: &'a Cpu,
    pub(super) model: &'a Model,
    pub(super) layer: usize,
    pub(super) windows: &'a [Vec<u32>],
    pub(super) recording: &'a Recording,
    pub(super) layer_inputs: &'a [f32],
    /// By product, and then by matrix.
    pub(super) transposed: &'a mut BTreeMap<(usize, usize), RoughMatrix>,
    pub(super) shared: &'a mut SharedGradients,
    pub(super) scratch: &'a mut Scratch,
    pub(super) listener: &'a mut dyn Listener,
}

impl Backward<'_> {
    /// Takes the gradient of the stream that leaves the layer to that of the one that enters it.
    pub(super) fn run(&mut self, stream: &mut [f32]) -> Result<()> {
        let model = self.model;
        let layer = &model.spec.layers[self.layer];
        layer.scale.inspect(|id| scale(stream, model.vectors[id][0]));
        if let Some(input) = &layer.per_layer_input {
            self.layer_input(input, stream)?;
        }

        let output = self.sublayer_output(layer.norms.after_feed_forward, stream)?;
        let input = self.feed_forward(&layer.feed_forward, output, stream)?;
        add(stream, &self.norm(layer.norms.before_feed_forward, input)?);

        let output = self.sublayer_output(layer.norms.after_mixer, stream)?;
        let input = match &layer.mixer {
            Mixer::Attention(mixer) => self.attention(mixer, output),
            Mixer::Convolution(mixer) => self.convolution(mixer, output),
            Mixer::DeltaNet(mixer) => self.delta_net(mixer, output),
        }?;
        add(stream, &self.norm(layer.norms.before_mixer, input)?);
        Ok(())
    }

    /// Through a norm that the recording has.
    pub(super) fn norm(&self, id: NormId, mut gradient: Vec<f32>) -> Result<Vec<f32>> {
        self.model.norm(id).backward(self.cpu, &self.recording.norms[&id.0], &mut gradient)?;
        Ok(gradient)
    }

    /// Each sequence's rows of a matrix.
    pub(super) fn sequences<'m>(&self, mut matrix: &'m [f32]) -> Vec<&'m [f32]> {
        let width = matrix.len() / self.windows.iter().map(Vec::len).sum::<usize>();
        let lens = self.windows.iter().map(|tokens| tokens.len() * width);
        lens.map(|len| matrix.split_off(..len).unwrap_or_default()).collect()
    }

    fn sublayer_output(&self, norm: Option<NormId>, stream: &[f32]) -> Result<Vec<f32>> {
        let mut gradient = stream.to_vec();
        scale(&mut gradient, self.model.spec.residual_scale);
        match norm {
            Some(norm) => self.norm(norm, gradient),
            None => Ok(gradient),
        }
    }

    fn layer_input(&mut self, input: &PerLayerInput, stream: &mut [f32]) -> Result<()> {
        let spec = &*self.model.spec;
        let embedding = spec.embedding.per_layer.as_ref().expect("the input comes from a table");
        let width = embedding.width;
        let first = self.layer * embedding.width;
        let factors = columns(self.layer_inputs, spec.layers.len() * width, first..first + width);
        let gated = self.product(input.output, self.norm(input.norm, stream.to_vec())?)?;

        let mut gates = self.outputs(input.gate)?;
        halfbyte::ops::gelu(self.cpu, &mut gates);
        let mut of_table = times(&gated, &gates);
        scale(&mut of_table, (width as f32).sqrt() * FRAC_1_SQRT_2);
        let rows = Vec::from_iter(self.windows.iter().flatten().map(|&token| token as usize));
        self.listener.table(embedding.table, &rows, first, &of_table)?;

        add(stream, &self.product(input.gate, times(&gated, &factors))?);
        Ok(())
    }
}

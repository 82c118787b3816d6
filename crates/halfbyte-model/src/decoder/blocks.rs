//! Builds blocks one after another. With a sample, each layer is calibrated on what the quantized
//! layers before it make of that sample.

use super::Block;
use super::behaviour::LayerAttention;
use super::dimensions::Dimensions;
use super::inventory::{StoredBlock, StoredLinear, StoredNorm, StoredWeights};
use super::workspace::{Rows, Workspace, explain};
use crate::checkpoint::{Quantized, Stored, Tensor};
use crate::observer::{Task, summarize};
use crate::quantize::Plan;
use crate::{Observer, Result};
use halfbyte::calibrate::{Feedback, Moments};
use halfbyte::format::Matrix;
use halfbyte::linear::{Compute, Linear};
use halfbyte::ops::Norm;
use halfbyte::{Cpu, kv};
use std::collections::BTreeMap;

/// Hears of each module that was quantized here.
pub(crate) type Recipient<'a> = &'a mut dyn FnMut(&str, &Quantized) -> Result<()>;

pub(super) struct Builder<'a> {
    pub(super) cpu: &'a Cpu,
    pub(super) sizes: &'a Dimensions,
    pub(super) plan: Option<&'a Plan>,
    pub(super) epsilon: f32,
    pub(super) task: Task<'a>,
    pub(super) recipient: Recipient<'a>,
    /// The activations of each calibration window, if there are any.
    pub(super) sample: Vec<Rows>,
    /// Modules, each with something that the user should know about it.
    pub(super) remarks: Vec<(String, String)>,
    /// Layers that were read before their turn, by module.
    pub(super) ready: BTreeMap<String, Result<Linear>>,
}

impl Builder<'_> {
    /// Reads each block's quantized layers on a thread of its own. Copying from the file and
    /// clearing fresh memory take most of a load, and threads cannot share those within a layer.
    pub(super) fn read_ahead(&mut self, blocks: &[StoredBlock]) {
        let cpu = self.cpu;
        let read = |layer: &StoredLinear| match &layer.weights {
            StoredWeights::Packed(packed) => {
                Some((layer.module().into(), read_packed(cpu, packed)))
            }
            StoredWeights::Dense { .. } => None,
        };
        let layers = cpu.map(blocks, |block| Vec::from_iter(block.linears().filter_map(read)));
        self.ready.extend(layers.into_iter().flatten());
    }

    pub(super) fn block(
        &mut self,
        stored: &StoredBlock,
        attention: LayerAttention,
    ) -> Result<Block> {
        let (cpu, sizes, work) = (self.cpu, self.sizes, &mut Workspace::default());
        let (attention_norm, mlp_norm) =
            (self.norm(&stored.attention_norm)?, self.norm(&stored.mlp_norm)?);
        let head_norms = match &stored.head_norms {
            Some((queries, keys)) => Some((self.norm(queries)?, self.norm(keys)?)),
            None => None,
        };
        self.advance(|rows| rows.normalize(cpu, &attention_norm))?;
        let qkv = self.layers(&Vec::from_iter(&stored.qkv), |rows| &rows.update)?;
        self.advance(|rows| {
            let mut cache = attention.cache(sizes, 1, &kv::Options::new(16, 16))?;
            let view = work.project(cpu, sizes, (&qkv, &head_norms), &mut cache, rows)?;
            work.attend(cpu, &attention.scores, &view, rows)
        })?;
        let output = self.layers(&[&stored.output], Rows::wide)?.remove(0);
        self.advance(|rows| {
            work.narrow(cpu, &output, rows).and_then(|()| rows.normalize(cpu, &mlp_norm))
        })?;
        let widening = Vec::from_iter([&stored.up].into_iter().chain(&stored.gate));
        let mut widening = self.layers(&widening, |rows| &rows.update)?;
        let (up, gate) = (widening.remove(0), widening.pop());
        self.advance(|rows| work.activate(cpu, gate.as_ref(), &up, rows))?;
        let down = self.layers(&[&stored.down], Rows::wide)?.remove(0);
        self.advance(|rows| work.narrow(cpu, &down, rows))?;
        Ok(Block { attention_norm, qkv, head_norms, attention, output, mlp_norm, gate, up, down })
    }

    pub(super) fn norm(&self, stored: &StoredNorm) -> Result<Norm> {
        let weight = stored.weight.to_f32()?;
        Ok(match &stored.bias {
            Some(bias) => Norm::layer(weight, bias.to_f32()?, self.epsilon)?,
            None => Norm::rms(weight, self.epsilon),
        })
    }

    pub(super) fn finish(mut self, observer: &dyn Observer) {
        self.task.set(u64::MAX);
        summarize(observer, "", self.remarks);
    }

    fn advance(&mut self, step: impl FnMut(&mut Rows) -> Result<()>) -> Result<()> {
        self.sample.iter_mut().try_for_each(step)
    }

    /// Layers that read the same input.
    fn layers(
        &mut self,
        stored: &[&StoredLinear],
        input: fn(&Rows) -> &[f32],
    ) -> Result<Vec<Linear>> {
        let calibration = self.calibrate(stored[0], input)?;
        let mut layers = Vec::new();
        for stored in stored {
            let layer = match &stored.weights {
                StoredWeights::Packed(packed) => self
                    .ready
                    .remove(stored.module())
                    .unwrap_or_else(|| read_packed(self.cpu, packed))?,
                StoredWeights::Dense { tensor, transposed } => {
                    self.dense(tensor, stored.shape, *transposed, calibration.as_ref())?
                }
            };
            self.task.advance(stored.bytes());
            layers.push(match &stored.bias {
                Some(bias) => layer.with_bias(&bias.to_f32()?)?,
                None => layer,
            });
        }
        self.share_input_scale(stored[0].module(), layers)
    }

    /// The feedback for a layer's input, and that input's global scale.
    fn calibrate(
        &mut self,
        stored: &StoredLinear,
        input: fn(&Rows) -> &[f32],
    ) -> Result<Option<(Feedback, f32)>> {
        let plan =
            self.plan.filter(|plan| plan.quantizes(stored.module()) && !self.sample.is_empty());
        let Some(plan) = plan else { return Ok(None) };
        let mut moments = Moments::new(stored.shape.1)?;
        for rows in &self.sample {
            moments.add(self.cpu, input(rows)).map_err(explain)?;
        }
        let feedback = plan.encoding.feedback(self.cpu, &moments)?;
        self.remarks
            .extend(feedback.shortfall().map(|why| (stored.module().into(), why.to_string())));
        Ok(Some((feedback, moments.input_scale().unwrap_or(1.0))))
    }

    fn dense(
        &mut self,
        tensor: &Tensor,
        (rows, columns): (usize, usize),
        transposed: bool,
        calibration: Option<&(Feedback, f32)>,
    ) -> Result<Linear> {
        if let Some(plan) = self.plan.filter(|plan| plan.quantizes(tensor.module())) {
            let packed = plan.encode(self.cpu, &tensor.name, calibration.map(|own| &own.0))?;
            let input_scale = calibration.filter(|_| plan.activations).map(|own| own.1);
            let weights = Quantized { packed, input_scale };
            (self.recipient)(tensor.module(), &weights)?;
            return weights.to_layer(self.cpu);
        }
        let values = tensor.matrix(transposed)?;
        let matrix = Matrix::new(values.floats(), rows, columns)?;
        Linear::from_floats(self.cpu, matrix).map_err(|error| tensor.blame(error))
    }

    /// Fused layers round their input once, so they take the largest of their input scales.
    fn share_input_scale(&mut self, module: &str, layers: Vec<Linear>) -> Result<Vec<Linear>> {
        let scale = |layer: &Linear| match layer.compute() {
            Compute::Nvfp4 { input_scale } => Some(input_scale),
            _ => None,
        };
        let Some(input_scale) = layers.iter().filter_map(scale).reduce(f32::max) else {
            return Ok(layers);
        };
        let differs =
            |layer: &Linear| layer.compute() != Compute::Float && scale(layer) != Some(input_scale);
        if layers.iter().any(differs) {
            let remark = "it is fused with layers of other input scales, so all use the largest";
            self.remarks.push((module.into(), remark.into()));
        }
        let share = |layer: Linear| match differs(&layer) {
            true => Ok(layer.with_compute(Compute::Nvfp4 { input_scale })?),
            false => Ok(layer),
        };
        layers.into_iter().map(share).collect()
    }
}

fn read_packed(cpu: &Cpu, stored: &Stored) -> Result<Linear> {
    stored.read()?.to_layer(cpu)
}

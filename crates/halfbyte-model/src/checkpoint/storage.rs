//! How a safetensors layout names, shapes and describes quantized weights.

use super::ignore::with_head;
use super::{Entry, Layout, Scheme, bitsandbytes, compressed, modelopt};
use crate::Result;
use crate::settings::Settings;
use halfbyte::Cpu;
use halfbyte::format::{FloatType, Packed};
use halfbyte::linear::{Compute, Linear};
use safetensors::Dtype;
use serde_json::Value;

/// A layer's weights, and for W4A4 the global scale of its input.
pub(crate) struct Quantized {
    pub(crate) packed: Packed,
    pub(crate) input_scale: Option<f32>,
}

impl Quantized {
    pub(crate) fn to_layer(&self, cpu: &Cpu) -> Result<Linear> {
        let w4a4 = self.input_scale.map(|input_scale| Compute::Nvfp4 { input_scale });
        Ok(Linear::from_packed(cpu, &self.packed)?.with_compute(w4a4.unwrap_or(Compute::Int8))?)
    }
}

/// What is known of a quantized layer before its values are.
#[derive(Debug, Clone)]
pub(crate) struct Sketch {
    pub(crate) module: String,
    /// Outputs and inputs.
    pub(crate) shape: (usize, usize),
    pub(crate) end_type: FloatType,
    pub(crate) has_input_scale: bool,
}

impl Sketch {
    pub(super) fn entry(&self, leaf: &str, dtype: Dtype, shape: &[usize]) -> Entry {
        Entry { name: format!("{}.{leaf}", self.module), dtype, shape: shape.into() }
    }
}

/// A quantized format in a safetensors layout that can hold it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Storage {
    pub(crate) layout: Layout,
    pub(crate) scheme: Scheme,
    /// Whether the config says that every layer has an input scale.
    pub(crate) activations: bool,
    /// The model's type, as torch names it.
    pub(crate) dtype: &'static str,
}

impl Storage {
    /// What a model's config declares, if it is quantized.
    pub(crate) fn from_config(model: &Settings) -> Result<Option<Self>> {
        let Some(config) = model.section("quantization_config")? else { return Ok(None) };
        let method: String = config.require("quant_method")?;
        let (layout, (scheme, activations)) = match method.as_str() {
            "compressed-tensors" => (Layout::CompressedTensors, compressed::read_config(&config)?),
            "modelopt" => (Layout::ModelOpt, modelopt::read_config(&config)?),
            "bitsandbytes" => (Layout::Bitsandbytes, (bitsandbytes::read_config(&config)?, false)),
            "halfbyte" => (Layout::Halfbyte, (Scheme::from_config(&config)?, false)),
            _ => {
                let remedy = "halfbyte cannot read that; use the unquantized model";
                return Err(config.unsupported("quant_method", remedy));
            }
        };
        Ok(Some(Self::new(layout, scheme, activations, model)))
    }

    pub(crate) fn new(layout: Layout, scheme: Scheme, activations: bool, model: &Settings) -> Self {
        let declared = model.raw("dtype").or(model.raw("torch_dtype")).and_then(Value::as_str);
        let dtype = ["float32", "float16"].into_iter().find(|&name| Some(name) == declared);
        Self { layout, scheme, activations, dtype: dtype.unwrap_or("bfloat16") }
    }

    /// The `quantization_config` of a model with these quantized and unquantized modules.
    pub(crate) fn config(self, quantized: &[&str], dense: &[&str]) -> Value {
        match self.layout {
            Layout::CompressedTensors => compressed::config(self, quantized, dense),
            Layout::ModelOpt => modelopt::config(self.activations, &with_head(quantized, dense)),
            Layout::Bitsandbytes => bitsandbytes::config(self, quantized, dense),
            _ => self.scheme.config(),
        }
    }

    /// The tensors that stand for a layer: the codes first, and any input scale last.
    pub(crate) fn entries(self, layer: &Sketch) -> Vec<Entry> {
        let mut entries =
            match (self.layout, self.scheme.blocks) {
                (Layout::Bitsandbytes, _) => return bitsandbytes::entries(self, layer),
                (Layout::CompressedTensors, Some(_)) => return compressed::entries(self, layer),
                _ => Vec::from_iter(self.scheme.parts(layer.shape, layer.end_type).iter().map(
                    |part| match (self.layout, part.suffix) {
                        (Layout::ModelOpt, "packed") => {
                            layer.entry("weight", part.dtype, &part.shape)
                        }
                        (_, "tensor_scale") => self.global_scale(layer, "weight"),
                        (_, suffix) => {
                            layer.entry(&format!("weight_{suffix}"), part.dtype, &part.shape)
                        }
                    },
                )),
            };
        entries.extend(layer.has_input_scale.then(|| self.global_scale(layer, "input")));
        entries
    }

    /// The global scale of the `"weight"` or of the `"input"`.
    pub(super) fn global_scale(self, layer: &Sketch, of: &str) -> Entry {
        let (suffix, shape): (_, &[usize]) = match (self.layout, of) {
            (Layout::CompressedTensors, _) => ("global_scale", &[1]),
            (_, "input") => ("scale", &[]),
            (Layout::ModelOpt, _) => ("scale_2", &[]),
            _ => ("tensor_scale", &[1]),
        };
        layer.entry(&format!("{of}_{suffix}"), Dtype::F32, shape)
    }

    /// Converts a global scale to or from its stored form.
    pub(super) fn flip(self, scale: f32) -> f32 {
        if self.layout == Layout::CompressedTensors { scale.recip() } else { scale }
    }

    /// The bytes of each of a layer's [`entries`](Self::entries).
    pub(crate) fn split(self, layer: &Quantized) -> Vec<Vec<u8>> {
        let stored = |scale: f32| self.flip(scale).to_le_bytes().to_vec();
        let mut data = match (self.layout, &layer.packed) {
            (Layout::Bitsandbytes, Packed::Blockwise(matrix)) => bitsandbytes::split(self, matrix),
            (Layout::CompressedTensors, Packed::Blockwise(matrix)) => compressed::split(matrix),
            (_, Packed::Nvfp4(matrix)) => {
                vec![matrix.codes().into(), matrix.scales().into(), stored(matrix.global_scale())]
            }
            (_, packed) => self.scheme.split(packed).into_iter().map(|part| part.1).collect(),
        };
        data.extend(layer.input_scale.map(stored));
        data
    }
}

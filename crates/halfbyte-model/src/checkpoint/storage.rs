//! How a safetensors layout names, shapes and describes quantized weights.

use super::{Entry, InputScales, MatrixHeader, Modules, bitsandbytes, compressed, modelopt};
use crate::scheme::MIXED_VERSION;
use crate::settings::Settings;
use crate::source::Precision;
use crate::{Layout, Result, Scheme, Source};
use halfbyte::format::{Packed, PackedView};
use safetensors::Dtype;
use serde_json::{Value, json};

/// The tensor that gives the scheme of a layer which departs from the config's.
pub(super) const TAG: &str = "weight_format";

/// A matrix's weights, and for W4A4 the global scale of its input.
pub(crate) struct Quantized {
    pub(crate) packed: Packed,
    pub(crate) input_scale: Option<f32>,
}

impl Quantized {
    /// Rounds NVFP4 blocks again whose scale's code is below `floor`, and counts them.
    pub(crate) fn raise_scales(&mut self, floor: u8) -> usize {
        let Packed::Nvfp4(matrix) = &mut self.packed else { return 0 };
        matrix.raise_scales(floor)
    }
}

/// What a config says of its quantized weights.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Storage {
    pub(crate) layout: Layout,
    /// The scheme of the layers that say nothing else.
    pub(crate) scheme: Scheme,
    pub(crate) input_scales: InputScales,
    /// Whether the types of a layer's tensors tell its scheme.
    pub(super) is_mixed: bool,
    /// The model's type, as torch names it.
    dtype: &'static str,
}

/// The type that a model computes in, as torch names it.
pub(super) fn declared_type(model: &Settings) -> &'static str {
    let declared = model.raw("dtype").or(model.raw("torch_dtype")).and_then(Value::as_str);
    let known = ["float32", "float16"].into_iter().find(|&name| Some(name) == declared);
    known.unwrap_or("bfloat16")
}

impl Storage {
    /// What a model's config declares, if it holds codes. FP8 weights count as floats.
    pub(crate) fn of(source: &Source) -> Result<Option<Self>> {
        let model = &source.config;
        match source.precision() {
            Some(Precision::Fp8) => return Ok(None),
            Some(Precision::Mxfp4) => {
                return Ok(Some(Self::new(Layout::Halfbyte, Scheme::Mxfp4, model)));
            }
            None => {}
        }
        let Some(config) = model.section("quantization_config")? else { return Ok(None) };
        let new = |layout, scheme| Self::new(layout, scheme, model);
        Ok(Some(match config.require::<String>("quant_method")?.as_str() {
            "compressed-tensors" => {
                let (scheme, input_scales, is_mixed) = compressed::read_config(&config)?;
                Self { input_scales, is_mixed, ..new(Layout::CompressedTensors, scheme) }
            }
            "modelopt" => {
                let (scheme, input_scales) = modelopt::read_config(&config)?;
                Self { input_scales, ..new(Layout::ModelOpt, scheme) }
            }
            "bitsandbytes" => new(Layout::Bitsandbytes, bitsandbytes::read_config(&config)?),
            "halfbyte" if source.gguf().is_some() => {
                new(Layout::Gguf, Scheme::from_config(&config)?)
            }
            "halfbyte" => new(Layout::Halfbyte, Scheme::from_config(&config)?),
            _ => {
                let remedy = "halfbyte cannot read that; use the unquantized model";
                return Err(config.unsupported("quant_method", remedy));
            }
        }))
    }

    pub(crate) fn new(layout: Layout, scheme: Scheme, model: &Settings) -> Self {
        let dtype = declared_type(model);
        Self { layout, scheme, input_scales: InputScales::Some, is_mixed: false, dtype }
    }

    /// The `quantization_config` of a model with these quantized matrices.
    pub(crate) fn config(
        self,
        headers: &[MatrixHeader],
        modules: &Modules,
        has_tables: bool,
    ) -> Value {
        match self.layout {
            Layout::CompressedTensors => compressed::config(headers, modules),
            Layout::ModelOpt => {
                let is_w4a4 = headers.iter().any(|header| header.has_input_scale);
                modelopt::config(is_w4a4, &modules.exclusions())
            }
            Layout::Bitsandbytes => bitsandbytes::config(self.dtype, modules),
            Layout::Halfbyte | Layout::Gguf | Layout::Dense => {
                let mut config = self.scheme.config();
                if has_tables || headers.iter().any(|header| self.needs_tag(header)) {
                    config["format_version"] = json!(MIXED_VERSION);
                }
                config
            }
        }
    }

    /// The tensors that hold a matrix's weights, the codes first.
    pub(super) fn weight_entries(self, header: &MatrixHeader) -> Vec<Entry> {
        match (self.layout, header.scheme) {
            (Layout::Bitsandbytes, _) => return bitsandbytes::entries(header, self.dtype),
            (Layout::CompressedTensors, Scheme::Blockwise(_)) => {
                return compressed::int4_entries(header);
            }
            _ => {}
        }
        let parts = header.scheme.parts(header.shape, header.end_type).into_iter();
        Vec::from_iter(parts.map(|part| match (self.layout, part.suffix) {
            (Layout::ModelOpt, "packed") => header.entry("weight", part.dtype, &part.shape),
            (Layout::ModelOpt, "tensor_scale") => header.entry("weight_scale_2", part.dtype, &[]),
            (Layout::CompressedTensors, "tensor_scale") => {
                header.entry("weight_global_scale", part.dtype, &part.shape)
            }
            (_, suffix) => header.entry(&format!("weight_{suffix}"), part.dtype, &part.shape),
        }))
    }

    pub(super) fn input_scale_entry(self, header: &MatrixHeader) -> Entry {
        match self.layout {
            Layout::CompressedTensors => header.entry("input_global_scale", Dtype::F32, &[1]),
            _ => header.entry("input_scale", Dtype::F32, &[]),
        }
    }

    fn needs_tag(self, header: &MatrixHeader) -> bool {
        self.layout == Layout::Halfbyte && header.scheme != self.scheme
    }

    /// All the tensors that stand for a matrix.
    pub(crate) fn entries(self, header: &MatrixHeader) -> Vec<Entry> {
        let mut entries = self.weight_entries(header);
        let tag = || header.entry(TAG, Dtype::U8, &[header.scheme.tag().len()]);
        entries.extend(self.needs_tag(header).then(tag));
        entries.extend(header.has_input_scale.then(|| self.input_scale_entry(header)));
        entries
    }

    /// Converts a global scale to or from its stored form.
    pub(super) fn flip(self, scale: f32) -> f32 {
        if self.layout == Layout::CompressedTensors { scale.recip() } else { scale }
    }

    /// The bytes of each of a matrix's [`entries`](Self::entries).
    pub(crate) fn split(self, header: &MatrixHeader, matrix: &Quantized) -> Vec<Vec<u8>> {
        let stored = |scale: f32| self.flip(scale).to_le_bytes().to_vec();
        let mut data = match (self.layout, matrix.packed.view()) {
            (Layout::Bitsandbytes, PackedView::Blockwise(blocks)) => {
                bitsandbytes::split(header, self.dtype, blocks)
            }
            (Layout::CompressedTensors, PackedView::Blockwise(blocks)) => {
                compressed::split_int4(blocks)
            }
            (_, PackedView::Nvfp4(nvfp4)) => {
                vec![nvfp4.codes().into(), nvfp4.scales().into(), stored(nvfp4.global_scale())]
            }
            (
                _,
                PackedView::Mxfp4(_)
                | PackedView::Q8_0(_)
                | PackedView::Ggml(_)
                | PackedView::Blockwise(_),
            ) => header.scheme.split(&matrix.packed).into_iter().map(|(_, bytes)| bytes).collect(),
        };
        data.extend(self.needs_tag(header).then(|| header.scheme.tag()));
        data.extend(matrix.input_scale.map(stored));
        data
    }
}

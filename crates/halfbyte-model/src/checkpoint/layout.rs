//! How quantized weights are named, shaped and described in a checkpoint.

use super::ignore::ignore_list;
use super::{Entry, Tensor, Writer};
use crate::settings::Settings;
use crate::{Error, Format, Result};
use halfbyte::Cpu;
use halfbyte::format::{Nvfp4, Q8_0};
use halfbyte::linear::Linear;
use safetensors::Dtype;
use serde_json::{Value, json};

/// The version of the `halfbyte` layout. Every earlier one must stay readable.
const FORMAT_VERSION: u64 = 1;
const NVFP4_PACKED: &str = "nvfp4-pack-quantized";

/// A convention for storing quantized weights in safetensors files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// What transformers and vLLM read. It holds NVFP4 `nn.Linear` layers.
    CompressedTensors,
    /// halfbyte's own, which holds every format and GPT-2's `Conv1D` layers.
    Halfbyte,
}

impl Layout {
    /// Every layout.
    pub const ALL: &[Self] = &[Self::CompressedTensors, Self::Halfbyte];

    /// The name that the command line and a config's `quant_method` use.
    pub fn name(self) -> &'static str {
        match self {
            Self::CompressedTensors => "compressed-tensors",
            Self::Halfbyte => "halfbyte",
        }
    }
}

/// A layer's quantized weights, with a row per output.
pub(crate) enum Packed {
    Nvfp4(Nvfp4),
    Q8_0(Q8_0),
}

impl Packed {
    pub(crate) fn into_linear(self, cpu: &Cpu) -> Result<Linear> {
        Ok(match self {
            Self::Nvfp4(weights) => Linear::from_nvfp4(cpu, &weights)?,
            Self::Q8_0(weights) => Linear::from_q8_0(cpu, &weights)?,
        })
    }
}

/// A quantized format in a layout that can hold it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Storage {
    pub(crate) layout: Layout,
    pub(crate) format: Format,
}

impl Storage {
    /// What a model's config declares, if it is quantized.
    pub(crate) fn from_config(config: &Settings) -> Result<Option<Self>> {
        let Some(config) = config.section("quantization_config")? else { return Ok(None) };
        let method: String = config.require("quant_method")?;
        let Some(&layout) = Layout::ALL.iter().find(|layout| layout.name() == method) else {
            let remedy = "halfbyte cannot read that; use the unquantized model";
            return Err(config.unsupported("quant_method", remedy));
        };
        let format = match layout {
            Layout::CompressedTensors => compressed_tensors_format(&config)?,
            Layout::Halfbyte => halfbyte_format(&config)?,
        };
        Ok(Some(Self { layout, format }))
    }

    /// The `quantization_config` of a model with these quantized and unquantized modules.
    pub(crate) fn config(self, quantized: &[&str], dense: &[&str]) -> Value {
        match self.layout {
            Layout::CompressedTensors => json!({
                "quant_method": self.layout.name(),
                "format": NVFP4_PACKED,
                "quantization_status": "compressed",
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": nvfp4_scheme()}},
                "ignore": ignore_list(quantized, dense),
            }),
            Layout::Halfbyte => json!({
                "quant_method": self.layout.name(),
                "format_version": FORMAT_VERSION,
                "format": self.format.name(),
            }),
        }
    }

    /// The tensors that stand for the weights of `module`, the codes first.
    pub(crate) fn entries(self, module: &str, (rows, columns): (usize, usize)) -> Vec<Entry> {
        let entry = |suffix: &str, dtype, shape: &[usize]| Entry {
            name: format!("{module}.weight_{suffix}"),
            dtype,
            shape: shape.into(),
        };
        let blocks = columns / self.format.block();
        if self.format == Format::Q8_0 {
            return vec![entry("packed", Dtype::U8, &[rows, blocks * Q8_0::BLOCK_BYTES])];
        }
        let global = match self.layout {
            Layout::CompressedTensors => "global_scale",
            Layout::Halfbyte => "tensor_scale",
        };
        vec![
            entry("packed", Dtype::U8, &[rows, columns / 2]),
            entry("scale", Dtype::F8_E4M3, &[rows, blocks]),
            entry(global, Dtype::F32, &[1]),
        ]
    }

    pub(crate) fn write(self, writer: &mut Writer, module: &str, packed: &Packed) -> Result<()> {
        let mut append = |shape, parts: &[&[u8]]| {
            let entries = self.entries(module, shape);
            entries.iter().zip(parts).try_for_each(|(entry, part)| writer.append(&entry.name, part))
        };
        match packed {
            Packed::Q8_0(weights) => append(weights.shape(), &[weights.as_bytes()]),
            Packed::Nvfp4(weights) => {
                let global = self.convert_global(weights.global_scale()).to_le_bytes();
                append(weights.shape(), &[weights.codes(), weights.scales(), &global])
            }
        }
    }

    /// Reads the tensors that [`entries`](Self::entries) describes.
    pub(crate) fn read(self, parts: &[Tensor], (rows, columns): (usize, usize)) -> Result<Packed> {
        let bytes = |tensor: &Tensor| tensor.read::<u8>(0..tensor.bytes);
        let packed = match parts {
            [codes, scales, global] => {
                let global = self.convert_global(global.read(0..1)?[0]);
                Nvfp4::from_parts(rows, columns, bytes(codes)?, bytes(scales)?, global)
                    .map(Packed::Nvfp4)
            }
            _ => Q8_0::from_bytes(rows, columns, &bytes(&parts[0])?).map(Packed::Q8_0),
        };
        packed.map_err(|error| parts[0].blame(error))
    }

    /// Converts between NVFP4's global scale and its stored form, in either direction.
    fn convert_global(self, value: f32) -> f32 {
        if self.layout == Layout::CompressedTensors { 1.0 / value } else { value }
    }
}

fn nvfp4_scheme() -> Value {
    json!({
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": Nvfp4::BLOCK,
        "symmetric": true,
        "scale_dtype": "torch.float8_e4m3fn",
    })
}

fn compressed_tensors_format(config: &Settings) -> Result<Format> {
    config.require::<String>("format")?;
    config.allow_only("format", &[json!(NVFP4_PACKED)])?;
    for key in ["kv_cache_scheme", "sparsity_config", "transform_config"] {
        config.allow_only(key, &[])?;
    }
    let groups = config.section("config_groups")?.unwrap_or_default();
    for name in groups.values.keys() {
        let group = groups.section(name)?.unwrap_or_default();
        group.allow_only("input_activations", &[])?;
        group.allow_only("output_activations", &[])?;
        let weights = group.section("weights")?.unwrap_or_default();
        for (key, value) in nvfp4_scheme().as_object().into_iter().flatten() {
            weights.allow_only(key, std::slice::from_ref(value))?;
        }
    }
    Ok(Format::Nvfp4)
}

fn halfbyte_format(config: &Settings) -> Result<Format> {
    let newer = |key| -> Error { config.unsupported(key, "that needs a newer halfbyte; upgrade") };
    if !(1..=FORMAT_VERSION).contains(&config.require("format_version")?) {
        return Err(newer("format_version"));
    }
    let name: String = config.require("format")?;
    let format = Format::ALL.iter().find(|f| f.name() == name && **f != Format::None);
    format.copied().ok_or_else(|| newer("format"))
}

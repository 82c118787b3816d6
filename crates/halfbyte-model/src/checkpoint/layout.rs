//! How quantized weights are named, shaped and described in a checkpoint.

use super::ignore::ignore_list;
use super::{Entry, Part, Scheme, Tensor, Writer, float_type};
use crate::settings::Settings;
use crate::{Format, Result};
use halfbyte::format::{FloatType, Nvfp4, Packed};
use serde_json::{Value, json};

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

/// A quantized format in a layout that can hold it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Storage {
    pub(crate) layout: Layout,
    pub(crate) scheme: Scheme,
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
        let scheme = match layout {
            Layout::CompressedTensors => Scheme::new(compressed_tensors_format(&config)?),
            Layout::Halfbyte => Scheme::from_config(&config)?,
        };
        Ok(Some(Self { layout, scheme }))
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
            Layout::Halfbyte => self.scheme.config(),
        }
    }

    /// The tensors that stand for the weights of `module`, the codes first.
    pub(crate) fn entries(
        self,
        module: &str,
        shape: (usize, usize),
        end_type: FloatType,
    ) -> Vec<Entry> {
        self.scheme
            .parts(shape, end_type)
            .into_iter()
            .map(|part| self.entry(module, part))
            .collect()
    }

    fn entry(self, module: &str, part: Part) -> Entry {
        let suffix = if self.inverts(&part) { "global_scale" } else { part.suffix };
        Entry { name: format!("{module}.weight_{suffix}"), dtype: part.dtype, shape: part.shape }
    }

    pub(crate) fn write(self, writer: &mut Writer, module: &str, packed: &Packed) -> Result<()> {
        self.scheme.split(packed).into_iter().try_for_each(|(part, bytes)| {
            let bytes = self.convert(&part, bytes);
            writer.append(&self.entry(module, part).name, &bytes)
        })
    }

    /// Reads the tensors that [`entries`](Self::entries) describes.
    pub(crate) fn read(self, tensors: &[Tensor], shape: (usize, usize)) -> Result<Packed> {
        let end_type =
            tensors.last().and_then(|last| float_type(last.dtype)).unwrap_or(FloatType::F32);
        let read = |(part, tensor): (Part, &Tensor)| {
            Ok(self.convert(&part, tensor.read(0..tensor.bytes)?))
        };
        let data = self.scheme.parts(shape, end_type).into_iter().zip(tensors).map(read);
        let packed = self.scheme.join(shape, end_type, data.collect::<Result<_>>()?);
        packed.map_err(|error| tensors[0].blame(error))
    }

    /// compressed-tensors stores the reciprocal of NVFP4's global scale.
    fn inverts(self, part: &Part) -> bool {
        self.layout == Layout::CompressedTensors && part.suffix == "tensor_scale"
    }

    /// Converts a part to or from its stored form.
    fn convert(self, part: &Part, bytes: Vec<u8>) -> Vec<u8> {
        match bytes[..].try_into() {
            Ok(scale) if self.inverts(part) => {
                f32::from_le_bytes(scale).recip().to_le_bytes().into()
            }
            _ => bytes,
        }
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

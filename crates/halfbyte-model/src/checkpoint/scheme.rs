//! The tensors and the config entries that stand for quantized weights in halfbyte's own layout.

use crate::settings::Settings;
use crate::{Error, Format, Result};
use halfbyte::format::{
    BlockSize, Blocks, Blockwise, FloatType, Levels, Nvfp4, Packed, Q8_0, Range,
};
use safetensors::Dtype;
use serde_json::{Value, json};

/// The version of the `halfbyte` layout. Every earlier one must stay readable.
const FORMAT_VERSION: u64 = 1;
const FLOATS: [(FloatType, Dtype); 3] =
    [(FloatType::F32, Dtype::F32), (FloatType::F16, Dtype::F16), (FloatType::Bf16, Dtype::BF16)];

/// A format with all that decoding needs to know.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub struct Scheme {
    pub(crate) format: Format,
    pub(crate) blocks: Option<Blocks>,
}

/// One of the tensors that replace a layer's `weight`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Part {
    /// The tensor's name is `weight_` and this.
    pub suffix: &'static str,
    /// Its type.
    pub dtype: Dtype,
    /// Its shape.
    pub shape: Vec<usize>,
}

pub(crate) fn float_type(dtype: Dtype) -> Option<FloatType> {
    FLOATS.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0)
}

pub(super) fn dtype_of(kind: FloatType) -> Dtype {
    FLOATS.iter().find(|pair| pair.0 == kind).map_or(Dtype::F32, |pair| pair.1)
}

/// Multiplies stored floats, and stores them as `to`.
pub(super) fn rescale(data: &[u8], from: FloatType, factor: f32, to: FloatType) -> Vec<u8> {
    let mut result = Vec::new();
    (0..data.len() / from.bytes())
        .for_each(|index| to.push(&mut result, from.read(data, index) * factor));
    result
}

impl Scheme {
    pub(crate) fn new(format: Format) -> Self {
        let blocks =
            if let Format::Blockwise(levels) = format { Some(Blocks::new(levels)) } else { None };
        Self { format, blocks }
    }

    /// The format.
    pub fn format(self) -> Format {
        self.format
    }

    /// The `quantization_config`.
    pub fn config(self) -> Value {
        let mut config = json!({"quant_method": "halfbyte", "format_version": FORMAT_VERSION, "format": self.format.name()});
        if let Some(blocks) = self.blocks.filter(|_| self.format.is_adjustable()) {
            config["block_size"] = match blocks.size {
                BlockSize::Values(size) => json!(size),
                BlockSize::Tensor => json!("tensor"),
            };
            config["range"] =
                json!(if blocks.range == Range::Absmax { "absmax" } else { "minmax" });
            config["scale_shift"] = json!(blocks.scale_shift);
        }
        config
    }

    pub(crate) fn from_config(config: &Settings) -> Result<Self> {
        let newer =
            |key| -> Error { config.unsupported(key, "that needs a newer halfbyte; upgrade") };
        if !(1..=FORMAT_VERSION).contains(&config.require("format_version")?) {
            return Err(newer("format_version"));
        }
        let name: String = config.require("format")?;
        let format = Format::ALL.iter().find(|f| f.name() == name && **f != Format::None);
        let mut scheme = Self::new(*format.ok_or_else(|| newer("format"))?);
        if let Some(blocks) = scheme.blocks.as_mut().filter(|_| scheme.format.is_adjustable()) {
            blocks.size = match config.raw("block_size") {
                Some(size) if size == "tensor" => BlockSize::Tensor,
                _ => BlockSize::Values(config.count("block_size", None, usize::MAX)?),
            };
            blocks.range = match config.require::<String>("range")?.as_str() {
                "absmax" => Range::Absmax,
                "minmax" => Range::MinMax,
                _ => return Err(newer("range")),
            };
            blocks.scale_shift = config.require("scale_shift")?;
            blocks.check().map_err(|error| config.invalid("scale_shift", error))?;
        }
        Ok(scheme)
    }

    /// The tensors of a matrix whose ranges have `end_type`, the codes first.
    pub fn parts(self, (rows, columns): (usize, usize), end_type: FloatType) -> Vec<Part> {
        let part = |suffix, dtype, shape: &[usize]| Part { suffix, dtype, shape: shape.into() };
        let (per_row, len) = (columns / self.format.width_multiple(), rows.saturating_mul(columns));
        let whole_blocks = |bytes: usize| vec![part("packed", Dtype::U8, &[rows, per_row * bytes])];
        match (self.format, self.blocks) {
            (Format::Q8_0, _) => whole_blocks(Q8_0::BLOCK_BYTES),
            (Format::Blockwise(Levels::Q4_0), _) => whole_blocks(Blockwise::Q4_0_BLOCK_BYTES),
            (_, Some(blocks)) => {
                let (dtype, bits) = (dtype_of(end_type), blocks.bits() as usize);
                let ends =
                    if blocks.range == Range::MinMax { &["max", "min"][..] } else { &["max"] };
                // Rows of whole bytes keep their shape, so that a reader can tell it.
                let codes = match columns.saturating_mul(bits) {
                    row if row.is_multiple_of(8) => part("packed", Dtype::U8, &[rows, row / 8]),
                    _ => part("packed", Dtype::U8, &[len.saturating_mul(bits).div_ceil(8)]),
                };
                [codes]
                    .into_iter()
                    .chain(ends.iter().map(|end| part(end, dtype, &[blocks.count(len)])))
                    .collect()
            }
            _ => vec![
                part("packed", Dtype::U8, &[rows, columns / 2]),
                part("scale", Dtype::F8_E4M3, &[rows, per_row]),
                part("tensor_scale", Dtype::F32, &[1]),
            ],
        }
    }

    /// The tensors of `matrix`, which must be in this scheme, with their bytes.
    pub fn split(self, matrix: &Packed) -> Vec<(Part, Vec<u8>)> {
        let (end_type, data) = match matrix {
            Packed::Nvfp4(matrix) => {
                let global = matrix.global_scale().to_le_bytes();
                (FloatType::F32, [matrix.codes(), matrix.scales(), &global].map(Vec::from).into())
            }
            Packed::Q8_0(matrix) => (FloatType::F16, vec![matrix.as_bytes().into()]),
            Packed::Blockwise(matrix) => {
                let (end_type, [lows, highs]) = matrix.ends();
                let plain = || [matrix.codes(), highs, lows].map(Vec::from).into();
                (end_type, matrix.to_q4_0().map_or_else(plain, |blocks| vec![blocks]))
            }
            _ => unreachable!("no scheme has this format"),
        };
        self.parts(matrix.shape(), end_type).into_iter().zip(data).collect()
    }

    /// The inverse of [`split`](Self::split).
    pub fn join(
        self,
        shape: (usize, usize),
        end_type: FloatType,
        data: Vec<Vec<u8>>,
    ) -> halfbyte::Result<Packed> {
        let (mut data, (rows, columns)) = (data.into_iter(), shape);
        let [codes, second, third] = std::array::from_fn(|_| data.next().unwrap_or_default());
        match (self.format, self.blocks) {
            (Format::Q8_0, _) => Q8_0::from_bytes(rows, columns, &codes).map(Packed::Q8_0),
            (Format::Blockwise(Levels::Q4_0), _) => {
                Blockwise::from_q4_0(rows, columns, &codes).map(Packed::Blockwise)
            }
            (_, Some(blocks)) => {
                Blockwise::from_parts(blocks, shape, codes, end_type, [third, second])
                    .map(Packed::Blockwise)
            }
            _ => {
                let global = third.try_into().map_or(f32::NAN, f32::from_le_bytes);
                Nvfp4::from_parts(rows, columns, codes, second, global).map(Packed::Nvfp4)
            }
        }
    }
}

//! The tensors and the config entries that stand for quantized weights in halfbyte's own layout.

mod gguf;

use crate::settings::Settings;
use crate::{Error, Format, Result};
use halfbyte::format::{
    BlockSize, Blocks, Blockwise, FloatType, Ggml, GgmlType, Levels, Mxfp4, Nvfp4, Packed,
    PackedView, Q8_0, Range,
};
use safetensors::Dtype;
use serde_json::{Value, json};

/// The version of the `halfbyte` layout for Linear layers of one format.
const UNIFORM_VERSION: u64 = 1;
/// The version that adds a format per layer, and quantized tables.
pub(crate) const MIXED_VERSION: u64 = 2;
const FLOATS: [(FloatType, Dtype); 3] =
    [(FloatType::F32, Dtype::F32), (FloatType::F16, Dtype::F16), (FloatType::Bf16, Dtype::BF16)];

/// A quantized format, with all that decoding needs to know.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub enum Scheme {
    Nvfp4,
    Mxfp4,
    Q8_0,
    Q4_0,
    /// Integers or NormalFloat.
    Blockwise(Blocks),
    Ggml(GgmlType),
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

pub(crate) fn dtype_of(kind: FloatType) -> Dtype {
    FLOATS.iter().find(|pair| pair.0 == kind).map_or(Dtype::F32, |pair| pair.1)
}

/// Joins the listed rows of a matrix that has `rows` of them.
pub(crate) fn gather_rows<T: Copy>(values: &[T], rows: usize, listed: &[usize]) -> Vec<T> {
    let width = values.len() / rows;
    Vec::from_iter(listed.iter().map(|row| &values[row * width..][..width])).concat()
}

impl Scheme {
    /// A format with its usual blocks, unless it is unquantized.
    pub(crate) fn new(format: Format) -> Option<Self> {
        match format {
            Format::Nvfp4 => Some(Self::Nvfp4),
            Format::Mxfp4 => Some(Self::Mxfp4),
            Format::Q8_0 => Some(Self::Q8_0),
            Format::Blockwise(Levels::Q4_0) => Some(Self::Q4_0),
            Format::Blockwise(levels) => Some(Self::Blockwise(Blocks::new(levels))),
            Format::Ggml(kind) => Some(Self::Ggml(kind)),
            Format::None => None,
        }
    }

    /// One magnitude for each block of `size`, as other libraries store int4 and NF4.
    pub(crate) fn absmax(levels: Levels, size: usize) -> Self {
        let mut blocks = Blocks::new(levels);
        blocks.size = BlockSize::Values(size);
        blocks.range = Range::Absmax;
        Self::Blockwise(blocks)
    }

    /// The format.
    pub fn format(self) -> Format {
        match self {
            Self::Nvfp4 => Format::Nvfp4,
            Self::Mxfp4 => Format::Mxfp4,
            Self::Q8_0 => Format::Q8_0,
            Self::Q4_0 => Format::Blockwise(Levels::Q4_0),
            Self::Blockwise(blocks) => Format::Blockwise(blocks.levels),
            Self::Ggml(kind) => Format::Ggml(kind),
        }
    }

    /// The scheme with the most weights among these.
    pub(crate) fn commonest(counted: impl IntoIterator<Item = (Self, usize)>) -> Option<Self> {
        let mut totals = Vec::<(Self, usize)>::new();
        for (scheme, count) in counted {
            match totals.iter_mut().find(|(known, _)| *known == scheme) {
                Some((_, total)) => *total = total.saturating_add(count),
                None => totals.push((scheme, count)),
            }
        }
        totals.into_iter().max_by_key(|&(_, total)| total).map(|(scheme, _)| scheme)
    }

    /// The weights in a block, which a layer's width must divide by unless it is `Blockwise`.
    pub(crate) fn block_len(self) -> usize {
        match self {
            Self::Blockwise(blocks) => blocks.block_len(usize::MAX),
            Self::Ggml(kind) => kind.block_len(),
            Self::Nvfp4 | Self::Mxfp4 | Self::Q8_0 | Self::Q4_0 => self.format().width_multiple(),
        }
    }

    /// The `quantization_config` of a model that has only this scheme.
    pub fn config(self) -> Value {
        let mut config = json!({"quant_method": "halfbyte", "format_version": UNIFORM_VERSION});
        self.describe(&mut config);
        config
    }

    /// The contents of the `weight_format` tensor, for a layer that departs from the config.
    pub fn tag(self) -> Vec<u8> {
        let mut tag = json!({});
        self.describe(&mut tag);
        tag.to_string().into()
    }

    fn describe(self, config: &mut Value) {
        config["format"] = json!(self.format().name());
        if let Self::Blockwise(blocks) = self {
            config["block_size"] = match blocks.size {
                BlockSize::Values(size) => json!(size),
                BlockSize::Tensor => json!("tensor"),
            };
            config["range"] =
                json!(if blocks.range == Range::Absmax { "absmax" } else { "minmax" });
            config["scale_shift"] = json!(blocks.scale_shift);
        }
    }

    pub(crate) fn from_config(config: &Settings) -> Result<Self> {
        if !(UNIFORM_VERSION..=MIXED_VERSION).contains(&config.require("format_version")?) {
            return Err(too_new(config, "format_version"));
        }
        Self::from_description(config)
    }

    /// Reads a config's keys, or a [`tag`](Self::tag).
    pub(crate) fn from_description(config: &Settings) -> Result<Self> {
        let name: String = config.require("format")?;
        let format = Format::ALL.iter().find(|format| format.name() == name);
        let scheme = format.and_then(|&format| Self::new(format));
        let mut scheme = scheme.ok_or_else(|| too_new(config, "format"))?;
        if let Self::Blockwise(blocks) = &mut scheme {
            blocks.size = match config.raw("block_size") {
                Some(size) if size == "tensor" => BlockSize::Tensor,
                _ => BlockSize::Values(config.count("block_size", None, usize::MAX)?),
            };
            blocks.range = match config.require::<String>("range")?.as_str() {
                "absmax" => Range::Absmax,
                "minmax" => Range::MinMax,
                _ => return Err(too_new(config, "range")),
            };
            blocks.scale_shift = config.require("scale_shift")?;
            blocks.check().map_err(|error| config.invalid("scale_shift", error))?;
        }
        Ok(scheme)
    }

    /// The tensors of a matrix whose ranges have `end_type`, the codes first.
    pub fn parts(self, (rows, columns): (usize, usize), end_type: FloatType) -> Vec<Part> {
        let part = |suffix, dtype, shape: &[usize]| Part { suffix, dtype, shape: shape.into() };
        let row_blocks = columns / self.format().width_multiple();
        let nibbles = || part("packed", Dtype::U8, &[rows, columns / 2]);
        let whole_blocks = |bytes| vec![part("packed", Dtype::U8, &[rows, row_blocks * bytes])];
        match self {
            Self::Nvfp4 => vec![
                nibbles(),
                part("scale", Dtype::F8_E4M3, &[rows, row_blocks]),
                part("tensor_scale", Dtype::F32, &[1]),
            ],
            Self::Mxfp4 => vec![nibbles(), part("scale", Dtype::U8, &[rows, row_blocks])],
            Self::Q8_0 => whole_blocks(Q8_0::BLOCK_BYTES),
            Self::Q4_0 => whole_blocks(Blockwise::Q4_0_BLOCK_BYTES),
            Self::Ggml(kind) => whole_blocks(kind.block_bytes()),
            Self::Blockwise(blocks) => {
                let len = rows.saturating_mul(columns);
                let bits = blocks.bits() as usize;
                // Rows of whole bytes keep their shape, so that a reader can tell it.
                let codes = match columns.saturating_mul(bits) {
                    row if row.is_multiple_of(8) => part("packed", Dtype::U8, &[rows, row / 8]),
                    _ => part("packed", Dtype::U8, &[len.saturating_mul(bits).div_ceil(8)]),
                };
                let end = |suffix| part(suffix, dtype_of(end_type), &[blocks.count(len)]);
                let lows = (blocks.range == Range::MinMax).then(|| end("min"));
                [codes, end("max")].into_iter().chain(lows).collect()
            }
        }
    }

    /// The columns whose codes take `bytes`.
    pub(crate) fn columns_in(self, bytes: usize) -> usize {
        match self {
            Self::Nvfp4 | Self::Mxfp4 => 2 * bytes,
            Self::Q8_0 => bytes / Q8_0::BLOCK_BYTES * self.block_len(),
            Self::Q4_0 => bytes / Blockwise::Q4_0_BLOCK_BYTES * self.block_len(),
            Self::Ggml(kind) => bytes / kind.block_bytes() * kind.block_len(),
            Self::Blockwise(blocks) => bytes * 8 / blocks.bits() as usize,
        }
    }

    /// The tensors of `matrix`, which must be in this scheme, with their bytes.
    pub fn split(self, matrix: &Packed) -> Vec<(Part, Vec<u8>)> {
        let (end_type, data) = match matrix.view() {
            PackedView::Nvfp4(matrix) => {
                let global = matrix.global_scale().to_le_bytes();
                (FloatType::F32, [matrix.codes(), matrix.scales(), &global].map(Vec::from).into())
            }
            PackedView::Mxfp4(matrix) => {
                (FloatType::F32, [matrix.codes(), matrix.scales()].map(Vec::from).into())
            }
            PackedView::Q8_0(matrix) => (FloatType::F16, vec![matrix.as_bytes().into()]),
            PackedView::Ggml(matrix) => (FloatType::F16, vec![matrix.as_bytes().into()]),
            PackedView::Blockwise(matrix) => {
                let (end_type, [lows, highs]) = matrix.ends();
                let plain = || [matrix.codes(), highs, lows].map(Vec::from).into();
                (end_type, matrix.to_q4_0().map_or_else(plain, |blocks| vec![blocks]))
            }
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
        match self {
            Self::Nvfp4 => {
                let global = third.try_into().map_or(f32::NAN, f32::from_le_bytes);
                Nvfp4::from_parts(rows, columns, codes, second, global).map(Packed::Nvfp4)
            }
            Self::Mxfp4 => Mxfp4::from_parts(rows, columns, codes, second).map(Packed::Mxfp4),
            Self::Q8_0 => Q8_0::from_bytes(rows, columns, &codes).map(Packed::Q8_0),
            Self::Q4_0 => Blockwise::from_q4_0(rows, columns, &codes).map(Packed::Blockwise),
            Self::Ggml(kind) => Ggml::from_bytes(kind, rows, columns, codes).map(Packed::Ggml),
            Self::Blockwise(blocks) => {
                Blockwise::from_parts(blocks, shape, codes, end_type, [third, second])
                    .map(Packed::Blockwise)
            }
        }
    }

    /// Some rows of `matrix` with the same codes. No block may span two rows.
    pub(crate) fn select_rows(self, matrix: &Packed, listed: &[usize]) -> halfbyte::Result<Packed> {
        let ((rows, columns), parts) = (matrix.shape(), self.split(matrix));
        let end_type = parts.get(1).and_then(|(part, _)| float_type(part.dtype));
        let select = |(part, bytes): (Part, Vec<u8>)| match part.suffix {
            "tensor_scale" => bytes,
            _ => gather_rows(&bytes, rows, listed),
        };
        let data = parts.into_iter().map(select).collect();
        self.join((listed.len(), columns), end_type.unwrap_or(FloatType::F32), data)
    }
}

fn too_new(config: &Settings, key: &str) -> Error {
    config.unsupported(key, "that needs a newer halfbyte; upgrade")
}

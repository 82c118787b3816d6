//! Reads the weights of a model that was published in FP8 as floats of the model's own type.

use super::storage::declared_type;
use super::tensor::Data;
use super::{Tensor, Tensors};
use crate::observer::summarize;
use crate::settings::Settings;
use crate::{Result, Source};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;
use serde_json::{Value, json};
use std::path::Path;
use std::sync::Arc;

/// E4M3 codes, with a scale for each block of a grid over each matrix.
struct Scaled {
    codes: Tensor,
    scales: Tensor,
    /// Rows and columns, as are the next two.
    matrix: [usize; 2],
    block: [usize; 2],
    grid: [usize; 2],
    dtype: Dtype,
}

/// Replaces each FP8 tensor and its scales with one tensor of floats.
pub(super) fn widen(source: &Source, tensors: &mut Tensors) -> Result<()> {
    let config = source.config.section("quantization_config")?.unwrap_or_default();
    let stated_block = block_size(&config)?;
    let dtype = match declared_type(&source.config) {
        "float32" => Dtype::F32,
        "float16" => Dtype::F16,
        _ => Dtype::BF16,
    };
    let narrow =
        tensors.values().filter(|tensor| tensor.dtype == Dtype::F8_E4M3 && tensor.shape.len() > 1);
    for codes in Vec::from_iter(narrow.cloned()) {
        // Despite its name, the first multiplies the codes too.
        let names = ["_scale_inv", "_scale"].map(|suffix| format!("{}{suffix}", codes.name));
        let scales = names.iter().find_map(|name| tensors.remove(name));
        let scales =
            scales.ok_or_else(|| codes.fault(format!("is FP8, but `{}` is missing", names[0])))?;
        let data = Arc::new(Scaled::new(codes.clone(), scales, stated_block, dtype)?);
        let bytes = codes.len() * dtype.bitsize() / 8;
        tensors.insert(codes.name.clone(), Tensor { dtype, bytes, data, offset: 0, ..codes });
    }
    let is_for_inputs =
        |name: &String| name.ends_with("activation_scale") || name.ends_with(".input_scale");
    let dropped = tensors.extract_if(.., |name, _| is_for_inputs(name));
    let remarks = dropped.map(|(name, _)| (name, "it serves only products in FP8".into()));
    summarize(&*source.observer, "not using ", remarks);
    Ok(())
}

fn block_size(config: &Settings) -> Result<Option<[usize; 2]>> {
    config.allow_only("fmt", &[json!("e4m3")])?;
    for key in ["sparsity_config", "transform_config"] {
        config.allow_only(key, &[])?;
    }
    let groups = config.raw("config_groups").and_then(Value::as_object).into_iter().flatten();
    let mut in_groups = groups.map(|(_, group)| group["weights"]["block_structure"].clone());
    let in_groups = in_groups.find_map(|block| serde_json::from_value(block).ok());
    Ok(config.get("weight_block_size")?.or(in_groups))
}

impl Scaled {
    fn new(
        codes: Tensor,
        scales: Tensor,
        stated: Option<[usize; 2]>,
        dtype: Dtype,
    ) -> Result<Self> {
        let matrix @ [rows, columns] = *codes.shape.last_chunk().unwrap_or(&[0; 2]);
        if codes.len() == 0 {
            return Err(codes.fault("is empty"));
        }
        let count = codes.len() / (rows * columns);
        let grid_of =
            |block: [usize; 2]| [0, 1].map(|side| matrix[side].div_ceil(block[side].max(1)));
        let fits = |&block: &[usize; 2]| {
            let grid = grid_of(block);
            let is_flat = scales.shape.len() < codes.shape.len();
            scales.len() == count * grid[0] * grid[1] && (is_flat || scales.shape.ends_with(&grid))
        };
        // Without blocks, a scale serves a matrix or a row.
        let block = stated.into_iter().chain([matrix, [1, columns]]).find(fits);
        let Some(block) = block.filter(|block| !block.contains(&0)) else {
            let name = &codes.name;
            let shape = &scales.shape;
            return Err(
                scales.fault(format!("has shape {shape:?}, which fits no blocks of `{name}`"))
            );
        };
        Ok(Self { codes, scales, matrix, block, grid: grid_of(block), dtype })
    }

    /// The values from index `first` on.
    fn decode(&self, first: usize, len: usize) -> Result<Vec<f32>> {
        let ([rows, columns], [block_rows, block_columns]) = (self.matrix, self.block);
        let first_scale_of =
            |row: usize| (row / rows * self.grid[0] + row % rows / block_rows) * self.grid[1];
        let top = first / columns;
        let bottom = (first + len).saturating_sub(1) / columns;
        let lowest = first_scale_of(top);
        let scales =
            self.scales.values(lowest..first_scale_of(bottom) + self.grid[1])?.floats().to_f32();
        let levels: [f32; 256] = std::array::from_fn(|code| e4m3(code as u8));
        let codes = self.codes.read::<u8>(first..first + len)?;
        let mut values = Vec::with_capacity(len);
        while values.len() < len {
            let row = (first + values.len()) / columns;
            let column = (first + values.len()) % columns;
            let scale = scales[first_scale_of(row) + column / block_columns - lowest];
            let run = (block_columns - column % block_columns).min(columns - column);
            let codes = codes[values.len()..].iter().take(run);
            values.extend(codes.map(|&code| levels[usize::from(code)] * scale));
        }
        Ok(values)
    }
}

impl Data for Scaled {
    fn path(&self) -> &Path {
        self.codes.data.path()
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let size = self.dtype.bitsize() / 8;
        let values = self.decode(offset as usize / size, buffer.len() / size)?;
        match self.dtype {
            Dtype::F16 => {
                bytemuck::cast_slice_mut::<_, f16>(buffer).convert_from_f32_slice(&values)
            }
            Dtype::BF16 => {
                bytemuck::cast_slice_mut::<_, bf16>(buffer).convert_from_f32_slice(&values)
            }
            _ => buffer.copy_from_slice(bytemuck::cast_slice(&values)),
        }
        Ok(())
    }

    fn type_in_file(&self) -> Option<Dtype> {
        Some(self.codes.dtype)
    }
}

/// Shifted into an `f16`, a code reads as its value over 256, subnormals included.
fn e4m3(code: u8) -> f32 {
    let (sign, magnitude) = (u16::from(code & 0x80), u16::from(code & 0x7f));
    if magnitude == 0x7f {
        f32::NAN
    } else {
        f16::from_bits(sign << 8 | magnitude << 7).to_f32() * 256.0
    }
}

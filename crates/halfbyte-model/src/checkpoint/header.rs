//! What is known of tensors and quantized matrices before their values are.

use super::{Tensor, Tensors};
use crate::{Result, Scheme};
use halfbyte::format::FloatType;
use safetensors::Dtype;

/// Far above any real layer, and low enough that no product of sizes overflows.
pub(super) const MAX_SIDE: usize = 1 << 28;

/// A tensor that is expected, or that is to be written.
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
}

impl Entry {
    pub(crate) fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8) as u64
    }
}

/// A quantized matrix: a layer, a table, or a member of a stack of experts.
#[derive(Debug, Clone)]
pub(crate) struct MatrixHeader {
    pub(crate) module: String,
    /// Outputs and inputs.
    pub(crate) shape: (usize, usize),
    pub(crate) scheme: Scheme,
    pub(crate) end_type: FloatType,
    pub(crate) has_input_scale: bool,
}

impl MatrixHeader {
    pub(super) fn entry(&self, leaf: &str, dtype: Dtype, shape: &[usize]) -> Entry {
        Entry { name: format!("{}.{leaf}", self.module), dtype, shape: shape.into() }
    }
}

/// Which NVFP4 layers a config says have an input scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum InputScales {
    None,
    /// Those that have the tensor.
    Some,
    All,
}

pub(super) fn check_shape(codes: &Tensor, (rows, columns): (usize, usize)) -> Result<()> {
    if [rows, columns].iter().all(|side| (1..MAX_SIDE).contains(side)) {
        return Ok(());
    }
    Err(codes.fault(format!("cannot stand for {rows} × {columns} weights")))
}

pub(super) fn sibling<'a>(tensors: &'a Tensors, codes: &Tensor, name: &str) -> Result<&'a Tensor> {
    tensors.get(name).ok_or_else(|| codes.fault(format!("is there, but `{name}` is missing")))
}

pub(super) fn fetch(tensors: &Tensors, codes: &Tensor, entry: &Entry) -> Result<Tensor> {
    let tensor = sibling(tensors, codes, &entry.name)?;
    // Tools differ in how they store a single number.
    let is_number = entry.dtype == Dtype::F32 && entry.shape.len() < 2 && entry.bytes() == 4;
    if is_number && tensor.is_float() && tensor.len() == 1 {
        Ok(tensor.clone())
    } else if tensor.shape != entry.shape {
        Err(tensor.fault(format!("has shape {:?}, not {:?}", tensor.shape, entry.shape)))
    } else if tensor.dtype != entry.dtype {
        Err(tensor.fault(format!("is {}, not {}", tensor.dtype, entry.dtype)))
    } else {
        Ok(tensor.clone())
    }
}

/// Multiplies stored floats, and stores them as `to`.
pub(super) fn rescale(data: &[u8], from: FloatType, factor: f32, to: FloatType) -> Vec<u8> {
    let mut result = Vec::new();
    (0..data.len() / from.bytes())
        .for_each(|index| to.push(&mut result, from.read(data, index) * factor));
    result
}

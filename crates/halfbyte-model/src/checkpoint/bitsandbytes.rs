//! NF4 as bitsandbytes stores it. Double-quantized ranges are read, and plain ones written.

use super::header::{check_shape, fetch, rescale, sibling};
use super::ignore::{Modules, bitsandbytes_skips};
use super::{Entry, MatrixHeader, Tensor, Tensors};
use crate::settings::Settings;
use crate::{Result, Scheme};
use halfbyte::format::{Blocks, Blockwise, FloatType, Levels, Packed};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::{Value, json};
use std::num::NonZeroUsize;

const STATE: &str = "weight.quant_state.bitsandbytes__nf4";
const MAX_STATE_BYTES: usize = 1 << 12;

#[derive(Deserialize)]
struct State {
    blocksize: NonZeroUsize,
    shape: (usize, usize),
    nested_blocksize: Option<NonZeroUsize>,
    #[serde(default)]
    nested_offset: f32,
}

impl State {
    fn read(tensor: &Tensor) -> Result<Self> {
        serde_json::from_slice(&tensor.read(0..tensor.bytes.min(MAX_STATE_BYTES))?)
            .map_err(|error| tensor.fault(format!("is not a valid state ({error})")))
    }
}

pub(super) fn config(dtype: &str, modules: &Modules) -> Value {
    json!({
        "quant_method": "bitsandbytes",
        "load_in_4bit": true,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": false,
        "bnb_4bit_compute_dtype": dtype,
        "llm_int8_skip_modules": bitsandbytes_skips(modules),
    })
}

/// Each layer's own state gives the block size.
pub(super) fn read_config(config: &Settings) -> Result<Scheme> {
    config.allow_only("load_in_8bit", &[json!(false)])?;
    if config.raw("bnb_4bit_quant_type").is_none_or(|kind| kind != "nf4") {
        return Err(config.unsupported("bnb_4bit_quant_type", "halfbyte reads only nf4"));
    }
    Ok(Scheme::Blockwise(Blocks::new(Levels::Nf4)))
}

fn state(header: &MatrixHeader, dtype: &str) -> Vec<u8> {
    let (size, (rows, columns)) = (header.scheme.block_len(), header.shape);
    let state =
        json!({"quant_type": "nf4", "blocksize": size, "dtype": dtype, "shape": [rows, columns]});
    state.to_string().into()
}

pub(super) fn entries(header: &MatrixHeader, dtype: &str) -> Vec<Entry> {
    let len = header.shape.0 * header.shape.1;
    vec![
        header.entry("weight", Dtype::U8, &[len.div_ceil(2), 1]),
        header.entry("weight.absmax", Dtype::F32, &[len.div_ceil(header.scheme.block_len())]),
        header.entry("weight.quant_map", Dtype::F32, &[Levels::NF4.len()]),
        header.entry(STATE, Dtype::U8, &[state(header, dtype).len()]),
    ]
}

pub(super) fn split(header: &MatrixHeader, dtype: &str, matrix: &Blockwise) -> Vec<Vec<u8>> {
    let (kind, [_, highs]) = matrix.ends();
    vec![
        swap_nibbles(matrix.codes()),
        rescale(highs, kind, 1.0, FloatType::F32),
        Levels::NF4.map(f32::to_le_bytes).concat(),
        state(header, dtype),
    ]
}

/// The header of the layer with these codes, and its tensors.
pub(super) fn locate(tensors: &Tensors, codes: &Tensor) -> Result<(MatrixHeader, Vec<Tensor>)> {
    let module = codes.module().to_owned();
    let stored_state = sibling(tensors, codes, &format!("{module}.{STATE}"))?;
    let State { blocksize, shape, nested_blocksize, .. } = State::read(stored_state)?;
    check_shape(codes, shape)?;
    if codes.bytes != (shape.0 * shape.1).div_ceil(2) {
        return Err(codes.fault(format!("has {} bytes, but its state says {shape:?}", codes.bytes)));
    }
    let scheme = Scheme::absmax(Levels::Nf4, blocksize.get());
    let header =
        MatrixHeader { module, shape, scheme, end_type: FloatType::F32, has_input_scale: false };
    let mut wanted = Vec::from_iter(entries(&header, "").drain(1..3));
    if let Some(size) = nested_blocksize {
        wanted[0].dtype = Dtype::U8;
        let groups = wanted[0].shape[0].div_ceil(size.get());
        wanted.push(header.entry("weight.nested_absmax", Dtype::F32, &[groups]));
        wanted.push(header.entry("weight.nested_quant_map", Dtype::F32, &[256]));
    }
    let others = wanted.iter().map(|entry| fetch(tensors, codes, entry));
    let mut parts = [Ok(codes.clone())].into_iter().chain(others).collect::<Result<Vec<_>>>()?;
    parts.insert(3, stored_state.clone());
    Ok((header, parts))
}

pub(super) fn read(
    header: &MatrixHeader,
    parts: &[Tensor],
    blocks: Blocks,
) -> Result<halfbyte::Result<Packed>> {
    let levels = parts[2].to_f32()?;
    if levels.iter().zip(Levels::NF4).any(|(stored, level)| (stored - level).abs() > 1e-6) {
        return Err(parts[2].fault("does not hold NF4's levels"));
    }
    let highs = match (State::read(&parts[3])?, &parts[4..]) {
        (State { nested_blocksize: Some(size), nested_offset, .. }, [scales, map]) => {
            let codes = parts[1].read_all()?;
            let scales = scales.to_f32()?;
            let map = map.to_f32()?;
            let groups = codes.chunks(size.get()).zip(scales);
            let each =
                groups.flat_map(|(codes, scale)| codes.iter().map(move |&code| (code, scale)));
            each.map(|(code, scale)| map[usize::from(code)] * scale + nested_offset).collect()
        }
        _ => Some(parts[1].to_f32()?)
            .filter(|highs| highs.iter().all(|&high| high >= 0.0))
            .ok_or_else(|| parts[1].fault("holds negative magnitudes"))?,
    };
    let ends = [vec![], highs.into_iter().flat_map(f32::to_le_bytes).collect()];
    let codes = swap_nibbles(&parts[0].read_all()?);
    let matrix = Blockwise::from_parts(blocks, header.shape, codes, FloatType::F32, ends);
    Ok(matrix.map(Packed::Blockwise))
}

fn swap_nibbles(codes: &[u8]) -> Vec<u8> {
    codes.iter().map(|byte| byte.rotate_left(4)).collect()
}

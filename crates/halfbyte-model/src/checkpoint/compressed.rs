//! compressed-tensors: its config, and its symmetric int4.

use super::ignore::ignore_list;
use super::scheme::{dtype_of, rescale};
use super::stored::fetch;
use super::{Entry, Scheme, Sketch, Storage, Stored, Tensor, Tensors};
use crate::settings::Settings;
use crate::{Format, Result};
use halfbyte::format::{BlockSize, Blocks, Blockwise, Levels, Nvfp4, Packed, Range};
use safetensors::Dtype;
use serde_json::{Value, json};

const NVFP4: &str = "nvfp4-pack-quantized";
const INT4: &str = "pack-quantized";
/// A block's end is the magnitude of level −8, and its stored scale is one step.
const STEPS_TO_END: f32 = 8.0;
const CODES_PER_WORD: usize = 8;

fn weights(scheme: Scheme) -> Value {
    match scheme.blocks.map(|blocks| blocks.size) {
        Some(BlockSize::Values(size)) => json!({
            "num_bits": 4, "type": "int", "strategy": "group", "group_size": size, "symmetric": true,
        }),
        _ => json!({
            "num_bits": 4,
            "type": "float",
            "strategy": "tensor_group",
            "group_size": Nvfp4::BLOCK,
            "symmetric": true,
            "scale_dtype": "torch.float8_e4m3fn",
        }),
    }
}

fn inputs() -> Value {
    let mut inputs = weights(Scheme::new(Format::Nvfp4));
    inputs["dynamic"] = json!("local");
    inputs
}

pub(super) fn config(storage: Storage, quantized: &[&str], dense: &[&str]) -> Value {
    let mut group = json!({"targets": ["Linear"], "weights": weights(storage.scheme)});
    if storage.activations {
        group["input_activations"] = inputs();
    }
    json!({
        "quant_method": storage.layout.name(),
        "format": if storage.scheme.blocks.is_some() { INT4 } else { NVFP4 },
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore_list(quantized, dense),
    })
}

/// The scheme, and whether inputs are quantized. Each layer's own scales give int4's block size.
pub(super) fn read_config(config: &Settings) -> Result<(Scheme, bool)> {
    let is_int4 = config.require::<String>("format")? == INT4;
    config.allow_only("format", &[json!(NVFP4), json!(INT4)])?;
    for key in ["sparsity_config", "transform_config"] {
        config.allow_only(key, &[])?;
    }
    let mut scheme =
        Scheme::new(if is_int4 { Format::Blockwise(Levels::Int(4)) } else { Format::Nvfp4 });
    scheme.blocks.iter_mut().for_each(|blocks| blocks.range = Range::Absmax);
    let expect = |section: &Settings, wanted: Value| {
        let mut pairs = wanted.as_object().into_iter().flatten();
        pairs.try_for_each(|(key, value)| match (is_int4, key.as_str()) {
            (true, "group_size") => Ok(()),
            (true, "strategy") => section.allow_only(key, &[json!("group"), json!("channel")]),
            _ => section.allow_only(key, std::slice::from_ref(value)),
        })
    };
    let (groups, mut activations) = (config.section("config_groups")?.unwrap_or_default(), None);
    for name in groups.values.keys() {
        let group = groups.section(name)?.unwrap_or_default();
        group.allow_only("output_activations", &[])?;
        let own = group.section("weights")?.unwrap_or_default();
        expect(&own, weights(scheme))?;
        own.allow_only("actorder", &[json!(false), json!("weight"), json!("static")])?;
        let given = group.section("input_activations")?;
        match &given {
            Some(given) if !is_int4 => expect(given, inputs())?,
            _ => group.allow_only("input_activations", &[])?,
        }
        if *activations.get_or_insert(given.is_some()) != given.is_some() {
            return Err(group.unsupported("input_activations", "halfbyte needs all groups alike"));
        }
    }
    Ok((scheme, activations.unwrap_or(false)))
}

pub(super) fn entries(storage: Storage, layer: &Sketch) -> Vec<Entry> {
    let (rows, columns) = layer.shape;
    let blocks = columns / storage.layout.width_multiple(storage.scheme);
    vec![
        layer.entry("weight_packed", Dtype::I32, &[rows, columns / CODES_PER_WORD]),
        layer.entry("weight_scale", dtype_of(layer.end_type), &[rows, blocks]),
        layer.entry("weight_shape", Dtype::I64, &[2]),
    ]
}

/// An int4 layer's shape. It also sets the block size.
pub(super) fn shape(
    storage: &mut Storage,
    tensors: &Tensors,
    codes: &Tensor,
) -> Result<(usize, usize)> {
    let name = |leaf: &str| format!("{}.{leaf}", codes.module());
    let entry = Entry { name: name("weight_shape"), dtype: Dtype::I64, shape: vec![2] };
    let sides = fetch(tensors, codes, &entry)?.read::<u64>(0..2)?;
    let [rows, columns] = [0, 1].map(|side| usize::try_from(sides[side]).unwrap_or(usize::MAX));
    let count = tensors.get(&name("weight_scale")).and_then(|scales| scales.shape.last().copied());
    let size = columns / count.unwrap_or(1).max(1);
    if size == 0 || !columns.is_multiple_of(size) || !columns.is_multiple_of(CODES_PER_WORD) {
        return Err(
            codes.fault(format!("has {columns} columns, which are not whole words and groups"))
        );
    }
    storage.scheme.blocks.iter_mut().for_each(|blocks| blocks.size = BlockSize::Values(size));
    Ok((rows, columns))
}

pub(super) fn split(matrix: &Blockwise) -> Vec<Vec<u8>> {
    let ((rows, columns), (kind, [_, highs])) = (matrix.shape(), matrix.ends());
    let sides = [rows, columns].map(|side| (side as u64).to_le_bytes()).concat();
    vec![matrix.codes().into(), rescale(highs, kind, STEPS_TO_END.recip(), kind), sides]
}

pub(super) fn read(layer: &Stored, blocks: Blocks) -> Result<halfbyte::Result<Packed>> {
    let (kind, codes) = (layer.sketch.end_type, layer.parts[0].read_all()?);
    let highs = rescale(&layer.parts[1].read_all()?, kind, STEPS_TO_END, kind);
    let matrix = Blockwise::from_parts(blocks, layer.sketch.shape, codes, kind, [vec![], highs]);
    Ok(matrix.map(Packed::Blockwise))
}

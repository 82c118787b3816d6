//! compressed-tensors: its config, and its symmetric int4.

use super::header::{fetch, rescale};
use super::ignore::{Modules, ignore_list, portable_pattern};
use super::{Entry, InputScales, MatrixHeader, Tensor, Tensors};
use crate::scheme::dtype_of;
use crate::settings::Settings;
use crate::{Result, Scheme};
use halfbyte::format::{Blocks, Blockwise, Levels, Packed};
use safetensors::Dtype;
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;

const NVFP4: &str = "nvfp4-pack-quantized";
const MXFP4: &str = "mxfp4-pack-quantized";
const INT4: &str = "pack-quantized";
const MIXED: &str = "mixed-precision";
/// A block's end is the magnitude of level −8, and its stored scale is one step.
const STEPS_TO_END: f32 = 8.0;
const CODES_PER_WORD: usize = 8;

/// Each layer's own scales give the block size.
fn any_int4() -> Scheme {
    Scheme::absmax(Levels::Int(4), 64)
}

/// The library's name for a scheme that the layout holds, and its description of the weights.
fn describe(scheme: Scheme) -> (&'static str, Value) {
    let size = scheme.block_len();
    let weights = |kind: &str, strategy: &str| json!({"num_bits": 4, "type": kind, "strategy": strategy, "group_size": size, "symmetric": true});
    let floats = |strategy: &str, scale_type: &str| {
        let mut weights = weights("float", strategy);
        weights["scale_dtype"] = json!(scale_type);
        weights
    };
    match scheme {
        Scheme::Nvfp4 => (NVFP4, floats("tensor_group", "torch.float8_e4m3fn")),
        Scheme::Mxfp4 => (MXFP4, floats("group", "torch.uint8")),
        Scheme::Blockwise(_) => (INT4, weights("int", "group")),
        Scheme::Q8_0 | Scheme::Q4_0 | Scheme::Ggml(_) => {
            unreachable!("the layout does not hold llama.cpp's formats")
        }
    }
}

fn inputs() -> Value {
    let (_, mut inputs) = describe(Scheme::Nvfp4);
    inputs["dynamic"] = json!("local");
    inputs
}

pub(super) fn config(headers: &[MatrixHeader], modules: &Modules) -> Value {
    let mut kinds = Vec::<((Scheme, bool), BTreeSet<String>)>::new();
    let aliases = modules.aliases();
    for header in headers {
        let kind = (header.scheme, header.has_input_scale);
        let index = kinds.iter().position(|known| known.0 == kind).unwrap_or_else(|| {
            kinds.push((kind, BTreeSet::new()));
            kinds.len() - 1
        });
        kinds[index].1.insert(target(&header.module));
        kinds[index].1.extend(aliases.get(&header.module).map(|alias| target(alias)));
    }
    let mut groups = Map::new();
    let is_uniform = kinds.len() == 1;
    for (index, ((scheme, has_input_scale), targets)) in kinds.iter().enumerate() {
        let (format, weights) = describe(*scheme);
        let mut group = json!({"targets": ["Linear"], "weights": weights});
        if !is_uniform {
            // Readers differ in whether a name or a class wins, so no group takes a class.
            group["targets"] = json!(targets);
            group["format"] = json!(format);
        }
        if *has_input_scale {
            group["input_activations"] = inputs();
        }
        groups.insert(format!("group_{index}"), group);
    }
    let formats = BTreeSet::from_iter(kinds.iter().map(|((scheme, _), _)| describe(*scheme).0));
    json!({
        "quant_method": "compressed-tensors",
        "format": formats.first().filter(|_| formats.len() == 1).unwrap_or(&MIXED),
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore_list(modules),
    })
}

/// A layer's experts have one format, so one pattern stands for them all.
fn target(module: &str) -> String {
    match module.split_once(".experts.") {
        Some((parent, _)) => portable_pattern(parent) + r"\.experts(\.|$)",
        None => portable_pattern(module) + "$",
    }
}

/// The first group's scheme, which layers have input scales, and whether formats are mixed.
pub(super) fn read_config(config: &Settings) -> Result<(Scheme, InputScales, bool)> {
    let format: String = config.require("format")?;
    config.allow_only("format", &[NVFP4, MXFP4, INT4, MIXED].map(Value::from))?;
    for key in ["sparsity_config", "transform_config"] {
        config.allow_only(key, &[])?;
    }
    let groups = config.section("config_groups")?.unwrap_or_default();
    let mut found = Vec::new();
    for name in groups.values.keys() {
        let group = groups.section(name)?.unwrap_or_default();
        let scheme = match format.as_str() {
            MIXED => {
                group.allow_only("format", &[NVFP4, MXFP4, INT4].map(Value::from))?;
                scheme_named(&group.require::<String>("format")?)
            }
            name => scheme_named(name),
        };
        found.push((scheme, read_group(&group, scheme)?));
    }
    let nvfp4 = || found.iter().filter(|group| group.0 == Scheme::Nvfp4).map(|group| group.1);
    let input_scales = match (nvfp4().any(|has| has), nvfp4().all(|has| has)) {
        (false, _) => InputScales::None,
        (true, false) => InputScales::Some,
        (true, true) => InputScales::All,
    };
    let first = found.first().map_or(scheme_named(&format), |group| group.0);
    Ok((first, input_scales, format == MIXED))
}

fn scheme_named(format: &str) -> Scheme {
    match format {
        MXFP4 => Scheme::Mxfp4,
        INT4 => any_int4(),
        _ => Scheme::Nvfp4,
    }
}

/// Checks a group against its scheme, and returns whether its inputs are quantized.
fn read_group(group: &Settings, scheme: Scheme) -> Result<bool> {
    let is_int4 = matches!(scheme, Scheme::Blockwise(_));
    let expect = |section: &Settings, wanted: Value| {
        let mut pairs = wanted.as_object().into_iter().flatten();
        pairs.try_for_each(|(key, value)| match (is_int4, key.as_str()) {
            (true, "group_size") => Ok(()),
            (true, "strategy") => section.allow_only(key, &[json!("group"), json!("channel")]),
            _ => section.allow_only(key, std::slice::from_ref(value)),
        })
    };
    group.allow_only("output_activations", &[])?;
    let weights = group.section("weights")?.unwrap_or_default();
    expect(&weights, describe(scheme).1)?;
    weights.allow_only("actorder", &[json!(false), json!("weight"), json!("static")])?;
    match group.section("input_activations")? {
        Some(given) if scheme == Scheme::Nvfp4 => expect(&given, inputs()).map(|()| true),
        _ => group.allow_only("input_activations", &[]).map(|()| false),
    }
}

/// A layer's scheme in a mix, which the types of its tensors tell.
pub(super) fn scheme_of(codes: &Tensor, scales: Option<&Tensor>) -> Scheme {
    match (codes.dtype, scales.map(|scales| scales.dtype)) {
        (Dtype::I32, _) => any_int4(),
        (_, Some(Dtype::U8)) => Scheme::Mxfp4,
        _ => Scheme::Nvfp4,
    }
}

pub(super) fn int4_entries(header: &MatrixHeader) -> Vec<Entry> {
    let (rows, columns) = header.shape;
    let blocks = columns / header.scheme.block_len();
    vec![
        header.entry("weight_packed", Dtype::I32, &[rows, columns / CODES_PER_WORD]),
        header.entry("weight_scale", dtype_of(header.end_type), &[rows, blocks]),
        header.entry("weight_shape", Dtype::I64, &[2]),
    ]
}

/// An int4 layer's scheme, with its block size, and its shape.
pub(super) fn locate_int4(tensors: &Tensors, codes: &Tensor) -> Result<(Scheme, (usize, usize))> {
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
    Ok((Scheme::absmax(Levels::Int(4), size), (rows, columns)))
}

pub(super) fn split_int4(matrix: &Blockwise) -> Vec<Vec<u8>> {
    let ((rows, columns), (kind, [_, highs])) = (matrix.shape(), matrix.ends());
    let sides = [rows, columns].map(|side| (side as u64).to_le_bytes()).concat();
    vec![matrix.codes().into(), rescale(highs, kind, STEPS_TO_END.recip(), kind), sides]
}

pub(super) fn read_int4(
    header: &MatrixHeader,
    parts: &[Tensor],
    blocks: Blocks,
) -> Result<halfbyte::Result<Packed>> {
    let kind = header.end_type;
    let codes = parts[0].read_all()?;
    let highs = rescale(&parts[1].read_all()?, kind, STEPS_TO_END, kind);
    let matrix = Blockwise::from_parts(blocks, header.shape, codes, kind, [vec![], highs]);
    Ok(matrix.map(Packed::Blockwise))
}

//! Faults that lie between tensors, or between them and the config.

use super::shapes;
use crate::checkpoint::{
    Checkpoint, Exclusions, SIDE_FILE, Storage, Stored, Tensor, adopt_side_file,
    unequal_fused_scales,
};
use crate::decoder::check_consistency;
use crate::observer::summarize;
use crate::quantize::names::{
    Role, has_linear_name, is_foreign, is_quantized_part, is_transposed, role,
};
use crate::settings::Settings;
use crate::{Error, Layout, Result, Source};
use serde_json::Value;
use std::collections::BTreeMap;

/// The fault that an error reports, unless it is not the checkpoint's.
pub(super) fn describe(error: Error) -> Result<String> {
    match error {
        Error::Malformed { problem, .. } => Ok(problem),
        other => Err(other),
    }
}

/// `is_whole` says that every quantized layer is among `layers`.
pub(super) fn against_config(
    source: &Source,
    checkpoint: &Checkpoint,
    storage: Option<Storage>,
    layers: &[Stored],
    others: &[Tensor],
    is_whole: bool,
) -> Result<Vec<String>> {
    let strays = others.iter().filter(|tensor| is_quantized_part(&tensor.name));
    let mut faults = Vec::from_iter(strays.map(|tensor| {
        format!(
            "`{}` belongs to no layer that is quantized as the config says; export the model again",
            tensor.name
        )
    }));
    if is_whole && faults.is_empty() {
        match check_consistency(&source.config, checkpoint, storage) {
            Ok(true) => {}
            Ok(false) => {
                source.observer.notice("only the usual shapes of this architecture are checked");
                faults.extend(shapes::disagreements(&source.config, layers, others));
            }
            Err(error) => faults.push(describe(error)?),
        }
    }
    let foreign =
        others.iter().filter(|tensor| is_foreign(tensor) && !is_quantized_part(&tensor.name));
    let remark =
        |tensor: &Tensor| (tensor.name.clone(), "halfbyte does not decode this form".into());
    summarize(&*source.observer, "not checking ", foreign.map(remark));
    let Some(storage) = storage else { return Ok(faults) };
    if is_whole && layers.is_empty() {
        faults.push("no layer is quantized; remove `quantization_config` from config.json".into());
    }
    match Exclusions::read(storage.layout, &source.config) {
        Ok(Some(list)) => {
            faults.extend(against_list(source, storage.layout, &list, layers, others))
        }
        Ok(None) => {}
        Err(error) => faults.push(describe(error)?),
    }
    let config = source.config.section("quantization_config")?.unwrap_or_default();
    let status = config.raw("quantization_status");
    if storage.layout == Layout::CompressedTensors && status.is_none_or(|own| own != "compressed") {
        faults.push(
            "transformers will not decode the weights; set `quantization_status` to \"compressed\""
                .into(),
        );
    }
    match storage.layout {
        Layout::CompressedTensors => faults.extend(unexpected_groups(&config, layers)),
        Layout::ModelOpt => faults.extend(side_file_fault(source, &config)?),
        _ => {}
    }
    if storage.layout.fuses() {
        let unequal = unequal_fused_scales(layers.iter()).into_iter();
        faults.extend(
            unequal
                .chain(half_quantized(layers, others))
                .map(|fault| fault + "; quantize them together"),
        );
    }
    Ok(faults)
}

fn against_list(
    source: &Source,
    layout: Layout,
    list: &Exclusions,
    layers: &[Stored],
    others: &[Tensor],
) -> Vec<String> {
    let quantized = Vec::from_iter(layers.iter().map(|layer| layer.sketch.module.as_str()));
    let is_linear = |module: &&str| match role(module) {
        Role::Linear { .. } => {
            layout == Layout::Bitsandbytes || !is_transposed(&source.config.values, module)
        }
        Role::Unknown => has_linear_name(module),
        _ => *module == "lm_head",
    };
    let mut dense = Vec::from_iter(
        others.iter().filter(|one| one.is_matrix()).map(Tensor::module).filter(is_linear),
    );
    // A tied head is not stored, but compressed-tensors still looks for it.
    let is_causal =
        source.config.raw("architectures").is_some_and(|own| own.to_string().contains("CausalLM"));
    if layout == Layout::CompressedTensors
        && is_causal
        && !dense.iter().chain(&quantized).any(|one| *one == "lm_head")
    {
        dense.push("lm_head");
    }
    let missing = dense.into_iter().filter(|module| list.expects_quantized(module));
    let missing = missing.map(|module| {
        format!("{module} is not quantized, but the config's ignore list lacks it; add it")
    });
    let extra = quantized.into_iter().filter(|module| !list.expects_quantized(module));
    let extra = extra.map(|module| {
        format!("{module} is quantized, but the config's ignore list or targets leave it out; correct them")
    });
    missing.chain(extra).collect()
}

fn half_quantized(layers: &[Stored], others: &[Tensor]) -> Vec<String> {
    let group_of = |module: &str| match role(module) {
        Role::Linear { group } => Some(group),
        _ => None,
    };
    let modules = layers.iter().map(|layer| layer.sketch.module.as_str());
    let quantized: BTreeMap<_, _> = modules.filter_map(|own| Some((group_of(own)?, own))).collect();
    let fault = |tensor: &Tensor| {
        let (dense, other) = (tensor.module(), quantized.get(&group_of(tensor.module())?)?);
        Some(format!("engines fuse {dense} with {other}, but only the second is quantized"))
    };
    others.iter().filter(|tensor| tensor.is_matrix()).filter_map(fault).collect()
}

/// Other readers size int4's scales by the config, where ours goes by the scales.
fn unexpected_groups(config: &Settings, layers: &[Stored]) -> Vec<String> {
    let groups = config.raw("config_groups").and_then(Value::as_object).into_iter().flatten();
    let declared = Vec::from_iter(groups.map(|(_, group)| group["weights"]["group_size"].as_u64()));
    let fault = |layer: &Stored| {
        let (module, columns) = (&layer.sketch.module, layer.sketch.shape.1 as u64);
        let own = layer.storage.scheme.blocks?.block_len(usize::MAX) as u64;
        let fits = declared.iter().any(|size| size.unwrap_or(columns) == own);
        (!fits).then(|| {
            format!("{module} has groups of {own}, unlike `group_size`; correct the config")
        })
    };
    layers.iter().filter_map(fault).collect()
}

/// Engines differ in which of ModelOpt's two configs they read.
fn side_file_fault(source: &Source, config: &Settings) -> Result<Option<String>> {
    let Some(file) = source.settings(SIDE_FILE)? else { return Ok(None) };
    let (theirs, ours) = (&adopt_side_file(&file)?["quant_algo"], config.raw("quant_algo"));
    Ok(ours.filter(|&ours| ours != theirs).map(|ours| {
        format!("{SIDE_FILE} says {theirs}, but config.json says {ours}; make them agree")
    }))
}

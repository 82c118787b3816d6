//! Faults that lie between tensors, or between them and the config.

use super::shapes;
use crate::architecture::guess::{has_linear_name, is_quantized_part};
use crate::architecture::{Role, Weight};
use crate::checkpoint::{Exclusions, Inventory, Modules, Tensor};
use crate::files::{SIDE_FILE, adopt_side_file};
use crate::observer::summarize;
use crate::settings::Settings;
use crate::{Error, Layout, Result, Scheme, Source};
use serde_json::Value;
use std::collections::BTreeMap;

/// The fault that an error reports, unless it is not the checkpoint's.
pub(super) fn describe(error: Error) -> Result<String> {
    match error {
        Error::Malformed { problem, .. } => Ok(problem),
        other => Err(other),
    }
}

/// `is_whole` says that the inventory has every quantized layer.
pub(super) fn against_config(
    source: &Source,
    inventory: &Inventory,
    disagreement: Option<Error>,
    is_whole: bool,
) -> Result<Vec<String>> {
    let tensors = || inventory.dense().map(|(_, tensor)| tensor);
    let strays = tensors().filter(|tensor| is_quantized_part(&tensor.name));
    let mut faults = Vec::from_iter(strays.map(|tensor| {
        format!(
            "`{}` belongs to no layer that is quantized as the config says; export the model again",
            tensor.name
        )
    }));
    if is_whole && faults.is_empty() && inventory.spec.is_none() {
        // These name the config's key, where the spec's disagreement names only a tensor.
        faults = shapes::disagreements(&source.config, inventory);
        match disagreement {
            Some(error) if faults.is_empty() => faults.push(describe(error)?),
            Some(_) => {}
            None => {
                source.observer.notice("only the usual shapes of this architecture are checked")
            }
        }
    }
    let foreign =
        tensors().filter(|tensor| tensor.is_foreign() && !is_quantized_part(&tensor.name));
    let remark =
        |tensor: &Tensor| (tensor.name.clone(), "halfbyte does not decode this form".into());
    summarize(&*source.observer, "not checking ", foreign.map(remark));
    let Some(storage) = inventory.storage else { return Ok(faults) };
    if is_whole && inventory.packed().next().is_none() {
        faults.push("no layer is quantized; remove `quantization_config` from config.json".into());
    }
    match Exclusions::read(storage.layout, &source.config) {
        Ok(Some(list)) => faults.extend(against_list(source, storage.layout, &list, inventory)),
        Ok(None) => {}
        Err(error) => faults.push(describe(error)?),
    }
    let config = source.config.section("quantization_config")?.unwrap_or_default();
    let status = config.raw("quantization_status");
    if storage.layout == Layout::CompressedTensors
        && status.is_none_or(|status| status != "compressed")
    {
        faults.push(
            "transformers will not decode the weights; set `quantization_status` to \"compressed\""
                .into(),
        );
    }
    match storage.layout {
        Layout::CompressedTensors => faults.extend(unexpected_groups(&config, inventory)),
        Layout::ModelOpt => faults.extend(side_file_fault(source, &config)?),
        _ => {}
    }
    if storage.layout.fuses() {
        let unshared =
            inventory.unequal_fused_scales().into_iter().chain(half_quantized(inventory));
        faults.extend(unshared.map(|fault| fault + "; quantize them together"));
        let regrouped = inventory.packed().filter(|(weight, _)| weight.is_regrouped);
        faults.extend(regrouped.map(|(weight, _)| {
            format!("vLLM loads {} only unquantized; quantize the model again", weight.stem)
        }));
    }
    Ok(faults)
}

/// The unquantized weights that a reader may take for Linear layers.
fn dense_matrices(inventory: &Inventory) -> impl Iterator<Item = &Weight> {
    inventory.dense().map(|(weight, _)| weight).filter(|weight| weight.is_module_matrix())
}

fn against_list(
    source: &Source,
    layout: Layout,
    list: &Exclusions,
    inventory: &Inventory,
) -> Vec<String> {
    let quantized =
        Vec::from_iter(inventory.packed().map(|(_, matrix)| matrix.header.module.as_str()));
    let is_linear = |weight: &&Weight| match weight.role {
        Role::Linear | Role::Spared(_) => layout == Layout::Bitsandbytes || !weight.is_conv1d(),
        Role::Unknown => has_linear_name(&weight.stem),
        _ => weight.stem == "lm_head",
    };
    let mut dense =
        Vec::from_iter(dense_matrices(inventory).filter(is_linear).map(|weight| &*weight.stem));
    // A tied head is not stored, but compressed-tensors still looks for it.
    let is_causal = source
        .config
        .raw("architectures")
        .is_some_and(|classes| classes.to_string().contains("CausalLM"));
    let has_head = dense.iter().chain(&quantized).any(|module| *module == "lm_head");
    if layout == Layout::CompressedTensors && is_causal && !has_head {
        dense.push("lm_head");
    }
    let aliases = if layout.fuses() { vllm_aliases(&quantized, &dense) } else { vec![] };
    let aliases = aliases.into_iter().filter(|alias| list.expects_quantized(alias));
    let aliases = aliases.map(|alias| {
        format!("vLLM builds an unquantized layer as {alias}, but the config's ignore list lacks that name; add it")
    });
    let missing = dense.into_iter().filter(|module| list.expects_quantized(module));
    let missing = missing.map(|module| {
        format!("{module} is not quantized, but the config's ignore list lacks it; add it")
    });
    let extra = quantized.into_iter().filter(|module| !list.expects_quantized(module));
    let extra = extra.map(|module| {
        format!("{module} is quantized, but the config's ignore list or targets leave it out; correct them")
    });
    missing.chain(extra).chain(aliases).collect()
}

/// The other names under which vLLM looks for unquantized layers in the ignore list.
fn vllm_aliases(quantized: &[&str], dense: &[&str]) -> Vec<String> {
    let [quantized, dense] =
        [quantized, dense].map(|names| Vec::from_iter(names.iter().map(|&name| name.to_owned())));
    Modules { quantized, dense, ..Modules::default() }.dense_aliases()
}

fn half_quantized(inventory: &Inventory) -> Vec<String> {
    let quantized =
        BTreeMap::from_iter(inventory.packed().map(|(weight, _)| (&weight.group, &weight.stem)));
    let fault = |weight: &Weight| {
        let dense = &weight.stem;
        let other = quantized.get(&weight.group)?;
        Some(format!("engines fuse {dense} with {other}, but only the second is quantized"))
    };
    dense_matrices(inventory).filter_map(fault).collect()
}

/// Other readers size int4's scales by the config, where ours goes by the scales.
fn unexpected_groups(config: &Settings, inventory: &Inventory) -> Vec<String> {
    let groups = config.raw("config_groups").and_then(Value::as_object).into_iter().flatten();
    let declared = Vec::from_iter(groups.map(|(_, group)| group["weights"]["group_size"].as_u64()));
    let headers = inventory.packed().map(|(_, matrix)| &matrix.header);
    let integers = headers.filter(|header| matches!(header.scheme, Scheme::Blockwise(_)));
    let faults = integers.filter_map(|header| {
        let module = &header.module;
        let columns = header.shape.1 as u64;
        let block = header.scheme.block_len() as u64;
        let fits = declared.iter().any(|size| size.unwrap_or(columns) == block);
        (!fits).then(|| {
            format!("{module} has groups of {block}, unlike `group_size`; correct the config")
        })
    });
    faults.collect()
}

/// Engines differ in which of ModelOpt's two configs they read.
fn side_file_fault(source: &Source, config: &Settings) -> Result<Option<String>> {
    let Some(file) = source.settings(SIDE_FILE)? else { return Ok(None) };
    let theirs = &adopt_side_file(&file)?["quant_algo"];
    let ours = config.raw("quant_algo");
    Ok(ours.filter(|&ours| ours != theirs).map(|ours| {
        format!("{SIDE_FILE} says {theirs}, but config.json says {ours}; make them agree")
    }))
}

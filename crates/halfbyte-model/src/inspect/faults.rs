//! Faults that lie between tensors, or between them and the config.

use crate::checkpoint::{Checkpoint, Exclusions, Storage, Stored, Tensor, unequal_fused_scales};
use crate::decoder::{Family, check_consistency};
use crate::quantize::names::{Role, is_quantized_part, is_transposed, role};
use crate::{Error, Layout, Result, Source};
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
    let has_usual_head = layers.iter().all(|layer| role(&layer.sketch.module) != Role::Head);
    if is_whole && faults.is_empty() && has_usual_head {
        faults.extend(
            check_consistency(&source.config, checkpoint, storage)
                .err()
                .map(describe)
                .transpose()?,
        );
    }
    if Family::from_config(&source.config).is_err() {
        faults.extend(unexpected_widths(source, layers, others));
    }
    let Some(storage) = storage else { return Ok(faults) };
    if is_whole && layers.is_empty() {
        faults.push("no layer is quantized; remove `quantization_config` from config.json".into());
    }
    if let Some(list) = Exclusions::read(storage.layout, &source.config)? {
        faults.extend(against_list(source, storage.layout, &list, layers, others));
    }
    let config = source.config.section("quantization_config")?.unwrap_or_default();
    let status = config.raw("quantization_status");
    if storage.layout == Layout::CompressedTensors && status.is_none_or(|own| own != "compressed") {
        faults.push(
            "transformers will not decode the weights; set `quantization_status` to \"compressed\""
                .into(),
        );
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
    let extra = quantized.into_iter().filter(|module| list.ignores(module));
    let extra = extra.map(|module| {
        format!("{module} is quantized, but the config's ignore list matches it; remove it")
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

/// In architectures that the decoder does not know, the usual projections still read or write the
/// residual stream.
fn unexpected_widths(source: &Source, layers: &[Stored], others: &[Tensor]) -> Vec<String> {
    const READERS: &[&str] = &[
        "q_proj",
        "k_proj",
        "v_proj",
        "qkv_proj",
        "gate_proj",
        "up_proj",
        "gate_up_proj",
        "w1",
        "w3",
    ];
    const WRITERS: &[&str] = &["o_proj", "down_proj", "w2"];
    let Some(hidden) = source.config.raw("hidden_size").and_then(|size| size.as_u64()) else {
        return vec![];
    };
    let dense = others
        .iter()
        .filter(|one| one.is_matrix())
        .map(|one| (one.module(), (one.shape[0], one.shape[1])));
    let all =
        layers.iter().map(|layer| (layer.sketch.module.as_str(), layer.sketch.shape)).chain(dense);
    let fault = |(module, shape): (&str, (usize, usize))| {
        let leaf = module.strip_prefix("model.layers.")?.rsplit('.').next()?;
        let width = READERS
            .contains(&leaf)
            .then_some(shape.1)
            .or(WRITERS.contains(&leaf).then_some(shape.0))?;
        (width as u64 != hidden).then(|| {
            format!(
                "{module} has shape {shape:?}, but `hidden_size` is {hidden}; correct the config"
            )
        })
    };
    all.filter_map(fault).collect()
}

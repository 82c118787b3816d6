//! Checks shapes against the config where the decoder's exact inventory does not apply. It relies
//! only on the names and keys that most decoders share.

use crate::checkpoint::Inventory;
use crate::settings::Settings;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

const HIDDEN: &[&str] = &["hidden_size"];
const WIDE: &[&str] = &["intermediate_size", "moe_intermediate_size"];
const EXPERTS: &[&str] = &["num_local_experts", "num_experts", "n_routed_experts"];

pub(super) fn disagreements(config: &Settings, inventory: &Inventory) -> Vec<String> {
    let dense = inventory.dense().filter(|(weight, _)| weight.is_module_matrix());
    let dense = dense.map(|(weight, _)| (&*weight.stem, weight.matrix_shape()));
    let matrices = inventory
        .packed()
        .map(|(_, matrix)| (&*matrix.header.module, matrix.header.shape))
        .chain(dense);
    let (mut faults, mut numbers) = (Vec::new(), BTreeMap::<_, BTreeSet<u64>>::new());
    for (module, (rows, columns)) in matrices {
        for (keys, size) in keys_of(module).into_iter().zip([rows, columns]) {
            let given =
                Vec::from_iter(keys.iter().filter_map(|key| Some((key, number(config, key)?))));
            if let Some((key, wanted)) =
                given.first().filter(|_| given.iter().all(|setting| setting.1 != size as u64))
            {
                faults.push(format!("{module} is {rows} × {columns}, but `{key}` is {wanted}"));
            }
        }
        let parts = Vec::from_iter(module.split('.'));
        for end in (1..parts.len()).filter(|_| module.starts_with("model.layers.")) {
            if let (Ok(index), "layers" | "experts") = (parts[end].parse(), parts[end - 1]) {
                numbers.entry(parts[..end].join(".")).or_default().insert(index);
            }
        }
    }
    for (list, present) in numbers {
        let (keys, is_layers) = match list.ends_with("layers") {
            true => (&["num_hidden_layers"][..], true),
            false => (EXPERTS, false),
        };
        let Some((key, count)) = keys.iter().find_map(|key| Some((key, number(config, key)?)))
        else {
            continue;
        };
        // Some models keep further layers for speculative decoding.
        let surplus =
            if is_layers { number(config, "num_nextn_predict_layers").unwrap_or(0) } else { 0 };
        let is_short = (present.range(..count).count() as u64) < count;
        if is_short || present.last().is_some_and(|&last| last >= count.saturating_add(surplus)) {
            faults.push(format!("{list} has {} members, but `{key}` is {count}", present.len()));
        }
    }
    faults.into_iter().map(|fault| fault + "; correct the config").collect()
}

fn number(config: &Settings, key: &str) -> Option<u64> {
    config.raw(key).and_then(Value::as_u64)
}

/// The keys of which one gives a module's outputs, and those for its inputs.
fn keys_of(module: &str) -> [&'static [&'static str]; 2] {
    // Dense and shared feed-forward layers have too many ways of naming their width.
    let wide = if module.contains(".experts.") { WIDE } else { &[] };
    match module.rsplit('.').next().filter(|_| module.starts_with("model.layers.")) {
        Some("q_proj" | "k_proj" | "v_proj" | "qkv_proj" | "gate_up_proj") => [&[], HIDDEN],
        Some("gate_proj" | "up_proj" | "w1" | "w3") => [wide, HIDDEN],
        Some("down_proj" | "w2") => [HIDDEN, wide],
        Some("o_proj") => [HIDDEN, &[]],
        _ if ["model.embed_tokens", "lm_head"].contains(&module) => [&["vocab_size"], &[]],
        _ => [&[], &[]],
    }
}

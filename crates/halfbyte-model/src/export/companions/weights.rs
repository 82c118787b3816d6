//! Tells the source's weights, in whatever format, from the tensors that go with them.

use super::known;
use crate::checkpoint::{INDEX_FILE, SINGLE_FILE};
use crate::files::{CONFIG, SIDE_FILE, extension, holds_tensors, is_for_another_runtime};
use crate::listing::Listing;
use crate::{Result, Source};
use std::collections::{BTreeMap, BTreeSet};

/// How the names of a whole model's weights and of its optimizer's state start.
const USUAL_STEMS: [&str; 6] =
    ["model", "pytorch_model", "consolidated", "openvino_model", "ggml", "optimizer"];
/// Under other names, a folder's tensors are taken for a copy from this share of the model on.
const COPY_SHARE: f64 = 0.1;

const OTHER_WEIGHTS: &str = "other weights than those that were read";
const OTHER_CHECKPOINT: &str = "another checkpoint of the model";

/// Moves weights to the listing's skipped files, and drops those that the output replaces.
pub(super) fn remove(source: &Source, listing: &mut Listing, weight_bytes: u64) -> Result<()> {
    let replaced = replaced(source, listing)?;
    listing.files.retain(|name, _| !replaced.contains(name));

    let mut parts = known::module_folders(source)?;
    for folder in folders_with_a_model(listing) {
        let config = known::json(source, &format!("{folder}{CONFIG}"))?;
        match config.get("architectures") {
            _ if parts.contains(&folder) || is_numbered(&folder) => parts.push(folder),
            None => {}
            classes if classes != source.config.raw("architectures") => parts.push(folder),
            Some(_) => {
                listing.files.retain(|name, _| !name.starts_with(&folder));
                listing.skipped.insert(folder, OTHER_CHECKPOINT.into());
            }
        }
    }

    let is_needed = |name: &str| {
        let is_in_part = parts.iter().any(|folder| name.starts_with(folder));
        (is_in_part || name.starts_with("adapter_model.")) && !is_for_another_runtime(name)
    };
    let candidates =
        listing.files.iter().filter(|(name, _)| holds_tensors(name) && !is_needed(name));
    let (mut copies, others): (Vec<_>, Vec<_>) = candidates.partition(|(name, _)| is_copy(name));
    let mut totals = BTreeMap::<_, f64>::new();
    for &(name, &size) in &others {
        *totals.entry(split(name).0).or_default() += size as f64;
    }
    let is_large = |name: &str| totals[split(name).0] >= COPY_SHARE * weight_bytes as f64;
    copies.extend(others.iter().filter(|(name, _)| is_large(name)));
    for name in Vec::from_iter(copies.into_iter().map(|(name, _)| name.clone())) {
        listing.files.remove(&name);
        listing.skipped.insert(name, OTHER_WEIGHTS.into());
    }
    Ok(())
}

/// The files of which the output has its own.
fn replaced(source: &Source, listing: &Listing) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::from([CONFIG, SIDE_FILE, INDEX_FILE].map(String::from));
    if let Some(named) = source.weights.as_ref().and_then(|path| path.file_name()) {
        names.insert(named.to_string_lossy().into());
    } else if let Some(named) = source.config.get("transformers_weights")? {
        names.insert(named);
    } else if listing.files.contains_key(SINGLE_FILE) {
        names.insert(SINGLE_FILE.into());
    } else {
        let index = known::json(source, INDEX_FILE)?;
        let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        names.extend(shards.filter_map(|shard| Some(shard.as_str()?.to_owned())));
    }
    Ok(names)
}

/// The subfolders that hold a config beside tensors for PyTorch.
fn folders_with_a_model(listing: &Listing) -> BTreeSet<String> {
    let names = listing.files.keys();
    let tensors = names.filter(|name| holds_tensors(name) && !is_for_another_runtime(name));
    let folders = tensors.map(|name| split(name).0).filter(|folder| !folder.is_empty());
    let has_config = |folder: &&str| listing.files.contains_key(&format!("{folder}{CONFIG}"));
    folders.filter(has_config).map(String::from).collect()
}

/// Whether a folder is named as sentence-transformers names its modules, like `2_Dense`.
fn is_numbered(folder: &str) -> bool {
    folder.split_once('_').is_some_and(|(number, _)| number.parse::<u32>().is_ok())
}

/// Whether its name alone shows that a file of tensors does not belong in the output.
fn is_copy(name: &str) -> bool {
    let (folder, own_name) = split(name);
    // Engines load every safetensors file beside the config as part of the model.
    let would_be_loaded = folder.is_empty() && extension(name) == "safetensors";
    let has_usual_name = USUAL_STEMS.iter().any(|stem| own_name.starts_with(stem));
    would_be_loaded || has_usual_name || is_for_another_runtime(name)
}

/// The folder, with its final `/`, and the name within it.
fn split(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('/').map_or(0, |slash| slash + 1))
}

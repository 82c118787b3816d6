//! The names of a model's files.

use crate::Result;
use crate::settings::Settings;
use serde_json::{Value, json};
use std::path::{Component, Path};

pub(crate) const CONFIG: &str = "config.json";
/// The config key that names the file of weights, or their index.
pub(crate) const WEIGHTS_KEY: &str = "transformers_weights";
/// Where ModelOpt describes its quantization, beside or instead of the config.
pub(crate) const SIDE_FILE: &str = "hf_quant_config.json";

/// The `quantization_config` of a model that has only [`SIDE_FILE`].
pub(crate) fn adopt_side_file(file: &Settings) -> Result<Value> {
    let section = file.section("quantization")?.unwrap_or_else(|| file.clone());
    Ok(json!({
        "quant_method": "modelopt",
        "quant_algo": section.require::<String>("quant_algo")?,
        "group_size": section.raw("group_size"),
        "ignore": section.raw("exclude_modules"),
    }))
}

/// Whether joining `name` to a folder gives something inside that folder on every system.
pub(crate) fn stays_inside(name: &str) -> bool {
    let plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    plain && !name.is_empty() && !name.contains(['\\', '\0'])
}

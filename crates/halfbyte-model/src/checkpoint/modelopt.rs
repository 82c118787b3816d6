//! The configs of NVIDIA's ModelOpt. Engines differ in which of the two they read.

use super::Scheme;
use crate::settings::Settings;
use crate::{Format, Result};
use halfbyte::format::Nvfp4;
use serde_json::{Value, json};

pub(crate) const SIDE_FILE: &str = "hf_quant_config.json";
const W4A4: &str = "NVFP4";
const WEIGHTS_ONLY: &str = "W4A16_NVFP4";

pub(super) fn config(activations: bool, dense: &[&str]) -> Value {
    let format =
        json!({"dynamic": false, "num_bits": 4, "type": "float", "group_size": Nvfp4::BLOCK});
    let mut group = json!({"targets": ["Linear"], "weights": format});
    if activations {
        group["input_activations"] = format;
    }
    json!({
        "quant_method": "modelopt",
        "quant_algo": if activations { W4A4 } else { WEIGHTS_ONLY },
        "group_size": Nvfp4::BLOCK,
        "ignore": dense,
        "config_groups": {"group_0": group},
        "producer": {"name": "halfbyte", "version": env!("CARGO_PKG_VERSION")},
    })
}

/// [`SIDE_FILE`] for a `quantization_config`.
pub(crate) fn side_file(config: &Value) -> Value {
    json!({
        "producer": config["producer"],
        "quantization": {
            "quant_algo": config["quant_algo"],
            "group_size": config["group_size"],
            "kv_cache_quant_algo": null,
            "exclude_modules": config["ignore"],
        },
    })
}

/// The `quantization_config` of a model that has only [`SIDE_FILE`].
pub(crate) fn adopt_side_file(file: &Settings) -> Result<Value> {
    let own = file.section("quantization")?.unwrap_or_else(|| file.clone());
    Ok(json!({
        "quant_method": "modelopt",
        "quant_algo": own.require::<String>("quant_algo")?,
        "group_size": own.raw("group_size"),
        "ignore": own.raw("exclude_modules"),
    }))
}

/// The scheme, and whether inputs are quantized.
pub(super) fn read_config(config: &Settings) -> Result<(Scheme, bool)> {
    let algorithm: String = config.require("quant_algo")?;
    config.allow_only("quant_algo", &[json!(W4A4), json!(WEIGHTS_ONLY)])?;
    config.allow_only("group_size", &[json!(Nvfp4::BLOCK)])?;
    let groups = config.section("config_groups")?.unwrap_or_default().values;
    let has_inputs = groups.values().any(|group| group["input_activations"].is_object());
    Ok((Scheme::new(Format::Nvfp4), algorithm == W4A4 && (has_inputs || groups.is_empty())))
}

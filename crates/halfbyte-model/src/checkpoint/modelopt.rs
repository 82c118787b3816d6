//! The configs of NVIDIA's ModelOpt. Engines differ in which of the two they read.

use super::header::InputScales;
use crate::settings::Settings;
use crate::{Result, Scheme};
use halfbyte::format::Nvfp4;
use serde_json::{Value, json};

const W4A4: &str = "NVFP4";
const WEIGHTS_ONLY: &str = "W4A16_NVFP4";

pub(super) fn config(activations: bool, dense: &[String]) -> Value {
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

/// ModelOpt's own config file for a `quantization_config`.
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

/// The scheme, and which layers have input scales.
pub(super) fn read_config(config: &Settings) -> Result<(Scheme, InputScales)> {
    let algorithm: String = config.require("quant_algo")?;
    config.allow_only("quant_algo", &[json!(W4A4), json!(WEIGHTS_ONLY)])?;
    config.allow_only("group_size", &[json!(Nvfp4::BLOCK)])?;
    let groups = config.section("config_groups")?.unwrap_or_default().values;
    let has_inputs = groups.values().any(|group| group["input_activations"].is_object());
    let is_w4a4 = algorithm == W4A4 && (has_inputs || groups.is_empty());
    Ok((Scheme::Nvfp4, if is_w4a4 { InputScales::All } else { InputScales::None }))
}

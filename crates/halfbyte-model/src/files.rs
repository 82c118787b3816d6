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

/// Whether a file holds tensors, or is the index of files that do.
pub(crate) fn holds_tensors(name: &str) -> bool {
    const FOR_PYTHON: [&str; 7] = ["bin", "ckpt", "distcp", "npz", "pt", "pth", "safetensors"];
    FOR_PYTHON.contains(&extension(name).as_str()) || is_for_another_runtime(name)
}

/// Whether a file holds a model that was converted for another runtime than PyTorch.
pub(crate) fn is_for_another_runtime(name: &str) -> bool {
    const EXTENSIONS: [&str; 17] = [
        "engine",
        "ggml",
        "gguf",
        "h5",
        "keras",
        "litertlm",
        "llamafile",
        "mlmodel",
        "msgpack",
        "nemo",
        "onnx",
        "onnx_data",
        "ort",
        "ot",
        "pdparams",
        "pte",
        "tflite",
    ];
    // ONNX keeps large weights in `model.onnx.data`, `model.onnx_data_1` and so on.
    let is_onnx_data = name.contains(".onnx.data") || name.contains(".onnx_data");
    is_onnx_data || EXTENSIONS.contains(&extension(name).as_str())
}

/// In lower case. An index has that of its shards.
pub(crate) fn extension(name: &str) -> String {
    let name = name.strip_suffix(".index.json").unwrap_or(name);
    Path::new(name).extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

/// Whether joining `name` to a folder gives something inside that folder on every system.
pub(crate) fn stays_inside(name: &str) -> bool {
    let plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    plain && !name.is_empty() && !name.contains(['\\', '\0'])
}

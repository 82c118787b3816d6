//! Brings a config's `quantization_config` to one form, in which it is there only if it counts.

use crate::settings::Settings;
use crate::{Observer, architecture};
use serde_json::{Map, Value, json};

const KEY: &str = "quantization_config";

/// The methods that transformers or halfbyte implements. transformers skips any other.
const KNOWN_METHODS: [&str; 28] = [
    "aqlm",
    "auto-round",
    "awq",
    "bitnet",
    "bitsandbytes",
    "compressed-tensors",
    "eetq",
    "fbgemm_fp8",
    "fouroversix",
    "fp8",
    "fp_quant",
    "gemma",
    "gguf",
    "gptq",
    "halfbyte",
    "higgs",
    "hqq",
    "metal",
    "modelopt",
    "mxfp4",
    "mxfp8",
    "nvfp4",
    "quanto",
    "quark",
    "sinq",
    "spqr",
    "torchao",
    "vptq",
];

pub(crate) fn normalize(config: &mut Settings, observer: &dyn Observer) {
    let text_config = config.values.get_mut("text_config").and_then(Value::as_object_mut);
    let inner = text_config.and_then(|text_config| text_config.shift_remove(KEY));
    let outer = config.values.shift_remove(KEY);
    let is_filled = |block: &Value| !block.is_null() && *block != json!({});
    let Some(mut block) = outer.filter(is_filled).or(inner.filter(is_filled)) else { return };
    if let Some(block) = block.as_object_mut() {
        // Early bitsandbytes checkpoints name no method.
        if ["load_in_4bit", "load_in_8bit"].iter().any(|&key| block.get(key) == Some(&json!(true)))
        {
            block.insert("quant_method".into(), json!("bitsandbytes"));
        }
        if let Some(why) = why_without_effect(block, config) {
            observer.notice(&format!("ignoring `{KEY}`, as {why}"));
            return;
        }
    }
    config.values.insert(KEY.into(), block);
}

fn why_without_effect(block: &Map<String, Value>, config: &Settings) -> Option<&'static str> {
    let method = block.get("quant_method")?.as_str()?;
    if method == "compressed-tensors" {
        let is_empty = |key| block.get(key).is_none_or(|part| part.is_null() || *part == json!({}));
        let sparsity = block.get("sparsity_config").map(|sparsity| &sparsity["format"]);
        let is_dense = is_empty("sparsity_config") || sparsity == Some(&json!("dense"));
        let is_plain = ["config_groups", "kv_cache_scheme", "transform_config"].map(is_empty);
        return (is_dense && is_plain == [true; 3]).then_some("it compresses nothing");
    }
    // Only in a known family would the tensors of an unknown method be found out.
    let is_checked = architecture::is_known(config) && config.raw("auto_map").is_none();
    (is_checked && !KNOWN_METHODS.contains(&method)).then_some("transformers does for its method")
}

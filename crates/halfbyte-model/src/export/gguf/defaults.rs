//! How a model's own files say that it should be sampled or pooled.

use super::container::Fields;
use crate::architecture::gguf::Field;
use crate::{Error, Result, Source, read_text};
use serde_json::Value;

/// Each key of a GGUF file, and those of `generation_config.json` in order of preference.
const SAMPLING_COUNTS: &[(&str, &[&str])] =
    &[("top_k", &["top_k"]), ("penalty_last_n", &["penalty_last_n"]), ("mirostat", &["mirostat"])];
const SAMPLING_FLOATS: &[(&str, &[&str])] = &[
    ("temp", &["temperature"]),
    ("top_p", &["top_p"]),
    ("min_p", &["min_p"]),
    ("penalty_repeat", &["penalty_repeat", "repetition_penalty"]),
    ("xtc_probability", &["xtc_probability"]),
    ("xtc_threshold", &["xtc_threshold"]),
    ("mirostat_tau", &["mirostat_tau"]),
    ("mirostat_eta", &["mirostat_eta"]),
];
/// llama.cpp's number for a way of pooling, and sentence-transformers' flag and name for it.
const POOLINGS: &[(usize, &str, &str)] = &[
    (1, "pooling_mode_mean_tokens", "mean"),
    (2, "pooling_mode_cls_token", "cls"),
    (3, "pooling_mode_lasttoken", "lasttoken"),
];

pub(super) fn sampling(source: &Source) -> Result<Fields> {
    let config = source.settings("generation_config.json")?.unwrap_or_default();
    let number = |names: &[&str]| {
        let given = names.iter().find(|name| config.raw(name).is_some());
        given.map(|name| config.require::<f64>(name)).transpose()
    };
    let mut entries = Vec::new();
    for &(key, names) in SAMPLING_COUNTS {
        entries.extend(number(names)?.map(|count| (key, Field::I32(count as i32))));
    }
    for &(key, names) in SAMPLING_FLOATS {
        entries.extend(number(names)?.map(|value| (key, Field::F32(value as f32))));
    }
    entries.extend(config.get("sequence")?.map(|samplers| ("sequence", Field::Text(samplers))));
    Ok(entries.into_iter().map(|(key, field)| (format!("general.sampling.{key}"), field)).collect())
}

/// The pooling of an embedding model that sentence-transformers saved.
pub(super) fn pooling(source: &Source) -> Result<Option<Field>> {
    let Some(path) = source.file("modules.json")? else { return Ok(None) };
    let modules: Vec<Value> =
        serde_json::from_str(&read_text(&path)?).map_err(|error| Error::damaged(&path, error))?;
    let pools =
        |module: &&Value| module["type"].as_str().is_some_and(|kind| kind.ends_with("Pooling"));
    let Some(folder) = modules.iter().find(pools).and_then(|module| module["path"].as_str()) else {
        return Ok(None);
    };
    let config = source.settings(&format!("{folder}/config.json"))?.unwrap_or_default();
    let found = POOLINGS.iter().find(|(_, flag, name)| {
        config.raw(flag).is_some_and(|value| value == true)
            || config.raw("pooling_mode").is_some_and(|mode| mode == name)
    });
    if found.is_none() {
        source.observer.notice(&format!(
            "{folder}/config.json names no pooling that llama.cpp has; give llama.cpp --pooling"
        ));
    }
    Ok(found.map(|&(number, ..)| Field::U32(number)))
}

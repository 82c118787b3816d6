//! What a model is called, who made it and from what: the keys that llama.cpp's converter takes
//! from the front matter of the model card, and else from the model's name.

mod name;

use super::container::{Declaration, Fields};
use crate::architecture::gguf::Field;
use crate::export::front_matter;
use crate::{Result, Source};
use name::{ModelName, size_label, title};
use serde_json::Value;
use std::path::Path;

const HUB: &str = "https://huggingface.co/";

/// Each key of a GGUF file, and the card's keys for it in order of preference.
const TEXTS: &[(&str, &[&str])] = &[
    ("name", &["name", "model_name"]),
    ("author", &["author", "model_author", "model_creator"]),
    ("version", &["version", "model_version"]),
    ("organization", &["organization", "model_organization"]),
    ("description", &["description", "model_description"]),
    ("finetune", &["finetune", "model_finetune"]),
    ("basename", &["basename", "model_basename", "model_type"]),
    ("size_label", &["size_label", "model_size_label"]),
    ("license", &["license"]),
    ("license.name", &["license_name"]),
    ("license.link", &["license_link"]),
    ("source.url", &["url", "model_url"]),
    ("source.doi", &["doi", "model_doi"]),
    ("source.uuid", &["uuid", "model_uuid"]),
    ("source.repo_url", &["repo_url", "model_repo_url"]),
];
/// These join the lists under all of their keys.
const LISTS: &[(&str, &[&str])] =
    &[("tags", &["tags", "pipeline_tag"]), ("languages", &["languages", "language"])];
const ORIGINS: &[(&str, &[&str])] = &[
    ("base_model", &["base_model", "base_models", "base_model_sources"]),
    ("dataset", &["datasets", "dataset", "dataset_sources"]),
];
const ORIGIN_KEYS: &[&str] =
    &["name", "author", "version", "organization", "description", "url", "doi", "uuid", "repo_url"];

pub(super) fn fields(source: &Source, tensors: &[Declaration]) -> Result<Fields> {
    let card = front_matter::read(source)?;
    let first_of = |keys: &[&str]| keys.iter().find_map(|&key| card.get(key));
    let mut entries = Vec::new();
    for &(key, names) in TEXTS {
        entries.push((key.to_owned(), texts(first_of(names)).join(",")));
    }
    entries.extend(from_names(source, tensors).into_iter().map(|(key, text)| (key.into(), text)));

    let mut fields = Fields::new();
    for &(key, names) in ORIGINS {
        let Some(origins) = first_of(names).map(members) else { continue };
        fields.push((format!("general.{key}.count"), Field::U32(origins.len())));
        for (index, origin) in origins.iter().enumerate() {
            let described = describe_origin(origin).into_iter();
            entries.extend(described.map(|(leaf, text)| (format!("{key}.{index}.{leaf}"), text)));
        }
    }
    for &(key, names) in LISTS {
        let list = Vec::from_iter(names.iter().flat_map(|&name| texts(card.get(name))));
        fields.extend((!list.is_empty()).then(|| (format!("general.{key}"), Field::Texts(list))));
    }
    // The first text for a key wins.
    entries.retain(|(_, text)| !text.is_empty());
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    entries.dedup_by(|later, first| later.0 == first.0);
    fields.extend(
        entries.into_iter().map(|(key, text)| (format!("general.{key}"), Field::Text(text))),
    );
    Ok(fields)
}

/// A list's members, or a lone value.
fn members(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn texts(value: Option<&Value>) -> Vec<String> {
    let text = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    };
    value.into_iter().flat_map(members).filter_map(text).collect()
}

/// What the model's names say, in order of preference.
fn from_names(source: &Source, tensors: &[Declaration]) -> Vec<(&'static str, String)> {
    let place = if source.weights.is_some() { source.folder() } else { Path::new(source.name()) };
    let place = std::path::absolute(place).unwrap_or_default();
    let own_name = if source.gguf().is_some() { place.file_stem() } else { place.file_name() };
    let own_name = own_name.unwrap_or_default().to_string_lossy();
    // The converter puts spaces for hyphens, but llama.cpp looks for "phi-3" to set up its tokens.
    let mut entries = vec![("name", own_name.to_string())];

    let saved_from = source.config.raw("_name_or_path").and_then(Value::as_str);
    let hub_id = saved_from.filter(|name| name.matches('/').count() <= 1);
    let parameters = tensors.iter().map(|tensor| tensor.shape.iter().product::<usize>()).sum();
    for id in hub_id.into_iter().chain([&*own_name]) {
        let name = ModelName::parse(id, parameters);
        entries.extend([
            ("organization", title(name.owner)),
            ("basename", name.basename),
            ("finetune", name.finetune),
            ("version", name.version),
            ("size_label", name.size_label),
        ]);
    }
    entries.push(("size_label", size_label(tensors)));
    entries
}

/// A base model or a data set, which a card gives as a hub id, an address or a table.
fn describe_origin(origin: &Value) -> Vec<(&'static str, String)> {
    let Some(text) = origin.as_str() else {
        return ORIGIN_KEYS.iter().map(|&key| (key, texts(origin.get(key)).join(","))).collect();
    };
    let is_address = text.contains("://");
    let id = text.strip_prefix(HUB).filter(|id| id.matches('/').count() == 1);
    let Some(id) = id.or((!is_address).then_some(text)) else {
        return vec![("repo_url", text.into())];
    };
    let name = ModelName::parse(id, 0);
    let address = if name.owner.is_empty() { String::new() } else { format!("{HUB}{id}") };
    vec![
        ("name", title(name.whole)),
        ("organization", title(name.owner)),
        ("version", name.version),
        ("repo_url", address),
    ]
}

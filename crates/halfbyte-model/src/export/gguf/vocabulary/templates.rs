//! Chat templates: the default one, and those that have names, such as `tool_use`.

use crate::architecture::gguf::Field;
use crate::export::gguf::container::Fields;
use crate::settings::Settings;
use crate::{Result, Source, Tokenizer, read_text};
use serde_json::Value;
use std::collections::BTreeMap;

const KEY: &str = "tokenizer.chat_template";
const FOLDER: &str = "additional_chat_templates/";

/// `config` is the tokenizer's.
pub(super) fn fields(source: &Source, tokenizer: &Tokenizer, config: &Settings) -> Result<Fields> {
    let listed = config.raw("chat_template").and_then(Value::as_array).into_iter().flatten();
    let mut named = BTreeMap::from_iter(listed.filter_map(|entry| {
        Some((key_part(entry["name"].as_str()?), entry["template"].as_str()?.to_owned()))
    }));
    for file in candidates(source) {
        let name = file.strip_prefix(FOLDER).and_then(|name| name.strip_suffix(".jinja"));
        if let Some(name) = name
            && let Some(path) = source.fetch(&file)?
        {
            named.insert(key_part(name), read_text(&path)?);
        }
    }
    named.retain(|name, _| !["", "default"].contains(&name.as_str()));

    let default = tokenizer.chat_template().map(|text| (KEY.into(), Field::Text(text.into())));
    let mut fields = Fields::from_iter(default);
    if !named.is_empty() {
        fields.push((format!("{KEY}s"), Field::Texts(named.keys().cloned().collect())));
    }
    fields
        .extend(named.into_iter().map(|(name, text)| (format!("{KEY}.{name}"), Field::Text(text))));
    Ok(fields)
}

/// The names of files that may hold a template.
fn candidates(source: &Source) -> Vec<String> {
    if let Some(Ok(files)) = source.hub_listing() {
        return files.into_keys().collect();
    }
    let entries = std::fs::read_dir(source.folder().join(FOLDER)).into_iter().flatten().flatten();
    let on_disk = entries.map(|entry| format!("{FOLDER}{}", entry.file_name().display()));
    on_disk.chain([format!("{FOLDER}tool_use.jinja")]).collect()
}

fn key_part(name: &str) -> String {
    name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")
}

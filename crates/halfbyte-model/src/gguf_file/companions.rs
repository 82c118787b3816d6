//! Writes out what a GGUF file's keys say, as the files of a transformers folder.

use super::{GgufFile, TensorType, vocabulary};
use crate::architecture::{GgufFacts, config_from_gguf};
use crate::error::IoContext;
use crate::files::CONFIG;
use crate::scheme::MIXED_VERSION;
use crate::{Observer, Result};
use halfbyte::format::FloatType;
use serde_json::{Map, Value, json};
use std::path::Path;

/// Each key of `generation_config.json`, and of `general.sampling`.
const SAMPLING: &[(&str, &str)] = &[
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
];
/// Each key of a model card, and of `general`.
const CARD: &[(&str, &str)] = &[
    ("license", "license"),
    ("license_name", "license.name"),
    ("license_link", "license.link"),
    ("language", "languages"),
    ("tags", "tags"),
];

pub(crate) fn write_companions(
    file: &GgufFile,
    folder: &Path,
    observer: &dyn Observer,
) -> Result<()> {
    let write = |name: &str, text: String| {
        let path = folder.join(name);
        std::fs::create_dir_all(path.parent().unwrap_or(folder)).writing(&path)?;
        std::fs::write(&path, text).writing(&path)
    };
    let mut config = config(file, observer)?;
    let mut generation = Map::from_iter(present(file, "general.sampling", SAMPLING));
    if !generation.is_empty() {
        generation.insert("do_sample".into(), json!(true));
    }
    // Without a tokenizer the weights can still be inspected and converted.
    match vocabulary::read(&file.keys) {
        Ok(found) => {
            write("tokenizer.json", found.tokenizer.to_string())?;
            write("tokenizer_config.json", format!("{:#}\n", found.config))?;
            config.extend(found.ids.clone());
            generation.extend(found.ids);
        }
        Err(why) => observer.notice(&format!("leaving out the tokenizer: {why}")),
    }
    write(CONFIG, format!("{:#}\n", Value::from(config)))?;
    write("generation_config.json", format!("{:#}\n", Value::from(generation)))?;

    for (key, template) in &file.keys.values {
        let name = match key.strip_prefix("tokenizer.chat_template") {
            Some("") => "chat_template.jinja".into(),
            Some(rest) if rest.starts_with('.') => {
                let name = rest[1..].replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
                format!("additional_chat_templates/{name:.100}.jinja")
            }
            _ => continue,
        };
        template.as_str().map(|text| write(&name, text.into())).transpose()?;
    }
    let card = String::from_iter(
        present(file, "general", CARD).map(|(key, value)| format!("{key}: {value}\n")),
    );
    if !card.is_empty() {
        write("README.md", format!("---\n{card}---\n"))?;
    }
    Ok(())
}

fn present<'a>(
    file: &'a GgufFile,
    prefix: &'a str,
    pairs: &'a [(&str, &str)],
) -> impl Iterator<Item = (String, Value)> {
    pairs.iter().filter_map(move |&(ours, theirs)| {
        Some((ours.into(), file.keys.raw(&format!("{prefix}.{theirs}"))?.clone()))
    })
}

fn config(file: &GgufFile, observer: &dyn Observer) -> Result<Map<String, Value>> {
    let embedding = file.tensors.get("token_embd.weight");
    let facts = GgufFacts {
        keys: &file.keys,
        has_tensor: &|name| file.tensors.contains_key(name),
        vector: &|name| file.vector(name),
        vocabulary: embedding.map(|table| table.len / table.width),
    };
    let mut config = config_from_gguf(&facts, observer)?;
    let dtype = match embedding.map(|table| table.kind) {
        Some(TensorType::Float(FloatType::F32)) => "float32",
        Some(TensorType::Float(FloatType::F16)) => "float16",
        _ => "bfloat16",
    };
    config.insert("dtype".into(), json!(dtype));
    if let Some(scheme) = file.main_scheme() {
        let mut quantization = scheme.config();
        quantization["format_version"] = json!(MIXED_VERSION);
        config.insert("quantization_config".into(), quantization);
    }
    Ok(config)
}

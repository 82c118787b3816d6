//! The files that go with a model and that can be named without a listing.

use crate::files::{CONFIG, stays_inside};
use crate::{Result, Source, read_text};
use serde_json::Value;
use std::collections::BTreeSet;

const MODULES: &str = "modules.json";

/// Any one of these makes a tokenizer.
const VOCABULARIES: [&str; 12] = [
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "tiktoken.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spm.model",
    "source.spm",
    "target.spm",
    "tekken.json",
];

const SETTINGS: [&str; 16] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "normalizer.json",
    MODULES,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];

const DOCUMENTS: [&str; 6] =
    ["README.md", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md"];

/// The names that any model may have.
pub(super) fn usual_names() -> impl Iterator<Item = String> {
    VOCABULARIES.into_iter().chain(SETTINGS).chain(DOCUMENTS).map(String::from)
}

pub(super) fn is_vocabulary(name: &str) -> bool {
    let is_custom = name.starts_with("tokenization_") || name.ends_with(".tiktoken");
    is_custom || VOCABULARIES.contains(&name)
}

/// Whether transformers reads this file as text. It does not expect a byte-order mark.
pub(super) fn is_text(name: &str) -> bool {
    let own_name = name.rsplit('/').next().unwrap_or(name);
    let is_known = own_name == CONFIG || VOCABULARIES.contains(&name) || SETTINGS.contains(&name);
    name.ends_with(".jinja") || is_known && (name.ends_with(".json") || name.ends_with(".txt"))
}

/// The subfolders that hold sentence-transformers modules, each ending in `/`.
pub(super) fn module_folders(source: &Source) -> Result<Vec<String>> {
    let modules = json(source, MODULES)?;
    let paths =
        modules.as_array().into_iter().flatten().filter_map(|module| module["path"].as_str());
    let folders = paths.filter(|path| stays_inside(path));
    Ok(folders.map(|path| format!("{}/", path.trim_end_matches('/'))).collect())
}

/// The files that the model's other files refer to: those of its modules, and custom code.
pub(super) fn referenced_names(source: &Source) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for folder in module_folders(source)? {
        names.insert(format!("{folder}{CONFIG}"));
        let safetensors = format!("{folder}model.safetensors");
        names.insert(match source.fetch(&safetensors)? {
            Some(_) => safetensors,
            None => format!("{folder}pytorch_model.bin"),
        });
    }
    let mut code = Vec::new();
    for file in
        [CONFIG, "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"]
    {
        collect_modules(&json(source, file)?["auto_map"], &mut code);
    }
    while let Some(module) = code.pop() {
        let name = format!("{}.py", module.replace('.', "/"));
        if stays_inside(&name)
            && names.insert(name.clone())
            && let Some(path) = source.fetch(&name)?
        {
            code.extend(read_text(&path)?.lines().filter_map(relative_import).map(String::from));
        }
    }
    Ok(names)
}

/// A file's contents, or null if it is absent or is not JSON. It is copied either way.
pub(super) fn json(source: &Source, name: &str) -> Result<Value> {
    if name == CONFIG {
        return Ok(source.config.values.clone().into());
    }
    let text = source.fetch(name)?.map(|path| read_text(&path)).transpose()?;
    Ok(text.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default())
}

/// The modules of the classes in an `auto_map`, which are written `module.Class`.
fn collect_modules(classes: &Value, modules: &mut Vec<String>) {
    match classes {
        Value::Object(map) => map.values().for_each(|value| collect_modules(value, modules)),
        Value::Array(list) => list.iter().for_each(|value| collect_modules(value, modules)),
        // A class in another repository is written `owner/name--module.Class`.
        Value::String(class) if !class.contains("--") => {
            modules.extend(class.rsplit_once('.').map(|(module, _)| module.to_owned()))
        }
        _ => {}
    }
}

/// The module in `from .module import name`.
fn relative_import(line: &str) -> Option<&str> {
    let (module, _) = line.trim_start().strip_prefix("from .")?.split_once(' ')?;
    Some(module).filter(|module| !module.is_empty())
}

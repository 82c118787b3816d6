//! The files that go with a model's weights.

use crate::checkpoint::Writer;
use crate::error::IoContext;
use crate::files::{CONFIG, SIDE_FILE};
use crate::{Result, Source, read_text};
use serde_json::Value;
use std::collections::BTreeSet;

const NAMES: &[&str] = &[
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spm.model",
    "source.spm",
    "target.spm",
    "bpe.codes",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "normalizer.json",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
];

/// Copies the tokenizer, processor and licence files and any custom code, and names what it leaves.
pub(super) fn copy(source: &Source, writer: &Writer) -> Result<()> {
    let present = source.listing();
    let mut names: BTreeSet<_> = NAMES.iter().map(|&name| name.to_owned()).collect();
    let classes = source.config.raw("auto_map").and_then(Value::as_object);
    for class in classes.into_iter().flat_map(|map| map.values()).filter_map(Value::as_str) {
        // A class in another repository is written `owner/name--module.Class`.
        names.extend(
            class
                .split_once('.')
                .filter(|_| !class.contains('/'))
                .map(|(module, _)| format!("{module}.py")),
        );
        names.extend(present.iter().filter(|name| name.ends_with(".py")).cloned());
    }
    for name in &names {
        let Some(path) = source.file(name)? else { continue };
        // transformers does not read a byte-order mark, so text is written clean.
        let is_text = [".json", ".jinja"].iter().any(|end| name.ends_with(end))
            || ["vocab.txt", "merges.txt"].contains(&name.as_str());
        let bytes =
            if is_text { read_text(&path)?.into() } else { std::fs::read(&path).reading(&path)? };
        writer.add_file(name, &bytes)?;
    }
    let is_rewritten =
        |name: &str| [CONFIG, SIDE_FILE].contains(&name) || name.contains(".safetensors");
    let left: Vec<_> =
        present.difference(&names).filter(|name| !is_rewritten(name)).map(String::as_str).collect();
    if !left.is_empty() {
        source.observer.notice(&format!("not copying {}", left.join(", ")));
    }
    Ok(())
}

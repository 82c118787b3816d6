//! The YAML at the top of a source's model card.

use crate::{Result, Source, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

pub(super) const CARD: &str = "README.md";

#[derive(Deserialize)]
struct FrontMatter {
    // As a number, 1.10 would become 1.1.
    version: Option<String>,
    model_version: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// The card's front matter. A model works without it, so one that does not parse only gets a note.
pub(super) fn read(source: &Source) -> Result<Map<String, Value>> {
    let Some(path) = source.fetch(CARD)? else { return Ok(Map::new()) };
    let card = read_text(&path).map_err(|error| error.to_string());
    let parsed =
        card.and_then(|card| parse(&card).map_err(|error| format!("{}: {error}", path.display())));
    Ok(parsed.unwrap_or_else(|why| {
        source.observer.notice(&format!("leaving out the model card's licence and tags: {why}"));
        Map::new()
    }))
}

fn parse(card: &str) -> std::result::Result<Map<String, Value>, serde_saphyr::Error> {
    let is_fence = |line: &str| line.trim_end() == "---";
    let mut lines = card.trim_start().lines();
    if !lines.next().is_some_and(is_fence) {
        return Ok(Map::new());
    }
    // YAML forbids tabs, but the hub has cards that are indented with them.
    let spaced = |line: &str| {
        let rest = line.trim_start_matches([' ', '\t']);
        line[..line.len() - rest.len()].replace('\t', "  ") + rest + "\n"
    };
    let yaml = String::from_iter(lines.take_while(|line| !is_fence(line)).map(spaced));
    // With YAML 1.1's booleans, the language `no` would be false.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
    };
    let front: Option<FrontMatter> = serde_saphyr::from_str_with_options(&yaml, options)?;
    let Some(FrontMatter { version, model_version, mut rest }) = front else {
        return Ok(Map::new());
    };
    rest.insert("version".into(), version.or(model_version).into());
    rest.retain(|_, value| !value.is_null());
    Ok(rest)
}

//! A list of patterns for module names. Configs have one or more for each layer, so trying every
//! pattern on every module would take the square of the layers.

use fancy_regex::Regex;
use std::collections::HashMap;
use std::sync::LazyLock;

/// An entry that spells out a dotted name, with only groups and wildcards around it.
static SPELLED_OUT: LazyLock<Regex> = LazyLock::new(|| {
    let filler = r"(?:\([^()]*\)\??|\.?\*|\^|\$|\\Z)*";
    Regex::new(&format!(r"^(?:re:)?{filler}((?:\\?\.)?\w+(?:\\?\.\w+)*){filler}$"))
        .expect("the pattern is valid")
});

#[derive(Default)]
pub(super) struct Patterns {
    /// Under a run of whole parts that a name must have to match. The empty run is in every name.
    by_parts: HashMap<String, Vec<Regex>>,
}

impl Patterns {
    /// Adds a config's `entry`. `pattern` is what it means, from the start of a name.
    pub(super) fn add(&mut self, entry: &str, pattern: &str) -> fancy_regex::Result<()> {
        let regex = Regex::new(&format!("^(?:{pattern})"))?;
        self.by_parts.entry(inner_parts(entry).unwrap_or_default()).or_default().push(regex);
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_parts.is_empty()
    }

    pub(super) fn matches(&self, name: &str) -> bool {
        self.candidates(name).any(|pattern| pattern.is_match(name).unwrap_or(false))
    }

    fn candidates<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Regex> {
        let dots = || name.match_indices('.').map(|(dot, _)| dot);
        let runs = dots().flat_map(move |start| {
            dots().filter(move |&end| end > start).map(move |end| &name[start + 1..end])
        });
        runs.chain([""]).filter_map(|run| self.by_parts.get(run)).flatten()
    }
}

/// The name that an entry spells out, without its first and last parts, which may match only in part.
fn inner_parts(entry: &str) -> Option<String> {
    let name = SPELLED_OUT.captures(entry).ok()??.get(1)?.as_str().replace('\\', "");
    Some(name.split_once('.')?.1.rsplit_once('.')?.0.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_meets_only_the_patterns_of_its_own_layer() {
        let forms = [
            "model.layers.N.mlp.gate",
            r"re:model\.layers\.N\.mlp\.gate$",
            r"re:(.*\.)?layers\.N\.mlp\.gate$",
            r"re:(model\.)?(language_model\.)?(model\.)?layers\.N\.mlp(\.|$)",
            "re:.*layers.N.mlp.gate.*",
        ];
        for form in forms {
            let mut patterns = Patterns::default();
            for entry in (0..50).map(|layer| form.replace('N', &layer.to_string())) {
                patterns.add(&entry, entry.trim_start_matches("re:")).unwrap();
            }
            assert_eq!(patterns.candidates("model.layers.7.mlp.gate").count(), 1, "{form}");
            assert!(patterns.matches("model.layers.7.mlp.gate"), "{form}");
            assert!(!patterns.matches("model.layers.70.mlp.gate"), "{form}");
        }
    }

    #[test]
    fn other_patterns_meet_every_name() {
        for entry in [r"a\.b\.c|model\..*", r"model\.layers\.[0-9]\.mlp"] {
            let mut patterns = Patterns::default();
            patterns.add(entry, entry).unwrap();
            assert!(patterns.matches("model.layers.7.mlp.gate"), "{entry}");
        }
    }
}

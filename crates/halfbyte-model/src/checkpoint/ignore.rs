//! The lists of unquantized modules in configs. A reader takes every `nn.Linear` that its list
//! misses for a quantized one, and may fill it with garbage without an error.

use super::Layout;
use crate::Result;
use crate::settings::Settings;
use fancy_regex::{Regex, escape};

/// Everything outside the numbered blocks. That takes in heads which the checkpoint lacks, because
/// they are tied or are added on loading.
const OUTSIDE_BLOCKS: &str = r"re:(?!(.*\.)?\d+\.)";

/// The unquantized modules, with a head that is not stored because it is tied.
pub(super) fn with_head<'a>(quantized: &[&str], dense: &[&'a str]) -> Vec<&'a str> {
    let head = Some("lm_head").filter(|head| !quantized.contains(head) && !dense.contains(head));
    dense.iter().copied().chain(head).collect()
}

pub(super) fn ignore_list(quantized: &[&str], dense: &[&str]) -> Vec<String> {
    let mut list: Vec<String> = with_head(quantized, dense).into_iter().map(String::from).collect();
    // Outside the plain decoders, transformers adds, drops and reorders prefixes as it loads.
    if !quantized.iter().all(|name| name.starts_with("model.layers.")) {
        let endings = dense.iter().filter_map(|name| distinctive_ending(name, quantized));
        list.extend(endings.map(|ending| format!(r"re:(.*\.)?{}$", ending.replace('.', r"\."))));
        let is_in_block = |name: &&str| name.split('.').any(|part| part.parse::<usize>().is_ok());
        list.extend(quantized.iter().all(is_in_block).then(|| OUTSIDE_BLOCKS.into()));
    }
    list.sort();
    list.dedup();
    list
}

/// transformers matches these against the start or the end of a name.
pub(super) fn bitsandbytes_skips(quantized: &[&str], dense: &[&str]) -> Vec<String> {
    let mut list = ignore_list(quantized, dense);
    for entry in &mut list {
        *entry = entry.strip_prefix("re:").unwrap_or(entry).into();
    }
    list
}

/// Which modules a config says are quantized.
pub(crate) struct Exclusions {
    /// If there are none, every Linear layer is a target.
    targets: Vec<Regex>,
    ignored: Vec<Regex>,
}

impl Exclusions {
    /// Nothing for a layout whose readers go by the tensors alone.
    pub(crate) fn read(layout: Layout, model: &Settings) -> Result<Option<Self>> {
        let config = model.section("quantization_config")?.unwrap_or_default();
        let key = match layout {
            Layout::CompressedTensors | Layout::ModelOpt => "ignore",
            Layout::Bitsandbytes => "llm_int8_skip_modules",
            _ => return Ok(None),
        };
        let compile = |key: &str, entry: &str| {
            let pattern = match (layout, entry.strip_prefix("re:")) {
                (Layout::ModelOpt, _) => {
                    format!(r"(.*\.)?{}(\.|$)", escape(entry).replace(r"\*", ".*"))
                }
                (Layout::Bitsandbytes, _) => format!("{entry}|.*{}$", escape(entry)),
                (_, Some(pattern)) => pattern.into(),
                (_, None) => format!("{}$", escape(entry)),
            };
            Regex::new(&format!("^(?:{pattern})")).map_err(|error| config.invalid(key, error))
        };
        // Without a list, transformers spares the head from bitsandbytes.
        let usual = (layout == Layout::Bitsandbytes).then(|| vec!["lm_head".to_owned()]);
        let ignored = config.get(key)?.or(usual).unwrap_or_default();
        let (groups, mut targets) = (config.section("config_groups")?.unwrap_or_default(), vec![]);
        for name in groups.values.keys() {
            let group = groups.section(name)?.unwrap_or_default();
            targets.extend(group.get::<Vec<String>>("targets")?.unwrap_or_default());
        }
        if targets.iter().any(|target| target == "Linear") {
            targets.clear();
        }
        Ok(Some(Self {
            targets: targets
                .iter()
                .map(|one| compile("config_groups", one))
                .collect::<Result<_>>()?,
            ignored: ignored.iter().map(|one| compile(key, one)).collect::<Result<_>>()?,
        }))
    }

    fn ignores(&self, module: &str) -> bool {
        any_matches(&self.ignored, module)
    }

    pub(crate) fn expects_quantized(&self, module: &str) -> bool {
        (self.targets.is_empty() || any_matches(&self.targets, module)) && !self.ignores(module)
    }
}

fn any_matches(patterns: &[Regex], module: &str) -> bool {
    patterns.iter().any(|pattern| pattern.is_match(module).unwrap_or(false))
}

/// The shortest run of final parts of `name` with which none of `others` ends.
fn distinctive_ending<'a>(name: &'a str, others: &[&str]) -> Option<&'a str> {
    let starts = name.rmatch_indices('.').map(|(dot, _)| dot + 1).chain([0]);
    starts.map(|start| &name[start..]).find(|ending| {
        let mut rests = others.iter().filter_map(|other| other.strip_suffix(ending));
        !rests.any(|rest| rest.is_empty() || rest.ends_with('.'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_never_match_a_quantized_layer() {
        let list = ignore_list(&["bert.layer.0.output.dense"], &["bert.pooler.dense", "dense"]);
        assert!(list.contains(&r"re:(.*\.)?pooler\.dense$".into()));
        assert!(list.contains(&"dense".into()));
        assert!(!list.contains(&r"re:(.*\.)?dense$".into()));
        assert_eq!(ignore_list(&["model.layers.0.mlp.up_proj"], &["lm_head"]), ["lm_head"]);
    }
}

//! The lists of unquantized modules in configs. A reader takes every `nn.Linear` that its list
//! misses for a quantized one, and may fill it with garbage without an error.

use super::patterns::Patterns;
use crate::settings::Settings;
use crate::{Layout, Result};
use fancy_regex::escape;
use std::collections::{BTreeMap, HashSet};

/// Everything outside the numbered blocks. That takes in heads which the checkpoint lacks, because
/// they are tied or are added on loading.
const OUTSIDE_BLOCKS: &str = r"re:(?!(.*\.)?\d+\.)";
const HEAD: &str = "lm_head";

/// The modules of a model that a reader may take for Linear layers.
#[derive(Default)]
pub(crate) struct Modules {
    pub(crate) quantized: Vec<String>,
    pub(crate) dense: Vec<String>,
    /// Those that hold unquantized stacks of experts. Engines count experts as Linear layers.
    pub(crate) dense_mixtures: Vec<String>,
}

impl Modules {
    /// The unquantized modules, with a head that is not stored because it is tied.
    fn dense_with_head(&self) -> Vec<String> {
        let is_stored = self.quantized.iter().chain(&self.dense).any(|name| name == HEAD);
        self.dense.iter().cloned().chain((!is_stored).then(|| HEAD.into())).collect()
    }

    /// ModelOpt's list, in which a name also stands for all that lies inside it.
    pub(super) fn exclusions(&self) -> Vec<String> {
        [self.dense_with_head(), self.dense_aliases(), self.dense_mixtures.clone()].concat()
    }

    /// The further names under which vLLM looks modules up, each under the module's own.
    pub(crate) fn aliases(&self) -> BTreeMap<&String, String> {
        let stored = HashSet::from_iter(self.quantized.iter().chain(&self.dense));
        let mamba_layers = stored.iter().filter(|name| name.ends_with(".mamba.in_proj")).count();
        let alias = |name: &str| vllm_alias(name, &stored, mamba_layers);
        stored.iter().filter_map(|&name| Some((name, alias(name)?))).collect()
    }

    pub(crate) fn dense_aliases(&self) -> Vec<String> {
        let mut aliases = self.aliases();
        self.dense.iter().filter_map(|name| aliases.remove(name)).collect()
    }
}

fn vllm_alias(name: &str, stored: &HashSet<&String>, mamba_layers: usize) -> Option<String> {
    let (parent, leaf) = name.rsplit_once('.')?;
    let (layer, sublayer) = parent.rsplit_once('.')?;
    let has = |module: &str| stored.contains(&format!("{layer}.{module}"));
    // In Falcon-H1, attention runs beside Mamba.
    let is_parallel = || has("mamba.in_proj") && has("self_attn.q_proj");
    match (sublayer, leaf) {
        // vLLM builds a value projection even where the keys serve as values.
        ("self_attn", "k_proj") if !has("self_attn.v_proj") => Some(format!("{parent}.v_proj")),
        ("self_attn", _) if is_parallel() => Some(format!("{layer}.{leaf}")),
        ("mamba", _) if is_parallel() => {
            let index: usize = layer.strip_prefix("model.layers.")?.parse().ok()?;
            Some(format!("model.{}.mixer.{leaf}", index.checked_add(mamba_layers)?))
        }
        ("mamba", _) => Some(format!("{layer}.mixer.{leaf}")),
        _ => None,
    }
}

/// A pattern for `module` under each of the prefixes that readers give a text model.
pub(super) fn portable_pattern(module: &str) -> String {
    let escaped = |name: &str| name.replace('.', r"\.");
    match module.split_once("language_model.") {
        Some((_, rest)) => {
            let rest = escaped(rest.strip_prefix("model.").unwrap_or(rest));
            format!(r"re:(model\.)?(language_model\.)?(model\.)?{rest}")
        }
        None => format!("re:{}", escaped(module)),
    }
}

fn ending_pattern(ending: &str) -> String {
    format!(r"re:(.*\.)?{}$", ending.replace('.', r"\."))
}

pub(super) fn ignore_list(modules: &Modules) -> Vec<String> {
    let quantized = &modules.quantized;
    let mut list = modules.dense_with_head();
    list.extend(modules.dense_mixtures.iter().map(|mixture| portable_pattern(mixture) + r"(\.|$)"));
    list.extend(modules.dense_aliases().iter().map(|name| portable_pattern(name) + "$"));
    // Outside the plain decoders, transformers adds, drops and reorders prefixes as it loads.
    if !quantized.iter().all(|name| name.starts_with("model.layers.")) {
        let taken = HashSet::<_>::from_iter(quantized.iter().flat_map(|name| endings(name)));
        let distinctive = |name| endings(name).find(|ending| !taken.contains(ending));
        let endings = modules.dense.iter().filter_map(|name| distinctive(name));
        list.extend(endings.map(ending_pattern));
        let is_in_block = |name: &String| name.split('.').any(|part| part.parse::<usize>().is_ok());
        list.extend(quantized.iter().all(is_in_block).then(|| OUTSIDE_BLOCKS.into()));
    }
    list.sort();
    list.dedup();
    list
}

/// transformers matches these against the start or the end of a name.
pub(super) fn bitsandbytes_skips(modules: &Modules) -> Vec<String> {
    let mut list = ignore_list(modules);
    for entry in &mut list {
        *entry = entry.strip_prefix("re:").unwrap_or(entry).into();
    }
    list
}

/// Which modules a config says are quantized.
pub(crate) struct Exclusions {
    /// If there are none, every Linear layer is a target.
    targets: Patterns,
    ignored: Patterns,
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
        let compile = |key: &str, entries: &[String]| {
            let mut patterns = Patterns::default();
            for entry in entries {
                let pattern = match (layout, entry.strip_prefix("re:")) {
                    (Layout::ModelOpt, _) => {
                        format!(r"(.*\.)?{}(\.|$)", escape(entry).replace(r"\*", ".*"))
                    }
                    (Layout::Bitsandbytes, _) => format!("{entry}|.*{}$", escape(entry)),
                    (_, Some(pattern)) => pattern.into(),
                    (_, None) => format!("{}$", escape(entry)),
                };
                patterns.add(entry, &pattern).map_err(|error| config.invalid(key, error))?;
            }
            Result::Ok(patterns)
        };
        // Without a list, transformers spares the head from bitsandbytes.
        let usual = (layout == Layout::Bitsandbytes).then(|| vec!["lm_head".to_owned()]);
        let ignored = config.get(key)?.or(usual).unwrap_or_default();
        let groups = config.section("config_groups")?.unwrap_or_default();
        let mut targets = vec![];
        for name in groups.values.keys() {
            let group = groups.section(name)?.unwrap_or_default();
            targets.extend(group.get::<Vec<String>>("targets")?.unwrap_or_default());
        }
        if targets.iter().any(|target| target == "Linear") {
            targets.clear();
        }
        let targets = compile("config_groups", &targets)?;
        Ok(Some(Self { targets, ignored: compile(key, &ignored)? }))
    }

    pub(crate) fn expects_quantized(&self, module: &str) -> bool {
        let is_target = self.targets.is_empty() || self.targets.matches(module);
        is_target && !self.ignored.matches(module)
    }
}

/// The runs of final parts of `name`, the shortest first.
fn endings(name: &str) -> impl Iterator<Item = &str> {
    let starts = name.rmatch_indices('.').map(|(dot, _)| dot + 1).chain([0]);
    starts.map(|start| &name[start..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_never_match_a_quantized_layer() {
        let ignore_list = |quantized: &[&str], dense: &[&str]| {
            let owned = |names: &[&str]| Vec::from_iter(names.iter().map(ToString::to_string));
            ignore_list(&Modules {
                quantized: owned(quantized),
                dense: owned(dense),
                ..Modules::default()
            })
        };
        let list = ignore_list(&["bert.layer.0.output.dense"], &["bert.pooler.dense", "dense"]);
        assert!(list.contains(&r"re:(.*\.)?pooler\.dense$".into()));
        assert!(list.contains(&"dense".into()));
        assert!(!list.contains(&r"re:(.*\.)?dense$".into()));
        assert_eq!(ignore_list(&["model.layers.0.mlp.up_proj"], &["lm_head"]), ["lm_head"]);
    }
}

//! The `ignore` list of compressed-tensors. Its reader takes every `nn.Linear` that the list misses
//! for a quantized one, and fills it with garbage without an error.

/// Everything outside the numbered blocks. That takes in heads which the checkpoint lacks, because
/// they are tied or are added on loading.
const OUTSIDE_BLOCKS: &str = r"re:(?!(.*\.)?\d+\.)";

pub(super) fn ignore_list(quantized: &[&str], dense: &[&str]) -> Vec<String> {
    let mut list: Vec<String> = dense.iter().chain(&["lm_head"]).map(|&name| name.into()).collect();
    // Outside the plain decoders, transformers adds, drops and reorders prefixes as it loads.
    if !quantized.iter().all(|name| name.starts_with("model.layers.")) {
        let endings = dense.iter().filter_map(|name| distinctive_ending(name, quantized));
        list.extend(endings.map(|ending| format!(r"re:(.*\.)?{}$", ending.replace('.', r"\."))));
        list.push(OUTSIDE_BLOCKS.into());
    }
    list.sort();
    list.dedup();
    list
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

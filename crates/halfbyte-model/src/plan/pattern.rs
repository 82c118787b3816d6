//! The globs of `--skip` and `--override`.

use crate::architecture::{Role, Weight};
use crate::{Error, Result};

/// A glob that matches any run of whole parts of a dotted name.
pub(super) struct Pattern(glob::Pattern);

impl Pattern {
    /// `flag` is the option that errors name.
    pub(super) fn new(flag: &str, glob: &str) -> Result<Self> {
        let refuse = |why| Error::Input(format!("{flag} {glob} is not a glob: {why}"));
        glob::Pattern::new(glob).map(Self).map_err(|error| refuse(error.msg))
    }

    pub(super) fn text(&self) -> &str {
        self.0.as_str()
    }

    /// A weight also answers to the name that it has once quantized, and a tied table to the head's.
    pub(super) fn matches(&self, weight: &Weight) -> bool {
        let is_head = weight.role == Role::Embedding { tied: true };
        self.matches_name(&weight.name)
            || !weight.name.starts_with(&weight.stem) && self.matches_name(&weight.stem)
            || is_head && self.matches_name("lm_head.weight")
    }

    pub(super) fn matches_name(&self, name: &str) -> bool {
        let dots = || name.match_indices('.').map(|(index, _)| index);
        let mut starts = [0].into_iter().chain(dots().map(|dot| dot + 1));
        starts.any(|start| {
            let mut ends = dots().chain([name.len()]).filter(|&end| end >= start);
            ends.any(|end| self.0.matches(&name[start..end]))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_parts() {
        let name = "model.layers.10.mlp.down_proj.weight";
        let matches = |glob: &str| Pattern::new("--skip", glob).unwrap().matches_name(name);
        for glob in ["down_proj", "*.down_proj", "layers.10", "model.layers.1?.*", "*down*", name] {
            assert!(matches(glob), "{glob}");
        }
        for glob in ["layers.1", "down", "layers.0.*"] {
            assert!(!matches(glob), "{glob}");
        }
    }
}

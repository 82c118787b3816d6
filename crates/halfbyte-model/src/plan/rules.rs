//! Gives each weight a format, or a reason to have none. The command line, the decoder and Python
//! all go by these rules.

use super::Reason;
use super::pattern::Pattern;
use crate::architecture::{Projection, Role, Spared, Weight};
use crate::{Encoding, Error, Format, Layout, Recipe, Result, Scheme};
use halfbyte::format::Levels;
use std::collections::{BTreeMap, BTreeSet};

/// Where the weights are going.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Decoder,
    Torch,
    File(Layout),
}

impl Target {
    /// The layout whose limits apply.
    pub(crate) fn layout(self) -> Layout {
        match self {
            Self::Decoder | Self::Torch => Layout::Halfbyte,
            Self::File(layout) => layout,
        }
    }

    /// Whether this matrix, though no ordinary layer, becomes Q8_0 here by default.
    pub(super) fn defaults_to_q8_0(self, weight: &Weight) -> bool {
        let is_large = weight.is_table()
            || matches!(weight.role, Role::Spared(Spared::Draft | Spared::InputProjection));
        is_large && matches!(self, Self::Decoder | Self::File(Layout::Gguf))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Decision {
    Keep(Reason),
    Encode(Encoding),
    /// It has codes already.
    CopyCodes,
}

pub(super) struct Candidate<'a> {
    pub(super) weight: &'a Weight,
    /// What keeps it from being quantized, whatever the recipe says.
    pub(super) obstacle: Option<Reason>,
    /// The scheme that it was published in.
    pub(super) codes: Option<Scheme>,
    /// Equal for candidates that share their values.
    pub(super) tie: Option<usize>,
}

/// A decision for each candidate, and names with what the user should know about them.
pub(super) struct Outcome {
    pub(super) decisions: Vec<Decision>,
    pub(super) remarks: Vec<(String, String)>,
}

struct Rules<'a> {
    recipe: &'a Recipe,
    target: Target,
    skips: Vec<Pattern>,
    overrides: Vec<(Pattern, Format)>,
    /// Whether the model has no ordinary layer, being only a tower, say.
    takes_spared: bool,
    remarks: Vec<(String, String)>,
}

/// `model` is the name that errors give.
pub(super) fn decide(
    candidates: &[Candidate],
    recipe: &Recipe,
    target: Target,
    model: &str,
) -> Result<Outcome> {
    let mut rules = Rules::new(candidates, recipe, target, model)?;
    let overrides = rules.spread_overrides(candidates)?;
    let decisions =
        candidates.iter().zip(overrides).map(|(candidate, chosen)| rules.choose(candidate, chosen));
    let mut decisions = decisions.collect::<Result<Vec<_>>>()?;
    spread_skips(candidates, target, &mut decisions);
    keep_ties(candidates, &mut decisions);
    Ok(Outcome { decisions, remarks: rules.remarks })
}

impl<'a> Rules<'a> {
    fn new(
        candidates: &[Candidate],
        recipe: &'a Recipe,
        target: Target,
        model: &str,
    ) -> Result<Self> {
        let weights = || candidates.iter().map(|candidate| candidate.weight);
        let idle = |flag: &str, glob: &str, what: &str| {
            Err(Error::Input(format!(
                "{flag} {glob} matches no {what} of {model}; check the pattern"
            )))
        };
        let (mut skips, mut overrides) = (Vec::new(), Vec::new());
        for glob in &recipe.skip {
            let pattern = Pattern::new("--skip", glob)?;
            // A tied head is not stored.
            if !weights().any(|weight| pattern.matches(weight))
                && !pattern.matches_name("lm_head.weight")
            {
                return idle("--skip", glob, "tensor");
            }
            skips.push(pattern);
        }
        for (glob, format) in &recipe.overrides {
            let pattern = Pattern::new("--override", glob)?;
            if !weights().any(|weight| weight.role.can_be_quantized() && pattern.matches(weight)) {
                return idle("--override", glob, "Linear layer or table");
            }
            overrides.push((pattern, *format));
        }
        let takes_spared = weights().all(|weight| weight.role != Role::Linear);
        Ok(Self { recipe, target, skips, overrides, takes_spared, remarks: vec![] })
    }

    /// The index of each candidate's override. One that names part of a bundle takes all of it.
    fn spread_overrides(&mut self, candidates: &[Candidate]) -> Result<Vec<Option<usize>>> {
        let weights = || candidates.iter().map(|candidate| candidate.weight);
        let last_match = |weight: &Weight| {
            let index = self.overrides.iter().rposition(|(pattern, _)| pattern.matches(weight));
            index.filter(|_| weight.role.can_be_quantized())
        };
        let mut chosen = Vec::from_iter(weights().map(last_match));
        share_among_ties(candidates, &mut chosen);
        let bundle_of = |weight: &Weight| format_bundle(weight, self.target.layout());
        let mut latest = BTreeMap::new();
        for (weight, &index) in weights().zip(&chosen) {
            // Leaving a layer unquantized spreads as a skip does.
            let index = index.filter(|&index| self.overrides[index].1 != Format::None);
            if let (Some(bundle), Some(index)) = (bundle_of(weight), index) {
                latest
                    .entry(bundle)
                    .and_modify(|known| *known = index.max(*known))
                    .or_insert(index);
            }
        }
        for (weight, index) in weights().zip(&mut chosen) {
            let Some(&winner) = bundle_of(weight).and_then(|bundle| latest.get(&bundle)) else {
                continue;
            };
            let format = self.overrides[winner].1;
            let asked = index.map(|index| self.overrides[index].1);
            if asked == Some(Format::None) {
                continue;
            }
            if asked.unwrap_or(self.recipe.format.unwrap_or_default()) != format {
                let remark = format!(
                    "it becomes {} too, as engines fuse it with a layer that does",
                    format.name()
                );
                self.remarks.push((weight.name.clone(), remark));
            }
            *index = Some(winner);
        }
        Ok(chosen)
    }

    fn choose(&mut self, candidate: &Candidate, overridden: Option<usize>) -> Result<Decision> {
        let weight = candidate.weight;
        let layout = self.target.layout();
        let wish = self.wish(weight, overridden);
        let encoding =
            wish.clone().ok().map(|format| self.recipe.encoding_for(format)).transpose()?.flatten();
        let stack_misfit = weight.is_stack().then(|| stack_misfit(weight, self.target)).flatten();
        if let Some(codes) = candidate.codes.filter(|&codes| layout.holds(codes)) {
            // Encoding them again could only lose more.
            let is_replaced =
                overridden.is_some() && encoding.is_some_and(|new| new.scheme != codes);
            if !is_replaced && !matches!(stack_misfit, Some(Reason::Stack(_))) {
                return Ok(Decision::CopyCodes);
            }
        }
        let Some(mut encoding) = encoding else {
            return Ok(Decision::Keep(wish.err().unwrap_or(Reason::NotAsked)));
        };
        if encoding.scheme == Scheme::Nvfp4 && loses_scale(weight, layout) {
            let substitute = self.recipe.encoding_for(Format::Blockwise(Levels::Q4_0))?;
            encoding = substitute.unwrap_or(encoding);
            let remark =
                "it becomes q4_0, of the same size, as llama.cpp has no nvfp4 scale for it";
            self.remarks.push((weight.name.clone(), remark.into()));
        }
        let substitute = encoding.scheme.format().substitute();
        if let Some(substitute) =
            substitute.filter(|_| width_misfit(weight, encoding.scheme, layout).is_some())
        {
            let from = encoding.scheme.format().name();
            let to = substitute.name();
            let remark = format!("it becomes {to}, as the blocks of {from} do not fit its width");
            self.remarks.push((weight.name.clone(), remark));
            encoding = self.recipe.encoding_for(substitute)?.unwrap_or(encoding);
        }
        let obstacle = candidate.obstacle.clone().or(stack_misfit);
        Ok(match obstacle.or_else(|| width_misfit(weight, encoding.scheme, layout)) {
            Some(reason) => Decision::Keep(reason),
            None => Decision::Encode(encoding),
        })
    }

    /// The format that the recipe wants, before any limit applies.
    fn wish(
        &self,
        weight: &Weight,
        overridden: Option<usize>,
    ) -> std::result::Result<Format, Reason> {
        let main = self.recipe.format.unwrap_or_default();
        let format = match (overridden.map(|index| &self.overrides[index]), weight.role) {
            _ if main == Format::None => return Err(Reason::NotAsked),
            (Some((pattern, Format::None)), _) => {
                return Err(Reason::Override(pattern.text().into()));
            }
            (Some(&(_, format)), _) => format,
            (None, Role::Linear) => main,
            (None, Role::Spared(_)) if self.takes_spared => main,
            (None, _) if self.target.defaults_to_q8_0(weight) => Format::Q8_0,
            (None, role) => return Err(Reason::Role(role)),
        };
        match self.skips.iter().find(|pattern| pattern.matches(weight)) {
            Some(pattern) => Err(Reason::Skip(pattern.text().into())),
            None => Ok(format),
        }
    }
}

/// Equal for matrices that must have one format in `layout`.
pub(crate) fn format_bundle(weight: &Weight, layout: Layout) -> Option<String> {
    match &weight.expert {
        _ if !weight.role.can_be_quantized() => None,
        // Engines have one method for a layer's experts.
        Some(place) if layout.fuses() => Some(place.mixture.clone()),
        // Elsewhere they are loaded as two stacks.
        Some(place) if place.index.is_some() => {
            Some(format!("{} {}", place.mixture, place.projection == Projection::Down))
        }
        Some(_) => None,
        None => layout.fuses().then(|| weight.group.clone()),
    }
}

/// Leaves the whole of a fused group unquantized if part of it is, so that any engine can take it.
fn spread_skips(candidates: &[Candidate], target: Target, decisions: &mut [Decision]) {
    let bundles = Vec::from_iter(candidates.iter().map(|&Candidate { weight, .. }| {
        let is_fused =
            target != Target::Torch && weight.expert.is_none() && weight.role.can_be_quantized();
        format_bundle(weight, target.layout()).or(is_fused.then(|| weight.group.clone()))
    }));
    let is_blocked = |decision: &Decision| matches!(decision, Decision::Keep(reason) if !matches!(reason, Reason::Role(_)));
    let blocked = bundles.iter().zip(&*decisions).filter(|(_, decision)| is_blocked(decision));
    let blocked = BTreeSet::from_iter(blocked.filter_map(|(bundle, _)| bundle.as_ref()));
    for (bundle, decision) in bundles.iter().zip(decisions) {
        let is_encoded = matches!(decision, Decision::Encode(_));
        if is_encoded && bundle.as_ref().is_some_and(|bundle| blocked.contains(bundle)) {
            *decision = Decision::Keep(Reason::FusedWithSkipped);
        }
    }
}

/// Gives tied candidates the last override that names any of them.
fn share_among_ties(candidates: &[Candidate], overrides: &mut [Option<usize>]) {
    let mut latest = BTreeMap::new();
    for (candidate, &index) in candidates.iter().zip(&*overrides) {
        let known = latest.entry(candidate.tie).or_default();
        *known = index.max(*known);
    }
    for (candidate, index) in candidates.iter().zip(overrides) {
        if candidate.tie.is_some() && candidate.weight.role.can_be_quantized() {
            *index = latest[&candidate.tie];
        }
    }
}

/// Leaves all of a set of tied candidates unquantized if one of them is.
fn keep_ties(candidates: &[Candidate], decisions: &mut [Decision]) {
    let kept =
        candidates.iter().zip(&*decisions).filter(|pair| matches!(pair.1, Decision::Keep(_)));
    let kept =
        BTreeMap::from_iter(kept.filter_map(|(kept, _)| Some((kept.tie?, &kept.weight.name))));
    for (candidate, decision) in candidates.iter().zip(decisions) {
        let partner = candidate.tie.and_then(|tie| kept.get(&tie));
        if let (Decision::Encode(_), Some(&name)) = (&*decision, partner) {
            *decision = Decision::Keep(Reason::TiedTo(name.clone()));
        }
    }
}

/// Whether llama.cpp would ignore this weight's global scale.
pub(crate) fn loses_scale(weight: &Weight, layout: Layout) -> bool {
    layout == Layout::Gguf && weight.gguf.iter().any(|tensor| !tensor.takes_scale)
}

/// Why a stack of experts cannot be quantized for `target`.
pub(crate) fn stack_misfit(weight: &Weight, target: Target) -> Option<Reason> {
    let is_usual =
        weight.expert.as_ref().is_some_and(|place| place.projection != Projection::Other);
    let is_described = !weight.gguf.is_empty();
    let layout = target.layout();
    if layout == Layout::Bitsandbytes || layout.fuses() && !is_usual {
        Some(Reason::Stack(layout.name()))
    } else {
        (!is_usual && !is_described && target != Target::Torch).then_some(Reason::UnknownStack)
    }
}

/// Why a weight cannot be cut into blocks of `scheme` in `layout`.
pub(crate) fn width_misfit(weight: &Weight, scheme: Scheme, layout: Layout) -> Option<Reason> {
    let columns = weight.matrix_shape().1;
    let block = layout.width_multiple(scheme);
    let mut moved = weight.gguf.iter().filter_map(|tensor| tensor.columns);
    match moved.find(|heads| layout == Layout::Gguf && !heads.size.is_multiple_of(block)) {
        _ if weight.is_regrouped && layout.fuses() => Some(Reason::Regrouped),
        _ if !columns.is_multiple_of(block) => Some(Reason::Width { columns, block }),
        Some(heads) => Some(Reason::HeadWidth { columns: heads.size, block }),
        None => None,
    }
}

//! Plans for the parameters of a PyTorch model, whose modules tell more than a checkpoint's names.

use super::rules::{Candidate, decide};
use super::{Decision, Reason, Target};
use crate::architecture::{Role, Spec, Weight, guess};
use crate::error::as_keywords;
use crate::settings::Settings;
use crate::{Format, Recipe, Result};
use std::collections::BTreeMap;

/// What a parameter's module says of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub enum ModuleKind {
    /// A Linear layer, or a stack of experts if it has three dimensions.
    Linear,
    Embedding,
    Head,
    Router,
    Other,
}

/// A parameter of a PyTorch model.
#[derive(Debug, Clone)]
#[doc(hidden)]
pub struct Parameter {
    /// The name that globs match.
    pub name: String,
    /// Its name without the parts that wrappers such as peft's add.
    pub plain_name: String,
    pub shape: Vec<usize>,
    pub kind: ModuleKind,
    /// Whether its matrices have a row per input.
    pub transposed: bool,
    /// Equal for parameters that are tied.
    pub identity: usize,
    /// Why it cannot be replaced with packed weights, if it cannot.
    pub obstacle: Option<String>,
}

/// What becomes of a [`Parameter`].
#[derive(Debug, Clone)]
#[doc(hidden)]
pub enum Verdict {
    /// Parameters of one `group` share their global scales.
    Quantize {
        format: Format,
        group: String,
    },
    Keep {
        reason: String,
        is_surprising: bool,
    },
}

/// A verdict for each parameter of a model whose config, if it has one, is the JSON text `config`.
#[doc(hidden)]
pub fn plan_parameters(
    config: Option<&str>,
    parameters: &[Parameter],
    recipe: &Recipe,
) -> Result<Vec<Verdict>> {
    recipe.check()?;
    let mut settings = Settings::default();
    settings.values = config.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let shapes = BTreeMap::from_iter(
        parameters.iter().map(|parameter| (parameter.plain_name.clone(), parameter.shape.clone())),
    );
    // A model that the decoder would refuse is planned by its names.
    let spec = Spec::new(&settings, &shapes.keys().cloned().collect()).ok();
    let described = spec.iter().flat_map(|spec| &spec.weights);
    let described = BTreeMap::from_iter(described.map(|weight| (&weight.name, weight)));
    let weights = Vec::from_iter(parameters.iter().map(|parameter| {
        let known = described.get(&parameter.plain_name);
        let weight = match known.filter(|weight| weight.shape == parameter.shape) {
            Some(&weight) => weight.clone(),
            None => guess_weight(&settings, parameter, &shapes),
        };
        Weight { name: parameter.name.clone(), ..weight }
    }));
    let candidates = Vec::from_iter(weights.iter().zip(parameters).map(|(weight, parameter)| {
        let obstacle = parameter.obstacle.clone().map(Reason::Given);
        Candidate { weight, obstacle, codes: None, tie: Some(parameter.identity) }
    }));
    let decisions = decide(&candidates, recipe, Target::Torch, "the model")?.decisions;
    Ok(decisions.into_iter().zip(candidates).map(verdict).collect())
}

fn verdict((decision, candidate): (Decision, Candidate)) -> Verdict {
    let reason = match (decision, candidate.obstacle) {
        (Decision::Encode(encoding), _) => {
            let group = candidate.weight.group.clone();
            return Verdict::Quantize { format: encoding.scheme.format(), group };
        }
        // The module knows better than the name what the parameter is.
        (Decision::Keep(Reason::Role(Role::Unknown)), Some(obstacle)) => obstacle,
        (Decision::Keep(reason), _) => reason,
        (Decision::CopyCodes, _) => unreachable!("no parameter has codes"),
    };
    Verdict::Keep {
        reason: as_keywords(&reason.to_string()),
        is_surprising: reason.is_surprising(),
    }
}

fn guess_weight(
    config: &Settings,
    parameter: &Parameter,
    shapes: &BTreeMap<String, Vec<usize>>,
) -> Weight {
    let mut weight = guess::weight(&config.values, &parameter.plain_name, shapes);
    weight.expert = weight.expert.take().filter(|_| parameter.shape.len() == 2);
    if parameter.kind == ModuleKind::Linear && parameter.shape.len() == 3 {
        guess::make_stack(&mut weight, shapes);
    }
    weight.transposed = parameter.transposed;
    weight.role = match parameter.kind {
        _ if parameter.shape.len() < 2 => Role::Vector,
        ModuleKind::Linear => guess::linear_role(&weight.stem),
        ModuleKind::Embedding => Role::Embedding { tied: false },
        ModuleKind::Head => Role::Head,
        ModuleKind::Router => Role::Router,
        ModuleKind::Other => Role::Unknown,
    };
    weight
}

//! Plans for the parameters of a PyTorch model, whose modules tell more than a checkpoint's names.

use super::rules::{Candidate, decide};
use super::{Decision, Reason, Target};
use crate::architecture::{Role, Spec, Weight, guess};
use crate::error::as_keywords;
use crate::settings::Settings;
use crate::{Encoding, Recipe, Result};
use std::collections::BTreeMap;

/// What a parameter's module says of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub enum ModuleKind {
    /// A Linear layer, or a stack of experts if it has three dimensions.
    Linear,
    Embedding,
    /// An embedding table that is the head too.
    TiedEmbedding,
    Head,
    Router,
    Other,
}

/// A parameter of a PyTorch model.
#[derive(Debug, Clone)]
#[doc(hidden)]
pub struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: ModuleKind,
    /// Whether its matrices have a row per input.
    pub transposed: bool,
    /// Why it cannot be replaced with packed weights, if it cannot.
    pub obstacle: Option<String>,
}

/// What becomes of a [`Parameter`].
#[derive(Debug, Clone)]
#[doc(hidden)]
pub enum Verdict {
    /// Parameters of one `group` share their global scales.
    Quantize {
        encoding: Encoding,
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
        parameters.iter().map(|parameter| (parameter.name.clone(), parameter.shape.clone())),
    );
    // A model that the decoder would refuse is planned by its names.
    let spec = Spec::new(&settings, &shapes.keys().cloned().collect()).ok();
    let described = spec.iter().flat_map(|spec| &spec.weights);
    let described = BTreeMap::from_iter(described.map(|weight| (&weight.name, weight)));
    let weights = Vec::from_iter(parameters.iter().map(|parameter| {
        let known = described.get(&parameter.name).filter(|weight| weight.shape == parameter.shape);
        known.map_or_else(|| guess_weight(&settings, parameter, &shapes), |&weight| weight.clone())
    }));
    let candidates = Vec::from_iter(weights.iter().zip(parameters).map(|(weight, parameter)| {
        Candidate { weight, obstacle: parameter.obstacle.clone().map(Reason::Given), codes: None }
    }));
    let decisions = decide(&candidates, recipe, Target::Torch, "the model")?.decisions;
    let verdict = |(decision, weight): (Decision, &Weight)| match decision {
        Decision::Encode(encoding) => Verdict::Quantize { encoding, group: weight.group.clone() },
        Decision::Keep(reason) => Verdict::Keep {
            reason: as_keywords(&reason.to_string()),
            is_surprising: reason.is_surprising(),
        },
        Decision::CopyCodes => unreachable!("no parameter has codes"),
    };
    Ok(decisions.into_iter().zip(&weights).map(verdict).collect())
}

fn guess_weight(
    config: &Settings,
    parameter: &Parameter,
    shapes: &BTreeMap<String, Vec<usize>>,
) -> Weight {
    let mut weight = guess::weight(&config.values, &parameter.name, shapes);
    weight.expert = weight.expert.take().filter(|_| parameter.shape.len() == 2);
    if parameter.kind == ModuleKind::Linear && parameter.shape.len() == 3 {
        guess::make_stack(&mut weight, shapes);
    }
    weight.transposed = parameter.transposed;
    weight.role = match parameter.kind {
        _ if parameter.shape.len() < 2 => Role::Vector,
        ModuleKind::Linear => guess::linear_role(&weight.stem),
        ModuleKind::Embedding => Role::Embedding { tied: false },
        ModuleKind::TiedEmbedding => Role::Embedding { tied: true },
        ModuleKind::Head => Role::Head,
        ModuleKind::Router => Role::Router,
        ModuleKind::Other => Role::Unknown,
    };
    weight
}

//! The planner, which decides the format of each of a model's parameters.

use crate::weights::{Options, choose, format_names};
use crate::with_keywords;
use halfbyte_model::{Format, ModuleKind, Verdict, plan_parameters};
use pyo3::prelude::*;

#[derive(FromPyObject)]
pub(crate) struct Parameter {
    name: String,
    plain_name: String,
    shape: Vec<usize>,
    kind: String,
    transposed: bool,
    identity: usize,
    obstacle: Option<String>,
}

impl Parameter {
    fn convert(self) -> PyResult<halfbyte_model::Parameter> {
        const KINDS: [(&str, ModuleKind); 5] = [
            ("linear", ModuleKind::Linear),
            ("embedding", ModuleKind::Embedding),
            ("head", ModuleKind::Head),
            ("router", ModuleKind::Router),
            ("other", ModuleKind::Other),
        ];
        let Self { name, plain_name, shape, kind, transposed, identity, obstacle } = self;
        let kind = choose("kind", &kind, &KINDS)?;
        Ok(halfbyte_model::Parameter {
            name,
            plain_name,
            shape,
            kind,
            transposed,
            identity,
            obstacle,
        })
    }
}

#[pyclass(frozen, get_all, module = "halfbyte._native")]
pub(crate) struct Quantize {
    format: &'static str,
    group: String,
}

#[pyclass(frozen, get_all, module = "halfbyte._native")]
pub(crate) struct Keep {
    reason: String,
    is_surprising: bool,
}

#[derive(IntoPyObject)]
pub(crate) enum Outcome {
    Quantize(Quantize),
    Keep(Keep),
}

#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Recipe(halfbyte_model::Recipe);

#[pymethods]
impl Recipe {
    #[new]
    fn new(
        format: &str,
        options: Options,
        skip: Vec<String>,
        overrides: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let mut recipe = options.recipe(format)?;
        recipe.skip = skip;
        for (glob, name) in overrides {
            let format = choose(&format!("overrides[{glob:?}]"), &name, &format_names())?;
            recipe.overrides.push((glob, format));
        }
        recipe.encoding().map_err(with_keywords)?;
        Ok(Self(recipe))
    }

    /// Each of the recipe's formats, with the names of the given options that it has a use for.
    fn formats(&self) -> Vec<(&'static str, Vec<&'static str>)> {
        let mut bare = self.0.clone();
        let overrides = std::mem::take(&mut bare.overrides).into_iter().map(|(_, format)| format);
        let formats = bare.format.into_iter().chain(overrides);
        let formats = Vec::from_iter(formats.filter(|&format| format != Format::None));
        let recipes = formats.iter().zip(bare.for_each(&formats));
        recipes.map(|(format, recipe)| (format.name(), Options::names_in(&recipe))).collect()
    }

    fn plan(&self, config: Option<&str>, parameters: Vec<Parameter>) -> PyResult<Vec<Outcome>> {
        let parameters = parameters.into_iter().map(Parameter::convert);
        let parameters = parameters.collect::<PyResult<Vec<_>>>()?;
        let verdicts = plan_parameters(config, &parameters, &self.0).map_err(with_keywords)?;
        Ok(Vec::from_iter(verdicts.into_iter().map(|verdict| match verdict {
            Verdict::Quantize { format, group } => {
                Outcome::Quantize(Quantize { format: format.name(), group })
            }
            Verdict::Keep { reason, is_surprising } => {
                Outcome::Keep(Keep { reason, is_surprising })
            }
        })))
    }
}

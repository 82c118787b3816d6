//! Decides from the headers alone which tensors are quantized, and encodes those.

use super::names::{Role, is_transposed, role};
use crate::checkpoint::{Checkpoint, Sketch, Tensor, float_type};
use crate::observer::summarize;
use crate::{Encoding, Error, Format, Layout, Recipe, Result, Source};
use glob::Pattern;
use halfbyte::Cpu;
use halfbyte::calibrate::Feedback;
use halfbyte::format::{FloatType, Matrix, Packed};
use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::fmt;

/// Why a tensor stays as it is.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Reason {
    NotMatrix,
    Embedding,
    Head,
    Router,
    Unrecognized,
    Stack,
    Type(String),
    Width { columns: usize, block: usize },
    Pattern(String),
    FusedWithSkipped,
}

impl Reason {
    /// Whether the user might expect the tensor to be quantized.
    fn is_surprising(&self) -> bool {
        matches!(self, Self::Stack | Self::Type(_) | Self::Width { .. } | Self::FusedWithSkipped)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NotMatrix => write!(f, "a norm, bias or other vector"),
            Self::Embedding => write!(f, "an embedding table"),
            Self::Head => write!(f, "the output head"),
            Self::Router => write!(f, "a router gate"),
            Self::Unrecognized => {
                write!(f, "not recognized as a Linear weight in a repeated block")
            }
            Self::Stack => {
                write!(f, "a stack of experts, which HalfbyteConfig quantizes in Python")
            }
            Self::Type(dtype) => write!(f, "its type {dtype} is not f32, f16 or bf16"),
            Self::Width { columns, block } => {
                write!(f, "its width {columns} does not divide by {block}")
            }
            Self::Pattern(pattern) => write!(f, "it matches --skip {pattern}"),
            Self::FusedWithSkipped => write!(f, "engines fuse it with a layer that is skipped"),
        }
    }
}

/// A weight to quantize.
pub(crate) struct Target {
    pub(super) tensor: Tensor,
    /// Outputs and inputs.
    pub(super) shape: (usize, usize),
    pub(super) transposed: bool,
    group: String,
}

/// Layers that share a global scale.
#[derive(Default)]
struct Group {
    members: Vec<Tensor>,
    largest: OnceCell<f32>,
}

pub(crate) struct Plan {
    pub(crate) encoding: Encoding,
    /// Whether layers get input scales.
    pub(crate) activations: bool,
    /// The weights that have been clipped so far.
    pub(super) outliers: Cell<usize>,
    /// By tensor name, as is `skipped`.
    pub(super) targets: BTreeMap<String, Target>,
    pub(super) skipped: BTreeMap<String, Reason>,
    groups: BTreeMap<String, Group>,
    patterns: Vec<Pattern>,
}

impl Plan {
    /// Plans for an unquantized source, and reports the layers that cannot be quantized.
    pub(crate) fn new(
        source: &Source,
        checkpoint: &Checkpoint,
        recipe: &Recipe,
        layout: Layout,
    ) -> Result<Self> {
        let (encoding, activations) = (recipe.encoding()?, recipe.activations);
        let (format, multiple) =
            (encoding.scheme().format, layout.width_multiple(encoding.scheme()));
        let patterns = skip_patterns(source, checkpoint, &recipe.skip)?;
        let (mut targets, mut skipped) = (BTreeMap::new(), BTreeMap::new());
        let mut broken_groups = Vec::new();
        for (name, tensor) in &checkpoint.tensors {
            match identify(source, tensor) {
                Ok(target) => match obstacle(&target, multiple, &patterns) {
                    Some(reason) => {
                        skipped.insert(name.clone(), reason);
                        broken_groups.push(target.group);
                    }
                    None => drop(targets.insert(name.clone(), target)),
                },
                Err(reason) => drop(skipped.insert(name.clone(), reason)),
            }
        }
        let broken = targets.extract_if(.., |_, target| broken_groups.contains(&target.group));
        skipped.extend(broken.map(|(name, _)| (name, Reason::FusedWithSkipped)));
        let mut groups = BTreeMap::<_, Group>::new();
        for target in targets.values() {
            groups.entry(target.group.clone()).or_default().members.push(target.tensor.clone());
        }
        let plan = Self {
            encoding,
            activations,
            outliers: Cell::new(0),
            targets,
            skipped,
            groups,
            patterns,
        };
        plan.announce(source);
        if plan.targets.is_empty() {
            return Err(Error::Input(format!(
                "{} has no Linear weight that can become {}; check --format and --skip",
                source.name(),
                format.name()
            )));
        }
        Ok(plan)
    }

    fn announce(&self, source: &Source) {
        let surprises = self.skipped.iter().filter(|(_, reason)| reason.is_surprising());
        let remarks = surprises.map(|(name, reason)| (name.clone(), reason.to_string()));
        summarize(&*source.observer, "not quantizing ", remarks);
    }

    pub(crate) fn quantizes(&self, module: &str) -> bool {
        self.targets.contains_key(&format!("{module}.weight"))
    }

    pub(super) fn sketches(&self) -> Vec<Sketch> {
        let sketch = |Target { tensor, shape, .. }: &Target| Sketch {
            module: tensor.module().into(),
            shape: *shape,
            end_type: self.encoding.end_type(float_type(tensor.dtype).unwrap_or(FloatType::F32)),
            has_input_scale: self.activations,
        };
        self.targets.values().map(sketch).collect()
    }

    /// Whether `--skip` names this tensor.
    pub(crate) fn spares(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| matches(pattern, name))
    }

    /// The quantized form of the target `name`.
    pub(crate) fn encode(
        &self,
        cpu: &Cpu,
        name: &str,
        feedback: Option<&Feedback>,
    ) -> Result<Packed> {
        let Target { tensor, shape: (rows, columns), transposed, group } = &self.targets[name];
        let values = tensor.matrix(*transposed)?;
        let matrix = Matrix::new(values.floats(), *rows, *columns)?;
        let is_shared = self.encoding.scheme().format == Format::Nvfp4;
        let largest = if is_shared { self.groups[group].largest(cpu)? } else { 0.0 };
        let encoded = self.encoding.encode(cpu, matrix, largest, feedback);
        let (packed, outliers) = encoded.map_err(|error| tensor.blame(error))?;
        self.outliers.update(|total| total + outliers);
        Ok(packed)
    }
}

impl Group {
    /// The largest magnitude among the members, or zero for a layer that is alone.
    fn largest(&self, cpu: &Cpu) -> Result<f32> {
        let mut largest = 0f32;
        if self.largest.get().is_none() && self.members.len() > 1 {
            for member in &self.members {
                largest = largest.max(member.scan(cpu, |_| Ok(()))?);
            }
        }
        Ok(*self.largest.get_or_init(|| largest))
    }
}

fn identify(source: &Source, tensor: &Tensor) -> std::result::Result<Target, Reason> {
    let (rows, columns) = match tensor.shape[..] {
        [] | [_] => return Err(Reason::NotMatrix),
        [rows @ (1..), columns @ (1..)] if tensor.name.ends_with(".weight") => (rows, columns),
        [_, _, _] if tensor.name.contains("expert") || tensor.name.contains("moe") => {
            return Err(Reason::Stack);
        }
        _ => return Err(Reason::Unrecognized),
    };
    let group = match role(tensor.module()) {
        Role::Linear { group } => group,
        Role::Embedding => return Err(Reason::Embedding),
        Role::Head => return Err(Reason::Head),
        Role::Router => return Err(Reason::Router),
        Role::Unknown => return Err(Reason::Unrecognized),
    };
    let transposed = is_transposed(&source.config.values, tensor.module());
    let shape = if transposed { (columns, rows) } else { (rows, columns) };
    Ok(Target { tensor: tensor.clone(), shape, transposed, group })
}

fn obstacle(target: &Target, block: usize, patterns: &[Pattern]) -> Option<Reason> {
    let (tensor, columns) = (&target.tensor, target.shape.1);
    if let Some(pattern) = patterns.iter().find(|pattern| matches(pattern, &tensor.name)) {
        Some(Reason::Pattern(pattern.to_string()))
    } else if !tensor.is_float() {
        Some(Reason::Type(tensor.dtype.to_string()))
    } else {
        (!columns.is_multiple_of(block)).then_some(Reason::Width { columns, block })
    }
}

fn skip_patterns(
    source: &Source,
    checkpoint: &Checkpoint,
    globs: &[String],
) -> Result<Vec<Pattern>> {
    let parse = |glob: &String| {
        let pattern = Pattern::new(glob)
            .map_err(|error| Error::Input(format!("--skip {glob} is not a glob: {}", error.msg)))?;
        // A tied head is not stored.
        let mut names = checkpoint.tensors.keys().map(String::as_str).chain(["lm_head.weight"]);
        if names.any(|name| matches(&pattern, name)) {
            return Ok(pattern);
        }
        let model = source.name();
        Err(Error::Input(format!("--skip {glob} matches no tensor of {model}; check the pattern")))
    };
    globs.iter().map(parse).collect()
}

/// Whether `pattern` matches some run of whole parts of a dotted name.
fn matches(pattern: &Pattern, name: &str) -> bool {
    let parts: Vec<_> = name.split('.').collect();
    (0..parts.len())
        .any(|start| (start..parts.len()).any(|end| pattern.matches(&parts[start..=end].join("."))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_parts() {
        let name = "model.layers.10.mlp.down_proj.weight";
        for glob in ["down_proj", "*.down_proj", "layers.10", "model.layers.1?.*", "*down*", name] {
            assert!(matches(&Pattern::new(glob).unwrap(), name), "{glob}");
        }
        for glob in ["layers.1", "down", "layers.0.*"] {
            assert!(!matches(&Pattern::new(glob).unwrap(), name), "{glob}");
        }
    }
}

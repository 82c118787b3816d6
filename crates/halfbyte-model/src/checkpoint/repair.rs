//! What transformers makes of a checkpoint whose tensors are not quite those of its model.

use super::Tensors;
use super::tensor::{Data, Tensor};
use crate::architecture::{Role, Spec, Weight, WeightId};
use crate::observer::summarize;
use crate::{Observer, Result};
use half::{bf16, f16};
use safetensors::Dtype;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// transformers adds or strips these where that makes a name one of the model's.
const BASE_PREFIXES: [&str; 2] = ["model.", "transformer."];

/// A tensor that is read otherwise than it is stored. Serving engines are not so lenient.
pub(crate) struct Repair {
    name: String,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Prefixed,
    Tied,
    Filled,
    Dropped,
}

impl Repair {
    pub(super) fn filled(name: String) -> Self {
        Self { name, kind: Kind::Filled }
    }

    pub(super) fn dropped(name: String) -> Self {
        Self { name, kind: Kind::Dropped }
    }

    /// How `inspect` reports it.
    pub(crate) fn fault(&self) -> String {
        let (name, (problem, _)) = (&self.name, self.kind.words());
        format!("`{name}`: {problem}, which engines refuse; `quantize` and `convert` mend that")
    }
}

impl Kind {
    /// What is wrong with the tensor, and what is done about it.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Prefixed => ("its prefix is unlike the others'", "it is renamed"),
            Self::Tied => ("the tied table is stored only as the head", "it is renamed"),
            Self::Filled => ("it is missing", "it has its initial value, as in transformers"),
            Self::Dropped => ("the config has no place for it", "it is left out"),
        }
    }
}

pub(super) fn announce(observer: &dyn Observer, repairs: &[Repair]) {
    let remark = |repair: &Repair| {
        let (problem, action) = repair.kind.words();
        (repair.name.clone(), format!("{problem}, so {action}"))
    };
    summarize(observer, "", repairs.iter().map(remark));
}

/// Gives each weight that is stored under another name its own.
pub(super) fn rename_aliases(spec: &Spec, tensors: &mut Tensors) -> Vec<Repair> {
    let mut repairs = Vec::new();
    for (id, weight) in spec.weights.iter().enumerate() {
        let parts = format!("{}.", weight.stem)..format!("{}/", weight.stem);
        let is_packed = tensors.range(parts).any(|(_, tensor)| tensor.is_foreign());
        if is_packed || tensors.contains_key(&weight.name) {
            continue;
        }
        let mut aliases = Vec::from_iter(prefixed(&weight.name).map(|name| (name, Kind::Prefixed)));
        if id == spec.embedding.table && spec.head.tied {
            let head = spec.head.table.map(|head| spec.weights[head].name.clone());
            aliases.extend(head.map(|name| (name, Kind::Tied)));
        }
        let is_usable = |tensor: &Tensor| tensor.is_float() && tensor.shape == weight.shape;
        let found = aliases.into_iter().find(|(name, _)| tensors.get(name).is_some_and(is_usable));
        if let Some((name, kind)) = found {
            let tensor = tensors.remove(&name).expect("it was just found");
            tensors.insert(weight.name.clone(), Tensor { name: weight.name.clone(), ..tensor });
            repairs.push(Repair { name, kind });
        }
    }
    repairs
}

fn prefixed(name: &str) -> impl Iterator<Item = String> {
    BASE_PREFIXES.into_iter().map(move |prefix| match name.strip_prefix(prefix) {
        Some(bare) => bare.into(),
        None => format!("{prefix}{name}"),
    })
}

/// The weights that transformers initializes to one number: gains and biases.
pub(super) fn initial_values(spec: &Spec) -> BTreeMap<WeightId, f32> {
    let matrices = spec.products.iter().flat_map(|product| &product.matrices);
    // A router's bias starts at random.
    let matrices = matrices.filter(|matrix| spec.weights[matrix.weight].role != Role::Router);
    let biases = (matrices.map(|matrix| matrix.bias))
        .chain(spec.norms.iter().map(|norm| norm.bias))
        .chain(spec.convolutions.iter().map(|convolution| convolution.bias));
    let gains = spec.norms.iter().filter_map(|norm| Some((norm.gain?, 1.0 - norm.offset)));
    let layer_scales = spec.layers.iter().filter_map(|layer| Some((layer.scale?, 1.0)));
    biases.flatten().map(|bias| (bias, 0.0)).chain(gains).chain(layer_scales).collect()
}

/// A tensor for `weight` that holds `value` throughout, in f32 unless `dtype` is narrower.
pub(super) fn constant(weight: &Weight, value: f32, dtype: Option<Dtype>, path: &Path) -> Tensor {
    let (dtype, element) = match dtype {
        Some(Dtype::F16) => (Dtype::F16, f16::from_f32(value).to_le_bytes().to_vec()),
        Some(Dtype::BF16) => (Dtype::BF16, bf16::from_f32(value).to_le_bytes().to_vec()),
        _ => (Dtype::F32, value.to_le_bytes().to_vec()),
    };
    Tensor {
        name: weight.name.clone(),
        dtype,
        shape: weight.shape.clone(),
        bytes: weight.shape.iter().product::<usize>() * element.len(),
        data: Arc::new(Constant { path: path.into(), element }),
        offset: 0,
    }
}

struct Constant {
    path: PathBuf,
    element: Vec<u8>,
}

impl Data for Constant {
    fn path(&self) -> &Path {
        &self.path
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let bytes = self.element.iter().cycle().skip(offset as usize % self.element.len());
        buffer.iter_mut().zip(bytes).for_each(|(target, &byte)| *target = byte);
        Ok(())
    }
}

//! The names, types and shapes of a GGUF file's tensors.

use super::container::{Declaration, Kind};
use crate::architecture::gguf::GgufTensor;
use crate::architecture::{Spec, Weight, WeightId};
use crate::plan::Plan;
use crate::{Error, Result, Scheme};
use safetensors::Dtype;
use std::collections::BTreeMap;

/// In the order of the weights, with the constants last.
pub(super) fn declare(plan: &Plan, spec: &Spec) -> Result<Vec<Declaration>> {
    let mut all = Vec::<Declaration>::new();
    let mut places = BTreeMap::new();
    for (id, weight) in spec.weights.iter().enumerate() {
        for declaration in weight.gguf.iter().flat_map(|tensor| declare_weight(plan, id, tensor)) {
            let place = *places.entry(declaration.name.clone()).or_insert(all.len());
            // Experts that are stored apart share a tensor, which grows with each.
            match all.get_mut(place) {
                None => all.push(declaration),
                Some(known) if known.kind == declaration.kind => {
                    known.shape[0] = known.shape[0].max(declaration.shape[0])
                }
                Some(_) => {
                    return Err(Error::Unsupported(format!(
                        "gguf cannot hold {} in another type than its layer's other experts; use --layout halfbyte",
                        weight.stem
                    )));
                }
            }
        }
    }
    all.extend(
        spec.gguf.constants.iter().map(|(name, values)| vector(name.to_string(), values.len())),
    );
    Ok(all)
}

/// The weights, and then any global scales.
fn declare_weight(plan: &Plan, id: WeightId, tensor: &GgufTensor) -> Vec<Declaration> {
    let weight = &plan.item(id).weight;
    let header = plan.header(id, 0);
    let (rows, columns) = weight.matrix_shape();
    let count = first_member(weight) + weight.members();
    let is_vector = weight.shape.len() == 1 + usize::from(weight.is_stack());
    let sides = [
        weight.expert.as_ref().map(|_| count),
        Some(tensor.rows.len(rows)),
        (!is_vector).then_some(columns),
    ];
    let shape = sides.into_iter().flatten().collect();
    let mut all = vec![Declaration { name: tensor.name.clone(), kind: kind(plan, id), shape }];
    if let Some(header) = header.filter(|header| header.scheme == Scheme::Nvfp4) {
        all.push(vector(tensor.sibling("scale"), count));
        all.extend(header.has_input_scale.then(|| vector(tensor.sibling("input_scale"), count)));
    }
    all
}

/// Unquantized layers and tables keep their type. llama.cpp needs all else in f32.
pub(super) fn kind(plan: &Plan, id: WeightId) -> Kind {
    let item = plan.item(id);
    match (plan.scheme(id), item.tensor().dtype) {
        (Some(scheme), _) => Kind::of(scheme),
        (None, Dtype::F16) if item.weight.role.can_be_quantized() => Kind::F16,
        (None, Dtype::BF16) if item.weight.role.can_be_quantized() => Kind::BF16,
        (None, _) => Kind::F32,
    }
}

/// The place of a weight's first matrix among its layer's experts.
pub(super) fn first_member(weight: &Weight) -> usize {
    weight.expert.as_ref().and_then(|place| place.index).unwrap_or(0)
}

fn vector(name: String, len: usize) -> Declaration {
    Declaration { name, kind: Kind::F32, shape: vec![len] }
}

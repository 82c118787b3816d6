//! Finds the stored tensors behind the modules that peft names.

use super::merged::{LowRank, merged};
use super::{Adapter, Update, unmergeable};
use crate::Result;
use crate::architecture::{Projection, Spec, Weight};
use crate::checkpoint::{Tensor, Tensors};
use std::collections::BTreeMap;
use std::ops::Range;

/// Parts of a name that transformers adds, drops or reorders as it loads a checkpoint.
const WRAPPERS: [&str; 4] = ["model", "language_model", "transformer", "base_layer"];

/// The stored names, by what is left of them without wrappers. None stands for an ambiguous one.
pub(super) struct Names(BTreeMap<String, Option<String>>);

impl Names {
    pub(super) fn new(tensors: &Tensors) -> Self {
        let mut names = BTreeMap::new();
        for name in tensors.keys() {
            names.entry(bare(name)).and_modify(|known| *known = None).or_insert(Some(name.clone()));
        }
        Self(names)
    }

    pub(super) fn find(&self, name: &str) -> Option<&String> {
        self.0.get(&bare(name))?.as_ref()
    }
}

fn bare(name: &str) -> String {
    let parts = name.split('.').filter(|part| !WRAPPERS.contains(part));
    Vec::from_iter(parts).join(".").replace("block_sparse_moe", "mlp")
}

pub(super) fn is_head(name: &str) -> bool {
    bare(name) == "lm_head.weight"
}

pub(super) fn is_embedding(name: &str) -> bool {
    ["embed_tokens.weight", "wte.weight"].contains(&&*bare(name))
}

/// Gives a head that was tied a tensor of its own.
pub(super) fn store_head(spec: Option<&Spec>, tensors: &mut Tensors) {
    let described = spec.and_then(|spec| Some(&*spec.weights[spec.head.table?].name));
    let name = described.unwrap_or("lm_head.weight");
    if tensors.keys().any(|stored| stored == name || is_head(stored)) {
        return;
    }
    if let Some(table) = tensors.values().find(|tensor| is_embedding(&tensor.name)) {
        tensors.insert(name.into(), Tensor { name: name.into(), ..table.clone() });
    }
}

/// Replaces the tensors that one update changes.
pub(super) fn merge(
    adapter: &Adapter,
    module: &str,
    update: &Update,
    names: &Names,
    spec: Option<&Spec>,
    tensors: &mut Tensors,
) -> Result<()> {
    let factors = Factors::read(adapter, module, update)?;
    let Some(name) = names.find(&format!("{module}.weight")) else {
        return merge_experts(adapter, module, &factors, spec, tensors);
    };
    let stored = &tensors[name];
    let described = spec.and_then(|spec| spec.weights.iter().find(|weight| weight.name == *name));
    let (outputs, inputs) = (factors.outputs, factors.inputs);
    let is_transposed = match described {
        _ if update.is_embedding => true,
        Some(weight) => weight.transposed,
        None if outputs == inputs => adapter.config.fan_in_fan_out,
        None => stored.shape == [inputs, outputs],
    };
    let shape = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
    if stored.shape != shape || !stored.is_float() {
        return Err(adapter.misfit(module, &shape, stored));
    }
    let scale = adapter.config.scale(module, factors.rank);
    let mut low_rank = factors.of_expert(0, 1, 0..outputs, scale, is_transposed);
    if let Some(magnitudes) = &update.magnitudes {
        if is_transposed || magnitudes.len() != outputs {
            return Err(unmergeable(&adapter.path, format!("DoRA on the columns of `{module}`")));
        }
        low_rank.magnitudes = magnitudes.to_f32()?;
    }
    tensors.insert(name.clone(), merged(stored, vec![low_rank], &adapter.cpu));
    Ok(())
}

/// peft names only the experts' module, so the factors' shapes must tell its two stacks apart.
fn merge_experts(
    adapter: &Adapter,
    module: &str,
    factors: &Factors,
    spec: Option<&Spec>,
    tensors: &mut Tensors,
) -> Result<()> {
    let holder = module.trim_end_matches(".base_layer");
    let is_in_mixture = |weight: &&Weight| {
        let is_matrix = weight.shape.len() == 2 + usize::from(weight.is_stack());
        weight.expert.is_some() && is_matrix && layer_of(&weight.name) == layer_of(holder)
    };
    let weights = spec.iter().flat_map(|spec| &spec.weights).filter(is_in_mixture);
    let fitting =
        Vec::from_iter(weights.filter_map(|weight| Some((weight, factors.rows_for(weight)?))));
    let count = |weight: &Weight| match weight.expert.as_ref().and_then(|place| place.index) {
        Some(index) => index + 1,
        None => weight.shape[0],
    };
    let experts = fitting.iter().map(|(weight, _)| count(weight)).max().unwrap_or(0);
    if !holder.ends_with("experts") || experts == 0 || !factors.rank.is_multiple_of(experts) {
        return Err(adapter.stray(module));
    }
    for (weight, rows) in fitting {
        let is_gate_up = factors.inputs == spec.map_or(0, |spec| spec.hidden)
            && factors.outputs != factors.inputs;
        let parameter = if is_gate_up { "gate_up_proj" } else { "down_proj" };
        let scale = adapter.config.scale(&format!("{holder}.{parameter}"), factors.rank / experts);
        let members = match weight.expert.as_ref().and_then(|place| place.index) {
            Some(index) => index..index + 1,
            None => 0..experts,
        };
        let update =
            |member| factors.of_expert(member, experts, rows.clone(), scale, weight.transposed);
        let stored = tensors
            .get_mut(&weight.name)
            .filter(|stored| stored.is_float() && stored.shape == weight.shape);
        let stored = stored.ok_or_else(|| adapter.stray(module))?;
        *stored = merged(stored, members.map(update).collect(), &adapter.cpu);
    }
    Ok(())
}

fn layer_of(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse().ok())
}

/// A (rank × inputs) and B (outputs × rank). For experts, the rank counts all of theirs.
struct Factors {
    a: Vec<f32>,
    b: Vec<f32>,
    rank: usize,
    inputs: usize,
    outputs: usize,
}

impl Factors {
    fn read(adapter: &Adapter, module: &str, update: &Update) -> Result<Self> {
        let (Some(a), Some(b)) = (&update.a, &update.b) else {
            let problem = format!("`{module}` lacks one of its factors; save the adapter again");
            return Err(crate::Error::malformed(&adapter.path, problem));
        };
        match (&a.shape[..], &b.shape[..]) {
            (&[rank, inputs], &[outputs, b_rank]) if rank == b_rank && a.len() * b.len() > 0 => {
                Ok(Self { a: a.to_f32()?, b: b.to_f32()?, rank, inputs, outputs })
            }
            _ => Err(unmergeable(
                &adapter.path,
                format!("factors of {:?} and {:?} for `{module}`", b.shape, a.shape),
            )),
        }
    }

    /// The rows of B that belong to an expert's weight, if any do.
    fn rows_for(&self, weight: &Weight) -> Option<Range<usize>> {
        let (rows, columns) = weight.matrix_shape();
        let (start, total) = match weight.expert.as_ref()?.projection {
            Projection::Gate => (0, 2 * rows),
            Projection::Up => (rows, 2 * rows),
            _ => (0, rows),
        };
        ((total, columns) == (self.outputs, self.inputs)).then_some(start..start + rows)
    }

    /// One expert has consecutive rows of A, but every `experts`-th column of B.
    fn of_expert(
        &self,
        expert: usize,
        experts: usize,
        rows: Range<usize>,
        scale: f32,
        is_transposed: bool,
    ) -> LowRank {
        let rank = self.rank / experts;
        let columns =
            |row: usize| self.b[row * self.rank..][expert..self.rank].iter().step_by(experts);
        let by_output = rows.flat_map(columns).map(|value| value * scale).collect();
        let a = &self.a[expert * rank * self.inputs..][..rank * self.inputs];
        let by_input = crate::checkpoint::tensor::transpose(a, self.inputs);
        let (by_row, by_column) =
            if is_transposed { (by_input, by_output) } else { (by_output, by_input) };
        LowRank { rank, by_row, by_column, magnitudes: Vec::new() }
    }
}

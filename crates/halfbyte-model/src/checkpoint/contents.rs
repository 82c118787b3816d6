//! A checkpoint's tensors, gathered by matrix and checked against the model's description.

use super::inventory::Stored;
use super::tensor::module_of;
use super::{Item, Repair, Storage, StoredMatrix, Tensors, repair};
use crate::Error;
use crate::architecture::guess::{self, is_cache_scale, is_derived_buffer};
use crate::architecture::{Role, Spec, Weight};
use crate::settings::Settings;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The tensors that have no weight yet.
pub(super) struct Contents {
    dense: Tensors,
    /// By [`Weight::stem`].
    packed: BTreeMap<String, Vec<StoredMatrix>>,
    stacks: BTreeSet<String>,
}

impl Contents {
    /// Gathers the tensors of each quantized matrix. It also returns the faults of broken ones.
    pub(super) fn sort(
        mut dense: Tensors,
        storage: Option<Storage>,
        stacks: BTreeSet<String>,
        spec: Option<&Spec>,
    ) -> (Self, Vec<Error>) {
        let (mut packed, mut broken) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        let weights = spec.iter().flat_map(|spec| &spec.weights);
        let shapes =
            BTreeMap::from_iter(weights.map(|weight| (&*weight.stem, weight.matrix_shape())));
        let modules = BTreeSet::from_iter(dense.values().map(|tensor| tensor.module().to_owned()));
        let mut modules = Vec::from_iter(modules);
        // This puts a stack's members in their order.
        modules.sort_by_key(String::len);
        for module in modules {
            let Some(storage) = storage else { break };
            let Some(codes) = storage.codes(&dense, &module) else { continue };
            let parent = module.rsplit_once('.').map(|(parent, _)| parent);
            let stem = parent.filter(|&parent| stacks.contains(parent)).unwrap_or(&module);
            match storage.locate(&dense, codes, shapes.get(stem).copied()) {
                Ok(matrix) => {
                    matrix.tensors().for_each(|tensor| drop(dense.remove(&tensor.name)));
                    packed.entry(stem.to_owned()).or_default().push(matrix);
                }
                // One fault is enough for all that belongs to a broken matrix.
                Err(error) => {
                    let inside = format!("{module}.")..format!("{module}/");
                    dense.extract_if(inside, |_, _| true).for_each(drop);
                    broken.push(error);
                }
            }
        }
        (Self { dense, packed, stacks }, broken)
    }

    /// Makes the tensors those of `spec`, as transformers would. Where that would take random
    /// weights, or drop a part of a layer, it changes nothing and gives the first such problem.
    pub(super) fn reconcile(&mut self, spec: &Spec, path: &Path) -> Result<Vec<Repair>, String> {
        let initial_values = repair::initial_values(spec);
        let mut absent = Vec::new();
        for (id, weight) in spec.weights.iter().enumerate() {
            if !self.holds(weight)? {
                let missing = || format!("`{}` is missing", weight.name);
                absent.push((weight, *initial_values.get(&id).ok_or_else(missing)?));
            }
        }
        let (dense, packed) = self.leftovers(spec);
        let incomplete =
            BTreeSet::from_iter(absent.iter().map(|(weight, _)| module_of(&weight.name)));
        for tensor in dense.iter().map(|name| &self.dense[name]) {
            let module = tensor.module();
            let is_beside_codes =
                self.packed.contains_key(module) && !tensor.name.ends_with(".bias");
            // Beside an absent tensor, it is probably that one under a wrong name.
            if tensor.is_foreign() || is_beside_codes || incomplete.contains(module) {
                return Err(format!("`{}` is left over", tensor.name));
            }
        }

        let mut repairs = Vec::new();
        for name in dense {
            self.dense.remove(&name);
            repairs.push(Repair::dropped(name));
        }
        for stem in packed {
            self.packed.remove(&stem);
            repairs.push(Repair::dropped(stem));
        }
        let vector =
            self.dense.values().find(|tensor| tensor.is_float() && tensor.shape.len() == 1);
        let dtype = vector.map(|tensor| tensor.dtype);
        for (weight, value) in absent {
            self.dense.insert(weight.name.clone(), repair::constant(weight, value, dtype, path));
            repairs.push(Repair::filled(weight.name.clone()));
        }
        Ok(repairs)
    }

    /// Whether `weight` is stored. Another shape is a problem.
    fn holds(&self, weight: &Weight) -> Result<bool, String> {
        let Weight { name, shape, stem, .. } = weight;
        let Some(matrices) = self.packed.get(stem) else {
            return match self.dense.get(name) {
                Some(tensor) if tensor.shape != *shape => {
                    Err(format!("`{name}` has shape {:?}, not {shape:?}", tensor.shape))
                }
                tensor => Ok(tensor.is_some()),
            };
        };
        let count = matrices.len();
        let wanted = weight.matrix_shape();
        let mut shapes = matrices.iter().map(|matrix| matrix.header.shape);
        if let Some(found) = shapes.find(|&found| found != wanted) {
            Err(format!("the codes of `{stem}` stand for {found:?}, not {wanted:?}"))
        } else if count != weight.members() {
            Err(format!("`{stem}` has {count} experts, not {}", weight.members()))
        } else if weight.role == Role::Vector {
            Err(format!("`{stem}` is quantized, which only a matrix can be"))
        } else {
            Ok(true)
        }
    }

    /// The names of the tensors, and the stems of the quantized matrices, that lie within the model
    /// and have no place there.
    fn leftovers(&self, spec: &Spec) -> (Vec<String>, Vec<String>) {
        let stems = BTreeSet::from_iter(spec.weights.iter().map(|weight| &weight.stem));
        let unpacked = spec.weights.iter().filter(|weight| !self.packed.contains_key(&weight.stem));
        let names = BTreeSet::from_iter(unpacked.map(|weight| &weight.name));
        let is_harmless =
            |name: &str| spec.tolerates(name) || is_derived_buffer(name) || is_cache_scale(name);
        let dense = self.dense.keys().filter(|&name| !names.contains(name) && !is_harmless(name));
        let packed = self.packed.keys().filter(|&stem| !stems.contains(stem));
        let packed = packed.filter(|stem| !is_harmless(&format!("{stem}.weight")));
        (dense.cloned().collect(), packed.cloned().collect())
    }

    pub(super) fn take(&mut self, weight: Weight) -> Option<Item> {
        let packed = self.packed.remove(&weight.stem).map(Stored::Packed);
        let stored = packed.or_else(|| self.dense.remove(&weight.name).map(Stored::Dense))?;
        Some(Item::new(weight, stored))
    }

    /// Describes all that is left by its names.
    pub(super) fn guess(self, config: &Settings) -> Vec<Item> {
        let mut shapes = BTreeMap::from_iter(
            self.dense.values().map(|tensor| (tensor.name.clone(), tensor.shape.clone())),
        );
        let mut all = Vec::from_iter(
            self.dense.into_iter().map(|(name, tensor)| (name, Stored::Dense(tensor))),
        );
        for (stem, matrices) in self.packed {
            let (rows, columns) = matrices[0].header.shape;
            let (name, shape) = match self.stacks.contains(&stem) {
                true => (stem, vec![matrices.len(), rows, columns]),
                false => (format!("{stem}.weight"), vec![rows, columns]),
            };
            shapes.insert(name.clone(), shape);
            all.push((name, Stored::Packed(matrices)));
        }
        all.sort_by(|a, b| a.0.cmp(&b.0));
        let describe = |(name, stored): (String, Stored)| {
            let mut weight = guess::weight(&config.values, &name, &shapes);
            if let Stored::Packed(_) = stored {
                if weight.transposed {
                    weight.shape.reverse();
                }
                if weight.shape.len() == 3 {
                    guess::make_stack(&mut weight, &shapes);
                }
            }
            Item::new(weight, stored)
        };
        all.into_iter().map(describe).collect()
    }
}

//! Pairs each of a checkpoint's tensors with the [`Weight`] that it stores, before any is read.

use super::reader::Checkpoint;
use super::{Storage, StoredMatrix, Tensor, Tensors, Values, fp8, stack};
use crate::architecture::guess::{self, is_cache_scale, is_derived_buffer};
use crate::architecture::{self, Role, Spec, Weight};
use crate::settings::Settings;
use crate::source::Precision;
use crate::{Error, Result, Source};
use halfbyte::Cpu;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) enum Stored {
    Dense(Tensor),
    /// One matrix, or the members of a stack.
    Packed(Vec<StoredMatrix>),
}

/// A weight and its data.
pub(crate) struct Item {
    pub(crate) weight: Weight,
    pub(crate) stored: Stored,
}

pub(crate) struct Inventory {
    /// The only shard, or the index.
    pub(crate) path: PathBuf,
    /// The size of all tensors.
    pub(crate) bytes: u64,
    pub(crate) storage: Option<Storage>,
    /// Absent if the weights are guessed from their names.
    pub(crate) spec: Option<Arc<Spec>>,
    /// The spec's weights in their order, and then all else.
    pub(crate) items: Vec<Item>,
}

/// An inventory, and what is wrong with it.
pub(crate) struct Survey {
    pub(crate) inventory: Inventory,
    /// The faults of quantized matrices, which the inventory leaves out.
    pub(crate) broken: Vec<Error>,
    /// Why the config does not describe the tensors.
    pub(crate) disagreement: Option<Error>,
}

impl Inventory {
    /// For a model that must be of a known family.
    pub(crate) fn open_described(source: &Source) -> Result<(Self, Arc<Spec>)> {
        let inventory = Survey::new(source, true)?.into_result()?;
        let spec = inventory.spec.clone().expect("a missing spec is a disagreement");
        Ok((inventory, spec))
    }

    pub(crate) fn packed(&self) -> impl Iterator<Item = (&Weight, &StoredMatrix)> {
        self.items.iter().flat_map(|item| item.packed().iter().map(|matrix| (&item.weight, matrix)))
    }

    pub(crate) fn dense(&self) -> impl Iterator<Item = (&Weight, &Tensor)> {
        self.items.iter().filter_map(|item| Some((&item.weight, item.dense()?)))
    }

    /// The items that the spec does not describe.
    pub(crate) fn extras(&self) -> &[Item] {
        &self.items[self.spec.as_ref().map_or(0, |spec| spec.weights.len())..]
    }
}

impl Item {
    pub(crate) fn dense(&self) -> Option<&Tensor> {
        match &self.stored {
            Stored::Dense(tensor) => Some(tensor),
            Stored::Packed(_) => None,
        }
    }

    pub(crate) fn packed(&self) -> &[StoredMatrix] {
        match &self.stored {
            Stored::Dense(_) => &[],
            Stored::Packed(matrices) => matrices,
        }
    }

    /// Its size in the file.
    pub(crate) fn bytes(&self) -> usize {
        match &self.stored {
            Stored::Dense(tensor) => tensor.stored().1,
            Stored::Packed(matrices) => matrices.iter().map(StoredMatrix::bytes).sum(),
        }
    }

    /// The tensor that errors name.
    pub(crate) fn tensor(&self) -> &Tensor {
        match &self.stored {
            Stored::Dense(tensor) => tensor,
            Stored::Packed(matrices) => matrices[0].tensors().next().expect("a matrix has codes"),
        }
    }

    /// One of its matrices, with a row per output.
    pub(crate) fn values(&self, cpu: &Cpu, member: usize) -> Result<Values> {
        match &self.stored {
            Stored::Packed(matrices) => {
                Ok(Values::F32(matrices[member].read()?.packed.decode(cpu)))
            }
            Stored::Dense(tensor) if self.weight.is_stack() => {
                tensor.member(member, tensor.name.clone()).matrix(self.weight.transposed)
            }
            Stored::Dense(tensor) => tensor.matrix(self.weight.transposed),
        }
    }
}

impl Survey {
    /// With `insists`, the model must be one that the decoder runs.
    pub(crate) fn new(source: &Source, insists: bool) -> Result<Self> {
        let storage = Storage::of(source)?;
        let checkpoint = Checkpoint::open(source)?;
        let (bytes, Checkpoint { path, mut tensors }) = (checkpoint.bytes(), checkpoint);
        match source.precision() {
            Some(Precision::Fp8) => fp8::widen(source, &mut tensors)?,
            Some(Precision::Mxfp4) => stack::adopt_mxfp4(&mut tensors)?,
            None => {}
        }
        let stacks = if storage.is_some() { stack::unstack(&mut tensors) } else { BTreeSet::new() };
        let (spec, mut disagreement) = match describe(&source.config, &tensors, insists) {
            Ok(spec) => (spec, None),
            Err(error) => (None, Some(error)),
        };
        let (mut contents, broken) = Contents::sort(tensors, storage, stacks, spec.as_ref());
        let mut spec = spec.filter(|_| broken.is_empty());
        if let Some(problem) = spec.as_ref().and_then(|spec| contents.disagreement(spec)) {
            let problem =
                format!("the tensors disagree with config.json, as {problem}; correct the config");
            disagreement = Some(Error::malformed(&path, problem));
            spec = None;
        }
        let described = spec.iter().flat_map(|spec| &spec.weights);
        let mut items =
            Vec::from_iter(described.filter_map(|weight| contents.take(weight.clone())));
        items.extend(contents.guess(&source.config));
        let inventory = Inventory { path, bytes, storage, spec: spec.map(Arc::new), items };
        Ok(Self { inventory, broken, disagreement })
    }

    pub(crate) fn into_result(self) -> Result<Inventory> {
        self.broken.into_iter().chain(self.disagreement).next().map_or(Ok(self.inventory), Err)
    }
}

/// The model's spec. Unless the caller insists, models with custom code, another kind of head or a
/// setting that is not implemented have none.
fn describe(config: &Settings, tensors: &Tensors, insists: bool) -> Result<Option<Spec>> {
    const HEADS: [&str; 3] = ["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"];
    let names = tensors.keys().cloned().collect();
    if insists {
        return Spec::new(config, &names).map(Some);
    }
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    let predicts_tokens =
        classes.iter().all(|class| HEADS.iter().any(|head| class.ends_with(head)));
    if !predicts_tokens || config.raw("auto_map").is_some() || !architecture::is_known(config) {
        return Ok(None);
    }
    let spec = match Spec::new(config, &names) {
        Err(Error::Unsupported(_)) => return Ok(None),
        spec => spec?,
    };
    let ends = [Some(spec.embedding.table), spec.norms[spec.head.norm.0].gain];
    let has_usual_names =
        ends.into_iter().flatten().any(|id| names.contains(&spec.weights[id].name));
    Ok(has_usual_names.then_some(spec))
}

/// The tensors that have no weight yet.
struct Contents {
    dense: Tensors,
    /// By [`Weight::stem`].
    packed: BTreeMap<String, Vec<StoredMatrix>>,
    stacks: BTreeSet<String>,
}

impl Contents {
    /// Gathers the tensors of each quantized matrix. It also returns the faults of broken ones.
    fn sort(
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

    /// The first way in which the tensors are not those of `spec`.
    fn disagreement(&self, spec: &Spec) -> Option<String> {
        let mut claimed = BTreeSet::new();
        for weight in &spec.weights {
            let Weight { name, shape, stem, .. } = weight;
            match (self.packed.get(stem), self.dense.get(name)) {
                (Some(matrices), _) => {
                    let (count, wanted) = (matrices.len(), weight.matrix_shape());
                    let odd = matrices
                        .iter()
                        .map(|matrix| matrix.header.shape)
                        .find(|&found| found != wanted);
                    if let Some(found) = odd {
                        return Some(format!(
                            "the codes of `{stem}` stand for {found:?}, not {wanted:?}"
                        ));
                    } else if count != weight.members() {
                        return Some(format!(
                            "`{stem}` has {count} experts, not {}",
                            weight.members()
                        ));
                    } else if weight.role == Role::Vector {
                        return Some(format!("`{stem}` is quantized, which only a matrix can be"));
                    }
                    claimed.insert((true, stem));
                }
                (None, Some(tensor)) if tensor.shape == *shape => {
                    claimed.insert((false, name));
                }
                (None, Some(tensor)) => {
                    return Some(format!("`{name}` has shape {:?}, not {shape:?}", tensor.shape));
                }
                (None, None) => return Some(format!("`{name}` is missing")),
            }
        }
        let dense = self.dense.keys().filter(|&name| !claimed.contains(&(false, name))).cloned();
        let packed = self.packed.keys().filter(|&stem| !claimed.contains(&(true, stem)));
        let is_harmless =
            |name: &str| spec.tolerates(name) || is_derived_buffer(name) || is_cache_scale(name);
        let left = dense
            .chain(packed.map(|stem| format!("{stem}.weight")))
            .find(|name| !is_harmless(name));
        left.map(|name| format!("`{name}` is left over"))
    }

    fn take(&mut self, weight: Weight) -> Option<Item> {
        let packed = self.packed.remove(&weight.stem).map(Stored::Packed);
        let stored = packed.or_else(|| self.dense.remove(&weight.name).map(Stored::Dense))?;
        Some(Item { weight, stored })
    }

    /// Describes all that is left by its names.
    fn guess(self, config: &Settings) -> Vec<Item> {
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
            Item { weight, stored }
        };
        all.into_iter().map(describe).collect()
    }
}

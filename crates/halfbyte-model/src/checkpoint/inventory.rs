//! Pairs each of a checkpoint's tensors with the [`Weight`] that it stores, before any is read.

use super::adapter::Adapter;
use super::contents::Contents;
use super::reader::Checkpoint;
use super::{
    Factors, Repair, Storage, StoredMatrix, Tensor, Tensors, Values, fp8, gguf, repair, stack,
};
use crate::architecture::{self, Spec, Weight};
use crate::settings::Settings;
use crate::source::Precision;
use crate::{Error, Observer, Result, Source};
use halfbyte::Cpu;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

pub(crate) enum Stored {
    Dense(Tensor),
    /// One matrix, or the members of a stack.
    Packed(Vec<StoredMatrix>),
}

/// A weight and its data.
pub(crate) struct Item {
    pub(crate) weight: Weight,
    stored: Stored,
    /// Stands for the stored tensor, once calibration has folded scales into it.
    rescaled: OnceLock<Tensor>,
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
    /// How the items differ from the stored tensors.
    pub(crate) repairs: Vec<Repair>,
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
        let inventory = Survey::new(source, true)?.into_result(&*source.observer)?;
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
    pub(super) fn new(weight: Weight, stored: Stored) -> Self {
        Self { weight, stored, rescaled: OnceLock::new() }
    }

    /// Makes every later reader get its floats times `factors`. It may be called once.
    pub(crate) fn rescale(&self, factors: Factors) {
        let was_unset = self.rescaled.set(self.tensor().rescaled(factors)).is_ok();
        assert!(was_unset, "{} belongs to two layers", self.weight.name);
    }

    pub(crate) fn dense(&self) -> Option<&Tensor> {
        match &self.stored {
            Stored::Dense(_) => Some(self.tensor()),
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
            Stored::Dense(tensor) => self.rescaled.get().unwrap_or(tensor),
            Stored::Packed(matrices) => matrices[0].tensors().next().expect("a matrix has codes"),
        }
    }

    /// One of its matrices, with a row per output.
    pub(crate) fn values(&self, cpu: &Cpu, member: usize) -> Result<Values> {
        let tensor = self.tensor();
        match &self.stored {
            Stored::Packed(matrices) => {
                Ok(Values::F32(matrices[member].read()?.packed.decode(cpu)))
            }
            Stored::Dense(_) if self.weight.is_stack() => {
                tensor.member(member, tensor.name.clone()).matrix(self.weight.transposed)
            }
            Stored::Dense(_) => tensor.matrix(self.weight.transposed),
        }
    }
}

impl Survey {
    /// With `insists`, the model must be one that the decoder runs.
    pub(crate) fn new(source: &Source, insists: bool) -> Result<Self> {
        let storage = Storage::of(source)?;
        let (checkpoint, mut stacks) = match source.gguf() {
            Some(file) => gguf::open(source, file)?,
            None => (Checkpoint::open(source)?, BTreeSet::new()),
        };
        source.confirm_weights();
        let Checkpoint { path, mut tensors, bytes } = checkpoint;
        match source.precision() {
            Some(Precision::Fp8) => fp8::widen(source, &mut tensors)?,
            Some(Precision::Mxfp4) => stack::adopt_mxfp4(&mut tensors)?,
            None => {}
        }
        if storage.is_some() {
            stacks.extend(stack::unstack(&mut tensors));
        }
        let mut repairs = Vec::new();
        let mut described = describe(&source.config, &tensors, insists);
        if let Ok(Some(spec)) = &described {
            repairs = repair::rename_aliases(spec, &mut tensors);
        }
        if let Some(folder) = &source.adapter {
            let spec = described.as_ref().ok().and_then(Option::as_ref);
            Adapter::open(folder)?.merge(spec, &mut tensors)?;
        }
        if !repairs.is_empty() || source.adapter.is_some() {
            described = describe(&source.config, &tensors, insists);
        }
        let (spec, mut disagreement) = match described {
            Ok(spec) => (spec, None),
            Err(error) => (None, Some(error)),
        };
        let (mut contents, broken) = Contents::sort(tensors, storage, stacks, spec.as_ref());
        let mut spec = spec.filter(|_| broken.is_empty());
        match spec.as_ref().map(|spec| contents.reconcile(spec, &path)) {
            Some(Ok(more)) => repairs.extend(more),
            Some(Err(problem)) => {
                let problem = format!(
                    "the tensors disagree with config.json, as {problem}; correct the config"
                );
                disagreement = Some(Error::malformed(&path, problem));
                spec = None;
            }
            None => {}
        }
        let described = spec.iter().flat_map(|spec| &spec.weights);
        let mut items =
            Vec::from_iter(described.filter_map(|weight| contents.take(weight.clone())));
        items.extend(contents.guess(&source.config));
        let inventory =
            Inventory { path, bytes, storage, spec: spec.map(Arc::new), items, repairs };
        Ok(Self { inventory, broken, disagreement })
    }

    /// The first fault, or else the inventory, with a note on each kind of repair.
    pub(crate) fn into_result(self, observer: &dyn Observer) -> Result<Inventory> {
        if let Some(fault) = self.broken.into_iter().chain(self.disagreement).next() {
            return Err(fault);
        }
        repair::announce(observer, &self.inventory.repairs);
        Ok(self.inventory)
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
    let is_stored = |weight: &Weight| {
        names.contains(&weight.name) || names.contains(&format!("{}.weight_packed", weight.stem))
    };
    let has_usual_names = ends.into_iter().flatten().any(|id| is_stored(&spec.weights[id]));
    Ok(has_usual_names.then_some(spec))
}

//! Finds a checkpoint's quantized layers from its headers, and reads them.

use super::{
    Checkpoint, Entry, Layout, Quantized, Sketch, Storage, Tensor, Tensors, bitsandbytes,
    compressed, float_type,
};
use crate::quantize::names::{Role, role};
use crate::{Format, Result};
use halfbyte::format::{Blockwise, FloatType, Levels, Nvfp4, Packed, Q8_0};
use safetensors::Dtype;
use std::collections::{BTreeMap, BTreeSet};

/// Far above any real layer, and low enough that no product of sizes overflows.
const MAX_SIDE: usize = 1 << 28;
const STACKED: &str = ".stacked_";

/// A quantized layer whose tensors all exist and fit each other.
#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) storage: Storage,
    pub(crate) sketch: Sketch,
    /// In the order of [`Storage::entries`].
    pub(crate) parts: Vec<Tensor>,
}

/// A checkpoint's tensors, sorted into quantized layers and the rest.
pub(crate) struct Contents {
    pub(crate) layers: Vec<Result<Stored>>,
    pub(crate) others: Vec<Tensor>,
    /// Whether some layers are members of a stack of experts.
    pub(crate) has_stacks: bool,
}

impl Storage {
    /// The codes of `module`, if it is quantized.
    pub(crate) fn codes<'a>(self, tensors: &'a Tensors, module: &str) -> Option<&'a Tensor> {
        let get = |leaf: &str| tensors.get(&format!("{module}.{leaf}"));
        match self.layout {
            Layout::ModelOpt => get("weight").filter(|codes| codes.dtype == Dtype::U8),
            Layout::Bitsandbytes => get("weight")
                .filter(|codes| codes.dtype == Dtype::U8 || get("weight.absmax").is_some()),
            _ => get("weight_packed"),
        }
    }

    /// Finds the other tensors that go with `codes`. `expected` is the layer's shape, which is used
    /// only if they do not tell.
    pub(crate) fn locate(
        mut self,
        tensors: &Tensors,
        codes: &Tensor,
        expected: Option<(usize, usize)>,
    ) -> Result<Stored> {
        let module = codes.module();
        let get = |leaf: &str| tensors.get(&format!("{module}.{leaf}"));
        let shape = match (self.layout, self.scheme.blocks) {
            (Layout::Bitsandbytes, _) => return bitsandbytes::locate(self, tensors, codes),
            (Layout::CompressedTensors, Some(_)) => compressed::shape(&mut self, tensors, codes)?,
            _ => match (&codes.shape[..], expected) {
                (&[rows, bytes], _) => (rows, self.columns_in(bytes.min(MAX_SIDE))),
                ([_], Some(shape)) => shape,
                _ => {
                    return Err(
                        codes.fault(format!("has shape {:?}, which is no matrix", codes.shape))
                    );
                }
            },
        };
        let ends = get("weight_max").or(get("weight_scale"));
        let end_type = ends.and_then(|ends| float_type(ends.dtype)).unwrap_or(FloatType::F32);
        let is_optional = self.layout == Layout::Halfbyte && self.scheme.format == Format::Nvfp4;
        let has_input_scale = self.activations || is_optional && get("input_scale").is_some();
        let sketch = Sketch { module: module.into(), shape, end_type, has_input_scale };
        check_shape(codes, shape)?;
        let parts = self.entries(&sketch).into_iter().map(|entry| fetch(tensors, codes, &entry));
        Ok(Stored { storage: self, parts: parts.collect::<Result<_>>()?, sketch })
    }

    fn columns_in(self, bytes: usize) -> usize {
        match (self.scheme.format, self.scheme.blocks) {
            (Format::Q8_0, _) => bytes / Q8_0::BLOCK_BYTES * Q8_0::BLOCK,
            (Format::Blockwise(Levels::Q4_0), _) => {
                bytes / Blockwise::Q4_0_BLOCK_BYTES * Q8_0::BLOCK
            }
            (_, Some(blocks)) => bytes * 8 / blocks.bits() as usize,
            _ => 2 * bytes,
        }
    }
}

pub(super) fn check_shape(codes: &Tensor, (rows, columns): (usize, usize)) -> Result<()> {
    if [rows, columns].iter().all(|side| (1..MAX_SIDE).contains(side)) {
        return Ok(());
    }
    Err(codes.fault(format!("cannot stand for {rows} × {columns} weights")))
}

pub(super) fn sibling<'a>(tensors: &'a Tensors, codes: &Tensor, name: &str) -> Result<&'a Tensor> {
    tensors.get(name).ok_or_else(|| codes.fault(format!("is there, but `{name}` is missing")))
}

pub(super) fn fetch(tensors: &Tensors, codes: &Tensor, entry: &Entry) -> Result<Tensor> {
    let tensor = sibling(tensors, codes, &entry.name)?;
    // Tools differ in how they store a single number.
    let is_number = entry.dtype == Dtype::F32 && entry.shape.len() < 2 && entry.bytes() == 4;
    if is_number && tensor.is_float() && tensor.len() == 1 {
        Ok(tensor.clone())
    } else if tensor.shape != entry.shape {
        Err(tensor.fault(format!("has shape {:?}, not {:?}", tensor.shape, entry.shape)))
    } else if tensor.dtype != entry.dtype {
        Err(tensor.fault(format!("is {}, not {}", tensor.dtype, entry.dtype)))
    } else {
        Ok(tensor.clone())
    }
}

impl Stored {
    pub(crate) fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    pub(crate) fn is_in_stack(&self) -> bool {
        self.sketch.module.rsplit('.').next().is_some_and(|leaf| leaf.parse::<usize>().is_ok())
    }

    /// NVFP4's global scales of the weights and of the input.
    pub(crate) fn global_scales(&self) -> Result<[Option<f32>; 2]> {
        let read = |index: usize| {
            let tensor =
                self.parts.get(index).filter(|_| self.storage.scheme.format == Format::Nvfp4);
            let Some(tensor) = tensor else { return Ok(None) };
            let stored = tensor.to_f32()?[0];
            let scale = self.storage.flip(stored);
            let checks = [stored, scale].into_iter().try_for_each(Nvfp4::check_global_scale);
            checks.map(|()| Some(scale)).map_err(|error| tensor.blame(error))
        };
        Ok([read(2)?, read(3)?])
    }

    pub(crate) fn read(&self) -> Result<Quantized> {
        let (Sketch { shape, end_type, .. }, parts) = (&self.sketch, &self.parts);
        let [global, input_scale] = self.global_scales()?;
        let packed = match (self.storage.layout, self.storage.scheme.blocks, global) {
            (.., Some(global)) => {
                let (codes, scales) = (parts[0].read_all()?, parts[1].read_all()?);
                Nvfp4::from_parts(shape.0, shape.1, codes, scales, global).map(Packed::Nvfp4)
            }
            (Layout::Bitsandbytes, Some(blocks), _) => bitsandbytes::read(self, blocks)?,
            (Layout::CompressedTensors, Some(blocks), _) => compressed::read(self, blocks)?,
            _ => {
                let data = parts.iter().map(Tensor::read_all).collect::<Result<_>>()?;
                self.storage.scheme.join(*shape, *end_type, data)
            }
        };
        // Any code is valid, so the fault lies with the scales.
        let packed = packed.map_err(|error| parts.get(1).unwrap_or(&parts[0]).blame(error))?;
        Ok(Quantized { packed, input_scale })
    }
}

impl Contents {
    /// `expected` gives a module's shape where that is known.
    pub(crate) fn sort(
        checkpoint: &Checkpoint,
        storage: Option<Storage>,
        expected: &BTreeMap<String, (usize, usize)>,
    ) -> Self {
        let Some(storage) = storage else {
            let others = checkpoint.tensors.values().cloned().collect();
            return Self { layers: vec![], others, has_stacks: false };
        };
        let tensors: Tensors = checkpoint
            .tensors
            .values()
            .flat_map(unstack)
            .map(|one| (one.name.clone(), one))
            .collect();
        let modules: BTreeSet<_> = tensors.values().map(Tensor::module).collect();
        let (mut layers, mut taken) = (Vec::new(), BTreeSet::new());
        for codes in modules.iter().filter_map(|module| storage.codes(&tensors, module)) {
            let layer = storage.locate(&tensors, codes, expected.get(codes.module()).copied());
            match &layer {
                Ok(layer) => taken.extend(layer.parts.iter().map(|part| part.name.clone())),
                // One fault is enough for all that belongs to a broken layer.
                Err(_) => {
                    let prefix = format!("{}.", codes.module());
                    let names = tensors.range(prefix.clone()..).map(|(name, _)| name.clone());
                    taken.extend(names.take_while(|name| name.starts_with(&prefix)));
                }
            }
            layers.push(layer);
        }
        let has_stacks = checkpoint.tensors.keys().any(|name| name.contains(STACKED));
        let others = tensors.into_values().filter(|tensor| !taken.contains(&tensor.name)).collect();
        Self { layers, others, has_stacks }
    }
}

/// Presents `a.stacked_b_packed` as `a.b.0.weight_packed`, `a.b.1.weight_packed` and so on.
fn unstack(tensor: &Tensor) -> Vec<Tensor> {
    let members = || {
        let (parent, rest) = tensor.name.split_once(STACKED)?;
        let suffixes = ["_packed", "_tensor_scale", "_scale", "_max", "_min"];
        let (name, suffix) =
            suffixes.iter().find_map(|end| Some((rest.strip_suffix(end)?, end)))?;
        let count = *tensor
            .shape
            .first()
            .filter(|&&count| (1..=tensor.bytes.min(1 << 16)).contains(&count))?;
        let member =
            |index| tensor.member(index, format!("{parent}.{name}.{index}.weight{suffix}"));
        Some((0..count).map(member).collect())
    };
    members().unwrap_or_else(|| vec![tensor.clone()])
}

/// Describes each group of layers that engines fuse although their global scales differ.
pub(crate) fn unequal_fused_scales<'a>(layers: impl Iterator<Item = &'a Stored>) -> Vec<String> {
    let (mut firsts, mut findings) = (BTreeMap::new(), BTreeMap::new());
    for layer in layers {
        let module = layer.sketch.module.as_str();
        let (Role::Linear { group }, Ok(scales)) = (role(module), layer.global_scales()) else {
            continue;
        };
        let &mut (first, wanted) = firsts.entry(group.clone()).or_insert((module, scales));
        for (what, pair) in ["weight", "input"].into_iter().zip(wanted.into_iter().zip(scales)) {
            if let (Some(a), Some(b)) = pair
                && a != b
            {
                findings.entry((group.clone(), what)).or_insert(format!(
                    "engines fuse {first} with {module}, but their global {what} scales are \
                     {a:e} and {b:e}"
                ));
            }
        }
    }
    findings.into_values().collect()
}

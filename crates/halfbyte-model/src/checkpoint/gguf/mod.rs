//! Shows a GGUF file's tensors as those of the halfbyte layout, in transformers' names and order.

mod view;

use super::reader::Checkpoint;
use super::storage::TAG;
use super::tensor::{Data, Tensor};
use super::{Tensors, shard};
use crate::architecture::gguf::GgufTensor;
use crate::architecture::{Spec, Weight, gguf_name_hints};
use crate::gguf_file::{GgufFile, TensorType};
use crate::observer::summarize;
use crate::scheme::dtype_of;
use crate::{Error, Result, Scheme, Source};
use halfbyte::format::FloatType;
use safetensors::Dtype;
use std::collections::BTreeSet;
use std::sync::Arc;
use view::{Bytes, Origin, Reading, View};

/// The tensors, and the names of the quantized stacks among them.
pub(super) fn open(source: &Source, file: &GgufFile) -> Result<(Checkpoint, BTreeSet<String>)> {
    let spec = Spec::new(&source.config, &gguf_name_hints(&file.keys))?;
    let names = spec.weights.iter().flat_map(|weight| &weight.gguf).map(|tensor| &*tensor.name);
    let constants = spec.gguf.constants.iter().map(|(name, _)| *name);
    let mut reader = Reader {
        file,
        parts: file.parts.iter().map(|path| shard::data(path)).collect::<Result<_>>()?,
        main_scheme: file.main_scheme(),
        claimed: names.chain(constants).map(String::from).collect(),
        tensors: Tensors::new(),
        stacks: BTreeSet::new(),
        remarks: vec![],
    };
    spec.weights.iter().try_for_each(|weight| reader.add(weight))?;
    if let Some(name) = file.tensors.keys().find(|&name| !reader.claimed.contains(name)) {
        return Err(reader.refuse(format!("it has no use for {name:.60?}")));
    }
    summarize(&*source.observer, "", reader.remarks);
    let bytes = file.tensors.values().map(|tensor| tensor.kind.bytes(tensor.len) as u64).sum();
    let path = file.keys.path.clone();
    Ok((Checkpoint { path, tensors: reader.tensors, bytes }, reader.stacks))
}

struct Reader<'a> {
    file: &'a GgufFile,
    parts: Vec<Arc<dyn Data>>,
    main_scheme: Option<Scheme>,
    /// The file's tensors that have a use.
    claimed: BTreeSet<String>,
    tensors: Tensors,
    stacks: BTreeSet<String>,
    remarks: Vec<(String, String)>,
}

impl Reader<'_> {
    fn refuse(&self, why: String) -> Error {
        let path = self.file.keys.path.display();
        Error::Unsupported(format!("halfbyte cannot read {path}, as {why}; load it in llama.cpp"))
    }

    fn add(&mut self, weight: &Weight) -> Result<()> {
        let view = self.view(weight)?;
        let map = weight.gguf[0].values;
        let widened =
            View { reading: Reading::Widened(map), row_bytes: 4 * view.shape.1, ..view.clone() };
        let (dtype, view) = match view.kind {
            TensorType::Float(kind) if map.is_identity() => (dtype_of(kind), view),
            TensorType::Float(_) => (Dtype::F32, widened),
            TensorType::Quantized(scheme) => {
                let moves_whole_blocks =
                    view.columns.is_none_or(|heads| heads.size.is_multiple_of(scheme.block_len()));
                if weight.role.can_be_quantized() && moves_whole_blocks {
                    return self.add_quantized(weight, scheme, view);
                } else if scheme == Scheme::Nvfp4 {
                    return Err(self.refuse(format!("`{}` is in nvfp4", view.name)));
                }
                let remark = "its blocks cannot be kept, so it is decoded and takes more memory";
                self.remarks.push((view.name, remark.into()));
                (Dtype::F32, widened)
            }
        };
        let view = View { transposes: weight.transposed, ..view };
        let bytes = weight.members() * view.shape.0 * view.row_bytes;
        self.insert(weight.name.clone(), (dtype, weight.shape.clone()), Arc::new(view), 0..bytes);
        Ok(())
    }

    /// The stored bytes of a weight's rows.
    fn view(&self, weight: &Weight) -> Result<View> {
        let (rows, columns) = weight.matrix_shape();
        let (mut origins, mut kinds) = (Vec::new(), Vec::new());
        for GgufTensor { name, rows: order, .. } in &weight.gguf {
            let fault =
                |what: &str| Error::damaged(&self.file.keys.path, format!("`{name}` {what}"));
            let stored = self.file.tensors.get(name).ok_or_else(|| fault("is missing"))?;
            let len = (weight.members() * order.len(rows)).checked_mul(columns);
            let is_vector = columns == 1 && matches!(stored.kind, TensorType::Float(_));
            if len != Some(stored.len) || stored.width != columns && !is_vector {
                return Err(fault("has another shape than the file's keys imply"));
            }
            let file = self.parts[stored.part].clone();
            origins.push(Origin { file, offset: stored.offset, places: order.sources(rows) });
            kinds.push(stored.kind);
        }
        let name = weight.gguf[0].name.clone();
        if kinds.iter().any(|&kind| kind != kinds[0]) {
            return Err(self.refuse(format!("`{name}` has another type than its up projection")));
        }
        Ok(View {
            name,
            origins,
            kind: kinds[0],
            shape: (rows, columns),
            columns: weight.gguf[0].columns,
            reading: Reading::Stored,
            row_bytes: kinds[0].bytes(columns),
            transposes: false,
        })
    }

    fn add_quantized(&mut self, weight: &Weight, scheme: Scheme, view: View) -> Result<()> {
        self.stacks.extend(weight.is_stack().then(|| weight.stem.clone()));
        let parts = scheme.parts(view.shape, FloatType::F32);
        let reading = |index| if parts.len() == 1 { Reading::Stored } else { Reading::Part(index) };
        for (index, part) in parts.iter().enumerate().filter(|(_, part)| part.shape.len() == 2) {
            let data = Arc::new(View {
                reading: reading(index),
                row_bytes: part.shape[1],
                ..view.clone()
            });
            let bytes = part.shape[0] * part.shape[1];
            for member in 0..weight.members() {
                let name = format!("{}.weight_{}", weight.module(member), part.suffix);
                let range = member * bytes..(member + 1) * bytes;
                self.insert(name, (part.dtype, part.shape.clone()), data.clone(), range);
            }
        }
        let is_nvfp4 = scheme == Scheme::Nvfp4;
        let needs_tag = Some(scheme) != self.main_scheme;
        let scales = if is_nvfp4 { self.factors(weight, "scale")? } else { None };
        let input_scales = if is_nvfp4 { self.factors(weight, "input_scale")? } else { None };
        for member in 0..weight.members() {
            let mut add = |leaf: &str, dtype: Dtype, bytes: Vec<u8>| {
                let len = bytes.len();
                let name = format!("{}.{leaf}", weight.module(member));
                let data = Arc::new(Bytes(bytes, self.file.keys.path.clone()));
                self.insert(name, (dtype, vec![8 * len / dtype.bitsize()]), data, 0..len);
            };
            if is_nvfp4 {
                let scale = scales.as_ref().map_or(1.0, |scales| scales[member]);
                add("weight_tensor_scale", Dtype::F32, scale.to_le_bytes().into());
            }
            if let Some(scales) = &input_scales {
                add("input_scale", Dtype::F32, scales[member].to_le_bytes().into());
            }
            if needs_tag {
                add(TAG, Dtype::U8, scheme.tag());
            }
        }
        Ok(())
    }

    /// NVFP4's global scale of each member, unless the file has none or a weight takes it as its own.
    fn factors(&mut self, weight: &Weight, leaf: &str) -> Result<Option<Vec<f32>>> {
        let mut found = Vec::new();
        for tensor in &weight.gguf {
            let name = tensor.sibling(leaf);
            let is_free = self.claimed.insert(name.clone());
            found.push(if is_free { self.file.vector(&name)? } else { None });
        }
        let fits = found[0].as_ref().is_none_or(|factors| factors.len() == weight.members());
        if !fits || found.iter().any(|factors| *factors != found[0]) {
            let name = weight.gguf[0].sibling(leaf);
            return Err(self.refuse(format!("`{name}` does not fit its experts")));
        }
        Ok(found.swap_remove(0))
    }

    fn insert(
        &mut self,
        name: String,
        (dtype, shape): (Dtype, Vec<usize>),
        data: Arc<dyn Data>,
        range: std::ops::Range<usize>,
    ) {
        let offset = range.start as u64;
        let bytes = range.len();
        self.tensors.insert(name.clone(), Tensor { name, dtype, shape, bytes, data, offset });
    }
}

//! One GGUF file for llama.cpp, with the tokenizer and the chat template.

mod architecture;
mod container;
mod vocabulary;

use super::{Manifest, Output, Sink};
use crate::checkpoint::{Checkpoint, Quantized, Sketch, Storage, Tensor, Writer};
use crate::decoder::{Family, Inventory, slabs};
use crate::generate::stop_tokens;
use crate::quantize::names::is_derived_buffer;
use crate::{Format, Result, Source, Tokenizer};
use architecture::{Architecture, rename};
use container::{Declaration, Field, Kind};
use halfbyte::Cpu;
use halfbyte::format::{Matrix, Nvfp4, Packed, Q8_0};
use safetensors::Dtype;
use std::path::Path;

const ROPE_DIVISORS: &str = "rope_freqs.weight";

pub(super) struct File {
    architecture: Architecture,
    writer: Writer,
}

impl File {
    pub(super) fn create(
        source: &Source,
        path: &Path,
        output: &Output,
        manifest: &Manifest,
    ) -> Result<Self> {
        let architecture = Architecture::new(source, manifest.scheme.format)?;
        // After this, every tensor has a name in llama.cpp.
        let storage = Storage::from_config(&source.config)?;
        Inventory::take(&architecture.sizes, &Checkpoint::open(source)?, storage)?;
        let (kind, file_type) = match manifest.scheme.format {
            Format::Nvfp4 => (Kind::NVFP4, 39),
            Format::Q8_0 => (Kind::Q8_0, 7),
            _ => (Kind::Q4_0, 2),
        };
        let (mut fields, tokenizer) = (architecture.fields(), Tokenizer::load(source)?);
        let name = Path::new(source.name()).file_name().unwrap_or_default().to_string_lossy();
        fields.extend([
            ("general.name".into(), Field::Text(name.into())),
            ("general.file_type".into(), Field::U32(file_type)),
            ("general.quantization_version".into(), Field::U32(2)),
        ]);
        let stops = stop_tokens(source, &tokenizer)?;
        fields.extend(vocabulary::fields(&tokenizer, architecture.sizes.vocabulary, &stops)?);

        let vector = |name: String, len| Declaration { name, kind: Kind::F32, shape: vec![len] };
        let mut tensors =
            Vec::from_iter(manifest.others.iter().filter_map(|one| declare(&architecture, one)));
        for Sketch { module, shape, has_input_scale, .. } in &manifest.layers {
            let name = |leaf: &str| format!("{}.{leaf}", rename(module).unwrap_or_default());
            tensors.push(Declaration { name: name("weight"), kind, shape: vec![shape.0, shape.1] });
            tensors.extend((kind == Kind::NVFP4).then(|| vector(name("scale"), 1)));
            tensors.extend(has_input_scale.then(|| vector(name("input_scale"), 1)));
        }
        let divisors = architecture.rope_divisors();
        tensors.extend(divisors.as_ref().map(|own| vector(ROPE_DIVISORS.into(), own.len())));
        let (header, ranges, size) = container::lay_out(&fields, &tensors);
        let places = tensors.into_iter().map(|tensor| tensor.name).zip(ranges);
        let mut writer = Writer::single(path, &output.path, &header, places, size)?;
        if let Some(divisors) = divisors {
            writer.append(ROPE_DIVISORS, bytemuck::cast_slice(&divisors))?;
        }
        Ok(Self { architecture, writer })
    }
}

/// Embeddings and the head become Q8_0 as in the decoder, and other matrices keep their type.
fn declare(architecture: &Architecture, tensor: &Tensor) -> Option<Declaration> {
    let stem = rename(tensor.module()).filter(|_| !is_derived_buffer(&tensor.name))?;
    let (mut shape, is_linear) = (tensor.shape.clone(), stem.starts_with("blk."));
    let kind = match (&shape[..], tensor.dtype) {
        _ if stem == "position_embd" => Kind::F32,
        ([_, columns], _) if !is_linear && columns.is_multiple_of(Q8_0::BLOCK) => Kind::Q8_0,
        ([_, _], Dtype::F16) => Kind::F16,
        ([_, _], Dtype::BF16) => Kind::BF16,
        _ => Kind::F32,
    };
    if is_linear && architecture.sizes.family == Family::Gpt2 {
        shape.reverse();
    }
    Some(Declaration {
        name: format!("{stem}{}", &tensor.name[tensor.module().len()..]),
        kind,
        shape,
    })
}

impl Sink for File {
    fn put_layer(&mut self, _: &Cpu, layer: &Sketch, weights: &Quantized) -> Result<()> {
        let (blocks, global) = match &weights.packed {
            Packed::Nvfp4(matrix) => (nvfp4_blocks(matrix), Some(matrix.global_scale())),
            Packed::Q8_0(matrix) => (matrix.as_bytes().into(), None),
            Packed::Blockwise(matrix) => (matrix.to_q4_0().unwrap_or_default(), None),
            _ => unreachable!("the layout does not hold this format"),
        };
        let stem = rename(&layer.module).unwrap_or_default();
        for (leaf, scale) in [("scale", global), ("input_scale", weights.input_scale)] {
            if let Some(scale) = scale {
                self.writer.append(&format!("{stem}.{leaf}"), &scale.to_le_bytes())?;
            }
        }
        let blocks = self.architecture.reorder(&layer.module, blocks, layer.shape.0);
        self.writer.append(&format!("{stem}.weight"), &blocks)
    }

    fn put_tensor(&mut self, cpu: &Cpu, tensor: &Tensor) -> Result<()> {
        let Some(Declaration { name, kind, shape }) = declare(&self.architecture, tensor) else {
            return Ok(());
        };
        if kind == Kind::Q8_0 {
            return slabs(tensor).try_for_each(|range| {
                let (rows, values) = (range.len() / shape[1], tensor.values(range)?);
                let blocks = Q8_0::encode(cpu, Matrix::new(values.floats(), rows, shape[1])?);
                self.writer.append(&name, blocks.map_err(|error| tensor.blame(error))?.as_bytes())
            });
        }
        tensor.scan(cpu, |_| Ok(()))?;
        let is_conv1d = self.architecture.sizes.family == Family::Gpt2 && name.starts_with("blk.");
        let values = tensor.matrix(is_conv1d && shape.len() == 2)?;
        let bytes = match kind {
            Kind::F32 => values.floats().to_f32().into_iter().flat_map(f32::to_le_bytes).collect(),
            _ => values.bytes().into(),
        };
        self.writer.append(&name, &self.architecture.reorder(tensor.module(), bytes, shape[0]))
    }

    fn finish(self: Box<Self>) -> Result<u64> {
        self.writer.finish()
    }
}

/// Four scales, then four blocks in which byte `j` holds code `j` low and code `j + 8` high.
fn nvfp4_blocks(matrix: &Nvfp4) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(matrix.codes().len() + matrix.scales().len());
    for (scales, blocks) in
        matrix.scales().chunks(4).zip(matrix.codes().as_chunks::<8>().0.chunks(4))
    {
        bytes.extend(scales);
        let halves = blocks.iter().flat_map(|block| block.iter().zip(&block[4..]));
        bytes.extend(halves.flat_map(|(a, b)| [a & 15 | b << 4, a >> 4 | b & 0xf0]));
    }
    bytes
}

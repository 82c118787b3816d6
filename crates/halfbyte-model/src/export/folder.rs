//! A folder of safetensors shards, with the config and the files that go with it.

use super::{Manifest, Output, Sink, companions};
use crate::checkpoint::{
    Entry, Quantized, SIDE_FILE, Sketch, Storage, Tensor, Values, Writer, side_file,
};
use crate::quantize::names::{Role, is_transposed, role};
use crate::source::CONFIG;
use crate::{Format, Layout, Result, Source};
use half::bf16;
use halfbyte::Cpu;
use safetensors::Dtype;
use serde_json::{Map, Value, json};
use std::path::PathBuf;

pub(super) struct Folder<'a> {
    source: &'a Source,
    /// Absent if the weights are decoded.
    storage: Option<Storage>,
    writer: Writer,
}

impl<'a> Folder<'a> {
    pub(super) fn create(
        source: &'a Source,
        path: PathBuf,
        output: &Output,
        manifest: &Manifest,
    ) -> Result<Self> {
        let &Manifest { layout, scheme, .. } = manifest;
        let storage = (layout != Layout::Dense)
            .then(|| Storage::new(layout, scheme, manifest.has_input_scales(), &source.config));
        let copy = |tensor: &Tensor| {
            vec![Entry {
                name: tensor.name.clone(),
                dtype: tensor.dtype,
                shape: tensor.shape.clone(),
            }]
        };
        let layers = manifest.layers.iter().map(|layer| entries(source, storage, layer));
        let mut bundles = Vec::from_iter(layers.chain(manifest.others.iter().map(copy)));
        bundles.sort_by(|a, b| a[0].name.cmp(&b[0].name));
        let writer = Writer::create(path, &output.path, bundles, output.shard_bytes)?;
        let config = config(source, manifest, storage);
        writer.add_json(CONFIG, &config)?;
        if layout == Layout::ModelOpt {
            writer.add_json(SIDE_FILE, &side_file(&config["quantization_config"]))?;
        }
        companions::copy(source, &writer)?;
        warn_of_losses(source, manifest);
        Ok(Self { source, storage, writer })
    }
}

impl Sink for Folder<'_> {
    fn put_layer(&mut self, cpu: &Cpu, layer: &Sketch, weights: &Quantized) -> Result<()> {
        let data = match self.storage {
            Some(storage) => storage.split(weights),
            None => {
                let narrow = |value: f32| bf16::from_f32(value).clamp(bf16::MIN, bf16::MAX);
                let mut values =
                    Values::Bf16(weights.packed.decode(cpu).into_iter().map(narrow).collect());
                if is_transposed(&self.source.config.values, &layer.module) {
                    values = values.transposed(layer.shape.1);
                }
                vec![values.bytes().into()]
            }
        };
        let mut pairs = entries(self.source, self.storage, layer).into_iter().zip(data);
        pairs.try_for_each(|(entry, bytes)| self.writer.append(&entry.name, &bytes))
    }

    fn put_tensor(&mut self, cpu: &Cpu, tensor: &Tensor) -> Result<()> {
        tensor.scan(cpu, |piece| self.writer.append(&tensor.name, piece)).map(drop)
    }

    fn finish(self: Box<Self>) -> Result<u64> {
        self.writer.finish()
    }
}

fn entries(source: &Source, storage: Option<Storage>, layer: &Sketch) -> Vec<Entry> {
    let decoded = || {
        let mut shape = vec![layer.shape.0, layer.shape.1];
        shape.rotate_left(is_transposed(&source.config.values, &layer.module).into());
        vec![Entry { name: format!("{}.weight", layer.module), dtype: Dtype::BF16, shape }]
    };
    storage.map_or_else(decoded, |storage| storage.entries(layer))
}

fn config(source: &Source, manifest: &Manifest, storage: Option<Storage>) -> Value {
    let mut config = source.config.values.clone();
    config.shift_remove("quantization_config");
    let Some(storage) = storage else { return config.into() };
    if (storage.layout, storage.scheme.format) == (Layout::CompressedTensors, Format::Nvfp4) {
        config.insert("dtype".into(), Value::Null);
        set_bfloat16(&mut config);
    }
    let quantized = Vec::from_iter(manifest.layers.iter().map(|layer| layer.module.as_str()));
    let dense = manifest.others.iter().filter(|tensor| tensor.is_matrix()).map(Tensor::module);
    let dense = Vec::from_iter(dense.filter(|module| role(module) != Role::Embedding));
    config.insert("quantization_config".into(), storage.config(&quantized, &dense));
    config.into()
}

/// transformers decodes NVFP4 to bfloat16, and fails in a model of any other type.
fn set_bfloat16(config: &mut Map<String, Value>) {
    for (key, value) in config {
        match value {
            Value::Object(part) => set_bfloat16(part),
            _ if key == "dtype" || key == "torch_dtype" => *value = json!("bfloat16"),
            _ => {}
        }
    }
}

fn warn_of_losses(source: &Source, manifest: &Manifest) {
    let has_experts = manifest.layers.iter().any(|layer| layer.module.contains(".experts."));
    let warning = match (manifest.layout, manifest.scheme.format) {
        (Layout::CompressedTensors, Format::Nvfp4) if has_experts => {
            "do not load this mixture of experts in transformers 5.27: it ignores the global scale \
             of NVFP4 experts and gives wrong output without an error; --layout halfbyte loads there"
        }
        (Layout::Bitsandbytes, _) if has_experts => {
            "transformers 5.27 cannot load experts in this layout; --layout halfbyte loads there"
        }
        (Layout::Dense, _) if manifest.has_input_scales() => {
            "dense weights have no input scales, so the output does not compute in W4A4"
        }
        _ => return,
    };
    source.observer.notice(warning);
}

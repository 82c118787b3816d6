//! Matches a checkpoint's tensors with its config, before any of them is read.

use super::dimensions::{Dimensions, Family};
use crate::checkpoint::{Checkpoint, Storage, Stored, Tensor};
use crate::quantize::names::{is_cache_scale, is_derived_buffer};
use crate::settings::Settings;
use crate::{Error, Result, Source};
use std::collections::BTreeMap;

pub(super) enum StoredWeights {
    Dense { tensor: Tensor, transposed: bool },
    Packed(Stored),
}

pub(super) struct StoredLinear {
    pub(super) weights: StoredWeights,
    /// Outputs and inputs.
    pub(super) shape: (usize, usize),
    pub(super) bias: Option<Tensor>,
}

impl StoredLinear {
    pub(super) fn module(&self) -> &str {
        match &self.weights {
            StoredWeights::Dense { tensor, .. } => tensor.module(),
            StoredWeights::Packed(stored) => &stored.sketch.module,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        match &self.weights {
            StoredWeights::Dense { tensor, .. } => tensor.bytes,
            StoredWeights::Packed(stored) => stored.bytes(),
        }
    }
}

pub(super) struct StoredNorm {
    pub(super) weight: Tensor,
    pub(super) bias: Option<Tensor>,
}

/// The stored counterpart of a [`Block`](super::Block).
pub(super) struct StoredBlock {
    pub(super) attention_norm: StoredNorm,
    pub(super) qkv: Vec<StoredLinear>,
    pub(super) head_norms: Option<(StoredNorm, StoredNorm)>,
    pub(super) output: StoredLinear,
    pub(super) mlp_norm: StoredNorm,
    pub(super) gate: Option<StoredLinear>,
    pub(super) up: StoredLinear,
    pub(super) down: StoredLinear,
}

impl StoredBlock {
    pub(super) fn linears(&self) -> impl Iterator<Item = &StoredLinear> {
        self.qkv.iter().chain(&self.gate).chain([&self.output, &self.up, &self.down])
    }
}

pub(crate) struct Inventory {
    pub(super) embedding: Tensor,
    pub(super) positions: Option<Tensor>,
    pub(super) blocks: Vec<StoredBlock>,
    pub(super) final_norm: StoredNorm,
    /// Absent if the embedding table serves.
    pub(super) head: Option<Tensor>,
}

/// Refuses a checkpoint of one of the decoder's architectures whose config describes other tensors.
/// Models with custom code or another kind of head are not the decoder's to judge. Returns
/// whether it has judged.
pub(crate) fn check_consistency(
    config: &Settings,
    checkpoint: &Checkpoint,
    storage: Option<Storage>,
) -> Result<bool> {
    let Ok(family) = Family::from_config(config) else { return Ok(false) };
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    let is_plain = config.raw("auto_map").is_none()
        && config.get("add_cross_attention")? != Some(true)
        && classes
            .iter()
            .all(|class| class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel"))
        && !has_quantized_head(checkpoint, storage)
        && base_prefix(family, checkpoint).is_some();
    if is_plain {
        Inventory::take(&Dimensions::from_config(config)?, checkpoint, storage)?;
    }
    Ok(is_plain)
}

fn has_quantized_head(checkpoint: &Checkpoint, storage: Option<Storage>) -> bool {
    storage.is_some_and(|storage| storage.codes(&checkpoint.tensors, "lm_head").is_some())
}

/// The shape of each Linear module, if the decoder can run the model.
pub(crate) fn linear_shapes(
    source: &Source,
    checkpoint: &Checkpoint,
) -> BTreeMap<String, (usize, usize)> {
    let config = &source.config;
    let take = || {
        Inventory::take(
            &Dimensions::from_config(config)?,
            checkpoint,
            Storage::from_config(config)?,
        )
    };
    let blocks = take().map(|inventory| inventory.blocks).unwrap_or_default();
    blocks
        .iter()
        .flat_map(StoredBlock::linears)
        .map(|layer| (layer.module().into(), layer.shape))
        .collect()
}

/// The names of the base model, its embedding table and its final norm.
fn landmarks(family: Family) -> [&'static str; 3] {
    match family {
        Family::Gpt2 => ["transformer.", "wte", "ln_f"],
        _ => ["model.", "embed_tokens", "norm"],
    }
}

/// What the base model's names start with, if the checkpoint holds its first or last tensor.
fn base_prefix(family: Family, checkpoint: &Checkpoint) -> Option<&'static str> {
    let [base, ends @ ..] = landmarks(family);
    [base, ""].into_iter().find(|prefix| {
        ends.iter().any(|end| checkpoint.tensors.contains_key(&format!("{prefix}{end}.weight")))
    })
}

impl Inventory {
    pub(crate) fn take(
        sizes: &Dimensions,
        checkpoint: &Checkpoint,
        storage: Option<Storage>,
    ) -> Result<Self> {
        if has_quantized_head(checkpoint, storage) {
            let remedy = "use `halfbyte convert --layout dense`, and quantize the result";
            return Err(Error::Unsupported(format!(
                "{}: lm_head is quantized; {remedy}",
                checkpoint.path.display()
            )));
        }
        let [base, embedding, final_norm] = landmarks(sizes.family);
        let base = base_prefix(sizes.family, checkpoint).unwrap_or(base);
        let mut shelf = Shelf { sizes, checkpoint, storage, left: checkpoint.tensors.clone() };
        let (is_gpt2, table) = (sizes.family == Family::Gpt2, [sizes.vocabulary, sizes.hidden]);
        let has_head = !sizes.tied || shelf.left.contains_key("lm_head.weight");
        let inventory = Self {
            embedding: shelf.tensor(&format!("{base}{embedding}.weight"), &table)?,
            positions: is_gpt2
                .then(|| shelf.tensor(&format!("{base}wpe.weight"), &[sizes.context, sizes.hidden]))
                .transpose()?,
            blocks: (0..sizes.layers)
                .map(|layer| match sizes.family {
                    Family::Gpt2 => shelf.gpt2_block(&format!("{base}h.{layer}")),
                    _ => shelf.llama_block(&format!("{base}layers.{layer}")),
                })
                .collect::<Result<_>>()?,
            final_norm: shelf.norm(&format!("{base}{final_norm}"), sizes.hidden)?,
            head: has_head.then(|| shelf.tensor("lm_head.weight", &table)).transpose()?,
        };
        match shelf.left.keys().find(|name| !is_derived_buffer(name) && !is_cache_scale(name)) {
            Some(name) => Err(shelf.disagreement(format!("`{name}` is left over"))),
            None => Ok(inventory),
        }
    }
}

/// The tensors that have not been given a place yet.
struct Shelf<'a> {
    sizes: &'a Dimensions,
    checkpoint: &'a Checkpoint,
    storage: Option<Storage>,
    left: BTreeMap<String, Tensor>,
}

impl Shelf<'_> {
    fn llama_block(&mut self, block: &str) -> Result<StoredBlock> {
        let sizes = self.sizes;
        let Dimensions { hidden, intermediate, head_size, qkv_bias, mlp_bias, .. } = *sizes;
        let (queries, keys) = (sizes.query_width(), sizes.kv_width());
        let attention = |name: &str| format!("{block}.self_attn.{name}");
        let mlp = |name: &str| format!("{block}.mlp.{name}");
        let mut head_norm = |name| self.norm(&attention(name), head_size);
        Ok(StoredBlock {
            head_norms: match sizes.family {
                Family::Qwen3 => Some((head_norm("q_norm")?, head_norm("k_norm")?)),
                _ => None,
            },
            attention_norm: self.norm(&format!("{block}.input_layernorm"), hidden)?,
            qkv: vec![
                self.linear(&attention("q_proj"), (queries, hidden), qkv_bias)?,
                self.linear(&attention("k_proj"), (keys, hidden), qkv_bias)?,
                self.linear(&attention("v_proj"), (keys, hidden), qkv_bias)?,
            ],
            output: self.linear(&attention("o_proj"), (hidden, queries), sizes.output_bias)?,
            mlp_norm: self.norm(&format!("{block}.post_attention_layernorm"), hidden)?,
            gate: Some(self.linear(&mlp("gate_proj"), (intermediate, hidden), mlp_bias)?),
            up: self.linear(&mlp("up_proj"), (intermediate, hidden), mlp_bias)?,
            down: self.linear(&mlp("down_proj"), (hidden, intermediate), mlp_bias)?,
        })
    }

    fn gpt2_block(&mut self, block: &str) -> Result<StoredBlock> {
        let Dimensions { hidden, intermediate, .. } = *self.sizes;
        Ok(StoredBlock {
            attention_norm: self.norm(&format!("{block}.ln_1"), hidden)?,
            qkv: vec![self.linear(&format!("{block}.attn.c_attn"), (3 * hidden, hidden), true)?],
            head_norms: None,
            output: self.linear(&format!("{block}.attn.c_proj"), (hidden, hidden), true)?,
            mlp_norm: self.norm(&format!("{block}.ln_2"), hidden)?,
            gate: None,
            up: self.linear(&format!("{block}.mlp.c_fc"), (intermediate, hidden), true)?,
            down: self.linear(&format!("{block}.mlp.c_proj"), (hidden, intermediate), true)?,
        })
    }

    fn norm(&mut self, module: &str, width: usize) -> Result<StoredNorm> {
        let weight = self.tensor(&format!("{module}.weight"), &[width])?;
        Ok(StoredNorm {
            weight,
            bias: self.bias(module, width, self.sizes.family == Family::Gpt2)?,
        })
    }

    fn linear(
        &mut self,
        module: &str,
        shape: (usize, usize),
        biased: bool,
    ) -> Result<StoredLinear> {
        let name = format!("{module}.weight");
        let packed = self.storage.and_then(|own| Some((own, own.codes(&self.left, module)?)));
        let weights = match packed {
            Some((storage, codes)) => {
                let stored = storage.locate(&self.left, codes, Some(shape))?;
                if stored.sketch.shape != shape {
                    let (name, own) = (&codes.name, stored.sketch.shape);
                    return Err(
                        self.disagreement(format!("`{name}` stands for {own:?}, not {shape:?}"))
                    );
                }
                stored.parts.iter().for_each(|part| drop(self.left.remove(&part.name)));
                StoredWeights::Packed(stored)
            }
            None => {
                let transposed = self.sizes.family == Family::Gpt2;
                let stored = if transposed { [shape.1, shape.0] } else { [shape.0, shape.1] };
                StoredWeights::Dense { tensor: self.tensor(&name, &stored)?, transposed }
            }
        };
        Ok(StoredLinear { weights, shape, bias: self.bias(module, shape.0, biased)? })
    }

    fn bias(&mut self, module: &str, len: usize, present: bool) -> Result<Option<Tensor>> {
        present.then(|| self.tensor(&format!("{module}.bias"), &[len])).transpose()
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        match self.left.remove(name) {
            Some(tensor) if tensor.shape == shape => Ok(tensor),
            Some(Tensor { shape: stored, .. }) => {
                Err(self.disagreement(format!("`{name}` has shape {stored:?}, not {shape:?}")))
            }
            None => Err(self.disagreement(format!("`{name}` is missing"))),
        }
    }

    fn disagreement(&self, problem: String) -> Error {
        let problem =
            format!("the tensors disagree with config.json, as {problem}; correct the config");
        Error::malformed(&self.checkpoint.path, problem)
    }
}

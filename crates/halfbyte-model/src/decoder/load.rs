//! Reads a model into the kernels' layouts, quantizing it on the way if asked.

use super::behaviour::{Behaviour, LayerAttention};
use super::dimensions::Dimensions;
use super::inventory::{Inventory, StoredBlock, StoredLinear, StoredNorm, StoredWeights};
use super::table::{Table, are_equal};
use super::{Block, Model};
use crate::checkpoint::{Checkpoint, Storage, Tensor};
use crate::observer::Task;
use crate::quantize::Plan;
use crate::{Format, Recipe, Result, Source};
use halfbyte::Cpu;
use halfbyte::format::{Matrix, Q8_0};
use halfbyte::linear::Linear;
use halfbyte::ops::Norm;

impl Model {
    /// Loads a llama, mistral, qwen2, qwen3 or gpt2 model. An unquantized one is quantized as
    /// [`quantize`](crate::quantize) would, unless the recipe's format is [`Format::None`].
    pub fn load(cpu: &Cpu, source: &Source, recipe: &Recipe) -> Result<Self> {
        let sizes = Dimensions::from_config(&source.config)?;
        let Behaviour { epsilon, rope, attention } =
            Behaviour::from_config(&source.config, &sizes)?;
        let storage = Storage::from_config(&source.config)?;
        let format = match storage {
            Some(Storage { scheme, .. }) => {
                recipe.check_stored(source.name(), scheme.format).map(|()| scheme.format)
            }
            None => recipe.encoding().map(|encoding| encoding.scheme().format),
        }?;
        let checkpoint = Checkpoint::open(source)?;
        let stored = Inventory::take(&sizes, &checkpoint, storage)?;
        let quantizes = storage.is_none() && format != Format::None;
        let plan = quantizes.then(|| Plan::new(source, &checkpoint, recipe)).transpose()?;

        let narrows = format != Format::None && sizes.hidden.is_multiple_of(Q8_0::BLOCK);
        if format != Format::None && !narrows {
            source.observer.notice(&format!(
                "not quantizing the embeddings and head: their width {} does not divide by {}",
                sizes.hidden,
                Q8_0::BLOCK
            ));
        }
        let head = match stored.head {
            Some(head) if sizes.tied && are_equal(&head, &stored.embedding)? => None,
            head => head,
        };
        if sizes.tied && head.is_some() {
            source
                .observer
                .notice("the config ties the head, but it differs; using the stored head");
        }

        let name =
            if quantizes { format!("loading as {}", format.name()) } else { "loading".into() };
        let is_narrow =
            |name: &str| narrows && !plan.as_ref().is_some_and(|plan| plan.spares(name));
        let narrow_head = is_narrow("lm_head.weight");
        let narrow_embedding = is_narrow(&stored.embedding.name) && (narrow_head || head.is_some());
        let task = Task::start(&*source.observer, name, checkpoint.bytes());
        let mut loader = Loader { cpu, plan, epsilon, task };
        let blocks = stored.blocks.iter().zip(attention);
        let model = Self {
            blocks: blocks
                .map(|(block, attention)| loader.block(block, attention))
                .collect::<Result<_>>()?,
            final_norm: loader.norm(&stored.final_norm)?,
            embedding: loader.table(&stored.embedding, narrow_embedding)?,
            positions: stored.positions.map(|table| loader.table(&table, false)).transpose()?,
            head: head.map(|table| loader.table(&table, narrow_head)).transpose()?,
            sizes,
            rope,
            format,
        };
        loader.task.set(u64::MAX);
        Ok(model)
    }
}

struct Loader<'a> {
    cpu: &'a Cpu,
    plan: Option<Plan>,
    epsilon: f32,
    task: Task<'a>,
}

impl Loader<'_> {
    fn block(&mut self, stored: &StoredBlock, attention: LayerAttention) -> Result<Block> {
        Ok(Block {
            attention_norm: self.norm(&stored.attention_norm)?,
            qkv: stored.qkv.iter().map(|layer| self.linear(layer)).collect::<Result<_>>()?,
            head_norms: match &stored.head_norms {
                Some((queries, keys)) => Some((self.norm(queries)?, self.norm(keys)?)),
                None => None,
            },
            attention,
            output: self.linear(&stored.output)?,
            mlp_norm: self.norm(&stored.mlp_norm)?,
            gate: stored.gate.as_ref().map(|layer| self.linear(layer)).transpose()?,
            up: self.linear(&stored.up)?,
            down: self.linear(&stored.down)?,
        })
    }

    fn norm(&self, stored: &StoredNorm) -> Result<Norm> {
        let weight = stored.weight.to_f32()?;
        Ok(match &stored.bias {
            Some(bias) => Norm::layer(weight, bias.to_f32()?, self.epsilon)?,
            None => Norm::rms(weight, self.epsilon),
        })
    }

    fn linear(&mut self, stored: &StoredLinear) -> Result<Linear> {
        let layer = match &stored.weights {
            StoredWeights::Packed { parts, storage } => {
                self.task.advance(parts.iter().map(|part| part.bytes).sum());
                Linear::from_packed(self.cpu, &storage.read(parts, stored.shape)?)?
            }
            StoredWeights::Dense { tensor, transposed } => {
                self.task.advance(tensor.bytes);
                self.dense(tensor, stored.shape, *transposed)?
            }
        };
        match &stored.bias {
            Some(bias) => Ok(layer.with_bias(&bias.to_f32()?)?),
            None => Ok(layer),
        }
    }

    fn dense(&self, tensor: &Tensor, shape: (usize, usize), transposed: bool) -> Result<Linear> {
        if let Some(plan) = &self.plan
            && let Some((packed, _)) = plan.encode(self.cpu, &tensor.name)?
        {
            return Ok(Linear::from_packed(self.cpu, &packed)?);
        }
        let values = tensor.matrix(transposed)?;
        let matrix = Matrix::new(values.floats(), shape.0, shape.1)?;
        Linear::from_floats(self.cpu, matrix).map_err(|error| tensor.blame(error))
    }

    fn table(&mut self, tensor: &Tensor, narrow: bool) -> Result<Table> {
        self.task.advance(tensor.bytes);
        Table::load(self.cpu, tensor, narrow)
    }
}

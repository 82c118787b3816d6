//! Reads a model into the kernels' layouts, quantizing it on the way if asked.

use super::behaviour::Behaviour;
use super::blocks::{Builder, Recipient};
use super::dimensions::Dimensions;
use super::inventory::{Inventory, StoredBlock};
use super::table::{Table, are_equal};
use super::workspace::Rows;
use super::{Entrance, Model, check_tokens};
use crate::calibration::Sample;
use crate::checkpoint::{Checkpoint, Storage};
use crate::observer::Task;
use crate::quantize::Plan;
use crate::quantize::names::is_cache_scale;
use crate::{Format, Layout, Recipe, Result, Source};
use halfbyte::Cpu;
use halfbyte::format::Q8_0;
use std::collections::BTreeMap;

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
        let sample = Sample::read(source, recipe)?;
        let checkpoint = Checkpoint::open(source)?;
        let stored = Inventory::take(&sizes, &checkpoint, storage)?;
        let quantizes = storage.is_none() && format != Format::None;
        let plan = quantizes.then(|| Plan::new(source, &checkpoint, recipe, Layout::Halfbyte));
        let plan = plan.transpose()?;
        let windows = sample.windows(cpu, source)?;
        if checkpoint.tensors.keys().any(|name| is_cache_scale(name)) {
            source.observer.notice("not using the checkpoint's cache scales; --kv sets the cache");
        }

        let narrows = format != Format::None && sizes.hidden.is_multiple_of(Q8_0::BLOCK);
        if format != Format::None && !narrows {
            source.observer.notice(&format!(
                "not quantizing the embeddings and head: their width {} does not divide by {}",
                sizes.hidden,
                Q8_0::BLOCK
            ));
        }
        let head = match &stored.head {
            Some(head) if sizes.tied && are_equal(head, &stored.embedding)? => None,
            head => head.as_ref(),
        };
        if sizes.tied && head.is_some() {
            source
                .observer
                .notice("the config ties the head, but it differs; using the stored head");
        }
        let is_narrow =
            |name: &str| narrows && !plan.as_ref().is_some_and(|plan| plan.spares(name));
        let narrow_head = is_narrow("lm_head.weight");
        let narrow_embedding = is_narrow(&stored.embedding.name) && (narrow_head || head.is_some());

        let name = match (quantizes, windows.is_empty()) {
            (true, true) => format!("loading as {}", format.name()),
            (true, false) => format!("calibrating {}", format.name()),
            _ => "loading".into(),
        };
        let mut builder = Builder {
            cpu,
            sizes: &sizes,
            plan: plan.as_ref(),
            epsilon,
            task: start_task(source, name, &stored),
            recipient: &mut |_, _| Ok(()),
            sample: embed(cpu, source, &stored, &windows)?,
            remarks: vec![],
            ready: BTreeMap::new(),
        };
        let (mut blocks, mut attention) = (Vec::new(), attention.into_iter());
        for some in stored.blocks.chunks(cpu.threads()) {
            builder.read_ahead(some);
            for (block, own) in some.iter().zip(&mut attention) {
                blocks.push(builder.block(block, own)?);
            }
        }
        let final_norm = builder.norm(&stored.final_norm)?;
        builder.finish(&*source.observer);
        let entrance = Entrance::load(cpu, &stored, rope, narrow_embedding)?;
        let head = head.map(|table| Table::load(cpu, table, narrow_head)).transpose()?;
        Ok(Self { sizes, format, entrance, blocks, final_norm, head })
    }
}

/// Calibrates the layers of `plan` and hands each to `recipient`, with one block in memory.
pub(crate) fn calibrate(
    cpu: &Cpu,
    source: &Source,
    plan: &Plan,
    windows: &[Vec<u32>],
    recipient: Recipient,
) -> Result<()> {
    let sizes = &Dimensions::from_config(&source.config)?;
    let Behaviour { epsilon, attention, .. } = Behaviour::from_config(&source.config, sizes)?;
    let stored = Inventory::take(sizes, &Checkpoint::open(source)?, None)?;
    let (sample, plan) = (embed(cpu, source, &stored, windows)?, Some(plan));
    let task = start_task(source, "calibrating".into(), &stored);
    let mut builder = Builder {
        cpu,
        sizes,
        plan,
        epsilon,
        task,
        recipient,
        sample,
        remarks: vec![],
        ready: BTreeMap::new(),
    };
    for (block, attention) in stored.blocks.iter().zip(attention) {
        builder.block(block, attention)?;
    }
    builder.finish(&*source.observer);
    Ok(())
}

fn start_task<'a>(source: &'a Source, name: String, stored: &Inventory) -> Task<'a> {
    let layers = stored.blocks.iter().flat_map(StoredBlock::linears);
    Task::start(&*source.observer, name, layers.map(|layer| layer.bytes() as u64).sum())
}

/// What enters the first block, for each window.
fn embed(
    cpu: &Cpu,
    source: &Source,
    stored: &Inventory,
    windows: &[Vec<u32>],
) -> Result<Vec<Rows>> {
    if windows.is_empty() {
        return Ok(vec![]);
    }
    let sizes = Dimensions::from_config(&source.config)?;
    let rope = Behaviour::from_config(&source.config, &sizes)?.rope;
    let entrance = Entrance::load(cpu, stored, rope, false)?;
    let rows_of = |tokens: &Vec<u32>| {
        check_tokens(tokens, sizes.vocabulary)?;
        let mut rows = Rows::default();
        rows.embed(&entrance, tokens, 0..).map(|()| rows)
    };
    windows.iter().map(rows_of).collect()
}

impl Entrance {
    fn load(
        cpu: &Cpu,
        stored: &Inventory,
        rope: Option<super::Rope>,
        narrow: bool,
    ) -> Result<Self> {
        let positions = stored.positions.as_ref().map(|table| Table::load(cpu, table, false));
        let embedding = Table::load(cpu, &stored.embedding, narrow)?;
        Ok(Self { embedding, positions: positions.transpose()?, rope })
    }
}

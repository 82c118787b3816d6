//! One GGUF file for llama.cpp, with the tokenizer and the chat template.

mod blocks;
mod container;
mod declarations;
mod vocabulary;

use super::Output;
use super::sink::{Piece, Sink};
use crate::architecture::gguf::{Field, GgufTensor};
use crate::architecture::guess::{is_cache_scale, is_derived_buffer};
use crate::architecture::{Role, Spared, Spec, Weight, WeightId};
use crate::checkpoint::{Quantized, Values, Writer};
use crate::generate::stop_tokens;
use crate::observer::summarize;
use crate::plan::Plan;
use crate::scheme::gather_rows;
use crate::{Error, Result, Scheme, Source, Tokenizer};
use container::{Fields, Kind};
use declarations::{declare, first_member, kind, sibling};
use halfbyte::Cpu;
use std::collections::BTreeMap;
use std::path::Path;

pub(super) struct File<'a> {
    plan: &'a Plan<'a>,
    writer: Writer,
    /// Tensors with a factor for each expert, to which several weights may contribute.
    scales: BTreeMap<String, Vec<f32>>,
}

/// Refuses, from its config alone, a model that llama.cpp would compute differently.
pub(crate) fn check_family(source: &Source, scheme: Scheme) -> Result<()> {
    let spec = Spec::require(
        &source.config,
        "gguf is written for these architectures",
        "choose another layout",
    )?;
    check(&spec, [scheme].into_iter())
}

fn check(spec: &Spec, mut schemes: impl Iterator<Item = Scheme>) -> Result<()> {
    let refusal = match &spec.gguf.obstacle {
        _ if spec.gguf.drops_scales && schemes.any(|scheme| scheme == Scheme::Nvfp4) => {
            format!(
                "{} in nvfp4, as llama.cpp drops some of its scales; use q4_0",
                spec.gguf.architecture
            )
        }
        Some(obstacle) => format!("{obstacle}; choose another layout"),
        None => return Ok(()),
    };
    Err(Error::Unsupported(format!("gguf cannot hold {refusal}")))
}

impl<'a> File<'a> {
    pub(super) fn create(
        source: &Source,
        path: &Path,
        output: &Output,
        plan: &'a Plan,
        scheme: Scheme,
    ) -> Result<Self> {
        let spec = plan.inventory.spec.as_deref().expect("the family is known");
        check(spec, plan.quantized().filter_map(|id| plan.scheme(id)))?;
        let (fields, tensors) = (fields(source, spec, scheme)?, declare(plan, spec)?);
        announce_left_out(source, plan);
        let (header, ranges, size) = container::lay_out(&fields, &tensors);
        let scales = tensors.iter().filter(|tensor| tensor.name.ends_with("scale"));
        let scales =
            scales.map(|tensor| (tensor.name.clone(), vec![1.0; tensor.shape[0]])).collect();
        let places = tensors.into_iter().map(|tensor| tensor.name).zip(ranges);
        let mut writer = Writer::single(path, &output.path, &header, places, size)?;
        for (name, values) in &spec.gguf.constants {
            writer.write(name, 0, bytemuck::cast_slice(values))?;
        }
        Ok(Self { plan, writer, scales })
    }

    /// Writes `rows` rows of a weight's matrix, in llama.cpp's order.
    fn put_rows(
        &mut self,
        piece: Piece,
        tensor: &GgufTensor,
        bytes: &[u8],
        rows: usize,
    ) -> Result<()> {
        let weight = &self.plan.item(piece.weight).weight;
        let row_bytes = bytes.len() / rows;
        let mut bytes = gather_rows(bytes, rows, &tensor.rows.sources(rows));
        if let Some(heads) = tensor.columns {
            let sources = heads.sources();
            bytes = bytes
                .chunks(row_bytes)
                .flat_map(|row| gather_rows(row, heads.count, &sources))
                .collect();
        }
        let rows_before =
            (first_member(weight) + piece.member) * tensor.rows.len(weight.matrix_shape().0);
        self.writer.write(&tensor.name, (rows_before + piece.first_row) * row_bytes, &bytes)
    }

    fn put_floats(&mut self, piece: Piece, values: &Values) -> Result<()> {
        let weight = &self.plan.item(piece.weight).weight;
        let rows = values.len() / weight.matrix_shape().1;
        for tensor in &weight.gguf {
            if kind(self.plan, piece.weight) != Kind::F32 {
                self.put_rows(piece, tensor, values.bytes(), rows)?;
                continue;
            }
            let floats =
                values.floats().to_f32().into_iter().map(|value| tensor.values.apply(value));
            match self.scales.get_mut(&tensor.name) {
                Some(scales) => {
                    scales.iter_mut().zip(floats).for_each(|(scale, value)| *scale *= value)
                }
                None => self.put_rows(
                    piece,
                    tensor,
                    bytemuck::cast_slice(&Vec::from_iter(floats)),
                    rows,
                )?,
            }
        }
        Ok(())
    }
}

impl Sink for File<'_> {
    fn takes(&self, id: WeightId) -> bool {
        !self.plan.item(id).weight.gguf.is_empty()
    }

    fn put(&mut self, _: &Cpu, piece: Piece, rows: &Quantized) -> Result<()> {
        let weight = &self.plan.item(piece.weight).weight;
        let (bytes, global_scale) = blocks::encode(&rows.packed);
        for tensor in &weight.gguf {
            self.put_rows(piece, tensor, &bytes, rows.packed.shape().0)?;
            for (leaf, factor) in [("scale", global_scale), ("input_scale", rows.input_scale)] {
                let scales = self.scales.get_mut(&sibling(tensor, leaf));
                if let Some((scales, factor)) = scales.zip(factor).filter(|_| piece.first_row == 0)
                {
                    scales[first_member(weight) + piece.member] *= factor;
                }
            }
        }
        Ok(())
    }

    fn put_unquantized(&mut self, cpu: &Cpu, id: WeightId) -> Result<()> {
        let (plan, item) = (self.plan, self.plan.item(id));
        let piece = |member, first_row| Piece { weight: id, member, first_row };
        item.tensor().scan(cpu, |_| Ok(()))?;
        match plan.slabs(id) {
            Some(slabs) => slabs.into_iter().try_for_each(|rows| {
                self.put_floats(piece(0, rows.start), &plan.slab(cpu, id, rows)?.0)
            }),
            None => (0..item.weight.members()).try_for_each(|member| {
                self.put_floats(piece(member, 0), &item.values(cpu, member)?)
            }),
        }
    }

    fn finish(mut self: Box<Self>) -> Result<u64> {
        for (name, scales) in &self.scales {
            self.writer.write(name, 0, bytemuck::cast_slice(scales))?;
        }
        self.writer.finish()
    }
}

fn fields(source: &Source, spec: &Spec, scheme: Scheme) -> Result<Fields> {
    let (model, tokenizer) = (&spec.gguf, Tokenizer::load(source)?);
    let name = Path::new(source.name()).file_name().unwrap_or_default().to_string_lossy();
    let mut fields = vec![
        ("general.architecture".into(), Field::Text(model.architecture.into())),
        ("general.name".into(), Field::Text(name.into())),
        ("general.file_type".into(), Field::U32(blocks::types(scheme).1)),
        ("general.quantization_version".into(), Field::U32(2)),
    ];
    model.caveat.inspect(|caveat| source.observer.notice(caveat));
    let windows = spec.layers.iter().filter_map(|layer| layer.mixer.cached_attention()?.window);
    let limit = windows.min().filter(|&window| !model.has_windows && window < spec.context);
    if let Some(window) = limit {
        source.observer.notice(&format!(
            "llama.cpp has no sliding window for this model, so its context is set to {window}"
        ));
    }
    for (key, field) in &model.keys {
        let limited = limit.filter(|_| *key == "context_length").map(Field::U32);
        fields.push((
            format!("{}.{key}", model.architecture),
            limited.unwrap_or_else(|| field.clone()),
        ));
    }
    let stops = stop_tokens(source, &tokenizer)?;
    fields.extend(vocabulary::fields(&tokenizer, spec.vocabulary, &stops)?);
    Ok(fields)
}

fn announce_left_out(source: &Source, plan: &Plan) {
    let why = |weight: &Weight| match weight.role {
        _ if is_cache_scale(&weight.name) => "this layout has no cache scales",
        Role::Spared(Spared::Tower) => {
            "llama.cpp keeps towers in a file of their own, which its converter makes"
        }
        _ => "llama.cpp's text model does not read it",
    };
    let weights = plan.inventory.extras().iter().map(|item| &item.weight);
    let weights = weights.filter(|weight| !is_derived_buffer(&weight.name));
    summarize(
        &*source.observer,
        "leaving out ",
        weights.map(|weight| (weight.name.clone(), why(weight).into())),
    );
}

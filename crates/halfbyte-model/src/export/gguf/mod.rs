//! One GGUF file for llama.cpp, with the tokenizer and the chat template.

mod card;
mod container;
mod declarations;
mod defaults;
mod vocabulary;

use super::Output;
use super::sink::{Piece, Sink};
use crate::architecture::gguf::{Field, GgufTensor};
use crate::architecture::guess::{is_cache_scale, is_derived_buffer};
use crate::architecture::{Role, Spared, Spec, Weight, WeightId};
use crate::checkpoint::{Quantized, Values, Writer};
use crate::observer::summarize;
use crate::plan::{Decision, Plan};
use crate::scheme::gather_rows;
use crate::source::Precision;
use crate::{Error, Result, Scheme, Source};
use container::{Declaration, Fields, Kind};
use declarations::{declare, first_member, kind};
use halfbyte::Cpu;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub(super) struct File<'a> {
    plan: &'a Plan<'a>,
    writer: Writer,
    /// Tensors with a factor for each expert, to which several weights may contribute.
    scales: BTreeMap<String, Vec<f32>>,
}

/// Refuses, from its config alone, a model that llama.cpp would compute differently.
pub(crate) fn check_family(source: &Source) -> Result<()> {
    let spec = Spec::require(
        &source.config,
        "gguf is written for these architectures",
        "choose another layout",
    )?;
    check(&spec)
}

fn check(spec: &Spec) -> Result<()> {
    let Some(obstacle) = &spec.gguf.obstacle else { return Ok(()) };
    Err(Error::Unsupported(format!("gguf cannot hold {obstacle}; choose another layout")))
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
        check(spec)?;
        let tensors = declare(plan, spec)?;
        let mut fields = fields(source, spec, scheme, &tensors)?;
        fields.extend(weight_only_fields(source, plan));
        if spec.gguf.hides_scales
            && tensors.iter().any(|tensor| tensor.kind == Kind::of(Scheme::Nvfp4))
        {
            source.observer.notice(&format!(
                "older releases of llama.cpp drop some nvfp4 scales of {} and give wrong output; \
                 q4_0 works in all",
                spec.gguf.architecture
            ));
        }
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
        let (bytes, global_scale) = Scheme::split_gguf(&rows.packed);
        for tensor in &weight.gguf {
            self.put_rows(piece, tensor, &bytes, rows.packed.shape().0)?;
            for (leaf, factor) in [("scale", global_scale), ("input_scale", rows.input_scale)] {
                let scales = self.scales.get_mut(&tensor.sibling(leaf));
                if let Some((scales, factor)) = scales.zip(factor).filter(|_| piece.first_row == 0)
                {
                    scales[first_member(weight) + piece.member] *= factor;
                }
            }
        }
        Ok(())
    }

    fn put_unquantized(&mut self, cpu: &Cpu, id: WeightId) -> Result<()> {
        let plan = self.plan;
        let item = self.plan.item(id);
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

    fn writer(&self) -> &Writer {
        &self.writer
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        for (name, scales) in &self.scales {
            self.writer.write(name, 0, bytemuck::cast_slice(scales))?;
        }
        self.writer.finish()
    }
}

fn fields(source: &Source, spec: &Spec, scheme: Scheme, tensors: &[Declaration]) -> Result<Fields> {
    let model = &spec.gguf;
    let mut fields = vec![
        ("general.architecture".into(), Field::Text(model.architecture.into())),
        ("general.type".into(), Field::Text("model".into())),
        (
            "general.file_type".into(),
            Field::U32(scheme.in_gguf().map_or(0, |stored| stored.file_type)),
        ),
        ("general.quantization_version".into(), Field::U32(2)),
    ];
    fields.extend(card::fields(source, tensors)?);
    fields.extend(defaults::sampling(source)?);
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
    let pooling_key = format!("{}.pooling_type", model.architecture);
    fields.extend(defaults::pooling(source)?.map(|field| (pooling_key, field)));
    fields.extend(vocabulary::fields(source, spec.vocabulary)?);
    Ok(fields)
}

/// On Blackwell cards, llama.cpp rounds the inputs of 4-bit float tensors to 4 bits too, unless these
/// keys forbid it. Tensors that were calibrated for that, or published in MXFP4, are left to it.
fn weight_only_fields(source: &Source, plan: &Plan) -> Fields {
    let is_weight_only = |&id: &WeightId| {
        let is_published = source.precision() == Some(Precision::Mxfp4)
            && plan.decisions[id] == Decision::CopyCodes;
        plan.header(id, 0).is_some_and(|header| {
            let is_float = matches!(header.scheme, Scheme::Nvfp4 | Scheme::Mxfp4);
            is_float && !header.has_input_scale && !is_published
        })
    };
    let tensors = plan.quantized().filter(is_weight_only).flat_map(|id| &plan.item(id).weight.gguf);
    let names = BTreeSet::from_iter(tensors.map(|tensor| tensor.name.clone()));
    if names.is_empty() {
        return Fields::new();
    }
    vec![
        ("general.tensor_extra.prec_a4".into(), Field::Bools(vec![false; names.len()])),
        ("general.tensor_extra.name".into(), Field::Texts(names.into_iter().collect())),
    ]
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

//! A folder of safetensors shards, with the config and the files that go with it.

use super::placement::{decoded, unstacked};
use super::sink::{Piece, Sink};
use super::{Output, companions};
use crate::architecture::guess::is_cache_scale;
use crate::architecture::{Role, WeightId};
use crate::checkpoint::{
    Entry, MatrixHeader, Modules, Quantized, Storage, Values, Writer, side_file, stacked_entry,
};
use crate::files::{CONFIG, SIDE_FILE, WEIGHTS_KEY};
use crate::observer::summarize;
use crate::plan::Plan;
use crate::{Layout, Result, Scheme, Source};
use half::bf16;
use halfbyte::Cpu;
use halfbyte::format::Packed;
use serde_json::{Map, Value, json};
use std::path::PathBuf;

pub(super) struct Folder<'a> {
    contents: Contents<'a>,
    writer: Writer,
}

/// What a folder will hold.
#[derive(Clone, Copy)]
struct Contents<'a> {
    plan: &'a Plan<'a>,
    /// Absent if the weights are decoded.
    storage: Option<Storage>,
}

impl<'a> Folder<'a> {
    pub(super) fn create(
        source: &Source,
        path: PathBuf,
        output: &Output,
        plan: &'a Plan,
        scheme: Scheme,
    ) -> Result<Self> {
        let layout = plan.target.layout();
        let storage =
            (layout != Layout::Dense).then(|| Storage::new(layout, scheme, &source.config));
        let contents = Contents { plan, storage };
        let (taken, left): (Vec<_>, Vec<_>) =
            (0..plan.decisions.len()).partition(|&id| contents.takes(id));
        let remark =
            |id| (plan.item(id).weight.name.clone(), "this layout has no cache scales".into());
        summarize(&*source.observer, "leaving out ", left.into_iter().map(remark));

        let mut bundles = Vec::from_iter(taken.into_iter().flat_map(|id| contents.bundles(id)));
        bundles.sort_by(|a, b| a[0].name.cmp(&b[0].name));
        // Experts that are stacked again have all declared their stack.
        bundles.dedup_by(|a, b| a[0].name == b[0].name);
        let writer = Writer::create(path.clone(), &output.path, bundles, output.shard_bytes)?;
        let config = contents.config(source);
        writer.add_json(CONFIG, &config)?;
        if layout == Layout::ModelOpt {
            writer.add_json(SIDE_FILE, &side_file(&config["quantization_config"]))?;
        }
        companions::copy(source, &path, &output.path, plan.inventory.bytes)?;
        Ok(Self { contents, writer })
    }

    fn put_decoded(&mut self, cpu: &Cpu, piece: Piece, rows: &Packed) -> Result<()> {
        let weight = &self.contents.plan.item(piece.weight).weight;
        let (all_rows, columns) = weight.matrix_shape();
        let narrow = |value: f32| bf16::from_f32(value).clamp(bf16::MIN, bf16::MAX);
        let mut values = Values::Bf16(rows.decode(cpu).into_iter().map(narrow).collect());
        if weight.transposed {
            values = values.transposed(columns);
        }
        let (entry, index) = decoded(weight, piece.member);
        let offset = (index * all_rows + piece.first_row) * columns * size_of::<bf16>();
        self.writer.write(&entry.name, offset, values.bytes())
    }

    /// Writes a piece of the tensors `entries`, which hold `all_rows` rows.
    fn put_parts(
        &mut self,
        entries: Vec<Entry>,
        data: Vec<Vec<u8>>,
        first_row: usize,
        all_rows: usize,
    ) -> Result<()> {
        for (entry, bytes) in entries.iter().zip(data) {
            // A global scale is the same in every piece.
            let is_repeated = first_row > 0 && bytes.len() as u64 == entry.bytes();
            if !is_repeated {
                let offset = u128::from(entry.bytes()) * first_row as u128 / all_rows as u128;
                self.writer.write(&entry.name, offset as usize, &bytes)?;
            }
        }
        Ok(())
    }
}

impl Sink for Folder<'_> {
    fn takes(&self, id: WeightId) -> bool {
        self.contents.takes(id)
    }

    fn put(&mut self, cpu: &Cpu, piece: Piece, rows: &Quantized) -> Result<()> {
        let Contents { plan, storage } = self.contents;
        let Some(storage) = storage else { return self.put_decoded(cpu, piece, &rows.packed) };
        let weight = &plan.item(piece.weight).weight;
        let header = plan.header(piece.weight, piece.member).expect("the item is quantized");
        let all_rows = header.shape.0;
        if !weight.is_stack() || storage.layout == Layout::Halfbyte {
            let entries = self.contents.bundles(piece.weight).remove(0);
            let data = storage.split(&header, rows);
            let first_row = piece.member * all_rows + piece.first_row;
            return self.put_parts(entries, data, first_row, weight.members() * all_rows);
        }
        for (header, range) in unstacked(weight, header, piece.member) {
            let packed = header.scheme.select_rows(&rows.packed, &Vec::from_iter(range))?;
            let data = storage.split(&header, &Quantized { packed, input_scale: rows.input_scale });
            self.put_parts(storage.entries(&header), data, 0, header.shape.0)?;
        }
        Ok(())
    }

    fn put_unquantized(&mut self, cpu: &Cpu, id: WeightId) -> Result<()> {
        let item = self.contents.plan.item(id);
        let Some(tensor) = item.dense() else {
            return item.packed().iter().enumerate().try_for_each(|(member, matrix)| {
                self.put_decoded(
                    cpu,
                    Piece { weight: id, member, first_row: 0 },
                    &matrix.read()?.packed,
                )
            });
        };
        let mut offset = 0;
        let copy = |piece: &[u8]| {
            offset += piece.len();
            self.writer.write(&tensor.name, offset - piece.len(), piece)
        };
        tensor.scan(cpu, copy).map(drop)
    }

    fn writer(&self) -> &Writer {
        &self.writer
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.writer.finish()
    }
}

impl Contents<'_> {
    fn takes(self, id: WeightId) -> bool {
        self.storage.is_some() || !is_cache_scale(&self.plan.item(id).weight.name)
    }

    /// The tensors that stand for an item, in groups that stay within a shard.
    fn bundles(self, id: WeightId) -> Vec<Vec<Entry>> {
        let item = self.plan.item(id);
        let header = self.plan.header(id, 0);
        let weight = &item.weight;
        match (header, self.storage, item.dense()) {
            (Some(header), Some(storage), _)
                if weight.is_stack() && storage.layout == Layout::Halfbyte =>
            {
                let entries = storage.entries(&header).into_iter();
                vec![
                    entries
                        .map(|entry| stacked_entry(&weight.stem, weight.members(), entry))
                        .collect(),
                ]
            }
            (Some(_), Some(storage), _) => {
                self.headers(id).iter().map(|header| storage.entries(header)).collect()
            }
            (None, _, Some(tensor)) => {
                vec![vec![Entry {
                    name: tensor.name.clone(),
                    dtype: tensor.dtype,
                    shape: tensor.shape.clone(),
                }]]
            }
            (Some(_), None, _) | (None, _, None) => vec![vec![decoded(weight, 0).0]],
        }
    }

    /// An item's quantized modules, as a reader that takes one expert at a time sees them.
    fn headers(self, id: WeightId) -> Vec<MatrixHeader> {
        let weight = &self.plan.item(id).weight;
        let members = (0..weight.members())
            .filter_map(|member| Some(unstacked(weight, self.plan.header(id, member)?, member)));
        members.flatten().map(|(header, _)| header).collect()
    }

    fn config(self, source: &Source) -> Value {
        let mut config = source.config.values.clone();
        config.shift_remove("quantization_config");
        config.shift_remove(WEIGHTS_KEY);
        let Some(storage) = self.storage else { return config.into() };
        let headers = Vec::from_iter(self.plan.quantized().flat_map(|id| self.headers(id)));
        let has_floats =
            headers.iter().any(|header| matches!(header.scheme, Scheme::Nvfp4 | Scheme::Mxfp4));
        if storage.layout == Layout::CompressedTensors && has_floats {
            config.insert("dtype".into(), Value::Null);
            set_bfloat16(&mut config);
        }
        let is_table = |id| matches!(self.plan.item(id).weight.role, Role::Embedding { .. });
        let has_tables = self.plan.quantized().any(is_table);
        let described = storage.config(&headers, &self.modules(&headers), has_tables);
        config.insert("quantization_config".into(), described);
        config.into()
    }

    fn modules(self, headers: &[MatrixHeader]) -> Modules {
        let quantized = headers.iter().map(|header| header.module.clone()).collect();
        let mut modules = Modules { quantized, ..Modules::default() };
        for weight in self.plan.kept().map(|(item, _)| &item.weight) {
            let is_table = matches!(weight.role, Role::Embedding { .. } | Role::Positions);
            match &weight.expert {
                Some(place) if weight.is_stack() && weight.role.can_be_quantized() => {
                    modules.dense_mixtures.push(place.mixture.clone());
                }
                _ if weight.is_module_matrix() && !is_table => {
                    modules.dense.push(weight.stem.clone())
                }
                _ => {}
            }
        }
        modules.dense.sort();
        modules.dense_mixtures.dedup();
        modules
    }
}

/// transformers decodes 4-bit floats to bfloat16, and fails in a model of any other type.
fn set_bfloat16(config: &mut Map<String, Value>) {
    for (key, value) in config {
        match value {
            Value::Object(part) => set_bfloat16(part),
            _ if key == "dtype" || key == "torch_dtype" => *value = json!("bfloat16"),
            _ => {}
        }
    }
}

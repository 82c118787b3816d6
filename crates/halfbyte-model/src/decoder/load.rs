//! Reads a model into the kernels' layouts, quantizing it on the way as a plan says.

use super::table::Table;
use super::{Layers, Model};
use crate::architecture::{self, MatrixRef, Product, Spec, WeightId};
use crate::checkpoint::{Quantized, Values};
use crate::observer::{Task, summarize};
use crate::plan::{Plan, Target};
use crate::{Format, Observer, Recipe, Result};
use halfbyte::format::{Levels, Matrix, Packed};
use halfbyte::linear::{Compute, Linear};
use halfbyte::ops::{Norm, ShortConv};
use halfbyte::{Cpu, ScaleRule};
use std::sync::{Arc, OnceLock};

/// Products that are read together, for each thread. Those of about one layer.
const PRODUCTS_PER_THREAD: usize = 4;

/// The size in the checkpoint of all that some products multiply by.
pub(crate) fn stored_bytes(plan: &Plan, products: &[Product]) -> usize {
    let items = products
        .iter()
        .flat_map(|product| &product.matrices)
        .map(|matrix| plan.item(matrix.weight));
    items.map(|item| item.bytes() / item.weight.members()).sum()
}

#[derive(Clone, Copy)]
pub(crate) struct Loader<'a> {
    pub(crate) cpu: &'a Cpu,
    pub(crate) plan: &'a Plan<'a>,
    pub(crate) spec: &'a Arc<Spec>,
    pub(crate) observer: &'a dyn Observer,
}

impl<'a> Loader<'a> {
    /// The whole model, without calibration. `task` names the progress.
    pub(crate) fn load(self, task: String) -> Result<Model> {
        let mut model = self.skeleton()?;
        let total = stored_bytes(self.plan, &self.spec.products) as u64;
        let mut task = Task::start(self.observer, task, total);
        let mut remarks = Vec::new();
        model.products.clear();
        for products in self.spec.products.chunks(PRODUCTS_PER_THREAD * self.cpu.threads()) {
            let mut linears = self.read_linears(products)?.into_iter();
            for product in products {
                let linears = linears.by_ref().take(product.matrices.len()).collect();
                model.products.push(self.layers(product, linears, &mut remarks)?.into());
            }
            task.advance(stored_bytes(self.plan, products));
        }
        summarize(self.observer, "", remarks);
        self.load_tables(&mut model)?;
        Ok(model)
    }

    /// The model in five bits, which suit any width and predict much as the unquantized model does.
    pub(crate) fn load_stand_in(self) -> Result<Model> {
        let format = Some(Format::Blockwise(Levels::Int(5)));
        let recipe = Recipe { format, scale: Some(ScaleRule::Max), ..Recipe::default() };
        let plan = Plan::new(self.plan.inventory, &recipe, Target::Decoder, "the model")?;
        Loader { plan: &plan, ..self }.load("loading as int5".into())
    }

    /// Eight bits, which are as good as the original weights and multiply several times as fast.
    pub(crate) fn reference_plan(self) -> Result<Plan<'a>> {
        let recipe = Recipe { format: Some(Format::Q8_0), ..Recipe::default() };
        Plan::new(self.plan.inventory, &recipe, Target::Decoder, "the model")
    }

    /// One product, without calibration.
    pub(super) fn product(self, product: &Product) -> Result<Layers> {
        self.layers(product, self.read_linears(std::slice::from_ref(product))?, &mut vec![])
    }

    /// The model without its products, and with its tables still in the file.
    pub(crate) fn skeleton(self) -> Result<Model> {
        let spec = self.spec;
        let convolution = |convolution: &architecture::Convolution| {
            let channels = spec.weights[convolution.taps].shape[0];
            let bias = convolution.bias.map(|id| self.vector(id)).transpose()?;
            Ok(ShortConv::new(&self.vector(convolution.taps)?, bias, channels, convolution.silu)?)
        };
        let vectors = spec.layers.iter().flat_map(|layer| layer.vectors());
        let stored = |id| (id, Table::Stored(self.plan.item(id).tensor().clone()));
        Ok(Model {
            spec: spec.clone(),
            format: self.plan.format,
            norms: spec.norms.iter().map(|norm| self.norm(norm)).collect::<Result<_>>()?,
            convolutions: spec.convolutions.iter().map(convolution).collect::<Result<_>>()?,
            products: spec.products.iter().map(|_| OnceLock::new()).collect(),
            vectors: vectors.map(|id| Ok((id, self.vector(id)?))).collect::<Result<_>>()?,
            tables: spec.embedding.tables().map(stored).collect(),
            head: spec.embedding.table,
        })
    }

    pub(crate) fn load_tables(self, model: &mut Model) -> Result<()> {
        model.head = self.head()?;
        let mut ids = Vec::from_iter(self.spec.embedding.tables());
        ids.extend(Some(model.head).filter(|head| !ids.contains(head)));
        for id in ids {
            model.tables.insert(id, Table::Loaded(self.slabs(id, id == model.head)?));
        }
        Ok(())
    }

    /// The table that gives the logits. A stored copy of a tied table is not loaded again.
    pub(super) fn head(self) -> Result<WeightId> {
        let (embedding, head) = (self.spec.embedding.table, &self.spec.head);
        let Some(stored) = head.table else { return Ok(embedding) };
        let pair = self.plan.item(embedding).dense().zip(self.plan.item(stored).dense());
        let Some((first, second)) = pair.filter(|_| head.tied) else { return Ok(stored) };
        if !first.has_values_of(second)? {
            self.observer.notice("the config ties the head, but it differs; using the stored head");
            return Ok(stored);
        }
        Ok(if self.plan.scheme(embedding) == self.plan.scheme(stored) { embedding } else { stored })
    }

    /// With `may_split`, a table in Q8_0 is laid out so that it can also be read in four bits.
    pub(super) fn slabs(self, id: WeightId, may_split: bool) -> Result<Vec<Linear>> {
        let pack = |packed: &Packed| match packed {
            Packed::Q8_0(codes) if may_split => Linear::split_q8_0(self.cpu, codes),
            _ => Linear::from_packed(self.cpu, packed),
        };
        let Some(slabs) = self.plan.slabs(id) else {
            let linear = match self.plan.matrix(self.cpu, id, 0)? {
                Some(stored) => pack(&stored.packed)?.with_compute(self.compute(&stored))?,
                None => self.linear(MatrixRef { weight: id, member: 0, bias: None }, None)?,
            };
            return Ok(vec![linear]);
        };
        self.plan.prepare(self.cpu, id)?;
        let load = |rows| match self.plan.slab(self.cpu, id, rows)? {
            (_, Some(packed)) => Ok(pack(&packed)?),
            (values, None) => self.unquantized(id, &values),
        };
        self.cpu.map(slabs, load).into_iter().collect()
    }

    /// Stored codes and experts take a thread each. Copying from the file and clearing fresh memory
    /// are most of their work, and threads cannot share those within a matrix.
    fn read_linears(self, products: &[Product]) -> Result<Vec<Linear>> {
        let matrices = Vec::from_iter(products.iter().flat_map(|product| &product.matrices));
        let takes_one_thread = |matrix: &MatrixRef| {
            let item = self.plan.item(matrix.weight);
            item.dense().is_none() || item.weight.expert.is_some()
        };
        let early = self
            .cpu
            .map(&matrices, |&&matrix| takes_one_thread(&matrix).then(|| self.read_linear(matrix)));
        let pairs = early.into_iter().zip(matrices);
        pairs.map(|(early, &matrix)| early.unwrap_or_else(|| self.read_linear(matrix))).collect()
    }

    fn read_linear(self, matrix: MatrixRef) -> Result<Linear> {
        let quantized = self.plan.matrix(self.cpu, matrix.weight, matrix.member)?;
        self.linear(matrix, quantized.as_ref())
    }

    /// A matrix with its bias: from `quantized`, or else from the checkpoint's floats.
    pub(crate) fn linear(self, matrix: MatrixRef, quantized: Option<&Quantized>) -> Result<Linear> {
        let linear = match quantized {
            Some(quantized) => Linear::from_packed(self.cpu, &quantized.packed)?
                .with_compute(self.compute(quantized))?,
            None => {
                let values = self.plan.item(matrix.weight).values(self.cpu, matrix.member)?;
                self.unquantized(matrix.weight, &values)?
            }
        };
        let Some(bias) = matrix.bias.map(|id| self.plan.item(id)) else { return Ok(linear) };
        let rows = linear.shape().0;
        let bias = bias.tensor().finite_values(matrix.member * rows..(matrix.member + 1) * rows)?;
        Ok(linear.with_bias(&bias)?)
    }

    fn compute(self, quantized: &Quantized) -> Compute {
        match quantized.input_scale {
            Some(input_scale) => Compute::Nvfp4 { input_scale },
            // These are the published weights of a model that is to be run exactly.
            None if self.plan.format == Format::None => Compute::Float,
            None => Compute::Int8,
        }
    }

    fn unquantized(self, id: WeightId, values: &Values) -> Result<Linear> {
        let item = self.plan.item(id);
        let columns = self.spec.weights[id].matrix_shape().1;
        let matrix = Matrix::new(values.floats(), values.len() / columns, columns)?;
        Linear::from_floats(self.cpu, matrix).map_err(|error| item.tensor().blame(error))
    }

    /// A product rounds its input once, so under W4A4 its layers take the largest of their input
    /// scales. Those in another format read the input unrounded.
    pub(crate) fn layers(
        self,
        product: &Product,
        linears: Vec<Linear>,
        remarks: &mut Vec<(String, String)>,
    ) -> Result<Layers> {
        let scale_of = |linear: &Linear| match linear.compute() {
            Compute::Nvfp4 { input_scale } => Some(input_scale),
            _ => None,
        };
        let Some(input_scale) = linears.iter().filter_map(scale_of).reduce(f32::max) else {
            return Ok(Layers::new(product, linears));
        };
        let is_nvfp4 = |matrix: &MatrixRef| {
            self.plan
                .header(matrix.weight, matrix.member)
                .is_some_and(|header| header.scheme.format() == Format::Nvfp4)
        };
        let mut shared = Vec::new();
        let mut differs = false;
        for (matrix, linear) in product.matrices.iter().zip(linears) {
            differs |= is_nvfp4(matrix) && scale_of(&linear) != Some(input_scale);
            let compute =
                if is_nvfp4(matrix) { Compute::Nvfp4 { input_scale } } else { Compute::Float };
            shared.push(linear.with_compute(compute)?);
        }
        if differs {
            let remark = "it is fused with layers of other input scales, so all use the largest";
            remarks
                .push((self.spec.weights[product.matrices[0].weight].stem.clone(), remark.into()));
        }
        Ok(Layers::new(product, shared))
    }

    fn norm(self, norm: &architecture::Norm) -> Result<Norm> {
        let stored = norm.gain.map_or_else(|| Ok(vec![1.0; norm.width]), |id| self.vector(id))?;
        let gains = stored.into_iter().map(|gain| (gain + norm.offset) * norm.factor).collect();
        Ok(match norm.bias {
            Some(bias) => Norm::layer(gains, self.vector(bias)?, norm.epsilon)?,
            None => Norm::rms(gains, norm.epsilon),
        })
    }

    fn vector(self, id: WeightId) -> Result<Vec<f32>> {
        self.plan.item(id).tensor().to_f32()
    }
}

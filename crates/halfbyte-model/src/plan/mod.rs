//! Decides from the headers alone which weights are quantized and how, and encodes those.

mod parameters;
mod pattern;
mod reason;
mod rules;

pub use parameters::{ModuleKind, Parameter, Verdict, plan_parameters};
pub(crate) use reason::Reason;
pub(crate) use rules::{Decision, Target, format_bundle, loses_scale, stack_misfit, width_misfit};

use crate::architecture::{Role, Spared, WeightId};
use crate::checkpoint::{Inventory, Item, MatrixHeader, Quantized, Values};
use crate::encoding::Steering;
use crate::observer::summarize;
use crate::scheme::float_type;
use crate::{Encoding, Error, Format, Observer, Recipe, Result, Scheme};
use halfbyte::Cpu;
use halfbyte::calibrate::Feedback;
use halfbyte::format::{FloatType, Matrix, Packed};
use rules::{Candidate, Outcome};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A table is the largest tensor of most models, so it is encoded in slabs of this many rows.
const SLAB_ROWS: usize = 1024;

/// What becomes of each item of an inventory.
pub(crate) struct Plan<'a> {
    pub(crate) inventory: &'a Inventory,
    pub(crate) target: Target,
    /// The format of the layers that no override names.
    pub(crate) format: Format,
    pub(crate) decisions: Vec<Decision>,
    remarks: Vec<(String, String)>,
    /// Whether layers get input scales.
    activations: bool,
    /// By [`Weight::group`](crate::architecture::Weight::group).
    groups: BTreeMap<&'a str, ScaleGroup>,
    /// The weights that have been clipped so far.
    outliers: AtomicUsize,
    /// The table that gives the logits, with its feedback once calibration has reached it.
    pub(crate) head_feedback: OnceLock<(WeightId, Feedback)>,
}

/// NVFP4 matrices that share a global scale.
#[derive(Default)]
struct ScaleGroup {
    members: Vec<WeightId>,
    largest: OnceLock<f32>,
}

impl<'a> Plan<'a> {
    /// Plans for an original model, which errors call `model`.
    pub(crate) fn new(
        inventory: &'a Inventory,
        recipe: &Recipe,
        target: Target,
        model: &str,
    ) -> Result<Self> {
        let candidates = Vec::from_iter(inventory.items.iter().map(|item| {
            Candidate {
                weight: &item.weight,
                obstacle: item
                    .dense()
                    .filter(|tensor| !tensor.is_float())
                    .map(|tensor| Reason::Type(tensor.dtype.to_string())),
                codes: item.packed().first().map(|matrix| matrix.header.scheme),
                tie: None,
            }
        }));
        let outcome = rules::decide(&candidates, recipe, target, model)?;
        let format = recipe.format.unwrap_or_default();
        Ok(Self {
            activations: recipe.activations,
            ..Self::with(inventory, target, format, outcome)
        })
    }

    /// Plans for a model that is stored as `format`. Its codes stay, and only tables are narrowed.
    pub(crate) fn for_stored(inventory: &'a Inventory, format: Format, target: Target) -> Self {
        let decide = |item: &Item| match item.dense() {
            None => Decision::CopyCodes,
            Some(tensor) if tensor.is_float() && target.defaults_to_q8_0(&item.weight) => {
                let misfit = width_misfit(&item.weight, Scheme::Q8_0, target.layout());
                misfit.map_or(Decision::Encode(Encoding::plain(Scheme::Q8_0)), Decision::Keep)
            }
            Some(_) => Decision::Keep(Reason::NotAsked),
        };
        let decisions = inventory.items.iter().map(decide).collect();
        Self::with(inventory, target, format, Outcome { decisions, remarks: vec![] })
    }

    fn with(inventory: &'a Inventory, target: Target, format: Format, outcome: Outcome) -> Self {
        let Outcome { decisions, remarks } = outcome;
        let mut groups = BTreeMap::<_, ScaleGroup>::new();
        for (id, (item, decision)) in inventory.items.iter().zip(&decisions).enumerate() {
            if matches!(decision, Decision::Encode(encoding) if encoding.scheme == Scheme::Nvfp4) {
                groups.entry(&*item.weight.group).or_default().members.push(id);
            }
        }
        let outliers = AtomicUsize::new(0);
        Self {
            inventory,
            target,
            format,
            decisions,
            remarks,
            activations: false,
            groups,
            outliers,
            head_feedback: OnceLock::new(),
        }
    }

    /// The same plan with other decisions. Its format is that of most of its layers' weights.
    pub(crate) fn with_decisions(&self, decisions: Vec<Decision>) -> Self {
        let outcome = Outcome { decisions, remarks: vec![] };
        let plan = Self::with(self.inventory, self.target, self.format, outcome);
        Self { format: plan.commonest_scheme().map_or(self.format, Scheme::format), ..plan }
    }

    /// The scheme that the config of a mix names.
    pub(crate) fn main_scheme(&self, model: &str) -> Result<Scheme> {
        self.commonest_scheme().ok_or_else(|| {
            Error::Input(format!(
                "no layer of {model} would be quantized; lower the size, or check --skip"
            ))
        })
    }

    fn commonest_scheme(&self) -> Option<Scheme> {
        let layers = self.quantized().filter(|&id| !self.item(id).weight.is_table());
        let counted = |id| Some((self.scheme(id)?, self.item(id).weight.shape.iter().product()));
        Scheme::commonest(layers.filter_map(counted))
    }

    /// The size of an item's codes and scales, or of its floats.
    pub(crate) fn bytes(&self, id: WeightId) -> u64 {
        let item = self.item(id);
        let Some(header) = self.header(id, 0) else { return item.tensor().bytes as u64 };
        let parts = header.scheme.parts(header.shape, header.end_type).into_iter();
        let bits = parts.map(|part| part.shape.iter().product::<usize>() * part.dtype.bitsize());
        (item.weight.members() * bits.sum::<usize>() / 8) as u64
    }

    /// Reports what departs from the recipe, and refuses a plan that quantizes no layer.
    pub(crate) fn announce(&self, observer: &dyn Observer, model: &str) -> Result<()> {
        let surprises = self.kept().filter(|(_, reason)| reason.is_surprising());
        let remarks =
            surprises.map(|(item, reason)| (item.weight.name.clone(), reason.to_string()));
        summarize(observer, "not quantizing ", remarks);
        summarize(observer, "", self.remarks.iter().cloned());
        let is_layer = |id: &WeightId| !self.target.defaults_to_q8_0(&self.item(*id).weight);
        let is_named = |id: &WeightId| self.scheme(*id) != Some(Scheme::Q8_0);
        if self.format == Format::None || self.quantized().any(|id| is_layer(&id) || is_named(&id))
        {
            return Ok(());
        }
        Err(Error::Input(format!(
            "{model} has no Linear weight that can become {}; check --format and --skip",
            self.format.name()
        )))
    }

    pub(crate) fn item(&self, id: WeightId) -> &'a Item {
        &self.inventory.items[id]
    }

    /// The items that stay unquantized.
    pub(crate) fn kept(&self) -> impl Iterator<Item = (&Item, &Reason)> {
        self.inventory.items.iter().zip(&self.decisions).filter_map(|pair| match pair {
            (item, Decision::Keep(reason)) => Some((item, reason)),
            (_, Decision::Encode(_) | Decision::CopyCodes) => None,
        })
    }

    pub(crate) fn quantized(&self) -> impl Iterator<Item = WeightId> {
        (0..self.decisions.len()).filter(|&id| self.scheme(id).is_some())
    }

    pub(crate) fn encoding(&self, id: WeightId) -> Option<&Encoding> {
        match &self.decisions[id] {
            Decision::Encode(encoding) => Some(encoding),
            Decision::Keep(_) | Decision::CopyCodes => None,
        }
    }

    pub(crate) fn scheme(&self, id: WeightId) -> Option<Scheme> {
        match &self.decisions[id] {
            Decision::Keep(_) => None,
            Decision::Encode(encoding) => Some(encoding.scheme),
            Decision::CopyCodes => Some(self.item(id).packed()[0].header.scheme),
        }
    }

    /// Whether calibration gives an item an input scale. The decoder runs no tower or draft layer.
    pub(crate) fn gets_input_scale(&self, id: WeightId) -> bool {
        let weight = &self.item(id).weight;
        let is_layer = matches!(weight.role, Role::Linear | Role::Spared(Spared::RecurrenceGate));
        let described = self.inventory.items.len() - self.inventory.extras().len();
        // A leftover layer takes the scale of the one that engines fuse it with.
        let is_run =
            |group: &ScaleGroup| group.members.contains(&id) && group.members[0] < described;
        self.activations && is_layer && self.groups.get(&*weight.group).is_some_and(is_run)
    }

    /// What one matrix of an item will be, if it is quantized.
    pub(crate) fn header(&self, id: WeightId, member: usize) -> Option<MatrixHeader> {
        let item @ Item { weight, .. } = self.item(id);
        match &self.decisions[id] {
            Decision::Keep(_) => None,
            Decision::CopyCodes => Some(item.packed()[member].header.clone()),
            Decision::Encode(encoding) => {
                let source = item.dense().and_then(|tensor| float_type(tensor.dtype));
                Some(MatrixHeader {
                    module: weight.module(member),
                    shape: weight.matrix_shape(),
                    scheme: encoding.scheme,
                    end_type: encoding.end_type(source.unwrap_or(FloatType::F32)),
                    has_input_scale: self.gets_input_scale(id),
                })
            }
        }
    }

    pub(crate) fn outliers(&self) -> usize {
        self.outliers.load(Relaxed)
    }

    pub(crate) fn count_outliers(&self, count: usize) {
        self.outliers.fetch_add(count, Relaxed);
    }

    /// One matrix of an item, unless that stays unquantized. Only stored codes have an input scale.
    pub(crate) fn matrix(
        &self,
        cpu: &Cpu,
        id: WeightId,
        member: usize,
    ) -> Result<Option<Quantized>> {
        let item = self.item(id);
        match &self.decisions[id] {
            Decision::Keep(_) => Ok(None),
            Decision::CopyCodes => item.packed()[member].read().map(Some),
            Decision::Encode(_) => {
                let packed = self.encode(cpu, id, &item.values(cpu, member)?, None)?;
                Ok(Some(Quantized { packed, input_scale: None }))
            }
        }
    }

    /// The runs of rows in which an unquantized table can be read, if it can be.
    pub(crate) fn slabs(&self, id: WeightId) -> Option<Vec<Range<usize>>> {
        let item = self.item(id);
        let (rows, columns) = item.weight.matrix_shape();
        let is_rowwise = self.encoding(id).is_none_or(|encoding| encoding.is_rowwise(columns));
        let is_table = item.weight.is_table() || item.weight.role == Role::Positions;
        let slabs = (0..rows).step_by(SLAB_ROWS).map(|start| start..rows.min(start + SLAB_ROWS));
        (is_table && is_rowwise && item.dense().is_some()).then(|| slabs.collect())
    }

    /// Finds a table's global scale once, before several threads would each look for it.
    pub(crate) fn prepare(&self, cpu: &Cpu, id: WeightId) -> Result<()> {
        self.group_max(cpu, id).map(drop)
    }

    /// One of a table's [`slabs`](Self::slabs), and its codes unless it stays unquantized.
    pub(crate) fn slab(
        &self,
        cpu: &Cpu,
        id: WeightId,
        rows: Range<usize>,
    ) -> Result<(Values, Option<Packed>)> {
        let tensor = self.item(id).tensor();
        let columns = self.item(id).weight.matrix_shape().1;
        let values = tensor.values(rows.start * columns..rows.end * columns)?;
        let packed = self.encoding(id).map(|_| self.encode(cpu, id, &values, None));
        Ok((values, packed.transpose()?))
    }

    /// Rows of an item that the plan encodes.
    pub(crate) fn encode(
        &self,
        cpu: &Cpu,
        id: WeightId,
        values: &Values,
        steering: Option<Steering>,
    ) -> Result<Packed> {
        let encoding = self.encoding(id).expect("the item is encoded");
        let item = self.item(id);
        let columns = self.item(id).weight.matrix_shape().1;
        let matrix = Matrix::new(values.floats(), values.len() / columns, columns)?;
        let of_head = self.head_feedback.get().filter(|(head, _)| *head == id);
        let steering =
            steering.or(of_head.map(|(_, feedback)| Steering { feedback, across: None }));
        let encoded = encoding.encode_steered(cpu, matrix, self.group_max(cpu, id)?, steering);
        let (packed, outliers) = encoded.map_err(|error| item.tensor().blame(error))?;
        self.count_outliers(outliers);
        Ok(packed)
    }

    /// The largest magnitude under an item's global scale, or zero if each matrix has its own.
    pub(crate) fn group_max(&self, cpu: &Cpu, id: WeightId) -> Result<f32> {
        let weight = &self.item(id).weight;
        let is_shared = |group: &&ScaleGroup| {
            group.members.contains(&id) && (group.members.len() > 1 || weight.is_table())
        };
        let Some(group) = self.groups.get(&*weight.group).filter(is_shared) else { return Ok(0.0) };
        let mut largest = 0f32;
        if group.largest.get().is_none() {
            for tensor in group.members.iter().filter_map(|&member| self.item(member).dense()) {
                largest = largest.max(tensor.scan(cpu, |_| Ok(()))?);
            }
        }
        Ok(*group.largest.get_or_init(|| largest))
    }
}

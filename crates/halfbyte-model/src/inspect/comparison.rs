//! The error of quantized weights against their originals.

use crate::architecture::{Projection, Weight};
use crate::checkpoint::{Inventory, Item};
use crate::observer::summarize;
use crate::{Error, Observer, Result};
use halfbyte::Cpu;
use halfbyte::format::Packed;
use std::collections::{BTreeMap, BTreeSet};

pub(super) struct Original<'a> {
    inventory: &'a Inventory,
    /// By [`Weight::stem`].
    items: BTreeMap<&'a str, &'a Item>,
    /// For each module or stack, the sums of the squared errors and of the squared weights.
    sums: BTreeMap<String, [f64; 2]>,
    unmatched: BTreeSet<String>,
}

impl<'a> Original<'a> {
    pub(super) fn new(inventory: &'a Inventory) -> Self {
        let items = inventory.items.iter().map(|item| (&*item.weight.stem, item)).collect();
        Self { inventory, items, sums: BTreeMap::new(), unmatched: BTreeSet::new() }
    }

    pub(super) fn compare(
        &mut self,
        cpu: &Cpu,
        weight: &Weight,
        member: usize,
        packed: &Packed,
    ) -> Result<()> {
        let Some((item, member, first_row)) = self.find(weight, member) else {
            if weight.expert.is_some() {
                self.unmatched.insert(weight.stem.clone());
                return Ok(());
            }
            let (path, Weight { name, shape, .. }) = (self.inventory.path.display(), weight);
            return Err(Error::Input(format!(
                "{path} has no {shape:?} `{name}`; name the original in --against"
            )));
        };
        let values = item.values(cpu, member)?.floats().to_f32();
        let [missed, total] = self.sums.entry(weight.stem.clone()).or_default();
        for (decoded, &value) in
            packed.decode(cpu).into_iter().zip(&values[first_row * packed.shape().1..])
        {
            *missed += (f64::from(decoded) - f64::from(value)).powi(2);
            *total += f64::from(value).powi(2);
        }
        if total.is_finite() {
            Ok(())
        } else {
            Err(item.tensor().fault("holds NaN or infinite values"))
        }
    }

    /// The item, the member and the first row that a quantized matrix was made from.
    fn find(&self, weight: &Weight, member: usize) -> Option<(&'a Item, usize, usize)> {
        let named = |stem: &str, shape: (usize, usize), member: usize| {
            // Saving may have added the name of the base model.
            let stems = [Some(stem), stem.split_once('.').map(|(_, rest)| rest)];
            let item = *stems.into_iter().flatten().find_map(|stem| self.items.get(stem))?;
            (item.weight.matrix_shape() == shape && member < item.weight.members()).then_some(item)
        };
        let shape @ (rows, columns) = weight.matrix_shape();
        if let Some(item) = named(&weight.stem, shape, member) {
            return Some((item, member, 0));
        }
        let place = weight.expert.as_ref()?;
        let (stack, stack_rows, first_row) = match place.projection {
            Projection::Gate => ("gate_up_proj", 2 * rows, 0),
            Projection::Up => ("gate_up_proj", 2 * rows, rows),
            Projection::Down => ("down_proj", rows, 0),
            Projection::GateUp | Projection::Other => return None,
        };
        let stem = format!("{}.{stack}", place.mixture);
        let index = place.index?;
        Some((named(&stem, (stack_rows, columns), index)?, index, first_row))
    }

    /// Each root-mean-square error, relative to the original's size, in the model's order.
    pub(super) fn finish(self, observer: &dyn Observer) -> Vec<(String, f64)> {
        let remark = |name| (name, "the original stores its experts in another way".into());
        summarize(observer, "not comparing ", self.unmatched.into_iter().map(remark));
        let relative = |[missed, total]: [f64; 2]| {
            if total > 0.0 { (missed / total).sqrt() } else { f64::from(missed > 0.0) }
        };
        let mut errors =
            Vec::from_iter(self.sums.into_iter().map(|(name, sums)| (name, relative(sums))));
        errors.sort_by_cached_key(|(module, _)| in_model_order(module));
        errors
    }
}

/// Sorts `layers.2` before `layers.10`.
fn in_model_order(module: &str) -> Vec<(Option<u64>, String)> {
    module.split('.').map(|part| (part.parse().ok(), part.into())).collect()
}

//! The weights that get a format together, and the formats that each may have.

use crate::architecture::WeightId;
use crate::checkpoint::Inventory;
use crate::plan::{Decision, Plan, Reason, Target, format_bundle};
use crate::{Format, Layout, Recipe, Result};
use halfbyte::format::{BlockSize, GgmlType, Levels, Range};
use std::collections::BTreeMap;

/// A layer or a table, or several that the layout wants alike.
pub(super) struct Unit {
    pub(super) members: Vec<WeightId>,
    pub(super) options: Vec<UnitOption>,
    /// For each of the layout's formats, the option that the unit has in a model of only that.
    pub(super) under: Vec<usize>,
}

pub(super) struct UnitOption {
    pub(super) decision: Decision,
    pub(super) bytes: u64,
}

/// A plan in one of the layout's formats, and the units in which other plans differ from it.
pub(super) fn list<'a>(
    inventory: &'a Inventory,
    recipe: &Recipe,
    layout: Layout,
    model: &str,
) -> Result<(Plan<'a>, Vec<Unit>)> {
    let plan = |uniform: Recipe| {
        let recipe = Recipe { skip: recipe.skip.clone(), ..uniform };
        Plan::new(inventory, &recipe, Target::File(layout), model)
    };
    let with_tables = |mut uniform: Recipe| {
        if !layout.is_linear_only() {
            uniform = uniform.for_tables_too(inventory.items.iter().map(|item| &item.weight));
        }
        uniform.overrides.extend(recipe.overrides.iter().cloned());
        uniform
    };
    let plans = repertoire(layout).into_iter().map(with_tables).map(plan);
    let mut plans = plans.collect::<Result<Vec<_>>>()?;

    let mut bundles = BTreeMap::<_, Vec<_>>::new();
    for (id, item) in inventory.items.iter().enumerate() {
        let bundle = format_bundle(&item.weight, layout);
        bundles.entry(bundle.unwrap_or_else(|| item.weight.name.clone())).or_default().push(id);
    }
    let mut units = Vec::from_iter(bundles.into_values().filter_map(|ids| unit(&plans, ids)));
    units.sort_by_key(|unit| unit.members[0]);
    Ok((plans.swap_remove(0), units))
}

/// Nothing if the members get the same in every plan.
fn unit(plans: &[Plan], members: Vec<WeightId>) -> Option<Unit> {
    let mut options = Vec::<UnitOption>::new();
    let mut under = Vec::new();
    for plan in plans {
        let decision = match &plan.decisions[members[0]] {
            Decision::Keep(Reason::NotAsked) => Decision::Keep(Reason::Affordable),
            decision => decision.clone(),
        };
        let known = options.iter().position(|option| option.decision == decision);
        under.push(known.unwrap_or(options.len()));
        if known.is_none() {
            let bytes = members.iter().map(|&member| plan.bytes(member)).sum();
            options.push(UnitOption { decision, bytes });
        }
    }
    let can_be_encoded =
        options.iter().any(|option| matches!(option.decision, Decision::Encode(_)));
    let is_overridden = plans.iter().all(|plan| {
        plan.format == Format::None || {
            plan.decisions[members[0]] == plans[0].decisions[members[0]]
        }
    });
    (can_be_encoded && !is_overridden).then_some(Unit { members, options, under })
}

/// A recipe for each format that a mix may have in `layout`.
fn repertoire(layout: Layout) -> Vec<Recipe> {
    use GgmlType::{Iq4Nl, Iq4Xs, Q3K, Q4K, Q5_0, Q5_1, Q5K, Q6K};
    let only = |format| Recipe { format: Some(format), ..Recipe::default() };
    let integers = |bits| Format::Blockwise(Levels::Int(bits));
    let symmetric = |bits, size| Recipe {
        block_size: Some(BlockSize::Values(size)),
        range: Some(Range::Absmax),
        ..only(integers(bits))
    };
    if layout.fuses() {
        let marlin = [128, 64, 32].map(|size| symmetric(4, size));
        return [only(Format::Nvfp4)]
            .into_iter()
            .chain(marlin)
            .chain([only(Format::None)])
            .collect();
    }
    let ggml = [Q3K, Iq4Xs, Iq4Nl, Q4K, Q5_0, Q5K, Q5_1, Q6K].map(Format::Ggml);
    let mut recipes = Vec::from_iter([Format::Q8_0].into_iter().chain(ggml).map(only));
    // These fill the gaps for widths that do not divide by 256.
    if layout == Layout::Halfbyte {
        recipes.extend([3, 6, 7].map(|bits| symmetric(bits, 32)));
    }
    recipes
}

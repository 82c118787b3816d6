//! Whether a layout holds what a plan makes, and whether its readers would load that rightly.

use crate::architecture::{Role, Weight};
use crate::plan::{Decision, Plan, Reason, format_bundle, loses_scale, stack_misfit, width_misfit};
use crate::{Error, Layout, Result, Scheme};
use std::collections::BTreeMap;

pub(crate) fn check_scheme(layout: Layout, scheme: Scheme) -> Result<()> {
    if layout.holds(scheme) {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "{} cannot hold these {} codes, but only {}; quantize the original to that, or use \
         --layout halfbyte",
        layout.name(),
        scheme.format().name(),
        layout.repertoire()
    )))
}

pub(super) fn check(plan: &Plan) -> Result<()> {
    let layout = plan.target.layout();
    quantized(plan).try_for_each(|(_, scheme)| check_scheme(layout, scheme))?;
    match misfit(plan) {
        Some(misfit) => Err(Error::Unsupported(format!(
            "{} cannot hold {misfit}; use --layout halfbyte",
            layout.name()
        ))),
        None => Ok(()),
    }
}

/// Whether the plan's layout holds all that the recipe wants.
pub(crate) fn fits(plan: &Plan) -> bool {
    unheld(plan).is_none()
}

/// Why the plan's layout, if it was not asked for, should give way to halfbyte's own.
pub(crate) fn objection(plan: &Plan) -> Option<String> {
    let unheld =
        unheld(plan).map(|what| format!("{} cannot hold {what}", plan.target.layout().name()));
    unheld.or_else(|| misreading(plan))
}

fn unheld(plan: &Plan) -> Option<String> {
    let foreign = quantized(plan).find(|&(_, scheme)| !plan.target.layout().holds(scheme));
    let foreign = foreign.map(|(_, scheme)| format!("{} layers", scheme.format().name()));
    let is_left_out = |decision: &Decision| matches!(decision, Decision::Keep(Reason::Stack(_)));
    let stacks = plan.decisions.iter().any(is_left_out).then(|| "these stacks of experts".into());
    foreign.or_else(|| misfit(plan)).or(stacks)
}

/// What the user should know about an output that was asked for.
pub(super) fn caveat(plan: &Plan) -> Option<String> {
    let has_input_scales =
        plan.quantized().any(|id| plan.header(id, 0).is_some_and(|header| header.has_input_scale));
    if plan.target.layout() == Layout::Dense && has_input_scales {
        return Some(
            "dense weights have no input scales, so the output does not compute in W4A4".into(),
        );
    }
    misreading(plan).map(|fault| format!("{fault}; --layout halfbyte loads there"))
}

/// How transformers would fail on a valid checkpoint.
fn misreading(plan: &Plan) -> Option<String> {
    let layout = plan.target.layout();
    quantized(plan).find_map(|(weight, scheme)| {
        let is_expert = weight.expert.is_some();
        let block = scheme.block_len();
        match layout {
            Layout::CompressedTensors if is_expert && scheme == Scheme::Nvfp4 => Some(
                "transformers 5.27 ignores the global scale of NVFP4 experts in compressed-tensors, \
                 which is for serving engines, and gives wrong output without an error"
                    .into(),
            ),
            Layout::Bitsandbytes if is_expert => {
                Some("transformers 5.27 cannot load experts in the bitsandbytes layout".into())
            }
            Layout::Bitsandbytes if !weight.matrix_shape().1.is_multiple_of(block) => Some(format!(
                "on a CPU, bitsandbytes 0.50 misreads {}, whose width does not divide by {block}",
                weight.stem
            )),
            _ => None,
        }
    })
}

fn quantized<'a>(plan: &'a Plan) -> impl Iterator<Item = (&'a Weight, Scheme)> {
    (0..plan.decisions.len()).filter_map(|id| Some((&plan.item(id).weight, plan.scheme(id)?)))
}

/// The first thing that the layout cannot hold, although it has the formats.
fn misfit(plan: &Plan) -> Option<String> {
    let layout = plan.target.layout();
    if matches!(layout, Layout::Halfbyte | Layout::Dense) {
        return None;
    }
    let mut bundles = BTreeMap::new();
    let of_one_layer = quantized(plan).find_map(|(weight, scheme)| {
        let module = &weight.stem;
        let format = scheme.format().name();
        let (first, first_scheme) = match format_bundle(weight, layout) {
            Some(bundle) => *bundles.entry(bundle).or_insert((module, scheme)),
            None => (module, scheme),
        };
        if layout.is_linear_only() && weight.is_conv1d() {
            Some("Conv1D layers".into())
        } else if layout.is_linear_only() && matches!(weight.role, Role::Embedding { .. }) {
            Some(format!("the quantized table {module}"))
        } else if weight.is_stack() && stack_misfit(weight, plan.target).is_some() {
            Some(format!("the stack of experts {module}"))
        } else if scheme == Scheme::Nvfp4 && loses_scale(weight, layout) {
            Some(format!("{module} in {format}, as llama.cpp has no scale for it"))
        } else if first_scheme != scheme {
            Some(format!(
                "{module} in another format or block size than {first}, which engines join with it"
            ))
        } else {
            match width_misfit(weight, scheme, layout)? {
                Reason::Width { columns, block } => {
                    Some(format!("{module}, whose width {columns} does not divide by {block}"))
                }
                reason => Some(format!("{module}, as {reason}")),
            }
        }
    });
    of_one_layer.or_else(|| input_scale_misfit(plan))
}

/// Readers take all NVFP4 layers for W4A4 if one is.
fn input_scale_misfit(plan: &Plan) -> Option<String> {
    let headers = plan.quantized().filter_map(|id| plan.header(id, 0));
    let headers = Vec::from_iter(headers.filter(|header| header.scheme == Scheme::Nvfp4));
    let is_w4a4 =
        plan.target.layout().fuses() && headers.iter().any(|header| header.has_input_scale);
    let plain = headers.iter().find(|header| is_w4a4 && !header.has_input_scale)?;
    Some(format!("{}, which has no input scale although others do", plain.module))
}

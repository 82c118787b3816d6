//! Quantized stacks of experts. The halfbyte layout stores the stack `a.b` as `a.stacked_b_packed`
//! and so on, each with a first dimension that counts the experts.

use super::{Entry, Tensor, Tensors};
use crate::Result;
use halfbyte::format::Mxfp4;
use std::collections::BTreeSet;

/// transformers would take a name that starts with the parameter's for unquantized experts.
const STACKED: &str = ".stacked_";
/// All experts share it.
const INPUT_SCALE: &str = "input_scale";
const MAX_MEMBERS: usize = 1 << 16;

/// The tensor that holds `entry` of the module `{stem}.0` and of the members after it.
pub(crate) fn stacked_entry(stem: &str, members: usize, entry: Entry) -> Entry {
    let (parent, stack) = stem.rsplit_once('.').unwrap_or(("", stem));
    let leaf = entry.name.rsplit('.').next().unwrap_or_default();
    let suffix = leaf.strip_prefix("weight_").unwrap_or(leaf);
    let shape = if leaf == INPUT_SCALE { vec![] } else { [&[members], &*entry.shape].concat() };
    Entry { name: format!("{parent}{STACKED}{stack}_{suffix}"), shape, ..entry }
}

/// Replaces each stacked tensor with one for each member, such as `a.b.0.weight_packed`.
/// Returns the names of the stacks.
pub(super) fn unstack(tensors: &mut Tensors) -> BTreeSet<String> {
    const SUFFIXES: [&str; 7] =
        [INPUT_SCALE, "packed", "tensor_scale", "scale", "max", "min", "format"];
    let count_of = |tensor: &Tensor| {
        tensor
            .shape
            .first()
            .copied()
            .filter(|count| (1..=tensor.bytes.min(MAX_MEMBERS)).contains(count))
    };
    let (mut stems, mut members, mut replaced) = (BTreeSet::new(), Vec::new(), Vec::new());
    for tensor in tensors.values() {
        let Some((parent, rest)) = tensor.name.split_once(STACKED) else { continue };
        let split =
            |suffix: &&'static str| Some((rest.strip_suffix(suffix)?.strip_suffix('_')?, *suffix));
        let Some((stack, suffix)) = SUFFIXES.iter().find_map(split) else { continue };
        let counted = match suffix {
            INPUT_SCALE => tensors.get(&format!("{parent}{STACKED}{stack}_packed")),
            _ => Some(tensor),
        };
        let Some(count) = counted.and_then(count_of) else { continue };
        members.extend((0..count).map(|index| match suffix {
            INPUT_SCALE => {
                Tensor { name: format!("{parent}.{stack}.{index}.{suffix}"), ..tensor.clone() }
            }
            _ => tensor.member(index, format!("{parent}.{stack}.{index}.weight_{suffix}")),
        }));
        stems.insert(format!("{parent}.{stack}"));
        replaced.push(tensor.name.clone());
    }
    replaced.iter().for_each(|name| drop(tensors.remove(name)));
    tensors.extend(members.into_iter().map(|member| (member.name.clone(), member)));
    stems
}

/// Renames the `_blocks` and `_scales` of a model that was published in MXFP4. Their bytes are
/// those of a stack in the halfbyte layout.
pub(super) fn adopt_mxfp4(tensors: &mut Tensors) -> Result<()> {
    let stems = Vec::from_iter(
        tensors.keys().filter_map(|name| Some(name.strip_suffix("_blocks")?.to_owned())),
    );
    for stem in stems {
        let (parent, stack) = stem.rsplit_once('.').unwrap_or(("", &stem));
        for (theirs, ours) in [("blocks", "packed"), ("scales", "scale")] {
            let Some(mut tensor) = tensors.remove(&format!("{stem}_{theirs}")) else { continue };
            tensor.shape = match (theirs, &tensor.shape[..]) {
                ("blocks", &[experts, rows, blocks, bytes]) if bytes == Mxfp4::BLOCK / 2 => {
                    vec![experts, rows, blocks.saturating_mul(bytes)]
                }
                ("scales", [_, _, _]) => tensor.shape.clone(),
                (_, shape) => {
                    return Err(tensor
                        .fault(format!("has shape {shape:?}, unlike a stack of MXFP4 experts")));
                }
            };
            tensor.name = format!("{parent}{STACKED}{stack}_{ours}");
            tensors.insert(tensor.name.clone(), tensor);
        }
    }
    Ok(())
}

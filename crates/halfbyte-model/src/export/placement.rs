//! Where in a folder's tensors the matrices of a weight go. Layouts differ in whether they stack
//! experts.

use crate::architecture::{Projection, Weight};
use crate::checkpoint::{Entry, MatrixHeader};
use safetensors::Dtype;
use std::ops::Range;

/// Serving engines take one expert at a time, with its gate apart from its up projection.
/// Returns the modules that stand for a matrix, each with its rows.
pub(super) fn unstacked(
    weight: &Weight,
    header: MatrixHeader,
    member: usize,
) -> Vec<(MatrixHeader, Range<usize>)> {
    let (rows, columns) = header.shape;
    let Some(place) = weight.expert.as_ref().filter(|_| weight.is_stack()) else {
        return vec![(header, 0..rows)];
    };
    let [gate, up, down] = place.modules;
    let parts = match place.projection {
        Projection::GateUp => vec![(gate, 0..rows / 2), (up, rows / 2..rows)],
        _ => vec![(down, 0..rows)],
    };
    let module_of = |(leaf, rows): (&str, Range<usize>)| {
        let module = format!("{}.{member}.{leaf}", place.mixture);
        (MatrixHeader { module, shape: (rows.len(), columns), ..header.clone() }, rows)
    };
    parts.into_iter().map(module_of).collect()
}

/// The bf16 tensor that holds a decoded matrix, and the number of matrices before it there.
pub(super) fn decoded(weight: &Weight, member: usize) -> (Entry, usize) {
    let entry = |name, shape| Entry { name, dtype: Dtype::BF16, shape };
    let restacked =
        weight.expert.as_ref().and_then(|place| Some((place, place.index?, place.stack_len?)));
    let Some((place, index, count)) = restacked else {
        return (entry(weight.name.clone(), weight.shape.clone()), member);
    };
    let (rows, columns) = weight.matrix_shape();
    let stack =
        |leaf: &str, rows| entry(format!("{}.{leaf}", place.mixture), vec![count, rows, columns]);
    match place.projection {
        Projection::Down => (stack("down_proj", rows), index),
        projection => {
            (stack("gate_up_proj", 2 * rows), 2 * index + usize::from(projection == Projection::Up))
        }
    }
}

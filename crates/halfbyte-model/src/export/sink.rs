//! What a layout's writer must do.

use crate::Result;
use crate::architecture::WeightId;
use crate::checkpoint::{Quantized, Writer};
use halfbyte::Cpu;

/// Where some quantized rows belong. Only tables come in more than one piece a matrix.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) weight: WeightId,
    pub(super) member: usize,
    pub(super) first_row: usize,
}

/// A file or folder whose headers are written, and whose tensors may come in any order.
pub(super) trait Sink {
    /// Whether the output holds this item. The user has been told of any that it does not.
    fn takes(&self, id: WeightId) -> bool;
    fn put(&mut self, cpu: &Cpu, piece: Piece, rows: &Quantized) -> Result<()>;
    fn put_unquantized(&mut self, cpu: &Cpu, id: WeightId) -> Result<()>;
    fn writer(&self) -> &Writer;
    fn finish(self: Box<Self>) -> Result<()>;
}

//! Stands in for Intel's tile unit where it cannot be used.

use super::Dots;
use super::operand::Block;
use crate::Kernels;
use crate::dense::panels::PANEL_VECTORS;

pub(super) enum Amx {}

impl Amx {
    pub(super) fn start(_: Kernels) -> Option<Self> {
        None
    }

    pub(super) fn fill(&self, _: &Block, _: &[Block; PANEL_VECTORS], _: &mut Dots) {
        match *self {}
    }
}

//! vLLM's Marlin kernels, which run NVFP4 on cards before Blackwell, read a block scale below 2⁻⁶ as
//! zero. They first multiply a layer's scales by the largest power of two that keeps them in range.

use super::Inventory;
use crate::architecture::{Projection, Weight};
use std::collections::BTreeMap;

/// The E4M3 codes of 2⁻⁶ and of 448.
const LEAST_NORMAL: u8 = 8;
const LARGEST: u8 = 126;
/// Doubling a normal scale adds this to its code. It doubles the code of a subnormal one.
const OCTAVE: u8 = 8;

/// The least block scale that Marlin reads in each of a checkpoint's layers.
pub(crate) struct MarlinFloors<'a> {
    /// The code of the largest scale.
    largest: BTreeMap<Kernel<'a>, u8>,
}

/// Equal for the matrices that one kernel multiplies.
type Kernel<'a> = (&'a str, bool);

impl<'a> MarlinFloors<'a> {
    /// Scales that cannot be read are left to whoever reads their matrix.
    pub(crate) fn new(inventory: &'a Inventory) -> Self {
        let mut largest = BTreeMap::new();
        for (weight, matrix) in inventory.packed() {
            let codes = matrix.nvfp4_scales().and_then(|scales| scales.read_all().ok());
            if let Some(code) = codes.and_then(|codes| codes.into_iter().max()) {
                let known = largest.entry(kernel(weight)).or_default();
                *known = code.max(*known);
            }
        }
        Self { largest }
    }

    /// The code of the least scale, if the weight is in NVFP4.
    pub(crate) fn of(&self, weight: &'a Weight) -> Option<u8> {
        let doublings = LARGEST.saturating_sub(*self.largest.get(&kernel(weight))?) / OCTAVE;
        Some(LEAST_NORMAL >> doublings.min(3))
    }
}

fn kernel(weight: &Weight) -> Kernel<'_> {
    match &weight.expert {
        Some(place) => (&place.mixture, place.projection == Projection::Down),
        None => (&weight.group, false),
    }
}

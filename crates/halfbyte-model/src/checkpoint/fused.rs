//! Checks the global scales of layers that serving engines fuse.

use super::Inventory;
use std::collections::BTreeMap;

impl Inventory {
    /// One finding for each group and kind of scale that is not shared.
    pub(crate) fn unequal_fused_scales(&self) -> Vec<String> {
        let (mut firsts, mut findings) = (BTreeMap::new(), BTreeMap::new());
        // Each member of a stack holds its gate and up projection already.
        for (weight, matrix) in self.packed().filter(|(weight, _)| !weight.is_stack()) {
            let Ok(scales) = matrix.global_scales() else { continue };
            let module = &weight.stem;
            let &mut (first, wanted) = firsts.entry(&weight.group).or_insert((module, scales));
            for (what, pair) in ["weight", "input"].into_iter().zip(wanted.into_iter().zip(scales))
            {
                if let (Some(a), Some(b)) = pair
                    && a != b
                {
                    findings.entry((&weight.group, what)).or_insert(format!(
                        "engines fuse {first} with {module}, but their global {what} scales are \
                         {a:e} and {b:e}"
                    ));
                }
            }
        }
        findings.into_values().collect()
    }
}

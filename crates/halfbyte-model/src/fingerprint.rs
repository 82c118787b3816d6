//! What tells one quantization job from another, so that no job goes on from another's work.

use crate::calibration::Sample;
use crate::checkpoint::Inventory;
use crate::{Output, Recipe, Result, Source};
use halfbyte::Cpu;
use ring::digest::{Context, SHA256};

/// Goes up whenever the work files, or the methods that fill them, change.
const WORK_VERSION: u32 = 1;

/// A hash of all that the rounded weights depend on. Paths are no part of it.
pub(crate) fn of_job(
    cpu: &Cpu,
    (source, inventory): (&Source, &Inventory),
    (recipe, sample): (&Recipe, &Sample),
    output: &Output,
) -> Result<Vec<u8>> {
    let mut recipe = recipe.clone();
    recipe.calibration.iter_mut().for_each(|calibration| calibration.file = None);
    let versions = (env!("CARGO_PKG_VERSION"), WORK_VERSION);
    let settings =
        (versions, &source.config.values, recipe, sample, output.asked_layout()?, output.budget);
    let mut hash = Context::new(&SHA256);
    hash.update(format!("{settings:?}").as_bytes());
    for item in &inventory.items {
        let parts = item.packed().iter().flat_map(|matrix| matrix.tensors());
        for tensor in item.dense().into_iter().chain(parts) {
            hash.update(format!("{:?}", (&tensor.name, tensor.dtype, &tensor.shape)).as_bytes());
            tensor.scan(cpu, |bytes| {
                hash.update(bytes);
                Ok(())
            })?;
        }
    }
    Ok(hash.finish().as_ref().into())
}

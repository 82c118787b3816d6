//! Warns of a fine-tune that was merged into decoded weights, which quantizing would erase.

use super::{Inventory, Tensor};
use crate::architecture::{Role, Weight};
use crate::{Observer, Result};
use halfbyte::format::is_near_grid;

const SAMPLE_VALUES: usize = 4096;
const RUN: usize = 16;

impl Inventory {
    pub(crate) fn warn_if_near_grid(&self, observer: &dyn Observer) -> Result<()> {
        let layers = self.dense().filter(|(weight, tensor)| {
            weight.role == Role::Linear && tensor.is_float() && tensor.shape.len() > 1
        });
        for (weight, tensor) in layers {
            if is_near_grid(&sample(weight, tensor)?) {
                observer.notice(&format!(
                    "{} lies on a 4-bit grid with a small change on top, which quantizing will \
                     round away; if that is a fine-tune, quantize the original model with --adapter",
                    weight.name
                ));
                break;
            }
        }
        Ok(())
    }
}

/// Runs of neighbours along the inputs, from the first matrix.
fn sample(weight: &Weight, tensor: &Tensor) -> Result<Vec<f32>> {
    let &[height, width] = tensor.shape.last_chunk().unwrap_or(&[0; 2]);
    if width < RUN || height < RUN {
        return Ok(Vec::new());
    }
    if weight.transposed {
        let mut values = tensor.values(0..RUN * width)?.transposed(width).floats().to_f32();
        values.truncate(SAMPLE_VALUES);
        return Ok(values);
    }
    let rows = SAMPLE_VALUES.div_ceil(width).min(height);
    let values = tensor.values(0..rows * width)?.floats().to_f32();
    let whole_runs = values.chunks(width).flat_map(|row| &row[..width / RUN * RUN]);
    Ok(whole_runs.take(SAMPLE_VALUES).copied().collect())
}

//! Rotary position embedding, by [Su and others](https://arxiv.org/abs/2104.09864).

use super::TASK_VALUES;
use crate::cpu::dispatch;
use crate::error::{check_len, count_rows};
use crate::{Cpu, Error, Result};

/// [`rotate_partial`] on all channels of each head.
pub fn rotate(cpu: &Cpu, heads: &mut [f32], angles: &[f32], head_size: usize) -> Result<()> {
    rotate_partial(cpu, heads, angles, head_size, head_size)
}

/// Turns the first `rotated` channels of each head: channel `i` with channel `i + rotated / 2`.
///
/// `angles` holds, for each token, `rotated / 2` cosines and then as many sines. `heads` has a
/// row per token with any number of heads.
pub fn rotate_partial(
    cpu: &Cpu,
    heads: &mut [f32],
    angles: &[f32],
    head_size: usize,
    rotated: usize,
) -> Result<()> {
    if rotated % 2 == 1 || rotated > head_size {
        return Err(Error::Shape(format!(
            "rotation needs an even number of a head's {head_size} channels, not {rotated}"
        )));
    }
    let tokens = count_rows("the table of angles", angles.len(), rotated)?;
    let head_count = (heads.len() / head_size).checked_div(tokens).unwrap_or(0).max(1);
    let per_token = head_count * head_size;
    check_len("the input", heads.len(), tokens, per_token)?;
    cpu.pool.for_each_chunk(heads, TASK_VALUES.next_multiple_of(per_token), |start, rows| {
        let angles = angles.chunks_exact(rotated).skip(start / per_token);
        dispatch!(cpu.kernels(), |_| {
            for (row, angles) in rows.chunks_exact_mut(per_token).zip(angles) {
                let (cosines, sines) = angles.split_at(rotated / 2);
                for head in row.chunks_exact_mut(head_size) {
                    let (xs, ys) = head.split_at_mut(rotated / 2);
                    for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cosines.iter().zip(sines))
                    {
                        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                    }
                }
            }
        });
    });
    Ok(())
}

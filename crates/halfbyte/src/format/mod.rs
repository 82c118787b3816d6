//! Number formats: how values are encoded, decoded and packed.

pub(crate) mod bits;
pub(crate) mod blockwise;
pub(crate) mod e2m1;
pub(crate) mod e4m3;
pub(crate) mod e8m0;
pub(crate) mod float;
mod float_type;
pub(crate) mod ggml;
mod grid;
pub(crate) mod levels;
pub(crate) mod mxfp4;
pub(crate) mod nvfp4;
mod packed;
pub(crate) mod q8_0;
pub mod serving;

pub use bits::NibbleOrder;
pub use blockwise::Blockwise;
pub use float::{Floats, FloatsMut, Matrix};
pub use float_type::FloatType;
pub use ggml::{Ggml, GgmlType};
#[doc(hidden)]
pub use grid::is_near_grid;
pub use levels::{BlockSize, Blocks, Levels, Range};
pub use mxfp4::Mxfp4;
pub use nvfp4::Nvfp4;
pub use packed::{Packed, PackedView};
pub use q8_0::Q8_0;

use crate::{Error, Result};

/// Values that one task encodes or decodes: enough to hide its cost, few enough to share out.
pub(crate) const TASK_VALUES: usize = 1 << 15;

/// The number of blocks in a row.
pub(crate) fn blocks_per_row(format: &str, columns: usize, block: usize) -> Result<usize> {
    if columns.is_multiple_of(block) {
        return Ok(columns / block);
    }
    Err(Error::Shape(format!("{format} needs a width that divides by {block}, not {columns}")))
}

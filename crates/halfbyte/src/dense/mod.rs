//! Linear algebra on `f32` matrices, with the same bits for any threads and instruction set.

pub(crate) mod cholesky;
pub(crate) mod integer;
pub(crate) mod panels;
pub(crate) mod product;

//! Rounds each layer so that its outputs change least on sample text.

mod driver;
mod experts;
mod file;
mod reservoir;
mod sample;
mod writing;

pub(crate) use driver::calibrate;
pub(crate) use sample::Sample;

//! Rounds each layer so that the model's predictions change least on sample text.

mod activations;
mod driver;
mod experts;
mod file;
mod folds;
mod guide;
mod inputs;
mod journal;
mod openings;
mod reservoir;
mod rounding;
mod sample;
mod study;
mod tap;
mod writing;

pub(crate) use driver::Calibrator;
pub(crate) use sample::Sample;
pub use study::stream_gradient;

//! Rounds each layer so that the model's predictions change least on sample text.

mod activations;
mod channels;
mod driver;
mod experts;
mod file;
mod folds;
mod gradients;
mod guide;
mod inputs;
mod journal;
mod memory;
mod observed;
mod openings;
mod reservoir;
mod rounding;
mod sample;
mod study;
mod tap;
mod writing;

pub(crate) use driver::Calibrator;
pub(crate) use memory::{layer_bytes, rows_per_token};
pub use observed::{Calibrated, Observed};
pub(crate) use sample::Sample;
pub use study::stream_gradient;

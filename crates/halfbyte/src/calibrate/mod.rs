//! Rounding weights so that a layer's outputs change least on sample inputs: GPTQ, by Frantar and
//! others, with each block's scale searched under the error feedback itself.
//!
//! ```
//! use halfbyte::calibrate::{Feedback, Moments};
//! use halfbyte::format::{Matrix, Nvfp4, Packed};
//! use halfbyte::{Cpu, ScaleRule};
//!
//! let cpu = Cpu::from_env(None)?;
//! let wave = |len: usize, step: f32| Vec::from_iter((0..len).map(|i| (i as f32 * step).sin()));
//! let (weights, inputs) = (wave(8 * 32, 0.7), wave(100 * 32, 1.3));
//! let mut moments = Moments::new(32)?;
//! moments.add(&cpu, &inputs)?;
//!
//! let matrix = Matrix::new(&weights[..], 8, 32)?;
//! let plain = Packed::Nvfp4(Nvfp4::encode(&cpu, matrix, ScaleRule::Max)?);
//! let feedback = Feedback::new(&cpu, &moments, Some(Nvfp4::BLOCK))?;
//! let better = feedback.refine(&cpu, matrix, &plain, ScaleRule::Search)?;
//! assert_eq!(better.bytes(), plain.bytes());
//! # Ok::<(), halfbyte::Error>(())
//! ```

mod coupling;
mod feedback;
mod grids;
mod moments;
mod regression;
mod rough;
mod rounding;
mod substitution;

pub use feedback::{Feedback, Shortfall};
pub use moments::Moments;
pub use regression::Regression;
pub use rough::RoughMatrix;

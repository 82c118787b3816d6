//! Four-bit arithmetic on slices: number formats, packed matrix products, attention and optimizers.
//!
//! The crate touches no files and no network. Every operation takes a [`Cpu`], which holds the
//! threads and the instruction set chosen at run time.
//!
//! ```
//! use halfbyte::format::{Matrix, Nvfp4};
//! use halfbyte::linear::{Linear, Scratch};
//! use halfbyte::{Cpu, ScaleRule};
//!
//! let cpu = Cpu::from_env(None)?;
//! let weights = vec![0.75f32; 4 * 32];
//! let encoded = Nvfp4::encode(&cpu, Matrix::new(&weights[..], 4, 32)?, ScaleRule::Search)?;
//! let layer = Linear::from_nvfp4(&cpu, &encoded)?;
//!
//! let mut output = [0.0; 4];
//! layer.forward(&cpu, &[1.0; 32], &mut output, &mut Scratch::default())?;
//! assert!((output[0] - 24.0).abs() < 1e-2);
//! # Ok::<(), halfbyte::Error>(())
//! ```

pub mod calibrate;
mod cpu;
mod dense;
mod error;
pub mod format;
pub mod kv;
pub mod linear;
#[doc(hidden)]
pub mod ops;
pub mod optim;
mod quantize;

pub use cpu::{Cpu, Kernels, Team};
pub use error::{Error, Result};
pub use quantize::{Clip, ScaleRule};

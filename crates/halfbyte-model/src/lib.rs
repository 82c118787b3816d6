//! Whole language models on halfbyte's kernels: find, quantize, run and evaluate them.
//!
//! ```no_run
//! use halfbyte::Cpu;
//! use halfbyte_model::*;
//! use std::{ops::ControlFlow, sync::Arc};
//!
//! let cpu = Cpu::from_env(None)?;
//! let notices = Arc::new(|notice: &str| eprintln!("{notice}"));
//! let source = Source::open("HuggingFaceTB/SmolLM2-135M-Instruct", None, notices)?;
//! let tokenizer = Tokenizer::load(&source)?;
//! let model = Model::load(&cpu, &source, &Recipe::default())?;
//!
//! let config = GenerationConfig::load(&source, &tokenizer)?;
//! let mut generator = Generator::new(Session::new(&cpu, &model)?, &tokenizer, config)?;
//! generator.answer(Prompt::Chat(&[Message::new("user", "Why is the sky blue?")]), |piece| {
//!     print!("{piece}");
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), Error>(())
//! ```

mod calibration;
mod checkpoint;
mod convert;
mod decoder;
mod error;
mod eval;
mod export;
mod generate;
mod hub;
mod inspect;
mod observer;
mod quantize;
mod recipe;
mod settings;
mod source;
mod staging;
mod text;
mod tokenizer;

pub use calibration::Calibration;
pub use checkpoint::{Layout, Part, Scheme};
pub use convert::convert;
pub use decoder::{Model, Session};
pub use error::{Error, Result};
pub use eval::{Quality, Windows, evaluate};
pub use export::Output;
pub use generate::{Answer, Finish, GenerationConfig, Generator, Prompt, Sampling};
pub use inspect::{Group, Inspection, MemoryNeeds, inspect};
pub use observer::Observer;
pub use quantize::{Report, quantize};
pub use recipe::{Encoding, Format, Recipe};
pub use source::Source;
pub use staging::{discard_unfinished, write_whole};
pub use text::{decode_text, read_text};
pub use tokenizer::{Message, Tokenizer};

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

mod architecture;
mod budget;
mod calibration;
mod checkpoint;
mod convert;
mod dataset;
mod decoder;
mod encoding;
mod error;
mod estimate;
mod eval;
mod export;
mod files;
mod fingerprint;
mod format;
mod generate;
mod gguf_file;
mod hub;
mod inspect;
mod judge;
mod layout;
mod listing;
mod load;
mod observer;
mod plan;
mod quantization_config;
mod quantize;
mod recipe;
mod scheme;
mod settings;
mod source;
mod splitters;
mod staging;
mod text;
mod tokenizer;
mod work;

pub use calibration::{Calibrated, Observed, stream_gradient};
pub use convert::convert;
pub use decoder::{Batch, Interrupt, Logits, Model, Session};
pub use encoding::Encoding;
pub use error::{Error, Result};
pub use eval::{Quality, Windows, evaluate};
pub use export::{Budget, Output, Report};
pub use format::Format;
pub use generate::{
    Answer, Continuation, Engine, Event, Finish, GenerationConfig, GenerationOptions, Generator,
    Prompt, Request, Requests, Sampling, Scheduler, Score, Speculation, check_prompt,
    parse_messages, score,
};
pub use inspect::{Group, Inspection, MemoryNeeds, inspect};
pub use layout::Layout;
pub use observer::Observer;
pub use plan::{ModuleKind, Parameter, Verdict, plan_parameters};
pub use quantize::quantize;
pub use recipe::{Calibration, Effort, Recipe};
pub use scheme::{Part, Scheme};
pub use source::Source;
pub use staging::{discard_unfinished, write_whole};
pub use text::{decode_text, read_text};
pub use tokenizer::{Message, Tokenizer};

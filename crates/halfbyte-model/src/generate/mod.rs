//! Text generation.

mod answer;
mod config;
mod costs;
mod drafter;
mod generator;
mod lookup;
mod prompt;
mod reply;
mod requests;
mod sampling;
mod scheduler;
mod score;
mod speculation;
mod step;
mod stop;

pub use answer::{Answer, Finish};
pub(crate) use config::stop_tokens;
pub use config::{GenerationConfig, GenerationOptions};
pub use generator::Generator;
pub use prompt::{Prompt, check_prompt};
pub use requests::{Request, Requests, parse_messages};
pub use sampling::Sampling;
pub(crate) use sampling::{Sampler, likeliest};
pub use scheduler::{Event, Scheduler};
pub use score::{Continuation, Score, score};
pub use speculation::Speculation;

use crate::{Model, Tokenizer};
use halfbyte::Cpu;

/// What all answers share.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Engine<'a> {
    pub cpu: &'a Cpu,
    pub model: &'a Model,
    pub tokenizer: &'a Tokenizer,
    pub speculation: &'a Speculation,
}

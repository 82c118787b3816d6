//! The native decoder. Ctrl-C stops each of its calls.

use crate::weights::{choose, format_names};
use crate::{to_python, with_keywords};
use halfbyte::{Cpu, kv};
use halfbyte_model::{
    Continuation, Error, Event, GenerationConfig, GenerationOptions, Interrupt, Message, Model,
    Prompt, Recipe, Scheduler, Source, Speculation, Tokenizer, parse_messages, score,
};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How often Python is asked for signals. Asking waits for the GIL.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "halfbyte._native")]
pub(crate) struct Engine {
    cpu: Cpu,
    model: Model,
    tokenizer: Tokenizer,
    speculation: Speculation,
    config: GenerationConfig,
    cache: kv::Options,
    /// What was skipped or done differently in loading.
    #[pyo3(get)]
    notices: Vec<String>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Loading {
    model: String,
    revision: Option<String>,
    format: Option<String>,
    kv: (u32, u32),
    speculate: String,
    threads: Option<usize>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Options {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    seed: u64,
    stop: Vec<String>,
    batch_size: usize,
}

/// Plain text, or a conversation in JSON.
#[derive(FromPyObject)]
pub(crate) struct Given {
    text: String,
    is_chat: bool,
}

enum Parsed {
    Text(String),
    Chat(Vec<Message>),
}

impl Parsed {
    fn new(given: Given) -> Result<Self, Error> {
        if !given.is_chat {
            return Ok(Self::Text(given.text));
        }
        parse_messages(serde_json::from_str(&given.text).unwrap_or_default()).map(Self::Chat)
    }

    fn prompt(&self) -> Prompt<'_> {
        match self {
            Self::Text(text) => Prompt::Text(text),
            Self::Chat(messages) => Prompt::Chat(messages),
        }
    }
}

#[pymethods]
impl Engine {
    /// Loads on another thread, which Ctrl-C leaves to finish unheard.
    #[new]
    fn new(py: Python, loading: Loading) -> PyResult<Self> {
        let mut recipe = Recipe::default();
        let format = loading.format.as_ref().map(|name| choose("format", name, &format_names()));
        recipe.format = format.transpose()?;
        let cpu = Cpu::from_env(loading.threads).map_err(to_python)?;
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new()
            .spawn(move || drop(sender.send(Self::load(cpu, &loading, &recipe))))?;
        py.detach(move || {
            loop {
                match receiver.recv_timeout(SIGNAL_INTERVAL) {
                    Ok(result) => return result.map_err(with_keywords),
                    Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())?,
                    Err(error) => {
                        return Err(PyRuntimeError::new_err(format!("loading failed: {error}")));
                    }
                }
            }
        })
    }

    #[getter]
    fn context(&self) -> usize {
        self.model.context()
    }

    /// Checks every prompt before any is answered.
    fn start(this: Bound<Self>, prompts: Vec<Given>, options: Options) -> PyResult<Answers> {
        let Options { max_tokens, temperature, top_k, top_p, min_p, seed, stop, batch_size } =
            options;
        let changes = GenerationOptions {
            max_tokens,
            temperature,
            top_k,
            top_p,
            min_p,
            seed: Some(seed),
            stop: Some(stop),
        };
        let engine = this.get();
        let config = changes.apply(&engine.config).map_err(with_keywords)?;
        let scheduler =
            Scheduler::new(&engine.model, &engine.cache, batch_size).map_err(with_keywords)?;
        let prompts = check_each(this.py(), prompts, |given| {
            let parsed = Parsed::new(given)?;
            parsed.prompt().check(&engine.tokenizer, engine.model.context()).map(|()| parsed)
        })?;
        let signals = Signals::default();
        let scheduler = scheduler.with_interrupt(signals.interrupt());
        Ok(Answers {
            engine: this.unbind(),
            scheduler,
            signals,
            config,
            waiting: prompts.into_iter().enumerate(),
        })
    }

    /// Each continuation's log-probability, its tokens, and whether greedy decoding gives it.
    fn score(&self, py: Python, pairs: Vec<(Given, String)>) -> PyResult<Vec<(f64, usize, bool)>> {
        let continuations = check_each(py, pairs, |(given, text)| {
            Continuation::new(self.parts(), Parsed::new(given)?.prompt(), &text)
        })?;
        let signals = Signals::default();
        let scores =
            py.detach(|| score(self.parts(), &self.cache, &continuations, signals.interrupt()));
        let scores = scores.map_err(|error| signals.explain(error))?;
        Ok(Vec::from_iter(
            scores.iter().map(|score| (score.log_probability, score.tokens, score.is_greedy)),
        ))
    }
}

impl Engine {
    fn load(cpu: Cpu, loading: &Loading, recipe: &Recipe) -> Result<Self, Error> {
        let (sender, notices) = mpsc::channel();
        let observer = Arc::new(move |notice: &str| drop(sender.send(notice.to_owned())));
        let source = Source::open(&loading.model, loading.revision.as_deref(), observer.clone())?;
        let tokenizer = Tokenizer::load(&source)?;
        let config = GenerationConfig::load(&source, &tokenizer)?;
        let speculation = Speculation::named(&loading.speculate, &cpu, &tokenizer, observer)?;
        let model = Model::load(&cpu, &source, recipe)?;
        let cache = kv::Options::new(loading.kv.0, loading.kv.1);
        Ok(Self {
            cpu,
            model,
            tokenizer,
            speculation,
            config,
            cache,
            notices: notices.try_iter().collect(),
        })
    }

    fn parts(&self) -> halfbyte_model::Engine<'_> {
        let Self { cpu, model, tokenizer, speculation, .. } = self;
        halfbyte_model::Engine { cpu, model, tokenizer, speculation }
    }
}

fn check_each<T, U>(
    py: Python,
    prompts: Vec<T>,
    check: impl Fn(T) -> Result<U, Error>,
) -> PyResult<Vec<U>> {
    let checked = prompts.into_iter().enumerate().map(|(index, prompt)| {
        py.check_signals()?;
        check(prompt).map_err(|error| blame(index, &error))
    });
    checked.collect()
}

fn blame(index: usize, error: &Error) -> PyErr {
    PyValueError::new_err(format!("prompt {index}: {}", error.with_keywords()))
}

/// Answers that are being written.
#[pyclass(module = "halfbyte._native")]
pub(crate) struct Answers {
    engine: Py<Engine>,
    scheduler: Scheduler,
    signals: Signals,
    config: GenerationConfig,
    waiting: std::iter::Enumerate<std::vec::IntoIter<Parsed>>,
}

/// A prompt's index, a piece of its answer, and at the end its `finish` and its tokens.
type Piece = (usize, String, Option<(&'static str, usize)>);

#[pymethods]
impl Answers {
    /// None once all have ended.
    fn step(&mut self, py: Python) -> PyResult<Option<Vec<Piece>>> {
        let engine = self.engine.get().parts();
        while self.scheduler.has_room()
            && let Some((index, parsed)) = self.waiting.next()
        {
            let added = self.scheduler.add(engine, index, parsed.prompt(), &self.config);
            added.map_err(|error| blame(index, &error))?;
            // Copies of a prompt are meant to get different samples.
            self.config.sampling.seed = self.config.sampling.seed.wrapping_add(1);
        }
        if self.scheduler.is_idle() {
            return Ok(None);
        }
        let events = py.detach(|| self.scheduler.step(engine));
        let pieces = events.map_err(|error| self.signals.explain(error))?.into_iter().map(
            |event| match event {
                Event::Text(index, text) => Ok((index, text, None)),
                Event::Done(index, Ok(answer)) => {
                    Ok((index, String::new(), Some((answer.finish.name(), answer.tokens.len()))))
                }
                Event::Done(index, Err(error)) => Err(blame(index, &error)),
            },
        );
        pieces.collect::<PyResult<_>>().map(Some)
    }
}

/// Runs Python's signal handlers from within a pass, and keeps what they raise.
#[derive(Default)]
struct Signals(Arc<Mutex<Option<PyErr>>>);

impl Signals {
    fn interrupt(&self) -> Interrupt {
        let raised = self.0.clone();
        let last_asked = Mutex::new(Instant::now());
        Arc::new(move || {
            let (Ok(mut raised), Ok(mut last_asked)) = (raised.lock(), last_asked.lock()) else {
                return true;
            };
            if last_asked.elapsed() >= SIGNAL_INTERVAL {
                *raised = Python::attach(|py| py.check_signals()).err();
                *last_asked = Instant::now();
            }
            raised.is_some()
        })
    }

    fn explain(&self, error: Error) -> PyErr {
        let raised = self.0.lock().ok().and_then(|mut raised| raised.take());
        raised.unwrap_or_else(|| with_keywords(error))
    }
}

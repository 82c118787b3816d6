//! Chat templates: where a model keeps its own, and how it is rendered within limits.

use super::jinja::{self, TEMPLATE_NAME};
use crate::settings::Settings;
use crate::{Error, Result, Source, read_text};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::{Map, Value, json};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// A unit of fuel is one instruction, or 64 bytes of text. Real templates spend a few thousand.
const BASE_FUEL: usize = 1_000_000;
/// Waiting is counted in ticks, so that a suspended process does not run out of time.
const TICK: Duration = Duration::from_millis(10);
const FUEL_PER_TICK: usize = 16_000;
/// Dropping nested lists recurses, and the fuel pays for half a million levels.
const STACK_BYTES: usize = 128 << 20;

/// One turn of a conversation.
///
/// ```no_run
/// # use halfbyte_model::Message;
/// # let source = halfbyte_model::Source::open("my-model", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let tokenizer = halfbyte_model::Tokenizer::load(&source)?;
/// let chat = [Message::new("system", "Be brief."), Message::new("user", "Hello")];
/// let tokens = tokenizer.encode_chat(&chat)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Message {
    role: String,
    content: String,
    /// Such as `tool_calls`.
    #[serde(flatten)]
    details: Map<String, Value>,
}

impl Message {
    /// A turn whose `role` is `system`, `user` or `assistant`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), details: Map::new() }
    }

    pub(crate) fn with_details(self, details: Map<String, Value>) -> Self {
        Self { details, ..self }
    }

    pub(crate) fn content(&self) -> &str {
        &self.content
    }
}

pub(crate) struct Template {
    pub(super) text: String,
    path: PathBuf,
    /// A template that does not compile is a fault only for those who need it.
    compiled: std::result::Result<Environment<'static>, String>,
    /// What the template sees unless the caller says otherwise.
    defaults: Map<String, Value>,
}

pub(crate) enum TemplateFailure {
    /// The template raised an error on this conversation.
    Refused(String),
    Invalid(String),
    Endless,
}

impl Template {
    pub(super) fn stop_clock(&mut self) {
        self.compiled.iter_mut().for_each(super::jinja::stop_clock);
    }

    /// `special` holds `bos_token` and its like.
    pub(super) fn find(
        source: &Source,
        config: &Settings,
        special: &Map<String, Value>,
    ) -> Result<Option<Self>> {
        let found = if let Some(path) = source.file("chat_template.jinja")? {
            Some((read_text(&path)?, path))
        } else if config.raw("chat_template").is_some() {
            from_config(config)?
        } else {
            // Some vision models give only their processor a template.
            from_config(&source.settings("chat_template.json")?.unwrap_or_default())?
        };
        let Some((text, path)) = found else { return Ok(None) };
        let mut defaults = special.clone();
        defaults.insert("add_generation_prompt".into(), json!(false));
        defaults.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        let compiled = jinja::compile(&text).map_err(|error| describe(&error));
        Ok(Some(Self { text, path, compiled, defaults }))
    }

    /// `variables` is an object with `messages`, and with any other variable of the template's.
    pub(crate) fn render(&self, variables: Value) -> Rendered {
        let mut jinja = self.compiled.clone().map_err(TemplateFailure::Invalid)?;
        let fuel = fuel_for(&variables);
        jinja.set_fuel(Some(fuel as u64));
        let mut context = self.defaults.clone();
        if let Value::Object(variables) = variables {
            context.extend(variables);
        }
        let messages = context.get_mut("messages").and_then(Value::as_array_mut);
        messages.into_iter().flatten().for_each(alias_reasoning);
        watched(fuel / FUEL_PER_TICK, move || {
            let template = jinja.get_template(TEMPLATE_NAME);
            let rendered = template.and_then(|template| template.render(Serde(&context)));
            rendered.map_err(|error| match is_out_of_fuel(&error) {
                true => TemplateFailure::Endless,
                false => TemplateFailure::Refused(describe(&error)),
            })
        })
    }

    /// Whether `name` is a word of the template. If not, a variable of that name has no effect.
    pub(super) fn mentions(&self, name: &str) -> bool {
        self.text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
    }

    /// `alternative` is a way to do without the template.
    pub(crate) fn blame(&self, failure: &TemplateFailure, alternative: &str) -> Error {
        let problem = match failure {
            TemplateFailure::Refused(why) => format!("fails ({why}); change the prompt"),
            TemplateFailure::Invalid(why) => format!("is not valid Jinja ({why}); correct it"),
            TemplateFailure::Endless => "runs or grows without end; correct it".into(),
        };
        Error::malformed(&self.path, format!("the chat template {problem}, or {alternative}"))
    }
}

type Rendered = std::result::Result<String, TemplateFailure>;

/// Renders on a thread that is abandoned after `ticks`. Fuel alone does not end every template:
/// minijinja joins lists lazily and for free, and later copies the result in one step.
fn watched(ticks: usize, render: impl FnOnce() -> Rendered + Send + 'static) -> Rendered {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    let started = thread.spawn(move || drop(sender.send(render())));
    started.map_err(|error| TemplateFailure::Refused(error.to_string()))?;
    for _ in 0..ticks {
        match receiver.recv_timeout(TICK) {
            Ok(rendered) => return rendered,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    Err(TemplateFailure::Endless)
}

/// Templates differ in the key under which they expect a turn's reasoning.
fn alias_reasoning(message: &mut Value) {
    let keys = ["reasoning_content", "thinking", "reasoning"];
    let reasoning = keys.iter().map(|key| &message[key]).find(|value| !value.is_null()).cloned();
    if let Some((message, reasoning)) = message.as_object_mut().zip(reasoning) {
        message.entry("thinking").or_insert(reasoning.clone());
        message.insert("reasoning_content".into(), reasoning);
    }
}

fn from_config(config: &Settings) -> Result<Option<(String, PathBuf)>> {
    let text = match config.raw("chat_template") {
        None => return Ok(None),
        Some(Value::Array(named)) => named
            .iter()
            .find(|entry| entry["name"] == "default")
            .and_then(|entry| entry["template"].as_str()),
        Some(Value::Object(named)) => named.get("default").and_then(Value::as_str),
        Some(text) => text.as_str(),
    };
    let text = text.ok_or_else(|| config.invalid("chat_template", "it has no default template"))?;
    Ok(Some((text.into(), config.path.clone())))
}

/// For each message, some templates copy the whole conversation or look at every other message.
fn fuel_for(variables: &Value) -> usize {
    let messages = variables["messages"].as_array().map_or(0, Vec::len);
    let per_message = 32 * messages + variables.to_string().len() / 8;
    BASE_FUEL.saturating_add(per_message.saturating_mul(messages + 8))
}

fn is_out_of_fuel(error: &minijinja::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    error.kind() == ErrorKind::OutOfFuel || cause.is_some_and(is_out_of_fuel)
}

fn describe(error: &minijinja::Error) -> String {
    error.detail().map_or(error.kind().to_string(), |detail| format!("{detail:.300}"))
}

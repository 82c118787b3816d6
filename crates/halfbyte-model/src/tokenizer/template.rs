//! Chat templates, rendered with the settings and helpers that transformers gives Jinja.

use crate::settings::Settings;
use crate::{Error, Result, Source, read_text};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};
use serde_json::{Map, Value, json};
use std::fmt::Write;
use std::path::PathBuf;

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
}

impl Message {
    /// A turn whose `role` is `system`, `user` or `assistant`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.content.trim().is_empty()
    }
}

pub(super) struct Template {
    pub(super) text: String,
    path: PathBuf,
}

impl Template {
    pub(super) fn find(source: &Source, config: &Settings) -> Result<Option<Self>> {
        if let Some(path) = source.file("chat_template.jinja")? {
            return Ok(Some(Self { text: read_text(&path)?, path }));
        }
        if config.raw("chat_template").is_some() {
            return Self::from_config(config);
        }
        // Some vision models give only their processor a template.
        source.settings("chat_template.json")?.map_or(Ok(None), |file| Self::from_config(&file))
    }

    fn from_config(config: &Settings) -> Result<Option<Self>> {
        let text = match config.raw("chat_template") {
            None => return Ok(None),
            Some(Value::Array(named)) => named
                .iter()
                .find(|entry| entry["name"] == "default")
                .and_then(|entry| entry["template"].as_str()),
            Some(text) => text.as_str(),
        };
        let text =
            text.ok_or_else(|| config.invalid("chat_template", "it has no default template"))?;
        Ok(Some(Self { text: text.into(), path: config.path.clone() }))
    }

    pub(super) fn render(
        &self,
        messages: &[Message],
        special: &Map<String, Value>,
        prompts: bool,
    ) -> Result<String> {
        let mut context = json!({
            "messages": messages,
            "add_generation_prompt": prompts,
            "tools": null,
            "documents": null,
        });
        for (name, token) in special {
            context[name] = token.clone();
        }
        render(&self.text, &context).map_err(|error| {
            let why = error.detail().map_or(error.kind().to_string(), str::to_owned);
            let problem =
                format!("the chat template fails ({why}); change the prompt, or use --raw");
            Error::malformed(&self.path, problem)
        })
    }
}

fn render(template: &str, context: &Value) -> std::result::Result<String, minijinja::Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    jinja.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(format)).map(|()| text).map_err(failure)
    });
    jinja.add_filter("tojson", to_json);
    // minijinja iterates over none. Python does not, and templates test `tools` that way.
    jinja.add_test("iterable", |value: minijinja::Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    jinja.render_str(&without_generation_tags(template), Serde(context))
}

fn failure(why: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, why.to_string())
}

/// `{% generation %}` only marks text for training. A condition that always holds keeps the tag's
/// effect on whitespace.
fn without_generation_tags(template: &str) -> String {
    let pieces = template.split("{%").map(|piece| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+', ' ']) {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.into(),
        }
    });
    pieces.collect::<Vec<_>>().join("{%")
}

/// Python's `json.dumps`: spaces after separators, and no escapes for HTML.
fn to_json(
    value: minijinja::Value,
    options: Kwargs,
) -> std::result::Result<String, minijinja::Error> {
    let indent: Option<usize> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("tojson does not implement ensure_ascii"));
    }
    options.assert_all_used()?;
    let (mut bytes, spaces) = (Vec::new(), vec![b' '; indent.unwrap_or(0).min(64)]);
    let mut serializer =
        Serializer::with_formatter(&mut bytes, PrettyFormatter::with_indent(&spaces));
    value.serialize(&mut serializer).map_err(failure)?;
    let text = String::from_utf8(bytes).map_err(failure)?;
    // Strings hold no raw line breaks, so these are all the formatter's.
    Ok(if indent.is_some() { text } else { text.replace(",\n", ", ").replace('\n', "") })
}

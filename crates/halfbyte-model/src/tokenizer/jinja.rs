//! Jinja with the settings and helpers that transformers gives it.

use super::python_json::to_json;
use chrono::{DateTime, Local, TimeZone};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, State, Value};
use std::fmt::{Display, Write};

pub(super) const TEMPLATE_NAME: &str = "chat";

/// An environment that holds `template` as [`TEMPLATE_NAME`].
pub(super) fn compile(template: &str) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_debug(false);
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    jinja.add_function("strftime_now", |format: &str| strftime(Local::now(), format));
    jinja.add_filter("tojson", to_json);
    jinja.add_filter("indent", indent);
    // minijinja iterates over none. Python does not, and templates test `tools` that way.
    jinja.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    // Jinja reads every kind of line end as LF.
    let template = template.replace("\r\n", "\n").replace('\r', "\n");
    jinja.add_template_owned(TEMPLATE_NAME, without_generation_tags(&template))?;
    Ok(jinja)
}

/// Makes it always the first of January 2026.
pub(super) fn stop_clock(jinja: &mut Environment) {
    let time = DateTime::from_timestamp(1_767_225_600, 0).unwrap_or_default();
    jinja.add_function("strftime_now", move |format: &str| strftime(time, format));
}

fn strftime<Z: TimeZone<Offset: Display>>(
    time: DateTime<Z>,
    format: &str,
) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", time.format(format)).map(|()| text).map_err(failure)
}

/// Jinja's filter, which unlike minijinja's keeps a final line end.
fn indent(
    state: &State,
    text: &str,
    width: Option<Value>,
    first: Option<Value>,
    named: Kwargs,
) -> Result<String, Error> {
    let argument = |positional: Option<Value>, name| {
        Ok::<_, Error>(positional.or(named.get(name)?).unwrap_or_default())
    };
    let margin = match argument(width, "width")? {
        width if width.is_undefined() => " ".repeat(4),
        width if width.is_number() => " ".repeat(u8::try_from(width)?.into()),
        text => text.to_string(),
    };
    let (indents_first, indents_blank) = (argument(first, "first")?, argument(None, "blank")?);
    let mut lines = Vec::new();
    for (index, line) in text.split('\n').enumerate() {
        state.consume_fuel(1 + margin.len() as u64 / 64)?;
        let is_indented = match index {
            0 => indents_first.is_true(),
            _ => !line.is_empty() || indents_blank.is_true(),
        };
        lines.push(if is_indented { format!("{margin}{line}") } else { line.into() });
    }
    Ok(lines.join("\n"))
}

fn failure(why: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.to_string())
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

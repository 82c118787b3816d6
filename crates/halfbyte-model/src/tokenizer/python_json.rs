//! The `tojson` filter, which in transformers is Python's `json.dumps`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use std::fmt::Write;

const MAX_DEPTH: usize = 128;
/// What minijinja's own serializer charges.
const BYTES_PER_FUEL: usize = 4;

pub(super) fn to_json(
    state: &State,
    value: &Value,
    ensure_ascii: Option<&Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?).is_some_and(Value::is_true);
    let indent = match options.get::<Option<&Value>>("indent")? {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => Some(" ".repeat(u8::try_from(width.clone())?.into())),
        None => None,
    };
    let (comma, colon) = match options.get::<Option<&Value>>("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None if indent.is_some() => (",".into(), ": ".into()),
        None => (", ".into(), ": ".into()),
    };
    let sort_keys = options.get::<Option<&Value>>("sort_keys")?.is_some_and(Value::is_true);
    options.assert_all_used()?;
    let text = String::new();
    let mut dumper = Dumper { state, ensure_ascii, sort_keys, indent, comma, colon, text };
    dumper.value(value, 0)?;
    Ok(dumper.text)
}

struct Dumper<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    text: String,
}

impl Dumper<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => self.push("null"),
            ValueKind::Bool => self.push(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => self.push(&value.to_string()),
            ValueKind::Number => self.push(&float_repr(value.clone().try_into()?)),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map if depth < MAX_DEPTH => {
                self.container(value, depth)
            }
            kind => {
                let why = format!("tojson cannot write this {kind} value");
                Err(Error::new(ErrorKind::InvalidOperation, why))
            }
        }
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter()?);
        if is_map && self.sort_keys {
            let mut keys = Vec::from_iter(items);
            keys.sort();
            items = Box::new(keys.into_iter());
        }
        self.push(if is_map { "{" } else { "[" })?;
        let mut is_empty = true;
        for item in items {
            if !is_empty {
                self.push(&self.comma.clone())?;
            }
            is_empty = false;
            self.new_line(depth + 1)?;
            if is_map {
                self.string(&item.to_string())?;
                self.push(&self.colon.clone())?;
                self.value(&value.get_item(&item)?, depth + 1)?;
            } else {
                self.value(&item, depth + 1)?;
            }
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.push(if is_map { "}" } else { "]" })
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent.clone() else { return Ok(()) };
        self.push("\n")?;
        (0..depth).try_for_each(|_| self.push(&indent))
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel((text.len() / BYTES_PER_FUEL) as u64 + 1)?;
        for character in serde_json::Value::from(text).to_string().chars() {
            if !self.ensure_ascii || character <= '~' {
                self.text.push(character);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                write!(self.text, "\\u{unit:04x}")?;
            }
        }
        Ok(())
    }

    /// A list that holds itself twice, many times over, is small until it is written.
    fn push(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel((text.len() / BYTES_PER_FUEL) as u64 + 1)?;
        self.text.push_str(text);
        Ok(())
    }
}

/// Rust's debug form has Python's digits and switches to an exponent where Python does.
fn float_repr(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

//! JSON objects whose faults are reported by file and key.

use crate::{Error, Result, read_text};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::fmt::Display;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone, Default)]
pub(crate) struct Settings {
    pub(crate) path: PathBuf,
    /// The keys that lead to this object, each followed by a dot.
    prefix: String,
    pub(crate) values: Map<String, Value>,
}

impl Settings {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let values =
            serde_json::from_str(&tag_special_floats(&read_text(path)?)).map_err(|error| {
                Error::malformed(
                    path,
                    format!("not a valid JSON object ({error}); correct the file"),
                )
            })?;
        Ok(Self { path: path.into(), prefix: String::new(), values })
    }

    /// No keys, for faults that are reported against `path`.
    pub(crate) fn empty(path: &Path) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    /// The keys that start with `name` and a dot, without those.
    pub(crate) fn under(&self, name: &str) -> Self {
        let start = format!("{name}.");
        let inner = |(key, value): (&String, &Value)| {
            Some((key.strip_prefix(&start)?.into(), value.clone()))
        };
        let values = self.values.iter().filter_map(inner).collect();
        Self { path: self.path.clone(), prefix: format!("{}{start}", self.prefix), values }
    }

    /// The value of `key`, unless it is absent or null.
    pub(crate) fn raw(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parse = |value| T::deserialize(value).map_err(|error| self.invalid(key, error));
        self.raw(key).map(parse).transpose()
    }

    pub(crate) fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| {
            Error::malformed(&self.path, format!("`{}{key}` is missing; add it", self.prefix))
        })
    }

    /// A number above zero, which is required unless it has a default.
    pub(crate) fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        match self.get_or_require(key, default)? {
            value if value > 0.0 && value.is_finite() => Ok(value),
            _ => Err(self.invalid(key, "it must be finite and above zero")),
        }
    }

    /// A count from 1 to `limit`, which is required unless it has a default.
    pub(crate) fn count(&self, key: &str, default: Option<usize>, limit: usize) -> Result<usize> {
        match self.get_or_require(key, default)? {
            value if (1..=limit).contains(&value) => Ok(value),
            _ => Err(self.invalid(key, format!("it must be from 1 to {limit}"))),
        }
    }

    /// A switch that is off unless it is set.
    pub(crate) fn flag(&self, key: &str) -> Result<bool> {
        self.get(key).map(Option::unwrap_or_default)
    }

    /// Sets each key of `defaults` that is absent. A null stays, since it switches a setting off.
    pub(crate) fn fill(&mut self, defaults: &Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.values.entry(key).or_insert_with(|| value.clone());
        }
    }

    fn get_or_require<T: DeserializeOwned>(&self, key: &str, default: Option<T>) -> Result<T> {
        self.get(key)?.or(default).map_or_else(|| self.require(key), Ok)
    }

    pub(crate) fn section(&self, key: &str) -> Result<Option<Self>> {
        let path = self.path.clone();
        let prefix = format!("{}{key}.", self.prefix);
        Ok(self.get(key)?.map(|values| Self { path, prefix, values }))
    }

    /// Refuses `key` unless it is absent, null, empty or one of `allowed`.
    pub(crate) fn allow_only(&self, key: &str, allowed: &[Value]) -> Result<()> {
        let Some(value) = self.raw(key) else { return Ok(()) };
        let empty = value.as_object().is_some_and(Map::is_empty)
            || value.as_array().is_some_and(Vec::is_empty);
        let same =
            |other: &Value| other == value || other.is_number() && other.as_f64() == value.as_f64();
        if empty || allowed.iter().any(same) {
            return Ok(());
        }
        let allowed: Vec<_> = allowed.iter().map(Value::to_string).collect();
        let allowed = if allowed.is_empty() { "null".into() } else { allowed.join(", ") };
        Err(self.unsupported(key, format!("halfbyte implements only {allowed}")))
    }

    pub(crate) fn unsupported(&self, key: &str, remedy: impl Display) -> Error {
        let path = self.path.display();
        let setting = self.quote(key);
        Error::Unsupported(format!("{path}: {setting}, but {remedy}"))
    }

    pub(crate) fn invalid(&self, key: &str, why: impl Display) -> Error {
        Error::malformed(&self.path, format!("{} ({why}); correct it", self.quote(key)))
    }

    fn quote(&self, key: &str) -> String {
        let mut value = self.raw(key).map_or("unset".into(), Value::to_string);
        if let Some((cut, _)) = value.char_indices().nth(60) {
            value.replace_range(cut.., "…");
        }
        format!("`{}{key}` is {value}", self.prefix)
    }
}

/// Python writes `Infinity` and `NaN` bare, which is not JSON. transformers 5 reads this form too.
fn tag_special_floats(text: &str) -> String {
    let mut tagged = String::new();
    let mut rest = text;
    let mut in_string = false;
    while let Some(character) = rest.chars().next() {
        let special =
            ["Infinity", "-Infinity", "NaN"].into_iter().find(|word| rest.starts_with(word));
        if let Some(word) = special.filter(|_| !in_string) {
            tagged.push_str(&format!(r#"{{"__float__":"{word}"}}"#));
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= character == '"';
        let is_escape = rest.starts_with("\\\"") || rest.starts_with("\\\\");
        let (taken, left) = rest.split_at(if is_escape { 2 } else { character.len_utf8() });
        tagged.push_str(taken);
        rest = left;
    }
    tagged
}

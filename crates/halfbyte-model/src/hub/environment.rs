//! The environment variables that `huggingface_hub` reads, with its order and defaults.

use fancy_regex::{Captures, Regex};
use std::path::PathBuf;
use std::time::Duration;

pub(super) const HUB: &str = "https://huggingface.co";
pub(super) const NO_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

pub(super) fn endpoint() -> String {
    text("HF_ENDPOINT").as_deref().unwrap_or(HUB).trim_end_matches('/').into()
}

pub(super) fn cache() -> Option<PathBuf> {
    let named = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    named.or_else(|| Some(home()?.join("hub")))
}

/// The variable that forbids the network, if one does.
pub(super) fn offline_switch() -> Option<&'static str> {
    let names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
    names.into_iter().find(|name| text(name).is_some()).filter(|name| is_on(name))
}

pub(super) fn token() -> Option<String> {
    if is_on(NO_TOKEN) {
        return None;
    }
    let clean = |token: String| Some(token.trim().to_owned()).filter(|token| !token.is_empty());
    let saved = || {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        clean(crate::read_text(&file).ok()?)
    };
    text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).and_then(clean).or_else(saved)
}

/// A whole number of seconds, or else a minute.
pub(super) fn timeout(name: &str) -> Duration {
    let seconds = text(name).and_then(|seconds| seconds.trim().parse::<u32>().ok());
    Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(60).into())
}

pub(super) fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn home() -> Option<PathBuf> {
    let caches = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches?.join("huggingface")))
}

fn text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// With a leading `~` and any `$NAME` expanded, so that both clients find the same folder.
fn path(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    let path = PathBuf::from(value.into_string().map_or_else(|raw| raw, |v| expand(&v).into()));
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

fn expand(path: &str) -> String {
    if !path.contains('$') {
        return path.into();
    }
    let variable = Regex::new(r"\$([A-Za-z0-9_]+|\{[^}]*\})").expect("the pattern is valid");
    let value = |found: &Captures| {
        text(found[1].trim_matches(['{', '}'])).unwrap_or_else(|| found[0].to_owned())
    };
    variable.replace_all(path, value).into_owned()
}

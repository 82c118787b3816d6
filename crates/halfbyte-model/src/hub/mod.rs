//! Models on the Hugging Face hub, kept in the cache that Python's `huggingface_hub` uses.

mod cache;
mod client;

use crate::files::{CONFIG, stays_inside};
use crate::{Error, Observer, Result};
use cache::Cache;
use client::{Client, Failure};
use std::path::{Path, PathBuf};

/// One commit of a hub model.
pub(crate) struct Repository {
    cache: Cache,
    commit: String,
    snapshot: PathBuf,
    /// Absent when only the cache is used.
    client: Option<Client>,
}

impl Repository {
    pub(crate) fn open(id: &str, revision: Option<&str>, observer: &dyn Observer) -> Result<Self> {
        if !is_model_id(id) {
            return Err(Error::Unavailable(format!(
                "{id:?} does not exist and is not a hub id; check the path"
            )));
        }
        let revision = revision.unwrap_or("main");
        if !stays_inside(revision) {
            return Err(Error::Input(format!("--revision {revision:?} is not a branch or commit")));
        }
        let cache = Cache::new(id)?;
        let cached = cache.commit(revision).filter(|c| cache.snapshot(c).join(CONFIG).exists());
        let (commit, client) = if is_offline() {
            let commit = cached.ok_or_else(|| {
                Error::Unavailable(format!(
                    "{id} is neither a folder nor in the hub cache; unset HF_HUB_OFFLINE to download it"
                ))
            })?;
            (commit, None)
        } else {
            let client = Client::new(id);
            match (client.commit(revision), cached) {
                (Ok(commit), _) => {
                    // A read-only cache that holds the files is still usable.
                    if let Err(error) = cache.set_commit(revision, &commit) {
                        observer.notice(&error.to_string());
                    }
                    (commit, Some(client))
                }
                (Err(Failure::Transient(why) | Failure::Refused(why)), Some(commit)) => {
                    observer.notice(&format!("using the cached copy of {id}: {why}"));
                    (commit, None)
                }
                (Err(failure), _) => return Err(failure.into_error(id)),
            }
        };
        Ok(Self { snapshot: cache.snapshot(&commit), cache, commit, client })
    }

    pub(crate) fn is_online(&self) -> bool {
        self.client.is_some()
    }

    pub(crate) fn snapshot(&self) -> &Path {
        &self.snapshot
    }

    pub(crate) fn file(&self, name: &str, observer: &dyn Observer) -> Result<Option<PathBuf>> {
        let (path, commit) = (self.snapshot.join(name), &self.commit);
        if path.exists() {
            return Ok(Some(path));
        }
        let Some(client) = &self.client else { return Ok(None) };
        if self.cache.is_known_absent(commit, name) {
            return Ok(None);
        }
        let Some(remote) = client.describe(commit, name)? else {
            self.cache.mark_absent(commit, name);
            return Ok(None);
        };
        self.cache.store(commit, name, remote.etag.as_deref(), |target| {
            client.download(&remote, target, observer)
        })?;
        Ok(Some(path))
    }
}

fn is_model_id(id: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name) && !id.ends_with(".safetensors")
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A path from the environment, with a leading `~` expanded as Python's client does.
fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

fn home() -> Option<PathBuf> {
    let caches =
        path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches?.join("huggingface")))
}

//! Models on the Hugging Face hub, kept in the cache that Python's `huggingface_hub` uses.

mod cache;
mod client;
mod download;
mod environment;
mod headers;
mod http;
mod lock;
mod retry;
mod tree;

use crate::files::{holds_tensors, stays_inside};
use crate::{Error, Observer, Result};
use cache::Cache;
use client::{Client, Lookup, RemoteFile};
use retry::{Backoff, Failure};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tree::Tree;

/// One commit of a hub model.
pub(crate) struct Repository {
    id: String,
    revision: String,
    cache: Cache,
    commit: String,
    snapshot: PathBuf,
    tree: OnceLock<Tree>,
    /// Absent when the hub is not to be asked at all.
    client: Option<Client>,
    /// The hub was busy. Until it answers, it is asked only for what no model can do without.
    is_busy: AtomicBool,
}

impl Repository {
    /// `anchor` is a file that the model must have.
    pub(crate) fn open(
        id: &str,
        anchor: &str,
        revision: Option<&str>,
        observer: &dyn Observer,
    ) -> Result<Self> {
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
        let cached = cache.commit(revision).filter(|commit| cache.snapshot(commit).is_dir());
        let usable = cached.clone().filter(|commit| cache.snapshot(commit).join(anchor).is_file());
        let Resolved { commit, client, is_busy } = resolve(id, anchor, revision, usable, observer)?;
        let repository = Self {
            id: id.into(),
            revision: revision.into(),
            snapshot: cache.snapshot(&commit),
            tree: cache.tree(&commit).map(OnceLock::from).unwrap_or_default(),
            cache,
            commit,
            client,
            is_busy: is_busy.into(),
        };
        // A first reference displaces nothing, but it must lead to a snapshot.
        if cached.is_none() && repository.file(anchor, observer)?.is_some() {
            // A read-only cache that holds the files is still usable.
            if let Err(error) = repository.cache.set_commit(revision, &repository.commit) {
                observer.notice(&error.to_string());
            }
        }
        Ok(repository)
    }

    pub(crate) fn snapshot(&self) -> &Path {
        &self.snapshot
    }

    /// The path of a file, unless the commit lacks it or it [is not cached](Self::is_uncached).
    pub(crate) fn file(&self, name: &str, observer: &dyn Observer) -> Result<Option<PathBuf>> {
        let path = self.snapshot.join(name);
        if let Some((client, remote)) = self.look_up(name, observer)? {
            self.download(client, &remote, observer)?;
        }
        Ok(path.is_file().then_some(path))
    }

    /// Whether the hub may have a file that cannot be had without it.
    pub(crate) fn is_uncached(&self, name: &str) -> bool {
        self.client_for(name).is_none() && self.needs_hub(name)
    }

    /// The size of each of the commit's files, or why they cannot be listed.
    pub(crate) fn list(
        &self,
        observer: &dyn Observer,
    ) -> std::result::Result<BTreeMap<String, u64>, String> {
        let tree = match (self.tree.get(), self.ready_client()) {
            (Some(tree), _) => tree,
            (None, None) => return Err("the cache has no list of them".into()),
            (None, Some(client)) => {
                let tree = client.tree(&self.commit, observer).map_err(|why| why.reason())?;
                self.cache.set_tree(&self.commit, &tree);
                self.tree.get_or_init(|| tree)
            }
        };
        Ok(tree.files.iter().map(|(name, file)| (name.clone(), file.size)).collect())
    }

    /// Makes the revision stand for this commit when offline. The weights must be in the cache.
    ///
    /// The files that were used at the earlier commit come along first, so that no client loses one.
    pub(crate) fn adopt(&self, observer: &dyn Observer) {
        let earlier = self.cache.commit(&self.revision);
        let Some(earlier) = earlier.filter(|earlier| *earlier != self.commit) else { return };
        let mut names = self.cache.requested(&earlier);
        let carried = names.try_for_each(|name| self.carry_over(&earlier, &name, observer));
        if let Err(why) = carried.and_then(|()| self.cache.set_commit(&self.revision, &self.commit))
        {
            observer.notice(&format!("offline, {} stays at commit {earlier}: {why}", self.id));
        }
    }

    fn carry_over(&self, earlier: &str, name: &str, observer: &dyn Observer) -> Result<()> {
        let Some((client, remote)) = self.look_up(name, observer)? else { return Ok(()) };
        if !holds_tensors(name) || self.cache.has_content(&remote) {
            return self.download(client, &remote, observer);
        }
        // Weights that halfbyte does not read are too large to download unasked.
        if self.cache.is_known_absent(earlier, name) {
            return Ok(());
        }
        let remedy = format!("run `hf download {} {name}`", self.id);
        Err(Error::Unavailable(format!("{name} has changed too; {remedy}")))
    }

    fn ready_client(&self) -> Option<&Client> {
        self.client.as_ref().filter(|_| !self.is_busy.load(Relaxed))
    }

    fn client_for(&self, name: &str) -> Option<&Client> {
        let is_essential = holds_tensors(name) || name == "tokenizer.json";
        if is_essential { self.client.as_ref() } else { self.ready_client() }
    }

    fn needs_hub(&self, name: &str) -> bool {
        let is_absent = match self.tree.get() {
            Some(tree) => !tree.files.contains_key(name),
            None => self.cache.is_known_absent(&self.commit, name),
        };
        !is_absent && !self.snapshot.join(name).is_file()
    }

    /// A file that the hub has and the snapshot lacks.
    fn look_up(
        &self,
        name: &str,
        observer: &dyn Observer,
    ) -> Result<Option<(&Client, RemoteFile)>> {
        let Some(client) = self.client_for(name).filter(|_| self.needs_hub(name)) else {
            return Ok(None);
        };
        let lookup = client.look_up(&self.commit, name, observer)?;
        self.is_busy.store(false, Relaxed);
        match lookup {
            Lookup::Found(remote) => return Ok(Some((client, remote))),
            Lookup::Absent => self.cache.mark_absent(&self.commit, name),
            Lookup::NotServed => {}
        }
        Ok(None)
    }

    fn download(
        &self,
        client: &Client,
        remote: &RemoteFile,
        observer: &dyn Observer,
    ) -> Result<()> {
        let download = |path: &Path| download::download(client, remote, path, observer);
        self.cache.store(&self.commit, remote, observer, download)
    }
}

struct Resolved {
    commit: String,
    client: Option<Client>,
    is_busy: bool,
}

/// The commit that `revision` stands for, or the `cached` one if the hub cannot say.
fn resolve(
    id: &str,
    anchor: &str,
    revision: &str,
    cached: Option<String>,
    observer: &dyn Observer,
) -> Result<Resolved> {
    if let Some(switch) = environment::offline_switch() {
        return cached.map(|commit| Resolved { commit, client: None, is_busy: false }).ok_or_else(
            || {
                Error::Unavailable(format!(
                    "{id} is neither a folder nor in the hub cache; unset {switch} to download it"
                ))
            },
        );
    }
    let client = Client::new(id, anchor);
    let answer = match cached {
        Some(_) => client.commit(revision),
        None => Backoff::first_contact(observer).retry(|| client.commit(revision)),
    };
    match (answer, cached) {
        (Ok(commit), _) => Ok(Resolved { commit, client: Some(client), is_busy: false }),
        (Err(failure @ Failure::Absent(_)), _) | (Err(failure), None) => {
            Err(failure.into_error(id))
        }
        (Err(failure), Some(commit)) => {
            observer.notice(&format!("using the cached copy of {id}: {}", failure.reason()));
            let is_busy = matches!(failure, Failure::Transient { .. });
            Ok(Resolved { commit, client: is_busy.then_some(client), is_busy })
        }
    }
}

fn is_model_id(id: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    // In the cache, `a--b` would be taken for `a/b`.
    let is_ambiguous = id.contains("--");
    let is_file = id.ends_with(".safetensors");
    id.split('/').count() <= 2 && id.split('/').all(is_name) && !is_ambiguous && !is_file
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

//! The questions that the hub answers about one model.

use super::headers::{join, next_link};
use super::http::{Http, Response, header};
use super::is_commit;
use super::retry::{Attempt, Backoff, Failure};
use super::tree::{ListedEntry, Tree};
use crate::files::CONFIG;
use crate::{Observer, Result};
use std::collections::BTreeSet;

/// A page lists a thousand files, in under 1 MB.
const MAX_PAGE_BYTES: u64 = 100_000_000;

pub(super) struct Client {
    pub(super) http: Http,
    id: String,
    /// A file that the model must have: its config, or a GGUF file.
    anchor: String,
}

/// What the hub says of a name.
pub(super) enum Lookup {
    Found(RemoteFile),
    /// The hub vouches that the commit has no such file.
    Absent,
    /// A bare 404, as from a proxy or from a mirror that holds only some files.
    NotServed,
}

/// A file before it is downloaded.
pub(super) struct RemoteFile {
    pub(super) name: String,
    pub(super) url: String,
    pub(super) size: Option<u64>,
    /// Safe to use as a file name.
    pub(super) etag: Option<String>,
    pub(super) sha256: Option<String>,
}

impl Client {
    pub(super) fn new(id: &str, anchor: &str) -> Self {
        Self { http: Http::new(), id: id.into(), anchor: anchor.into() }
    }

    /// The commit that `revision` stands for.
    pub(super) fn commit(&self, revision: &str) -> Attempt<String> {
        let response = self.http.head(&self.url(revision, &self.anchor))?;
        if header(&response, "x-error-code") == Some("EntryNotFound") {
            return Err(Failure::Absent(match self.anchor.as_str() {
                CONFIG => {
                    "it has no config.json; if it has GGUF files, name one as ID:FILE.gguf".into()
                }
                name => format!("it has no {name}; check the name"),
            }));
        }
        let response = self.http.check(response)?;
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
        commit.map(str::to_owned).ok_or_else(|| self.is_no_hub())
    }

    pub(super) fn look_up(
        &self,
        commit: &str,
        name: &str,
        observer: &dyn Observer,
    ) -> Result<Lookup> {
        let url = self.url(commit, name);
        let attempt = || {
            let response = self.http.head(&url)?;
            let is_vouched = header(&response, "x-repo-commit") == Some(commit);
            match (response.status().as_u16(), header(&response, "x-error-code")) {
                (404, Some("EntryNotFound")) if is_vouched => Ok(Lookup::Absent),
                (404, Some("EntryNotFound") | None) => Ok(Lookup::NotServed),
                _ => Ok(Lookup::Found(RemoteFile::new(name, &url, &self.http.check(response)?))),
            }
        };
        let lookup = Backoff::new(observer).retry(attempt);
        lookup.map_err(|failure| failure.into_error(&self.label(name)))
    }

    /// Every file of a commit. The hub sends them in pages.
    pub(super) fn tree(&self, commit: &str, observer: &dyn Observer) -> Attempt<Tree> {
        let Self { http, id, anchor } = self;
        let first = format!("{}/api/models/{id}/tree/{commit}?recursive=true", http.endpoint);
        let mut next = Some(first);
        let mut visited = BTreeSet::new();
        let mut entries = Vec::new();
        while let Some(url) = next {
            if !visited.insert(url.clone()) {
                return Err(self.is_no_hub());
            }
            let page;
            (page, next) = Backoff::new(observer).retry(|| self.page(&url))?;
            entries.extend(page);
        }
        let tree = Tree::new(entries);
        // The anchor is known to exist, so a list without it proves nothing about other files.
        if tree.files.contains_key(anchor) { Ok(tree) } else { Err(self.is_no_hub()) }
    }

    /// A page's entries, and the address of the next.
    fn page(&self, url: &str) -> Attempt<(Vec<ListedEntry>, Option<String>)> {
        let response = self.http.get(url, 0)?;
        let status = response.status().as_u16();
        let response = self.http.check(response).map_err(|failure| match failure {
            Failure::Transient { .. } => failure,
            _ => Failure::Refused(format!("{} answered with status {status}", self.http.endpoint)),
        })?;
        let next = header(&response, "link").and_then(next_link).map(|next| join(url, next));
        let body = response.into_body().into_with_config().limit(MAX_PAGE_BYTES).read_to_vec();
        let body = body.map_err(|error| self.http.failure(error))?;
        Ok((serde_json::from_slice(&body).map_err(|_| self.is_no_hub())?, next))
    }

    pub(super) fn label(&self, name: &str) -> String {
        format!("{name} of {}", self.id)
    }

    fn url(&self, revision: &str, name: &str) -> String {
        let name = Vec::from_iter(name.split('/').map(escape)).join("/");
        format!("{}/{}/resolve/{}/{name}", self.http.endpoint, self.id, escape(revision))
    }

    fn is_no_hub(&self) -> Failure {
        let endpoint = &self.http.endpoint;
        Failure::Refused(format!("{endpoint} did not answer as a hub; check HF_ENDPOINT"))
    }
}

impl RemoteFile {
    fn new(name: &str, url: &str, response: &Response) -> Self {
        let tag = |key| {
            let tag = header(response, key)?.trim_start_matches("W/").trim_matches('"');
            let plain = tag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            (plain && (1..=128).contains(&tag.len())).then(|| tag.to_owned())
        };
        // A redirect's own length is not the file's.
        let length = header(response, "content-length").filter(|_| response.status() == 200);
        Self {
            name: name.into(),
            url: url.into(),
            size: header(response, "x-linked-size").or(length).and_then(|size| size.parse().ok()),
            etag: tag("x-linked-etag").or_else(|| tag("etag")),
            sha256: tag("x-linked-etag").filter(|tag| tag.len() == 64),
        }
    }
}

fn escape(part: &str) -> String {
    let escape_byte = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'~' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    part.bytes().map(escape_byte).collect()
}

//! The hub's HTTP protocol.

use super::{home, is_commit, path_variable, variable};
use crate::error::IoContext;
use crate::files::CONFIG;
use crate::observer::Task;
use crate::{Error, Observer, Result};
use ring::digest::{Context, SHA256};
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

const ATTEMPTS: u32 = 3;
const MAX_REDIRECTS: u32 = 10;

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    id: String,
    token: Option<String>,
}

/// What the hub says of a file before it is downloaded.
pub(super) struct RemoteFile {
    name: String,
    url: String,
    size: Option<u64>,
    /// Safe to use as a file name.
    pub(super) etag: Option<String>,
    sha256: Option<String>,
}

pub(super) enum Failure {
    /// Trying again may help.
    Transient(String),
    Refused(String),
    Local(Error),
}

impl Failure {
    pub(super) fn into_error(self, what: &str) -> Error {
        match self {
            Self::Transient(why) | Self::Refused(why) => {
                Error::Unavailable(format!("cannot get {what}: {why}"))
            }
            Self::Local(error) => error,
        }
    }
}

type Attempt<T> = std::result::Result<T, Failure>;

impl Client {
    pub(super) fn new(id: &str) -> Self {
        #[allow(deprecated, reason = "the alternative, AWS-LC, is a large C build for every user")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider.into())
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(MAX_REDIRECTS)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .user_agent(concat!("halfbyte/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_secs(60)))
            .timeout_per_read(Some(Duration::from_secs(60)));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let token_file = path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
        let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(token_file?).ok());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            id: id.into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        }
    }

    /// The commit that `revision` stands for.
    pub(super) fn commit(&self, revision: &str) -> Attempt<String> {
        let response = retry(|| self.check(self.head(&self.url(revision, CONFIG))?))?;
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
        commit.map(str::to_owned).ok_or_else(|| {
            Failure::Refused(format!(
                "{} did not answer as a hub; check HF_ENDPOINT",
                self.endpoint
            ))
        })
    }

    pub(super) fn describe(&self, commit: &str, name: &str) -> Result<Option<RemoteFile>> {
        let url = self.url(commit, name);
        let response = retry(|| match self.head(&url)? {
            response if response.status() == 404 => Ok(None),
            response => self.check(response).map(Some),
        });
        let response = response.map_err(|failure| failure.into_error(&self.label(name)))?;
        let Some(response) = response else { return Ok(None) };
        let tag = |key| {
            let tag = header(&response, key)?.trim_start_matches("W/").trim_matches('"');
            let plain = tag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            (plain && (1..=128).contains(&tag.len())).then(|| tag.to_owned())
        };
        // A redirect's own length is not the file's.
        let length = header(&response, "content-length").filter(|_| response.status() == 200);
        Ok(Some(RemoteFile {
            name: name.into(),
            url,
            size: header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok()),
            etag: tag("x-linked-etag").or_else(|| tag("etag")),
            sha256: tag("x-linked-etag").filter(|tag| tag.len() == 64),
        }))
    }

    /// Downloads and verifies a file. A broken transfer resumes where it stopped.
    pub(super) fn download(
        &self,
        remote: &RemoteFile,
        target: &Path,
        observer: &dyn Observer,
    ) -> Result<()> {
        let mut file = File::create(target).writing(target)?;
        let name = format!("downloading {}", remote.name);
        let mut task = Task::start(observer, name, remote.size.unwrap_or(0));
        let (mut digest, mut done, mut buffer) = (Context::new(&SHA256), 0, vec![0; 1 << 18]);
        let mut transfer = || {
            let mut request = self.agent.get(&remote.url);
            if done > 0 {
                request = request.header("range", format!("bytes={done}-"));
            }
            let response = self.check(self.send(request)?)?;
            let repeated = if response.status() == 206 { 0 } else { done };
            let mut body = response.into_body().into_reader();
            let broken = |error| self.unreachable(error);
            std::io::copy(&mut (&mut body).take(repeated), &mut std::io::sink()).map_err(broken)?;
            while let len @ 1.. = body.read(&mut buffer).map_err(broken)? {
                file.write_all(&buffer[..len]).writing(target).map_err(Failure::Local)?;
                digest.update(&buffer[..len]);
                done += len as u64;
                task.set(done);
            }
            match remote.size {
                Some(size) if size != done => {
                    Err(Failure::Transient(format!("{done} of {size} bytes arrived; try again")))
                }
                _ => Ok(()),
            }
        };
        let label = self.label(&remote.name);
        retry(&mut transfer).map_err(|failure| failure.into_error(&label))?;
        let sha256: String = digest.finish().as_ref().iter().map(|b| format!("{b:02x}")).collect();
        if remote.sha256.as_ref().is_some_and(|expected| !expected.eq_ignore_ascii_case(&sha256)) {
            return Err(Error::Unavailable(format!("{label} has a wrong checksum; try again")));
        }
        file.sync_all().writing(target)
    }

    fn label(&self, name: &str) -> String {
        format!("{name} of {}", self.id)
    }

    fn url(&self, revision: &str, name: &str) -> String {
        let name: Vec<_> = name.split('/').map(escape).collect();
        format!("{}/{}/resolve/{}/{}", self.endpoint, self.id, escape(revision), name.join("/"))
    }

    /// Follows redirects within the hub, but not to its storage, which lacks the hub's headers.
    fn head(&self, url: &str) -> Attempt<Response<Body>> {
        let origin = self.endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let request = self.agent.head(&url).config().max_redirects(0).build();
            let response = self.send(request)?;
            match header(&response, "location").map(|to| to.strip_prefix(&origin).unwrap_or(to)) {
                Some(path)
                    if path.starts_with('/') && header(&response, "x-repo-commit").is_none() =>
                {
                    url = format!("{origin}{path}");
                }
                _ => return Ok(response),
            }
        }
        Err(Failure::Refused(format!("{} redirects in a loop; check HF_ENDPOINT", self.endpoint)))
    }

    fn send(&self, request: RequestBuilder<WithoutBody>) -> Attempt<Response<Body>> {
        let mut request = request.header("accept-encoding", "identity");
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        request.call().map_err(|error| self.unreachable(error.into_io()))
    }

    fn unreachable(&self, error: std::io::Error) -> Failure {
        let endpoint = &self.endpoint;
        Failure::Transient(format!("no answer from {endpoint} ({error}); check the connection"))
    }

    fn check(&self, response: Response<Body>) -> Attempt<Response<Body>> {
        let why = match (response.status().as_u16(), header(&response, "x-error-code")) {
            (200..=399, _) => return Ok(response),
            (_, Some("GatedRepo")) => {
                "it is gated; accept its terms on the hub and set HF_TOKEN to your access token"
            }
            (_, Some("RevisionNotFound")) => "it has no such revision; check --revision",
            (_, Some("EntryNotFound")) => "it has no config.json; is it a transformers model?",
            (401 | 403 | 404, _) => {
                "not found as a folder or on the hub; check the name, or set HF_TOKEN if it is \
                 private or gated"
            }
            (status, _) => {
                let why = format!("{} answered with status {status}; try later", self.endpoint);
                return Err(Failure::Transient(why));
            }
        };
        Err(Failure::Refused(why.into()))
    }
}

fn retry<T>(mut attempt: impl FnMut() -> Attempt<T>) -> Attempt<T> {
    for failures in 1..ATTEMPTS {
        match attempt() {
            Err(Failure::Transient(_)) => std::thread::sleep(Duration::from_millis(250) * failures),
            result => return result,
        }
    }
    attempt()
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn escape(part: &str) -> String {
    let escape_byte = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'~' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    part.bytes().map(escape_byte).collect()
}

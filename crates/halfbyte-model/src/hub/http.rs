//! Single requests to the hub: the token, redirects, and what each status means.

use super::environment::{self, HUB, NO_TOKEN};
use super::headers::{join, rate_limit_pause};
use super::retry::{Attempt, Failure};
use std::io::ErrorKind;
use std::time::Duration;
use ureq::http::{Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

const MAX_REDIRECTS: usize = 20;

pub(super) type Response = ureq::http::Response<Body>;

pub(super) struct Http {
    agent: Agent,
    pub(super) endpoint: String,
    token: Option<String>,
}

impl Http {
    pub(super) fn new() -> Self {
        #[allow(deprecated, reason = "the alternative, AWS-LC, is a large C build for every user")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider.into())
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("halfbyte/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(10)));
        let agent = config.build().into();
        Self { agent, endpoint: environment::endpoint(), token: environment::token() }
    }

    /// Follows redirects up to the answer that describes the file. Its storage cannot do that.
    pub(super) fn head(&self, url: &str) -> Attempt<Response> {
        let describes = |response: &Response, target: &str| {
            let leaves_the_hub = !is_hub(&self.endpoint, target);
            header(response, "x-linked-etag").is_some()
                || leaves_the_hub && header(response, "x-repo-commit").is_some()
        };
        self.follow(url, describes, |url| self.send(Method::HEAD, url, 0))
    }

    /// Asks for the bytes from `start` on.
    pub(super) fn get(&self, url: &str, start: u64) -> Attempt<Response> {
        self.follow(url, |_, _| false, |url| self.send(Method::GET, url, start))
    }

    fn follow(
        &self,
        url: &str,
        stops: impl Fn(&Response, &str) -> bool,
        send: impl Fn(&str) -> Attempt<Response>,
    ) -> Attempt<Response> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let response = send(&url)?;
            let is_redirect = response.status().is_redirection();
            let target = header(&response, "location").filter(|_| is_redirect);
            match target.map(|target| join(&url, target)) {
                Some(target) if !stops(&response, &target) => url = target,
                _ => return Ok(response),
            }
        }
        Err(Failure::Refused(format!("{} redirects in a loop; check HF_ENDPOINT", self.endpoint)))
    }

    fn send(&self, method: Method, url: &str, start: u64) -> Attempt<Response> {
        let timeout = Some(environment::timeout(match method {
            Method::HEAD => "HF_HUB_ETAG_TIMEOUT",
            _ => "HF_HUB_DOWNLOAD_TIMEOUT",
        }));
        let mut request =
            Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        if let Some(token) = self.token.as_ref().filter(|_| is_hub(&self.endpoint, url)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(()).map_err(|error| self.failure(error.into()))?;
        let config = self.agent.configure_request(request);
        let request = config.timeout_recv_response(timeout).timeout_per_read(timeout).build();
        self.agent.run(request).map_err(|error| self.failure(error))
    }

    pub(super) fn failure(&self, error: ureq::Error) -> Failure {
        use ureq::Error::{BadUri, Http, Io, Protocol, Timeout};
        let endpoint = &self.endpoint;
        if let Http(_) | BadUri(_) = error {
            let remedy = "check HF_ENDPOINT and HF_TOKEN";
            return Failure::Refused(format!("cannot ask {endpoint} ({error}); {remedy}"));
        }
        let was_connected = match &error {
            Io(cause) => matches!(
                cause.kind(),
                ErrorKind::ConnectionReset
                    | ErrorKind::ConnectionAborted
                    | ErrorKind::BrokenPipe
                    | ErrorKind::UnexpectedEof
            ),
            other => matches!(other, Protocol(_) | Timeout(ureq::Timeout::RecvResponse)),
        };
        let why = format!("no answer from {endpoint} ({}); check the connection", error.into_io());
        if was_connected { Failure::transient(why) } else { Failure::Unreachable(why) }
    }

    /// Turns an error status into its reason.
    pub(super) fn check(&self, response: Response) -> Attempt<Response> {
        let status = response.status().as_u16();
        let endpoint = &self.endpoint;
        let log_in = match environment::is_on(NO_TOKEN) {
            true => format!("unset {NO_TOKEN} and set HF_TOKEN"),
            false => "set HF_TOKEN".into(),
        };
        Err(match (status, header(&response, "x-error-code")) {
            (200..=399, _) => return Ok(response),
            (_, Some("GatedRepo")) => Failure::Refused(format!(
                "it is gated; accept its terms on the hub and {log_in} to your access token"
            )),
            (_, Some("RevisionNotFound")) => {
                Failure::Absent("it has no such revision; check --revision".into())
            }
            (_, Some("EntryNotFound")) => {
                Failure::Absent("the hub has no such file; is it a transformers model?".into())
            }
            (401 | 403 | 404, _) => Failure::Refused(format!(
                "not found as a folder or on the hub; check the name, or {log_in} if it is private \
                 or gated"
            )),
            (408 | 429 | 500 | 502.., _) => Failure::Transient {
                why: format!("{endpoint} answered with status {status}; try later"),
                pause: asked_pause(&response),
            },
            _ => Failure::Refused(format!(
                "{endpoint} answered with status {status}; check HF_ENDPOINT"
            )),
        })
    }
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn asked_pause(response: &Response) -> Option<Duration> {
    let limits = header(response, "ratelimit").filter(|_| response.status() == 429);
    let retry_after = || header(response, "retry-after")?.trim().parse().ok();
    limits.and_then(rate_limit_pause).or_else(|| retry_after().map(Duration::from_secs))
}

/// Whether `url` may see the token: it is on the endpoint, or on the hub that this may mirror.
fn is_hub(endpoint: &str, url: &str) -> bool {
    let origin = |url: &str| {
        let uri: Uri = url.parse().ok()?;
        let scheme = uri.scheme_str()?.to_ascii_lowercase();
        let port = uri.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
        Some((scheme, uri.host()?.to_ascii_lowercase(), port))
    };
    let hubs = [endpoint, HUB, "https://hf.co"].map(origin);
    origin(url).is_some_and(|origin| hubs.contains(&Some(origin)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_endpoint_and_the_hub_may_see_the_token() {
        let is_hub = |url| is_hub("http://mirror.test/hub", url);
        assert!(is_hub("http://Mirror.test:80/a") && is_hub("https://huggingface.co/a/b"));
        for other in [
            "http://mirror.test:81/a",
            "http://huggingface.co/a",
            "https://cdn.huggingface.co/a",
            "https://huggingface.co@storage.test/a",
            "/a",
        ] {
            assert!(!is_hub(other), "{other}");
        }
    }
}

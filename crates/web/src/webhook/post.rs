//! Posts one message to the webhook, with retries.

use std::str::FromStr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use hyper::{Request, StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use percent_encoding::percent_decode_str;
use remuster_core::model::time::Backoff;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;

const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) };
/// This many tries outlast a receiver's restart of half a minute.
const TRIES_MAX: u32 = 7;

/// A webhook's URL. Its path is often the only secret, so only its host is ever shown.
#[derive(Clone)]
pub struct Address {
    uri: Uri,
    authorization: Option<String>,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Address, &'static str> {
        let bad = "it is not an http:// or https:// URL";
        let (scheme, rest) = text.trim().split_once("://").ok_or(bad)?;
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (user, host) =
            authority.rsplit_once('@').map_or((None, authority), |(u, h)| (Some(u), h));
        let uri: Uri =
            format!("{}://{host}{path}", scheme.to_lowercase()).parse().map_err(|_| bad)?;
        let is_usable = matches!(uri.scheme_str(), Some("http" | "https"))
            && remuster_core::model::address::split(host).is_some();
        let basic = |user: &str| {
            let colon = if user.contains(':') { "" } else { ":" };
            let pair: Vec<u8> = percent_decode_str(user).chain(colon.bytes()).collect();
            format!("Basic {}", BASE64_STANDARD.encode(pair))
        };
        is_usable.then(|| Address { uri, authorization: user.map(basic) }).ok_or(bad)
    }
}

pub struct Poster {
    address: Address,
    client: Result<Client<HttpsConnector<HttpConnector>, Full<Bytes>>, rustls::Error>,
    log: fn(&str),
    /// The receiver is down. That has been logged once, and each message now gets only one try.
    is_failing: bool,
}

struct Failure {
    cause: String,
    /// The least pause before another try, if one could help.
    pause: Option<Duration>,
}

impl Poster {
    pub fn new(address: Address, log: fn(&str)) -> Poster {
        let provider = remuster_protocol::secret::provider();
        let tls =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        // Plain HTTP must work on a machine that has no certificates.
        let tls = tls.and_then(|tls| match address.uri.scheme_str() {
            Some("https") => tls.with_platform_verifier(),
            _ => Ok(tls.with_root_certificates(RootCertStore::empty())),
        });
        let client = tls.map(|tls| {
            let connector = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
            let mut builder = Client::builder(TokioExecutor::new());
            builder
                .pool_max_idle_per_host(0)
                .build(connector.https_or_http().enable_http1().build())
        });
        Poster { address, client, log, is_failing: false }
    }

    /// Posts a message, and returns whether the receiver has accepted it.
    pub async fn deliver(&mut self, body: &[u8]) -> bool {
        let (host, mut failures) = (self.address.uri.host().unwrap_or_default().to_owned(), 0);
        let tries_max = if self.is_failing { 1 } else { TRIES_MAX };
        while let Err(Failure { cause, pause }) = self.post(body).await {
            if failures == 0 && !self.is_failing {
                (self.log)(&format!(
                    "WARNING: the webhook at {host} has not taken a message: {cause}"
                ));
            }
            let backoff = RETRY.fail(&mut failures);
            let Some(pause) = pause.filter(|_| failures < tries_max) else {
                self.is_failing = true;
                return false;
            };
            tokio::time::sleep(backoff.max(pause).min(RETRY.longest)).await;
        }
        if std::mem::take(&mut self.is_failing) || failures > 0 {
            (self.log)(&format!("the webhook at {host} takes messages again"));
        }
        true
    }

    async fn post(&self, body: &[u8]) -> Result<(), Failure> {
        let lasting = |cause: String| Failure { cause, pause: None };
        let passing = |cause: String| Failure { cause, pause: Some(Duration::ZERO) };
        let client = self.client.as_ref().map_err(|error| lasting(error.to_string()))?;
        let mut request = Request::post(&self.address.uri)
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("remuster/", env!("CARGO_PKG_VERSION")));
        if let Some(authorization) = &self.address.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let request =
            request.body(body.to_vec().into()).map_err(|error| lasting(error.to_string()))?;
        let answer = tokio::time::timeout(TIMEOUT, client.request(request)).await;
        let answer =
            answer.map_err(|_| passing("it does not answer".into()))?.map_err(|error| {
                let first: &dyn std::error::Error = &error;
                let causes = std::iter::successors(Some(first), |error| error.source());
                passing(causes.last().unwrap_or(first).to_string())
            })?;
        let status = answer.status();
        let is_busy =
            [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status);
        let asked =
            answer.headers().get(RETRY_AFTER).and_then(|own| own.to_str().ok()?.parse().ok());
        let pause =
            (is_busy || status.is_server_error()).then(|| Duration::from_secs(asked.unwrap_or(0)));
        status
            .is_success()
            .then_some(())
            .ok_or(Failure { cause: format!("it answers {status}"), pause })
    }
}

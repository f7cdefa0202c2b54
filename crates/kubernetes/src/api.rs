//! Calls to the API server.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::{Method, Request};
use remuster_core::model::id::Uid;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};

/// The most calls at once on one lane. Beyond that, the API server's own fairness rules answer with 429.
pub const IN_FLIGHT_MAX: usize = 32;
/// This is longer than the 10 s that an admission webhook gets by default.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// After this many tries, the caller decides from the current state whether it still wants the call.
const TRIES_MAX: u32 = 4;
const RETRY_FIRST: Duration = Duration::from_millis(50);
const RETRY_AFTER_MAX_S: u32 = 10;
/// An API server that has just started refuses everybody until it has read the roles. So for this long after
/// a call got no answer, a refusal is not taken as final.
const WARM_UP: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// The HTTP status, or 0 if there was no answer.
    pub code: u16,
    pub message: String,
    retry_after: Duration,
}

pub type Answer<T = String> = Result<T, Failure>;

impl Failure {
    pub const FORBIDDEN: u16 = 403;
    pub const NOT_FOUND: u16 = 404;
    pub const CONFLICT: u16 = 409;
    pub const BUSY: u16 = 429;
    const UNAVAILABLE: u16 = 503;

    pub fn new(code: u16, message: impl ToString) -> Failure {
        Failure { code, message: message.to_string(), retry_after: Duration::ZERO }
    }

    /// Whether the same request may succeed if it is tried again.
    pub fn is_transient(&self) -> bool {
        matches!(self.code, 0 | 401 | 408 | Failure::BUSY | 500..)
    }

    /// Whether the object has been changed, created or deleted meanwhile, which a watch is about to show.
    pub fn is_stale(&self) -> bool {
        matches!(self.code, Failure::NOT_FOUND | Failure::CONFLICT)
    }

    pub fn is_invalid(&self) -> bool {
        matches!(self.code, 400 | 413 | 422)
    }
}

/// Whether this is how the API server refuses an object for which a ResourceQuota leaves too little.
pub fn is_over_quota(message: &str) -> bool {
    message.contains("exceeded quota")
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Failure {
        let kube::Error::Api(status) = error else { return Failure::new(0, causes(&error)) };
        let seconds = status.details.as_ref().map_or(0, |details| details.retry_after_seconds);
        let retry_after = Duration::from_secs(seconds.min(RETRY_AFTER_MAX_S).into());
        Failure { code: status.code, message: status.message, retry_after }
    }
}

/// The message of the innermost cause, which says most, as in "Connection refused".
pub fn causes(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

#[derive(Clone, Copy)]
pub enum Patch {
    Json,
    Merge,
    Strategic,
}

#[derive(Clone)]
pub struct Api {
    pub client: kube::Client,
    /// The time until which this process is known to be the leader. If it is `None`, calls are not held back.
    lead: Option<watch::Receiver<Instant>>,
    permits: Arc<Semaphore>,
    /// When a call on any lane last got no answer.
    unanswered_at: Arc<Mutex<Option<Instant>>>,
}

impl Api {
    /// Connects with the kubeconfig, or else with the pod's service account.
    pub async fn connect() -> Result<Api, String> {
        let mut config = kube::Config::infer().await.map_err(|error| error.to_string())?;
        (config.default_retry, config.connect_timeout) = (false, Some(Duration::from_secs(3)));
        kube::Client::try_from(config).map(Api::new).map_err(|error| causes(&error))
    }

    fn new(client: kube::Client) -> Api {
        let permits = Arc::new(Semaphore::new(IN_FLIGHT_MAX));
        Api { client, lead: None, permits, unanswered_at: Arc::default() }
    }

    /// A client whose calls wait whenever this process may have lost the leadership.
    pub fn while_leading(&self, lead: watch::Receiver<Instant>) -> Api {
        Api { lead: Some(lead), ..self.lane(IN_FLIGHT_MAX) }
    }

    /// A client with its own limit of `width` concurrent calls, which never wait behind those of `self`.
    pub fn lane(&self, width: usize) -> Api {
        Api { permits: Arc::new(Semaphore::new(width)), ..self.clone() }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Answer<T> {
        parse(&self.text(path).await?)
    }

    pub async fn text(&self, path: &str) -> Answer {
        self.call(Method::GET, path, "", None).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Answer {
        self.call(Method::POST, path, "application/json", Some(body)).await
    }

    pub async fn patch(&self, path: &str, kind: Patch, body: &Value) -> Answer {
        let media = match kind {
            Patch::Json => "application/json-patch+json",
            Patch::Merge => "application/merge-patch+json",
            Patch::Strategic => "application/strategic-merge-patch+json",
        };
        self.call(Method::PATCH, path, media, Some(body)).await
    }

    /// Deletes an object. The UID keeps a late call from deleting a newer object of the same name.
    pub async fn delete(&self, path: &str, uid: &Uid, grace_s: Option<u32>) -> Answer {
        let options = json!({
            "preconditions": {"uid": uid},
            "gracePeriodSeconds": grace_s,
            "propagationPolicy": "Background",
        });
        self.call(Method::DELETE, path, "application/json", Some(&options)).await
    }

    async fn call(&self, method: Method, path: &str, media: &str, body: Option<&Value>) -> Answer {
        let body = body.map(Value::to_string).unwrap_or_default();
        let mut tries = 0;
        loop {
            let request = Request::builder().method(method.clone()).uri(path);
            let request = request.header(CONTENT_TYPE, media).body(body.clone().into_bytes());
            tries += 1;
            match self.once(request.map_err(|error| Failure::new(400, error))?).await {
                Err(failure) if failure.is_transient() && tries < TRIES_MAX => {
                    let pause = failure.retry_after.max(RETRY_FIRST * 3u32.pow(tries - 1));
                    sleep(pause.mul_f64(1.0 + fastrand::f64() / 4.0)).await;
                }
                answer => return answer,
            }
        }
    }

    async fn once(&self, request: Request<Vec<u8>>) -> Answer {
        let _turn = self.permits.acquire().await;
        if let Some(mut lead) = self.lead.clone()
            && lead.wait_for(|until| Instant::now() < *until).await.is_err()
        {
            return Err(Failure::new(0, "this server no longer leads"));
        }
        let answer = timeout(CALL_TIMEOUT, self.client.request_text(request)).await;
        let answer = answer.map_err(|_| Failure::new(0, "the API server did not answer"));
        answer.and_then(|answer| Ok(answer?)).map_err(|failure| self.allow_for_warm_up(failure))
    }

    /// Notes an outage, and makes a refusal transient if it comes just after one.
    fn allow_for_warm_up(&self, failure: Failure) -> Failure {
        let mut unanswered_at = self.unanswered_at.lock().unwrap_or_else(PoisonError::into_inner);
        if failure.code == 0 {
            *unanswered_at = Some(Instant::now());
        }
        let is_warming_up = unanswered_at.is_some_and(|at| at.elapsed() < WARM_UP);
        match failure.code {
            Failure::FORBIDDEN if is_warming_up => {
                Failure { code: Failure::UNAVAILABLE, ..failure }
            }
            _ => failure,
        }
    }
}

pub fn parse<T: DeserializeOwned>(json: &str) -> Answer<T> {
    serde_json::from_str(json)
        .map_err(|error| Failure::new(0, format!("a strange answer: {error}")))
}

/// A kind of object, as the API names it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub api_version: &'static str,
    pub plural: &'static str,
}

impl Kind {
    pub const BATCH_JOB: Kind = Kind::new("batch/v1", "jobs");
    pub const CLAIM: Kind = Kind::new("v1", "persistentvolumeclaims");
    pub const CONFIG_MAP: Kind = Kind::new("v1", "configmaps");
    pub const DISRUPTION_BUDGET: Kind = Kind::new("policy/v1", "poddisruptionbudgets");
    pub const EVENT: Kind = Kind::new("v1", "events");
    pub const MODEL_SERVICE: Kind = Kind::new(remuster_formats::job::REMUSTER, "modelservices");
    pub const JOB: Kind = Kind::new(remuster_formats::job::REMUSTER, "jobs");
    pub const LEASE: Kind = Kind::new("coordination.k8s.io/v1", "leases");
    pub const NAMESPACE: Kind = Kind::new("v1", "namespaces");
    pub const NETWORK_POLICY: Kind = Kind::new("networking.k8s.io/v1", "networkpolicies");
    pub const NODE: Kind = Kind::new("v1", "nodes");
    pub const POD: Kind = Kind::new("v1", "pods");
    pub const POD_GROUP: Kind = Kind::new("scheduling.volcano.sh/v1beta1", "podgroups");
    pub const PRIORITY_CLASS: Kind = Kind::new("scheduling.k8s.io/v1", "priorityclasses");
    pub const QUOTA: Kind = Kind::new("v1", "resourcequotas");
    pub const SECRET: Kind = Kind::new("v1", "secrets");
    pub const SERVICE: Kind = Kind::new("v1", "services");
    pub const SIGNING_REQUEST: Kind =
        Kind::new("certificates.k8s.io/v1", "certificatesigningrequests");
    pub const VOLCANO_JOB: Kind = Kind::new("batch.volcano.sh/v1alpha1", "jobs");
    pub const VOLUME: Kind = Kind::new("v1", "persistentvolumes");

    pub const fn new(api_version: &'static str, plural: &'static str) -> Kind {
        Kind { api_version, plural }
    }

    /// The value of the `kind` field. It is right only for the kinds that own objects or get Events.
    pub fn noun(self) -> &'static str {
        match self {
            Kind::POD => "Pod",
            Kind::NODE => "Node",
            Kind::CONFIG_MAP => "ConfigMap",
            Kind::POD_GROUP => "PodGroup",
            Kind::MODEL_SERVICE => remuster_formats::job::MODEL_SERVICE,
            _ => "Job",
        }
    }

    /// The path of the collection. An empty namespace means all namespaces, or a kind that has none.
    pub fn all_in(self, namespace: &str) -> String {
        let root = if self.api_version.contains('/') { "apis" } else { "api" };
        let scope = if namespace.is_empty() { "" } else { "/namespaces/" };
        format!("/{root}/{}{scope}{namespace}/{}", self.api_version, self.plural)
    }

    pub fn path(self, namespace: &str, name: &str) -> String {
        format!("{}/{name}", self.all_in(namespace))
    }
}

#[cfg(test)]
mod tests {
    use hyper::Response;
    use kube::client::Body;

    use super::*;

    /// An API server that gives these codes in turn, and then repeats the last. With 0 it is away.
    fn answering(codes: &'static [u16]) -> Api {
        let mut codes = codes.iter().chain(std::iter::repeat(&codes[codes.len() - 1]));
        let server = tower::service_fn(move |_: Request<Body>| {
            std::future::ready(match *codes.next().unwrap() {
                0 => Err("connection refused"),
                code => {
                    let status = json!({"kind": "Status", "code": code, "message": "no"});
                    let body = Body::from(status.to_string().into_bytes());
                    Ok(Response::builder().status(code).body(body).unwrap())
                }
            })
        });
        Api::new(kube::Client::new(server, "default"))
    }

    #[tokio::test]
    async fn a_refusal_is_final_unless_the_api_server_has_just_come_back() {
        let code = async |api: &Api| api.text("/").await.err().map(|failure| failure.code);
        assert_eq!(code(&answering(&[403, 200])).await, Some(Failure::FORBIDDEN));
        assert_eq!(code(&answering(&[0, 403, 200])).await, None);

        let api = answering(&[0, 200, 403]);
        let lane = api.lane(1);
        assert_eq!(code(&api).await, None);
        assert!(lane.text("/").await.unwrap_err().is_transient());
        api.unanswered_at.lock().unwrap().replace(Instant::now() - WARM_UP);
        assert_eq!(code(&lane).await, Some(Failure::FORBIDDEN));
    }
}

//! Who a caller is to Kubernetes, and what its RBAC allows that caller.
//!
//! A caller shows either a token of the cluster's, or one that this server has signed. To get the latter, a
//! client creates a CertificateSigningRequest, on which the API server records who has made it. That works
//! with certificates as well as with tokens, and this server never sees the credential.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use remuster_controller::server::cluster::{Account, Right};
use remuster_controller::wall_clock;
use remuster_formats::digest::sha256;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Settings;
use crate::api::{self, Answer, Api, Failure, Kind};
use crate::keys::Keys;
use crate::objects::Object;

const SIGNER: &str = "remuster.dev/sign-in";
/// The API server wants a well-formed request. Its private key was never kept, and nothing signs it.
const REQUEST: &str = "-----BEGIN CERTIFICATE REQUEST-----
MIHVMH0CAQAwGzEZMBcGA1UEAwwQcmVtdXN0ZXItc2lnbi1pbjBZMBMGByqGSM49
AgEGCCqGSM49AwEHA0IABBLJFCsmhG3ND3vHPco1W6dK0vo/r+eZPPFg1C6zHbZw
V3jO8KQtaqCyhCXHMTdCgAid+bFDxUs91OKmwEJqFFKgADAKBggqhkjOPQQDAgNI
ADBFAiAUIqv3k6m7b52RDHea3A5PmpaQnF6dJSY4Ts77w4WEpgIhAMwAOdnUPRG+
X8cf3e+DboSHWihtMu7OvHlL9tPRlGxo
-----END CERTIFICATE REQUEST-----
";
const PREFIX: &str = "remuster.";
/// The command line signs in again by itself, but a dashboard's link has to last a working day.
const TOKEN_LIFE: Duration = Duration::from_secs(600);
const KEY_LIFE: Duration = Duration::from_secs(12 * 3600);
/// A change to a role, or the end of a token, takes effect within this time.
const REVIEW_LIFE: Duration = Duration::from_secs(5);
const REVIEWS_MAX: usize = 100_000;

/// The name of the request by which the holder of `secret` signs in at the server in `namespace`. A server
/// elsewhere that is given the secret cannot pass it on.
fn request_name(namespace: &str, secret: &str) -> String {
    format!("remuster-sign-in-{}", &sha256(&format!("{namespace}/{secret}"))[..40])
}

pub fn request(namespace: &str, secret: &str) -> Value {
    let spec = json!({"request": STANDARD.encode(REQUEST), "signerName": SIGNER, "usages": ["digital signature"]});
    json!({"metadata": {"name": request_name(namespace, secret)}, "spec": spec})
}

pub struct Identities {
    api: Api,
    keys: Keys,
    namespace: String,
    queues: String,
    /// The API server's recent answers, by the hashes of the questions.
    reviews: Mutex<HashMap<String, (Instant, Value)>>,
}

impl Identities {
    pub fn new(api: Api, keys: Keys, settings: &Settings) -> Identities {
        let (namespace, queues) = (settings.namespace.clone(), settings.queues_name());
        Identities { api, keys, namespace, queues, reviews: Mutex::default() }
    }

    /// Takes the request that was made for `secret`, and returns a token for whoever made it.
    pub async fn sign_in(&self, secret: &str) -> Answer {
        let path = Kind::SIGNING_REQUEST.path("", &request_name(&self.namespace, secret));
        let Object { metadata, spec, .. } = self.api.get(&path).await?;
        self.api.delete(&path, &metadata.uid, None).await?;
        let account = Account::deserialize(spec).map_err(|error| Failure::new(400, error))?;
        Ok(self.sign(&Account { expires_at: Some(wall_clock() + TOKEN_LIFE), ..account }))
    }

    pub fn dashboard_key(&self, account: &Account) -> String {
        let renewed = Account {
            expires_at: Some(wall_clock() + KEY_LIFE),
            dashboard_only: true,
            ..account.clone()
        };
        self.sign(if account.dashboard_only { account } else { &renewed })
    }

    fn sign(&self, account: &Account) -> String {
        let claims = URL_SAFE_NO_PAD.encode(json!(account).to_string());
        format!("{PREFIX}{claims}.{}", self.keys.signature(&claims))
    }

    fn verify(&self, signed: &str) -> Option<Account> {
        let (claims, signature) = signed.split_once('.')?;
        // Hashes are compared, so that the time taken says nothing of the right signature.
        let is_genuine = sha256(signature) == sha256(&self.keys.signature(claims));
        let account: Account =
            serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
        (is_genuine && wall_clock() < account.expires_at?).then_some(account)
    }

    pub async fn identify(&self, token: &str) -> Answer<Option<Account>> {
        if let Some(signed) = token.strip_prefix(PREFIX) {
            return Ok(self.verify(signed));
        } else if token.is_empty() {
            return Ok(None);
        }
        let status = self
            .review(Kind::new("authentication.k8s.io/v1", "tokenreviews"), json!({"token": token}))
            .await?;
        Ok(Account::deserialize(&status["user"]).ok().filter(|_| status["authenticated"] == true))
    }

    pub async fn allows(&self, account: &Account, right: Right<'_>) -> Answer<bool> {
        let on_jobs = |verb: &str, namespace: &str, is_service: bool| {
            let kind = if is_service { Kind::MODEL_SERVICE } else { Kind::JOB };
            json!({"verb": verb, "namespace": namespace, "group": "remuster.dev", "resource": kind.plural})
        };
        let all = match right {
            Right::SeeJobs { namespace } => {
                vec![on_jobs("list", namespace.unwrap_or_default(), false)]
            }
            Right::ReadOutput { namespace } => {
                vec![
                    json!({"verb": "get", "namespace": namespace, "resource": "pods", "subresource": "log"}),
                ]
            }
            Right::Act { namespace, is_service } => vec![on_jobs("patch", namespace, is_service)],
            Right::Delete { namespace, is_service } => {
                vec![on_jobs("delete", namespace, is_service)]
            }
            // A new job replaces an ended one of its name.
            Right::Submit { namespace, is_service } => {
                ["create", "delete"].map(|verb| on_jobs(verb, namespace, is_service)).into()
            }
            Right::SeeNodes => vec![json!({"verb": "list", "resource": "nodes"})],
            Right::ChangeNodes => vec![json!({"verb": "patch", "resource": "nodes"})],
            Right::ChangeQueues => {
                vec![
                    json!({"verb": "patch", "namespace": self.namespace, "resource": "configmaps", "name": self.queues}),
                ]
            }
        };
        let Account { username, uid, groups, extra, .. } = account;
        for attributes in all {
            let spec = json!({"user": username, "uid": uid, "groups": groups, "extra": extra, "resourceAttributes": attributes});
            let status = self
                .review(Kind::new("authorization.k8s.io/v1", "subjectaccessreviews"), spec)
                .await?;
            if status["allowed"] != true {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn review(&self, kind: Kind, spec: Value) -> Answer<Value> {
        let key = sha256(&spec.to_string());
        let reviews = || self.reviews.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, status)) = reviews().get(&key).filter(|(at, _)| at.elapsed() < REVIEW_LIFE)
        {
            return Ok(status.clone());
        }
        let review: Object =
            api::parse(&self.api.post(&kind.all_in(""), &json!({"spec": spec})).await?)?;
        let mut reviews = reviews();
        if reviews.len() >= REVIEWS_MAX {
            reviews.clear();
        }
        reviews.insert(key, (Instant::now(), review.status.clone()));
        Ok(review.status)
    }
}

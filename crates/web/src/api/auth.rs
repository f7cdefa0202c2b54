//! Admits only requests that carry a token or, for the dashboard, a token's dashboard key.

use crate::api::Refused;
use std::sync::{Arc, Mutex, PoisonError};

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use axum::{Extension, Json};
use remuster_formats::digest::sha256;
use remuster_store::{Database, Principal};

use super::{Caller, Shared};
use remuster_controller::server::api::Refusal;
use remuster_controller::server::cluster::Registry;

/// This header carries the token through the Kubernetes API server's proxy, which consumes `Authorization`.
pub const TOKEN_HEADER: &str = "x-remuster-token";

/// Tokens are random, so a plain hash is enough. Comparing hashes also leaks nothing through timing.
pub fn token_hash(token: &str) -> String {
    sha256(token)
}

/// A key that opens only the dashboard. It can be in a link, a log or a browser, where a token that runs
/// commands must not be.
pub fn dashboard_key(token: &str) -> String {
    key_of_hash(&token_hash(token))
}

fn key_of_hash(hash: &str) -> String {
    sha256(&format!("dashboard:{hash}"))[..32].to_owned()
}

/// The tokens that the server accepts.
pub struct Keys {
    /// The hashes of the owner's own tokens.
    hashes: Vec<String>,
    owner: Principal,
    /// A connection of its own for looking up other users' tokens, so that no long read holds that up.
    database: Option<Mutex<Database>>,
    /// The cluster, whose own users are accepted too.
    pub(super) cluster: Option<Arc<dyn Registry>>,
}

#[derive(Clone)]
pub(crate) struct Key(String);

impl Keys {
    pub fn new(tokens: &[&str], owner: Principal, database: Option<Database>) -> Keys {
        let hashes = tokens.iter().copied().map(token_hash).collect();
        Keys { hashes, owner, database: database.map(Mutex::new), cluster: None }
    }

    /// The caller who has presented `token`, which stands for the token with this hash.
    async fn caller(&self, token: &str, hash: &str) -> Result<Caller, Refusal> {
        let caller = match (self.principal(hash)?, &self.cluster) {
            (None, Some(cluster)) => cluster
                .identify(token)
                .await?
                .map(|own| Caller::Account(own.into(), cluster.clone())),
            (principal, _) => principal.map(Caller::Token),
        };
        caller.ok_or_else(|| refuse("the server does not know this token"))
    }

    fn principal(&self, hash: &str) -> Result<Option<Principal>, Refusal> {
        if self.hashes.iter().any(|own| own == hash) {
            return Ok(Some(self.owner.clone()));
        }
        let Some(database) = &self.database else { return Ok(None) };
        let token = database.lock().unwrap_or_else(PoisonError::into_inner).token(hash)?;
        Ok(token.map(|token| token.principal))
    }

    /// Given the hash of a dashboard key, returns the hash of the token that it derives from.
    fn behind_key(&self, hash: &str) -> Result<Option<String>, Refusal> {
        let database =
            self.database.as_ref().map(|own| own.lock().unwrap_or_else(PoisonError::into_inner));
        let others = database.map(|own| own.token_hashes()).transpose()?.unwrap_or_default();
        let mut all = self.hashes.iter().cloned().chain(others);
        Ok(all.find(|own| token_hash(&key_of_hash(own)) == hash))
    }
}

fn refuse(cause: &str) -> Refusal {
    let hint = "send `Authorization: Bearer TOKEN`, or set REMUSTER_TOKEN; `remuster token` on the server's machine gives one";
    Refusal::new(Refusal::NO_TOKEN, cause, hint)
}

fn presented(request: &Request) -> Result<String, Refusal> {
    let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    let token = header(AUTHORIZATION.as_str())
        .and_then(|header| header.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let token = token.map(|(_, token)| token).or(header(TOKEN_HEADER));
    Ok(token.ok_or_else(|| refuse("the request has no token"))?.trim().to_owned())
}

/// Requires a token, and leaves its `Caller` among the request's extensions.
pub(super) async fn require_token(
    State(keys): State<Arc<Keys>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Refused> {
    let token = presented(&request)?;
    let caller = keys.caller(&token, &token_hash(&token)).await?;
    if matches!(&caller, Caller::Account(account, _) if account.dashboard_only) {
        return Err(refuse("this key opens only the dashboard").into());
    }
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

/// Like `require_token`, but also accepts a token's dashboard key.
pub(crate) async fn require_key(
    State(keys): State<Arc<Keys>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Refused> {
    let token = presented(&request)?;
    let hash = keys.behind_key(&token_hash(&token))?.unwrap_or_else(|| token_hash(&token));
    let caller = keys.caller(&token, &hash).await?;
    request.extensions_mut().insert(Key(match &caller {
        Caller::Token(_) => key_of_hash(&hash),
        Caller::Account(account, cluster) => cluster.dashboard_key(account),
    }));
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

pub(crate) async fn key_of_token(Extension(Key(key)): Extension<Key>) -> String {
    key
}

/// Exchanges the secret in the request for a token of the user who has shown it to the cluster.
pub(super) async fn sign_in(State(api): Shared, request: Request) -> Result<Json<String>, Refused> {
    let secret = presented(&request)?;
    Ok(Json(api.registry.as_ref().ok_or_else(super::no_route)?.sign_in(&secret).await?))
}

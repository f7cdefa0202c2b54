//! Lets in only requests that carry a token.

use std::sync::PoisonError;

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use remuster_formats::digest::sha256;

use super::Shared;
use crate::server::api::Refusal;

/// For the way through the API server of Kubernetes, which keeps `Authorization` for itself.
pub const TOKEN_HEADER: &str = "x-remuster-token";

/// Tokens are random, so a plain hash is enough. Comparing hashes also leaks nothing by its time.
pub fn token_hash(token: &str) -> String {
    sha256(token)
}

/// Leaves the token's `Bearer` among the request's extensions.
pub(super) async fn require_token(
    State(api): Shared,
    mut request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let headers = request.headers();
    let header = move |name| headers.get(name).and_then(|value| value.to_str().ok());
    let token = header(AUTHORIZATION.as_str())
        .and_then(|header| header.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let refuse = |cause| {
        let hint = "send `Authorization: Bearer TOKEN`, or set REMUSTER_TOKEN; `remuster token` on the server's machine gives one";
        Refusal::new(Refusal::NO_TOKEN, cause, hint)
    };
    let token = token.map(|(_, token)| token).or(header(TOKEN_HEADER));
    let hash = token_hash(token.ok_or_else(|| refuse("the request has no token"))?.trim());
    let bearer = if api.owner.0.contains(&hash) {
        api.owner.1.clone()
    } else {
        let known = api.tokens.lock().unwrap_or_else(PoisonError::into_inner).token(&hash)?;
        known.ok_or_else(|| refuse("the server does not know this token"))?.bearer
    };
    request.extensions_mut().insert(bearer);
    Ok(next.run(request).await)
}

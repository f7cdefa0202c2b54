//! The changes that the router makes to requests and replies as it forwards them.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::{PathAndQuery, Uri};
use hyper::{Method, Version};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
/// Set on a request that an instance may have seen before, to the number of times that it has been sent.
pub const REPLAY: HeaderName = HeaderName::from_static("remuster-replay");
/// Set on a reply unless the service is healthy.
pub const STATE: HeaderName = HeaderName::from_static("remuster-state");

/// These describe a body, so the next stage gets those of the reply.
const OF_BODY: [HeaderName; 3] =
    [header::CONTENT_TYPE, header::CONTENT_ENCODING, header::CONTENT_LANGUAGE];
/// Only the last stage gets these, since they could make an earlier one return part of a body, none, or a
/// compressed one.
const FOR_LAST_STAGE: [HeaderName; 5] = [
    header::ACCEPT_ENCODING,
    header::RANGE,
    header::IF_RANGE,
    header::IF_NONE_MATCH,
    header::IF_MODIFIED_SINCE,
];

fn is_of_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "transfer-encoding"
            | "te"
            | "upgrade"
            | "expect"
            | "proxy-connection"
            | "proxy-authorization"
            | "proxy-authenticate"
            | "remuster-replay"
    )
}

pub fn has_events(reply: &HeaderMap) -> bool {
    let is_events = |kind: &[u8]| kind.to_ascii_lowercase().starts_with(b"text/event-stream");
    reply.get(header::CONTENT_TYPE).is_some_and(|kind| is_events(kind.as_bytes()))
}

/// Removes the hop-by-hop headers.
pub fn strip_hop(headers: &mut HeaderMap) {
    // Scanning a few headers costs less than looking each name up.
    let (mut first, mut others) = (None, Vec::new());
    for (name, value) in headers.iter().filter(|(name, _)| is_of_hop(name)) {
        if name == header::TRANSFER_ENCODING {
            others.push(header::CONTENT_LENGTH);
        } else if name == header::CONNECTION && value != "keep-alive" {
            let named = value.as_bytes().split(|&byte| byte == b',');
            others.extend(named.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()));
        }
        others.extend(first.replace(name.clone()));
    }
    for name in first.into_iter().chain(others) {
        headers.remove(name);
    }
}

/// Turns a client's request, whose body has been read, into one for an instance.
pub fn admit(request: &mut Parts, client: &HeaderValue, length: usize) {
    let headers = &mut request.headers;
    let has_body = length > 0 || matches!(request.method, Method::POST | Method::PUT);
    strip_hop(headers);
    if has_body && !headers.contains_key(header::CONTENT_LENGTH) {
        headers.insert(header::CONTENT_LENGTH, length.into());
    }
    if headers.keys().all(|name| name != header::HOST) {
        headers.insert(header::HOST, HeaderValue::from_static("localhost"));
    }
    headers.append(FORWARDED_FOR, client.clone());
    if request.uri.authority().is_some() {
        request.uri = request.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    request.version = Version::HTTP_11;
}

/// Replaces the path of `uri`. The query is kept, unless `path` has its own.
pub fn with_path(uri: &Uri, path: &str) -> Uri {
    let query = uri.query().filter(|_| !path.contains('?'));
    let text = query.map_or(path.to_owned(), |query| format!("{path}?{query}"));
    PathAndQuery::try_from(text).map_or_else(|_| uri.clone(), Uri::from)
}

/// Removes and returns the headers that only the last stage should see.
pub fn withhold(headers: &mut HeaderMap) -> HeaderMap {
    let mut withheld = HeaderMap::new();
    for name in FOR_LAST_STAGE {
        withheld.extend(headers.get_all(&name).iter().map(|value| (name.clone(), value.clone())));
        headers.remove(name);
    }
    withheld
}

/// Turns the request into one that posts a reply's body to the next stage.
pub fn carry_over(request: &mut Parts, reply: &HeaderMap, length: usize) {
    request.method = Method::POST;
    request.headers.insert(header::CONTENT_LENGTH, length.into());
    for name in OF_BODY {
        request.headers.remove(&name);
        request.headers.extend(reply.get(&name).map(|value| (name, value.clone())));
    }
}

#[test]
fn a_request_loses_what_concerns_its_connection() {
    let request = hyper::Request::post("http://example.test/a?b=1")
        .header("connection", "close, X-Private")
        .header("x-private", "1")
        .header("transfer-encoding", "chunked")
        .header("content-length", "99")
        .header("expect", "100-continue")
        .header("x-forwarded-for", "192.0.2.1")
        .header("authorization", "Bearer x");
    let (mut parts, ()) = request.body(()).unwrap().into_parts();
    admit(&mut parts, &HeaderValue::from_static("192.0.2.2"), 3);
    let lines = parts.headers.iter().map(|(k, v)| format!("{k}: {}", v.to_str().unwrap()));
    let mut lines: Vec<String> = lines.collect();
    lines.sort();
    let expected = [
        "authorization: Bearer x",
        "content-length: 3",
        "host: localhost",
        "x-forwarded-for: 192.0.2.1",
        "x-forwarded-for: 192.0.2.2",
    ];
    assert_eq!(lines, expected);
    assert_eq!(parts.uri, "/a?b=1");
    assert_eq!(with_path(&parts.uri, "/rank"), "/rank?b=1");
    assert_eq!(with_path(&parts.uri, "/rank?top=3"), "/rank?top=3");
}

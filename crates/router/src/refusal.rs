//! The replies that the router gives in an instance's place.

use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::{Response, StatusCode};
use serde_json::json;

use crate::body::Reply;

const LOST: &str = "lost";
const FATAL: &str = "fatal_request";

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    status: StatusCode,
    /// A one-word error type, for programs to match on.
    kind: &'static str,
    message: String,
    retry_after_s: Option<u32>,
}

impl Refusal {
    fn new(status: StatusCode, kind: &'static str, message: String) -> Refusal {
        Refusal { status, kind, message, retry_after_s: None }
    }

    pub fn bad_request(message: String) -> Refusal {
        Refusal::new(StatusCode::BAD_REQUEST, "bad_request", message)
    }

    pub fn too_slow(message: String) -> Refusal {
        Refusal::new(StatusCode::REQUEST_TIMEOUT, "too_slow", message)
    }

    pub fn too_large(message: String) -> Refusal {
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
    }

    /// The error for a request that has reached an instance, and so may have had effects.
    pub fn lost(message: String) -> Refusal {
        Refusal::new(StatusCode::BAD_GATEWAY, LOST, message)
    }

    pub fn fatal(message: String) -> Refusal {
        Refusal::new(StatusCode::BAD_GATEWAY, FATAL, message)
    }

    pub fn overloaded(message: String) -> Refusal {
        let refusal = Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "overloaded", message);
        Refusal { retry_after_s: Some(1), ..refusal }
    }

    pub fn out_of_memory() -> Refusal {
        Refusal::overloaded("the router holds as many bodies as it may".into())
    }

    pub fn unavailable(message: String) -> Refusal {
        let refusal = Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message);
        Refusal { retry_after_s: Some(5), ..refusal }
    }

    pub fn overdue(message: String) -> Refusal {
        Refusal::new(StatusCode::GATEWAY_TIMEOUT, "deadline", message)
    }

    pub fn because(self, more: &str) -> Refusal {
        Refusal { message: format!("{}; {more}", self.message), ..self }
    }

    pub fn into_message(self) -> String {
        self.message
    }

    pub fn is_lost(&self) -> bool {
        self.kind == LOST
    }

    /// The error in OpenAI's format, which its clients raise as an exception, even from within a stream.
    pub fn json(&self) -> String {
        let (message, code) = (&self.message, self.status.as_u16());
        json!({"error": {"message": message, "type": self.kind, "code": code}}).to_string()
    }

    pub fn into_response(self) -> Response<Reply> {
        let mut response = Response::new(Reply::Whole(Bytes::from(self.json() + "\n").into()));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert("remuster-error", HeaderValue::from_static(self.kind));
        headers.extend(self.retry_after_s.map(|seconds| (RETRY_AFTER, seconds.into())));
        if self.kind == FATAL {
            // OpenAI's clients would send it twice more, and each time as a request with no history.
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}

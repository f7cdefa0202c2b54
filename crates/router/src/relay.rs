//! Takes one request through the stages.

use std::rc::Rc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::http::request;
use hyper::{Method, Request, Response, Version};
use remuster_core::model::time::Span;
use tokio::time::{Instant, timeout_at};

use crate::body::{Held, Overflow, Reply};
use crate::exchange::Begun;
use crate::health::{Outcome, Route};
use crate::pool::Pool;
use crate::refusal::Refusal;
use crate::stage_request::StageRequest;
use crate::stream::Flow;
use crate::suspicion::History;
use crate::{headers, openai, stream};

/// How long a refused request's body is still read, for a client that reads no reply until it has sent it
/// all.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn handle(
    pool: &Rc<Pool>,
    client: &HeaderValue,
    request: Request<Incoming>,
) -> Response<Reply> {
    let (head, mut body) = request.into_parts();
    let expects = !body.is_end_stream() && head.headers.contains_key(hyper::header::EXPECT);
    match relay(pool, client, head, &mut body).await {
        Ok(mut response) => {
            let mut traffic = pool.traffic.borrow_mut();
            traffic.answered += 1;
            traffic.failed += u64::from(Outcome::of(response.status()) == Outcome::Failure);
            if pool.is_degraded.get() {
                response.headers_mut().insert(headers::STATE, HeaderValue::from_static("degraded"));
            }
            response
        }
        Err(refusal) => {
            pool.traffic.borrow_mut().refused += 1;
            let mut response = refusal.into_response();
            if body.size_hint().lower() > 0 {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            if !body.is_end_stream() && !expects {
                let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
                tokio::task::spawn_local(tokio::time::timeout(DISCARD_TIMEOUT, discard));
            }
            response
        }
    }
}

async fn relay(
    pool: &Rc<Pool>,
    client: &HeaderValue,
    mut head: request::Parts,
    body: &mut Incoming,
) -> Result<Response<Reply>, Refusal> {
    pool.check()?;
    if head.method == Method::CONNECT {
        return Err(Refusal::bad_request("this is no proxy, so it takes no CONNECT".into()));
    }
    let (service, mut now) = (pool.service(), Instant::now());
    let (stages, deadline) = (&service.stages, now + service.requests.deadline);
    let mut body = match body.is_end_stream() {
        true => Held::default(),
        false => read(pool, body, deadline).await.inspect(|_| now = Instant::now())?,
    };
    headers::admit(&mut head, client, body.bytes.len());
    let mut withheld = (stages.len() > 1).then(|| headers::withhold(&mut head.headers));
    let mut stage = 0;
    loop {
        let is_last = stage + 1 == stages.len();
        head.headers.extend(withheld.take_if(|_| is_last).unwrap_or_default());
        let path = stages[stage].path.as_deref().unwrap_or(head.uri.path());
        let mut history = History::new(Route::of(&head.method, path));
        let request = StageRequest {
            pool,
            stage,
            head: &head,
            body: &body.bytes,
            may_stream: is_last,
            deadline,
        };
        let (mut reply, begun, claim) = request.run(&mut history, now).await?;
        headers::strip_hop(&mut reply.headers);
        reply.version = Version::HTTP_11;
        let reply_body = match begun {
            Begun::Whole(next) if !is_last && reply.status.is_success() => {
                headers::carry_over(&mut head, &reply.headers, next.bytes.len());
                (body, stage, now) = (next, stage + 1, Instant::now());
                continue;
            }
            Begun::Whole(whole) => Reply::Whole(whole),
            Begun::Streaming(source, first) => {
                let flow = Flow::new(&reply, first, source, claim, now);
                match flow.may_be_continued() {
                    true => openai::reply(flow, head, body, history),
                    false => stream::reply(pool, flow.takes_events, flow),
                }
            }
        };
        return Ok(Response::from_parts(reply, reply_body));
    }
}

async fn read(pool: &Pool, body: &mut Incoming, deadline: Instant) -> Result<Held, Refusal> {
    let limit = pool.service().requests.body_bytes_max;
    let refuse = |overflow| match overflow {
        Overflow::Limit => Refusal::too_large(format!("a body may have at most {limit} bytes")),
        Overflow::Budget => Refusal::out_of_memory(),
    };
    if body.size_hint().lower() > limit {
        return Err(refuse(Overflow::Limit));
    }
    let gather = async {
        let mut whole = pool.budget.gather(limit);
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| Refusal::bad_request("the body is broken".into()))?;
            whole.push(frame.into_data().unwrap_or_default()).map_err(refuse)?;
        }
        Ok(whole.finish())
    };
    timeout_at(deadline, gather).await.unwrap_or_else(|_| {
        let deadline = Span(pool.service().requests.deadline);
        Err(Refusal::too_slow(format!("the body has not come within {deadline}")))
    })
}

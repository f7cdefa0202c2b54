//! Takes one request through the stages, and sends it again where an instance has failed it.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::http::{request, response};
use hyper::{Method, Request, Response, Uri, Version};
use remuster_core::model::service::Sighting;
use remuster_core::model::time::Span;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::body::{Held, Overflow, Reply};
use crate::exchange::{Begun, Miss, exchange, lives_on};
use crate::pool::{Claim, Pool};
use crate::refusal::Refusal;
use crate::suspicion::{Fall, History};
use crate::{headers, stream};

/// The least time for which a request is treated as a suspect. It lets the controller say why the instance
/// failed, and a quick instance come back.
const HOLD_MIN: Duration = Duration::from_secs(2);
/// A dropped request is resent once to the same instance, which may only have closed an idle connection, and
/// once to another.
const DROPS_MAX: u32 = 3;
/// The pause after an error that the next try might hit again at once.
const UNREACHED_PAUSE: Duration = Duration::from_millis(20);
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
            pool.traffic.borrow_mut().answered += 1;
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
    let (stages, mut now) = (&pool.service.stages, Instant::now());
    let deadline = now + pool.service.requests.deadline;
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
        let uri = stages[stage].path.as_ref().map(|path| headers::with_path(&head.uri, path));
        let errand =
            StageRequest { pool, stage, head: &head, uri, body: &body.bytes, is_last, deadline };
        let (mut reply, begun, claim) = errand.run(now).await?;
        headers::strip_hop(&mut reply.headers);
        reply.version = Version::HTTP_11;
        let reply_body = match begun {
            Begun::Whole(next) if !is_last && reply.status.is_success() => {
                headers::carry_over(&mut head, &reply.headers, next.bytes.len());
                (body, stage, now) = (next, stage + 1, Instant::now());
                continue;
            }
            Begun::Whole(whole) => Reply::Whole(whole),
            Begun::Streaming(source, first) => stream::reply(&reply.headers, first, source, claim),
        };
        return Ok(Response::from_parts(reply, reply_body));
    }
}

async fn read(pool: &Pool, body: &mut Incoming, deadline: Instant) -> Result<Held, Refusal> {
    let limit = pool.service.requests.body_bytes_max;
    let refuse = |overflow| match overflow {
        Overflow::Limit => Refusal::too_large(format!("a body may have at most {limit} bytes")),
        Overflow::Budget => out_of_memory(),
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
        let deadline = Span(pool.service.requests.deadline);
        Err(Refusal::too_slow(format!("the body has not come within {deadline}")))
    })
}

fn out_of_memory() -> Refusal {
    Refusal::overloaded("the router holds as many bodies as it may".into())
}

/// One request at one stage.
struct StageRequest<'a> {
    pool: &'a Rc<Pool>,
    stage: usize,
    head: &'a request::Parts,
    /// The URI that replaces the head's, if the stage has a path of its own.
    uri: Option<Uri>,
    body: &'a Bytes,
    is_last: bool,
    deadline: Instant,
}

type Answer = (response::Parts, Begun, Claim);
/// The result of a send. It has a second claim if a hedged request to another instance replied first.
type Sent = Result<(response::Parts, Begun, Option<Claim>), Miss>;

fn own((head, begun): (response::Parts, Begun)) -> (response::Parts, Begun, Option<Claim>) {
    (head, begun, None)
}

impl StageRequest<'_> {
    fn request(&self, sent: u32) -> Request<Full<Bytes>> {
        let mut request = Request::new(Full::new(self.body.clone()));
        *request.method_mut() = self.head.method.clone();
        *request.uri_mut() = self.uri.as_ref().unwrap_or(&self.head.uri).clone();
        *request.headers_mut() = self.head.headers.clone();
        if sent > 0 {
            request.headers_mut().insert(headers::REPLAY, sent.into());
        }
        request
    }

    async fn run(&self, mut now: Instant) -> Result<Answer, Refusal> {
        let (pool, service) = (self.pool, &self.pool.service);
        let (mut history, mut sent, mut drops) = (History::default(), 0, 0);
        let mut exhausted_since = None;
        loop {
            let claim = match pool.try_acquire(self.stage, &history)? {
                Some(claim) => claim,
                None => {
                    let claim = Box::pin(pool.wait(self.stage, &history, self.deadline)).await?;
                    now = Instant::now();
                    claim
                }
            };
            let miss = match self.send(&claim, &mut history, sent, now).await? {
                Ok((head, begun, other)) => return Ok((head, begun, other.unwrap_or(claim))),
                Err(Miss::Dropped) if service.requests.replay && !self.is_idempotent() => {
                    Box::pin(self.await_fall(&claim)).await?
                }
                Err(miss) => miss,
            };
            let (serial, name) = (claim.instance.target.serial, &claim.instance.target.name);
            let had_dropped = history.preferred.take() == Some(serial);
            let sent_at = std::mem::replace(&mut now, Instant::now());
            match &miss {
                Miss::Overflow(Overflow::Budget) => return Err(out_of_memory()),
                Miss::Overflow(Overflow::Limit) => {
                    let limit = service.requests.body_bytes_max;
                    return Err(Refusal::lost(format!("{name} replied with over {limit} bytes")));
                }
                Miss::Fell | Miss::Dropped if !service.requests.replay => {
                    let cause = format!("{name} failed while it held this request; replay is off");
                    return Err(Refusal::lost(cause));
                }
                Miss::Dropped if drops + 1 == DROPS_MAX => {
                    return Err(Refusal::lost(format!("{name} hung up without a whole reply")));
                }
                Miss::Dropped if drops == 0 => (drops, history.preferred) = (1, Some(serial)),
                Miss::Dropped => (drops, history.avoided) = (drops + 1, Some(serial)),
                Miss::Stale => history.preferred = had_dropped.then_some(serial),
                Miss::Refused if !had_dropped => {}
                Miss::Fell | Miss::Refused => self.note_fall(&mut history, &claim, sent_at),
                Miss::Exhausted(cause) => {
                    let until = *exhausted_since.get_or_insert(now) + service.requests.wait;
                    if until.min(self.deadline) <= now {
                        return Err(Refusal::overloaded(cause.clone()));
                    }
                    sleep(UNREACHED_PAUSE).await;
                }
                Miss::Unreached => {
                    history.avoided = Some(serial);
                    sleep(UNREACHED_PAUSE).await;
                }
            }
            if matches!(miss, Miss::Fell | Miss::Dropped) {
                pool.traffic.borrow_mut().replayed += u64::from(sent == 0);
                sent += 1;
            }
            if self.deadline <= now {
                return Err(self.overdue());
            }
        }
    }

    /// Whether the request may be sent again while the instance that has had it is alive.
    fn is_idempotent(&self) -> bool {
        self.pool.service.requests.idempotent || self.head.method.is_idempotent()
    }

    /// After a hang-up on a request that may have had effects, finds out whether the instance lives.
    /// If it does, the request is refused.
    async fn await_fall(&self, claim: &Claim) -> Result<Miss, Refusal> {
        let lives = tokio::select! {
            biased;
            () = claim.instance.failure() => false,
            lives = lives_on(claim) => lives,
            () = sleep_until(self.deadline) => true,
        };
        let (name, method) = (&claim.instance.target.name, &self.head.method);
        let cause = format!(
            "{name} hung up without a whole reply; it lives, so this {method} is not sent again"
        );
        if lives { Err(Refusal::lost(cause)) } else { Ok(Miss::Fell) }
    }

    fn overdue(&self) -> Refusal {
        let service = &self.pool.service;
        let (name, deadline) = (&service.stages[self.stage].name, Span(service.requests.deadline));
        Refusal::overdue(format!("the stage {name} has not replied within {deadline}"))
    }

    async fn send(
        &self,
        claim: &Claim,
        history: &mut History,
        sent: u32,
        now: Instant,
    ) -> Result<Sent, Refusal> {
        let instance = &claim.instance;
        let mut first = pin!(exchange(claim, self.request(sent), now, !self.is_last));
        let ticks = instance.ticks.get();
        let prompt = poll_fn(|cx| match first.as_mut().poll(cx) {
            Poll::Pending if instance.ticks.get() != ticks => Poll::Ready(None),
            poll => poll.map(Some),
        });
        match prompt.await {
            Some(result) => Ok(result.map(own)),
            None => Box::pin(self.await_late(first, claim, history, sent, now)).await,
        }
    }

    async fn await_late(
        &self,
        mut first: impl Future<Output = Result<(response::Parts, Begun), Miss>> + Unpin,
        claim: &Claim,
        history: &mut History,
        sent: u32,
        now: Instant,
    ) -> Result<Sent, Refusal> {
        let (service, instance) = (&self.pool.service, &claim.instance);
        let silent_at = self.deadline.min(now + service.hang_timeout);
        if let Ok(result) = timeout_at(silent_at, &mut first).await {
            return Ok(result.map(own));
        }
        let signs = instance.signs.get();
        tokio::select! {
            biased;
            result = first => Ok(result.map(own)),
            () = sleep_until(self.deadline) => Err(self.overdue()),
            Some((head, begun, other)) = self.hedge(claim, history, sent + 1) => {
                // The instance counts as stuck only when it is overtaken twice with no reply between. One
                // slow request proves nothing.
                if instance.overtaken.replace(Some(signs)) == Some(instance.signs.get()) {
                    self.pool.sight(instance, Sighting::Stuck);
                }
                Ok(Ok((head, begun, Some(other))))
            }
        }
    }

    /// Sends the request to a second instance too, if the first is alive but silent. The first may only be
    /// slow, so it keeps the request, and the earlier reply is used.
    async fn hedge(&self, first: &Claim, history: &mut History, sent: u32) -> Option<Answer> {
        let (service, serial) = (&self.pool.service, first.instance.target.serial);
        (service.requests.replay && self.is_idempotent() && history.falls.is_empty())
            .then_some(())?;
        let elsewhere = History { avoided: Some(serial), ..History::default() };
        loop {
            // A suspected instance may soon be found frozen, and its requests must then be replayed with
            // caution.
            if first.instance.doubts.get() == 0
                && let Some(claim) = self.pool.try_acquire(self.stage, &elsewhere).ok()?
                && claim.instance.target.serial != serial
            {
                self.pool.traffic.borrow_mut().replayed += u64::from(sent == 1);
                let now = Instant::now();
                match exchange(&claim, self.request(sent), now, !self.is_last).await {
                    Ok((head, begun)) => return Some((head, begun, claim)),
                    Err(Miss::Fell) => self.note_fall(history, &claim, now),
                    Err(_) => {}
                }
                return None;
            }
            sleep(service.hang_timeout / 8).await;
        }
    }

    /// Records that the request's instance has failed. A request that has run for long is held back longer,
    /// since a wait for a new instance adds relatively little to it.
    fn note_fall(&self, history: &mut History, claim: &Claim, sent_at: Instant) {
        let (serial, now) = (claim.instance.target.serial, Instant::now());
        let longest = (self.pool.service.requests.wait / 2).min((self.deadline - now) / 4);
        history.hold = HOLD_MIN.max(now - sent_at).min(longest);
        history.falls.push(Fall { serial, at: now, alone: claim.is_only_suspect() });
    }
}

//! Gets one request answered by one stage, and sends it again where an instance has failed it.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::http::{request, response};
use hyper::{Request, StatusCode};
use remuster_core::model::service::Sighting;
use remuster_core::model::time::Span;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::body::Overflow;
use crate::claim::Claim;
use crate::exchange::{Begun, Miss, exchange, lives_on};
use crate::headers;
use crate::pool::Pool;
use crate::refusal::Refusal;
use crate::suspicion::{Fall, History, SETTLED_AFTER};

/// The least time for which a request is treated as a suspect. It lets the controller say why the instance
/// failed, and a quick instance come back.
const HOLD_MIN: Duration = Duration::from_secs(2);
/// A dropped request is resent once to the same instance, which may only have closed an idle connection, and
/// once to another.
const DROPS_MAX: u32 = 3;
/// The pause after an error that the next try might hit again at once.
const UNREACHED_PAUSE: Duration = Duration::from_millis(20);
/// If this many instances answer 503, the stage is full, and more tries would only add to its load.
const REFUSALS_MAX: usize = 3;

/// One request at one stage.
pub struct StageRequest<'a> {
    pub pool: &'a Rc<Pool>,
    pub stage: usize,
    pub head: &'a request::Parts,
    pub body: &'a Bytes,
    /// Whether a successful reply may be returned before it is whole.
    pub may_stream: bool,
    pub deadline: Instant,
}

type Answer = (response::Parts, Begun, Claim);
/// The result of a send. It has a second claim if a hedged request to another instance replied first.
type Sent = Result<(response::Parts, Begun, Option<Claim>), Miss>;

fn own((head, begun): (response::Parts, Begun)) -> (response::Parts, Begun, Option<Claim>) {
    (head, begun, None)
}

impl StageRequest<'_> {
    pub fn request(&self, claim: &Claim, sent: u32) -> Request<Full<Bytes>> {
        let mut request = Request::new(Full::new(self.body.clone()));
        *request.method_mut() = self.head.method.clone();
        *request.uri_mut() = match &claim.instance.spec.path {
            Some(path) => headers::with_path(&self.head.uri, path),
            None => self.head.uri.clone(),
        };
        *request.headers_mut() = self.head.headers.clone();
        if sent > 0 {
            request.headers_mut().insert(headers::REPLAY, sent.into());
        }
        request
    }

    pub async fn run(&self, history: &mut History, mut now: Instant) -> Result<Answer, Refusal> {
        let (pool, service) = (self.pool, self.pool.service());
        let (mut sent, mut drops) = (history.falls.len() as u32, 0);
        let mut exhausted_since = None;
        loop {
            let claim = match pool.try_acquire(self.stage, history)? {
                Some(claim) => claim,
                None => {
                    let claim = Box::pin(pool.wait(self.stage, history, self.deadline)).await?;
                    now = Instant::now();
                    claim
                }
            };
            let miss = match self.send(&claim, history, sent, now).await? {
                Ok((head, begun, other)) => {
                    let claim = other.unwrap_or(claim);
                    if head.status == StatusCode::SERVICE_UNAVAILABLE
                        && self.tries_elsewhere(history, &claim)
                    {
                        now = Instant::now();
                        continue;
                    }
                    return Ok((head, begun, claim));
                }
                // A server that is told to stop may hang up well before its port closes.
                Err(Miss::Dropped) if claim.instance.is_leaving() => Miss::Fell,
                Err(Miss::Dropped) if service.requests.replay && !self.is_idempotent() => {
                    Box::pin(self.await_fall(&claim)).await?
                }
                Err(miss) => miss,
            };
            let (serial, name) = (claim.instance.target.serial, &claim.instance.target.name);
            let had_dropped = history.preferred.take() == Some(serial);
            let sent_at = std::mem::replace(&mut now, Instant::now());
            match &miss {
                Miss::Overflow(Overflow::Budget) => return Err(Refusal::out_of_memory()),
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
                Miss::Fell | Miss::Refused => note_fall(history, &claim, sent_at, self.deadline),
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

    /// Notes that an instance has answered 503, and so has not acted on the request. Returns whether another is
    /// to get it.
    fn tries_elsewhere(&self, history: &mut History, claim: &Claim) -> bool {
        history.refused_by.push(claim.instance.target.serial);
        let goes_on = self.pool.service().requests.replay
            && history.refused_by.len() < REFUSALS_MAX
            && self.pool.has_untried(self.stage, history);
        self.pool.traffic.borrow_mut().replayed +=
            u64::from(goes_on && history.refused_by.len() == 1);
        goes_on
    }

    /// Whether the request may be sent again while the instance that has had it is alive.
    fn is_idempotent(&self) -> bool {
        self.pool.service().requests.idempotent || self.head.method.is_idempotent()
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
        let service = self.pool.service();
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
        let mut first = pin!(exchange(claim, self.request(claim, sent), now, !self.may_stream));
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
        let (service, instance) = (self.pool.service(), &claim.instance);
        let silent_at = self.deadline.min(now + service.hang_timeout);
        if let Ok(result) = timeout_at(silent_at, &mut first).await {
            return Ok(result.map(own));
        }
        let progress = || Some((claim.route, claim.record().progress.get()));
        let before = progress();
        tokio::select! {
            biased;
            result = first => Ok(result.map(own)),
            () = sleep_until(self.deadline) => Err(self.overdue()),
            Some((head, begun, other)) = self.hedge(claim, history, sent + 1) => {
                // The instance counts as stuck only when it is overtaken twice with no reply between. One
                // slow request proves nothing.
                if instance.overtaken.replace(before) == progress() {
                    self.pool.sight(instance, Sighting::Stuck);
                }
                Ok(Ok((head, begun, Some(other))))
            }
        }
    }

    /// Sends the request to a second instance too, if the first is alive but silent. The first may only be
    /// slow, so it keeps the request, and the earlier reply is used.
    async fn hedge(&self, first: &Claim, history: &mut History, sent: u32) -> Option<Answer> {
        let (service, serial) = (self.pool.service(), first.instance.target.serial);
        (service.requests.replay && self.is_idempotent() && history.falls.is_empty())
            .then_some(())?;
        let elsewhere = History { avoided: Some(serial), ..History::new(history.route) };
        loop {
            // A suspected instance may soon be found frozen, and its requests must then be replayed with
            // caution.
            if first.instance.doubts.get() == 0
                && let Some(claim) = self.pool.try_acquire(self.stage, &elsewhere).ok()?
                && claim.instance.target.serial != serial
            {
                self.pool.traffic.borrow_mut().replayed += u64::from(sent == 1);
                let now = Instant::now();
                match exchange(&claim, self.request(&claim, sent), now, !self.may_stream).await {
                    Ok((head, begun)) => return Some((head, begun, claim)),
                    Err(Miss::Fell) => note_fall(history, &claim, now, self.deadline),
                    Err(_) => {}
                }
                return None;
            }
            sleep(service.hang_timeout / 8).await;
        }
    }
}

/// Records that the request's instance has failed. A request that has run for long is held back longer, since a
/// wait for a new instance adds relatively little to it.
pub fn note_fall(history: &mut History, claim: &Claim, sent_at: Instant, deadline: Instant) {
    let (instance, now) = (&claim.instance, Instant::now());
    if instance.is_leaving() {
        return history.avoided = Some(instance.target.serial);
    }
    let longest = (claim.pool.service().requests.wait / 2).min((deadline - now) / 4);
    history.hold = HOLD_MIN.max(now - sent_at).min(longest);
    // When a freeze began is not known, so it clears no request.
    let has_hung = matches!(instance.sighting(), Sighting::Frozen | Sighting::Stuck);
    let settled = Some(sent_at).filter(|_| now - sent_at >= SETTLED_AFTER && !has_hung);
    instance.latest_settled.update(|latest| latest.max(settled));
    let (serial, latest_settled) = (instance.target.serial, instance.latest_settled.clone());
    history.falls.push(Fall {
        serial,
        at: now,
        alone: claim.is_only_suspect(),
        settled,
        latest_settled,
    });
}

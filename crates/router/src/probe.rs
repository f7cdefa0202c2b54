//! Probes an instance for all its life, and judges it by that and by its replies.

use std::rc::Rc;
use std::time::Duration;

use http_body_util::Full;
use hyper::header::{CONNECTION, HOST};
use hyper::{Request, StatusCode};
use tokio::time::{Instant, sleep, timeout};

use crate::connection::Connection;
use crate::health::{Route, Verdict};
use crate::instance::Instance;
use crate::pool::Pool;
use crate::watch::tick;

/// Most model servers answer here, and with 503 while they load. One that does not know the path is ready.
const USUAL_PATH: &str = "/health";
const PAUSE_FIRST: Duration = Duration::from_millis(5);
/// Connecting to a closed port costs nothing, so it is tried more often than a request, which the instance
/// logs.
pub const CONNECT_EVERY: Duration = Duration::from_millis(25);
const STARTING_EVERY: Duration = Duration::from_millis(250);
const PASSING_EVERY: Duration = Duration::from_secs(5);
const FAILING_EVERY: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
/// Where all instances fail their probes, the cause is probably elsewhere. So one is replaced to find out, and
/// only after this many times the usual wait.
const WAITS_IF_ALL_FAIL: u32 = 4;

enum Answer {
    Status(StatusCode),
    HungUp,
    Silent,
    Unreached,
}

/// As in Kubernetes, any status from 200 to 399 passes.
fn passes(status: StatusCode) -> bool {
    (200..400).contains(&status.as_u16())
}

async fn ask(instance: &Instance, path: &str) -> Answer {
    let Ok(mut connection) = Connection::open(instance.address).await else {
        return Answer::Unreached;
    };
    let request =
        Request::get(path).header(HOST, &instance.target.address).header(CONNECTION, "close");
    let Ok(request) = request.body(Full::default()) else { return Answer::HungUp };
    match timeout(TIMEOUT, connection.send(request)).await {
        Ok(Ok(reply)) => Answer::Status(reply.status()),
        Ok(Err(_)) => Answer::HungUp,
        Err(_) => Answer::Silent,
    }
}

pub async fn await_ready(instance: &Instance) {
    let (probe, mut pause) = (instance.spec.probe.as_deref(), PAUSE_FIRST);
    loop {
        let longest = match (ask(instance, probe.unwrap_or(USUAL_PATH)).await, probe) {
            (Answer::Status(status), Some(_)) if passes(status) => return,
            (Answer::Status(status), None) if status != StatusCode::SERVICE_UNAVAILABLE => return,
            (Answer::HungUp, None) => return,
            (Answer::Unreached, _) => CONNECT_EVERY,
            _ => STARTING_EVERY,
        };
        sleep(pause).await;
        pause = longest.min(pause * 2);
    }
}

/// Probes a ready instance now and then, and at once after it has failed a request.
pub async fn keep_probing(pool: &Rc<Pool>, instance: &Instance) {
    let spec = &instance.spec;
    let Some(path) = spec.probe.as_deref().or(spec.is_openai.then_some(USUAL_PATH)) else { return };
    let (mut probed_at, mut failures) = (Instant::now(), 0);
    loop {
        sleep(tick(pool)).await;
        let every = if instance.fails_probe.get() { FAILING_EVERY } else { PASSING_EVERY };
        let is_due = probed_at.elapsed() >= every.min(pool.service().unhealthy_timeout / 4);
        if !is_due && instance.failures.get() == failures {
            continue;
        }
        failures = instance.failures.get();
        // A server with one thread is silent while it works. Whether it has frozen is found out elsewhere.
        if let Answer::Status(status) = ask(instance, path).await {
            let fails = !passes(status) && (spec.probe.is_some() || status.is_server_error());
            if instance.fails_probe.replace(fails) != fails {
                pool.review();
            }
        }
        probed_at = Instant::now();
    }
}

/// Keeps the instance's verdict current.
pub async fn judge(pool: &Rc<Pool>, instance: &Instance) {
    // For how long its probe has failed, and for how much of that a peer's has passed.
    let (mut failing, mut failing_alone) = (Duration::ZERO, Duration::ZERO);
    // For how long it has held requests, and until when it counts as busy if that was long.
    let (mut loaded, mut busy_until) = (Duration::ZERO, Instant::now());
    loop {
        let tick = tick(pool);
        sleep(tick).await;
        let (service, has_sound_peer) = (pool.service(), pool.has_sound_peer(instance));
        (failing, failing_alone) = match (instance.is_failing_probes(), has_sound_peer) {
            (false, _) => (Duration::ZERO, Duration::ZERO),
            (true, false) => (failing + tick, Duration::ZERO),
            (true, true) => (failing + tick, failing_alone + tick),
        };
        // An instance may refuse work because it is full. It must not lose a long request for that, and afterwards
        // needs time to show that it works.
        let now = Instant::now();
        loaded = if instance.load.get() > 0 { loaded + tick } else { Duration::ZERO };
        if loaded >= service.unhealthy_timeout / 2 {
            busy_until = now + service.unhealthy_timeout;
        }
        let patience = match loaded.is_zero() && now >= busy_until {
            true => service.unhealthy_timeout,
            false => service.unhealthy_timeout.max(service.hang_timeout),
        };
        let is_first_to_go =
            || failing >= WAITS_IF_ALL_FAIL * patience && pool.is_first_of_all(instance);
        let by_probe = match has_sound_peer {
            _ if failing.is_zero() => Verdict::Sound,
            true if failing_alone >= patience => Verdict::Failing,
            false if is_first_to_go() => Verdict::Failing,
            _ => Verdict::Unready,
        };
        let by_replies =
            Route::all().map(|route| instance.record(route).verdict(now, patience)).max();
        let verdict = by_probe.max(by_replies.filter(|_| has_sound_peer).unwrap_or_default());
        if instance.verdict.replace(verdict) != verdict {
            pool.review();
        }
    }
}

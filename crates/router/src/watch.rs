//! Finds out whether an instance and its node are still alive, and whether its work goes on.
//!
//! Waits are counted in ticks, so that time in which the router was suspended does not count.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use remuster_core::model::service::Sighting;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::health::{ROUTES, Route};
use crate::instance::{Counted, Instance};
use crate::pool::Pool;
use crate::probe::{self, CONNECT_EVERY};

const TICK_MAX: Duration = Duration::from_millis(250);
/// How many more requests a silent instance must get before it counts as stuck, when no peer is answering. It
/// exceeds the times that clients retry one slow request.
const FURTHER_REQUESTS_ALONE: u64 = 5;
/// Nothing listens on this port, so a live kernel refuses at once, however busy its instance is.
const CLOSED_PORT: u16 = 1;

#[derive(Debug, PartialEq)]
pub enum Answer {
    Alive,
    Closed,
}

pub async fn watch(pool: Rc<Pool>, instance: Rc<Instance>) {
    let tend = async {
        if !instance.target.proven {
            probe::await_ready(&instance).await;
            pool.sight(&instance, Sighting::Ready);
        }
        let (pool, instance) = (&pool, &*instance);
        tokio::join!(
            probe::keep_probing(pool, instance),
            probe::judge(pool, instance),
            watch_process(pool, instance),
            watch_replies(pool, instance),
            watch_node(pool, instance)
        );
    };
    let finished = async {
        while !instance.is_finished() {
            let is_starting = instance.sighting() == Sighting::Starting;
            sleep(if is_starting { CONNECT_EVERY } else { tick(&pool) }).await;
            instance.tick(Instant::now());
        }
    };
    tokio::select! {
        () = tend => {}
        () = finished => {}
    }
}

pub fn tick(pool: &Pool) -> Duration {
    let service = pool.service();
    TICK_MAX.min(service.hang_timeout.min(service.requests.deadline) / 8)
}

/// Connects, sends nothing and hangs up. A running server then hangs up too, and logs nothing. For a frozen
/// server the kernel accepts the connection, so this never returns.
pub async fn knock(pool: &Pool, address: SocketAddr) -> Answer {
    let mut was_reset = false;
    loop {
        let heard = async {
            let mut stream = TcpStream::connect(address).await?;
            stream.shutdown().await?;
            stream.read(&mut [0]).await
        };
        match heard
            .await
            .inspect_err(|error| drop(pool.note_error(error)))
            .map_err(|error| error.kind())
        {
            Ok(_) => return Answer::Alive,
            Err(ErrorKind::ConnectionRefused) => return Answer::Closed,
            // A process that is dying resets once, and then refuses. Some servers always reset.
            Err(ErrorKind::ConnectionReset | ErrorKind::NotConnected | ErrorKind::BrokenPipe) => {
                if std::mem::replace(&mut was_reset, true) {
                    return Answer::Alive;
                }
            }
            Err(_) => sleep(TICK_MAX).await,
        }
    }
}

/// For how long the instance may take no connection while it is silent. A server with one thread takes none
/// during a long request, so the early timeout needs evidence that this is not such a case.
fn freeze_timeout(pool: &Pool, instance: &Instance) -> Duration {
    let is_known =
        |route| instance.load.get() <= pool.totals(instance, route).accepts_at_load.get();
    let service = pool.service();
    service
        .early_hang_timeout
        .filter(|_| instance.loaded_routes().all(is_known))
        .unwrap_or(service.hang_timeout)
}

/// Calls [`knock`] when an instance owes a reply and is silent. If it stays silent, it is frozen.
async fn watch_process(pool: &Rc<Pool>, instance: &Instance) {
    // The instance's signs before the last knock that it answered, and the work that it had by then.
    let mut answered: Option<(u64, u32, Vec<Route>)> = None;
    loop {
        let (signs, asked, tick) = (instance.signs.get(), instance.asked.get(), tick(pool));
        let work = (instance.load.get(), Vec::from_iter(instance.loaded_routes()));
        let is_silent = || instance.signs.get() == signs && instance.blocked.get() == 0;
        sleep(tick).await;
        if let Some((_, load, routes)) = answered.take().filter(|own| own.0 == instance.signs.get())
        {
            for route in routes.into_iter().filter(|_| instance.load.get() >= load) {
                pool.totals(instance, route).accepts_at_load.update(|known| known.max(load));
            }
        }
        // The instance also owes replies to requests whose clients have stopped waiting.
        let owes = instance.load.get() > 0 || instance.asked.get() != asked;
        if !(owes && is_silent()) {
            continue;
        }
        let patience = async {
            let (mut silence, mut _doubt) = (Duration::ZERO, None);
            while is_silent() {
                sleep(tick).await;
                silence = if pool.is_exhausted() { Duration::ZERO } else { silence + tick };
                _doubt.get_or_insert_with(|| Counted::new(&instance.doubts));
                if silence >= freeze_timeout(pool, instance) && is_silent() && instance.is_ready() {
                    pool.sight(instance, Sighting::Frozen);
                }
            }
        };
        let answer = tokio::select! {
            biased;
            answer = knock(pool, instance.address) => answer,
            () = patience => Answer::Alive,
        };
        match answer {
            Answer::Closed => pool.sight(instance, Sighting::Closed),
            Answer::Alive if instance.sighting() == Sighting::Frozen => {
                pool.sight(instance, Sighting::Ready)
            }
            Answer::Alive => answered = is_silent().then_some((signs, work.0, work.1)),
        }
    }
}

/// For how long an instance has owed replies on a route, with no progress there.
#[derive(Clone, Copy, Default)]
struct Silence {
    progress: u64,
    length: Duration,
    /// The instance's requests and the stage's progress when the silence became too long.
    overdue: Option<(u64, u64)>,
}

/// Finds an instance that runs, and yet answers none of the requests that it keeps getting on some route. A few
/// that are slow prove nothing, unless its peers are answering meanwhile.
async fn watch_replies(pool: &Rc<Pool>, instance: &Instance) {
    let mut silences = [Silence::default(); ROUTES];
    loop {
        let (service, tick) = (pool.service(), tick(pool));
        let hang = service.hang_timeout;
        sleep(tick).await;
        let is_free = instance.blocked.get() == 0 && !pool.is_exhausted();
        for (route, silence) in Route::all().zip(&mut silences) {
            let (record, totals) = (instance.record(route), pool.totals(instance, route));
            if record.progress.get() != silence.progress {
                *silence = Silence { progress: record.progress.get(), ..Silence::default() };
                continue;
            }
            let owes = is_free && record.load.get() > 0;
            silence.length += if owes { tick } else { Duration::ZERO };
            if silence.length < hang {
                continue;
            }
            let (asked, of_stage) =
                *silence.overdue.get_or_insert((record.asked.get(), totals.progress.get()));
            let further =
                if totals.progress.get() == of_stage { FURTHER_REQUESTS_ALONE } else { 1 };
            if owes
                && silence.length >= 2 * hang
                && record.asked.get() >= asked + further
                && instance.is_ready()
            {
                pool.sight(instance, Sighting::Stuck);
            }
        }
        if instance.sighting() == Sighting::Stuck {
            // If nothing has replaced it by then, it gets another chance.
            sleep(hang).await;
            pool.sight(instance, Sighting::Ready);
            silences = [Silence::default(); ROUTES];
        }
    }
}

/// Finds a lost node, by connecting to a closed port. Where a firewall always blocks that, the instance is
/// found frozen instead.
async fn watch_node(pool: &Rc<Pool>, instance: &Instance) {
    let (address, lease) =
        (SocketAddr::new(instance.address.ip(), CLOSED_PORT), pool.service().lease);
    let tick = (lease / 5).min(Duration::from_secs(1));
    let (mut silence, mut _doubt) = (None, None);
    while !address.ip().is_loopback() {
        let signs = instance.signs.get();
        let (knock, ()) = tokio::join!(timeout(tick, TcpStream::connect(address)), sleep(tick));
        let refused = |error: &std::io::Error| error.kind() == ErrorKind::ConnectionRefused;
        if matches!(&knock, Ok(Err(error)) if pool.note_error(error).is_some()) {
            continue;
        }
        if knock.is_ok_and(|knock| knock.as_ref().err().is_none_or(refused)) {
            (silence, _doubt) = (Some(Duration::ZERO), None);
            if instance.sighting() == Sighting::Unreachable {
                pool.sight(instance, Sighting::Ready);
            }
        } else if instance.signs.get() != signs {
            (silence, _doubt) = (silence.map(|_| Duration::ZERO), None);
        } else if let Some(silence) = &mut silence {
            *silence += tick;
            _doubt.get_or_insert_with(|| Counted::new(&instance.doubts));
            if *silence >= lease {
                pool.sight(instance, Sighting::Unreachable);
            }
        }
    }
}

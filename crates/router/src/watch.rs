//! Finds out whether an instance is ready, and whether it and its node are still alive.
//!
//! Waits are counted in ticks, so that time in which the router was suspended does not count.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use http_body_util::Full;
use hyper::Request;
use hyper::header::HOST;
use remuster_core::model::service::Sighting;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::connection::Connection;
use crate::instance::{Counted, Instance};
use crate::pool::Pool;

const PROBE_FIRST: Duration = Duration::from_millis(5);
/// Connecting to a closed port costs nothing, so it is tried more often than a request, which the instance
/// logs.
const CONNECT_EVERY: Duration = Duration::from_millis(25);
const REQUEST_EVERY: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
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
            await_ready(&instance, pool.service.stages[instance.stage].probe.as_deref()).await;
            pool.sight(&instance, Sighting::Ready);
        }
        let (pool, instance) = (&pool, &*instance);
        tokio::join!(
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

fn tick(pool: &Pool) -> Duration {
    TICK_MAX.min(pool.service.hang_timeout.min(pool.service.requests.deadline) / 8)
}

async fn await_ready(instance: &Instance, probe: Option<&str>) {
    let mut pause = PROBE_FIRST;
    loop {
        let longest = match (Connection::open(instance.address).await, probe) {
            (Err(_), _) => CONNECT_EVERY,
            (Ok(_), None) => return,
            (Ok(mut connection), Some(path)) => {
                let request = Request::get(path).header(HOST, &instance.target.address);
                let Ok(request) = request.body(Full::default()) else { return };
                let reply = timeout(PROBE_TIMEOUT, connection.send(request)).await;
                // As in Kubernetes, any status from 200 to 399 passes.
                if matches!(reply, Ok(Ok(own)) if (200..400).contains(&own.status().as_u16())) {
                    return;
                }
                REQUEST_EVERY
            }
        };
        sleep(pause).await;
        pause = longest.min(pause * 2);
    }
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

/// Calls [`knock`] when an instance owes a reply and is silent. If it stays silent, it is frozen.
async fn watch_process(pool: &Rc<Pool>, instance: &Instance) {
    let (hang, tick) = (pool.service.hang_timeout, tick(pool));
    loop {
        let (signs, asked) = (instance.signs.get(), instance.asked.get());
        let is_silent = || instance.signs.get() == signs && instance.blocked.get() == 0;
        sleep(tick).await;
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
                if silence >= hang && is_silent() && instance.is_ready() {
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
            Answer::Alive => {}
        }
    }
}

/// Finds an instance that runs, and yet answers none of the requests that it keeps getting. A few
/// that are slow prove nothing, unless its peers are answering meanwhile.
async fn watch_replies(pool: &Rc<Pool>, instance: &Instance) {
    let (hang, tick) = (pool.service.hang_timeout, tick(pool));
    loop {
        let (signs, mut silence, mut overdue) = (instance.signs.get(), Duration::ZERO, None);
        while instance.signs.get() == signs && instance.sighting() != Sighting::Stuck {
            sleep(tick).await;
            let owes =
                instance.load.get() > 0 && instance.blocked.get() == 0 && !pool.is_exhausted();
            silence += if owes { tick } else { Duration::ZERO };
            if silence < hang || instance.signs.get() != signs {
                continue;
            }
            let peers = pool.signs_of_peers(instance);
            let (asked, peers_then) = *overdue.get_or_insert((instance.asked.get(), peers));
            let further = if peers == peers_then { FURTHER_REQUESTS_ALONE } else { 1 };
            if silence >= 2 * hang && instance.asked.get() >= asked + further && instance.is_ready()
            {
                pool.sight(instance, Sighting::Stuck);
            }
        }
        if instance.sighting() == Sighting::Stuck {
            // If nothing has replaced it by then, it gets another chance.
            sleep(hang).await;
            pool.sight(instance, Sighting::Ready);
        }
    }
}

/// Finds a lost node, by connecting to a closed port. Where a firewall always blocks that, the instance is
/// found frozen instead.
async fn watch_node(pool: &Rc<Pool>, instance: &Instance) {
    let (address, lease) =
        (SocketAddr::new(instance.address.ip(), CLOSED_PORT), pool.service.lease);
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

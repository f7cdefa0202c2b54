//! Stands in for a kubelet: runs the containers of one pod as processes.
//!
//! This process outlives the server that started it. It keeps the pod's status in a file, and also sends it,
//! as a line of JSON, to every client of its socket. Any line from a client stops the pod, and [`HURRY_LINE`]
//! stops it quickly. If the result cannot be stored, as on a full disk, the process stays until it can be, or
//! until [`FORGET_LINE`] says that a server has stored it.

mod container;
mod probe;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use remuster_core::Signal;
use remuster_core::model::manifest::{Probe, Restart};
use remuster_core::model::node::End;
use remuster_core::model::pod::{Failure, HURRY, PodId, PodPhase, PodStatus};
use remuster_core::model::time::Span;
use remuster_protocol::accept::accept_with_retry;
use remuster_protocol::transport::is_own_user;
use remuster_store::{replace, wall_clock};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};

use self::container::Container;
use crate::clock::Clock;
use crate::config::Logs;
use crate::oom::OomWatch;
use crate::output::{Origin, Output};
use crate::redact::Redactor;
use crate::signals::{self, Signals};
use crate::stopping::{Patience, Remaining, Stopping};
use crate::{descriptors, process};

pub const HURRY_LINE: &str = "hurry";
pub const FORGET_LINE: &str = "forget";
const STORE_EVERY: Duration = Duration::from_secs(1);
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// Extra time for an agent, which enforces the grace period itself and then has to flush its logs.
const AGENT_MARGIN: Duration = Duration::from_secs(10);
const STOPPING_TICK: Duration = Duration::from_millis(50);
const AWAIT_TICK: Duration = Duration::from_millis(100);
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub id: PodId,
    pub name: String,
    /// The file that holds the status.
    pub record: OsString,
    pub init_containers: Vec<Program>,
    pub containers: Vec<Program>,
    pub lead: Lead,
    /// The address to listen on, if the pod is an instance of a service.
    pub address: Option<String>,
    pub restart: Restart,
    pub grace: Duration,
    pub deadline: Option<Duration>,
    /// A loopback port that must accept before the containers start, and how long to wait for it.
    pub awaited: Option<(u16, Duration)>,
    /// Whether the pod is killed when the first connection to its socket closes.
    pub tied: bool,
    /// The soft limit on open files that containers get, if the server has raised its own.
    pub descriptor_limit: Option<u64>,
    pub logs: Logs,
    pub attempt: u32,
    pub rank: u32,
}

/// What the pod's first main container runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lead {
    Plain,
    /// For `Agent` and `Remuster`, the command is a list of arguments for remuster itself. An agent stores
    /// its own logs.
    Agent,
    Remuster,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    pub directory: Option<String>,
    pub readiness: Option<Probe>,
    /// Whether the program belongs to a service, whose probes go on for as long as it runs.
    pub is_instance: bool,
}

enum Message {
    Stop,
    Hurry,
    Forget,
    /// The first connection has closed.
    Closed,
    /// A connection has been sent the last status.
    Delivered,
}

pub async fn run(config: Config, listener: UnixListener) -> io::Result<()> {
    if let current @ Some(_) = config.descriptor_limit {
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..getrlimit(Resource::Nofile) });
    }
    descriptors::raise_limit();
    process::adopt_orphans()?;
    let others = [signals::CHILD, signals::FILE_TOO_LARGE];
    let mut signals = Signals::catch(Signal::ENDING.into_iter().chain(others))?;
    let mut pod = Pod::new(config)?;
    let (messages, mut heard) = mpsc::channel(4);
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    tokio::spawn(accept(listener, pod.status.subscribe(), messages));

    // The record comes before any process, so that a pod never runs twice.
    let _ = pod.publish(PodPhase::Pending);
    let phase = loop {
        if let Some(phase) = pod.advance().await {
            break phase;
        }
        let _ = pod.publish(pod.phase());
        let wake_at = pod.wake_at();
        tokio::select! {
            signal = signals.next() => if Signal::ENDING.contains(&signal) {
                pod.dismiss();
            },
            Some(message) = heard.recv() => match message {
                Message::Stop => pod.dismiss(),
                Message::Hurry => pod.hurry(),
                Message::Closed if pod.config.tied => pod.kill(),
                _ => {}
            },
            () = sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
        }
    };
    pod.close().await;
    // A server that has been sent the result may be unable to store it too, and then be stopped.
    if pod.publish(phase).is_err() && !pod.config.tied {
        // One more wait follows the store, which may have crossed the server's removal of the record.
        let mut is_stored = false;
        loop {
            let forgotten =
                async { while !matches!(heard.recv().await, Some(Message::Forget) | None) {} };
            if timeout(STORE_EVERY, forgotten).await.is_ok() {
                let _ = fs::remove_file(&pod.config.record);
                return Ok(());
            } else if is_stored {
                return Ok(());
            }
            is_stored = pod.store(&pod.status.borrow()).is_ok();
        }
    }
    let delivered =
        async { while !matches!(heard.recv().await, Some(Message::Delivered) | None) {} };
    let _ = timeout(STOPPING_TICK, delivered).await;
    Ok(())
}

async fn accept(
    listener: tokio::net::UnixListener,
    status: watch::Receiver<PodStatus>,
    messages: mpsc::Sender<Message>,
) {
    let mut has_had_caller = false;
    loop {
        let (stream, _) = accept_with_retry(|| listener.accept()).await;
        if is_own_user(&stream) {
            let (status, messages) = (status.clone(), messages.clone());
            let is_first = !std::mem::replace(&mut has_had_caller, true);
            tokio::spawn(async move {
                converse(stream, status, &messages).await;
                if is_first {
                    let _ = messages.send(Message::Closed).await;
                }
            });
        }
    }
}

async fn converse(
    stream: UnixStream,
    mut status: watch::Receiver<PodStatus>,
    messages: &mpsc::Sender<Message>,
) -> Option<()> {
    status.mark_changed();
    let mut lines = BufReader::new(stream).lines();
    loop {
        tokio::select! {
            changed = status.changed() => {
                changed.ok()?;
                let latest = status.borrow_and_update().clone();
                let line = serde_json::to_string(&latest).ok()? + "\n";
                // A caller that has hung up may have left a line, which is still to be read.
                let is_sent = lines.get_mut().write_all(line.as_bytes()).await.is_ok();
                if is_sent && latest.phase.is_over() {
                    messages.send(Message::Delivered).await.ok()?;
                }
            }
            line = lines.next_line() => {
                let message = match &*line.ok()?? {
                    HURRY_LINE => Message::Hurry,
                    FORGET_LINE => Message::Forget,
                    _ => Message::Stop,
                };
                messages.send(message).await.ok()?;
            }
        }
    }
}

struct Pod {
    config: Config,
    output: Arc<Output>,
    oom: OomWatch,
    clock: Clock,
    began_at: Instant,
    /// The init containers, followed by the main ones.
    containers: Vec<Container>,
    /// Once the pod is ending: its final phase, the graceful stop if there is one, and when to kill what is
    /// left.
    ending: Option<(PodPhase, Option<Stopping>, Instant)>,
    /// A failure of the pod as a whole, such as a missed deadline.
    overdue: Option<Failure>,
    status: watch::Sender<PodStatus>,
}

impl Pod {
    fn new(config: Config) -> io::Result<Pod> {
        let programs = || config.init_containers.iter().chain(&config.containers);
        let open = || {
            Output::new(config.logs.clone(), Redactor::also(programs().flat_map(|p| p.env.clone())))
        };
        let output = open()?;
        output.open_history(&config.id.job, &config.name);
        let origin = Origin { attempt: config.attempt, rank: config.rank, local_rank: 0 };
        let inits = config.init_containers.len();
        let containers = programs().enumerate().map(|(position, program)| {
            let restart = match config.restart {
                Restart::Always if position < inits => Restart::OnFailure,
                restart => restart,
            };
            let new = |restart, output| Container::new(program.clone(), restart, output, origin);
            Ok(match if position == inits { config.lead } else { Lead::Plain } {
                Lead::Agent => new(Restart::Never, open()?).of_remuster(),
                Lead::Remuster => new(restart, output.clone()).of_remuster(),
                Lead::Plain => new(restart, output.clone()),
            })
        });
        Ok(Pod {
            containers: containers.collect::<io::Result<_>>()?,
            output,
            oom: OomWatch::new(),
            clock: Clock::new(),
            began_at: Instant::now(),
            ending: None,
            overdue: None,
            status: watch::Sender::new(PodStatus::default()),
            config,
        })
    }

    fn main_containers(&self) -> &[Container] {
        &self.containers[self.config.init_containers.len()..]
    }

    fn reap(&mut self) {
        while let Some((pid, end)) = process::reap() {
            // A launcher exits 0 only if its job has completed, whatever it has been sent.
            if let Some((phase @ PodPhase::Gone, ..)) = &mut self.ending
                && self.config.lead == Lead::Agent
                && end == End::Code(0)
                && self.containers.last().and_then(Container::pid) == Some(pid)
            {
                *phase = PodPhase::Succeeded;
            }
            let asked = self.ending.is_some();
            self.containers.iter_mut().for_each(|c| c.handle_exit(pid, end, asked, &mut self.oom));
        }
    }

    /// Ends the pod if its containers have decided its result.
    fn judge(&mut self) {
        let inits = self.config.init_containers.len();
        if self.containers[..inits].iter().any(Container::has_failed) {
            self.stop(PodPhase::Failed, Duration::ZERO);
        } else if self.containers.iter().all(Container::is_done) || self.has_lost_a_part() {
            let failed = self.containers.iter().any(Container::has_failed);
            // What a container has left behind goes with it, as it would in a real one.
            self.stop(if failed { PodPhase::Failed } else { PodPhase::Succeeded }, Duration::ZERO);
        }
    }

    /// Stops the pod on request. A pod that has already finished keeps its result.
    fn dismiss(&mut self) {
        self.reap();
        self.judge();
        self.stop(PodPhase::Gone, self.config.grace);
    }

    /// Takes every step that has become possible. Returns the final phase once no process is left.
    async fn advance(&mut self) -> Option<PodPhase> {
        self.reap();
        self.judge();
        if let Some(deadline) = self.config.deadline.filter(|&d| self.began_at.elapsed() >= d) {
            self.give_up(format!("ran past its deadline of {}", Span(deadline)));
        }
        if self.ending.is_none() {
            self.start_containers().await;
            self.judge();
        }
        let (phase, stopping, kill_at) = self.ending.as_mut()?;
        let children = process::children(std::process::id());
        let over = match stopping {
            Some(stopping) => {
                !matches!(stopping.advance(children, self.clock.now()), Remaining::Some)
            }
            None => children.is_empty() || *kill_at <= Instant::now(),
        };
        over.then_some(*phase)
    }

    /// Whether the pod is an instance of a service and a main container has ended. An instance needs them
    /// all.
    fn has_lost_a_part(&self) -> bool {
        self.config.address.is_some() && self.main_containers().iter().any(Container::is_done)
    }

    async fn start_containers(&mut self) {
        let inits = self.config.init_containers.len();
        for container in &mut self.containers[..inits] {
            container.advance(&mut self.oom).await;
            if !container.is_done() || container.has_failed() {
                return;
            }
        }
        if let Some((port, timeout)) = self.config.awaited {
            if !probe::accepts(port, AWAIT_TICK).await {
                if self.began_at.elapsed() >= timeout {
                    self.give_up(format!("its master did not listen within {}", Span(timeout)));
                }
                return;
            }
            self.config.awaited = None;
        }
        for container in &mut self.containers[inits..] {
            container.advance(&mut self.oom).await;
        }
    }

    fn wake_at(&self) -> Option<Instant> {
        if self.ending.is_some() {
            return Some(Instant::now() + STOPPING_TICK);
        }
        let awaited = self.config.awaited.map(|_| Instant::now() + AWAIT_TICK);
        let deadline =
            self.config.deadline.and_then(|deadline| self.began_at.checked_add(deadline));
        self.containers.iter().filter_map(Container::wake_at).chain(awaited).chain(deadline).min()
    }

    fn give_up(&mut self, reason: String) {
        if self.ending.is_none() {
            let (stderr, stdout) = Default::default();
            let end = End::Signal(Signal::TERM);
            self.overdue = Some(Failure { end, reason: Some(reason), oom: None, stderr, stdout });
            self.stop(PodPhase::Failed, self.config.grace);
        }
    }

    fn stop(&mut self, phase: PodPhase, grace: Duration) {
        if self.ending.is_some() {
            return;
        }
        let launcher = self.main_containers().first().and_then(Container::pid);
        self.ending = Some(match launcher.filter(|_| self.config.lead == Lead::Agent) {
            Some(launcher) => {
                process::signal(launcher, Signal::TERM);
                process::signal(launcher, Signal::CONT);
                (phase, None, Instant::now() + grace + AGENT_MARGIN)
            }
            None if grace.is_zero() => (phase, None, Instant::now()),
            None => {
                let patience = Patience { grace, kill_timeout: KILL_TIMEOUT };
                let stopping = Stopping::new(Signal::TERM, Vec::new(), patience, self.clock.now());
                (phase, Some(stopping), Instant::now())
            }
        });
    }

    fn hurry(&mut self) {
        match self.ending {
            Some(_) => self.kill(),
            None => self.stop(PodPhase::Gone, HURRY),
        }
    }

    fn kill(&mut self) {
        let phase = self.ending.as_ref().map_or(PodPhase::Gone, |(phase, ..)| *phase);
        self.ending = Some((phase, None, Instant::now()));
    }

    async fn close(&mut self) {
        process::sweep(&[], KILL_TIMEOUT);
        self.containers.iter_mut().for_each(Container::close);
        self.output.flush(self.config.attempt, FLUSH_PATIENCE).await;
    }

    fn phase(&self) -> PodPhase {
        if self.main_containers().iter().any(Container::has_run) {
            PodPhase::Running
        } else {
            PodPhase::Pending
        }
    }

    /// Stores the status and sends it to clients, if it has changed.
    fn publish(&mut self, phase: PodPhase) -> io::Result<()> {
        let mut failures: Vec<_> = self.containers.iter().filter_map(Container::failure).collect();
        failures.sort_by_key(|(at, _)| *at);
        let failures = self.overdue.iter().chain(failures.into_iter().map(|(_, failure)| failure));
        let before = self.status.borrow().clone();
        let status = PodStatus {
            phase,
            ready: phase == PodPhase::Running
                && self.main_containers().iter().all(Container::is_ready),
            restarts: self.containers.iter().map(Container::restarts).sum(),
            pid: self.main_containers().first().and_then(Container::last_pid),
            failures: failures.cloned().collect(),
            address: self.config.address.clone(),
            name: Some(self.config.name.clone()),
            waiting: self.containers.iter().find_map(Container::holdup).map(str::to_owned),
            ..before.clone()
        };
        if status == before && before.sequence > 0 {
            return Ok(());
        }
        let status = PodStatus { sequence: before.sequence + 1, at: wall_clock(), ..status };
        let stored = self.store(&status);
        self.status.send_replace(status);
        stored
    }

    fn store(&self, status: &PodStatus) -> io::Result<()> {
        let (record, json) = (Path::new(&self.config.record), serde_json::to_vec(status)?);
        let stored =
            replace(record, &record.with_extension("draft"), |draft| fs::write(draft, &json));
        if stored.is_ok() || !status.phase.is_over() {
            return stored;
        }
        // Even on a full disk, a result fits into the block that the record already has.
        let mut file = fs::File::options().write(true).open(record)?;
        file.write_all(&json)?;
        file.set_len(json.len() as u64)
    }
}

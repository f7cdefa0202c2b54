//! The server's side of a pod's supervisor: hears from it, tells it to stop, and notices its end.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use remuster_agent::descriptors::is_exhaustion;
use remuster_agent::pod::HURRY_LINE;
use remuster_agent::process;
use remuster_controller::server::PodReport;
use remuster_controller::wall_clock;
use remuster_core::Signal;
use remuster_core::model::pod::{PodId, PodPhase, PodStatus, Removal};
use remuster_protocol::transport::dial_local;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::POD_ID_VARIABLE;

const PROBE_EVERY: Duration = Duration::from_secs(10);
/// Silence is counted in ticks, so that time in which the server was suspended does not count.
const TICK: Duration = Duration::from_secs(1);
/// A supervisor may spend 30 s on processes that outlive SIGKILL.
const SILENT_TICKS_MAX: u32 = 35;

pub fn name(id: &PodId) -> String {
    format!("{}-{}", id.job, id.serial)
}

pub fn socket(id: &PodId) -> String {
    format!("remuster/pod/{}", name(id))
}

/// Connects to the pod's supervisor, or returns `None` if it has none. It fails only when descriptors have
/// run out, which says nothing about the pod.
pub fn dial(id: &PodId) -> io::Result<Option<UnixStream>> {
    match dial_local(&socket(id)) {
        Err(error) if is_exhaustion(&error) => Err(error),
        dialled => Ok(dialled.ok()),
    }
}

pub async fn tell(mut stream: UnixStream, word: &str) {
    // A supervisor that has just exited needs no message.
    let _ = stream.write_all(format!("{word}\n").as_bytes()).await;
}

/// Reads a pod's record. A missing or torn file gives the default status. It fails only as [`dial`] does.
pub fn read(record: &Path) -> io::Result<PodStatus> {
    match fs::read(record) {
        Err(error) if is_exhaustion(&error) => Err(error),
        json => Ok(serde_json::from_slice(&json.unwrap_or_default()).unwrap_or_default()),
    }
}

fn processes(id: &PodId) -> Vec<u32> {
    process::with_variable(&format!("{POD_ID_VARIABLE}={}", name(id)))
}

/// The final status of a pod that has no supervisor. If the supervisor was killed, this kills what it left
/// behind.
pub fn final_report(id: &PodId, record: &Path) -> io::Result<PodStatus> {
    let status = read(record)?;
    if status.phase.is_over() {
        return Ok(status);
    }
    // The search takes two descriptors, and without them would find nothing.
    drop([fs::File::open("/proc")?, fs::File::open("/proc")?]);
    let mut killed = Vec::new();
    loop {
        let mut left = processes(id);
        left.retain(|pid| !killed.contains(pid));
        if left.is_empty() {
            let (sequence, at, phase) = (u64::MAX, wall_clock(), PodPhase::Gone);
            return Ok(PodStatus { sequence, at, phase, ready: false, ..status });
        }
        left.iter().for_each(|&pid| process::signal(pid, Signal::KILL));
        killed.extend(left);
    }
}

async fn with_descriptors<T>(work: impl Fn() -> io::Result<T>) -> T {
    loop {
        match work() {
            Ok(result) => return result,
            Err(_) => sleep(TICK).await,
        }
    }
}

pub struct Relay {
    pub id: PodId,
    pub record: PathBuf,
    pub stop: watch::Receiver<Removal>,
    pub reports: mpsc::Sender<PodReport>,
}

impl Relay {
    /// Reports each status of the pod, up to the final one. Without `stream`, it connects by itself.
    pub async fn run(mut self, stream: Option<UnixStream>) -> Option<()> {
        let stream = match stream {
            None => with_descriptors(|| dial(&self.id)).await,
            stream => stream,
        };
        let mut has_finished = false;
        if let Some(stream) = stream {
            let frozen = await_freeze(self.id.clone(), self.stop.clone());
            tokio::select! {
                biased;
                heard = self.listen(stream) => heard?,
                supervisor = frozen => has_finished = have_all_exited_well(supervisor),
            }
        }
        let mut status = with_descriptors(|| final_report(&self.id, &self.record)).await;
        if has_finished && status.pid.is_some() && status.failures.is_empty() {
            status.phase = PodPhase::Succeeded;
        }
        self.reports.send((self.id, status)).await.ok()
    }

    /// Relays statuses and stop requests. Returns `Some` if the supervisor hangs up before its final status.
    async fn listen(&mut self, stream: UnixStream) -> Option<()> {
        let mut lines = BufReader::new(stream).lines();
        loop {
            tokio::select! {
                line = lines.next_line() => {
                    let status = line.ok().flatten().and_then(|line| serde_json::from_str(&line).ok());
                    let Some(status): Option<PodStatus> = status else { return Some(()) };
                    let over = status.phase.is_over();
                    self.reports.send((self.id.clone(), status)).await.ok().filter(|()| !over)?;
                }
                told = self.stop.changed() => {
                    told.ok()?;
                    let word = if *self.stop.borrow() < Removal::Hurry { "stop" } else { HURRY_LINE };
                    // If the supervisor has just exited, the next line says how.
                    let _ = lines.get_mut().write_all(format!("{word}\n").as_bytes()).await;
                }
            }
        }
    }
}

/// Returns the supervisor's pid once it is frozen for good. A working one sends a status on each new
/// connection.
async fn await_freeze(id: PodId, stop: watch::Receiver<Removal>) -> u32 {
    loop {
        sleep(PROBE_EVERY).await;
        let Ok(Some(mut probe)) = dial(&id) else { continue };
        let mut silent_ticks = 0;
        while timeout(TICK, probe.read_u8()).await.is_err() {
            silent_ticks += 1;
            if silent_ticks < SILENT_TICKS_MAX {
                continue;
            }
            silent_ticks = 0;
            let Some((pid, state)) = find(&id) else { continue };
            match state {
                'T' => process::signal(pid, Signal::CONT),
                // A file system that hangs is no reason to end work that is still wanted.
                'D' if !stop.has_changed().unwrap_or(true) => {}
                _ => return pid,
            }
        }
    }
}

/// The supervisor's pid and state.
fn find(id: &PodId) -> Option<(u32, char)> {
    let is_supervisor = |pid: &u32| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|own| own.starts_with(b"remuster\0pod\0"))
    };
    let pid = processes(id).into_iter().find(is_supervisor)?;
    Some((pid, process::stat(pid)?.state))
}

/// Whether the containers of a frozen supervisor have exited 0, and only wait to be reaped.
fn have_all_exited_well(supervisor: u32) -> bool {
    let has_exited_well = |&pid: &u32| {
        // The last field is the exit status.
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        process::stat(pid).is_some_and(|own| own.state == 'Z') && stat.ends_with(" 0\n")
    };
    let children = process::children(supervisor);
    !children.is_empty() && children.iter().all(has_exited_well)
}

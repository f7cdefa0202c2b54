//! A container's readiness probe. It is repeated until it first passes.

use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::manifest::{Check, Probe};
use remuster_core::model::node::End;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use crate::process;

/// Caps a network probe's timeout, since the pod can do nothing else while it waits for an answer.
const NETWORK_TIMEOUT_MAX: Duration = Duration::from_secs(5);

/// This is Kubernetes' default `failureThreshold`.
const FAILURES_MAX: u32 = 3;

pub(super) struct Prober {
    /// The probe, or `None` once it has passed for good.
    probe: Option<Probe>,
    is_lasting: bool,
    /// How many more failures in a row make the container unready. It is 0 while it is so.
    failures_left: u32,
    /// When to try next, or to give up on the command that is running.
    at: Instant,
    running: Option<u32>,
}

impl Prober {
    /// A probe that `is_lasting` goes on after it has passed.
    pub fn new(probe: Option<Probe>, is_lasting: bool) -> Prober {
        let delay = probe.as_ref().map_or(Duration::ZERO, |probe| probe.initial_delay);
        Prober { probe, is_lasting, failures_left: 0, at: Instant::now() + delay, running: None }
    }

    pub fn is_ready(&self) -> bool {
        self.probe.is_none() || self.failures_left > 0
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.probe.as_ref().map(|_| self.at)
    }

    pub fn handle_exit(&mut self, pid: u32, end: End) {
        if self.running.take_if(|running| *running == pid).is_some() {
            self.note(end == End::Code(0));
        }
    }

    fn note(&mut self, passed: bool) {
        self.failures_left =
            if passed { FAILURES_MAX } else { self.failures_left.saturating_sub(1) };
        self.probe.take_if(|_| passed && !self.is_lasting);
        self.probe.iter().for_each(|probe| self.at = Instant::now() + probe.period);
    }

    pub async fn advance(&mut self, command: impl Fn(&[String]) -> Command) {
        let Some(probe) = self.probe.as_ref().filter(|_| self.at <= Instant::now()) else { return };
        if let Some(late) = self.running.take() {
            process::trees(vec![late])
                .into_iter()
                .for_each(|pid| process::signal(pid, Signal::KILL));
            return self.note(false);
        }
        let patience = probe.timeout.min(NETWORK_TIMEOUT_MAX);
        let passed = match &probe.check {
            Check::Tcp { port } => accepts(*port, patience).await,
            Check::Http { port, path } => {
                timeout(patience, is_ok(*port, path)).await == Ok(Some(true))
            }
            Check::Exec(words) => {
                let mut command = command(words);
                command.stdout(Stdio::null()).stderr(Stdio::null());
                self.running = process::spawn(&mut command, &[], true).ok();
                if self.running.is_some() {
                    return self.at = Instant::now() + probe.timeout;
                }
                false
            }
        };
        self.note(passed);
    }
}

pub(super) async fn accepts(port: u16, patience: Duration) -> bool {
    matches!(timeout(patience, TcpStream::connect((Ipv4Addr::LOCALHOST, port))).await, Ok(Ok(_)))
}

/// As in Kubernetes, any status from 200 to 399 passes.
async fn is_ok(port: u16, path: &str) -> Option<bool> {
    let escape = |byte: u8| match byte.is_ascii_graphic() {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let path: String = path.trim_start_matches('/').bytes().map(escape).collect();
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.ok()?;
    let request =
        format!("GET /{path} HTTP/1.1\r\nHost: localhost:{port}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await.ok()?;
    let mut start = [0; "HTTP/1.1 2".len()];
    stream.read_exact(&mut start).await.ok()?;
    Some(start.starts_with(b"HTTP/1.") && matches!(start.last(), Some(b'2' | b'3')))
}

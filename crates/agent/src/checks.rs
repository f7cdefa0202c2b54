//! Runs the user's probe commands, all at once.

use std::cell::LazyCell;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::node::End;
use remuster_core::model::time::Span;

use crate::clock::Now;
use crate::config::Config;
use crate::page::MemoryFile;
use crate::process;
use crate::slots::Shells;

struct Check {
    command: String,
    pid: u32,
    output: MemoryFile,
}

pub struct Checks {
    running: Vec<Check>,
    sessions: Vec<u32>,
    deadline: Duration,
    timeout: Duration,
    failures: Vec<String>,
}

/// A probe that prints more than this is killed, as its output is held in memory.
const OUTPUT_BYTES_MAX: u64 = 16 << 20;

pub fn ended(end: End) -> String {
    match end {
        End::Code(code) => format!("exited with code {code}"),
        End::Signal(signal) => format!("was killed by {signal}"),
    }
}

/// Describes a probe's failure, or returns `None` if it passed. `end` is `Err(timeout)` if it timed out.
pub fn failure(probe: &str, end: Result<End, Duration>, output: &[u8]) -> Option<String> {
    let how = match end {
        Ok(End::Code(0)) => return None,
        Ok(end) => ended(end),
        Err(timeout) => format!("did not end in {}", Span(timeout)),
    };
    let output = String::from_utf8_lossy(output);
    let last = output.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("");
    let (last, colon) =
        (remuster_core::text::clipped(last, 200), if last.is_empty() { "" } else { ": " });
    Some(format!("the probe `{probe}` {how}{colon}{last}"))
}

impl Checks {
    pub fn start(config: &Config, now: Now) -> io::Result<Checks> {
        let shells = LazyCell::new(|| Shells::find(&[]));
        let (mut running, mut failures) = (Vec::new(), Vec::new());
        for probe in &config.probes {
            let text = probe.to_string_lossy().into_owned();
            match shells.command(probe) {
                Ok(mut command) => {
                    let output = MemoryFile::new("remuster-probe")?;
                    command.env("REMUSTER_NODE", &config.node).stdin(Stdio::null());
                    command.stdout(output.appender()?).stderr(output.appender()?);
                    let pid = process::spawn(&mut command, &[], true)?;
                    running.push(Check { command: text, pid, output });
                }
                Err(why) => failures.push(format!("the probe `{text}` cannot run: {why}")),
            }
        }
        Ok(Checks {
            sessions: running.iter().map(|check| check.pid).collect(),
            running,
            deadline: now.awake + config.probe_timeout,
            timeout: config.probe_timeout,
            failures,
        })
    }

    /// The session ids of all the probes, including those that have ended.
    pub fn sessions(&self) -> Vec<u32> {
        self.sessions.clone()
    }

    pub fn handle_exit(&mut self, pid: u32, end: End) {
        for check in self.running.extract_if(.., |check| check.pid == pid) {
            self.failures.extend(failure(&check.command, Ok(end), &check.output.contents()));
        }
    }

    /// Returns the failures once every probe has ended or timed out.
    pub fn poll(&mut self, now: Now) -> Option<Vec<String>> {
        self.running
            .iter()
            .filter(|check| check.output.length() > OUTPUT_BYTES_MAX)
            .for_each(|check| process::signal(check.pid, Signal::KILL));
        if now.awake >= self.deadline {
            let late = |check: Check| failure(&check.command, Err(self.timeout), &[]);
            self.failures.extend(self.running.drain(..).filter_map(late));
        }
        self.running.is_empty().then(|| std::mem::take(&mut self.failures))
    }
}

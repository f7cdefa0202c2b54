//! Runs the user's probe commands, all at once.

use std::io;
use std::process::{Command, Stdio};
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::node::End;
use remuster_core::time::Span;

use crate::clock::Now;
use crate::config::Config;
use crate::page::MemoryFile;
use crate::process;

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

impl Checks {
    pub fn start(config: &Config, now: Now) -> io::Result<Checks> {
        let start = |text: &std::ffi::OsString| {
            let output = MemoryFile::new("remuster-probe")?;
            let mut command = Command::new("/bin/sh");
            command.arg("-c").arg(text).env("REMUSTER_NODE", &config.node);
            command.stdin(Stdio::null()).stdout(output.appender()?).stderr(output.appender()?);
            Ok(Check {
                command: text.to_string_lossy().into_owned(),
                pid: process::spawn(&mut command, &[], true)?,
                output,
            })
        };
        let running: Vec<Check> = config.probes.iter().map(start).collect::<io::Result<_>>()?;
        Ok(Checks {
            sessions: running.iter().map(|check| check.pid).collect(),
            running,
            deadline: now.awake + config.probe_timeout,
            timeout: config.probe_timeout,
            failures: Vec::new(),
        })
    }

    /// Those of all the probes, ended or not.
    pub fn sessions(&self) -> Vec<u32> {
        self.sessions.clone()
    }

    pub fn handle_exit(&mut self, pid: u32, end: End) {
        for check in self.running.extract_if(.., |check| check.pid == pid) {
            let how = match end {
                End::Code(0) => continue,
                End::Code(code) => format!("exited with code {code}"),
                End::Signal(signal) => format!("was killed by {signal}"),
            };
            let output = String::from_utf8_lossy(&check.output.contents()).into_owned();
            let last: String = output
                .lines()
                .rfind(|line| !line.trim().is_empty())
                .unwrap_or("")
                .chars()
                .take(200)
                .collect();
            let colon = if last.is_empty() { "" } else { ": " };
            self.failures.push(format!("the probe `{}` {how}{colon}{last}", check.command));
        }
    }

    /// The failures, once every probe has ended or run out of time.
    pub fn poll(&mut self, now: Now) -> Option<Vec<String>> {
        self.running
            .iter()
            .filter(|check| check.output.length() > OUTPUT_BYTES_MAX)
            .for_each(|check| process::signal(check.pid, Signal::KILL));
        if now.awake >= self.deadline {
            let late = self.running.drain(..).map(|check| {
                format!("the probe `{}` did not end in {}", check.command, Span(self.timeout))
            });
            self.failures.extend(late);
        }
        self.running.is_empty().then(|| std::mem::take(&mut self.failures))
    }
}

//! The processes of one node in a test of two. `python/remuster/_pair_test.py` is what they run.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::node::{End, Launch};
use remuster_core::model::pair_test::{PairOutcome, PairTest, TIMEOUT};
use remuster_core::model::time::Span;
use remuster_core::text::clipped;

use crate::clock::Now;
use crate::config::Config;
use crate::hardware::Devices;
use crate::page::MemoryFile;
use crate::redact::Redactor;
use crate::{checks, environment, process};

const SCRIPT: &str = include_str!("../../../python/remuster/_pair_test.py");
const NODE_FAILED: End = End::Code(3);
const PARTNER_FAILED: End = End::Code(4);
const UNABLE: End = End::Code(5);

pub struct RunningTest {
    pub id: u64,
    deadline: Duration,
    processes: Vec<Process>,
}

struct Process {
    pid: u32,
    output: MemoryFile,
    end: Option<End>,
}

impl RunningTest {
    /// Starts a process for each of the node's ranks, with the devices and the network that the rank would have.
    pub fn start(
        config: &Config,
        devices: &Devices,
        test: &PairTest,
        now: Now,
    ) -> io::Result<RunningTest> {
        let launch = Launch {
            first_rank: test.first_rank,
            world_size: test.world_size,
            store_host: test.store.host.clone(),
            store_port: test.store.port,
            address: test.address.clone(),
            bad_devices: test.bad_devices.clone(),
            ..Launch::default()
        };
        let own = &config.program.executable;
        let name = Path::new(own).file_name().unwrap_or_default().to_string_lossy();
        let is_python = name.starts_with("python") || !config.program.leading.is_empty();
        let python = if is_python { own.as_os_str() } else { OsStr::new("python3") };
        let mut running =
            RunningTest { id: test.id, deadline: now.awake + TIMEOUT, processes: Vec::new() };
        for local_rank in 0..config.ranks {
            let (mut command, output) = (Command::new(python), MemoryFile::new("remuster-test")?);
            command.args(["-c", SCRIPT, &test.id.to_string()]).envs(environment::common(config));
            command.envs(environment::place(config, &launch, local_rank));
            command.envs(environment::placement(config, &launch, local_rank, devices));
            command.stdin(Stdio::null()).stdout(output.appender()?).stderr(output.appender()?);
            running.processes.push(Process {
                pid: process::spawn(&mut command, &[], true)?,
                output,
                end: None,
            });
        }
        Ok(running)
    }

    pub fn handle_exit(&mut self, pid: u32, end: End) {
        self.processes.iter_mut().filter(|own| own.pid == pid).for_each(|own| own.end = Some(end));
    }

    /// The worst outcome of any process, once all have ended or the time is up.
    pub fn poll(&self, redactor: &Redactor, now: Now) -> Option<PairOutcome> {
        if now.awake < self.deadline && self.processes.iter().any(|own| own.end.is_none()) {
            return None;
        }
        let severity = |outcome: &PairOutcome| match outcome {
            PairOutcome::Passed(took) => (0, *took),
            PairOutcome::Void(_) => (1, Duration::ZERO),
            PairOutcome::PairFailed(_) => (2, Duration::ZERO),
            PairOutcome::NodeFailed(_) => (3, Duration::ZERO),
        };
        self.processes.iter().map(|own| own.outcome(redactor)).max_by_key(severity)
    }
}

impl Drop for RunningTest {
    fn drop(&mut self) {
        let running = self.processes.iter().filter(|own| own.end.is_none());
        running.for_each(|own| process::signal(own.pid, Signal::KILL));
    }
}

impl Process {
    fn outcome(&self, redactor: &Redactor) -> PairOutcome {
        let output = redactor.text(&self.output.contents());
        let last = clipped(output.lines().rfind(|line| !line.trim().is_empty()).unwrap_or(""), 200);
        let took = last.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        match (self.end, took) {
            (Some(End::Code(0)), Some(took)) => PairOutcome::Passed(took),
            (Some(NODE_FAILED), _) => PairOutcome::NodeFailed(last),
            (Some(PARTNER_FAILED), _) => PairOutcome::Void("its partner has failed".into()),
            (Some(UNABLE), _) => PairOutcome::Void(last),
            (Some(End::Code(_)), _) => PairOutcome::PairFailed(last),
            (Some(end), _) => PairOutcome::PairFailed(format!("the test {}", checks::ended(end))),
            (None, _) => {
                PairOutcome::PairFailed(format!("the test did not end in {}", Span(TIMEOUT)))
            }
        }
    }
}

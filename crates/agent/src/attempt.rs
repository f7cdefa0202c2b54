//! The ranks of one generation on this node, from launch until each has exited or joined the next generation.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::node::{End, Launch, RankStatus, Start};
use rustix::thread::sched_setaffinity;

use crate::clock::Now;
use crate::config::Config;
use crate::hardware::Hardware;
use crate::oom::OomWatch;
use crate::output::{Origin, Output};
use crate::page::Page;
use crate::rank::Rank;
use crate::warm::{Standby, Warm};
use crate::{c10d, descriptors, environment, numa, process, python, wrapper};

/// The agent's resources that last from one attempt to the next.
pub struct Facilities {
    pub config: Arc<Config>,
    pub output: Arc<Output>,
    pub warm: Warm,
    pub oom: OomWatch,
    pub hardware: Hardware,
    /// Names the socket on which the agent listens for the training API.
    pub socket_id: u64,
}

pub struct Attempt {
    /// Whether the ranks that were not already running started warm or cold.
    pub start: Option<Start>,
    pub started_at: Duration,
    /// The ranks, sorted by local rank.
    pub ranks: Vec<Rank>,
    store: Option<c10d::Server>,
}

impl Attempt {
    /// Begins a generation with the `parked` ranks, which have survived from the previous one.
    pub fn new(
        facilities: &Facilities,
        launch: &Launch,
        mut parked: Vec<Rank>,
        store: Option<c10d::Server>,
        now: Now,
    ) -> io::Result<Attempt> {
        for rank in &mut parked {
            rank.begin_generation(&facilities.output, origin(launch, rank.local_rank), now)?;
        }
        Ok(Attempt { start: None, started_at: now.awake, ranks: parked, store })
    }

    /// Starts the ranks that are missing. An error means that the agent lacks what it needs to watch
    /// a rank. A program that cannot be started is not an error here, but a rank that has failed.
    pub fn fill(
        &mut self,
        facilities: &mut Facilities,
        launch: &Launch,
        standbys: Result<Vec<Standby>, String>,
        now: Now,
    ) -> io::Result<()> {
        let (start, standbys) = match standbys {
            Ok(standbys) => (Start::Warm, standbys),
            Err(reason) => (Start::Cold { reason }, Vec::new()),
        };
        (self.start, self.started_at) = (Some(start), now.awake);
        let mut standbys = standbys.into_iter();
        // A cleaner of temporary files may have removed this during a long job.
        let _ = fs::create_dir_all(&facilities.config.scratch);
        for local_rank in 0..facilities.config.ranks {
            let index = local_rank as usize;
            if self.ranks.get(index).is_none_or(|rank| rank.local_rank != local_rank) {
                let (rank, is_forked) =
                    start_rank(facilities, launch, local_rank, standbys.next(), now)?;
                if !is_forked {
                    self.demote("could not be launched");
                }
                self.ranks.insert(index, rank);
            }
        }
        Ok(())
    }

    /// Stops calling the start warm because of what one forked rank did. Returns the reason, the first time.
    pub fn demote(&mut self, what: &str) -> Option<String> {
        let start = self.start.as_mut().filter(|start| **start == Start::Warm)?;
        let reason = format!("a forked rank {what}");
        *start = Start::Slow { reason: reason.clone() };
        Some(reason)
    }

    pub fn close_store(&mut self) {
        self.store = None;
    }

    pub fn rank_with_pid(&mut self, pid: u32) -> Option<&mut Rank> {
        self.ranks.iter_mut().find(|rank| rank.live_pid() == Some(pid))
    }

    /// Carries out `remuster inject` on one rank.
    pub fn strike(&self, rank: u32, signal: Signal) {
        let main = self
            .ranks
            .iter()
            .find(|r| r.rank == rank)
            .and_then(|r| r.python_pid().or(r.live_pid()));
        main.into_iter().for_each(|pid| process::signal(pid, signal));
    }

    /// Signals the main process of each rank that handles the signal. Returns how many were signalled.
    pub fn forward(&self, signal: Signal) -> usize {
        let handler = |rank: &Rank| {
            let mut mains = rank.python_pid().into_iter().chain(rank.live_pid());
            mains.find(|&pid| process::handles(pid, signal))
        };
        self.ranks.iter().filter_map(handler).map(|pid| process::signal(pid, signal)).count()
    }

    /// Whether the rank that leads this session is writing a checkpoint.
    pub fn is_saving(&self, session: u32) -> bool {
        self.ranks.iter().any(|rank| rank.pid == Some(session) && rank.is_saving())
    }

    pub fn statuses(
        &self,
        now: Now,
        suspended: bool,
        probed: bool,
        output: &Output,
    ) -> Vec<RankStatus> {
        let with_text = probed || self.ranks.iter().any(Rank::has_failed);
        self.ranks
            .iter()
            .map(|rank| rank.status(now, suspended, with_text.then_some(&output.redactor)))
            .collect()
    }
}

fn origin(launch: &Launch, local_rank: u32) -> Origin {
    Origin { attempt: launch.attempt, rank: launch.first_rank + local_rank, local_rank }
}

/// Returns the rank, and whether `standby` has become it.
fn start_rank(
    facilities: &mut Facilities,
    launch: &Launch,
    local_rank: u32,
    standby: Option<Standby>,
    now: Now,
) -> io::Result<(Rank, bool)> {
    let Facilities { config, output, warm, oom, hardware, socket_id } = facilities;
    let scratch = Path::new(&config.scratch);
    let (page, heartbeat_file) = (Page::new(*socket_id)?, format!("heartbeat-{local_rank}"));
    let (mut rank, outputs) = Rank::prepare(
        output,
        origin(launch, local_rank),
        page,
        scratch.join(heartbeat_file),
        config.grace,
        now,
    )?;
    launch.checkpoint.iter().try_for_each(|checkpoint| rank.page.expect_resumption(checkpoint))?;
    if config.has_peers {
        rank.page.ask_for_own_time()?;
    }

    let directory = output.attempt_directory(launch.attempt).unwrap_or_else(|| scratch.to_owned());
    let directory = directory.join(local_rank.to_string());
    let error_file = directory.join("error.json");
    let _ = (fs::create_dir_all(&directory), fs::remove_file(&error_file));

    let mut own = environment::own(config, launch, local_rank, &error_file, &rank.heartbeat_file);
    own.extend(environment::placement(config, launch, local_rank, &hardware.devices));
    let mut arguments = environment::arguments(config, local_rank);
    arguments.extend(launch.arguments.iter().map(Into::into));

    let addresses = hardware.addresses(&launch.bad_devices);
    let cpus = config.numa_binding.and_then(|binding| {
        let chosen = numa::cpus_for(binding, &addresses, local_rank as usize);
        let warn = |why: &String| {
            let text = format!(
                "remuster: WARNING: --numa-binding leaves rank {} unbound, since {why}\n",
                rank.rank
            );
            let _ = rustix::io::write(&outputs[1], text.as_bytes());
        };
        chosen.inspect_err(warn).ok()
    });

    let cold = |outputs: &[OwnedFd; 2]| {
        let role = format!("rank:{}:{}", rank.page.path(), warm.journal_path());
        let mut command = Command::new(&config.program.executable);
        command.args(&config.program.leading).args(&arguments);
        command
            .envs(environment::common(config))
            .envs(own.clone())
            .envs(python::shim(&config.python_path, role));
        command.envs(wrapper::path_with_shim(config, *socket_id).map(|path| ("PATH", path)));
        command.stdout(outputs[0].try_clone()?).stderr(outputs[1].try_clone()?);
        if let Some(cpus) = cpus {
            // SAFETY: this makes only a system call, which is safe between fork and exec.
            unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &cpus)?)) };
        }
        process::spawn(&mut command, &[], true)
    };
    let warm_pid = standby.and_then(|standby| {
        cpus.iter().for_each(|cpus| numa::bind(standby.pid, cpus));
        standby.launch(&rank.page.path(), &warm.remarks.path(), &own, &arguments, &outputs).ok()
    });
    match warm_pid.map_or_else(|| cold(&outputs), Ok) {
        Ok(pid) => rank.started(pid, oom),
        Err(error) if descriptors::is_exhaustion(&error) => return Err(error),
        Err(error) => {
            let message = format!("cannot run {}: {error}\n", config.program.executable.display());
            rustix::io::write(&outputs[1], message.as_bytes())?;
            rank.ended(End::Code(127), false, now, oom);
        }
    }
    Ok((rank, warm_pid.is_some()))
}

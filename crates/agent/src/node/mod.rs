//! The agent's event loop, and the life of an attempt on this node.

mod input;
mod report;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use remuster_core::Signal;
use remuster_core::node::{Epoch, Launch, Start, Symptom};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::{Instant, sleep_until};

use self::input::Contact;
use self::report::Reporter;
use crate::attempt::{Attempt, Facilities};
use crate::c10d::Port;
use crate::checks::Checks;
use crate::clock::{Clock, Now};
use crate::config::{Config, Control, Farewell};
use crate::hardware::Hardware;
use crate::oom::OomWatch;
use crate::output::Output;
use crate::rank::Rank;
use crate::signals::{self, Signals};
use crate::stopping::{Remaining, Stopping};
use crate::warm::Warm;
use crate::{link, process};

/// Exits wake the loop by themselves. Ticks only sample progress, which carries its own times.
const TICK: Duration = Duration::from_millis(100);
/// A fork server that is still importing is ahead of any cold start, unless it is stuck.
const WARM_TIMEOUT: Duration = Duration::from_secs(60);
/// Forking standbys waits for the ranks' first step, or this long, so as not to slow a recovery.
const REPLENISH_AFTER: Duration = Duration::from_millis(500);
/// How long an interrupted agent waits for the controller to take note.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(5);
/// A reader that takes nothing for this long must not keep a finished job's allocation.
const FLUSH_PATIENCE: Duration = Duration::from_secs(15);

/// Runs the agent, on the configuration and the commands that come from `launcher`.
pub async fn run(launcher: UnixStream) -> io::Result<()> {
    process::adopt_orphans()?;
    // A scheduler may signal every process of a job. The launcher passes on those that are meant.
    let others = [Signal::USR1, Signal::USR2, signals::CHILD, signals::FILE_TOO_LARGE];
    let mut signals = Signals::catch(Signal::ENDING.into_iter().chain(others))?;
    launcher.set_nonblocking(true)?;
    let mut commands = BufReader::new(tokio::net::UnixStream::from_std(launcher)?).lines();
    let config: Arc<Config> =
        Arc::new(serde_json::from_str(&commands.next_line().await?.unwrap_or_default())?);

    let mut node = Node::new(config.clone())?;
    node.advance()?;
    let mut link = link::connect(config.controller.clone(), node.reporter.outbox());
    let mut launcher_lives = true;
    let mut tick_at = Instant::now() + TICK;
    while !node.is_done() {
        tokio::select! {
            biased;
            command = commands.next_line(), if launcher_lives => match command {
                Ok(Some(line)) => node.handle_control(serde_json::from_str(&line)?),
                _ => {
                    launcher_lives = false;
                    node.handle_control(Control::Interrupt(Signal::KILL));
                    node.handle_control(Control::Kill);
                }
            },
            signal = signals.next() => if Signal::ENDING.contains(&signal) {
                node.interrupt(signal, !config.has_peers);
            },
            Some(event) = link.recv() => node.handle_link(event),
            () = node.facilities.warm.changed() => {}
            () = sleep_until(tick_at) => {
                node.tick();
                tick_at = Instant::now() + TICK;
            }
        }
        node.advance()?;
        if let Some(soon) = node.reporter.hurry() {
            tick_at = tick_at.min(Instant::now() + soon);
        }
    }
    let farewell = serde_json::to_vec(&node.close().await)?;
    // The launcher may have gone.
    let _ = commands.get_mut().write_all(&farewell).await;
    Ok(())
}

enum Activity {
    Idle,
    Checking(Checks),
    /// Waiting for standbys.
    Launching {
        launch: Launch,
        since: Duration,
    },
    Running,
    Stopping {
        stopping: Stopping,
        check: bool,
    },
}

struct Node {
    facilities: Facilities,
    reporter: Reporter,
    contact: Contact,
    clock: Clock,
    /// Holds the store of the next attempt.
    port: Port,
    beacon: Port,
    epoch: Epoch,
    /// The latest launch.
    launch: Launch,
    activity: Activity,
    /// Kept after it has stopped, for the controller to read.
    attempt: Option<Attempt>,
    unreaped: Vec<u32>,
    /// The signal, and whether it is for the whole job.
    interrupt: Option<(Signal, bool)>,
    farewell: Option<Farewell>,
    cold_reason_shown: Option<String>,
    idle_since: Duration,
}

impl Node {
    fn new(config: Arc<Config>) -> io::Result<Node> {
        let hardware = Hardware::new(&config);
        let mut clock = Clock::new();
        let node = Node {
            port: Port::bind(&config.store.host, config.store.port.unwrap_or(0))?,
            beacon: Port::bind(&config.store.host, 0)?,
            activity: Activity::Checking(Checks::start(&config, clock.now())?),
            facilities: Facilities {
                output: Output::new(config.clone())?,
                warm: Warm::new(config.clone())?,
                oom: OomWatch::new(),
                hardware,
                config,
            },
            reporter: Reporter::new(),
            contact: Contact::new(),
            clock,
            epoch: Epoch::default(),
            launch: Launch::default(),
            attempt: None,
            unreaped: Vec::new(),
            interrupt: None,
            farewell: None,
            cold_reason_shown: None,
            idle_since: Duration::ZERO,
        };
        if let Some(uid) = &node.facilities.config.job {
            node.facilities.output.open_history(uid, &node.profile().id().0);
        }
        Ok(node)
    }

    fn tick(&mut self) {
        let now = self.clock.now();
        self.check_contact(now);
        self.observe(now);
        self.beacon.turn_away();
        let calm = match (&self.activity, &self.attempt) {
            (Activity::Running, Some(attempt)) => {
                now.since(attempt.started_at) >= REPLENISH_AFTER
                    || attempt.ranks.iter().all(Rank::has_beaten)
            }
            // A spare, or a node that waits for others.
            (Activity::Idle, _) => now.since(self.idle_since) >= REPLENISH_AFTER,
            _ => false,
        };
        if calm {
            self.facilities.warm.replenish();
        }
    }

    /// Does all that has become possible, and reports any news.
    fn advance(&mut self) -> io::Result<()> {
        let now = self.clock.now();
        self.reap(now);
        if !self.clock.suspended {
            self.advance_launch(now)?;
            self.advance_stop(now)?;
            self.advance_checks(now);
        }
        self.publish(now);
        Ok(())
    }

    fn reap(&mut self, now: Now) {
        while let Some((pid, end)) = process::reap() {
            let asked = !matches!(self.activity, Activity::Running);
            if let Some(rank) = self.attempt.as_mut().and_then(|attempt| attempt.rank_with_pid(pid))
            {
                rank.ended(end, asked, now, &mut self.facilities.oom);
                self.reporter.news |= !asked;
            } else if let Activity::Checking(checks) = &mut self.activity {
                checks.handle_exit(pid, end);
            }
            self.facilities.warm.handle_exit(pid);
        }
    }

    fn advance_launch(&mut self, now: Now) -> io::Result<()> {
        let Activity::Launching { launch, since } = &self.activity else { return Ok(()) };
        let overdue = || {
            (now.since(*since) > WARM_TIMEOUT).then(|| Err("the fork server is not ready".into()))
        };
        let first = launch.attempt == 0 && self.facilities.config.cold_reason.is_none();
        let standbys = if first {
            Some(Err("it is the first attempt".into()))
        } else {
            self.facilities.warm.take()
        };
        let Some(standbys) = standbys.or_else(overdue) else { return Ok(()) };
        if !self.facilities.config.store.served {
            self.port.vacate();
        }
        let store = (launch.node_rank == 0).then(|| self.port.serve()).transpose()?;
        let attempt = Attempt::launch(&mut self.facilities, launch, standbys, store, now)?;
        match &attempt.start {
            // The nodes of a job are alike, so one speaks for all.
            _ if launch.node_rank > 0 => {}
            Start::Warm => {
                self.facilities.warm.fresh_notes().iter().for_each(|note| self.notice(note))
            }
            Start::Cold { reason }
                if launch.attempt > 0 && self.cold_reason_shown.as_ref() != Some(reason) =>
            {
                self.notice(&format!("starting cold: {reason}"));
                self.cold_reason_shown = Some(reason.clone());
            }
            Start::Cold { .. } => {}
        }
        self.attempt = Some(attempt);
        self.switch(Activity::Running, now);
        Ok(())
    }

    fn stop(&mut self, signal: Signal, hung: &[u32], check: bool, now: Now) {
        match &mut self.activity {
            Activity::Running | Activity::Launching { .. } => {
                self.reap(now);
                let ranks = self.attempt.iter().flat_map(|attempt| &attempt.ranks);
                let hung = ranks
                    .filter(|rank| hung.contains(&rank.rank))
                    .filter_map(Rank::live_pid)
                    .collect();
                let stopping = Stopping::new(signal, hung, &self.facilities.config, now);
                self.activity = Activity::Stopping { stopping, check };
            }
            Activity::Stopping { check: wanted, .. } => *wanted |= check,
            Activity::Idle | Activity::Checking(_) => {}
        }
    }

    fn advance_stop(&mut self, now: Now) -> io::Result<()> {
        let roots = if matches!(self.activity, Activity::Stopping { .. }) {
            self.roots()
        } else {
            return Ok(());
        };
        let Activity::Stopping { stopping, check } = &mut self.activity else { return Ok(()) };
        self.unreaped = match stopping.advance(roots, now) {
            Remaining::Some => return Ok(()),
            Remaining::None => Vec::new(),
            Remaining::Unreaped(pids) => pids,
        };
        let config = &self.facilities.config;
        let check = *check && self.interrupt.is_none() && self.farewell.is_none();
        let next =
            if check { Activity::Checking(Checks::start(config, now)?) } else { Activity::Idle };
        // A new port keeps out the ranks of a lost node. A job of one node has none, and can keep
        // the port that its user named, once the backlog is empty.
        match config.store.port.is_none().then(|| Port::bind(&config.store.host, 0)) {
            Some(Ok(port)) => self.port = port,
            _ => self.port.turn_away(),
        }
        self.switch(next, now);
        Ok(())
    }

    fn advance_checks(&mut self, now: Now) {
        let Activity::Checking(checks) = &mut self.activity else { return };
        let leaving = self.interrupt.is_some() || self.farewell.is_some();
        let Some(failures) = checks.poll(now).or(leaving.then(Vec::new)) else { return };
        for failure in failures {
            let evidence = self.facilities.output.redactor.text(failure.as_bytes());
            self.facilities.hardware.report(Symptom::ProbeFailed, None, evidence);
        }
        if !self.facilities.config.probes.is_empty() {
            process::trees(self.roots())
                .into_iter()
                .for_each(|pid| process::signal(pid, Signal::KILL));
        }
        self.switch(Activity::Idle, now);
    }

    fn switch(&mut self, activity: Activity, now: Now) {
        (self.activity, self.idle_since, self.reporter.news) = (activity, now.awake, true);
    }

    /// The agent's children that belong to the attempt.
    fn roots(&self) -> Vec<u32> {
        let ranks: Vec<u32> = self
            .attempt
            .iter()
            .flat_map(|attempt| &attempt.ranks)
            .filter_map(Rank::live_pid)
            .collect();
        let others = process::children(std::process::id()).into_iter();
        let others = others.filter(|&pid| !ranks.contains(&pid) && !self.facilities.warm.owns(pid));
        ranks.iter().copied().chain(others).collect()
    }

    fn notice(&self, text: &str) {
        self.facilities.output.notice(self.launch.attempt, text, true);
    }

    fn is_done(&mut self) -> bool {
        let given_up = self.interrupt.is_some()
            && (!self.contact.ever || self.clock.now().since(self.idle_since) > FAREWELL_TIMEOUT);
        matches!(self.activity, Activity::Idle) && (self.farewell.is_some() || given_up)
    }

    async fn close(mut self) -> Option<Farewell> {
        self.attempt = None;
        let Facilities { config, output, .. } = &self.facilities;
        process::sweep(&self.unreaped, config.kill_timeout);
        let scratch = std::path::Path::new(&config.scratch);
        // The last agent to go takes the launcher's directory with it, in case that was killed.
        let _ = (fs::remove_dir_all(scratch), scratch.parent().map(fs::remove_dir));
        output
            .flush(
                self.launch.attempt,
                if self.interrupt.is_some() { FLUSH_PATIENCE / 5 } else { FLUSH_PATIENCE },
            )
            .await;
        self.farewell
    }
}

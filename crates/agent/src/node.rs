//! The agent's event loop.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use remuster_core::Signal;
use remuster_core::node::{Epoch, Launch, NodeStage, NodeStatus, Order, Start};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::attempt::{Attempt, Facilities};
use crate::c10d::Port;
use crate::clock::{Clock, Now};
use crate::config::{Config, Control};
use crate::oom::OomWatch;
use crate::output::Output;
use crate::rank::Rank;
use crate::signals::{self, Signals};
use crate::stopping::{Remaining, Stopping};
use crate::warm::Warm;
use crate::{link, process};

/// Exits wake the loop by themselves. Ticks only sample progress, which carries its own times.
const TICK: Duration = Duration::from_millis(100);
const REPORT_EVERY: Duration = Duration::from_secs(1);
/// Stacks are written piecemeal, so they are taken as whole once they stop growing for this long.
const STACK_TICK: Duration = Duration::from_millis(10);
const STACK_TIMEOUT: Duration = Duration::from_millis(300);
/// A fork server that is still importing is ahead of any cold start, unless it is stuck.
const WARM_TIMEOUT: Duration = Duration::from_secs(60);
/// Forking standbys waits for the ranks' first step, or this long, so as not to slow a recovery.
const REPLENISH_AFTER: Duration = Duration::from_millis(500);
/// Unwatched ranks could hold their GPUs for ever.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(600);
/// How long an interrupted agent waits for the controller to take note.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(5);
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);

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
    let now = node.clock.now();
    let (statuses, latest) = watch::channel(node.status(now));
    let mut link = link::connect(config.controller.clone(), latest);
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
                node.handle_control(Control::Interrupt(signal));
            },
            Some(event) = link.recv() => node.handle_link(event),
            () = node.facilities.warm.changed() => {}
            () = sleep_until(tick_at) => {
                node.tick();
                tick_at = Instant::now() + TICK;
            }
        }
        if let Some(status) = node.advance()? {
            statuses.send_replace(status);
        }
        if node.probe.is_some() {
            tick_at = tick_at.min(Instant::now() + STACK_TICK);
        }
    }
    node.close().await;
    Ok(())
}

/// A probe that is waiting for stacks.
struct Probe {
    id: u64,
    began_at: Duration,
    /// The ranks that were asked, each with the length of its stack at the last look.
    asked: Vec<(usize, u64)>,
}

enum Activity {
    Idle,
    /// Waiting for standbys.
    Launching {
        launch: Launch,
        since: Duration,
    },
    Running,
    Stopping(Stopping),
}

struct Node {
    facilities: Facilities,
    clock: Clock,
    port: Port,
    epoch: Epoch,
    attempt_number: u32,
    activity: Activity,
    /// Kept after it has stopped, for the controller to read.
    attempt: Option<Attempt>,
    unreaped: Vec<u32>,
    interrupt: Option<Signal>,
    probe: Option<Probe>,
    /// The last probe that was answered, and whether with stacks.
    answered: (u64, bool),
    cold_reason_shown: Option<String>,
    disconnected_at: Option<Duration>,
    idle_since: Duration,
    finished: bool,
    sequence: u64,
    /// `None` when there is news.
    reported_at: Option<Duration>,
}

impl Node {
    fn new(config: Arc<Config>) -> io::Result<Node> {
        Ok(Node {
            port: Port::bind(&config.store.host, config.store.port.unwrap_or(0))?,
            facilities: Facilities {
                output: Output::new(config.clone())?,
                warm: Warm::new(config.clone())?,
                oom: OomWatch::new(),
                config,
            },
            clock: Clock::new(),
            epoch: Epoch::default(),
            attempt_number: 0,
            activity: Activity::Idle,
            attempt: None,
            unreaped: Vec::new(),
            interrupt: None,
            probe: None,
            answered: (0, false),
            cold_reason_shown: None,
            disconnected_at: Some(Duration::ZERO),
            idle_since: Duration::ZERO,
            finished: false,
            sequence: 0,
            reported_at: Some(Duration::ZERO),
        })
    }

    fn handle_link(&mut self, event: link::Event) {
        let now = self.clock.now();
        match event {
            link::Event::Connected => self.disconnected_at = None,
            link::Event::Disconnected => drop(self.disconnected_at.get_or_insert(now.awake)),
            link::Event::Order(Order::Launch(launch)) => {
                if launch.epoch > self.epoch
                    && matches!(self.activity, Activity::Idle)
                    && self.interrupt.is_none()
                {
                    (self.epoch, self.attempt) = (launch.epoch, None);
                    (self.attempt_number, self.answered.1) = (launch.attempt, false);
                    self.activity = Activity::Launching { launch, since: now.awake };
                }
            }
            link::Event::Order(Order::Probe { epoch, id, stacks }) if epoch == self.epoch => {
                self.begin_probe(id, stacks, now)
            }
            link::Event::Order(Order::Stop { epoch, signal, hung }) if epoch >= self.epoch => {
                if epoch > self.epoch && matches!(self.activity, Activity::Idle) {
                    (self.epoch, self.attempt, self.reported_at) = (epoch, None, None);
                }
                self.stop(signal, &hung, now);
            }
            link::Event::Order(Order::Notice(text)) => self.notice(&text),
            link::Event::Order(Order::Finish) => {
                self.finished = true;
                self.stop(Signal::TERM, &[], now);
            }
            link::Event::Order(Order::Probe { .. } | Order::Stop { .. }) => {}
        }
    }

    fn handle_control(&mut self, control: Control) {
        let now = self.clock.now();
        match control {
            Control::Interrupt(signal) => {
                self.handle_control(Control::Resume);
                if self.interrupt.is_none() {
                    (self.interrupt, self.idle_since, self.reported_at) =
                        (Some(signal), now.awake, None);
                    self.stop(signal, &[], now);
                }
            }
            Control::Kill => {
                if let Activity::Stopping(stopping) = &mut self.activity {
                    stopping.skip_grace(now);
                }
            }
            Control::Forward(signal) => {
                self.sample(now);
                self.attempt.iter().for_each(|attempt| attempt.forward(signal));
            }
            Control::Suspend | Control::Resume => {
                let suspend = matches!(control, Control::Suspend);
                if std::mem::replace(&mut self.clock.suspended, suspend) != suspend {
                    let signal = if suspend { Signal::STOP } else { Signal::CONT };
                    process::trees(self.roots())
                        .into_iter()
                        .for_each(|pid| process::signal(pid, signal));
                }
            }
        }
    }

    fn tick(&mut self) {
        let now = self.clock.now();
        self.sample(now);
        self.check_probe(now);
        if self.reported_at.is_some_and(|at| now.since(at) >= REPORT_EVERY) || self.clock.suspended
        {
            self.survey(now);
            self.reported_at = None;
        }
        if self.disconnected_at.is_some_and(|at| now.since(at) > CONTROLLER_TIMEOUT)
            && self.interrupt.is_none()
        {
            self.notice("the controller has been gone too long; stopping the ranks");
            self.handle_control(Control::Interrupt(Signal::TERM));
        }
        if let (Activity::Running, Some(attempt)) = (&self.activity, &self.attempt)
            && (now.since(attempt.started_at) >= REPLENISH_AFTER
                || attempt.ranks.iter().all(Rank::has_beaten))
        {
            self.facilities.warm.replenish();
        }
    }

    /// Does all that has become possible, and returns a status if there is news.
    fn advance(&mut self) -> io::Result<Option<NodeStatus>> {
        let now = self.clock.now();
        self.reap(now);
        if !self.clock.suspended {
            self.advance_launch(now)?;
            self.advance_stop(now);
        }
        Ok(self.reported_at.is_none().then(|| self.status(now)))
    }

    fn reap(&mut self, now: Now) {
        while let Some((pid, end)) = process::reap() {
            let asked = !matches!(self.activity, Activity::Running);
            match self.attempt.as_mut().and_then(|attempt| attempt.rank_with_pid(pid)) {
                Some(rank) => rank.ended(end, asked, now, &mut self.facilities.oom),
                None => {
                    self.facilities.warm.handle_exit(pid);
                    continue;
                }
            }
            if !asked {
                self.reported_at = None;
            }
        }
    }

    fn advance_launch(&mut self, now: Now) -> io::Result<()> {
        let Activity::Launching { launch, since } = &self.activity else { return Ok(()) };
        let overdue = || {
            (now.since(*since) > WARM_TIMEOUT).then(|| Err("the fork server is not ready".into()))
        };
        let Some(standbys) = self.facilities.warm.take().or_else(overdue) else { return Ok(()) };
        if !self.facilities.config.store.served {
            self.port.vacate();
        }
        let attempt =
            Attempt::launch(&mut self.facilities, launch, standbys, self.port.serve()?, now)?;
        match &attempt.start {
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
        (self.attempt, self.activity, self.reported_at) = (Some(attempt), Activity::Running, None);
        Ok(())
    }

    fn stop(&mut self, signal: Signal, hung: &[u32], now: Now) {
        if matches!(self.activity, Activity::Running | Activity::Launching { .. }) {
            self.reap(now);
            let ranks = self.attempt.iter().flat_map(|attempt| &attempt.ranks);
            let hung =
                ranks.filter(|rank| hung.contains(&rank.rank)).filter_map(Rank::live_pid).collect();
            self.activity =
                Activity::Stopping(Stopping::new(signal, hung, &self.facilities.config, now));
            self.probe = None;
        }
    }

    fn advance_stop(&mut self, now: Now) {
        let roots =
            if matches!(self.activity, Activity::Stopping(_)) { self.roots() } else { return };
        let Activity::Stopping(stopping) = &mut self.activity else { return };
        self.unreaped = match stopping.advance(roots, now) {
            Remaining::Some => return,
            Remaining::None => Vec::new(),
            Remaining::Unreaped(pids) => pids,
        };
        let store = &self.facilities.config.store;
        // If no new port can be had, the old one serves as well: its clients have all gone.
        if let Some(Ok(port)) = store.port.is_none().then(|| Port::bind(&store.host, 0)) {
            self.port = port;
        }
        (self.activity, self.idle_since, self.reported_at) = (Activity::Idle, now.awake, None);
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

    fn sample(&mut self, now: Now) {
        for rank in self.attempt.iter_mut().flat_map(|attempt| &mut attempt.ranks) {
            let had_beaten = rank.has_beaten();
            rank.sample(now);
            if rank.has_beaten() != had_beaten {
                self.reported_at = None;
            }
        }
    }

    fn survey(&mut self, now: Now) {
        self.facilities.oom.refresh();
        for rank in self.attempt.iter_mut().flat_map(|attempt| &mut attempt.ranks) {
            rank.survey(now, &mut self.facilities.oom);
        }
    }

    fn begin_probe(&mut self, id: u64, stacks: bool, now: Now) {
        self.sample(now);
        self.survey(now);
        let stacks = stacks && !self.clock.suspended;
        let ranks =
            self.attempt.iter_mut().flat_map(|attempt| attempt.ranks.iter_mut().enumerate());
        let asked: Vec<(usize, u64)> =
            ranks.filter_map(|(index, rank)| rank.probe(stacks).then_some((index, 0))).collect();
        if asked.is_empty() {
            (self.probe, self.answered, self.reported_at) = (None, (id, stacks), None);
        } else {
            self.probe = Some(Probe { id, began_at: now.awake, asked });
        }
    }

    fn check_probe(&mut self, now: Now) {
        let (Some(probe), Some(attempt)) = (&mut self.probe, &self.attempt) else { return };
        let mut whole = true;
        for (index, seen) in &mut probe.asked {
            let length = attempt.ranks[*index].page.stack_length();
            whole &= std::mem::replace(seen, length) == length && length > 0;
        }
        if whole || now.since(probe.began_at) > STACK_TIMEOUT {
            (self.answered, self.reported_at) = ((probe.id, true), None);
            self.probe = None;
        }
    }

    fn status(&mut self, now: Now) -> NodeStatus {
        self.sample(now);
        self.sequence += 1;
        self.reported_at = Some(now.awake);
        let config = &self.facilities.config;
        let attempt = self.attempt.as_ref();
        let (probe, with_stacks) = self.answered;
        NodeStatus {
            name: config.node.clone(),
            incarnation: config.incarnation,
            sequence: self.sequence,
            epoch: self.epoch,
            stage: match self.activity {
                Activity::Idle => NodeStage::Idle,
                Activity::Launching { .. } | Activity::Running => NodeStage::Running,
                Activity::Stopping(_) => NodeStage::Stopping,
            },
            store_port: self.port.number(),
            interrupt: self.interrupt,
            probe,
            age: attempt.map(|attempt| now.since(attempt.started_at)).unwrap_or_default(),
            start: attempt.map(|attempt| attempt.start.clone()),
            ranks: attempt
                .map(|a| {
                    a.statuses(now, self.clock.suspended, with_stacks, &self.facilities.output)
                })
                .unwrap_or_default(),
            unreaped: self.unreaped.clone(),
        }
    }

    fn notice(&self, text: &str) {
        self.facilities.output.notice(self.attempt_number, text);
    }

    fn is_done(&mut self) -> bool {
        let given_up =
            self.interrupt.is_some() && self.clock.now().since(self.idle_since) > FAREWELL_TIMEOUT;
        matches!(self.activity, Activity::Idle) && (self.finished || given_up)
    }

    async fn close(mut self) {
        self.attempt = None;
        let Facilities { config, output, .. } = &self.facilities;
        process::sweep(&self.unreaped, config.kill_timeout);
        let _ = fs::remove_dir_all(&config.scratch);
        output.flush(self.attempt_number, FLUSH_PATIENCE).await;
    }
}

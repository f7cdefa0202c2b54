//! The agent's event loop, and the life of an attempt on this node.

mod closing;
mod input;
mod launch;
mod lease;
mod nesting;
mod parking;
mod report;
mod testing;
mod working;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::node::{End, Generation, Launch, Symptom};
use remuster_core::model::pair_test::PairResult;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::time::{Instant, sleep_until};

use self::input::Contact;
use self::launch::Pending;
use self::lease::Lease;
use self::nesting::Nesting;
use self::parking::Directions;
use self::report::Reporter;
use crate::attempt::{Attempt, Facilities};
use crate::c10d::{self, Port};
use crate::checks::Checks;
use crate::clock::{Clock, Now};
use crate::compile_cache::CompileCache;
use crate::config::{Config, Control, Farewell};
use crate::hardware::Hardware;
use crate::heartbeat::{Beat, Heartbeat, Line};
use crate::oom::OomWatch;
use crate::output::Output;
use crate::pair_test::RunningTest;
use crate::rank::Rank;
use crate::redact::Redactor;
use crate::signals::{self, SWEEP_TIMEOUT, Signals};
use crate::slots::Slots;
use crate::snapshots::Snapshots;
use crate::stopping::{Cleaner, Remaining, Stopping};
use crate::warm::Warm;
use crate::{descriptors, link, process, training, wrapper};

/// How often progress is sampled. It carries its own timestamps, and exits wake the loop at once.
const TICK: Duration = Duration::from_millis(100);
/// Forking standbys waits for the ranks' first step, or this long, so as not to slow a recovery.
const REPLENISH_AFTER: Duration = Duration::from_millis(500);
/// How soon failed probes are run again. The fault may be transient, and the job may be waiting for this
/// node.
const RECHECK_AFTER: Duration = Duration::from_secs(5);
/// How long an interrupted agent waits for the controller to acknowledge that.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(5);
/// If the stores stay at their connection limit this long before any rank has trained, none ever will.
const FULL_TIMEOUT: Duration = Duration::from_secs(5);

type Commands = Lines<BufReader<tokio::net::UnixStream>>;

/// Runs the agent, on the configuration and the commands that come from `launcher`. Returns its exit code, which in
/// torchrun's place is torchrun's.
pub async fn run(launcher: UnixStream) -> io::Result<u8> {
    process::adopt_orphans()?;
    descriptors::raise_limit();
    // A scheduler may signal every process of a job. The launcher forwards the signals meant for the ranks.
    let others = [Signal::USR1, Signal::USR2, signals::FILE_TOO_LARGE];
    let mut signals = Signals::catch(Signal::ENDING.into_iter().chain(others))?;
    launcher.set_nonblocking(true)?;
    let mut commands = BufReader::new(tokio::net::UnixStream::from_std(launcher)?).lines();
    let config: Arc<Config> =
        Arc::new(serde_json::from_str(&commands.next_line().await?.unwrap_or_default())?);

    // Slots wait for their own tasks, and thousands of those may end in a second.
    let mut exits = Signals::catch(config.tasks.is_none().then_some(signals::CHILD))?;
    let (socket_id, mut ranks) = training::listen()?;
    let mut calls = wrapper::listen(socket_id)?;
    let spare = descriptors::limit().saturating_sub(descriptors::needed_by_agent(config.ranks));
    c10d::allow_connections(spare);
    let mut node = Node::new(config.clone(), socket_id)?;
    node.advance()?;
    let mut link = link::connect(config.controller.clone(), node.reporter.outbox());
    let (mut launcher_lives, mut heartbeat) = (true, Heartbeat::default());
    let mut tick_at = Instant::now() + TICK;
    while !node.is_done() {
        tokio::select! {
            biased;
            command = commands.next_line(), if launcher_lives => match command {
                Ok(Some(line)) => {
                    let control = serde_json::from_str(&line)?;
                    if let Control::Redirect(controller) = &control {
                        link = link::connect(controller.clone(), node.reporter.outbox());
                    }
                    node.handle_control(control);
                }
                _ => {
                    launcher_lives = false;
                    // A controller on this node hears of that too, and knows whether another can take over.
                    let may_go_on = node.facilities.config.may_be_succeeded;
                    node.handle_control(if may_go_on { Control::Leave(Signal::KILL) } else { Control::Interrupt(Signal::KILL) });
                    node.handle_control(Control::Kill);
                }
            },
            signal = signals.next() => if Signal::ENDING.contains(&signal) {
                node.was_signalled_directly = true;
                node.slots.iter().for_each(Slots::doubt);
                node.interrupt(signal, !config.has_peers);
            },
            _ = exits.next() => {}
            Some(event) = link.recv() => node.handle_link(event),
            Some(event) = ranks.recv() => node.handle_rank(event),
            Some(call) = calls.recv() => if let Some((call, nested)) = node.take_call(call) {
                link.close();
                // A second torchrun beside the first is left to itself.
                let refuse = async { while calls.recv().await.is_some() {} };
                tokio::select! {
                    ended = node.stand_in_for_launcher(call, nested, &mut commands, &mut heartbeat) => ended?,
                    () = refuse => {}
                }
                while link.try_recv().is_ok() {}
                if node.farewell.is_none() {
                    link = link::connect(node.contact.controller.clone(), node.reporter.outbox());
                }
            },
            () = node.facilities.warm.changed() => {}
            () = sleep_until(tick_at) => {
                node.tick();
                tick_at = Instant::now() + TICK;
            }
            () = Slots::changed(node.slots.as_ref()) => node.reporter.news = true,
        }
        node.advance()?;
        if launcher_lives {
            let beat = Beat {
                lease_ends_at: node.lease_ends_at(),
                job_ended: false,
                contact: node.contact.for_launcher(),
            };
            heartbeat.send(commands.get_ref().get_ref(), beat);
        }
        if let Some(soon) = node.reporter.hurry() {
            tick_at = tick_at.min(Instant::now() + soon);
        }
    }
    let final_report = node.close(&mut commands, &mut signals, &mut heartbeat).await;
    let has_returned = matches!(final_report.farewell, Some(Farewell::Returned))
        && final_report.output_error.is_none();
    // The launcher may have gone.
    let _ = commands.get_mut().write_all(&Line::Last(final_report).to_bytes()).await;
    Ok((config.nested.is_some() && !has_returned).into())
}

enum Activity {
    Idle,
    Checking(Checks),
    Testing(RunningTest),
    /// The launch is waiting for standbys.
    Launching {
        since: Duration,
    },
    Running,
    /// Some ranks are being ended, and the agent waits for the others to park.
    Halting(Stopping),
    Halted,
    Stopping {
        stopping: Stopping,
        check: bool,
    },
}

struct Node {
    facilities: Facilities,
    reporter: Reporter,
    contact: Contact,
    lease: Lease,
    clock: Clock,
    /// Whether the user has suspended the job.
    is_suspended: bool,
    /// When the stores reached their connection limit, if they are still at it.
    full_since: Option<Duration>,
    /// The port for the c10d store of the next attempt.
    port: Port,
    port_used: bool,
    keeper_port: Port,
    keeper: c10d::Server,
    snapshots: Snapshots,
    /// It grows when the node is handed over to an agent in torchrun's place, and when it is taken back.
    incarnation: u64,
    nesting: Nesting,
    generation: Generation,
    /// The latest launch.
    launch: Launch,
    /// A newer launch, which the node is not yet ready for.
    pending: Option<Pending>,
    directions: Directions,
    activity: Activity,
    /// The current attempt. It is kept after it has stopped, so that the controller can read how it ended.
    attempt: Option<Attempt>,
    slots: Option<Slots>,
    /// The pids and exit times of ranks that exited with code 0, which a signal to the whole job may yet
    /// explain.
    exited: Vec<(u32, Duration)>,
    unreaped: Vec<u32>,
    /// Whether the last run of the user's probes failed.
    unfit: bool,
    tested: Option<PairResult>,
    /// The signal that interrupted the agent, and whether it ends the whole job.
    interrupt: Option<(Signal, bool)>,
    /// Whether the signal came directly and not through the launcher, so that the ranks may have had it too.
    was_signalled_directly: bool,
    /// When the first notice of termination came. The grace period runs from then.
    noticed_at: Option<Now>,
    farewell: Option<Farewell>,
    cold_reason_shown: Option<String>,
    compile_cache: Option<CompileCache>,
    idle_since: Duration,
}

impl Node {
    fn new(config: Arc<Config>, socket_id: u64) -> io::Result<Node> {
        let hardware = Hardware::new(&config);
        let (mut clock, lease) = (Clock::new(), Lease::new(config.orphan_timeout));
        let keeper_port = Port::bind(&config.store.host, 0)?;
        let mut node = Node {
            port: Port::bind(&config.store.host, config.store.port.unwrap_or(0))?,
            port_used: false,
            keeper: keeper_port.serve()?,
            keeper_port,
            snapshots: Snapshots::new(&config, socket_id)?,
            contact: Contact::new(&config),
            incarnation: config.incarnation,
            nesting: Nesting::default(),
            activity: Activity::Checking(Checks::start(&config, clock.now())?),
            facilities: Facilities {
                output: Output::new(
                    config.logs.clone(),
                    Redactor::of_command(
                        config.program.leading.iter().chain(&config.program.arguments),
                    ),
                )?,
                warm: Warm::new(config.clone())?,
                oom: OomWatch::new(),
                hardware,
                socket_id,
                config,
            },
            reporter: Reporter::new(),
            lease,
            is_suspended: false,
            full_since: None,
            clock,
            generation: Generation::default(),
            launch: Launch::default(),
            pending: None,
            directions: Directions::default(),
            noticed_at: None,
            attempt: None,
            slots: None,
            exited: Vec::new(),
            unreaped: Vec::new(),
            unfit: false,
            tested: None,
            interrupt: None,
            was_signalled_directly: false,
            farewell: None,
            cold_reason_shown: None,
            compile_cache: None,
            idle_since: Duration::ZERO,
        };
        let (Facilities { config, output, hardware, .. }, id) =
            (&node.facilities, node.profile().id());
        if let Some(uid) = config.job.as_ref().or(config.tasks.as_ref().map(|tasks| &tasks.job)) {
            output.open_history(uid, &config.log_name(&id));
        }
        node.slots = Slots::start(config, &id.0, &hardware.devices)?;
        if let Some(warning) = hardware.warning() {
            node.notice(&warning);
        }
        Ok(node)
    }

    fn tick(&mut self) {
        let now = self.clock.now();
        self.check_lease(now);
        self.check_contact(now);
        self.check_descriptors(now);
        self.observe(now);
        let calm = match (&self.activity, &self.attempt) {
            (Activity::Running, Some(attempt)) => {
                now.since(attempt.started_at) >= REPLENISH_AFTER
                    || attempt.ranks.iter().all(Rank::has_beaten)
            }
            // This node is a spare, or is waiting for others.
            (Activity::Idle, _) => now.since(self.idle_since) >= REPLENISH_AFTER,
            _ => false,
        };
        if calm {
            self.replenish();
        }
    }

    fn check_descriptors(&mut self, now: Now) {
        let is_starting =
            matches!(self.activity, Activity::Running) && !self.ranks().any(Rank::has_beaten);
        self.full_since = (is_starting && self.has_live_ranks() && c10d::is_full())
            .then(|| self.full_since.unwrap_or(now.awake));
        if self.full_since.take_if(|since| now.since(*since) >= FULL_TIMEOUT).is_some() {
            self.report_exhaustion("has no file descriptor for another connection to its store");
        }
    }

    fn report_exhaustion(&mut self, what: &str) {
        let evidence = format!("{what} (its limit is {})", descriptors::limit());
        self.reporter.news |=
            self.facilities.hardware.report(Symptom::OutOfDescriptors, None, evidence);
    }

    /// Takes every step that has become possible, and sends a status if anything has changed.
    fn advance(&mut self) -> io::Result<()> {
        let now = self.clock.now();
        self.reap(now);
        if !self.clock.suspended {
            self.advance_slots(now);
            self.advance_nesting(now);
            self.advance_stop(now)?;
            self.advance_halt(now)?;
            self.advance_checks(now)?;
            self.advance_test(now);
            match self.advance_launch(now) {
                Err(error) if descriptors::is_exhaustion(&error) => {
                    self.report_exhaustion(&format!("cannot start its ranks: {error}"));
                    self.stop(Signal::TERM, &[], false, now);
                }
                launched => launched?,
            }
        }
        if !matches!(self.activity, Activity::Running | Activity::Launching { .. }) {
            self.snapshots.freeze();
        }
        for notice in self.snapshots.take_notices() {
            self.notice(&format!("WARNING: {} {notice}", self.facilities.config.node));
        }
        self.publish(now);
        Ok(())
    }

    fn reap(&mut self, now: Now) {
        let asked = !matches!(self.activity, Activity::Running | Activity::Launching { .. });
        let is_allocated = self.facilities.config.is_allocated;
        // A rank that handles a signal to the whole job may well exit with code 0.
        let is_doubted =
            asked || self.was_signalled_directly || (is_allocated && self.interrupt.is_some());
        while let Some((pid, end)) = process::reap() {
            match end == End::Code(0) && self.ranks().any(|rank| rank.live_pid() == Some(pid)) {
                true => self.exited.push((pid, now.awake)),
                false => self.handle_exit(pid, end, asked, now),
            }
        }
        let patience = if is_allocated && !is_doubted { SWEEP_TIMEOUT } else { Duration::ZERO };
        let due: Vec<_> =
            self.exited.extract_if(.., |(_, at)| now.since(*at) >= patience).collect();
        due.into_iter().for_each(|(pid, _)| self.handle_exit(pid, End::Code(0), is_doubted, now));
    }

    fn handle_exit(&mut self, pid: u32, end: End, asked: bool, now: Now) {
        if let Some(rank) = self.attempt.as_mut().and_then(|attempt| attempt.rank_with_pid(pid)) {
            rank.ended(end, asked, now, &mut self.facilities.oom);
            self.reporter.news |= !asked;
            if rank.ran_out_of_memory() {
                self.snapshots.handle_oom();
            }
        } else if let Activity::Checking(checks) = &mut self.activity {
            checks.handle_exit(pid, end);
        } else if let Activity::Testing(test) = &mut self.activity {
            test.handle_exit(pid, end);
        }
        self.facilities.warm.handle_exit(pid);
    }

    fn ranks(&self) -> impl Iterator<Item = &Rank> {
        self.attempt.iter().flat_map(|attempt| &attempt.ranks)
    }

    fn ranks_mut(&mut self) -> impl Iterator<Item = &mut Rank> {
        self.attempt.iter_mut().flat_map(|attempt| &mut attempt.ranks)
    }

    fn has_live_ranks(&self) -> bool {
        self.ranks().filter_map(Rank::live_pid).any(|pid| !self.unreaped.contains(&pid))
    }

    fn sessions(&self, ranks: &[u32]) -> Vec<u32> {
        self.ranks().filter(|rank| ranks.contains(&rank.rank)).filter_map(Rank::live_pid).collect()
    }

    fn stop(&mut self, signal: Signal, hung: &[u32], check: bool, now: Now) {
        if self.lease.lapsed_at.is_some() {
            return self.kill_paused(now);
        }
        let has_ranks = self.has_live_ranks();
        self.nesting.has_returned = false;
        match &mut self.activity {
            Activity::Stopping { check: wanted, .. } => *wanted |= check,
            Activity::Idle => {}
            Activity::Checking(_) if !has_ranks => {}
            _ => {
                self.reap(now);
                self.slots.iter().for_each(Slots::stop);
                self.ranks_mut().for_each(|rank| rank.mark_to_stop(signal));
                // Time spent on saving is part of the grace period.
                let since = self.noticed_at.unwrap_or(now);
                let patience = self.facilities.config.patience();
                let stopping = Stopping::new(signal, self.sessions(hung), patience, since);
                let check = check && !self.directions.checked;
                self.activity = Activity::Stopping { stopping, check };
            }
        }
    }

    /// Kills ranks that were paused when the lease expired. They may have been replaced, so they get no time
    /// to save.
    fn kill_paused(&mut self, now: Now) {
        process::trees(self.roots())
            .into_iter()
            .filter(|&pid| Cleaner::of(pid).is_none())
            .for_each(|pid| process::signal(pid, Signal::KILL));
        self.lease.lapsed_at = None;
        self.stop(Signal::KILL, &[], false, now);
        self.apply_pause();
    }

    fn advance_stop(&mut self, now: Now) -> io::Result<()> {
        let roots = if matches!(self.activity, Activity::Stopping { .. }) {
            self.roots()
        } else {
            return Ok(());
        };
        let Activity::Stopping { stopping, check } = &mut self.activity else { return Ok(()) };
        let is_saving = |session| self.attempt.iter().any(|attempt| attempt.is_saving(session));
        self.unreaped = match stopping.advance_sparing(roots, now, is_saving) {
            Remaining::Some => return Ok(()),
            Remaining::None if !self.slots.iter().all(Slots::have_settled) => return Ok(()),
            Remaining::None => Vec::new(),
            Remaining::Unreaped(pids) => pids,
        };
        let config = &self.facilities.config;
        let check = *check && self.interrupt.is_none() && self.farewell.is_none();
        let next =
            if check { Activity::Checking(Checks::start(config, now)?) } else { Activity::Idle };
        self.renew_port();
        self.switch(next, now);
        Ok(())
    }

    /// Moves the store to a new port, which keeps out the ranks of a lost node. A job of one node has no such
    /// ranks, so it keeps a port that its user named and only empties the backlog.
    fn renew_port(&mut self) {
        let store = &self.facilities.config.store;
        // An unused port is kept, since the controller may already have given it to other nodes.
        if std::mem::take(&mut self.port_used) {
            match store.port.is_none().then(|| Port::bind(&store.host, 0)) {
                Some(Ok(port)) => self.port = port,
                _ => self.port.turn_away(),
            }
        }
    }

    fn advance_checks(&mut self, now: Now) -> io::Result<()> {
        let leaving = self.interrupt.is_some() || self.farewell.is_some();
        let due = self.unfit && !leaving && now.since(self.idle_since) >= RECHECK_AFTER;
        if due && matches!(self.activity, Activity::Idle) && self.pending.is_none() {
            self.switch(Activity::Checking(Checks::start(&self.facilities.config, now)?), now);
        }
        let Activity::Checking(checks) = &mut self.activity else { return Ok(()) };
        let sessions = checks.sessions();
        let Some(failures) = checks.poll(now).or(leaving.then(Vec::new)) else { return Ok(()) };
        // A lasting failure is reported once, however often the probes see it.
        let known = std::mem::replace(&mut self.unfit, !failures.is_empty());
        if known && !self.unfit && !leaving {
            let evidence = "the probes have passed again".into();
            self.facilities.hardware.report(Symptom::ProbesPassed, None, evidence);
        }
        for failure in failures.into_iter().filter(|_| !known) {
            let evidence = self.facilities.output.redactor.text(failure.as_bytes());
            self.facilities.hardware.report(Symptom::ProbeFailed, None, evidence);
        }
        if !self.facilities.config.probes.is_empty() {
            let mut left = self.roots();
            if self.has_live_ranks() {
                left.retain(|&pid| {
                    process::stat(pid).is_some_and(|s| sessions.contains(&s.session))
                });
            }
            process::trees(left).into_iter().for_each(|pid| process::signal(pid, Signal::KILL));
        }
        self.rest(now);
        Ok(())
    }

    fn rest(&mut self, now: Now) {
        self.switch(if self.has_live_ranks() { Activity::Halted } else { Activity::Idle }, now);
    }

    fn switch(&mut self, activity: Activity, now: Now) {
        (self.activity, self.idle_since, self.reporter.news) = (activity, now.awake, true);
    }

    /// The agent's children that belong to the attempt.
    fn roots(&self) -> Vec<u32> {
        let ranks: Vec<u32> = self.ranks().filter_map(Rank::live_pid).collect();
        let others = process::children(std::process::id()).into_iter();
        let others = others.filter(|&pid| !ranks.contains(&pid) && !self.facilities.warm.owns(pid));
        let others = others.filter(|&pid| Cleaner::of(pid) != Some(Cleaner::ShmManager));
        ranks.iter().copied().chain(others).collect()
    }

    fn notice(&self, text: &str) {
        self.facilities.output.notice(self.launch.attempt, text, true);
    }

    fn is_done(&mut self) -> bool {
        let now = self.clock.now();
        // Other nodes may take longer to stop, and the job may then need this one to save its snapshot.
        let may_be_needed = self.contact.lost.is_none()
            && self.noticed_at.is_some_and(|at| now.since(at.awake) < self.facilities.config.grace)
            && self.snapshots.parts().iter().any(|part| part.can_be_saved);
        let given_up = self.interrupt.is_some()
            && !may_be_needed
            && (!self.contact.ever || now.since(self.idle_since) > FAREWELL_TIMEOUT);
        matches!(self.activity, Activity::Idle) && (self.farewell.is_some() || given_up)
    }
}

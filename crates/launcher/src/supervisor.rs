//! The foreground process. It passes signals on, and starts the controller or an agent again if
//! one dies or freezes.
//!
//! It and the agent each clean up if the other is killed, so that no rank outlives the job.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use remuster_agent::config::{Config, Control, Farewell, FinalReport};
use remuster_agent::heartbeat::{self, monotonic};
use remuster_agent::process;
use remuster_agent::signals::{CHILD, FILE_TOO_LARGE, Signals};
use remuster_controller::{Interrupt, Outcome};
use remuster_core::Signal;
use remuster_core::model::node::End;
use remuster_core::model::time::{Span, millis};
use remuster_slurm::Attendance;
use tokio::time::{Instant, sleep_until};

use crate::child::Child;
use crate::controller::ControllerConfig;
use crate::error::say;
use crate::plan::Plan;
use crate::rescue::Rescue;
use crate::succession::{self, Hosting, Move, Succession};

/// An agent that dies this many times in a minute is not restarted again.
const AGENT_DEATHS_MAX: usize = 20;
/// The least time between two starts of the controller.
const CONTROLLER_PAUSE: Duration = Duration::from_millis(200);
/// The pause after a controller has exited by itself. It has said why, and is likely to fail again.
const CONTROLLER_FAILURE_PAUSE: Duration = Duration::from_secs(5);
/// A child that is silent for this long has frozen. Its disk or its driver may only be slow, and an agent's
/// ranks die with it, so this is the longest wait that still lets the job go on within a minute.
const FROZEN_AFTER: Duration = Duration::from_secs(45);
/// The shorter limit for a controller that a signal has stopped, which must be replaced within the nodes'
/// leases, and for any child after a second Ctrl-C.
const FROZEN_AFTER_SHORT: Duration = Duration::from_secs(5);
/// A process in uninterruptible sleep outlives SIGKILL, but will run no more of its own code.
const UNREAPED_AFTER: Duration = Duration::from_secs(5);
/// How many controllers in a row are asked how the job ended.
const DISMISSALS_MAX: u32 = 2;

pub enum Ending {
    /// The job has ended.
    Job {
        outcome: Box<Outcome>,
        /// The signal that interrupted this launcher, if any.
        signal: Option<Signal>,
        /// Whether this launcher ran the controller in place of the one that began the job.
        took_over: bool,
    },
    /// The job goes on without this node, which was interrupted by the signal if there is one.
    Left {
        /// Whether the node left because it could not reach the controller.
        is_orphaned: bool,
        reason: String,
        signal: Option<Signal>,
    },
    SecretRefused,
}

/// Catches the launcher's signals. From here on they wait for [`supervise`] instead of killing this process.
pub fn catch_signals(ending: &[Signal]) -> io::Result<Signals> {
    let others = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT, CHILD, FILE_TOO_LARGE];
    Signals::catch(Signal::ENDING.iter().chain(&others).chain(ending).copied())
}

pub async fn supervise(plan: &Plan, mut signals: Signals) -> io::Result<Ending> {
    process::adopt_orphans()?;
    let mut supervisor = Supervisor {
        plan,
        // A shell that has replaced itself with this process may have left children to it.
        foreign: process::children(std::process::id()),
        hosting: plan.host.as_ref().map(|host| host.hosting.clone()),
        took_over: false,
        succession: plan.origin.as_ref().map(|origin| {
            let rescue = plan.rescue.as_ref().map(|spec| Rescue::new(&plan.home, origin, spec));
            Succession::new(&plan.home, origin, rescue)
        }),
        controller: None,
        controller_at: Instant::now(),
        agents: plan
            .agents
            .iter()
            .map(|config| Agent { config: config.clone(), child: None, deaths: Vec::new() })
            .collect(),
        interrupt: None,
        is_leaving: false,
        is_hurried: false,
        farewell: None,
        output_error: None,
        ended: false,
        dismissals: 0,
        outcome: None,
        watched_at: Instant::now(),
    };
    supervisor.start_controller()?;
    supervisor.agents.iter_mut().try_for_each(|agent| agent.start(None))?;
    let mut roll = plan.roll.clone();
    loop {
        supervisor.watch()?;
        supervisor.follow_controller()?;
        if !supervisor.has_work() && !supervisor.dismiss_controller()? {
            supervisor.await_successor(&mut signals).await;
            return supervisor.finish();
        }
        let spoken = async {
            supervisor.controller.as_ref()?.readable().await;
            Some(())
        };
        tokio::select! {
            signal = signals.next() => supervisor.handle_signal(signal)?,
            (node, why) = Attendance::next_absent(roll.as_mut()), if supervisor.controller.is_some() => supervisor.tell_controller(&Interrupt::Absent { node, why }),
            Some(()) = spoken => {}
            () = sleep_until(supervisor.next_watch()) => {}
            () = sleep_until(supervisor.controller_at), if supervisor.hosting.is_some() && supervisor.controller.is_none() => supervisor.start_controller()?,
        }
    }
}

struct Agent {
    config: Config,
    child: Option<Child<FinalReport>>,
    deaths: Vec<Instant>,
}

impl Agent {
    fn start(&mut self, interrupt: Option<Control>) -> io::Result<()> {
        // An agent takes further numbers from the clock when it hands its node over, which a successor must pass.
        self.config.incarnation = match self.config.incarnation {
            0 => 1,
            last => millis(monotonic()).max(last) + 1,
        };
        let child = self.child.insert(Child::start("agent", &self.config, &[])?);
        interrupt.iter().for_each(|control| child.send(control));
        Ok(())
    }
}

struct Supervisor<'a> {
    plan: &'a Plan,
    foreign: Vec<u32>,
    /// Present while this launcher is to run the controller.
    hosting: Option<Hosting>,
    took_over: bool,
    succession: Option<Succession<'a>>,
    controller: Option<Child<Option<Box<Outcome>>>>,
    /// The earliest time to start another controller.
    controller_at: Instant,
    agents: Vec<Agent>,
    interrupt: Option<Signal>,
    /// Whether the interrupt takes only this node out of the job whose controller it runs.
    is_leaving: bool,
    /// Whether the user has pressed Ctrl-C twice.
    is_hurried: bool,
    /// The farewell of the last agent to exit.
    farewell: Option<Farewell>,
    output_error: Option<String>,
    /// Whether the controller has said that the job is over.
    ended: bool,
    /// How many controllers have been told that no agent is left.
    dismissals: u32,
    outcome: Option<Box<Outcome>>,
    watched_at: Instant,
}

impl Supervisor<'_> {
    fn has_work(&self) -> bool {
        // With a controller that cannot start, an interrupt is the only way out.
        let hosting = self.hosting.is_some()
            && !self.ended
            && self.dismissals == 0
            && (self.controller.is_some() || self.interrupt.is_none());
        hosting || self.children().next().is_some()
    }

    fn children(&self) -> impl Iterator<Item = &Child<FinalReport>> {
        self.agents.iter().filter_map(|agent| agent.child.as_ref())
    }

    fn start_controller(&mut self) -> io::Result<()> {
        let Some(hosting @ Hosting { uid, listeners, .. }) = &self.hosting else { return Ok(()) };
        self.controller_at = Instant::now() + CONTROLLER_PAUSE;
        let config = ControllerConfig {
            home: self.plan.home.path().into(),
            job: uid.clone(),
            term: hosting.term_now(),
            log_bytes_max: self.plan.home_log_bytes_max,
            local_listeners: listeners.local.iter().map(AsRawFd::as_raw_fd).collect(),
            remote_listener: listeners
                .remote
                .as_ref()
                .map(|(listener, secret)| (listener.as_raw_fd(), secret.clone())),
        };
        let kept = listeners
            .local
            .iter()
            .map(AsFd::as_fd)
            .chain(listeners.remote.iter().map(|(listener, _)| listener.as_fd()));
        self.controller = Some(Child::start("controller", &config, &kept.collect::<Vec<_>>())?);
        self.interrupt.iter().for_each(|&signal| self.interrupt_controller(signal));
        Ok(())
    }

    /// The controller of a node that is leaving stays until that node's ranks have saved and stopped.
    fn interrupt_controller(&self, signal: Signal) {
        match self.is_leaving {
            false => self.tell_controller(&Interrupt::Signal(signal)),
            true if self.children().next().is_some() => {}
            true => self.tell_controller(&Interrupt::Leave(signal)),
        }
    }

    fn agent_interrupt(&self, signal: Signal) -> Control {
        if self.is_leaving { Control::Leave(signal) } else { Control::Interrupt(signal) }
    }

    /// Sends the agent to the controller's new node, which may be this one.
    fn follow_controller(&mut self) -> io::Result<()> {
        let succession = self.succession.as_mut().filter(|_| self.hosting.is_none());
        let (Some(succession), [Agent { config, child: Some(agent), .. }]) =
            (succession, &mut self.agents[..])
        else {
            return Ok(());
        };
        let Some(Move { controller, hosting }) =
            succession.look(agent.beat.contact.as_ref(), self.interrupt.is_some())
        else {
            return Ok(());
        };
        agent.send(&Control::Redirect(controller.clone()));
        (config.controller, config.job) = (controller, None);
        if hosting.is_some() {
            (self.hosting, self.took_over) = (hosting, true);
            self.plan.on_takeover.iter().for_each(|call| call());
            self.start_controller()?;
        }
        Ok(())
    }

    /// A launcher that has lost its term and has no agent waits for the job, since Slurm's steps end with it.
    async fn await_successor(&mut self, signals: &mut Signals) {
        let host =
            self.plan.host.as_ref().filter(|_| self.hosting.is_none() && self.agents.is_empty());
        if let Some(Hosting { uid, term: Some(term), .. }) = host.map(|host| &host.hosting) {
            self.outcome = succession::await_end(&self.plan.home, uid, term.lease, signals)
                .await
                .map(Box::new);
        }
    }

    fn tell_controller(&self, interrupt: &Interrupt) {
        self.controller.iter().for_each(|controller| controller.send(interrupt));
    }

    fn tell_agents(&self, control: Control) {
        self.children().for_each(|agent| agent.send(&control));
        match (&self.plan.steps, &control) {
            // This goes through the controller, since Slurm would signal every process of the step.
            (Some(_), &Control::Forward(signal)) => {
                self.tell_controller(&Interrupt::Forward(signal))
            }
            // SIGTERM makes srun kill its tasks.
            (Some(steps), Control::Kill) => steps.signal(Signal::TERM),
            _ => {}
        }
    }

    fn handle_signal(&mut self, signal: Signal) -> io::Result<()> {
        match signal {
            CHILD => return self.reap(),
            FILE_TOO_LARGE => {}
            Signal::TSTP => {
                self.tell_agents(Control::Suspend);
                rustix::thread::set_name(heartbeat::SUSPENDED)?;
                process::signal(std::process::id(), Signal::STOP);
            }
            Signal::CONT => {
                rustix::thread::set_name(c"remuster")?;
                self.tell_agents(Control::Resume);
            }
            // Only a person repeats SIGINT. Schedulers repeat SIGTERM, and still mean the grace period.
            Signal::INT if self.interrupt == Some(Signal::INT) => {
                self.is_hurried = true;
                self.tell_agents(Control::Kill);
            }
            _ if self.plan.ending.contains(&signal) => {
                let is_left = |own: &Hosting| own.is_left_for(&self.plan.home, signal);
                self.is_leaving |= self.interrupt.is_none()
                    && self.plan.warning.is_none()
                    && self.hosting.as_ref().is_some_and(is_left);
                let first = *self.interrupt.get_or_insert(signal);
                // The ranks get the warning of a time limit as an ordinary SIGTERM.
                let first = if Some(first) == self.plan.warning { Signal::TERM } else { first };
                if self.plan.is_suspended() {
                    self.tell_controller(&Interrupt::Suspension);
                }
                self.interrupt_controller(first);
                self.tell_agents(self.agent_interrupt(first));
                // A child that was only stopped can still give its ranks their grace period once it is
                // continued.
                let pids = self
                    .children()
                    .map(|agent| agent.pid)
                    .chain(self.controller.iter().map(|own| own.pid));
                pids.for_each(|pid| process::signal(pid, Signal::CONT));
            }
            _ => self.tell_agents(Control::Forward(signal)),
        }
        Ok(())
    }

    fn read_controller(&mut self) {
        let Some(controller) = &mut self.controller else { return };
        controller.read();
        self.ended |= controller.beat.job_ended;
        match controller.final_report.take() {
            Some(None) => {
                say("remuster: this node no longer runs the job's controller");
                (self.hosting, self.controller, self.took_over) = (None, None, false);
                self.succession.iter_mut().for_each(Succession::handle_deposed);
            }
            outcome => self.outcome = self.outcome.take().or(outcome.flatten()),
        }
    }

    fn next_watch(&self) -> Instant {
        let leases = self.children().filter_map(|agent| agent.beat.lease_ends_at);
        let wait =
            leases.map(|at| at.saturating_sub(monotonic())).fold(heartbeat::EVERY, Duration::min);
        let is_following = self.hosting.is_none() && self.children().next().is_some();
        let look_at =
            self.succession.as_ref().filter(|_| is_following).map(|own| own.look_at().into());
        look_at.into_iter().fold(Instant::now() + wait, Instant::min)
    }

    /// Reads the children' heartbeats, and kills those that have frozen.
    fn watch(&mut self) -> io::Result<()> {
        // After a longer gap, this process was suspended, and perhaps its children with it.
        let gap = std::mem::replace(&mut self.watched_at, Instant::now()).elapsed();
        let awake = gap.min(2 * heartbeat::EVERY);
        let patience = if self.is_hurried { FROZEN_AFTER_SHORT } else { FROZEN_AFTER };

        self.controller.iter_mut().for_each(|controller| controller.silence += awake);
        self.read_controller();
        let is_frozen = |own: &mut Child<_>| {
            own.silence >= patience || (own.silence >= FROZEN_AFTER_SHORT && own.is_stopped())
        };
        if let Some(controller) = self.controller.take_if(is_frozen) {
            say(&format!(
                "remuster: the controller has been frozen for {}; replacing it",
                Span(controller.silence)
            ));
            process::signal(controller.pid, Signal::KILL);
        }

        for index in 0..self.agents.len() {
            let Agent { child: Some(agent), config, .. } = &mut self.agents[index] else {
                continue;
            };
            agent.silence += awake;
            agent.read();
            // An agent sends no heartbeats to a stopped launcher, so the last one is out of date.
            if gap > awake {
                agent.beat.lease_ends_at = None;
            }
            if agent.beat.lease_ends_at.take_if(|at| *at <= monotonic()).is_some() {
                process::signal_descendants(agent.pid, Signal::STOP);
                agent.send(&Control::Lapse);
            }
            // An agent that was lost by freezing would never hear of the job's end.
            if self.ended && agent.silence >= heartbeat::EVERY && agent.is_stopped() {
                agent.silence = agent.silence.max(patience);
            } else if (patience..patience + awake).contains(&agent.silence) {
                say(&format!(
                    "remuster: the agent of {} has been frozen for {}; replacing it",
                    config.node,
                    Span(agent.silence)
                ));
            }
            if agent.silence >= patience {
                process::trees(vec![agent.pid])
                    .into_iter()
                    .for_each(|pid| process::signal(pid, Signal::KILL));
            }
            if agent.silence >= FROZEN_AFTER + UNREAPED_AFTER {
                self.foreign.extend(process::trees(vec![agent.pid]));
                self.agent_exited(index, End::Signal(Signal::KILL))?;
            }
        }
        Ok(())
    }

    fn reap(&mut self) -> io::Result<()> {
        while let Some((pid, end)) = process::reap() {
            self.read_controller();
            if self.controller.take_if(|controller| controller.pid == pid).is_some()
                && matches!(end, End::Code(_))
            {
                self.controller_at = Instant::now() + CONTROLLER_FAILURE_PAUSE;
            }
            if let Some(index) = self
                .agents
                .iter()
                .position(|agent| agent.child.as_ref().is_some_and(|child| child.pid == pid))
            {
                self.agent_exited(index, end)?;
                if let Some(signal) = self.interrupt.filter(|_| self.is_leaving) {
                    self.interrupt_controller(signal);
                }
            }
        }
        Ok(())
    }

    fn agent_exited(&mut self, index: usize, end: End) -> io::Result<()> {
        let final_report = self.agents[index].child.take().and_then(|mut child| {
            child.read();
            child.final_report
        });
        let FinalReport { farewell, output_error, .. } = final_report.unwrap_or_default();
        (self.farewell, self.output_error) = (farewell, self.output_error.take().or(output_error));
        let spared: Vec<u32> = self
            .children()
            .map(|child| child.pid)
            .chain(self.controller.iter().map(|controller| controller.pid))
            .chain(self.foreign.clone())
            .collect();
        let interrupt = self.interrupt.map(|signal| self.agent_interrupt(signal));
        let agent = &mut self.agents[index];
        let node = &agent.config.node;
        if end == End::Code(0) {
            match &self.farewell {
                Some(Farewell::Dismissed { reason, rejoin: true }) => {
                    say(&format!("remuster: {node}: {reason}; joining again"))
                }
                Some(Farewell::Dismissed { reason, .. } | Farewell::Orphaned(reason))
                    if self.hosting.is_some() && self.interrupt.is_none() =>
                {
                    say(&format!("remuster: {node}: {reason}"));
                    return Ok(());
                }
                _ => return Ok(()),
            }
        } else if let left @ [_, ..] = &process::sweep(&spared, agent.config.kill_timeout)[..] {
            say(&format!(
                "remuster: the agent of {node} died, and its processes {left:?} outlived SIGKILL"
            ));
            return Ok(());
        }
        agent.deaths.retain(|at| at.elapsed() < Duration::from_secs(60));
        agent.deaths.push(Instant::now());
        if self.ended || agent.deaths.len() >= AGENT_DEATHS_MAX {
            Ok(())
        } else {
            agent.start(interrupt)
        }
    }

    /// Asks the controller how the job ended. Returns whether its answer is still to come.
    fn dismiss_controller(&mut self) -> io::Result<bool> {
        if self.hosting.is_none() || self.outcome.is_some() {
            return Ok(false);
        }
        if self.controller.is_none() || self.dismissals == 0 {
            if self.dismissals == DISMISSALS_MAX {
                return Ok(false);
            }
            self.dismissals += 1;
        }
        if self.controller.is_none() {
            self.start_controller()?;
        }
        self.controller.iter().for_each(Child::close);
        Ok(true)
    }

    fn finish(self) -> io::Result<Ending> {
        self.controller.iter().for_each(|controller| process::kill_and_reap(controller.pid));
        if let (Some(hosting), Some(outcome)) = (&self.hosting, &self.outcome) {
            hosting.close(&self.plan.home, outcome);
            self.plan.origin.iter().for_each(|origin| origin.forget(&hosting.uid));
        }
        let ending = |outcome: Box<Outcome>| Ending::Job {
            outcome: Box::new(Outcome { output_error: self.output_error, ..*outcome }),
            signal: self.interrupt,
            took_over: self.took_over,
        };
        if self.hosting.is_some() || self.agents.is_empty() {
            let silent = || io::Error::other("the controller did not say how the job ended");
            return self.outcome.map(ending).ok_or_else(silent);
        }
        Ok(match self.farewell {
            Some(Farewell::Outcome(json)) => ending(serde_json::from_str(&json)?),
            Some(Farewell::SecretRefused) => Ending::SecretRefused,
            Some(Farewell::Dismissed { reason, .. }) => {
                Ending::Left { reason, signal: self.interrupt, is_orphaned: false }
            }
            Some(Farewell::Orphaned(reason)) => {
                Ending::Left { reason, signal: self.interrupt, is_orphaned: true }
            }
            None | Some(Farewell::Returned) => Ending::Left {
                reason: "this node has left the job".into(),
                signal: self.interrupt,
                is_orphaned: false,
            },
        })
    }
}

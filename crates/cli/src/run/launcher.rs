//! The foreground process. It passes signals on, and starts the controller or an agent again if
//! one dies.
//!
//! It and the agent each clean up if the other is killed, so that no rank outlives the job.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use remuster_agent::config::{Config, Control, Farewell};
use remuster_agent::process;
use remuster_agent::signals::{CHILD, FILE_TOO_LARGE, Signals};
use remuster_controller::{Interrupt, Outcome};
use remuster_core::Signal;
use remuster_core::node::End;
use remuster_slurm::Roll;
use tokio::time::{Instant, sleep_until};

use super::helper::Helper;
use super::plan::{Host, Plan};
use crate::error::say;
use crate::internal::ControllerConfig;

/// An agent that dies this often in a minute is not going to work.
const AGENT_DEATHS_MAX: usize = 20;
/// A controller that is killed this soon after it started is not replaced before then.
const CONTROLLER_PAUSE: Duration = Duration::from_millis(200);
/// One that fails by itself has said why, and is likely to fail again.
const CONTROLLER_FAILURE_PAUSE: Duration = Duration::from_secs(5);
const LAST_WORD_TIMEOUT: Duration = Duration::from_secs(60);

pub enum Ending {
    /// With the signal that this launcher has had.
    Job(Box<Outcome>, Option<Signal>),
    /// The job goes on without this node, which was interrupted by the signal if there is one.
    Left {
        reason: String,
        signal: Option<Signal>,
    },
    SecretRefused,
}

/// From here on, signals wait for [`supervise`] instead of killing this process.
pub fn catch_signals(ending: &[Signal]) -> io::Result<Signals> {
    let others = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT, CHILD, FILE_TOO_LARGE];
    Signals::catch(Signal::ENDING.iter().chain(&others).chain(ending).copied())
}

pub async fn supervise(plan: &Plan, mut signals: Signals) -> io::Result<Ending> {
    process::adopt_orphans()?;
    let mut launcher = Launcher {
        plan,
        // A shell that has replaced itself with this process may have left children to it.
        foreign: process::children(std::process::id()),
        controller: None,
        controller_at: Instant::now(),
        agents: plan
            .agents
            .iter()
            .map(|config| Agent { config: config.clone(), helper: None, deaths: Vec::new() })
            .collect(),
        interrupt: None,
        farewell: None,
        ended: false,
    };
    launcher.start_controller()?;
    launcher.agents.iter_mut().try_for_each(|agent| agent.start(None))?;
    process::shed_program();
    let mut roll = plan.roll.clone();
    while launcher.has_work() {
        let spoken = async {
            Some(launcher.controller.as_ref()?.speaks().await.ok()?).filter(|&spoken| spoken)
        };
        tokio::select! {
            signal = signals.next() => launcher.handle_signal(signal)?,
            (node, why) = Roll::next_absent(roll.as_mut()), if launcher.controller.is_some() => launcher.tell_controller(&Interrupt::Absent { node, why }),
            Some(_) = spoken, if !launcher.ended => launcher.handle_end(),
            () = sleep_until(launcher.controller_at), if plan.host.is_some() && launcher.controller.is_none() => launcher.start_controller()?,
        }
    }
    launcher.finish()
}

struct Agent {
    config: Config,
    helper: Option<Helper>,
    deaths: Vec<Instant>,
}

impl Agent {
    fn start(&mut self, interrupt: Option<Signal>) -> io::Result<()> {
        self.config.incarnation += 1;
        let helper = self.helper.insert(Helper::start("agent", &self.config, &[])?);
        interrupt.into_iter().for_each(|signal| helper.send(&Control::Interrupt(signal)));
        Ok(())
    }
}

struct Launcher<'a> {
    plan: &'a Plan,
    foreign: Vec<u32>,
    controller: Option<Helper>,
    /// The earliest time to start another controller.
    controller_at: Instant,
    agents: Vec<Agent>,
    interrupt: Option<Signal>,
    /// From the last agent to exit.
    farewell: Option<Farewell>,
    /// The controller has said that the job is over.
    ended: bool,
}

impl Launcher<'_> {
    fn has_work(&self) -> bool {
        // With a controller that cannot start, an interrupt is the only way out.
        let hosting = self.plan.host.is_some()
            && !self.ended
            && (self.controller.is_some() || self.interrupt.is_none());
        hosting || self.helpers().next().is_some()
    }

    fn helpers(&self) -> impl Iterator<Item = &Helper> {
        self.agents.iter().filter_map(|agent| agent.helper.as_ref())
    }

    fn start_controller(&mut self) -> io::Result<()> {
        let Some(Host { uid, listeners, .. }) = &self.plan.host else { return Ok(()) };
        self.controller_at = Instant::now() + CONTROLLER_PAUSE;
        let config = ControllerConfig {
            home: self.plan.home.path().into(),
            job: uid.clone(),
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
        let controller = self.controller.insert(Helper::start(
            "controller",
            &config,
            &kept.collect::<Vec<_>>(),
        )?);
        self.interrupt.iter().for_each(|&signal| controller.send(&Interrupt::Signal(signal)));
        Ok(())
    }

    fn tell_controller(&self, interrupt: &Interrupt) {
        self.controller.iter().for_each(|controller| controller.send(interrupt));
    }

    fn tell_agents(&self, control: Control) {
        self.helpers().for_each(|agent| agent.send(&control));
        match (&self.plan.steps, control) {
            (Some(steps), Control::Forward(signal)) => steps.signal(signal),
            // That makes srun kill its tasks.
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
                process::signal(std::process::id(), Signal::STOP);
            }
            Signal::CONT => self.tell_agents(Control::Resume),
            // Only a person repeats this. Schedulers repeat SIGTERM, and still mean the grace period.
            Signal::INT if self.interrupt == Some(Signal::INT) => self.tell_agents(Control::Kill),
            _ if self.plan.ending.contains(&signal) => {
                let first = *self.interrupt.get_or_insert(signal);
                // To ranks, the warning of a time limit is a notice like any other.
                let first = if Some(first) == self.plan.warning { Signal::TERM } else { first };
                self.tell_controller(&Interrupt::Signal(first));
                self.tell_agents(Control::Interrupt(first));
            }
            _ => self.tell_agents(Control::Forward(signal)),
        }
        Ok(())
    }

    fn handle_end(&mut self) {
        self.ended = true;
        // An agent that was lost by freezing would never hear of it.
        let frozen = self
            .helpers()
            .filter(|agent| process::stat(agent.pid).is_some_and(|stat| stat.state == 'T'));
        frozen.for_each(|agent| process::signal(agent.pid, Signal::KILL));
    }

    fn reap(&mut self) -> io::Result<()> {
        while let Some((pid, end)) = process::reap() {
            if self.controller.take_if(|controller| controller.pid == pid).is_some()
                && matches!(end, End::Code(_))
            {
                self.controller_at = Instant::now() + CONTROLLER_FAILURE_PAUSE;
            }
            if let Some(index) = self
                .agents
                .iter()
                .position(|agent| agent.helper.as_ref().is_some_and(|helper| helper.pid == pid))
            {
                self.agent_exited(index, end)?;
            }
        }
        Ok(())
    }

    fn agent_exited(&mut self, index: usize, end: End) -> io::Result<()> {
        let helper = self.agents[index].helper.take();
        self.farewell =
            helper.and_then(|helper| helper.last_word(LAST_WORD_TIMEOUT).ok()).flatten();
        let spared: Vec<u32> = self
            .helpers()
            .chain(&self.controller)
            .map(|helper| helper.pid)
            .chain(self.foreign.clone())
            .collect();
        let agent = &mut self.agents[index];
        let node = &agent.config.node;
        if end == End::Code(0) {
            match &self.farewell {
                Some(Farewell::Dismissed { reason, rejoin: true }) => {
                    say(&format!("remuster: {node}: {reason}; joining again"))
                }
                Some(Farewell::Dismissed { reason, .. })
                    if self.plan.host.is_some() && self.interrupt.is_none() =>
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
            agent.start(self.interrupt)
        }
    }

    fn finish(mut self) -> io::Result<Ending> {
        if self.plan.host.is_some() {
            let outcome = self.dismiss_controller().or_else(|_| self.dismiss_controller());
            return outcome.map(|outcome| Ending::Job(outcome, self.interrupt)).map_err(|error| {
                io::Error::other(format!("the controller did not say how the job ended: {error}"))
            });
        }
        Ok(match self.farewell {
            Some(Farewell::Outcome(json)) => {
                Ending::Job(serde_json::from_str(&json)?, self.interrupt)
            }
            Some(Farewell::SecretRefused) => Ending::SecretRefused,
            Some(Farewell::Dismissed { reason, .. }) => {
                Ending::Left { reason, signal: self.interrupt }
            }
            None => {
                Ending::Left { reason: "this node has left the job".into(), signal: self.interrupt }
            }
        })
    }

    fn dismiss_controller(&mut self) -> io::Result<Box<Outcome>> {
        if self.controller.is_none() {
            self.start_controller()?;
        }
        let controller = self.controller.take().ok_or(io::ErrorKind::NotFound)?;
        let outcome = controller.last_word(LAST_WORD_TIMEOUT);
        process::kill_and_reap(controller.pid);
        outcome
    }
}

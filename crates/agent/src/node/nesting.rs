//! Hands the node over to an agent in the place of the torchrun that this agent's rank has started.
//!
//! The new agent is torchrun's child, so its ranks have the script's environment, directory and pipes. This one
//! stands in for its launcher, and says nothing to the controller until it has ended.

use std::io;
use std::path::Path;
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::node::{Launch, Wrapper};
use remuster_core::model::time::millis;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::time::sleep;

use super::{Activity, Commands, Node, TICK};
use crate::clock::{Now, monotonic};
use crate::config::{Config, Control, Farewell, FinalReport, Store};
use crate::heartbeat::{Heartbeat, Line};
use crate::wrapper::{Call, Request, Torchrun, states_nodes};

/// What the agent knows of its one rank as a wrapper.
#[derive(Default)]
pub(super) struct Nesting {
    /// How many torchruns the current wrapper has started.
    pub calls: u32,
    /// The wrapper has gone on after a torchrun, and is the rank of the next generation.
    pub has_returned: bool,
    /// The job has failed, and the wrapper has until then to deal with that.
    pub ends_at: Option<Duration>,
    pub output_error: Option<String>,
    pub warning_shown: bool,
}

fn line(message: &impl serde::Serialize) -> io::Result<Vec<u8>> {
    Ok([serde_json::to_vec(message)?, b"\n".to_vec()].concat())
}

impl Node {
    pub(super) fn wrapper(&self) -> Option<Wrapper> {
        let config = &self.facilities.config;
        let may_wrap = config.ranks == 1 && config.tasks.is_none();
        config.nested.or(may_wrap.then_some(Wrapper {
            origin: config.incarnation,
            torchrun: 0,
            is_opaque: config.is_opaque,
        }))
    }

    /// Starts the wrapper, which has no place in the job until it gets to its torchrun.
    pub(super) fn wrap(&mut self, launch: Launch) {
        if matches!(self.activity, Activity::Idle) && self.pending.is_none() {
            self.pending = Some(super::Pending { launch, preparing: false });
        }
    }

    /// Answers a call. Returns it with the new agent's configuration, if the node is to be handed over.
    pub(super) fn take_call(&mut self, call: Call) -> Option<(Call, Config)> {
        match &call.request {
            Request::VacatePort => {
                self.attempt.iter_mut().for_each(|attempt| attempt.close_store());
                self.port.vacate();
                // The caller goes on once its socket is closed, which must be after the store's tasks have ended.
                tokio::spawn(async move { (tokio::task::yield_now().await, drop(call)) });
                None
            }
            Request::Torchrun(torchrun) => {
                self.nested_config(torchrun).map(|config| (call, config))
            }
        }
    }

    fn nested_config(&mut self, torchrun: &Torchrun) -> Option<Config> {
        let wrapper = self.wrapper().filter(|wrapper| wrapper.torchrun == 0)?;
        let is_running = matches!(self.activity, Activity::Running) && self.interrupt.is_none();
        // Each node then has a job of its own, whose ranks must not meet the others'.
        let is_alone =
            || torchrun.is_alone.unwrap_or_else(|| states_nodes(&self.facilities.config.program));
        let is_apart = self.launch.nodes > 1 && is_alone();
        let (program, can_fork) =
            torchrun.program().filter(|_| is_running && !is_apart && self.farewell.is_none())?;
        let own = &self.facilities.config;
        self.nesting.calls += 1;
        self.incarnation = millis(monotonic()).max(self.incarnation + 1);
        Some(Config {
            nested: Some(Wrapper { torchrun: self.nesting.calls, ..wrapper }),
            incarnation: self.incarnation,
            controller: self.contact.controller.clone(),
            job: own.job.clone().filter(|_| self.contact.is_hosted_here),
            program,
            ranks: torchrun.ranks,
            virtual_local_rank: torchrun.virtual_local_rank,
            numa_binding: torchrun.numa_binding,
            is_opaque: false,
            cold_reason: match (can_fork, own.allows_warm) {
                (true, true) => None,
                (true, false) => Some("warm starts are turned off".into()),
                (false, _) => Some("torchrun runs a program that remuster cannot fork".into()),
            },
            // The wrapper's environment has this agent's share of the machine already.
            share: (0, 1),
            store: Store { host: own.store.host.clone(), port: None, served: true },
            logs: own.logs.for_torchrun(),
            scratch: Path::new(&own.scratch).join("torchrun/agent").into(),
            ..Config::clone(own)
        })
    }

    /// Passes commands down to the agent in torchrun's place and its heartbeats up, until it has ended.
    pub(super) async fn stand_in_for_launcher(
        &mut self,
        Call { mut socket, .. }: Call,
        config: Config,
        commands: &mut Commands,
        heartbeat: &mut Heartbeat,
    ) -> io::Result<()> {
        self.ranks().for_each(|rank| rank.pass_output_through(true));
        let program = format!("/proc/{}/exe", std::process::id());
        socket.write_all(&[line(&program)?, line(&config)?].concat()).await?;
        let (mut lines, mut launcher_lives) = (socket.lines(), true);
        let report: FinalReport = loop {
            tokio::select! {
                command = commands.next_line(), if launcher_lives => {
                    let Ok(Some(text)) = command else {
                        launcher_lives = false;
                        lines.get_mut().shutdown().await?;
                        continue;
                    };
                    match serde_json::from_str(&text)? {
                        Control::Lapse => return Err(io::Error::other("the agent in torchrun's place has frozen")),
                        Control::Interrupt(signal) => self.interrupt = Some((signal, self.contact.is_hosted_here)),
                        Control::Leave(signal) => self.interrupt = Some((signal, false)),
                        Control::Redirect(controller) => self.contact.redirect(controller, self.clock.now()),
                        _ => {}
                    }
                    let _ = lines.get_mut().write_all(format!("{text}\n").as_bytes()).await;
                }
                text = lines.next_line() => {
                    let text = text?.ok_or_else(|| io::Error::other("the agent in torchrun's place has died"))?;
                    match serde_json::from_str(&text)? {
                        Line::Beat(beat) => heartbeat.send(commands.get_ref().get_ref(), beat),
                        Line::Last(report) => break report,
                    }
                }
                () = sleep(TICK) => {
                    let now = self.clock.now();
                    self.reap(now);
                }
            }
        };
        // The wrapper's filters may take a moment to pass on the last of the ranks' output.
        sleep(TICK).await;
        self.ranks().for_each(|rank| rank.pass_output_through(false));
        let now = self.clock.now();
        self.take_back(report, now);
        Ok(())
    }

    fn take_back(&mut self, report: FinalReport, now: Now) {
        self.incarnation = millis(monotonic()).max(self.incarnation + 1);
        self.nesting.output_error = self.nesting.output_error.take().or(report.output_error);
        self.lease.restart();
        match report.farewell {
            Some(Farewell::Returned) => self.nesting.has_returned = true,
            farewell @ Some(Farewell::Outcome(_))
                if report.has_run_ranks && self.interrupt.is_none() =>
            {
                self.farewell = farewell;
                self.nesting.ends_at = Some(now.awake + self.facilities.config.grace);
            }
            farewell => {
                let reason = "the agent in torchrun's place was stopped".into();
                self.farewell =
                    Some(farewell.unwrap_or(Farewell::Dismissed { reason, rejoin: false }));
                self.stop(Signal::TERM, &[], false, now);
            }
        }
    }

    /// Stops the wrapper of a job that has failed, once it has ended or has had its time.
    pub(super) fn advance_nesting(&mut self, now: Now) {
        let has_ended = !self.has_live_ranks();
        if self.nesting.ends_at.take_if(|at| has_ended || now.awake >= *at).is_some() {
            self.stop(Signal::TERM, &[], false, now);
        }
    }
}

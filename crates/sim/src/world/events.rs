//! Faults of the cluster and the controller, and the commands of users and administrators.

use std::time::Duration;

use remuster_core::health::reported::{Level, ReportedFault};
use remuster_core::health::{State, Subject};
use remuster_core::job::Command;
use remuster_core::model::service;
use remuster_core::{Signal, Time};

use super::controller::Machine;
use super::environment::{FAULTS_UNTIL, Fault};
use super::scenario::{REPLICAS_MAX, Request};
use super::{Input, World};

/// A service that still lacks capacity by this time is deadlocked with jobs that wait for its capacity.
const SERVICES_YIELD_AT: Time = Time(FAULTS_UNTIL.0 + 120_000);

impl World {
    pub(super) fn inject_cluster_faults(&mut self) -> Result<(), String> {
        let node = self.env.rng.usize(..self.env.nodes.len());
        if self.env.happens(Fault::PowerCut) {
            // A power cut takes several nodes at once.
            (node % 2..self.env.nodes.len()).step_by(2).for_each(|node| self.cut_power(node));
        }
        if self.env.happens(Fault::Partition) {
            self.env.nodes[node].cut_until = self.env.within(12_000);
            // Ranks that stall during a network partition that then heals cannot be told from a hang.
            self.workloads.iter_mut().for_each(|workload| workload.launchers.chargeable += 1);
        }
        if self.env.happens(Fault::ControllerFreeze) && self.frozen.is_none() {
            self.frozen = Some(self.env.now..self.env.within(10_000));
        }
        let name = self.env.nodes[node].name.clone();
        if self.env.happens(Fault::Quarantine) {
            let device = self.env.rng.bool().then(|| "0".into());
            let subject = Subject { node: name.clone(), device };
            self.turn(Input::Health, |controller, env| {
                controller.ledger.quarantine(env.now, subject, "for maintenance")
            })?;
        }
        if self.env.happens(Fault::MonitorReport) {
            let fault = ReportedFault {
                device: self.env.rng.bool().then(|| "0".into()),
                level: self.env.pick(&Level::NAMES).1,
                code: self.env.pick(&["1", "80E01801"]).into(),
                since: self.env.now,
            };
            let faults = Vec::from_iter((!self.env.one_in(3)).then_some(fault));
            self.report_faults(&name, faults)?;
        }
        Ok(())
    }

    fn cut_power(&mut self, index: usize) {
        let (down_until, missed_at) = (self.env.within(20_000), self.env.within(15_000));
        let node = &mut self.env.nodes[index];
        if node.down_until <= self.env.now {
            node.missed_at = missed_at.min(down_until);
            node.down_until = down_until;
        }
        for workload in &mut self.workloads {
            workload.launchers.cut_power(&self.env, index);
            workload.pods.cut_power(index);
        }
    }

    /// The cluster stops offering a node that it has found dead, until that is back.
    pub(super) fn list_nodes(&mut self) -> Result<(), String> {
        let (now, mut has_changed) = (self.env.now, false);
        for node in &mut self.env.nodes {
            let is_listed = !(node.missed_at..node.down_until).contains(&now);
            has_changed |= std::mem::replace(&mut node.is_listed, is_listed) != is_listed;
        }
        // The ledger's holds expire with no event, so the nodes are also reviewed periodically.
        if has_changed || now.0.is_multiple_of(5000) {
            self.turn(Input::Health, |controller, env| controller.review_nodes(env))?;
        }
        Ok(())
    }

    fn report_faults(&mut self, node: &str, faults: Vec<ReportedFault>) -> Result<(), String> {
        let jobs = 0..self.workloads.len();
        self.turn(Input::MonitorReport, |controller, env| {
            let fresh = controller.ledger.set_reported_faults(env.now, "a monitor", node, faults);
            let serious = fresh.into_iter().filter(|fault| fault.level.evidence().is_some());
            let fresh: Vec<_> = serious.map(|fault| (fault, "reported".to_owned())).collect();
            controller.review_nodes(env);
            for job in jobs {
                controller
                    .feed_submitted(env.now, job, |job, cx| job.handle_reported(cx, node, &fresh));
            }
        })?;
        Ok(())
    }

    fn command(&mut self, job: usize, command: Command) -> Result<bool, String> {
        let input = match command {
            Command::Cancel => Input::Cancel,
            Command::Suspend => Input::Suspend,
            Command::Resume => Input::Resume,
            Command::Scale { .. } => Input::Scale,
            Command::Update(_) => Input::Update,
        };
        let done = self.turn(input, |own, env| own.handle_command(env.now, job, &command))?;
        Ok(done.is_some())
    }

    /// A user looks inside a job or has it save, neither of which may harm it.
    fn ask(&mut self, job: usize) -> Result<(), String> {
        match self.env.rng.bool() {
            true => self.feed_gang(Input::StacksWanted, job, |gang, cx| {
                gang.handle_stacks_wanted(cx);
            }),
            false => self.feed_gang(Input::CheckpointWanted, job, |gang, cx| {
                gang.handle_checkpoint_wanted(cx).ok();
            }),
        }
    }

    pub(super) fn give_commands(&mut self, job: usize) -> Result<(), String> {
        if self.env.happens(Fault::Question) {
            self.ask(job)?;
        }
        let env = &mut self.env;
        let manifest = match &self.workloads[job].request {
            Request::Submit(manifest) => manifest,
            Request::Launch(..) if env.happens(Fault::Cancel) => return self.interrupt(job),
            _ => return Ok(()),
        };
        let command = if env.happens(Fault::Cancel) {
            Command::Cancel
        } else if env.happens(Fault::Suspend) {
            env.pick(&[Command::Suspend, Command::Resume, Command::Resume])
        } else if env.happens(Fault::Scale) {
            let replicas = env.rng.u32(0..=REPLICAS_MAX);
            // An update is assumed to have been validated like a new manifest, so it never has zero replicas.
            if env.rng.bool() || replicas == 0 {
                Command::Scale { task: 0, replicas: Some(replicas), min_available: None }
            } else {
                let mut edited = manifest.clone();
                edited.tasks[0].replicas = replicas;
                if edited.service.is_some() {
                    edited.tasks[0].pod.hostname = Some(format!("version-{}", env.rng.u32(..3)));
                }
                Command::Update(edited)
            }
        } else {
            return Ok(());
        };
        self.command(job, command).map(drop)
    }

    fn interrupt(&mut self, job: usize) -> Result<(), String> {
        let signal = self.env.pick(&[Signal::TERM, Signal::INT, Signal::KILL]);
        self.feed_gang(Input::Interrupt, job, |gang, cx| gang.handle_interrupt(cx, signal))?;
        if signal == Signal::KILL {
            self.feed_gang(Input::Abandoned, job, |gang, cx| gang.handle_abandoned(cx))?;
        }
        Ok(())
    }

    /// Once faults have stopped, people repair the nodes and undo their commands. Every job must
    /// then end, or serve at full strength until it is cancelled.
    pub(super) fn repair(&mut self) -> Result<(), String> {
        let now = self.env.now;
        for index in 0..self.env.nodes.len() {
            let name = self.env.nodes[index].name.clone();
            let Some(controller) = &self.controller else { return Ok(()) };
            let is_reported = controller.ledger.reported_faults(&name).next().is_some();
            let mut entries = controller.ledger.of_node(&name);
            let is_out = entries.any(|(_, health)| health.state(now) == State::Quarantined);
            drop(entries);
            if is_reported {
                self.report_faults(&name, Vec::new())?;
            } else if is_out {
                self.turn(Input::Health, |own, _| own.ledger.release_all(now, &name, None))?;
            }
        }
        (0..self.workloads.len()).try_for_each(|job| self.restore(job))
    }

    fn restore(&mut self, job: usize) -> Result<(), String> {
        let Request::Submit(manifest) = &self.workloads[job].request else { return Ok(()) };
        let Some(Machine::Submitted(stored)) = self.store.jobs.get(&job).map(|own| &own.machine)
        else {
            return Ok(());
        };
        if !self.workloads[job].is_restored {
            let replicas = Some(manifest.tasks[0].replicas);
            let scale = Command::Scale { task: 0, replicas, min_available: None };
            self.workloads[job].is_restored =
                self.command(job, scale)? && self.command(job, Command::Resume)?;
            return Ok(());
        }
        let Some((state, _)) = stored.service_state() else { return Ok(()) };
        let has_rivals = self.store.jobs.iter().any(|(&other, records)| {
            other != job && records.machine.submitted().is_some_and(|own| !own.phase().has_ended())
        });
        let yields = has_rivals && self.env.now >= SERVICES_YIELD_AT && !stored.asked().is_empty();
        let has_settled = self.env.now >= FAULTS_UNTIL + Duration::from_secs(15);
        let update = stored.service_summary().and_then(|summary| summary.update);
        // With no capacity for a surge, an update of one replica waits until its time is up.
        let is_updated =
            update.is_none_or(|update| !update.is_under_way()) || !stored.asked().is_empty();
        if (state == service::State::Healthy && has_settled && is_updated) || yields {
            self.command(job, Command::Cancel)?;
        }
        Ok(())
    }
}

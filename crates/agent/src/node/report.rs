//! Samples the ranks and the hardware, and reports the node's status to the controller.

use std::time::Duration;

use remuster_core::model::node::{NodeStage, NodeStatus, Profile};
use remuster_core::model::time::millis;
use remuster_protocol::v1::{self, report::Kind};
use tokio::sync::watch;

use super::{Activity, Node};
use crate::clock::{Now, monotonic};
use crate::link::Outbox;
use crate::wrapper;

const REPORT_EVERY: Duration = Duration::from_secs(1);
/// How often the ranks' answers to a probe are looked for.
const STACK_TICK: Duration = Duration::from_millis(10);

pub(super) struct Reporter {
    pub news: bool,
    /// When the last status was sent, on the monotonic clock.
    pub sent_at: Duration,
    status: watch::Sender<v1::Report>,
    imports: watch::Sender<Vec<u8>>,
    sequence: u64,
    /// When the ranks were last surveyed. It is on the monotonic clock, so that a node that wakes from a
    /// freeze reports at once.
    surveyed_at: Duration,
    /// The id of a probe that is waiting for stacks.
    pending: Option<u64>,
    answered: u64,
    answered_with_stacks: bool,
}

impl Reporter {
    pub fn new() -> Reporter {
        Reporter {
            news: true,
            sent_at: monotonic(),
            status: watch::Sender::default(),
            imports: watch::Sender::default(),
            sequence: 0,
            surveyed_at: monotonic(),
            pending: None,
            answered: 0,
            answered_with_stacks: false,
        }
    }

    pub fn outbox(&self) -> Outbox {
        Outbox { status: self.status.subscribe(), imports: self.imports.subscribe() }
    }

    /// Returns how soon the next tick is due, if that is sooner than usual.
    pub fn hurry(&self) -> Option<Duration> {
        self.pending.map(|_| STACK_TICK)
    }

    pub fn forget_probe(&mut self) {
        (self.pending, self.answered_with_stacks) = (None, false);
    }

    fn answer(&mut self, id: u64, with_stacks: bool) {
        (self.pending, self.answered, self.answered_with_stacks, self.news) =
            (None, id, with_stacks, true);
    }
}

impl Node {
    pub(super) fn observe(&mut self, now: Now) {
        self.sample(now);
        self.collect_stacks(now);
        if monotonic() - self.reporter.surveyed_at >= REPORT_EVERY.min(self.lease.length / 5) {
            self.survey(now);
            self.reporter.news = true;
        }
        let speaks_for_all = self.facilities.config.has_peers
            && self.attempt.is_some()
            && self.launch.node_rank == 0
            && !self.directions.preparing;
        let shared = self.reporter.imports.borrow().len();
        if let Some(imports) =
            speaks_for_all.then(|| self.facilities.warm.journal_beyond(shared)).flatten()
        {
            self.reporter.imports.send_replace(imports);
        }
    }

    pub(super) fn sample(&mut self, now: Now) {
        self.reporter.news |= self.facilities.hardware.poll();
        self.hear_remarks();
        for rank in self.attempt.iter_mut().flat_map(|attempt| &mut attempt.ranks) {
            let before = rank.outline();
            rank.sample(now);
            self.reporter.news |= rank.outline() != before;
        }
    }

    fn survey(&mut self, now: Now) {
        self.reporter.surveyed_at = monotonic();
        self.facilities.oom.refresh();
        for rank in self.attempt.iter_mut().flat_map(|attempt| &mut attempt.ranks) {
            rank.survey(now, &mut self.facilities.oom);
        }
        let is_due = !self.nesting.warning_shown && self.launch.node_rank == 0;
        let warning = self
            .ranks()
            .take(is_due.into())
            .find_map(|rank| wrapper::foreign_launcher(rank.family()));
        if let Some(warning) = warning {
            self.nesting.warning_shown = true;
            self.notice(&warning);
        }
    }

    pub(super) fn begin_probe(&mut self, id: u64, stacks: bool, workers: bool, now: Now) {
        // The controller repeats a probe while any node has yet to answer.
        if self.reporter.pending == Some(id) {
            return;
        }
        self.sample(now);
        self.survey(now);
        let stacks = stacks && !self.clock.suspended;
        self.ranks_mut().for_each(|rank| rank.probe(stacks, workers, now));
        if stacks {
            self.reporter.pending = Some(id);
            self.collect_stacks(now);
        } else {
            self.reporter.answer(id, false);
        }
    }

    fn collect_stacks(&mut self, now: Now) {
        let Some(id) = self.reporter.pending else { return };
        if self.ranks_mut().map(|rank| rank.advance_probe(now)).filter(|is_whole| !is_whole).count()
            == 0
        {
            self.reporter.answer(id, true);
        }
    }

    /// Sends a status if anything has changed, unless the agent is leaving.
    pub(super) fn publish(&mut self, now: Now) {
        if self.reporter.news && self.farewell.is_none() {
            self.sample(now);
            self.reporter.sequence += 1;
            self.reporter.sent_at = monotonic();
            let renewal = self.needs_lease().then(|| millis(self.reporter.sent_at));
            self.reporter.status.send_replace(v1::Report {
                kind: Some(Kind::Status(self.status(now).into())),
                renewal,
            });
            self.reporter.news = false;
        }
    }

    pub(super) fn profile(&self) -> Profile {
        let config = &self.facilities.config;
        Profile {
            name: config.node.clone(),
            launcher: config.launcher.clone(),
            run_id: config.run_id.clone(),
            ranks: config.ranks,
            nodes: config.nodes,
            claim: config.claim,
            // Each connection fills in what is left empty here.
            address: config.address.clone().unwrap_or_default(),
            controller_address: String::new(),
            beacon_port: self.keeper_port.number(),
            snapshot_port: self.snapshots.port(),
            devices: self.facilities.hardware.devices.ids.clone(),
            has_gpus: self.facilities.hardware.devices.real,
            wrapper: self.wrapper(),
        }
    }

    fn status(&self, now: Now) -> NodeStatus {
        let (attempt, output) = (self.attempt.as_ref(), &self.facilities.output);
        let ranks = attempt.map(|attempt| {
            attempt.statuses(now, self.clock.suspended, self.reporter.answered_with_stacks, output)
        });
        NodeStatus {
            profile: self.profile(),
            job: self.launch.job.clone(),
            incarnation: self.incarnation,
            sequence: self.reporter.sequence,
            generation: self.generation,
            stage: match self.activity {
                Activity::Idle => NodeStage::Idle,
                Activity::Testing(_) => NodeStage::Checking,
                Activity::Checking(_) if !self.has_live_ranks() => NodeStage::Checking,
                Activity::Launching { .. } if self.directions.preparing => NodeStage::Halting,
                Activity::Checking(_) | Activity::Halting(_) => NodeStage::Halting,
                Activity::Halted => NodeStage::Halted,
                Activity::Launching { .. } | Activity::Running => NodeStage::Running,
                Activity::Stopping { .. } => NodeStage::Stopping,
            },
            store_port: self.port.number(),
            interrupt: self.interrupt.map(|(signal, _)| signal),
            aborts: self.interrupt.is_some_and(|(_, aborts)| aborts),
            probe: self.reporter.answered,
            directed: self.directions.number,
            age: attempt.map(|attempt| now.since(attempt.started_at)).unwrap_or_default(),
            start: attempt.and_then(|attempt| attempt.start.clone()),
            ranks: ranks.unwrap_or_default(),
            unreaped: self.unreaped.clone(),
            faults: self.facilities.hardware.faults(),
            slots: self.slots_status(),
            snapshots: self.snapshots.parts(),
            tested: self.tested.clone(),
        }
    }
}

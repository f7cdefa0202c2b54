//! The invariants that must hold whatever happens.

use std::collections::{BTreeMap, BTreeSet};

use remuster_core::Time;
use remuster_core::health::{self, Ledger, State};
use remuster_core::model::node::{Generation, Launch, NodeId};
use remuster_core::model::pod::PodPhase;
use remuster_core::model::record::{Action, Incident, Kind, Phase, Strategy, Summary};
use remuster_core::model::spec::Policy;
use remuster_core::model::time::millis;
use remuster_core::model::training::Briefing;
use remuster_core::work::gang::Gang;

use super::controller::{Machine, Records};
use super::scenario::Request;
use super::workload::{Work, Workload};
use crate::agent::Agent;

/// What has been seen of one job so far.
#[derive(Default)]
pub struct Audit {
    /// The first order given for each node rank of each generation, and to whom.
    launches: BTreeMap<(Generation, u32), (NodeId, Launch)>,
    final_phase: Option<Phase>,
}

impl Audit {
    fn latest(&self) -> Option<&Launch> {
        self.launches.last_key_value().map(|(_, (_, launch))| launch)
    }

    /// Checks an order as it leaves the controller.
    pub fn check_launch(
        &mut self,
        node: &NodeId,
        launch: &Launch,
        request: &Request,
        stored: &Records,
    ) -> Result<(), String> {
        let generation = launch.generation;
        require!(
            self.latest().is_none_or(|latest| latest.generation <= generation),
            "{generation:?} was ordered after a later one"
        );
        if let Request::Launch(spec, _) = request {
            let range = spec.nodes.min..=spec.nodes.max;
            require!(
                range.contains(&launch.nodes) || launch.briefing.snapshots.only_saves,
                "a gang of {} nodes",
                launch.nodes
            );
        }
        require!(
            stored.attempts.last_key_value().map(|(&number, _)| number) == Some(launch.attempt),
            "an attempt was ordered before it was stored"
        );
        let strategies = request.policy().into_iter().flat_map(|policy| &policy.strategies);
        require!(
            !launch.briefing.live || strategies.copied().any(Strategy::is_live),
            "ranks were kept alive by a strategy that is not configured"
        );
        // The keepers' addresses change between repeats of an order, so they are left out of the comparison.
        let briefing = Briefing { live: launch.briefing.live, ..Briefing::default() };
        let order = (node.clone(), Launch { briefing, ..launch.clone() });
        let first = self.launches.entry((generation, launch.node_rank)).or_insert(order.clone());
        require!(*first == order, "one rank of {generation:?} was given out twice");
        Ok(())
    }

    /// Agents pause or kill their ranks when their leases end, so even a node that has been given
    /// up must not run an old generation beside a new one.
    pub fn check_exclusive<'a>(
        &self,
        agents: impl Iterator<Item = &'a Agent>,
        stored: &Records,
    ) -> Result<(), String> {
        let Some(latest) = self.latest() else { return Ok(()) };
        for agent in agents {
            require!(
                agent.working_generation().is_none_or(|generation| generation >= latest.generation),
                "{:?} still runs {:?} beside {:?}",
                agent.profile().id(),
                agent.live_generation(),
                latest.generation
            );
        }
        let places = stored
            .machine
            .gang()
            .and(stored.machine.summary())
            .map(|job| job.ranks)
            .unwrap_or_default();
        require!(
            places.windows(2).all(|pair| pair[0].pid == pair[1].pid && pair[0].rank < pair[1].rank),
            "two generations are accepted: {places:?}"
        );
        Ok(())
    }
}

impl Workload {
    /// Checks the job's records each time that they have been written.
    pub fn check_records(&mut self, now: Time, stored: &Records) -> Result<(), String> {
        require!(
            stored.incidents.keys().copied().eq(1..=stored.incidents.len() as u32),
            "an incident is missing"
        );
        let Some(summary) = stored.machine.summary() else { return Ok(()) };
        let incidents = || stored.incidents.values().filter(|incident| incident.part_of.is_none());
        require!(incidents().count() as u32 == summary.incident_count, "incidents are miscounted");
        require!(stored.attempts.len() as u32 == summary.attempts, "attempts are miscounted");
        let charged = incidents().filter(|incident| incident.charged).count() as u32;
        require!(
            charged == summary.retries_used,
            "{charged} incidents are charged, but {} retries are used",
            summary.retries_used
        );
        require!(
            summary.phase != Phase::Failed || summary.reason.is_some(),
            "the job failed without a reason"
        );
        let earlier = self.audit.final_phase;
        require!(earlier.is_none_or(|phase| phase == summary.phase), "{earlier:?} was not final");
        self.audit.final_phase = Some(summary.phase).filter(|phase| phase.is_final());
        if let Some(policy) = self.request.policy() {
            incidents().try_for_each(|incident| check_remedy(incident, policy, summary.phase))?;
            require!(
                charged <= self.launchers.chargeable,
                "the job paid for a node's fault: {:?}",
                incidents().rfind(|incident| incident.charged)
            );
            check_budget(&summary, policy)?;
        }
        if let Some(job) = stored.machine.submitted().filter(|job| job.reason().is_none()) {
            let stages = job.routes().into_iter().flat_map(|routes| &routes.stages);
            for target in stages.flat_map(|stage| &stage.instances) {
                let pod = self.pods.all.get(&target.serial).ok_or("a route leads nowhere")?;
                let is_deleted = pod.stop_at.is_some() && pod.status.departure.is_none();
                require!(!is_deleted, "{} has a route, and has been deleted", target.name);
            }
        }
        check_journal(now, &summary, stored)?;
        if summary.phase.has_ended() {
            self.check_outcome(now, summary, stored)?;
        }
        Ok(())
    }

    fn check_outcome(&self, now: Time, summary: Summary, stored: &Records) -> Result<(), String> {
        let has_policies = self.request.has_policies();
        match &self.work {
            Work::Training(training) => {
                require!(
                    summary.phase != Phase::Completed || training.has_finished || has_policies,
                    "the job completed without its work"
                );
                require!(
                    stored.incidents.values().all(|incident| incident.kind != Kind::Checkpoint)
                        || !(training.resumes || training.may_start_over),
                    "a script was stopped that resumes, or that may start over"
                );
            }
            Work::Tasks(tasks) => tasks.check_outcome(&summary)?,
            _ => {}
        }
        require!(stored.machine.poll_timeout().is_none(), "a job that has ended has a timer");
        if let Some(job) = stored.machine.submitted() {
            require!(job.placements().is_empty(), "a job that has ended holds an allocation");
            let mut pods = self.pods.all.values();
            require!(pods.all(|pod| pod.status.phase.is_over()), "a job has ended before its pods");
        }
        let attempts = stored.attempts.values().cloned().collect();
        let report = remuster_core::journal::report(
            now,
            summary,
            attempts,
            stored.incidents.values().cloned().collect(),
        );
        if let Some(goodput) = report.goodput {
            let lost_ms: u64 = goodput.losses().iter().map(|(_, ms)| ms).sum();
            require!(goodput.kept_ms + lost_ms == goodput.wall_ms, "{goodput:?} does not add up");
        }
        Ok(())
    }
}

fn check_journal(now: Time, summary: &Summary, stored: &Records) -> Result<(), String> {
    let mut counted = summary.clone();
    counted.count_downtime(now);
    let age_ms = millis(now - summary.created_at_ms);
    require!(counted.downtime_ms <= age_ms, "the job was down for longer than it has existed");
    let is_up = summary.phase.has_ended() || stored.machine.gang().is_some_and(Gang::is_up);
    require!(!is_up || summary.downtime_until_ms.is_none(), "the job is not down: {summary:?}");
    let is_suspension = |incident: &Incident| incident.evidence.starts_with("suspended");
    require!(!stored.incidents.values().any(is_suspension), "a suspension is an incident");
    let Some(job) = stored.machine.submitted() else { return Ok(()) };
    let recorded = || summary.pods.iter().chain(stored.finished_pods.values());
    require!(
        summary.pods.iter().all(|pod| !stored.finished_pods.contains_key(&pod.replica_id()))
            && [PodPhase::Succeeded, PodPhase::Failed].into_iter().all(|phase| {
                recorded().filter(|pod| pod.phase == phase).count() as u32 == job.count_pods(phase)
            }),
        "the records of finished pods are wrong: {:?}",
        stored.finished_pods
    );
    Ok(())
}

fn check_remedy(incident: &Incident, policy: &Policy, phase: Phase) -> Result<(), String> {
    let tried = incident.tried.iter().map(|tried| tried.strategy);
    let mut used: Vec<Strategy> = tried.chain(incident.strategy).collect();
    // The last save of a job that has failed or was ended is a dump that may come after any rung.
    let is_last = matches!(incident.action, Action::Fail | Action::None)
        || matches!(phase, Phase::Aborting | Phase::Terminating);
    if is_last && used.len() > 1 && used.last() == Some(&Strategy::Dump) {
        used.pop();
    }
    let is_allowed = |used: &Strategy| *used == Strategy::Exit || policy.strategies.contains(used);
    require!(
        used.iter().all(is_allowed) && used.is_sorted_by(|a, b| a < b),
        "the ladder was not followed: {incident:?}"
    );
    require!(
        incident.downtime_ms.is_none_or(|ms| ms == incident.phases_ms.values().sum::<u64>()),
        "the phases do not add up: {incident:?}"
    );
    require!(
        incident.action != Action::Resume || incident.steps_lost.unwrap_or(0) == 0,
        "a live recovery lost steps: {incident:?}"
    );
    Ok(())
}

fn check_budget(summary: &Summary, policy: &Policy) -> Result<(), String> {
    let Some(max) = policy.restarts_max else { return Ok(()) };
    let Summary { retries_used, retries_left, .. } = *summary;
    require!(
        retries_used + retries_left == max,
        "{retries_used} retries are used and {retries_left} left, of {max}"
    );
    let is_spent = summary.reason.as_ref().is_some_and(|why| why.contains("restarts are used"));
    require!(!is_spent || retries_left == 0, "the job failed with retries left");
    Ok(())
}

/// A crash must lose nothing that users have been shown. A gang's ranks are left out, since their
/// agents tell a new controller of them.
pub fn check_stored(live: &Machine, stored: &Records) -> Result<(), String> {
    let shown = |machine: &Machine| {
        let summary = machine.summary()?;
        Some(Summary { ranks: Vec::new(), spares: Vec::new(), ..summary })
    };
    require!(
        shown(live) == shown(&stored.machine),
        "a change was not saved: {:?}, not {:?}",
        shown(live),
        shown(&stored.machine)
    );
    Ok(())
}

pub fn check_cluster(now: Time, ledger: &Ledger, workloads: &[Workload]) -> Result<(), String> {
    let nodes = || ledger.entries().filter(|(subject, _)| subject.device.is_none());
    let is_out = |health: &health::Health| health.state(now) >= State::Held && !health.is_by_hand();
    let (known, out) = (nodes().count(), nodes().filter(|(_, health)| is_out(health)).count());
    require!(out <= health::out_max(known), "{out} of {known} nodes are out of use");
    let mut used = BTreeSet::new();
    let pods = workloads.iter().flat_map(|workload| workload.pods.all.values());
    for place in pods.filter(|pod| pod.is_running()).map(|pod| &pod.order.placement) {
        for device in &place.devices {
            require!(used.insert((&place.node, device)), "two pods use {place:?}");
        }
    }
    Ok(())
}

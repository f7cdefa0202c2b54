//! What must hold whatever happens.

use std::collections::BTreeMap;

use remuster_core::Time;
use remuster_core::health::State;
use remuster_core::node::{Epoch, Launch, NodeId};
use remuster_core::record::{Action, Phase, Strategy};
use remuster_core::spec::JobSpec;
use remuster_core::training::Briefing;

use crate::agent::Agent;
use crate::controller::Store;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use require;

#[derive(Default)]
pub struct Audit {
    /// The first order given for each node rank of each epoch, and to whom.
    launches: BTreeMap<(Epoch, u32), (NodeId, Launch)>,
    /// The faults that a job may be charged for.
    pub chargeable: u32,
    /// The epoch that has done all the work.
    pub finished: Option<Epoch>,
}

impl Audit {
    fn latest(&self) -> Option<&Launch> {
        self.launches.last_key_value().map(|(_, (_, launch))| launch)
    }

    /// Checks an order as it leaves the controller.
    pub fn launch(
        &mut self,
        node: &NodeId,
        launch: &Launch,
        spec: &JobSpec,
        store: &Store,
    ) -> Result<(), String> {
        require!(
            self.latest().is_none_or(|latest| latest.epoch <= launch.epoch),
            "{:?} was ordered after a later one",
            launch.epoch
        );
        require!(
            (spec.nodes.min..=spec.nodes.max).contains(&launch.nodes),
            "a gang of {} nodes",
            launch.nodes
        );
        require!(
            store.job.summary().attempts == launch.attempt + 1,
            "an attempt was ordered before it was stored"
        );
        require!(
            !launch.briefing.live || spec.policy.strategies.iter().any(|s| s.is_live()),
            "ranks were kept alive by a strategy that is not configured"
        );
        // Keepers come and go.
        let briefing = Briefing { live: launch.briefing.live, ..Briefing::default() };
        let launch = &Launch { briefing, ..launch.clone() };
        let first = self
            .launches
            .entry((launch.epoch, launch.node_rank))
            .or_insert((node.clone(), launch.clone()));
        require!(
            *first == (node.clone(), launch.clone()),
            "one rank of {:?} was given out twice",
            launch.epoch
        );
        Ok(())
    }

    /// Agents pause or kill their ranks when their leases end, so even a node that has been given
    /// up must not run an old epoch beside a new one.
    pub fn exclusive<'a>(
        &self,
        agents: impl Iterator<Item = &'a Agent>,
        store: &Store,
    ) -> Result<(), String> {
        let Some(latest) = self.latest() else { return Ok(()) };
        let places = store.job.summary().ranks;
        for agent in agents {
            require!(
                agent.working_epoch().is_none_or(|epoch| epoch >= latest.epoch),
                "{} still runs {:?} beside {:?}",
                agent.profile().name,
                agent.live_epoch(),
                latest.epoch
            );
        }
        require!(
            places.windows(2).all(|pair| pair[0].pid == pair[1].pid && pair[0].rank < pair[1].rank),
            "two epochs are accepted: {places:?}"
        );
        Ok(())
    }

    pub fn records(&self, now: Time, spec: &JobSpec, store: &Store) -> Result<(), String> {
        let summary = store.job.summary();
        let charged = store.incidents.values().filter(|incident| incident.charged).count() as u32;
        require!(
            store.incidents.keys().copied().eq(1..=summary.incident_count),
            "an incident is missing"
        );
        require!(
            self.latest().is_none_or(|latest| latest.attempt < summary.attempts),
            "an attempt was forgotten"
        );
        for incident in store.incidents.values() {
            let tried = incident.tried.iter().map(|tried| tried.strategy);
            let used: Vec<Strategy> = tried.chain(incident.strategy).collect();
            let allowed = |s: &Strategy| *s == Strategy::Exit || spec.policy.strategies.contains(s);
            require!(
                used.iter().all(allowed) && used.is_sorted_by(|a, b| a < b),
                "the ladder was not followed: {incident:?}"
            );
            require!(
                incident
                    .downtime_ms
                    .is_none_or(|ms| ms == incident.phases_ms.values().sum::<u64>()),
                "the phases do not add up: {incident:?}"
            );
            require!(
                incident.action != Action::Resume || incident.steps_lost.unwrap_or(0) == 0,
                "a live recovery lost steps: {incident:?}"
            );
        }
        require!(
            charged == summary.retries_used,
            "{charged} incidents are charged, but {} retries used",
            summary.retries_used
        );
        require!(
            charged <= self.chargeable,
            "the job paid for a node's fault: {:?}",
            store.incidents.values().rfind(|incident| incident.charged)
        );
        require!(
            spec.policy.restarts_max.is_none_or(|max| charged <= max),
            "the budget was overspent"
        );
        if summary.reason.as_ref().is_some_and(|reason| reason.contains("restarts are used")) {
            require!(Some(charged) == spec.policy.restarts_max, "the job failed with retries left");
        }
        require!(
            summary.phase != Phase::Completed || self.finished.is_some(),
            "the job completed without its work"
        );
        require!(
            summary.phase != Phase::Failed || summary.reason.is_some(),
            "the job failed without a reason"
        );
        let nodes = store.ledger.entries().filter(|(subject, _)| subject.device.is_none());
        let (known, out) = nodes.fold((0, 0), |(known, out), (_, health)| {
            (known + 1, out + usize::from(health.state(now) >= State::Held))
        });
        require!(out <= (known / 3).max(1), "{out} of {known} nodes are out of use");
        Ok(())
    }
}

//! What a job tells of itself.

use std::time::Duration;

use super::round::Round;
use super::{Ending, Job, Next, Stage, Stranded};
use crate::node::{NodeId, NodeStatus};
use crate::record::{Incident, Phase, Summary};

impl Job {
    pub fn phase(&self) -> Phase {
        match (&self.stage, self.next()) {
            (Stage::Ended(Ending::Completed), _) => Phase::Completed,
            (Stage::Ended(Ending::Failed { .. }), _) => Phase::Failed,
            (Stage::Ended(Ending::Aborted { .. }), _) => Phase::Aborted,
            (_, Some(Next::End(Ending::Completed))) => Phase::Completing,
            (_, Some(Next::End(_))) => Phase::Aborting,
            (Stage::Mustering, _) if self.history.attempts() == 0 => Phase::Pending,
            (Stage::Running | Stage::Settling | Stage::Working, _) => Phase::Running,
            _ => Phase::Restarting,
        }
    }

    /// What has been decided for when the ranks have stopped.
    pub(super) fn next(&self) -> Option<&Next> {
        match (&self.stage, &self.round) {
            (Stage::Stopping { then, .. }, _) | (_, Some(Round { then, .. })) => Some(then),
            _ => None,
        }
    }

    pub fn lease(&self) -> Duration {
        self.spec.nodes.lease
    }

    pub fn restart_args(&self) -> &[String] {
        &self.spec.policy.restart_args
    }

    pub fn uid(&self) -> &str {
        &self.spec.uid
    }

    pub fn summary(&self) -> Summary {
        let (reason, signal) = match &self.stage {
            Stage::Ended(Ending::Failed { reason, .. }) => (Some(reason.clone()), None),
            Stage::Ended(Ending::Aborted { signal }) => {
                (Some(format!("stopped by {signal}")), Some(*signal))
            }
            _ => (None, None),
        };
        let planned = self.spec.nodes.max.saturating_mul(self.spec.ranks_per_node);
        Summary {
            name: self.spec.name.clone(),
            uid: self.spec.uid.clone(),
            phase: self.phase(),
            reason,
            signal,
            command: self.spec.command.clone(),
            world_size: Some(self.gang.formation.world_size)
                .filter(|&size| size > 0)
                .unwrap_or(planned),
            created_at_ms: self.history.created_at,
            ended_at_ms: self.history.ended_at,
            attempts: self.history.attempts(),
            retries_used: self.planner.retries_used(),
            retries_left: self.planner.retries_left(&self.spec.policy),
            incident_count: self.history.incident_count,
            downtime_ms: self.history.downtime_ms,
            ranks: self.gang.places(),
            spares: self.gang.spares(),
            unreaped_pids: self.gang.unreaped(),
            namespace: self.owner.namespace.clone(),
            queue: None,
            user: self.owner.user.clone(),
            pods: Vec::new(),
            tasks: self.backlog.as_ref().map(|backlog| backlog.counts()),
            service: None,
        }
    }

    pub fn stranded(&self) -> Option<Stranded> {
        let how = if self.gang.launches == 0 { Stranded::Unbegun } else { Stranded::Midway };
        matches!(self.stage, Stage::Ended(Ending::Failed { stranded: true, .. })).then_some(how)
    }

    /// Whether its end here is not that of the job, until its dispatcher says so.
    pub fn awaits_dispatcher(&self) -> bool {
        let cut_short = self.phase() == Phase::Aborted || self.stranded().is_some();
        cut_short && self.spec.nodes.is_dispatched()
    }

    /// The last few incidents, oldest first.
    pub fn recent_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.history.recent()
    }

    /// Whether an agent has come too late to have any part in this job. It may be meant for the
    /// next job at this address, and must not take this one's outcome for its own.
    pub fn is_over_for(&self, status: &NodeStatus) -> bool {
        let known = self.has_node(&status.profile.id()) || status.job == self.spec.uid;
        let restarted = status.job.is_empty() && status.incarnation > 1;
        self.phase().has_ended() && !(known || restarted || self.spec.nodes.local.is_some())
    }

    pub fn has_node(&self, node: &NodeId) -> bool {
        self.gang.members.contains_key(node)
    }

    /// The node that runs `rank` now.
    pub fn node_of(&self, rank: u32) -> Option<NodeId> {
        self.gang
            .seated()
            .find(|(_, member)| {
                let ended = member.status.ranks.iter().any(|r| r.rank == rank && r.exit.is_some());
                let current = member.status.epoch == self.gang.epoch;
                member.holds_rank(rank) && self.stage == Stage::Running && !(current && ended)
            })
            .map(|(id, _)| id.clone())
    }
}

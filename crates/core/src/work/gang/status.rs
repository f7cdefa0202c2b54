//! Queries about a gang's state.

use super::round::Round;
use super::{Ending, Gang, Next, Stage};
use crate::model::allocation::Stranded;
use crate::model::node::{NodeId, NodeStatus};
use crate::model::record::{Phase, Summary};
use crate::model::spec::JobSpec;

impl Gang {
    pub fn phase(&self) -> Phase {
        match (&self.stage, self.next()) {
            (Stage::Ended(Ending::Completed), _) => Phase::Completed,
            (Stage::Ended(Ending::Failed { .. }), _) => Phase::Failed,
            (Stage::Ended(Ending::Aborted { .. }), _) => Phase::Aborted,
            (_, Some(Next::End(Ending::Completed))) => Phase::Completing,
            (_, Some(Next::End(_))) => Phase::Aborting,
            (Stage::Rendezvous, _) if !self.has_begun() => Phase::Pending,
            (Stage::Running | Stage::Settling | Stage::Working, _) | (_, Some(Next::Return)) => {
                Phase::Running
            }
            (Stage::Rendezvous, _)
                if self.group.torchrun_since.is_some() && !self.outage.is_down() && !self.held =>
            {
                Phase::Running
            }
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

    /// Whether the job has had an attempt, in this allocation or an earlier one.
    pub(crate) fn has_begun(&self) -> bool {
        self.group.earlier + self.group.launches > 0
    }

    pub fn spec(&self) -> &JobSpec {
        &self.spec
    }

    /// Why the gang has failed or was aborted.
    pub(crate) fn reason(&self) -> Option<String> {
        match &self.stage {
            Stage::Ended(Ending::Failed { reason, .. }) => Some(reason.clone()),
            Stage::Ended(Ending::Aborted { signal }) => Some(match &self.cancelled_by {
                Some(user) => format!("cancelled by {user}"),
                None => format!("stopped by {signal}"),
            }),
            _ => None,
        }
    }

    /// The job's summary, without the figures that come from its journal and its budget.
    pub(crate) fn summary(&self) -> Summary {
        let planned = self.spec.nodes.max.saturating_mul(self.spec.ranks_per_node);
        let world_size = self.group.formation.world_size;
        Summary {
            name: self.spec.name.clone(),
            uid: self.spec.uid.clone(),
            phase: self.phase(),
            reason: self.reason(),
            signal: match self.stage {
                Stage::Ended(Ending::Aborted { signal }) => Some(signal),
                _ => None,
            },
            command: self.spec.command.clone(),
            world_size: if world_size > 0 { world_size } else { planned },
            ranks: self.group.places(),
            spares: self.group.spares(),
            unreaped_pids: self.group.unreaped(),
            namespace: self.owner.namespace.clone(),
            user: self.owner.user.clone(),
            tasks: self.batch.as_ref().map(|batch| batch.counts()),
            ..Summary::default()
        }
    }

    pub fn stranded(&self) -> Option<Stranded> {
        let how = if self.group.launches == 0 { Stranded::Unbegun } else { Stranded::Midway };
        matches!(self.stage, Stage::Ended(Ending::Failed { stranded: true, .. })).then_some(how)
    }

    /// Whether the gang was cut short, and its dispatcher has yet to decide if that ends the job.
    pub fn awaits_dispatcher(&self) -> bool {
        let cut_short = self.phase() == Phase::Aborted || self.stranded().is_some();
        cut_short && self.spec.nodes.is_dispatched()
    }

    /// Whether an agent has come too late to have any part in this job. It may be meant for the
    /// next job at this address, and must not take this one's outcome for its own.
    pub fn is_over_for(&self, status: &NodeStatus) -> bool {
        let known = self.has_node(&status.profile.id()) || status.job == self.spec.uid;
        let restarted = status.job.is_empty() && status.incarnation > 1;
        self.phase().has_ended() && !(known || restarted || self.spec.nodes.local.is_some())
    }

    pub fn has_node(&self, node: &NodeId) -> bool {
        self.group.members.contains_key(node)
    }

    /// The node that runs `rank` now.
    pub fn node_of(&self, rank: u32) -> Option<NodeId> {
        self.group
            .assigned()
            .find(|(_, member)| {
                let ended = member.status.ranks.iter().any(|r| r.rank == rank && r.exit.is_some());
                let current = member.status.generation == self.group.generation;
                member.holds_rank(rank) && self.stage == Stage::Running && !(current && ended)
            })
            .map(|(id, _)| id.clone())
    }
}

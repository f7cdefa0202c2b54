//! Which nodes are ready for ranks, in a job whose command is a script around torchrun.
//!
//! Each node's *wrapper* first runs as its one rank. When it starts torchrun, an agent takes torchrun's place, and
//! speaks for the node with torchrun's ranks. Once those have finished, the wrapper is the node's rank again.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Member, WorkerGroup};
use crate::Time;
use crate::model::node::{Generation, NodeStage};
use crate::model::spec::CLAIMS_PER_ROLE;

/// A task of which no pod starts torchrun this long after another task's did is taken to be a rank by itself.
const OTHER_ROLES_TIMEOUT: Duration = Duration::from_secs(120);

/// What a node has yet to do before it can get ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pending {
    /// Its wrapper has to get to the torchrun that other nodes are in.
    Torchrun,
    /// It is in a torchrun whose ranks have finished.
    Return,
    /// Its command is a rank by itself, which was started before the job's size was known.
    Stop,
}

/// How far the job's wrappers have come.
pub struct Progress {
    done: u32,
    /// The last generation that began before the current torchrun.
    before: Generation,
    /// The roles that have a node in the current torchrun.
    roles: BTreeSet<Option<u32>>,
    awaits_other_roles: bool,
}

fn role(member: &Member) -> Option<u32> {
    member.status.profile.claim.map(|claim| claim / CLAIMS_PER_ROLE)
}

impl WorkerGroup {
    pub fn wrappers(&self, now: Time) -> Progress {
        let done = self.torchruns_done;
        // This is asked often, and must cost nothing in a job that has never had a torchrun.
        let members = self.torchrun_since.iter().flat_map(|_| self.members.values());
        let inside = members.filter(|member| member.status.profile.torchrun() == done + 1);
        let awaits_other_roles =
            self.torchrun_since.is_some_and(|(since, _)| now - since < OTHER_ROLES_TIMEOUT);
        let before = self.torchrun_since.map(|(_, generation)| generation).unwrap_or_default();
        Progress { done, before, roles: inside.map(role).collect(), awaits_other_roles }
    }
}

impl Progress {
    /// Whether some node is in the torchrun whose ranks are to run.
    pub fn is_in_torchrun(&self) -> bool {
        !self.roles.is_empty()
    }

    pub fn pending(&self, member: &Member) -> Option<Pending> {
        let (profile, is_running) =
            (&member.status.profile, member.status.stage == NodeStage::Running);
        let is_alike =
            role(member).is_none() || self.roles.contains(&role(member)) || member.has_had_torchrun;
        match profile.torchrun() {
            0 if !self.is_in_torchrun() => None,
            0 if profile
                .wrapper
                .is_some_and(|own| is_alike || (own.is_opaque && self.awaits_other_roles)) =>
            {
                Some(Pending::Torchrun)
            }
            0 => (is_running && member.status.generation <= self.before).then_some(Pending::Stop),
            call => (call <= self.done).then_some(Pending::Return),
        }
    }
}

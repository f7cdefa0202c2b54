//! What a gang does when its controller runs on another node than before.

use std::time::Duration;

use super::{Gang, Stage};
use crate::model::node::{NodeStatus, Order};
use crate::work::group::Member;
use crate::{Signal, Time, WorkContext};

impl Gang {
    /// The controller of `term` has taken over from the one on `node`, which has renewed no lease for
    /// `silent_for`. Call this after [`Gang::handle_reloaded`].
    pub fn handle_takeover(
        &mut self,
        cx: &mut WorkContext<'_>,
        term: u32,
        node: &str,
        silent_for: Duration,
    ) {
        // This term's controller has been restarted, and may have renewed that node's lease since.
        if std::mem::replace(&mut self.term, term) == term {
            return;
        }
        for member in self.group.members.values_mut().filter(|member| member.name() == node) {
            member.heard_at = cx.now - silent_for;
        }
        self.review_at = cx.now;
        cx.save();
    }

    /// How many nodes the gang has, and how many of those it has not heard from for `span`.
    pub fn count_unheard(&self, now: Time, span: Duration) -> (usize, usize) {
        let members = self.group.members.values();
        (members.len(), members.filter(|member| now - member.heard_at >= span).count())
    }

    /// Whether the gang has not ended, and has a node that is not leaving it.
    pub fn goes_on(&self) -> bool {
        let mut members = self.group.members.values();
        !self.phase().has_ended() && members.any(|member| member.status.interrupt.is_none())
    }

    pub fn node_count(&self) -> usize {
        self.group.members.len()
    }

    /// Makes a new gang that only gathers the survivors of a job whose records are out of reach, saves their
    /// snapshot, and fails for `reason`.
    pub(crate) fn rescuing(self, reason: String) -> Gang {
        Gang { rescue: Some(reason), ..self }
    }

    /// Whether the gang is gathering survivors, which come with the ranks of their last controller.
    pub(super) fn is_gathering_survivors(&self) -> bool {
        self.rescue.is_some() && self.stage == Stage::Rendezvous
    }

    pub(super) fn adopt_generation(&mut self, status: &NodeStatus) {
        self.group.generation = self.group.generation.max(status.generation);
    }
}

/// A survivor's ranks were paused when its lease ended, and wait for a peer that is gone.
pub(super) fn stop_order(member: &Member) -> Order {
    let generation = member.status.generation;
    Order::Stop { generation, signal: Signal::KILL, hung: Vec::new(), check: false }
}

//! Keeps a gang off a node whose hardware has failed it, where its job can get another.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Gang;
use crate::health::{State, Subject};
use crate::work::group::selection;
use crate::{Effect, Time, WorkContext};

/// A node that the ledger's breaker has spared is avoided for as long as a first hold would last.
const UNHELD_FOR: Duration = Duration::from_secs(60);

impl Gang {
    /// The nodes that the job is not to run on, each with the time until which that lasts.
    pub fn avoided(&self) -> &BTreeMap<String, Time> {
        &self.avoided
    }

    /// Leaves `node`, if a scheduler or Slurm may have another. Returns whether it does.
    pub(super) fn avoid(&mut self, cx: &mut WorkContext<'_>, node: &str) -> bool {
        let has_scheduler = self.owner.user.is_some() && self.spec.nodes.allocated.is_none();
        let has_others =
            has_scheduler && cx.ledger.entries().any(|(subject, _)| subject.node != node);
        if !(has_others || self.spec.nodes.is_dispatched()) || self.batch.is_some() {
            return false;
        }
        let until = cx.ledger.get(&Subject::node(node)).and_then(|health| health.until_ms);
        self.avoided.insert(
            node.to_owned(),
            until.filter(|&until| until > cx.now).unwrap_or(cx.now + UNHELD_FOR),
        );
        self.apply_avoidance(cx);
        true
    }

    /// Takes back the nodes whose time is up, and those that have been released or cleared.
    pub(crate) fn review_avoidance(&mut self, cx: &mut WorkContext<'_>) {
        let count = self.avoided.len();
        self.avoided.retain(|node, until| {
            let state = cx.ledger.get(&Subject::node(node)).map(|health| health.state(cx.now));
            cx.now < *until && !matches!(state, Some(State::Healthy | State::Probation))
        });
        if self.avoided.len() < count {
            self.apply_avoidance(cx);
            self.advance(cx);
        }
    }

    pub(super) fn apply_avoidance(&mut self, cx: &mut WorkContext<'_>) {
        for member in self.group.members.values_mut() {
            member.is_avoided = self.avoided.contains_key(member.name());
        }
        cx.save();
        cx.emit(Effect::Scaled);
    }

    /// The launcher that is about to be left, if it is the job's only node and so has the only copy of its snapshot.
    pub(crate) fn last_snapshot_holder(&self, cx: &WorkContext<'_>) -> Option<&str> {
        (self.group.formation.nodes == 1 && self.outage.is_down()).then_some(())?;
        let mut unfit = self.group.members.values().filter(|member| {
            let is_staying =
                member.status.interrupt.is_none() && !member.status.snapshots.is_empty();
            is_staying && selection::objection(member, cx).is_some()
        });
        Some(&unfit.next()?.status.profile.launcher)
    }
}

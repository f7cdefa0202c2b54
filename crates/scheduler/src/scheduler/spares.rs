//! Keeps nodes idle for the recoveries of a queue's jobs, so that no job need park spares of its own.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::Scheduler;
use crate::Standing;
use crate::cluster::{Host, NodeId};
use crate::need::{Need, Pod};
use crate::queues::QueueId;

#[derive(Debug, Default)]
pub struct Spares {
    /// How many nodes each queue wants.
    wanted: BTreeMap<QueueId, u32>,
    nodes: Vec<NodeId>,
    /// The scheduler's count of changes at the last review.
    reviewed_at: u64,
}

impl Scheduler {
    pub(super) fn configure_spares(&mut self) {
        let counts = self.tree.queues.iter().map(|(id, queue)| (id, queue.properties.spare_nodes));
        self.spares.wanted = counts.filter(|&(_, count)| count > 0).collect();
    }

    /// The nearest queue at or above `queue` that has spares.
    fn pool_of(&self, queue: QueueId) -> Option<QueueId> {
        self.tree.lineage(queue).map(|(id, _)| id).find(|id| self.spares.wanted.contains_key(id))
    }

    /// Lets a gang that is recovering use the spares of its queue.
    pub(super) fn admit_to_spares(&self, queue: QueueId, need: &mut Need) {
        if let spares_of @ Some(_) = self.pool_of(queue) {
            need.pieces.iter_mut().for_each(|piece| {
                piece.pod = Arc::new(Pod { spares_of, ..Pod::clone(&piece.pod) })
            });
        }
    }

    /// Gives each queue idle nodes that could take one of its running pods, and frees the others.
    pub(super) fn review_spares(&mut self) {
        let is_idle = self.spares.wanted.is_empty() && self.spares.nodes.is_empty();
        if is_idle || self.spares.reviewed_at == self.counts.changes {
            return;
        }
        let mut pods = BTreeMap::<QueueId, HashSet<&Pod>>::new();
        // A gang that is between two allocations needs its spare most of all.
        let active = self
            .apps
            .iter()
            .filter(|(_, app)| !app.assignments.is_empty() || (app.has_started && app.asks()));
        for (queue, app) in active.filter_map(|(_, app)| Some((self.pool_of(app.queue)?, app))) {
            pods.entry(queue).or_default().extend(app.tasks.iter().map(|task| &*task.pod));
        }
        let serves = |host: &Host, queue: &QueueId| {
            let is_free = host.standing == Standing::Healthy && host.residents.is_empty();
            let fits = |pod: &&Pod| {
                host.suits(pod) && host.capacity.minus(&host.used).covers(&pod.amounts)
            };
            is_free && pods.get(queue).is_some_and(|pods| pods.iter().any(fits))
        };
        let (hosts, mut chosen) = (&self.cluster.hosts, BTreeMap::new());
        for (queue, &count) in &self.spares.wanted {
            let kept = self.spares.nodes.iter().filter_map(|&id| Some((id, hosts.get(id)?)));
            let kept = kept.filter(|(_, host)| host.spare_of == Some(*queue));
            // Capacity that is reserved for a job is left to it.
            let fresh = hosts.iter().filter(|(_, host)| {
                host.spare_of.is_none() && host.free == host.capacity.minus(&host.used)
            });
            let fit = kept
                .chain(fresh)
                .filter(|(id, host)| serves(host, queue) && !chosen.contains_key(id));
            let fit: Vec<_> = fit.take(count as usize).map(|(id, _)| (id, *queue)).collect();
            chosen.extend(fit);
        }
        let before = std::mem::replace(&mut self.spares.nodes, chosen.keys().copied().collect());
        for id in before.into_iter().chain(chosen.keys().copied()) {
            let spare_of = chosen.get(&id).copied();
            if self.cluster.hosts.get(id).is_some_and(|host| host.spare_of != spare_of) {
                self.cluster.hosts[id].spare_of = spare_of;
                self.layout_changed();
            }
        }
        self.spares.reviewed_at = self.counts.changes;
    }
}

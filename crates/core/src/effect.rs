//! What a job asks its driver to do.

use std::collections::VecDeque;

use crate::model::id::PodSerial;
use crate::model::node::{NodeId, Order};
use crate::model::placement::{Placement, ReplicaId};
use crate::model::pod::PodOrder;
use crate::model::record::{Attempt, Incident, PodSummary};

/// A driver stores the [records](Effect::is_record), and only then carries out the rest.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// The job's state has changed in a way that must be durable before the orders that follow.
    Save,
    /// A new attempt, or a later version of the one with the same number.
    Attempt(Attempt),
    /// A new incident, or a later version of the one with the same number.
    Incident(Incident),
    /// A pod has a result. From now on the job's summary omits the pod, and this record replaces it.
    PodFinished(PodSummary),
    /// The replica is to run again, so the record of its finished pod no longer holds.
    PodReset(ReplicaId),
    /// A line for the user.
    Notice(String),
    /// An order for one incarnation of a node's agent. A driver drops it if another has connected since,
    /// which must not get its predecessor's ranks or tickets.
    Order {
        node: NodeId,
        incarnation: u64,
        order: Order,
    },
    Create(PodOrder),
    /// Delete the pod as [`crate::Job::removal`] says. The effect is repeated if that changes.
    Delete {
        serial: PodSerial,
    },
    /// The replica's pod has turned up on another node.
    Moved(ReplicaId, Placement),
    /// All the replicas for which the job wants an allocation.
    Ask(Vec<ReplicaId>),
    Released(Vec<ReplicaId>),
    /// [`crate::Job::demands`] or [`crate::Job::avoided_nodes`] has changed.
    Scaled,
    /// [`crate::Job::routes`] has changed.
    Routes,
    /// The outbox for the job's manager has changed.
    Orders,
}

impl Effect {
    pub fn is_record(&self) -> bool {
        use Effect::*;
        matches!(self, Save | Attempt(_) | Incident(_) | PodFinished(_) | PodReset(_))
    }
}

/// The effects that a job's driver has yet to take.
pub(crate) type Effects = VecDeque<Effect>;

//! The pods that must be placed at once, described without naming their application.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use remuster_core::model::manifest::Labels;
use remuster_core::model::resources::Resources;

use crate::amounts::Amounts;
use crate::cluster::{Capacities, NodeId};
use crate::constraints::Constraints;
use crate::queues::QueueId;

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Need {
    /// The groups of identical pods, the hardest to place first.
    pub pieces: Vec<Piece>,
    pub domain: Option<Domain>,
    pub total: Amounts,
}

/// Pods that are alike.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub pod: Arc<Pod>,
    pub count: usize,
    pub domain: Option<Domain>,
    pub spare: bool,
    /// Present if each pod prefers a node to itself. It lists further nodes that the pods should avoid.
    pub avoid: Option<BTreeSet<NodeId>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pod {
    pub amounts: Amounts,
    pub selector: Labels,
    pub constraints: Constraints,
    pub avoided: BTreeSet<String>,
    pub charges: BTreeMap<String, Resources>,
    pub refusal: Option<String>,
    /// The queue whose spare nodes the pod may use, since it is part of a gang that has run before.
    pub spares_of: Option<QueueId>,
}

/// Nodes that share the value of a label.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Domain {
    pub label: String,
    pub hard: bool,
    /// The label's value, if pods that already run have fixed it.
    pub value: Option<String>,
}

/// A node for each pod, in the order of [`Need::pods`].
pub type Plan = Vec<NodeId>;

impl Need {
    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pieces.iter().flat_map(|piece| std::iter::repeat_n(&piece.pod, piece.count))
    }

    pub fn domains(&self) -> impl Iterator<Item = &Domain> {
        self.domain.iter().chain(self.pieces.iter().flat_map(|piece| &piece.domain))
    }

    /// What `plan` takes on each node.
    pub fn capacities(&self, plan: &Plan) -> Capacities {
        let mut capacities = Capacities::new();
        for (pod, &node) in self.pods().zip(plan) {
            *capacities.entry(node).or_default() += &pod.amounts;
        }
        capacities
    }
}

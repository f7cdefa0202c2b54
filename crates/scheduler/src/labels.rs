//! Nodes by label, and labels by node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use remuster_core::model::manifest::Labels;

use crate::cluster::NodeId;

#[derive(Debug, Default)]
pub struct LabelIndex(BTreeMap<String, Values>);

#[derive(Debug, Default)]
struct Values {
    nodes: BTreeMap<Arc<str>, BTreeSet<NodeId>>,
    /// The label's value on each node. This is dense and shares its strings, so that grouping nodes into
    /// domains stays in the CPU's cache.
    by_node: Vec<Option<Arc<str>>>,
}

impl LabelIndex {
    pub fn insert(&mut self, node: NodeId, labels: &Labels) {
        for (key, value) in labels {
            let Values { nodes, by_node } = self.0.entry(key.clone()).or_default();
            let entry = nodes.entry(value.as_str().into());
            by_node.resize(by_node.len().max(node + 1), None);
            by_node[node] = Some(entry.key().clone());
            entry.or_default().insert(node);
        }
    }

    pub fn remove(&mut self, node: NodeId, labels: &Labels) {
        for (key, value) in labels {
            let Some(Values { nodes, by_node }) = self.0.get_mut(key) else { continue };
            by_node[node] = None;
            if nodes.get_mut(&**value).is_some_and(|all| all.remove(&node) && all.is_empty()) {
                nodes.remove(&**value);
            }
            if nodes.is_empty() {
                self.0.remove(key);
            }
        }
    }

    pub fn nodes(&self, key: &str, value: &str) -> &BTreeSet<NodeId> {
        static NONE: BTreeSet<NodeId> = BTreeSet::new();
        self.0.get(key).and_then(|values| values.nodes.get(value)).unwrap_or(&NONE)
    }

    /// The value of a label on each node, by node id. The slice may end before the last node.
    pub fn values(&self, key: &str) -> &[Option<Arc<str>>] {
        self.0.get(key).map_or(&[], |values| &values.by_node)
    }
}

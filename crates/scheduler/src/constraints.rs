//! What keeps a pod off a node that has capacity for it. The names are those of Kubernetes.

use std::collections::BTreeSet;

use remuster_core::model::manifest::Labels;
use serde::{Deserialize, Serialize};

/// Stands for a node's name in a [`Requirement`].
pub const NODE_NAME: &str = "metadata.name";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Constraints {
    /// The node affinities, all of which must hold.
    pub affinities: Vec<Affinity>,
    pub tolerations: Vec<Toleration>,
    pub anti_affinity: AntiAffinity,
}

/// A node affinity. It holds if any of its terms does, and a term holds if all its requirements do.
pub type Affinity = Vec<Vec<Requirement>>;

/// A pod that has a tag never shares a node with a pod that avoids that tag. A host port is a tag that its
/// own pod also avoids.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct AntiAffinity {
    pub tags: BTreeSet<String>,
    pub avoids: BTreeSet<String>,
}

impl AntiAffinity {
    pub fn clashes_with(&self, other: &AntiAffinity) -> bool {
        !(self.tags.is_disjoint(&other.avoids) && self.avoids.is_disjoint(&other.tags))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Requirement {
    pub key: String,
    pub operator: String,
    #[serde(default)]
    pub values: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: String,
    pub operator: String,
    pub value: String,
    pub effect: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

impl Requirement {
    pub fn holds_for(&self, value: Option<&str>) -> bool {
        let listed = || value.is_some_and(|value| self.values.iter().any(|own| own == value));
        let numbers = || value?.parse::<i64>().ok().zip(self.values.first()?.parse::<i64>().ok());
        match &*self.operator {
            "In" => listed(),
            "NotIn" => !listed(),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
            "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
            _ => false,
        }
    }
}

impl Toleration {
    fn tolerates(&self, taint: &Taint) -> bool {
        let value = match &*self.operator {
            "Exists" => true,
            "" | "Equal" => self.value == taint.value,
            _ => false,
        };
        value
            && (self.key.is_empty() || self.key == taint.key)
            && (self.effect.is_empty() || self.effect == taint.effect)
    }
}

impl Constraints {
    pub fn allows(&self, node: &str, labels: &Labels) -> bool {
        let holds = |requirement: &Requirement| match &*requirement.key {
            NODE_NAME => requirement.holds_for(Some(node)),
            key => requirement.holds_for(labels.get(key).map(String::as_str)),
        };
        // An empty term matches no node.
        let term_holds = |term: &Vec<Requirement>| !term.is_empty() && term.iter().all(holds);
        self.affinities.iter().all(|terms| terms.iter().any(term_holds))
    }

    /// The first of `taints` that keeps the pod off the node.
    pub fn barred_by<'a>(&self, taints: &'a [Taint]) -> Option<&'a Taint> {
        let mut hard = taints.iter().filter(|taint| taint.effect != "PreferNoSchedule");
        hard.find(|taint| !self.tolerations.iter().any(|own| own.tolerates(taint)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requirements_hold_as_in_kubernetes() {
        let cases = [
            ("In", Some("8"), true),
            ("In", None, false),
            ("NotIn", Some("8"), false),
            ("NotIn", None, true),
            ("Exists", Some(""), true),
            ("DoesNotExist", Some(""), false),
            ("Gt", Some("10"), true),
            ("Gt", Some("8"), false),
            ("Lt", Some("many"), false),
            ("Resembles", Some("8"), false),
        ];
        for (operator, value, holds) in cases {
            let values = vec!["8".into()];
            let requirement = Requirement { key: "k".into(), operator: operator.into(), values };
            assert_eq!(requirement.holds_for(value), holds, "{operator} {value:?}");
        }
    }

    #[test]
    fn tolerations_match_by_key_value_and_effect() {
        let taint = Taint { key: "gpu".into(), value: "a".into(), effect: "NoSchedule".into() };
        let cases = [
            (["gpu", "", "a", ""], true),
            (["gpu", "Equal", "b", ""], false),
            (["gpu", "Exists", "", "NoSchedule"], true),
            (["gpu", "Exists", "", "NoExecute"], false),
            (["", "Exists", "", ""], true),
            (["other", "Exists", "", ""], false),
        ];
        for (fields, tolerates) in cases {
            let [key, operator, value, effect] = fields.map(String::from);
            let toleration = Toleration { key, operator, value, effect };
            assert_eq!(toleration.tolerates(&taint), tolerates, "{fields:?}");
        }
    }
}

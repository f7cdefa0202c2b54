//! The agents that are connected, and what is sent to them besides the core's orders.

use std::collections::{BTreeMap, BTreeSet};

use remuster_core::Job;
use remuster_core::node::{NodeId, NodeStatus, Profile};
use remuster_protocol::{Message, v1};

use crate::service::{LinkId, Orders};

struct Link {
    id: LinkId,
    orders: Orders,
    profile: Profile,
    /// An agent that has run ranks has learned their imports by itself.
    has_run: bool,
}

#[derive(Default)]
pub struct Links {
    links: BTreeMap<NodeId, Link>,
    imports: Vec<u8>,
}

impl Links {
    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub fn attach(&mut self, id: LinkId, status: &NodeStatus, orders: Orders) {
        let link = Link { id, orders, profile: status.profile.clone(), has_run: false };
        self.links.insert(status.profile.id(), link);
        if status.job.is_empty() && !self.imports.is_empty() {
            self.send(&status.profile.id(), Message::Preload(self.imports.clone()));
        }
    }

    /// Returns false for a connection that a newer one has replaced.
    pub fn observe(&mut self, id: LinkId, status: &NodeStatus) -> bool {
        let link = self.links.get_mut(&status.profile.id()).filter(|link| link.id == id);
        link.map(|link| link.has_run = !status.job.is_empty()).is_some()
    }

    pub fn detach(&mut self, node: &NodeId, id: LinkId) {
        if self.links.get(node).is_some_and(|link| link.id == id) {
            self.links.remove(node);
        }
    }

    pub fn send(&mut self, node: &NodeId, message: Message) {
        if self
            .links
            .get(node)
            .is_some_and(|link| link.orders.try_send(Ok(message.into())).is_err())
        {
            self.links.remove(node);
        }
    }

    pub fn share_imports(&mut self, imports: Vec<u8>) {
        let spares: Vec<NodeId> = self
            .links
            .iter()
            .filter(|(_, link)| !link.has_run)
            .map(|(node, _)| node.clone())
            .collect();
        spares.iter().for_each(|node| self.send(node, Message::Preload(imports.clone())));
        self.imports = imports;
    }

    /// Shows `text` once on the console of each launcher, and logs it once.
    pub fn announce(&self, text: &str) {
        let mut told = BTreeSet::new();
        // Nodes that have only just joined have nowhere to log yet.
        let (veterans, others): (Vec<&Link>, Vec<&Link>) =
            self.links.values().partition(|link| link.has_run);
        for link in veterans.into_iter().chain(others) {
            let keep = told.is_empty();
            // A notice is not worth the room that an order needs.
            if link.orders.capacity() > link.orders.max_capacity() / 2
                && told.insert(&link.profile.launcher)
            {
                let _ = link.orders.try_send(Ok(Message::Notice(v1::Notice {
                    text: text.to_owned(),
                    keep,
                })
                .into()));
            }
        }
    }

    pub fn inject(&mut self, job: &Job, injection: v1::Injection) -> Result<(), String> {
        let node = match (&injection.node, injection.rank) {
            (Some(name), _) => {
                let mut named = self.links.iter().filter(|(_, link)| link.profile.name == *name);
                let names = || {
                    self.links
                        .values()
                        .take(8)
                        .map(|link| &*link.profile.name)
                        .collect::<Vec<_>>()
                        .join(", ")
                };
                let (node, link) = named
                    .next()
                    .ok_or_else(|| format!("it has no node `{name}`; it has {}", names()))?;
                if let Some(device) = injection
                    .device
                    .as_ref()
                    .filter(|device| !link.profile.devices.contains(device))
                {
                    return Err(format!(
                        "{name} has no device `{device}`; it has {}",
                        link.profile.devices.join(", ")
                    ));
                }
                node.clone()
            }
            (None, rank) => {
                let running = rank
                    .and_then(|rank| job.node_of(rank))
                    .filter(|node| self.links.contains_key(node));
                running.ok_or_else(|| format!("it is not running a rank {}", rank.unwrap_or(0)))?
            }
        };
        self.send(&node, Message::Inject(injection));
        Ok(())
    }
}

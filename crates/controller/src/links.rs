//! The agents that are connected, and what is sent to them besides the core's orders.

use std::collections::{BTreeMap, BTreeSet};

use remuster_core::Signal;
use remuster_core::model::node::{NodeId, NodeStatus, Profile};
use remuster_core::work::gang::Gang;
use remuster_protocol::{Message, v1};

use crate::service::{LinkId, Orders};

struct Link {
    id: LinkId,
    orders: Orders,
    profile: Profile,
    incarnation: u64,
    /// An agent that has run ranks has learned their imports by itself.
    has_run: bool,
}

#[derive(Default)]
pub struct Links {
    links: BTreeMap<NodeId, Link>,
    imports: Vec<u8>,
    succession: Option<v1::Succession>,
    /// The node at which the others gather if they lose this controller and share no home.
    deputy: Option<(NodeId, String)>,
    /// Whether a node has connected since a deputy was last looked for, which takes a pass over all of them.
    has_newcomers: bool,
}

impl Links {
    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub fn attach(&mut self, id: LinkId, status: &NodeStatus, orders: Orders) {
        let link = Link {
            id,
            orders,
            profile: status.profile.clone(),
            incarnation: status.incarnation,
            has_run: false,
        };
        self.links.insert(status.profile.id(), link);
        self.has_newcomers = true;
        if let Some(succession) = self.succession.clone() {
            self.send(&status.profile.id(), Message::Succession(succession));
        }
        if status.job.is_empty() && !self.imports.is_empty() {
            self.send(&status.profile.id(), Message::Preload(self.imports.clone()));
        }
    }

    /// Returns false for a connection that a newer one has replaced.
    pub fn observe(&mut self, id: LinkId, status: &NodeStatus) -> bool {
        let link = self.links.get_mut(&status.profile.id()).filter(|link| link.id == id);
        link.map(|link| link.has_run = !status.job.is_empty()).is_some()
    }

    /// Whether the agent that is connected for `node` is this incarnation.
    pub fn leads_to(&self, node: &NodeId, incarnation: u64) -> bool {
        self.links.get(node).is_some_and(|link| link.incarnation == incarnation)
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

    /// Tells a launcher's agents to save and leave, as if the launcher had been sent SIGTERM.
    pub fn give_notice(&mut self, launcher: &str) {
        let own = self.links.iter().filter(|(_, link)| link.profile.launcher == launcher);
        let notice =
            v1::Injection { fault: v1::injection::Fault::Preempt.into(), ..<_>::default() };
        for node in own.map(|(node, _)| node.clone()).collect::<Vec<_>>() {
            self.send(&node, Message::Inject(notice.clone()));
        }
    }

    pub fn forward(&mut self, signal: Signal) {
        self.send_to_all(&Message::Forward(signal));
    }

    fn send_to_all(&mut self, message: &Message) {
        for node in self.links.keys().cloned().collect::<Vec<_>>() {
            self.send(&node, message.clone());
        }
    }

    /// Tells the agents what they need to know if they lose this controller, when that has changed.
    pub fn offer_succession(&mut self, gang: &Gang) {
        let is_fit = |profile: &&Profile| {
            profile.address != profile.controller_address
                && !profile.controller_address.is_empty()
                && gang.has_node(&profile.id())
        };
        let is_lost = self.deputy.take_if(|(node, _)| !gang.has_node(node)).is_some();
        if (std::mem::take(&mut self.has_newcomers) || is_lost) && self.deputy.is_none() {
            let profile = self.links.values().map(|link| &link.profile).find(is_fit);
            self.deputy = profile.map(|profile| (profile.id(), profile.address.clone()));
        }
        let succession = v1::Succession {
            job: gang.spec().uid.to_string(),
            deputy: self.deputy.as_ref().map(|(_, address)| address.clone()).unwrap_or_default(),
            needs_witness: gang.node_count() > 2 || gang.spec().nodes.min < 2,
        };
        if self.succession.replace(succession.clone()).as_ref() != Some(&succession) {
            self.send_to_all(&Message::Succession(succession));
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
            // A notice is dropped rather than take the space in the channel that an order may need.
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

    pub fn inject(&mut self, job: &Gang, injection: v1::Injection) -> Result<(), String> {
        let nodes = match (&injection.node, injection.rank) {
            (Some(name), _) => self.on_machine(name, &injection)?,
            (None, rank) => {
                let running = rank
                    .and_then(|rank| job.node_of(rank))
                    .filter(|node| self.links.contains_key(node));
                vec![
                    running
                        .ok_or_else(|| format!("it is not running a rank {}", rank.unwrap_or(0)))?,
                ]
            }
        };
        nodes.iter().for_each(|node| self.send(node, Message::Inject(injection.clone())));
        Ok(())
    }

    /// The agents that a fault of this machine would hit. Each pod of a job there has its own.
    fn on_machine(&self, name: &str, injection: &v1::Injection) -> Result<Vec<NodeId>, String> {
        let profiles = || self.links.values().map(|link| &link.profile);
        let named: Vec<&Profile> = profiles().filter(|profile| profile.name == name).collect();
        if named.is_empty() {
            let names: BTreeSet<&str> = profiles().map(|profile| &*profile.name).collect();
            let names: Vec<&str> = names.into_iter().take(8).collect();
            return Err(format!("it has no node `{name}`; it has {}", names.join(", ")));
        }
        if injection.fault() != v1::injection::Fault::Device {
            return Ok(named.into_iter().map(Profile::id).collect());
        }
        let device = injection.device.as_ref();
        let holder = named.iter().find(|p| device.is_none_or(|device| p.devices.contains(device)));
        holder.map(|holder| vec![holder.id()]).ok_or_else(|| {
            let devices: Vec<&str> =
                named.iter().flat_map(|p| &p.devices).map(String::as_str).collect();
            format!(
                "{name} has no device `{}`; it has {}",
                device.map_or("", |d| d),
                devices.join(", ")
            )
        })
    }
}

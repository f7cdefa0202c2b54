//! Stands between one gang and its agents: their events go in, and its orders come out.

use std::time::Instant;

use remuster_core::model::node::Order;
use remuster_core::model::time::millis;
use remuster_core::work::gang::Gang;
use remuster_core::{Effect, WorkContext};
use remuster_protocol::Message;

use crate::Outcome;
use crate::links::Links;
use crate::questions::OpenQuestions;
use crate::service::Event;

#[derive(Default)]
pub struct AgentLinks {
    pub links: Links,
    pub questions: OpenQuestions,
    /// A lease is renewed only from this time, if another node may take over the controller.
    pub renews_from: Option<Instant>,
    refusal_shown: bool,
}

impl AgentLinks {
    pub fn handle(&mut self, gang: &mut Gang, cx: &mut WorkContext<'_>, event: Event) {
        match event {
            Event::Status { link, status, renewal, orders } => {
                let (node, first) = (status.profile.id(), orders.is_some());
                // If the gang is over for this agent, dropping `orders` disconnects it, and it tries again.
                if let Some(orders) = orders.filter(|_| !gang.is_over_for(&status)) {
                    self.links.attach(link, &status, orders);
                    self.links.send(&node, Message::Lease(gang.spec().nodes.lease));
                }
                if !self.links.observe(link, &status) {
                    return;
                }
                if first {
                    gang.handle_connected(cx, *status)
                } else {
                    gang.handle_status(cx, *status)
                }
                if let Some(stamp) = renewal.filter(|_| gang.has_node(&node)) {
                    let lag = self.renews_from.map_or(0, |at| millis(at.elapsed()));
                    self.links.send(&node, Message::Renewal(stamp.saturating_sub(lag)));
                }
            }
            Event::Imports(imports) => self.links.share_imports(imports),
            Event::Router(..) => {}
            Event::Detached { node, link } => self.links.detach(&node, link),
            Event::Dead { node, incarnation } => gang.handle_dead(cx, &node, incarnation),
            Event::Refused(address) => {
                if !std::mem::replace(&mut self.refusal_shown, true) {
                    self.links.announce(&format!("refused {address}, which has another secret; set the same REMUSTER_SECRET on every node"));
                }
            }
            Event::Inject(injection, reply) => drop(reply.send(self.links.inject(gang, injection))),
        }
    }

    /// Sends orders and notices, whose records must have been stored. `outcome` says how the job has ended.
    pub fn deliver(
        &mut self,
        actions: impl IntoIterator<Item = Effect>,
        outcome: impl Fn() -> Outcome,
    ) {
        let mut json = None;
        for action in actions {
            match action {
                Effect::Order { node, incarnation, .. }
                    if !self.links.leads_to(&node, incarnation) => {}
                Effect::Order { node, order: Order::Finish, .. } => {
                    let json = json.get_or_insert_with(|| {
                        serde_json::to_string(&outcome()).unwrap_or_default()
                    });
                    self.links.send(&node, Message::Outcome(json.clone()));
                }
                Effect::Order { node, order, .. } => self.links.send(&node, Message::Order(order)),
                Effect::Notice(text) => self.links.announce(&text),
                _ => {}
            }
        }
    }
}

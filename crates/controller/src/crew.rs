//! Stands between one gang and its agents: their events go in, and its orders come out.

use remuster_core::node::Order;
use remuster_core::{Context, Effect, Job};
use remuster_protocol::Message;

use crate::Outcome;
use crate::links::Links;
use crate::service::Event;

#[derive(Default)]
pub struct Crew {
    pub links: Links,
    refusal_shown: bool,
}

impl Crew {
    pub fn handle(&mut self, job: &mut Job, cx: &mut Context<'_>, event: Event) {
        match event {
            Event::Status { link, status, renewal, orders } => {
                let (node, first) = (status.profile.id(), orders.is_some());
                // With its orders dropped, it is cut off and tries again.
                if let Some(orders) = orders.filter(|_| !job.is_over_for(&status)) {
                    self.links.attach(link, &status, orders);
                    self.links.send(&node, Message::Lease(job.lease()));
                }
                if !self.links.observe(link, &status) {
                    return;
                }
                if first {
                    job.handle_connected(cx, *status)
                } else {
                    job.handle_status(cx, *status)
                }
                if let Some(stamp) = renewal.filter(|_| job.has_node(&node)) {
                    self.links.send(&node, Message::Renewal(stamp));
                }
            }
            Event::Imports(imports) => self.links.share_imports(imports),
            Event::Router(..) => {}
            Event::Detached { node, link } => self.links.detach(&node, link),
            Event::Dead { node, incarnation } => job.handle_dead(cx, &node, incarnation),
            Event::Refused(address) => {
                if !std::mem::replace(&mut self.refusal_shown, true) {
                    self.links.announce(&format!("refused {address}, which has another secret; set the same REMUSTER_SECRET on every node"));
                }
            }
            Event::Inject(injection, reply) => drop(reply.send(self.links.inject(job, injection))),
        }
    }

    /// Sends orders and notices, whose records must have been stored.
    pub fn deliver(&mut self, job: &Job, actions: impl IntoIterator<Item = Effect>) {
        let mut outcome = None;
        for action in actions {
            match action {
                Effect::Order { node, order: Order::Finish } => {
                    let json = outcome.get_or_insert_with(|| {
                        serde_json::to_string(&Outcome::of(job)).unwrap_or_default()
                    });
                    self.links.send(&node, Message::Outcome(json.clone()));
                }
                Effect::Order { node, order } => self.links.send(&node, Message::Order(order)),
                Effect::Notice(text) => self.links.announce(&text),
                _ => {}
            }
        }
    }
}

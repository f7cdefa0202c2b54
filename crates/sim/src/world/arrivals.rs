//! What reaches a gang from its agents. A launched job's controller takes in all that has arrived
//! before it decides, and a server decides after each event.

use remuster_core::Time;
use remuster_core::model::node::{NodeId, NodeStatus, Order};

use super::controller::Machine;
use super::{Input, World};

pub enum Arrival {
    Status { launcher: u32, link: u64, status: Box<NodeStatus>, sent_at: Time, is_first: bool },
    Death { node: NodeId, incarnation: u64 },
}

impl World {
    /// Returns whether this is the first status on its connection, or `None` if it is rejected.
    pub(super) fn attach(
        &mut self,
        job: usize,
        launcher: u32,
        link: u64,
        status: &NodeStatus,
    ) -> Option<bool> {
        let machine = self.controller.as_ref()?.machine(job)?;
        let launchers = &mut self.workloads[job].launchers;
        match machine.submitted().map(|job| job.node_of_launcher(&status.profile.launcher)) {
            Some(None) => {
                let order = Order::Dismiss { reason: "its pod is gone".into(), rejoin: false };
                launchers.take_order(&mut self.env, launcher, link, order);
                None
            }
            Some(Some(node)) if node != status.profile.name => None,
            _ => launchers.attach(launcher, link),
        }
    }

    pub(super) fn arrive(&mut self, job: usize, arrival: Option<Arrival>) -> Result<(), String> {
        self.arrivals.get_or_insert((job, Vec::new())).1.extend(arrival);
        let may_wait = matches!(self.machine(job), Some(Machine::Launched(_)));
        if may_wait && self.env.one_in(2) { Ok(()) } else { self.take_arrivals() }
    }

    pub(super) fn take_arrivals(&mut self) -> Result<(), String> {
        let Some((job, arrivals)) = self.arrivals.take() else { return Ok(()) };
        let Some(last) = arrivals.last() else { return Ok(()) };
        let input = match last {
            Arrival::Status { is_first: true, .. } => Input::Connected,
            Arrival::Status { .. } => Input::Status,
            Arrival::Death { .. } => Input::AgentDied,
        };
        let mut renewals = Vec::new();
        self.feed_gang(input, job, |gang, cx| {
            gang.handle_together(cx, |gang, cx| {
                for arrival in arrivals {
                    match arrival {
                        Arrival::Death { node, incarnation } => {
                            gang.handle_dead(cx, &node, incarnation)
                        }
                        Arrival::Status { launcher, link, status, sent_at, is_first } => {
                            let node = status.profile.id();
                            match is_first {
                                true => gang.handle_connected(cx, *status),
                                false => gang.handle_status(cx, *status),
                            }
                            renewals
                                .extend(gang.has_node(&node).then_some((launcher, link, sent_at)));
                        }
                    }
                }
            })
        })?;
        // A controller that has crashed in this turn has renewed nothing.
        for (launcher, link, sent_at) in renewals.into_iter().filter(|_| self.controller.is_some())
        {
            self.workloads[job].launchers.renew_lease(launcher, link, sent_at);
        }
        Ok(())
    }
}

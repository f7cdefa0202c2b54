use remuster_core::Signal;
use remuster_core::node::{Epoch, Launch, Order};

use crate::port;
use crate::v1::{self, order::Kind};

impl From<Order> for v1::Order {
    fn from(order: Order) -> v1::Order {
        let kind = match order {
            Order::Launch(launch) => Kind::Launch(v1::Launch {
                epoch: launch.epoch.0,
                attempt: launch.attempt,
                attempt_last: launch.attempt_last,
                node_rank: launch.node_rank,
                nodes: launch.nodes,
                store_port: launch.store_port.into(),
            }),
            Order::Probe { epoch, id, stacks } => {
                Kind::Probe(v1::Probe { epoch: epoch.0, id, stacks })
            }
            Order::Stop { epoch, signal, hung } => {
                Kind::Stop(v1::Stop { epoch: epoch.0, signal: signal.0, hung })
            }
            Order::Notice(text) => Kind::Notice(text),
            Order::Finish => Kind::Finish(v1::Empty {}),
        };
        v1::Order { kind: Some(kind) }
    }
}

impl v1::Order {
    /// `None` for an order that only a later version knows.
    pub fn into_core(self) -> Option<Order> {
        Some(match self.kind? {
            Kind::Launch(launch) => Order::Launch(Launch {
                epoch: Epoch(launch.epoch),
                attempt: launch.attempt,
                attempt_last: launch.attempt_last,
                node_rank: launch.node_rank,
                nodes: launch.nodes,
                store_port: port(launch.store_port),
            }),
            Kind::Probe(probe) => {
                Order::Probe { epoch: Epoch(probe.epoch), id: probe.id, stacks: probe.stacks }
            }
            Kind::Stop(stop) => Order::Stop {
                epoch: Epoch(stop.epoch),
                signal: Signal(stop.signal),
                hung: stop.hung,
            },
            Kind::Notice(text) => Order::Notice(text),
            Kind::Finish(_) => Order::Finish,
        })
    }
}

#[test]
fn orders_survive_the_wire() {
    let epoch = Epoch(7);
    let orders = [
        Order::Launch(Launch {
            epoch,
            attempt: 1,
            attempt_last: 2,
            node_rank: 3,
            nodes: 4,
            store_port: 5,
        }),
        Order::Probe { epoch, id: 9, stacks: true },
        Order::Stop { epoch, signal: Signal::INT, hung: vec![2] },
        Order::Notice("text".into()),
        Order::Finish,
    ];
    for order in orders {
        assert_eq!(v1::Order::from(order.clone()).into_core(), Some(order));
    }
}

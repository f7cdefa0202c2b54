use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::node::{Generation, Launch, Order};
use remuster_core::model::time::millis;

use crate::port;
use crate::v1::{self, order::Kind};

/// What a controller sends to an agent: the core's orders, and messages that do not come from the core.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a message is sent as soon as it is made")]
pub enum Message {
    Order(Order),
    /// [`Order::Finish`], with how the job ended as JSON.
    Outcome(String),
    Notice(v1::Notice),
    Inject(v1::Injection),
    Preload(Vec<u8>),
    Renewal(u64),
    Lease(Duration),
    Forward(Signal),
    Succession(v1::Succession),
}

impl From<Message> for v1::Order {
    fn from(message: Message) -> v1::Order {
        let kind = match message {
            Message::Order(Order::Launch(launch)) => Kind::Launch(launch.into()),
            Message::Order(Order::Prepare(launch)) => Kind::Prepare(launch.into()),
            Message::Order(Order::Wrap(launch)) => Kind::Wrap(launch.into()),
            Message::Order(Order::Return) => Kind::ReturnToWrapper(v1::Empty {}),
            Message::Order(Order::Work(work)) => Kind::Work(work.into()),
            Message::Order(Order::Test(test)) => Kind::Test(test.into()),
            Message::Order(Order::Direct { generation, number, direction }) => {
                Kind::Direct(v1::Direct {
                    generation: generation.0,
                    number,
                    direction: Some(direction.into()),
                })
            }
            Message::Order(Order::Probe { generation, id, stacks, workers }) => {
                Kind::Probe(v1::Probe { generation: generation.0, id, stacks, workers })
            }
            Message::Order(Order::Stop { generation, signal, hung, check }) => {
                Kind::Stop(v1::Stop { generation: generation.0, signal: signal.0, hung, check })
            }
            Message::Order(Order::Dismiss { reason, rejoin }) => {
                Kind::Dismiss(v1::Dismiss { reason, rejoin })
            }
            Message::Order(Order::Finish) => Kind::Finish(String::new()),
            Message::Outcome(json) => Kind::Finish(json),
            Message::Notice(notice) => Kind::Notice(notice),
            Message::Inject(injection) => Kind::Inject(injection),
            Message::Preload(imports) => Kind::Preload(imports),
            Message::Renewal(stamp) => Kind::Renewal(stamp),
            Message::Forward(signal) => Kind::Forward(signal.0),
            Message::Succession(succession) => Kind::Succession(succession),
            Message::Lease(lease) => Kind::Lease(millis(lease)),
        };
        v1::Order { kind: Some(kind) }
    }
}

impl v1::Order {
    /// Decodes the order. Returns `None` for one that only a later version knows.
    pub fn into_message(self) -> Option<Message> {
        Some(match self.kind? {
            Kind::Launch(launch) => Message::Order(Order::Launch(launch.into())),
            Kind::Prepare(launch) => Message::Order(Order::Prepare(launch.into())),
            Kind::Wrap(launch) => Message::Order(Order::Wrap(launch.into())),
            Kind::ReturnToWrapper(_) => Message::Order(Order::Return),
            Kind::Work(work) => Message::Order(Order::Work(work.into())),
            Kind::Test(test) => Message::Order(Order::Test(test.into())),
            Kind::Direct(v1::Direct { generation, number, direction }) => {
                let (generation, direction) = (Generation(generation), direction?.into());
                Message::Order(Order::Direct { generation, number, direction })
            }
            Kind::Probe(v1::Probe { generation, id, stacks, workers }) => {
                Message::Order(Order::Probe {
                    generation: Generation(generation),
                    id,
                    stacks,
                    workers,
                })
            }
            Kind::Stop(v1::Stop { generation, signal, hung, check }) => {
                Message::Order(Order::Stop {
                    generation: Generation(generation),
                    signal: Signal(signal),
                    hung,
                    check,
                })
            }
            Kind::Dismiss(v1::Dismiss { reason, rejoin }) => {
                Message::Order(Order::Dismiss { reason, rejoin })
            }
            Kind::Finish(json) => Message::Outcome(json),
            Kind::Notice(notice) => Message::Notice(notice),
            Kind::Inject(injection) => Message::Inject(injection),
            Kind::Preload(imports) => Message::Preload(imports),
            Kind::Renewal(stamp) => Message::Renewal(stamp),
            Kind::Forward(signal) => Message::Forward(Signal(signal)),
            Kind::Succession(succession) => Message::Succession(succession),
            Kind::Lease(ms) => Message::Lease(Duration::from_millis(ms)),
        })
    }
}

impl From<Launch> for v1::Launch {
    fn from(launch: Launch) -> v1::Launch {
        v1::Launch {
            generation: launch.generation.0,
            attempt: launch.attempt,
            restarts: launch.restarts,
            restarts_max: launch.restarts_max,
            job: launch.job.into(),
            node_rank: launch.node_rank,
            nodes: launch.nodes,
            first_rank: launch.first_rank,
            world_size: launch.world_size,
            store_host: launch.store_host,
            store_port: launch.store_port.into(),
            address: launch.address,
            bad_devices: launch.bad_devices,
            briefing: Some(launch.briefing.into()),
            arguments: launch.arguments,
            checkpoint: launch.checkpoint.map(Into::into),
            cold: launch.cold,
        }
    }
}

impl From<v1::Launch> for Launch {
    fn from(wire: v1::Launch) -> Launch {
        Launch {
            generation: Generation(wire.generation),
            attempt: wire.attempt,
            restarts: wire.restarts,
            restarts_max: wire.restarts_max,
            job: wire.job.into(),
            node_rank: wire.node_rank,
            nodes: wire.nodes,
            first_rank: wire.first_rank,
            world_size: wire.world_size,
            store_host: wire.store_host,
            store_port: port(wire.store_port),
            address: wire.address,
            bad_devices: wire.bad_devices,
            briefing: wire.briefing.unwrap_or_default().into(),
            arguments: wire.arguments,
            checkpoint: wire.checkpoint.map(Into::into),
            cold: wire.cold,
        }
    }
}

#[test]
fn orders_survive_the_wire() {
    use remuster_core::model::pair_test::PairTest;
    use remuster_core::model::snapshot::{Instructions, PartSource, Schedule, SnapshotId};
    use remuster_core::model::training::{Briefing, Direction, Endpoint, Source};

    let generation = Generation(7);
    let keeper = Endpoint { host: "k".into(), port: 10 };
    let sources =
        vec![Source { keeper: keeper.clone(), generation: Generation(11), ranks: 12..13 }];
    let direct = |direction| Order::Direct { generation, number: 14, direction };
    let launch = Launch {
        generation,
        attempt: 1,
        restarts: 15,
        restarts_max: 2,
        job: "j".into(),
        node_rank: 3,
        nodes: 4,
        first_rank: 5,
        world_size: 6,
        store_host: "h".into(),
        store_port: 8,
        address: "a".into(),
        bad_devices: vec!["d".into()],
        arguments: vec!["--resume".into()],
        checkpoint: Some(Default::default()),
        cold: true,
        briefing: Briefing {
            live: true,
            key: "key".into(),
            checkpointed: Some(16),
            keeper: keeper.clone(),
            sources: sources.clone(),
            snapshots: Instructions {
                schedule: Schedule::Every(17),
                coordinator: Some(keeper.clone()),
                replica_holder: None,
                kept: vec![SnapshotId { call: 18, step: 19, ..SnapshotId::default() }],
                restores: true,
                source: Some(PartSource { holder: keeper.clone(), ranks: 20..21 }),
                only_saves: true,
            },
        },
    };
    let orders = [
        Order::Launch(launch.clone()),
        Order::Prepare(launch),
        direct(Direction::Pause { at: Some(17), fallback_keeper: Some(keeper) }),
        direct(Direction::Proceed),
        direct(Direction::Halt { to_kill: vec![18], hung: vec![19], check: true }),
        direct(Direction::Dump { writer: Some(20), sources }),
        direct(Direction::Release),
        Order::Probe { generation, id: 9, stacks: true, workers: true },
        Order::Test(PairTest { id: 22, first_rank: 23, world_size: 24, ..PairTest::default() }),
        Order::Stop { generation, signal: Signal::INT, hung: vec![2], check: true },
        Order::Dismiss { reason: "why".into(), rejoin: true },
    ];
    for message in orders.map(Message::Order) {
        assert_eq!(v1::Order::from(message.clone()).into_message(), Some(message));
    }
}

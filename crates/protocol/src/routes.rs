//! What a router and its controller say to each other.

use std::time::Duration;

use remuster_core::model::id::PodSerial;
use remuster_core::model::node::End;
use remuster_core::model::service::{
    Blame, Death, RouterStatus, Routes, Sighting, StageRoutes, Target, Traffic,
};
use remuster_core::model::time::millis;
use remuster_core::{Signal, Time};

use crate::v1::{self, router_status, routes};

const SIGHTINGS: [(Sighting, router_status::Sighting); 9] = [
    (Sighting::Starting, router_status::Sighting::Starting),
    (Sighting::Ready, router_status::Sighting::Ready),
    (Sighting::Draining, router_status::Sighting::Draining),
    (Sighting::Closed, router_status::Sighting::Closed),
    (Sighting::Frozen, router_status::Sighting::Frozen),
    (Sighting::Stuck, router_status::Sighting::Stuck),
    (Sighting::Unreachable, router_status::Sighting::Unreachable),
    (Sighting::Unready, router_status::Sighting::Unready),
    (Sighting::Failing, router_status::Sighting::Failing),
];
const BLAMES: [(Blame, routes::Blame); 3] = [
    (Blame::Unknown, routes::Blame::Unknown),
    (Blame::Outside, routes::Blame::Outside),
    (Blame::Own, routes::Blame::Own),
];

fn to_wire<A: PartialEq, B: Copy + Into<i32>>(table: &[(A, B)], value: A) -> i32 {
    table.iter().find(|(own, _)| *own == value).map_or(0, |&(_, wire)| wire.into())
}

/// Decodes an enum. A value from a later version maps to the table's first entry.
fn from_wire<A: Copy, B: Copy + Into<i32>>(table: &[(A, B)], number: i32) -> A {
    table.iter().find(|&&(_, wire)| wire.into() == number).unwrap_or(&table[0]).0
}

impl From<RouterStatus> for v1::RouterStatus {
    fn from(status: RouterStatus) -> v1::RouterStatus {
        let Traffic { answered, refused, failed, replayed, continued, cut, waiting } =
            status.traffic;
        let instances = status.instances.into_iter().map(|(serial, sighting)| {
            router_status::Instance { serial: serial.0, sighting: to_wire(&SIGHTINGS, sighting) }
        });
        let last_death = status.last_death.map(|Death { at, end, frozen, down }| {
            let signal = if let End::Signal(signal) = end { Some(signal.0) } else { None };
            router_status::Death { at: at.0, signal, code: end.code(), frozen, down: millis(down) }
        });
        let (serial, instances) = (status.serial, instances.collect());
        v1::RouterStatus {
            serial: serial.0,
            instances,
            busy: status.busy.iter().map(|serial| serial.0).collect(),
            last_death,
            answered,
            refused,
            failed,
            continued,
            replayed,
            cut,
            waiting,
        }
    }
}

impl From<v1::RouterStatus> for RouterStatus {
    fn from(status: v1::RouterStatus) -> RouterStatus {
        let v1::RouterStatus {
            serial,
            answered,
            refused,
            failed,
            replayed,
            continued,
            cut,
            waiting,
            ..
        } = status;
        let instances = status.instances.iter();
        RouterStatus {
            serial: PodSerial(serial),
            instances: instances
                .map(|i| (PodSerial(i.serial), from_wire(&SIGHTINGS, i.sighting)))
                .collect(),
            busy: status.busy.iter().copied().map(PodSerial).collect(),
            last_death: status.last_death.map(|death| Death {
                at: Time(death.at),
                end: death.signal.map_or(End::Code(death.code), |own| End::Signal(Signal(own))),
                frozen: death.frozen,
                down: Duration::from_millis(death.down),
            }),
            traffic: Traffic { answered, refused, failed, replayed, continued, cut, waiting },
        }
    }
}

impl From<Routes> for v1::Routes {
    fn from(Routes { stages, failure, barred, failed, service, previous }: Routes) -> v1::Routes {
        let target = |Target { serial, name, address, proven, is_unready, is_outdated }| {
            routes::Target { serial: serial.0, name, address, proven, is_unready, is_outdated }
        };
        let stage = |StageRoutes { replicas, placed, least, instances }| routes::Stage {
            replicas,
            placed,
            least,
            instances: instances.into_iter().map(target).collect(),
        };
        let fall =
            |(PodSerial(serial), blame)| routes::Failed { serial, blame: to_wire(&BLAMES, blame) };
        let stages = stages.into_iter().map(stage).collect();
        let [service, previous] = [service, previous].map(|own| serde_json::to_string(&own?).ok());
        v1::Routes {
            stages,
            failure,
            barred,
            failed: failed.into_iter().map(fall).collect(),
            service,
            previous,
        }
    }
}

impl From<v1::Routes> for Routes {
    fn from(
        v1::Routes { stages, failure, barred, failed, service, previous }: v1::Routes,
    ) -> Routes {
        let target = |routes::Target { serial, name, address, proven, is_unready, is_outdated }| {
            Target { serial: PodSerial(serial), name, address, proven, is_unready, is_outdated }
        };
        let stage = |routes::Stage { replicas, placed, least, instances }| StageRoutes {
            replicas,
            placed,
            least,
            instances: instances.into_iter().map(target).collect(),
        };
        let fall =
            |routes::Failed { serial, blame }| (PodSerial(serial), from_wire(&BLAMES, blame));
        let stages = stages.into_iter().map(stage).collect();
        let [service, previous] = [service, previous].map(|json| serde_json::from_str(&json?).ok());
        Routes {
            stages,
            failure,
            barred,
            failed: failed.into_iter().map(fall).collect(),
            service,
            previous,
        }
    }
}

#[test]
fn routes_and_statuses_survive_the_wire() {
    let target = Target {
        serial: PodSerial(4),
        name: "a-b-0".into(),
        address: "[::1]:80".into(),
        proven: true,
        is_unready: true,
        is_outdated: true,
    };
    let routes = Routes {
        stages: vec![StageRoutes { replicas: 3, placed: 1, least: 2, instances: vec![target] }],
        failure: Some("no room".into()),
        barred: true,
        service: Some(Default::default()),
        previous: None,
        failed: (1..).map(PodSerial).zip(BLAMES.map(|(blame, _)| blame)).collect(),
    };
    assert_eq!(Routes::from(v1::Routes::from(routes.clone())), routes);
    for end in [End::Code(137), End::Signal(Signal::KILL)] {
        let down = Duration::from_millis(3);
        let status = RouterStatus {
            serial: PodSerial(9),
            busy: vec![PodSerial(2)],
            instances: (1..).map(PodSerial).zip(SIGHTINGS.map(|(sighting, _)| sighting)).collect(),
            last_death: Some(Death { at: Time(5), end, frozen: true, down }),
            traffic: Traffic {
                answered: 1,
                refused: 2,
                replayed: 3,
                cut: 4,
                waiting: 5,
                failed: 6,
                continued: 7,
            },
        };
        assert_eq!(RouterStatus::from(v1::RouterStatus::from(status.clone())), status);
    }
}

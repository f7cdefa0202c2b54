use std::time::Duration;

use remuster_core::Time;
use remuster_core::diagnosis::Finding;
use remuster_core::health::{Ledger, Subject};
use remuster_core::model::cost::NamedCost;
use remuster_core::model::record::{Class, Incident, Kind, Summary};

use crate::{Changes, Database, Home};

const HOUR: Duration = Duration::from_secs(3600);

fn at(hours: u32) -> Time {
    Time(0) + HOUR * hours
}

fn incident(number: u32, hours: u32, class: Class, nodes: &[&str]) -> Incident {
    let finding = Finding::new(Kind::Node, class, String::new(), Duration::ZERO);
    Incident {
        nodes: nodes.iter().map(|&node| node.into()).collect(),
        lost_gpu_ms: 6000,
        ..finding.into_incident(number, 0, at(hours), nodes.first().map(|&node| node.into()))
    }
}

fn store(database: &mut Database, incidents: impl IntoIterator<Item = Incident>) {
    let incidents = incidents.into_iter().map(|own| (own.number, own)).collect();
    let job = Summary { uid: "job".into(), ..Summary::default() };
    database.mirror([(job, &Changes { incidents, ..Changes::default() })].into_iter()).unwrap();
}

fn by_node(database: &Database) -> Vec<String> {
    let row = |NamedCost { name, cost }| {
        format!("{} {} {}", name.unwrap_or("-".into()), cost.incidents, cost.lost_gpu_seconds)
    };
    database.costs(Time(0)).unwrap().nodes.into_iter().map(row).collect()
}

#[test]
fn an_incident_counts_once_as_it_was_last_stored_and_outlives_its_job_and_a_repair() {
    let directory = tempfile::tempdir().unwrap();
    let home = Home::new(directory.path().into());
    let mut database = Database::open(&home).unwrap();
    store(&mut database, [1, 2, 3].map(|number| incident(number, 5, Class::Transient, &["a"])));
    assert_eq!(by_node(&database), ["a 3 18"]);

    let merged = Incident { part_of: Some(1), ..incident(2, 5, Class::Transient, &["a"]) };
    let planned = incident(3, 5, Class::Planned, &["a", "b"]);
    store(&mut database, [incident(1, 4, Class::Node, &["b", "c"]), merged, planned]);
    let expected = ["- 1 6", "b 1 3", "c 1 3"];
    assert_eq!(by_node(&database), expected);
    assert_eq!(
        [4, 5, 6].map(|since| database.costs(at(since)).unwrap().total.incidents),
        [2, 1, 0]
    );

    database.delete(&["job".into()]).unwrap();
    drop(database);
    Database::repair(&home).unwrap();
    assert_eq!(by_node(&Database::open(&home).unwrap()), expected);
}

#[test]
fn a_node_is_repaired_by_its_release_by_its_next_fault_or_after_the_given_time() {
    let directory = tempfile::tempdir().unwrap();
    let mut database = Database::open(&Home::new(directory.path().into())).unwrap();
    let mut ledger = Ledger::default();
    ledger.quarantine(at(1), Subject::node("released"), "");
    ledger.release_all(at(3), "released", None);
    ledger.quarantine(at(2), Subject::node("still out"), "");
    database.save_ledger(&ledger).unwrap();
    let faults = [
        (1, Class::Node, "released"),
        (2, Class::Device, "still out"),
        (3, Class::Node, "twice"),
        (4, Class::User, "innocent"),
        (5, Class::Transient, "twice"),
        (6, Class::Node, "once"),
    ];
    let numbered = (1..).zip(faults);
    store(
        &mut database,
        numbered.map(|(n, (hours, class, node))| incident(n, hours, class, &[node])),
    );

    let trace = database.trace(Time(0), at(100), HOUR * 10).unwrap();
    let hours = |since_first: Duration| since_first.as_secs() / 3600 + 1;
    let times: Vec<_> =
        trace.faults.iter().map(|fault| (hours(fault.at), fault.repaired_at.map(hours))).collect();
    assert_eq!(times, [(1, Some(3)), (2, None), (3, Some(5)), (5, Some(5)), (6, Some(16))]);
    assert_eq!((trace.nodes, trace.span), (4, HOUR * 99));
}

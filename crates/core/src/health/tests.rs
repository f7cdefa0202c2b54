use super::*;

const MINUTE: u64 = 60_000;

fn cluster(nodes: u32) -> Ledger {
    let mut ledger = Ledger::default();
    (0..nodes).for_each(|number| ledger.register(Time(0), &format!("n{number}")));
    ledger
}

fn state(ledger: &Ledger, node: &str, minute: u64) -> State {
    ledger.get(&Subject::node(node)).unwrap().state(Time(minute * MINUTE))
}

#[test]
fn holds_grow_until_the_node_is_quarantined() {
    use State::*;
    let mut ledger = cluster(9);
    let steps = [
        (0, Healthy, Suspect),
        (0, Suspect, Held),
        (0, Held, Held),
        (1, Probation, Held),
        (4, Held, Held),
        (5, Probation, Held),
        (20, Held, Held),
        (21, Probation, Quarantined),
        (9999, Quarantined, Quarantined),
    ];
    for (minute, before, after) in steps {
        assert_eq!(state(&ledger, "n0", minute), before, "minute {minute}");
        ledger.record_fault(
            Time(minute * MINUTE),
            Subject::node("n0"),
            Evidence::Weak,
            "lost",
            false,
        );
        assert_eq!(state(&ledger, "n0", minute), after, "minute {minute}");
    }
    ledger.release(Time(0), Subject::node("n0"));
    assert_eq!(state(&ledger, "n0", 0), Probation);
    ledger.record_success(Time(MINUTE), "n0", Time(1));
    assert_eq!(state(&ledger, "n0", 1), Healthy);
}

#[test]
fn hearsay_holds_a_node_again_and_again_but_never_quarantines_it() {
    let mut ledger = cluster(9);
    for minute in (0..200).step_by(20) {
        ledger.record_fault(
            Time(minute * MINUTE),
            Subject::node("n0"),
            Evidence::Indirect,
            "",
            false,
        );
        assert_eq!(state(&ledger, "n0", minute), State::Held);
    }
}

#[test]
fn work_that_began_before_the_doubt_does_not_lift_it() {
    let mut ledger = cluster(3);
    ledger.record_fault(Time(MINUTE), Subject::node("n0"), Evidence::Sick, "slow", false);
    ledger.record_success(Time(9 * MINUTE), "n0", Time(0));
    assert_eq!(state(&ledger, "n0", 9), State::Suspect);
}

#[test]
fn the_breaker_keeps_two_thirds_of_the_nodes_in_use() {
    let mut ledger = cluster(32);
    (0..30).for_each(|number| {
        ledger.record_fault(
            Time(0),
            Subject::node(&format!("n{number}")),
            Evidence::Proof,
            "Xid 79",
            false,
        );
    });
    assert_eq!(
        ledger.entries().filter(|(_, health)| health.state(Time(0)) >= State::Held).count(),
        10
    );
}

#[test]
fn a_quarantine_by_hand_does_not_use_up_the_breaker() {
    let mut ledger = cluster(4);
    ledger.quarantine(Time(0), Subject::node("n0"), "fan");
    assert!(ledger.record_fault(Time(0), Subject::node("n1"), Evidence::Strong, "probe", false));
}

#[test]
fn a_history_has_each_state_and_stays_bounded() {
    use State::*;
    let (mut ledger, node) = (cluster(9), Subject::node("n0"));
    let history = |ledger: &Ledger, minute| {
        let spells = ledger.get(&node).unwrap().history(Time(minute * MINUTE)).into_iter();
        spells.map(|spell| (spell.since_ms.0 / MINUTE, spell.state)).collect::<Vec<_>>()
    };
    ledger.record_fault(Time(MINUTE), node.clone(), Evidence::Strong, "probe", false);
    assert_eq!(history(&ledger, 1), [(0, Healthy), (1, Held)]);
    ledger.quarantine(Time(5 * MINUTE), node.clone(), "fan");
    assert_eq!(history(&ledger, 9), [(0, Healthy), (1, Held), (2, Probation), (5, Quarantined)]);
    for minute in 10..100 {
        ledger.quarantine(Time(minute * MINUTE), node.clone(), &format!("{minute:é<999}"));
    }
    let health = ledger.get(&node).unwrap();
    assert_eq!(history(&ledger, 100)[0], (99 - PAST_MAX as u64, Quarantined));
    assert!(serde_json::to_string(&health.past).unwrap().len() < 4096);
}

#[test]
fn a_bad_device_leaves_its_node_healthy() {
    let mut ledger = cluster(11);
    ledger.record_fault(
        Time(0),
        Subject { node: "n1".into(), device: Some("3".into()) },
        Evidence::Proof,
        "Xid 48",
        false,
    );
    assert_eq!(
        (state(&ledger, "n1", 0), ledger.bad_devices("n1").collect::<Vec<_>>()),
        (State::Healthy, vec![&"3".to_owned()])
    );
    assert_eq!(ledger.bad_devices("n0").count() + ledger.bad_devices("n10").count(), 0);
}

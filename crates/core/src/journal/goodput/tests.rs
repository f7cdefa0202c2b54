use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn with(mut base: Value, fields: Value) -> Value {
    base.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    base
}

/// Builds an attempt's record from times in seconds.
fn attempt(number: u32, [start, stepping, end]: [u64; 3], steps: u64) -> Value {
    let known = |value: u64, unit: u64| (value > 0).then_some(value * unit);
    json!({
        "attempt": number, "started_at_ms": start * 1000, "stepping_at_ms": known(stepping, 1000),
        "ended_at_ms": known(end, 1000), "world_size": 4, "steps": known(steps, 1),
    })
}

fn fault(attempt: u32, at: u64, down: Option<u64>, fields: Value) -> Value {
    let base = json!({
        "number": attempt + 1, "attempt": attempt, "at_ms": at * 1000, "kind": "signal",
        "class": "transient", "nodes": [], "evidence": "killed", "victims": [], "action": "restart",
        "tried": [], "charged": true, "downtime_ms": down.map(|s| s * 1000), "inexact": [],
        "phases_ms": {"start": down.unwrap_or(0) * 1000},
    });
    with(base, fields)
}

/// Builds the report as it would be read after 100 s.
fn report(job: Value, attempts: Vec<Value>, incidents: Vec<Value>) -> Report {
    let ranks = (0..4).map(|rank| json!({"rank": rank, "node": format!("n{rank}")}));
    let base = json!({
        "name": "a", "uid": "u", "phase": "Running", "command": [], "world_size": 4,
        "created_at_ms": 0, "attempts": attempts.len(), "retries_used": 0, "retries_left": 0,
        "incident_count": incidents.len(), "downtime_ms": 0, "ranks": Vec::from_iter(ranks),
        "spares": [], "unreaped_pids": [], "pods": [], "queue": "root.a",
        "attempt_history": attempts, "incidents": incidents,
    });
    let read: Report = serde_json::from_value(with(base, job)).unwrap();
    crate::journal::report(Time(100_000), read.job, read.attempt_history, read.incidents)
}

#[test]
fn time_goes_where_the_records_say() {
    let (none, ended) = (json!({}), |phase| json!({"phase": phase, "ended_at_ms": 100_000}));
    let twice = || vec![attempt(0, [0, 10, 51], 40), attempt(1, [51, 60, 0], 40)];
    let once = |end| vec![attempt(0, [0, 10, end], 90)];
    let cases = [
        ("no steps, no faults", &none, vec![attempt(0, [50, 0, 0], 0)], vec![], "100.0% of 50.0 s"),
        ("a slow start", &none, once(0), vec![], "90.0% of 1 min 40 s (starting 10.0 s)"),
        (
            "lost steps take their mean time",
            &none,
            twice(),
            vec![fault(0, 50, Some(10), json!({"steps_lost": 20}))],
            "60.0% of 1 min 40 s (starting 10.0 s, down 10.0 s, redone 20.0 s)",
        ),
        (
            "an unknown loss gives a bound",
            &none,
            twice(),
            vec![fault(0, 50, Some(10), json!({}))],
            "at most 80.0% of 1 min 40 s (starting 10.0 s, down 10.0 s)",
        ),
        (
            "a recovery under way is downtime",
            &none,
            once(0),
            vec![fault(0, 70, None, json!({"action": "resume"}))],
            "60.0% of 1 min 40 s (starting 10.0 s, down 30.0 s)",
        ),
        (
            "downtimes that overlap count once",
            &none,
            vec![attempt(0, [0, 0, 0], 0)],
            [10, 20].map(|at| fault(0, at, Some(20), json!({"pod": "p"}))).into(),
            "at most 70.0% of 1 min 40 s (down 30.0 s)",
        ),
        (
            "a straggler stops nothing",
            &none,
            once(0),
            vec![fault(0, 20, None, json!({"class": "watch", "action": "none"}))],
            "90.0% of 1 min 40 s (starting 10.0 s)",
        ),
        (
            "a suspension is a pause",
            &none,
            vec![attempt(0, [0, 10, 30], 20), attempt(1, [70, 80, 0], 20)],
            vec![fault(0, 29, None, json!({"class": "planned", "action": "none"}))],
            "39.0% of 1 min 40 s (starting 20.0 s, down 1.0 s, paused 40.0 s)",
        ),
        (
            "a fatal hang is downtime",
            &ended("Failed"),
            once(100),
            vec![fault(0, 40, None, json!({"kind": "hang", "action": "fail"}))],
            "at most 30.0% of 1 min 40 s (starting 10.0 s, down 1 min 00 s)",
        ),
        (
            "a record from before first steps were timed",
            &ended("Completed"),
            vec![attempt(0, [0, 0, 100], 90)],
            vec![],
            "at most 100.0% of 1 min 40 s",
        ),
        ("not begun", &none, vec![], vec![], ""),
        ("failed before any step", &ended("Failed"), vec![attempt(0, [0, 0, 9], 0)], vec![], ""),
        ("its end is unknown", &json!({"phase": "Aborted"}), once(0), vec![], ""),
    ];
    for (name, job, attempts, incidents, wanted) in cases {
        let goodput = report(job.clone(), attempts, incidents).goodput;
        assert_eq!(goodput.map(|own| own.sentence()).unwrap_or_default(), wanted, "{name}");
    }
}

#[test]
fn advice_follows_the_cost() {
    let one = |fields| vec![fault(0, 50, Some(10), with(json!({"steps_lost": 0}), fields))];
    let thrice = |nodes: [&str; 3]| {
        let on = |(at, node)| fault(0, at, Some(2), json!({"node": node, "steps_lost": 0}));
        [20, 30, 40].into_iter().zip(nodes).map(on).collect::<Vec<_>>()
    };
    let preempted = json!({"kind": "preempted", "class": "planned", "steps_lost": 0});
    let cases: [(Vec<Value>, Option<&str>, &[&str]); 10] = [
        (one(json!({})), None, &[]),
        (one(json!({"steps_lost": 1})), None, &[]),
        (one(json!({"steps_lost": 20})), Some("CUDA is in use"), &["checkpoints", "warm-starts"]),
        (one(json!({"steps_lost": 4})), Some("CUDA is in use"), &["warm-starts", "checkpoints"]),
        (one(json!({"steps_lost": null})), None, &[]),
        (one(json!({"kind": "hang", "phases_ms": {"detect": 9000}})), None, &["hang-timeout"]),
        (one(json!({"class": "node"})), None, &["spares"]),
        (thrice(["n1", "n1", "n1"]), None, &["node"]),
        (thrice(["n1", "n2", "n1"]), None, &[]),
        ([20, 40].map(|at| fault(0, at, Some(9), preempted.clone())).into(), None, &["priority"]),
    ];
    for (incidents, cold, wanted) in cases {
        let again = with(attempt(1, [51, 60, 0], 40), json!({"cold_reason": cold}));
        let report = report(json!({}), vec![attempt(0, [0, 10, 51], 40), again], incidents);
        let topics: Vec<_> = report.advice.iter().map(|advice| &*advice.topic).collect();
        assert_eq!(topics, wanted, "{:?}", report.incidents);
    }

    let started_over = with(attempt(1, [51, 60, 0], 40), json!({"resumed": false}));
    let attempts = vec![attempt(0, [0, 10, 51], 40), started_over];
    assert_eq!(report(json!({}), attempts, one(json!({}))).advice[0].topic, "resuming");
}

proptest! {
    /// Clocks step, and records may be cut short, so they need not be in order.
    #[test]
    fn the_parts_add_up_whatever_the_records(
        attempts in prop::collection::vec(([0..200u64, 0..200, 0..200], 0..50u64), 1..6),
        faults in prop::collection::vec((0..6u32, 0..200u64, any::<Option<u8>>(), 0..99u64), 0..8),
    ) {
        let attempts = (0..).zip(attempts).map(|(n, (times, steps))| attempt(n, times, steps));
        let faults = faults.into_iter().map(|(attempt, at, down, lost)| {
            fault(attempt, at, down.map(u64::from), json!({"steps_lost": lost}))
        });
        let report = report(json!({}), attempts.collect(), faults.collect());
        if let Some(goodput) = report.goodput {
            let lost: u64 = goodput.losses().iter().map(|(_, ms)| ms).sum();
            prop_assert_eq!(goodput.kept_ms + lost, goodput.wall_ms);
            prop_assert!((0.0..=1.0).contains(&goodput.share));
        }
    }
}

#[test]
fn the_goodput_of_a_stuck_job_never_rises() {
    let stuck = with(attempt(0, [0, 10, 0], 41), json!({"stepped_at_ms": 50_000}));
    let Report { job, attempt_history, .. } = report(json!({}), vec![stuck], vec![]);
    let at = |seconds: u64| {
        let now = Time(seconds * 1000);
        crate::journal::report(now, job.clone(), attempt_history.clone(), vec![]).goodput.unwrap()
    };
    assert!(
        (50..500).map(|seconds| at(seconds).share).is_sorted_by(|earlier, later| earlier >= later)
    );
    assert_eq!(at(55).sentence(), "80.0% of 50.0 s (starting 10.0 s)");
    assert_eq!(at(100).sentence(), "40.0% of 1 min 40 s (starting 10.0 s, down 50.0 s)");
}

#[test]
fn a_suspension_is_paused_time_from_when_it_was_asked_for() {
    let cases = [(json!(0), "60.0%"), (json!(null), "at most 60.0%")];
    for (steps_lost, share) in cases {
        let suspension = json!({"suspension": {"at_ms": 40_000, "steps_lost": steps_lost}});
        let attempts =
            vec![with(attempt(0, [0, 5, 45], 35), suspension), attempt(1, [70, 75, 0], 25)];
        assert_eq!(
            report(json!({}), attempts, vec![]).goodput.unwrap().sentence(),
            format!("{share} of 1 min 40 s (starting 10.0 s, paused 30.0 s)")
        );
    }
}

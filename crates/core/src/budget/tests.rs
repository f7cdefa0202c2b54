use proptest::prelude::*;

use super::retries::NODE_RESTARTS_EXTRA;
use super::*;
use crate::fixtures::secs;
use crate::model::record::Class;
use crate::work::ladder::Ladder;

fn kill() -> Finding {
    Finding {
        rank: Some(0),
        ..Finding::new(Kind::Signal, Class::Transient, "killed".into(), secs(0))
    }
}

fn bug() -> Finding {
    Finding {
        kind: Kind::Exit,
        class: Class::User,
        evidence: "KeyError: 1".into(),
        specific: true,
        ..kill()
    }
}

fn stepped(resumed_from: u64, steps: u64, span_s: u64) -> Achievement {
    Achievement { span: secs(span_s), beat: true, printed: true, steps, resumed_from }
}

/// The delay before each restart in milliseconds, until the job fails or 50 faults have passed.
fn delays(
    restarts_max: Option<u32>,
    finding: &Finding,
    achieved: impl Fn(u64) -> Achievement,
) -> Vec<u128> {
    let (policy, mut budget) = (Policy { restarts_max, ..Policy::default() }, Budget::default());
    let delay = |fault| match budget.plan(&policy, finding, &achieved(fault), Payer::Job) {
        Remedy::Restart { after, .. } => Some(after.as_millis()),
        Remedy::Fail { .. } => None,
    };
    (0..50).map_while(delay).collect()
}

#[test]
fn the_default_budget_is_three_and_sustained_progress_refills_it() {
    assert_eq!(delays(None, &kill(), |n| stepped(n * 10, 10, 599)).len(), 3);
    assert_eq!(delays(None, &kill(), |n| stepped(n * 10, 10, 600)).len(), 50);
    assert_eq!(delays(None, &bug(), |n| stepped(n * 10, 10, 600)).len(), 50);
}

#[test]
fn an_error_that_repeats_without_progress_ends_the_job_early() {
    assert_eq!(delays(None, &bug(), |_| Achievement::default()).len(), 1);
    assert_eq!(delays(None, &bug(), |_| stepped(100, 7, 3600)).len(), 1, "at the same step");
    assert_eq!(delays(None, &bug(), |_| stepped(0, 7, 3600)).len(), 3, "perhaps at the same step");
    assert_eq!(
        delays(None, &Finding { specific: false, ..bug() }, |_| Achievement::default()).len(),
        3
    );
}

#[test]
fn crash_loops_back_off_but_a_first_restart_never_waits() {
    assert_eq!(
        delays(Some(7), &bug(), |_| Achievement::default()),
        [0, 250, 500, 1000, 2000, 4000, 4000]
    );
    assert_eq!(delays(Some(4), &kill(), |_| stepped(0, 1, 0)), [0; 4]);
}

#[test]
fn outside_causes_spend_a_budget_of_their_own() {
    let (policy, mut budget) =
        (Policy { restarts_max: Some(1), ..Policy::default() }, Budget::default());
    let preempted = Finding { class: Class::Planned, ..kill() };
    for _ in 0..=NODE_RESTARTS_EXTRA {
        assert!(matches!(
            budget.plan(&policy, &preempted, &stepped(0, 1, 1), Payer::Nodes),
            Remedy::Restart { charged: false, .. }
        ));
    }
    assert_eq!(budget.retries_left(&policy), 1);
    assert!(matches!(
        budget.plan(&policy, &preempted, &stepped(0, 1, 1), Payer::Nodes),
        Remedy::Fail { .. }
    ));
}

#[test]
fn only_an_error_that_a_warm_start_can_explain_earns_a_cold_one() {
    let (nothing, trained) = (Achievement::default(), stepped(0, 9, 1));
    let import = Finding { error: Some(ErrorKind::Import), ..bug() };
    let signalled = |number: i32| Finding { exit_code: Some(128 + number), ..kill() };
    let cases = [
        ("an error before the first step", None, bug(), &nothing, true),
        ("a crash before the first step", Some(2), signalled(11), &nothing, true),
        ("an import after it", None, import, &trained, true),
        ("another error after it", None, bug(), &trained, false),
        ("a kill", None, signalled(9), &nothing, false),
        ("a lack of memory", None, Finding { kind: Kind::Oom, ..kill() }, &nothing, false),
        ("no restarts are wanted", Some(0), bug(), &nothing, false),
        ("it is final", None, Finding { no_restart: Some("x".into()), ..bug() }, &nothing, false),
    ];
    for (name, restarts_max, finding, achieved, expected) in cases {
        let (policy, mut budget) =
            (Policy { restarts_max, ..Policy::default() }, Budget::default());
        assert_eq!(budget.grants_cold_start(&policy, &finding, achieved), expected, "{name}");
        assert!(!budget.grants_cold_start(&policy, &finding, achieved), "{name}, again");
    }

    let mut budget = Budget::default();
    budget.note_cold(&bug());
    assert!(!budget.grants_cold_start(&Policy::default(), &bug(), &nothing));
}

proptest! {
    #[test]
    fn a_set_budget_is_exact(max in 0..40u32, user in any::<bool>(), steps in 0..3u64, span_s in 0..2000u64) {
        let finding = if user { bug() } else { kill() };
        prop_assert_eq!(delays(Some(max), &finding, |_| stepped(5, steps, span_s)).len(), max as usize);
    }
}

#[test]
fn the_cheapest_strategy_that_is_configured_offered_and_fit_is_taken() {
    use crate::model::record::Strategy::{self, *};
    let all = &Strategy::ALL[..];
    type Row<'a> =
        (&'a [Strategy], &'a [Strategy], &'a [Strategy], &'a [Strategy], Option<Strategy>);
    // Each row has the strategies that are configured, offered, tried and fitting, and then the choice.
    let cases: [Row<'_>; 8] = [
        (all, all, &[], &[Retry, RecoverInPlace, Dump], Some(Retry)),
        (&[Recover, Dump], all, &[], &[RecoverInPlace, Dump], Some(Dump)),
        (all, &[Dump], &[], &[Recover, Dump], Some(Dump)),
        (all, all, &[Retry], &[Retry, RecoverInPlace], Some(RecoverInPlace)),
        (all, all, &[RecoverInPlace], &[Retry, Recover, ElasticTraining, Dump], Some(Dump)),
        (all, all, &[Recover, Dump], &[Recover, Dump], None),
        (all, &[], &[], all, None),
        (all, all, &[], &[], None),
    ];
    for (row, (configured, offered, tried, fit, wanted)) in cases.into_iter().enumerate() {
        let choice =
            Ladder { configured, offered, tried }.choose(|s| fit.contains(&s).then_some(()));
        assert_eq!(choice.map(|(strategy, ())| strategy), wanted, "row {row}");
    }
}

#[test]
fn only_an_error_that_may_pass_is_retried_and_once_for_each_step() {
    let out_of_memory = Finding { error: Some(ErrorKind::Memory), ..bug() };
    let (policy, mut budget) = (Policy::default(), Budget::default());
    let mut retried = |finding: &Finding, step| {
        budget.plan(&policy, finding, &stepped(step, 0, 1), Payer::Nobody);
        budget.may_retry(finding).then(|| budget.note_retry()).is_some()
    };
    assert!(!retried(&kill(), 5) && !retried(&bug(), 5));
    assert_eq!([5, 5, 6].map(|step| retried(&out_of_memory, step)), [true, false, true]);
}

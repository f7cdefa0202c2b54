use proptest::prelude::*;

use super::watchdog::{Pace, Stall, Verdict, Watch};
use super::*;
use crate::fixtures::{rank, secs};
use crate::model::inspection::Habit::{self, New, Unusual, Usual};
use crate::model::node::End;
use crate::model::spec::Policy;

const ALL: &[u32] = &[0, 1, 2];
const REDUCE: (&str, u32) = ("all_reduce", 8);
const TIMED_OUT: &str = "[TC][rank=0] Aborting process on rank 0 due to timeout";

/// A rank that has made no step for an hour, and waits in a call.
fn waits(number: u32, members: &[u32], call: (&str, u32), habit: Habit) -> RankStatus {
    rank(number).stepped(9, 3600).calling(members, call, habit).spinning(3600)
}

fn reduces(number: u32) -> RankStatus {
    waits(number, ALL, REDUCE, Usual)
}

/// A rank with no call outstanding, whose stack looks like those of the ranks that wait.
fn absent(number: u32) -> RankStatus {
    rank(number).stepped(9, 3600).at("train.py").with(|own| own.inspection = Some(Box::default()))
}

fn hang(ranks: &[RankStatus]) -> Finding {
    let stall =
        Stall { quiet: secs(60), ranks: (0..ranks.len() as u32).collect(), starting: false };
    diagnose_hang(ranks, &stall, &[])
}

fn judge(ranks: &[RankStatus], age: u64) -> Verdict {
    let (policy, mut pace) = (Policy::default(), Pace::default());
    ranks.iter().for_each(|rank| pace.observe(&rank.progress, secs(0)));
    Watch {
        policy: &policy,
        pace: &pace,
        ranks,
        age: secs(age),
        with_stacks: true,
        is_restart: false,
    }
    .judge()
}

#[test]
fn waits_are_followed_to_the_rank_that_causes_them() {
    use Class::{Transient, User};
    let handling = |rank: RankStatus| {
        let text = crate::fixtures::rank(0).raised("KeyError: 1", 0).stderr;
        rank.with(|own| own.inspection.get_or_insert_default().handling = text)
    };
    let receives = |number, peer, habit| waits(number, ALL, ("recv", peer), habit);
    let cases = [
        (
            "the rank that logs is steps behind",
            vec![reduces(0).with(|own| own.progress.steps = 7), reduces(1), absent(2)],
            Some(2),
            Transient,
        ),
        (
            "across groups",
            vec![waits(0, &[0, 1], REDUCE, Usual), waits(1, &[1, 2], REDUCE, Usual), absent(2)],
            Some(2),
            Transient,
        ),
        (
            "along a pipeline",
            vec![absent(0), receives(1, 0, Usual), receives(2, 1, Usual)],
            Some(0),
            Transient,
        ),
        ("it does not answer", vec![reduces(0), rank(1), reduces(2)], Some(1), Transient),
        (
            "it is stuck after sys.exit(1)",
            vec![
                reduces(0),
                absent(1).with(|own| own.inspection.get_or_insert_default().is_leaving = true),
                reduces(2),
            ],
            Some(1),
            User,
        ),
        ("two are absent", vec![reduces(0), absent(1), absent(2)], None, Transient),
        (
            "all have joined",
            vec![reduces(0).with(|own| own.progress.steps = 7), reduces(1), reduces(2)],
            None,
            Transient,
        ),
        (
            "another size",
            vec![reduces(0), waits(1, ALL, ("all_reduce", 9), New), reduces(2)],
            Some(1),
            User,
        ),
        (
            "it skips a new barrier",
            vec![
                waits(0, ALL, ("barrier", 0), New),
                reduces(1),
                waits(2, ALL, ("barrier", 0), New),
            ],
            Some(1),
            User,
        ),
        (
            "one of two breaks its habit",
            vec![waits(0, &[0, 1], REDUCE, Usual), waits(1, &[0, 1], ("all_reduce", 9), Unusual)],
            Some(1),
            User,
        ),
        (
            "one of two adds or skips",
            vec![waits(0, &[0, 1], REDUCE, Usual), waits(1, &[0, 1], ("barrier", 0), New)],
            None,
            User,
        ),
        (
            "another group",
            vec![reduces(0), waits(1, &[1, 2], REDUCE, Unusual), reduces(2)],
            Some(1),
            User,
        ),
        (
            "a stage skips its send",
            vec![receives(0, 1, Usual), receives(1, 2, Unusual), receives(2, 1, Usual)],
            Some(1),
            User,
        ),
        (
            "groups in another order",
            vec![
                reduces(0).calling(&[0, 1], REDUCE, Usual),
                waits(1, &[0, 1], REDUCE, Unusual).calling(ALL, REDUCE, Unusual),
                reduces(2),
            ],
            Some(1),
            User,
        ),
        (
            "a barrier in a finally",
            vec![
                waits(0, &[0, 1], REDUCE, Usual),
                handling(waits(1, &[0, 1], ("barrier", 0), New)),
            ],
            Some(1),
            User,
        ),
        (
            "a waiter has handled an error",
            vec![handling(reduces(0)).raised("KeyError: 1", 9), reduces(1), absent(2)],
            Some(2),
            Transient,
        ),
    ];
    for (name, ranks, culprit, class) in cases {
        let found = hang(&ranks);
        assert_eq!((found.rank, found.class), (culprit, class), "{name}: {}", found.evidence);
    }
}

#[test]
fn a_conflict_shows_both_calls_with_their_lines() {
    let found = hang(&[reduces(0), waits(1, ALL, ("broadcast", 9), New), reduces(2)]);
    let theirs = "ranks 0, 2 called all_reduce of 8 float at train.py:18";
    assert_eq!(
        found.evidence,
        format!("called broadcast of 9 float at train.py:19, where {theirs}")
    );
    assert!(found.detail.is_some_and(|detail| detail.contains("/work/train.py:18")));
}

#[test]
fn only_what_the_collectives_prove_ends_a_job_early() {
    let cycle =
        || vec![waits(0, &[0, 1], ("recv", 1), Usual), waits(1, &[0, 1], ("recv", 0), Usual)];
    let mut prefetching = cycle();
    prefetching[0].inspection.iter_mut().for_each(|own| own.is_synchronizing = false);
    let barrier = || waits(1, ALL, ("barrier", 0), New);
    let cases = [
        ("a mismatch", vec![reduces(0), barrier(), reduces(2)], 20, true),
        (
            "calls that may match once the last rank comes",
            vec![reduces(0), barrier(), absent(2).worked(0)],
            590,
            false,
        ),
        ("a young cycle", cycle(), 25, false),
        ("a cycle", cycle(), 30, true),
        ("a receive that is posted before work", prefetching, 3600, false),
        ("a peer has finished", vec![reduces(0), reduces(1), rank(2).exited(0, 0)], 30, true),
        (
            "a rank works for an hour",
            vec![reduces(0), reduces(1), absent(2).worked(0)],
            3600,
            false,
        ),
        ("a rank idles for nine minutes", vec![reduces(0), reduces(1), absent(2)], 540, false),
        ("spinning is no work", vec![reduces(0), reduces(1), absent(2)], 600, true),
        ("all spin in one collective", vec![reduces(0), reduces(1), reduces(2)], 600, true),
    ];
    for (name, ranks, age, is_over) in cases {
        assert_eq!(matches!(judge(&ranks, age), Verdict::Stalled(_)), is_over, "{name}");
    }
}

#[test]
fn a_timeout_is_put_down_to_the_rank_that_was_late_and_to_no_other() {
    let aborted = || rank(0).wrote(TIMED_OUT).ended(End::Signal(Signal(6)), 0);
    let cause = |late| diagnose_exits(&[aborted(), reduces(1), late], &[]).unwrap().finding;
    let (stuck, working) = (cause(absent(2)), cause(absent(2).worked(0)));
    assert_eq!((stuck.rank, stuck.kind), (Some(2), Kind::Hang));
    assert_eq!((working.rank, working.kind, working.class), (Some(2), Kind::Exit, Class::User));
    assert!(working.hint.is_some_and(|hint| hint.contains("`timeout`")));
    assert_eq!(cause(reduces(2)).rank, None);
}

#[test]
fn a_rank_that_sends_too_much_is_named_when_gloo_aborts_all_others() {
    let said = "op.preamble.length <= op.nbytes. 2000 vs 4. Is there a distributed collective mismatch in your code?";
    let aborted = |number| rank(number).wrote(said).ended(End::Signal(Signal(6)), 0);
    let cause = |third| diagnose_exits(&[aborted(0), reduces(1), third], &[]).unwrap().finding;
    assert_eq!((cause(aborted(2)).rank, cause(aborted(2)).class), (Some(1), Class::User));
    assert_eq!(cause(reduces(2)).rank, Some(0));
}

#[test]
fn values_that_are_not_finite_are_traced_to_their_first_rank() {
    let since = |number, step, sees_loss| {
        absent(number).with(|own| {
            own.inspection
                .iter_mut()
                .for_each(|own| (own.non_finite_since, own.sees_loss) = (step, sees_loss))
        })
    };
    let cause = |first, second| {
        let raiser = since(0, Some(8), true).raised("ValueError: the loss is NaN", 0).exited(1, 0);
        diagnose_exits(&[raiser, first, second], &[]).unwrap().finding.rank
    };
    assert_eq!(cause(since(1, Some(8), true), since(2, Some(7), true)), Some(2));
    assert_eq!(cause(since(1, Some(7), true), since(2, Some(7), true)), None);
    assert_eq!(
        cause(since(1, None, false), since(2, Some(7), true)),
        None,
        "a pipeline's last stage"
    );
}

proptest! {
    /// Each rank but the culprit waits for an earlier one, in a collective or a receive, and has more queued.
    #[test]
    fn the_root_of_any_tree_of_waits_is_named(links in prop::collection::vec((any::<u32>(), any::<bool>()), 1..24), shift: u8) {
        let size = links.len() as u32 + 1;
        let number = |place: u32| (place + u32::from(shift)) % size;
        let everyone = Vec::from_iter(0..size);
        let mut ranks = vec![absent(number(0))];
        for (place, (seed, is_receive)) in (1..).zip(links) {
            let (own, awaited) = (number(place), number(seed % place));
            let pair = [own.min(awaited), own.max(awaited)];
            let first = waits(own, &pair, if is_receive { ("recv", awaited) } else { REDUCE }, Usual);
            ranks.push(if size > 2 { first.calling(&everyone, REDUCE, Usual) } else { first });
        }
        ranks.sort_by_key(|rank| rank.rank);
        prop_assert_eq!(hang(&ranks).rank, Some(number(0)));
        prop_assert!(matches!(judge(&ranks, 590), Verdict::Wait(_)));
    }
}

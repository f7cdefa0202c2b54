use super::*;
use crate::fixtures::{IN_COLLECTIVE, rank, secs};

const HOUR: u64 = 3600;

fn verdict(policy: &Policy, ranks: &[RankStatus], with_stacks: bool) -> Verdict {
    let mut pace = Pace::default();
    ranks.iter().for_each(|rank| pace.observe(&rank.progress, secs(0)));
    Watch { policy, pace: &pace, ranks, age: secs(100 * HOUR), with_stacks, is_restart: false }
        .judge()
}

fn check(policy: &Policy, cases: Vec<(&str, Vec<RankStatus>, bool)>) {
    for (name, ranks, hung) in cases {
        assert_eq!(matches!(verdict(policy, &ranks, true), Verdict::Stalled(_)), hung, "{name}");
    }
}

fn two_seconds() -> Policy {
    Policy { hang_timeout: Some(secs(2)), ..Policy::default() }
}

#[test]
fn the_default_waits_for_every_sign_of_life_to_end() {
    let slow = |ago| rank(0).stepped(9, ago).with(|r| r.progress.gap_max = secs(HOUR));
    let cases = vec![
        ("idle for nine minutes", vec![rank(0).stepped(9, 540)], false),
        ("idle for eleven minutes", vec![rank(0).stepped(9, 660)], true),
        (
            "one rank evaluates for hours",
            vec![rank(0).stepped(9, 9 * HOUR).worked(1), rank(1).stepped(9, 9 * HOUR)],
            false,
        ),
        ("it still prints", vec![rank(0).stepped(9, 9 * HOUR).printed(60)], false),
        ("it has paused for an hour before", vec![slow(9 * HOUR)], false),
        ("ten times its longest pause", vec![slow(10 * HOUR)], true),
        ("a server that never steps", vec![rank(0).printed(99 * HOUR).worked(99 * HOUR)], false),
        ("frozen for a moment", vec![rank(0).stepped(9, 30).frozen(30)], false),
        ("frozen for a minute", vec![rank(0).frozen(60)], true),
        (
            "deserted before any step",
            vec![
                rank(0).worked(660),
                rank(1).worked(660).with(|r| r.progress.uses_torch = true).exited(0, 0),
            ],
            true,
        ),
    ];
    check(&Policy::default(), cases);
}

#[test]
fn a_set_deadline_counts_once_the_job_is_under_way() {
    let torch = |number| rank(number).worked(30).with(|r| r.progress.uses_torch = true);
    let looping = |number| torch(number).with(|r| r.progress.output_loops = true);
    let cases = vec![
        ("stepping", vec![rank(0).stepped(9, 1)], false),
        ("no step", vec![rank(0).stepped(9, 2)], true),
        (
            "no step, but output",
            vec![rank(0).stepped(9, 15).printed(1), rank(1).stepped(9, 15)],
            false,
        ),
        ("output alone, for too long", vec![rank(0).stepped(9, 20).printed(0)], true),
        (
            "one stops while another goes on",
            vec![rank(0).stepped(9, 0).printed(0), rank(1).stepped(5, 2)],
            true,
        ),
        (
            "one waits for another that goes on",
            vec![rank(0).stepped(9, 0), rank(1).stepped(5, 9).at(IN_COLLECTIVE)],
            false,
        ),
        ("silent start-up", vec![rank(0).worked(30)], false),
        ("start-up messages", vec![torch(0).printed(30)], false),
        ("a loop with no optimizer stops", vec![looping(0).printed(2)], true),
        ("busy after a progress bar", vec![looping(0).printed(5).worked(0)], false),
        ("another language stops printing", vec![rank(0).printed(2), rank(1)], true),
        (
            "saving after the others left",
            vec![rank(0).stepped(9, 60).at("save.py"), rank(1).exited(0, 0)],
            false,
        ),
        (
            "waiting for one that left",
            vec![rank(0).stepped(9, 2).at(IN_COLLECTIVE), rank(1).exited(0, 0)],
            true,
        ),
        ("shutting down", vec![rank(0).stepped(9, 5).with(|r| r.exiting = true)], false),
        ("stuck in start-up", vec![torch(0).worked(600)], true),
    ];
    check(&two_seconds(), cases);
}

#[test]
fn a_debugger_holds_the_whole_gang() {
    for held in [rank(1).at("/usr/lib/python3.11/pdb.py"), rank(1).with(|r| r.held = true)] {
        assert_eq!(verdict(&two_seconds(), &[rank(0).stepped(9, HOUR), held], true), Verdict::Held);
    }
}

#[test]
fn stacks_are_asked_for_unless_a_rank_is_frozen() {
    assert_eq!(verdict(&two_seconds(), &[rank(0).stepped(9, 1)], false), Verdict::Wait(secs(1)));
    assert_eq!(verdict(&two_seconds(), &[rank(0).stepped(9, 2)], false), Verdict::NeedStacks);
    assert!(matches!(
        verdict(&two_seconds(), &[rank(0).stepped(9, 2).frozen(1)], false),
        Verdict::Stalled(_)
    ));
}

#[test]
fn a_start_up_deadline_ends_with_the_first_progress() {
    let policy = Policy { startup_timeout: Some(secs(5)), ..Policy::default() };
    check(
        &policy,
        vec![
            ("busy, but not started", vec![rank(0)], true),
            ("started", vec![rank(0).stepped(1, 60)], false),
        ],
    );
}

#[test]
fn a_restart_that_sticks_is_judged_by_the_first_start() {
    const LOCK: &str = "/venv/torch/utils/file_baton.py";
    // How long the first start took if it got to a step, how long the restart has idled, and where.
    let cases = [
        (Some(10), 110, "t.py", false),
        (Some(10), 120, "t.py", true),
        (Some(1200), HOUR, "t.py", false),
        (Some(1200), 2 * HOUR, "t.py", true),
        (None, 600, LOCK, true),
        (None, 99 * HOUR, "server.py", false),
    ];
    for (start, idle, place, hung) in cases {
        let (policy, mut pace) = (Policy::default(), Pace::default());
        start
            .into_iter()
            .for_each(|start| pace.observe(&rank(0).stepped(1, 0).progress, secs(start + 1)));
        let ranks = &[rank(0).worked(idle).at(place).with(|r| r.progress.uses_torch = true)];
        let watch = Watch {
            policy: &policy,
            pace: &pace,
            ranks,
            age: secs(idle),
            with_stacks: true,
            is_restart: true,
        };
        assert_eq!(matches!(watch.judge(), Verdict::Stalled(_)), hung, "{start:?} {idle} {place}");

        let mut warned = pace.clone();
        warned.observe_stuck_start();
        let is_hung = matches!(Watch { pace: &warned, ..watch }.judge(), Verdict::Stalled(_));
        assert_eq!(is_hung, hung && idle >= 600, "the next restart, {start:?} {idle} {place}");
    }
}

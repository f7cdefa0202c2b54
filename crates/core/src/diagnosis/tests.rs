use proptest::prelude::*;

use super::*;
use crate::diagnosis::watchdog::Stall;
use crate::fixtures::{IN_COLLECTIVE, PEER_LOST, rank, secs};
use crate::model::node::End;

fn first_cause(ranks: &[RankStatus]) -> Finding {
    diagnose_exits(ranks, &[]).expect("a rank has failed").finding
}

#[test]
fn the_first_cause_is_told_from_its_victims() {
    use {Class::*, Kind::*};
    let victim = |number, ago| rank(number).raised(PEER_LOST, ago).exited(1, ago);
    let cases = [
        (
            "a kill",
            vec![rank(0), rank(1).killed(0), rank(2)],
            Some(1),
            Signal,
            Transient,
            vec![0, 2],
        ),
        (
            "the victim exits first",
            vec![victim(0, 50), rank(1).killed(10)],
            Some(1),
            Signal,
            Transient,
            vec![0],
        ),
        (
            "the earlier traceback, though the later exit",
            vec![
                rank(0).raised("KeyError: 1", 20).exited(1, 15),
                rank(1).raised("ValueError: x", 900).exited(1, 0),
            ],
            Some(1),
            Exit,
            User,
            vec![0],
        ),
        (
            "the culprit is still exiting",
            vec![victim(0, 5), rank(1).raised("ValueError: x", 90)],
            Some(1),
            Exit,
            User,
            vec![0],
        ),
        (
            "a rank left early",
            vec![victim(0, 5), rank(1).exited(0, 90), rank(2)],
            Some(1),
            Exit,
            User,
            vec![0, 2],
        ),
        (
            "a collective timed out",
            vec![victim(0, 5), rank(1).at(IN_COLLECTIVE), rank(2).at("data.py")],
            Some(2),
            Hang,
            Transient,
            vec![0, 1],
        ),
        ("only victims", vec![victim(0, 5), victim(1, 9)], None, Exit, Transient, vec![0, 1]),
        (
            "all fail alike",
            vec![rank(0).exited(3, 9), rank(1).exited(3, 5)],
            Some(0),
            Exit,
            User,
            vec![],
        ),
    ];
    for (name, ranks, culprit, kind, class, victims) in cases {
        let found = first_cause(&ranks);
        assert_eq!(
            (found.rank, found.kind, found.class, found.victims),
            (culprit, kind, class, victims),
            "{name}"
        );
    }
}

#[test]
fn how_a_script_ended_counts_for_more_than_its_exit_status() {
    let obeyed = |signal, code| rank(0).exited(code, 0).with(|r| r.obeyed = Some(signal));
    let aborted = || rank(0).ended(End::Signal(Signal(6)), 0);
    // The fault's kind and whether it may be restarted, if there is a fault.
    let cases = [
        ("it finished", rank(0).exited(0, 0), None),
        ("it crashed after its end", aborted().with(|r| r.exiting = true), None),
        ("it crashed", aborted(), Some((Kind::Signal, true))),
        ("it left on SIGTERM", obeyed(Signal::TERM, 0), Some((Kind::Preempted, true))),
        ("it raised on SIGTERM", obeyed(Signal::TERM, 1), Some((Kind::Preempted, true))),
        ("it handled Ctrl-C", obeyed(Signal::INT, 1), Some((Kind::Exit, false))),
        ("a shell saw Ctrl-C", rank(0).exited(130, 0), Some((Kind::Exit, false))),
        ("pdb was quit", rank(0).raised("bdb.BdbQuit", 0).exited(1, 0), Some((Kind::Exit, false))),
    ];
    for (name, rank, expected) in cases {
        let found = diagnose_exits(&[rank], &[]).map(|diagnosis| diagnosis.finding);
        assert_eq!(found.map(|f| (f.kind, f.no_restart.is_none())), expected, "{name}");
    }
}

#[test]
fn only_the_output_that_belongs_to_the_failure_is_evidence() {
    let handling = "\nDuring handling of the above exception, another exception occurred:\n\n";
    let cases = [
        (rank(0).wrote("CUDA out of memory, retrying\n").killed(0), "killed by SIGKILL"),
        (rank(0).wrote("CUDA out of memory, retrying\n").raised("KeyError: 1", 0).exited(1, 0), "KeyError: 1"),
        (rank(0).raised("KeyError: 1", 0).wrote(handling).raised(PEER_LOST, 0).exited(1, 0), "KeyError: 1"),
        (rank(0).raised("KeyError: 1", 0).wrote(handling).raised("OSError: 2", 0).exited(1, 0), "OSError: 2"),
        (
            rank(0).raised("KeyError: 1", 0).wrote("Exception ignored in: <f>\n").raised("OSError: 2", 0).exited(1, 0),
            "KeyError: 1",
        ),
        (
            rank(0)
                .wrote("50%\r[rank0]: Traceback (most recent call last):\n[rank0]:   File \"t.py\"\n[rank0]: KeyError: 1\n")
                .with(|r| r.traceback_ago = Some(secs(0)))
                .exited(1, 0),
            "KeyError: 1",
        ),
        (rank(0).wrote("t.py: error: unrecognized arguments: -x\n").exited(2, 0), "t.py: error: unrecognized arguments: -x"),
        (rank(0).exited(139, 0), "exited with code 139 (SIGSEGV)"),
        (rank(0).raised("KeyError: 1", 1000).ended(End::Signal(crate::Signal(6)), 0), "killed by SIGABRT"),
        (
            rank(0).raised("KeyError: 1", 1000).with(|r| r.stack = r.stderr.clone()).ended(End::Signal(crate::Signal(6)), 0),
            "KeyError: 1",
        ),
        (rank(0).raised("> File \"t.py\", line 9, in f\n    f()\n\nKeyError: 1", 0).exited(1, 0), "KeyError: 1"),
        (
            rank(0)
                .raised("OSError: Caught OSError in DataLoader worker process 0.\nOriginal Traceback (most recent call last):", 0)
                .wrote(&"  File \"data.py\"\n    load()\n".repeat(20))
                .wrote("OSError: cannot read 17.jpg\n")
                .exited(1, 0),
            "OSError: cannot read 17.jpg",
        ),
        // The rank logged an error that it had handled, and failed for another reason later.
        (rank(0).raised("ConnectionError: retrying", 600_000).exited(1, 0), "exited with code 1"),
        (rank(0).raised("KeyError: 1", 600_000).exited(3, 0), "exited with code 3"),
    ];
    for (rank, evidence) in cases {
        assert_eq!(first_cause(&[rank]).evidence, evidence);
    }
}

#[test]
fn a_hang_is_put_down_to_the_rank_that_the_others_wait_for() {
    let waiting = |number| rank(number).stepped(9, 5).at(IN_COLLECTIVE);
    let syncing = |number, steps| rank(number).stepped(steps, 5).at("loss_item.py");
    let cases = [
        ("frozen", vec![waiting(0), rank(1).stepped(9, 5).frozen(5)], Some(1)),
        (
            "outside the collective",
            vec![waiting(0), rank(1).stepped(9, 5).at("t.py"), waiting(2)],
            Some(1),
        ),
        ("a step behind", vec![syncing(0, 9), syncing(1, 9), syncing(2, 8)], Some(2)),
        (
            "elsewhere than the rest",
            vec![rank(0).stepped(9, 5).at("data.py"), syncing(1, 9), syncing(2, 9)],
            Some(0),
        ),
        ("gone", vec![waiting(0), rank(1).exited(0, 5000)], Some(1)),
        ("stuck after an error", vec![waiting(0), waiting(1).raised("KeyError: 1", 4000)], Some(1)),
        ("silent first", vec![rank(0).printed(5), rank(1).printed(9)], Some(1)),
        ("one never prints", vec![rank(0).printed(5), rank(1)], None),
        ("a deadlock", vec![waiting(0), waiting(1)], None),
    ];
    for (name, ranks, culprit) in cases {
        let stall = Stall { quiet: secs(5), ranks: vec![0, 1, 2], starting: false };
        let found = diagnose_hang(&ranks, &stall, &[]);
        assert_eq!((found.kind, found.rank), (Kind::Hang, culprit), "{name}");
    }
}

proptest! {
    #[test]
    fn any_output_gives_a_finding(lines in prop::collection::vec(
        prop_oneof![
            "\\PC{0,20}",
            Just(traceback::HEADER.to_owned()),
            Just("Exception ignored in".to_owned()),
            Just("During handling of the above exception, another exception occurred:".to_owned()),
            Just("  indented".to_owned()),
            Just(String::new()),
        ],
        0..12,
    )) {
        let failed = rank(0).wrote(&lines.join("\n")).with(|r| r.traceback_ago = Some(secs(0))).exited(1, 0);
        prop_assert_eq!(first_cause(&[failed]).rank, Some(0));
    }
}

#[test]
fn fuzz_output_always_gives_a_finding_that_can_be_shown() {
    let samples = [
        "[rank1]: Traceback (most recent call last):\n[rank1]:   File \"t.py\", line 1, in <module>\n\
         [rank1]: OSError: Input/output error\n\nDuring handling of the above exception, another \
         exception occurred:\n\nTraceback (most recent call last):\n  File \"u.py\"\nKeyError: 'é'\n",
        "Exception ignored in: <f>\nTraceback (most recent call last):\nValueError\n[W1 x] y\n",
        " 10%\r\x1b[31m100%\x1b[0m\nterminate called after throwing\n  what(): CUDA out of memory",
        "Stack (most recent call first):\n  File \"/a/torch/distributed/b.py\", line 7 in f\n",
        "NVRM: Xid (PCI:0000:05:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Reboot)",
    ];
    let stall = Stall { quiet: secs(60), ranks: vec![0, 1], starting: false };
    remuster_fuzz::text(5000, &samples, |text| {
        let talker = || rank(0).wrote(text).with(|own| own.stack = text.into());
        let exit = first_cause(&[talker().exited(1, 0), rank(1)]);
        for finding in [exit, diagnose_hang(&[talker(), rank(1).at(IN_COLLECTIVE)], &stall, &[])] {
            let evidence = &finding.evidence;
            assert!(!evidence.trim().is_empty() && !evidence.contains('\n'), "{evidence:?}");
            assert!(evidence.chars().count() < 1000, "{evidence:?}");
        }
        assert!(crate::diagnosis::xid::class(&[], text) == Class::Watch || text.contains("Xid ("));
        let shown = crate::text::as_on_terminal(text.as_bytes());
        assert!(!shown.contains(|own: char| own.is_control() && !"\n\t".contains(own)));
    });
}

use std::time::Duration;

use super::*;
use crate::model::record::{Class, Kind};

fn open(journal: &mut Journal, at: u64) -> u32 {
    let finding = Finding::new(Kind::Exit, Class::User, "failed".into(), Duration::ZERO);
    let number = journal.open(journal.draft(Time(at), finding, None));
    journal.begin_downtime(number, Time(at));
    number
}

/// The job's downtime as it is read at `now`.
fn downtime(journal: &Journal, now: u64) -> u64 {
    let mut summary = journal.summarize(Summary::default());
    summary.count_downtime(Time(now));
    summary.count_downtime(Time(now));
    summary.downtime_ms
}

#[test]
fn faults_that_overlap_each_have_their_downtime_and_the_job_has_it_once() {
    let mut journal = Journal::new(Time(0));
    let (long, short) = (open(&mut journal, 100), open(&mut journal, 120));
    journal.end_downtime(short, Time(140));
    assert_eq!(downtime(&journal, 150), 50);
    journal.end_downtime(long, Time(200));
    let own = [long, short].map(|number| journal.get(number).unwrap().downtime_ms);
    assert_eq!((own, downtime(&journal, 999)), ([Some(100), Some(20)], 100));
}

#[test]
fn the_phases_of_a_recovery_add_up_to_its_downtime_even_if_it_is_backdated() {
    let mut journal = Journal::new(Time(0));
    let number = open(&mut journal, 100);
    journal.enter_phase(number, RecoveryPhase::Detect, Time(100));
    journal.enter_phase(number, RecoveryPhase::Stop, Time(130));
    journal.backdate(number, Time(90));
    // Nodes report by their own clocks, so a phase can seem to end before it began.
    journal.enter_phase(number, RecoveryPhase::Start, Time(125));
    journal.end_downtime(number, Time(170));
    let incident = journal.get(number).unwrap();
    assert_eq!(Vec::from_iter(incident.phases_ms.values().copied()), [40, 0, 40]);
    assert_eq!((incident.downtime_ms, downtime(&journal, 999)), (Some(80), 80));
}

#[test]
fn only_open_and_recent_incidents_are_kept_and_every_one_is_given_out() {
    let mut journal = Journal::new(Time(0));
    let first = open(&mut journal, 1);
    for at in 2..=50 {
        let number = open(&mut journal, at);
        journal.close(number);
    }
    assert_eq!(Vec::from_iter(journal.after(0).map(|i| i.number)), [first, 46, 47, 48, 49, 50]);
    assert_eq!(std::iter::from_fn(|| journal.poll_record()).count(), 50);
}

//! Rounds of a job with two ranks in each pod, whose pods another operator replaces.

use std::time::Duration;

use super::FaultType::{Memory, Network, Normal};
use super::*;
use crate::health::Ledger;
use crate::health::reported::{Level, ReportedFault};
use crate::model::record::Incident;
use crate::model::record::Strategy::{Dump, ElasticTraining, Exit, Recover, RecoverInPlace, Retry};
use crate::model::record::{Action, Class, Kind, Strategy};
use crate::{Context, ForeignJob};

const ALL: [Strategy; 5] = [Retry, RecoverInPlace, Recover, ElasticTraining, Dump];

struct World {
    job: ForeignJob,
    roster: Roster,
    ledger: Ledger,
    now: Time,
    /// The number of the last order that has been taken.
    heard: u64,
    incidents: Vec<Incident>,
}

impl World {
    fn new(strategies: &[Strategy], on_sick: OnSick, pods: u32) -> World {
        let member = |pod| Member {
            pod,
            id: format!("{pod}"),
            node: format!("n{pod}"),
            devices: Some(vec!["4".into(), "5".into()]),
            running: true,
            ..Member::default()
        };
        let mut world = World {
            job: ForeignJob::new(
                Time(0),
                Terms {
                    recovers: true,
                    strategies: strategies.iter().copied().chain([Exit]).collect(),
                    on_sick,
                    can_switch: true,
                    reschedules: true,
                    replacement_timeout: Duration::from_secs(270),
                    shrink_after: Duration::from_secs(20),
                },
            ),
            roster: Roster {
                widths: vec![2; pods as usize],
                members: (0..pods).map(member).collect(),
                ..Roster::default()
            },
            ledger: Ledger::default(),
            now: Time(1_000_000),
            heard: 0,
            incidents: Vec::new(),
        };
        for call in [Call::Init, Call::Register, Call::Subscribe(Timing::default())] {
            world.call(call);
        }
        world
    }

    fn with(strategies: &[Strategy]) -> World {
        World::new(strategies, OnSick::Ignore, 4)
    }

    fn call(&mut self, call: Call) -> Vec<Order> {
        let cx = &mut Context { now: self.now, ledger: &mut self.ledger };
        self.job
            .handle_managed(cx, |managed, cx| managed.handle_call(cx, &self.roster, call))
            .unwrap();
        self.wait(0)
    }

    fn report(&mut self, report: Report) -> Vec<Order> {
        self.call(Call::Report(report, self.heard))
    }

    fn status(&mut self, outcome: Outcome) -> Vec<Order> {
        self.report(Report::Status { strategy: None, outcome })
    }

    /// Returns the orders that are new.
    fn wait(&mut self, seconds: u64) -> Vec<Order> {
        self.now = self.now + Duration::from_secs(seconds);
        let cx = &mut Context { now: self.now, ledger: &mut self.ledger };
        self.job.handle_managed(cx, |managed, cx| managed.advance(cx, &self.roster));
        while let Some(effect) = self.job.poll_effect() {
            if let Effect::Incident(own) = effect {
                self.incidents.retain(|other| other.number != own.number);
                self.incidents.push(own);
            }
        }
        let Outbox { orders, last, .. } = self.job.managed().outbox();
        let heard = std::mem::replace(&mut self.heard, *last);
        orders.iter().filter(|order| order.number > heard).cloned().collect()
    }

    fn ail(&mut self, pod: u32, all: &[(Level, &str)]) -> Vec<Order> {
        let reported_fault = |&(level, code): &(Level, &str)| ReportedFault {
            device: Some("5".into()),
            level,
            code: code.into(),
            since: self.now,
        };
        let all = all.iter().map(reported_fault).collect();
        self.ledger.set_reported_faults(self.now, "a test", &format!("n{pod}"), all);
        self.wait(0)
    }

    fn replace(&mut self, pod: u32) -> Vec<Order> {
        self.roster.members.iter_mut().filter(|own| own.pod == pod).for_each(|own| {
            (own.id, own.node) = (format!("{}+", own.id), format!("{}+", own.node))
        });
        self.wait(0)
    }

    /// Runs a round up to the choice of a strategy.
    fn open(&mut self, faults: &[(u32, FaultType)], offered: &[Strategy]) -> Vec<Order> {
        self.report(Report::Faults(faults.into()));
        self.report(Report::Stopped { ready: true });
        self.report(Report::Offer(offered.into()))
    }
}

fn signals(orders: Vec<Order>) -> Vec<ManagerSignal> {
    orders.iter().map(|order| order.signal).collect()
}

fn uses(strategy: ManagerStrategy) -> ManagerSignal {
    ManagerSignal::Use(strategy, false)
}

fn failed(code: i32) -> Outcome {
    Outcome::Failed { code, broken: code == 499 }
}

#[test]
fn the_choice_is_the_first_strategy_that_is_configured_offered_and_fit() {
    type Case<'a> = (&'a [Strategy], &'a [(u32, FaultType)], &'a [Strategy], ManagerSignal);
    let cases: [Case<'_>; 12] = [
        (&ALL, &[(2, Memory), (4, Memory)], &ALL, uses(ManagerStrategy::Retry)),
        (&ALL, &[(2, Network)], &[Recover, Dump], uses(ManagerStrategy::Dump)),
        (&ALL, &[(2, Memory), (3, Network)], &ALL, uses(ManagerStrategy::InPlace)),
        (&ALL, &[(2, Memory), (4, Normal)], &ALL, uses(ManagerStrategy::Recover)),
        (&[Recover], &[(2, Memory)], &ALL, uses(ManagerStrategy::Recover)),
        (&ALL, &[(2, Normal)], &[Dump], ManagerSignal::Use(ManagerStrategy::Dump, true)),
        (&ALL, &[(2, Normal)], &[], ManagerSignal::Exit(true)),
        (&[Retry, Dump], &[(2, Normal)], &ALL, uses(ManagerStrategy::Dump)),
        (&[ElasticTraining, Dump], &[(0, Normal)], &ALL, uses(ManagerStrategy::Dump)),
        (&[Recover], &[(2, Normal)], &[Retry, Dump], ManagerSignal::Exit(false)),
        (&[Retry], &[(2, Normal)], &ALL, ManagerSignal::Exit(false)),
        (&[], &[(2, Memory)], &ALL, ManagerSignal::Exit(false)),
    ];
    for (number, (configured, faults, offered, expected)) in cases.into_iter().enumerate() {
        assert_eq!(signals(World::with(configured).open(faults, offered)), [expected], "{number}");
    }
}

#[test]
fn a_strategy_that_fails_gives_way_to_a_later_one() {
    type Case<'a> = (&'a [Strategy], FaultType, Outcome, ManagerSignal);
    let cases: [Case<'_>; 7] = [
        (&ALL, Memory, Outcome::Recoverable, ManagerSignal::Faults),
        (&[Retry, Recover, Dump], Memory, failed(406), uses(ManagerStrategy::Dump)),
        (&[Retry, Recover, Dump], Memory, failed(499), ManagerSignal::Exit(false)),
        // The fallback is a dump, and not plain `recover`.
        (&ALL, Normal, failed(499), ManagerSignal::Use(ManagerStrategy::Dump, true)),
        (&[Recover, ElasticTraining, Dump], Normal, failed(499), uses(ManagerStrategy::Dump)),
        (&[Recover], Normal, failed(499), ManagerSignal::Exit(false)),
        (&[Retry, Dump], Normal, failed(407), ManagerSignal::Exit(false)),
    ];
    for (number, (configured, kind, outcome, expected)) in cases.into_iter().enumerate() {
        let mut world = World::with(configured);
        world.open(&[(2, kind)], &ALL);
        assert_eq!(signals(world.status(outcome)), [expected], "{number}");
        assert_eq!(world.incidents.len(), 1);
    }
}

#[test]
fn a_job_shrinks_only_if_no_new_pod_comes_in_time() {
    let mut world = World::with(&[ElasticTraining, Dump]);
    assert_eq!((world.open(&[(2, Normal)], &ALL), world.wait(19)), (vec![], vec![]));
    assert_eq!(signals(world.wait(1)), [uses(ManagerStrategy::Shrink)]);
    assert_eq!(world.status(Outcome::Succeeded), []);
    // A job that has shrunk has no spare copy of its state.
    assert_eq!(signals(world.open(&[(4, Normal)], &ALL)), [uses(ManagerStrategy::Dump)]);

    let mut world = World::with(&[ElasticTraining, Dump]);
    world.open(&[(2, Normal)], &ALL);
    assert_eq!(signals(world.replace(1)), [uses(ManagerStrategy::Dump)]);

    for (offered, expected) in
        [(&ALL[..], uses(ManagerStrategy::Shrink)), (&[Recover], ManagerSignal::Exit(false))]
    {
        let mut world = World::with(&[Recover, ElasticTraining]);
        assert_eq!(signals(world.open(&[(2, Normal)], offered)), [uses(ManagerStrategy::Recover)]);
        assert_eq!((world.wait(269), signals(world.wait(1))), (vec![], vec![expected]));
    }
}

#[test]
fn a_fault_of_hardware_hits_the_rank_of_its_device_as_its_level_and_code_say() {
    let cases = [
        (Level::NotHandle, "80E01801", None),
        (Level::PreSeparate, "80E01801", None),
        (Level::SubHealth, "1", None),
        (Level::RestartBusiness, "80E01801", Some((ManagerSignal::Stop, Memory))),
        (Level::RestartRequest, "1,8C1F860B", Some((ManagerSignal::Stop, Network))),
        (Level::RestartBusiness, "1", Some((ManagerSignal::PreExit, Normal))),
        (Level::Separate, "80E01801", Some((ManagerSignal::PreExit, Normal))),
    ];
    for (level, code, expected) in cases {
        let mut world = World::with(&ALL);
        let orders = world.ail(1, &[(level, code)]);
        let found: Vec<_> = orders.into_iter().map(|order| (order.signal, order.ranks)).collect();
        assert_eq!(found, Vec::from_iter(expected.map(|(signal, kind)| (signal, vec![(3, kind)]))));
        assert_eq!(world.ail(1, &[(level, code)]), [], "it is not new");
    }
}

#[test]
fn a_pod_stays_only_if_the_fault_of_its_device_passes() {
    for (passes, strategy, evicted) in
        [(true, ManagerStrategy::InPlace, 0), (false, ManagerStrategy::Recover, 1)]
    {
        let mut world = World::with(&ALL);
        world.ail(1, &[(Level::RestartBusiness, "1")]);
        world.report(Report::Faults(vec![(3, Normal)]));
        assert_eq!(world.report(Report::Stopped { ready: true }), []);
        let orders = if passes { world.ail(1, &[]) } else { world.wait(15) };
        assert_eq!(signals(orders), [ManagerSignal::Faults]);
        assert_eq!(signals(world.report(Report::Offer(ALL.into()))), [uses(strategy)]);
        assert_eq!(world.job.managed().evicted(&world.roster).count(), evicted);
        assert_eq!(
            (world.incidents[0].kind, world.incidents[0].class),
            (Kind::Device, Class::Device)
        );
    }
}

#[test]
fn a_worse_fault_is_not_hidden_by_a_milder_one() {
    let mut world = World::with(&ALL);
    let mild = (Level::RestartBusiness, "1");
    world.ail(1, &[mild]);
    assert_eq!(signals(world.ail(1, &[mild, (Level::Separate, "1")])), [ManagerSignal::PreExit]);

    let mut world = World::with(&[Retry, Recover]);
    world.report(Report::Faults(vec![(2, Memory)]));
    world.report(Report::Stopped { ready: true });
    world.report(Report::Faults(vec![(2, Normal)]));
    assert_eq!(signals(world.report(Report::Offer(ALL.into()))), [ManagerSignal::Faults]);
    assert_eq!(signals(world.report(Report::Offer(ALL.into()))), [uses(ManagerStrategy::Recover)]);
}

#[test]
fn a_faulty_master_lives_to_save() {
    for (strategy, evicted) in [(Dump, 0), (Recover, 1)] {
        let mut world = World::with(&[Retry, strategy]);
        world.open(&[(0, Normal)], &ALL);
        assert_eq!(world.job.managed().evicted(&world.roster).count(), evicted);
    }
}

#[test]
fn what_has_befallen_the_pods_of_an_earlier_manager_is_forgotten() {
    let mut world = World::with(&[Recover]);
    for member in world.roster.members.clone() {
        let finding = Finding::new(Kind::Exit, Class::User, "gone".into(), Duration::ZERO);
        let cx = &mut Context { now: world.now, ledger: &mut world.ledger };
        world.job.handle_managed(cx, |managed, cx| {
            managed.handle_lost(cx, &world.roster, &member, finding)
        });
        world.replace(member.pod);
    }
    world.open(&[(2, Normal)], &ALL);
    assert_eq!(Vec::from_iter(world.job.managed().evicted(&world.roster)), ["1+"]);
}

#[test]
fn hardware_is_given_its_time_to_settle() {
    let mut world = World::with(&ALL);
    world.call(Call::Subscribe(Timing { settle: Duration::from_secs(10), ..Timing::default() }));
    assert_eq!(world.open(&[(2, Network)], &ALL), []);
    assert_eq!(signals(world.wait(3)), [uses(ManagerStrategy::Retry)]);
    assert_eq!((world.status(Outcome::Recoverable), world.wait(9)), (vec![], vec![]));
    assert_eq!(signals(world.wait(1)), [ManagerSignal::Faults]);
}

#[test]
fn a_job_that_does_not_run_again_has_its_master_killed() {
    let mut world = World::with(&[]);
    world.open(&[(2, Normal)], &[]);
    world.roster.members.remove(1);
    world.call(Call::Read(world.heard));
    assert!(world.job.managed().labels().paused && world.wait(134).is_empty());
    assert_eq!(signals(world.wait(1)), [ManagerSignal::Kill, ManagerSignal::Close]);
    assert_eq!(
        (world.incidents[0].action, world.job.managed().labels().paused),
        (Action::Fail, false)
    );
}

#[test]
fn a_round_ends_with_its_manager_s_pod_but_a_new_manager_may_begin_one_before_it_subscribes() {
    for (is_new_first, strategy) in [(true, None), (false, Some(ManagerStrategy::Exit))] {
        let mut world = World::with(&[Recover]);
        is_new_first.then(|| world.replace(0));
        world.report(Report::Faults(vec![(2, Normal)]));
        (!is_new_first).then(|| world.replace(0));
        world.call(Call::Subscribe(Timing::default()));
        assert_eq!(world.job.managed().round.as_ref().unwrap().strategy, strategy);
    }
}

#[test]
fn a_switch_spares_the_master_and_is_given_up_for_good() {
    let sick = [(Level::SubHealth, "1")];
    let mut world = World::new(&ALL, OnSick::HotSwitch, 4);
    assert_eq!(world.ail(0, &sick), []);
    assert_eq!(signals(world.ail(2, &sick)), [ManagerSignal::BeginSwitch]);
    assert_eq!((world.ail(1, &sick), world.wait(59)), (vec![], vec![]));
    assert_eq!(signals(world.wait(1)), [ManagerSignal::StopSwitch, ManagerSignal::Close]);
    assert_eq!((world.ail(3, &sick), world.job.managed().switched()), (vec![], None));

    for (count, switches) in [(10, true), (11, false)] {
        let mut world = World::new(&ALL, OnSick::HotSwitch, 12);
        world.roster.members[1..=count].iter_mut().for_each(|own| own.node = "n1".into());
        assert_eq!(world.ail(1, &sick).len(), usize::from(switches));
    }
}

#[test]
fn faults_that_are_reported_before_the_offer_belong_to_the_round() {
    for (kind, strategy, ranks) in [
        (Normal, ManagerStrategy::Recover, vec![2, 3, 4, 5]),
        (Memory, ManagerStrategy::Retry, vec![2, 5]),
    ] {
        let mut world = World::with(&[Retry, Recover, Dump]);
        world.report(Report::Faults(vec![(2, kind)]));
        world.report(Report::Stopped { ready: true });
        world.report(Report::Faults(vec![(2, kind), (5, kind)]));
        let orders = world.report(Report::Offer(ALL.into()));
        assert_eq!(Vec::from_iter(orders[0].ranks.iter().map(|&(rank, _)| rank)), ranks);
        assert_eq!(signals(orders), [uses(strategy)]);
        assert_eq!(signals(world.status(Outcome::Succeeded)), [ManagerSignal::Close]);
        assert_eq!((world.wait(1), world.incidents.len()), (vec![], 1));
    }
}

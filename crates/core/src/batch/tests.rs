use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::health::{Ledger, State, Subject};
use crate::node::{NodeStage, NodeStatus, Order, Profile};
use crate::record::Phase;
use crate::spec::{JobSpec, Nodes, Policy};
use crate::{Context, Effect, Job, Time};

const NODES: usize = 3;

/// A job whose agents the test plays.
struct Rig {
    job: Job,
    ledger: Ledger,
    now: Time,
    agents: [Agent; NODES],
    levels: Vec<u32>,
    /// By task, how often it ends with each exit code before it succeeds.
    failures: Vec<(u32, i32)>,
    failed: BTreeMap<u32, u32>,
    /// Those whose success the controller has been told of.
    succeeded: BTreeSet<u32>,
}

#[derive(Default)]
struct Agent {
    status: NodeStatus,
    seen: u64,
    queue: Vec<Ticket>,
    /// Its latest status before this one.
    stale: Option<NodeStatus>,
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Finish(usize),
    Report(usize),
    Repeat(usize),
    Kill(usize),
    Reload,
    Wait,
}

impl Rig {
    fn new(levels: &[u32], failures: Vec<(u32, i32)>, keep_going: bool) -> Rig {
        let (uid, name, command, run_id, key) = Default::default();
        let nodes =
            Nodes { lease: Duration::from_secs(1 << 20), ..Nodes::new(1, NODES as u32, None) };
        let spec = JobSpec {
            uid,
            name,
            command,
            run_id,
            key,
            nodes,
            ranks_per_node: 1,
            policy: Policy::default(),
        };
        let backlog = Backlog::new(levels, TaskCounts::default(), BTreeMap::new(), keep_going);
        let (job, levels) = (Job::new(spec, Time(1)).with_backlog(backlog), levels.to_vec());
        let (ledger, agents, failed, succeeded) = Default::default();
        let mut rig =
            Rig { job, ledger, now: Time(1), agents, levels, failures, failed, succeeded };
        (0..NODES).for_each(|node| rig.apply(Event::Kill(node)));
        rig
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Finish(node) if self.agents[node].queue.is_empty() => {}
            Event::Finish(node) => {
                let Ticket { serial, task, .. } = self.agents[node].queue.remove(0);
                let (count, code) = self.failures.get(task as usize).copied().unwrap_or_default();
                let verdict = match self.failed.get(&task).unwrap_or(&0) < &count {
                    true => failure(task, code),
                    false => Verdict::Succeeded,
                };
                self.agents[node].status.slots.stubs.push(Stub { serial, task, verdict });
            }
            Event::Report(node) => self.report(node),
            Event::Repeat(node) => {
                self.agents[node].stale.clone().into_iter().for_each(|old| self.send(old))
            }
            Event::Kill(node) => {
                let profile = Profile { name: format!("n{node}"), ranks: 1, ..Profile::default() };
                let incarnation = self.agents[node].status.incarnation + 1;
                let slots = Slots { wanted: 2, ..Slots::default() };
                let status = NodeStatus { profile, incarnation, slots, ..NodeStatus::default() };
                self.agents[node] = Agent { status, ..Agent::default() };
                self.report(node);
            }
            Event::Reload => {
                self.job =
                    serde_json::from_str(&serde_json::to_string(&self.job).unwrap()).unwrap();
                self.job.handle_reloaded(self.now);
            }
            Event::Wait => {
                self.now = self.now + Duration::from_secs(1);
                self.job.handle_timeout(&mut Context { now: self.now, ledger: &mut self.ledger });
                self.obey();
            }
        }
    }

    fn report(&mut self, node: usize) {
        let agent = &mut self.agents[node];
        agent.status.sequence += 1;
        for stub in &agent.status.slots.stubs {
            match stub.verdict {
                Verdict::Succeeded => _ = self.succeeded.insert(stub.task),
                Verdict::Failed(_) => *self.failed.entry(stub.task).or_default() += 1,
                _ => {}
            }
        }
        let status = agent.stale.insert(agent.status.clone()).clone();
        agent.status.slots.stubs.clear();
        self.send(status);
    }

    fn send(&mut self, status: NodeStatus) {
        self.job.handle_connected(&mut Context { now: self.now, ledger: &mut self.ledger }, status);
        self.obey();
    }

    fn obey(&mut self) {
        while let Some(effect) = self.job.poll_effect() {
            let Effect::Order { node, order } = effect else { continue };
            let at =
                self.agents.iter().position(|agent| agent.status.profile.id() == node).unwrap();
            match order {
                Order::Work(work) => self.work(at, work),
                Order::Stop { epoch, .. } => {
                    (self.agents[at].status.epoch, self.agents[at].status.stage) =
                        (epoch, NodeStage::Idle)
                }
                _ => {}
            }
        }
    }

    fn work(&mut self, node: usize, work: Work) {
        for ticket in work.tickets {
            let task = ticket.task;
            if ticket.serial < self.agents[node].seen {
                continue;
            }
            assert!(!self.succeeded.contains(&task), "task {task} runs again");
            assert!(
                self.agents.iter().flat_map(|agent| &agent.queue).all(|other| other.task != task)
            );
            assert!(
                ticket.tries < TRIES_MAX && ticket.tries <= *self.failed.get(&task).unwrap_or(&0)
            );
            let mut ends =
                (0..=self.levels.len()).map(|level| self.levels[..level].iter().sum::<u32>());
            let first = ends.rfind(|&end| end <= task).unwrap();
            assert!(
                (0..first).all(|earlier| self.succeeded.contains(&earlier)),
                "task {task} is early"
            );
            self.agents[node].queue.push(ticket);
        }
        let agent = &mut self.agents[node];
        (agent.seen, agent.status.epoch, agent.status.stage) =
            (work.issued, work.epoch, NodeStage::Running);
    }

    fn run_out(&mut self) -> TaskCounts {
        for _ in 0..500 {
            let turns = (0..NODES).flat_map(|node| [Event::Finish(node), Event::Report(node)]);
            turns.chain([Event::Wait]).for_each(|event| self.apply(event));
            if self.job.phase().has_ended() {
                return self.job.summary().tasks.unwrap();
            }
        }
        panic!("the job does not end");
    }
}

fn failure(number: u32, code: i32) -> Verdict {
    let (end, temporary, (evidence, detail)) =
        (End::Code(code), code == TEMPORARY_EXIT, Default::default());
    Verdict::Failed(Box::new(Failure { number, end, temporary, evidence, detail }))
}

#[test]
fn a_task_has_three_tries_if_its_failures_are_temporary_and_otherwise_one() {
    let cases = [
        ((2, TEMPORARY_EXIT), Phase::Completed, 2),
        ((3, TEMPORARY_EXIT), Phase::Failed, 3),
        ((9, TEMPORARY_EXIT), Phase::Failed, 3),
        ((1, 1), Phase::Failed, 1),
    ];
    for (failures, phase, seen) in cases {
        let mut rig = Rig::new(&[1], vec![failures], false);
        rig.run_out();
        assert_eq!((rig.job.phase(), rig.failed[&0], rig.job.stranded()), (phase, seen, None));
    }
}

#[test]
fn a_task_that_takes_down_every_node_fails_in_the_end() {
    let mut rig = Rig::new(&[1], Vec::new(), false);
    let holder = |rig: &Rig| rig.agents.iter().position(|agent| !agent.queue.is_empty());
    let kills = std::iter::from_fn(|| holder(&rig).map(|node| rig.apply(Event::Kill(node))));
    assert_eq!(kills.take(99).count(), 8);
    assert_eq!(rig.run_out().failed, 1);
}

#[test]
fn a_node_on_which_alone_tasks_fail_is_held() {
    let mut rig = Rig::new(&[30], Vec::new(), false);
    for _ in 0..20 {
        let Agent { queue, status, .. } = &mut rig.agents[2];
        let fail = |Ticket { serial, task, .. }| Stub {
            serial,
            task,
            verdict: failure(task, TEMPORARY_EXIT),
        };
        status.slots.stubs.extend(queue.drain(..).map(fail));
        [Event::Report(2), Event::Wait, Event::Finish(0), Event::Report(0)]
            .into_iter()
            .for_each(|event| rig.apply(event));
    }
    let states =
        ["n0", "n2"].map(|name| rig.ledger.get(&Subject::node(name)).unwrap().state(rig.now));
    assert_eq!((states, rig.agents[2].queue.len()), ([State::Healthy, State::Held], 0));
    assert_eq!(rig.run_out().succeeded, 30);
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = (0..NODES, 0..20).prop_map(|(node, kind)| match kind {
        0 => Event::Kill(node),
        1 => Event::Reload,
        2..4 => Event::Repeat(node),
        4..6 => Event::Wait,
        6..13 => Event::Report(node),
        _ => Event::Finish(node),
    });
    let is_mild =
        |events: &Vec<Event>| events.iter().filter(|own| matches!(own, Event::Kill(_))).count() < 8;
    prop::collection::vec(event, 0..100).prop_filter("tasks would be blamed", is_mild)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(1000)
    })]

    #[test]
    fn whatever_befalls_nodes_and_messages_only_a_tasks_own_failures_decide(
        levels in prop::collection::vec(0..6u32, 0..4),
        failures in prop::collection::vec((0..3u32, Just(TEMPORARY_EXIT)), 0..15),
        broken in prop::option::of(0..15usize),
        keep_going: bool,
        events in events(),
    ) {
        let (total, mut failures) = (levels.iter().sum::<u32>(), failures);
        let broken = broken.filter(|&task| task < failures.len().min(total as usize));
        broken.iter().for_each(|&task| failures[task] = (u32::MAX, 1));
        let mut rig = Rig::new(&levels, failures, keep_going);
        events.into_iter().for_each(|event| rig.apply(event));
        let counts = rig.run_out();
        prop_assert_eq!(rig.job.phase(), if broken.is_some() { Phase::Failed } else { Phase::Completed });
        prop_assert_eq!((counts.total, counts.succeeded), (total, rig.succeeded.len() as u32));
        prop_assert_eq!((counts.failed, counts.partial), (broken.is_some().into(), broken.is_some()));
    }
}

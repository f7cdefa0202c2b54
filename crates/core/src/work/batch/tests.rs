use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::*;
use crate::health::{Ledger, State, Subject};
use crate::model::batch::*;
use crate::model::node::{NodeStage, NodeStatus, Order, Profile};
use crate::model::record::Phase;
use crate::model::spec::{JobSpec, Nodes, Policy};
use crate::{Context, Effect, LaunchedJob, Time};

const NODES: usize = 3;

/// A job whose agents the test plays.
struct Rig {
    job: LaunchedJob,
    ledger: Ledger,
    now: Time,
    agents: [Agent; NODES],
    /// By task, how often it ends with each exit code before it succeeds.
    failures: Vec<(u32, i32)>,
    failed: BTreeMap<u32, u32>,
    /// The tasks whose success the controller has been told of.
    succeeded: BTreeSet<u32>,
}

#[derive(Default)]
struct Agent {
    status: NodeStatus,
    seen: u64,
    queue: Vec<Ticket>,
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Finish(usize),
    Report(usize),
    Kill(usize),
    Wait,
}

impl Rig {
    fn new(count: u32, failures: Vec<(u32, i32)>) -> Rig {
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
        let backlog = Backlog::new(&[count], TaskCounts::default(), BTreeMap::new(), false);
        let job = LaunchedJob::new(spec, Time(1)).with_backlog(backlog);
        let (ledger, agents, failed, succeeded) = Default::default();
        let mut rig = Rig { job, ledger, now: Time(1), agents, failures, failed, succeeded };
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
                self.agents[node].status.slots.results.push(TicketResult { serial, task, verdict });
            }
            Event::Report(node) => self.report(node),
            Event::Kill(node) => {
                let profile = Profile { name: format!("n{node}"), ranks: 1, ..Profile::default() };
                let incarnation = self.agents[node].status.incarnation + 1;
                let slots = Slots { wanted: 2, ..Slots::default() };
                let status = NodeStatus { profile, incarnation, slots, ..NodeStatus::default() };
                self.agents[node] = Agent { status, ..Agent::default() };
                self.report(node);
            }
            Event::Wait => {
                self.now = self.now + Duration::from_secs(1);
                self.job.handle_gang(
                    &mut Context { now: self.now, ledger: &mut self.ledger },
                    |gang, cx| gang.handle_timeout(cx),
                );
                self.obey();
            }
        }
    }

    fn report(&mut self, node: usize) {
        let agent = &mut self.agents[node];
        agent.status.sequence += 1;
        for result in &agent.status.slots.results {
            match result.verdict {
                Verdict::Succeeded => _ = self.succeeded.insert(result.task),
                Verdict::Failed(_) => *self.failed.entry(result.task).or_default() += 1,
                _ => {}
            }
        }
        let status = agent.status.clone();
        agent.status.slots.results.clear();
        self.send(status);
    }

    fn send(&mut self, status: NodeStatus) {
        self.job
            .handle_gang(&mut Context { now: self.now, ledger: &mut self.ledger }, |gang, cx| {
                gang.handle_connected(cx, status)
            });
        self.obey();
    }

    fn obey(&mut self) {
        while let Some(effect) = self.job.poll_effect() {
            let Effect::Order { node, order, .. } = effect else { continue };
            let at =
                self.agents.iter().position(|agent| agent.status.profile.id() == node).unwrap();
            match order {
                Order::Work(work) => self.work(at, work),
                Order::Stop { generation, .. } => {
                    (self.agents[at].status.generation, self.agents[at].status.stage) =
                        (generation, NodeStage::Idle)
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
            self.agents[node].queue.push(ticket);
        }
        let agent = &mut self.agents[node];
        (agent.seen, agent.status.generation, agent.status.stage) =
            (work.issued, work.generation, NodeStage::Running);
    }

    fn run_out(&mut self) -> TaskCounts {
        for _ in 0..500 {
            let turns = (0..NODES).flat_map(|node| [Event::Finish(node), Event::Report(node)]);
            turns.chain([Event::Wait]).for_each(|event| self.apply(event));
            if self.job.gang().phase().has_ended() {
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
        let mut rig = Rig::new(1, vec![failures]);
        rig.run_out();
        assert_eq!(
            (rig.job.gang().phase(), rig.failed[&0], rig.job.gang().stranded()),
            (phase, seen, None)
        );
    }
}

#[test]
fn a_task_that_takes_down_every_node_fails_in_the_end() {
    let mut rig = Rig::new(1, Vec::new());
    let holder = |rig: &Rig| rig.agents.iter().position(|agent| !agent.queue.is_empty());
    let kills = std::iter::from_fn(|| holder(&rig).map(|node| rig.apply(Event::Kill(node))));
    assert_eq!(kills.take(99).count(), 8);
    assert_eq!(rig.run_out().failed, 1);
}

#[test]
fn a_node_on_which_alone_tasks_fail_is_held() {
    let mut rig = Rig::new(30, Vec::new());
    for _ in 0..20 {
        let Agent { queue, status, .. } = &mut rig.agents[2];
        let fail = |Ticket { serial, task, .. }| TicketResult {
            serial,
            task,
            verdict: failure(task, TEMPORARY_EXIT),
        };
        status.slots.results.extend(queue.drain(..).map(fail));
        [Event::Report(2), Event::Wait, Event::Finish(0), Event::Report(0)]
            .into_iter()
            .for_each(|event| rig.apply(event));
    }
    let states =
        ["n0", "n2"].map(|name| rig.ledger.get(&Subject::node(name)).unwrap().state(rig.now));
    assert_eq!((states, rig.agents[2].queue.len()), ([State::Healthy, State::Held], 0));
    assert_eq!(rig.run_out().succeeded, 30);
}

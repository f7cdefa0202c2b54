//! Tests a gang's nodes in pairs before it starts, when asked to or after faults that named no rank.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Gang;
use crate::WorkContext;
use crate::diagnosis::Finding;
use crate::diagnosis::pairs::{Pairs, ROUNDS_MAX};
use crate::health::{Evidence, Subject};
use crate::model::node::{NodeId, Order};
use crate::model::pair_test::{self, PairOutcome, PairTest};
use crate::model::record::{Action, Class, Kind};
use crate::model::training::Endpoint;
use crate::wording::counted;
use crate::work::group::{Member, selection};

/// One fault that names no rank is too often chance, such as a switch's hiccup.
const UNEXPLAINED_MIN: u32 = 2;

/// None of this is stored. A controller that is restarted does without the tests, or begins them again.
#[derive(Clone, Debug, Default)]
pub(super) struct NodeTests {
    unexplained: u32,
    has_run: bool,
    run: Option<Run>,
}

#[derive(Clone, Debug, Default)]
struct Run {
    nodes: Vec<NodeId>,
    pairs: Pairs,
    rounds: u32,
    id: u64,
    current: Vec<[usize; 2]>,
    orders: BTreeMap<NodeId, PairTest>,
}

impl NodeTests {
    pub fn note_unexplained_fault(&mut self) {
        self.unexplained += 1;
    }

    pub fn is_wanted(&self) -> bool {
        self.unexplained >= UNEXPLAINED_MIN
    }

    pub fn is_running(&self) -> bool {
        self.run.is_some()
    }

    pub fn abandon(&mut self) {
        self.run = None;
    }

    pub fn order(&self, id: &NodeId, member: &Member) -> Option<Order> {
        let test = self.run.as_ref()?.orders.get(id)?;
        outcome(member, test.id).is_none().then(|| Order::Test(test.clone()))
    }
}

fn outcome(member: &Member, test: u64) -> Option<PairOutcome> {
    member.status.tested.as_ref().filter(|tested| tested.id == test).map(|own| own.outcome.clone())
}

/// Where `partner` reaches `member`. It is empty if both are on the controller's machine.
fn address(member: &Member, partner: &Member) -> String {
    let own = &member.status.profile.address;
    if own.is_empty() { partner.status.profile.controller_address.clone() } else { own.clone() }
}

impl Gang {
    /// Begins the tests if they are due. Returns whether they are under way.
    pub(super) fn begin_node_tests(&mut self, cx: &mut WorkContext<'_>) -> bool {
        let tests = &mut self.node_tests;
        let is_asked = self.spec.policy.tests_nodes && self.group.launches == 0 && !tests.has_run;
        if !is_asked && !tests.is_wanted() {
            return false;
        }
        (tests.unexplained, tests.has_run) = (0, true);
        let usable = self
            .group
            .members
            .iter()
            .filter(|(_, m)| m.has_reported && selection::objection(m, cx).is_none());
        let nodes: Vec<NodeId> = usable.map(|(id, _)| id.clone()).collect();
        if nodes.len() < 2 {
            cx.notice("the nodes are not tested, since a test takes two".into());
            return false;
        }
        let why = if is_asked { "" } else { ", since faults that name no rank have repeated" };
        cx.notice(format!("testing {} nodes in pairs{why}", nodes.len()));
        tests.run = Some(Run { nodes, ..Run::default() });
        self.last_call_at = None;
        self.follow_node_tests(cx);
        true
    }

    /// Takes in the results of a round once all have come, and begins the next.
    pub(super) fn follow_node_tests(&mut self, cx: &mut WorkContext<'_>) {
        let (Some(run), members) = (&mut self.node_tests.run, &self.group.members) else { return };
        let result = |node: usize| match members.get(&run.nodes[node]) {
            Some(member) => outcome(member, run.id),
            None => Some(PairOutcome::Void("a node has left".into())),
        };
        let both =
            |&[one, other]: &[usize; 2]| Some(([one, other], [result(one)?, result(other)?]));
        let Some(results) = run.current.iter().map(both).collect::<Option<Vec<_>>>() else {
            return;
        };
        results.into_iter().for_each(|(pair, outcomes)| run.pairs.record(pair, outcomes));

        let is_whole = run.nodes.iter().all(|id| members.contains_key(id));
        run.current = run.pairs.next_round(run.nodes.len());
        if run.current.is_empty() || run.rounds == ROUNDS_MAX || !is_whole {
            return self.end_node_tests(cx);
        }
        // Agents may remember the tests of an earlier controller, so the ids follow the clock.
        (run.rounds, run.id) = (run.rounds + 1, cx.now.0.max(run.id + 1));
        run.orders.clear();
        for pair in &run.current {
            let [first, second] = pair.map(|node| &members[&run.nodes[node]]);
            let ranks = [first, second].map(|member| member.status.profile.ranks);
            let store =
                Endpoint { host: address(first, second), port: first.status.profile.beacon_port };
            for (member, partner, first_rank) in [(first, second, 0), (second, first, ranks[0])] {
                let test = PairTest {
                    id: run.id,
                    first_rank,
                    world_size: ranks[0] + ranks[1],
                    store: store.clone(),
                    address: address(member, partner),
                    bad_devices: selection::bad_devices(member, cx),
                };
                run.orders.insert(member.status.profile.id(), test);
            }
        }
        self.deadline = Some(cx.now + pair_test::TIMEOUT + self.spec.nodes.lease);
        self.remind(cx, |_, _| true);
    }

    /// Holds the nodes that are known to be bad, and goes on with the rendezvous.
    pub(super) fn end_node_tests(&mut self, cx: &mut WorkContext<'_>) {
        let Some(Run { nodes, pairs, .. }) = self.node_tests.run.take() else { return };
        let bad = pairs.bad();
        for (node, why) in &bad {
            let Some(member) = self.group.members.get(&nodes[*node]) else { continue };
            let (name, reason) = (
                member.name().to_owned(),
                format!("{}: it failed a test in pairs", self.spec.name),
            );
            self.blame.record_fault(
                cx,
                &self.group,
                Subject::node(&name),
                Evidence::Strong,
                &reason,
            );
            let evidence = format!("{name} failed a test in pairs: {why}");
            let finding = Finding::new(Kind::Node, Class::Watch, evidence, Duration::ZERO);
            cx.record_incident(finding, name, Action::None, false);
        }
        match pairs.obstacle() {
            Some(why) if bad.is_empty() => {
                cx.notice(format!("the test in pairs could not tell the nodes apart: {why}"))
            }
            _ => cx.notice(format!(
                "{} of {} passed the test in pairs",
                pairs.good().len(),
                counted(nodes.len() as u64, "node")
            )),
        }
        self.deadline = Some(cx.now + self.rendezvous_timeout());
        cx.save();
        self.rendezvous(cx, true);
    }
}

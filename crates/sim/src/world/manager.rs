//! Models a job's own manager, and the other operator that owns a foreign job's pods.

use std::time::Duration;

use remuster_core::diagnosis::Finding;
use remuster_core::model::manager::{
    Call, FaultType, ManagerSignal, Member, Order, Outbox, Outcome, Report, Roster, Timing,
};
use remuster_core::model::record::{Class, Kind, Strategy};
use remuster_core::work::managed::Managed;
use remuster_core::{Time, WorkContext};

use super::environment::{Environment, Fault};

pub struct Manager {
    /// The id of the pod that the manager runs in.
    master: Option<String>,
    is_subscribed: bool,
    outbox: Outbox,
    /// The number of the last order that it has dealt with.
    heard: u64,
    timing: Timing,
    /// Whether the manager has been told to kill the job, so that its pod is to exit.
    pub is_killed: bool,
    /// When training is done, unless a recovery is under way.
    pub done_at: Time,
}

impl Manager {
    pub fn new(env: &mut Environment) -> Manager {
        let settle = Duration::from_secs(env.pick(&[0, 2]));
        Manager {
            master: None,
            is_subscribed: false,
            outbox: Outbox::default(),
            heard: 0,
            timing: Timing { settle, report: Duration::from_secs(30) },
            is_killed: false,
            done_at: Time(env.rng.u64(50_000..90_000)),
        }
    }

    pub fn take_outbox(&mut self, outbox: Outbox) {
        self.outbox = outbox;
    }

    pub fn disconnect(&mut self) {
        self.is_subscribed = false;
    }

    /// Returns the manager's next calls. `master` is the master pod's id, if it runs and can reach the
    /// controller.
    pub fn poll_calls(
        &mut self,
        env: &mut Environment,
        master: Option<String>,
        ranks: u32,
    ) -> Vec<Call> {
        if self.master != master {
            self.master = master;
            self.is_killed = false;
            if std::mem::take(&mut self.is_subscribed) {
                return vec![Call::Unsubscribe];
            }
        }
        if self.master.is_none() || env.rng.bool() {
            return Vec::new();
        }
        if !std::mem::replace(&mut self.is_subscribed, true) {
            self.heard = 0;
            self.outbox.orders.clear();
            return vec![Call::Init, Call::Register, Call::Subscribe(self.timing)];
        }
        let mut calls = Vec::new();
        if env.happens(Fault::ManagerReport) {
            let kind = env.pick(&[FaultType::Normal, FaultType::Memory, FaultType::Network]);
            let report = Report::Faults(vec![(env.rng.u32(..ranks), kind)]);
            calls.push(Call::Report(report, self.heard));
        }
        if let Some(order) = self.outbox.orders.iter().find(|order| order.number > self.heard) {
            self.heard = order.number;
            self.is_subscribed = order.signal != ManagerSignal::Close;
            self.is_killed |= order.signal == ManagerSignal::Kill;
            let report = match env.happens(Fault::ManagerError) {
                true => wrong_answer(env, ranks),
                false => answer(order),
            };
            calls.push(Call::Read(order.number));
            calls.extend(report.map(|report| Call::Report(report, order.number)));
            calls.extend((!self.is_subscribed).then_some(Call::Unsubscribe));
        }
        calls
    }
}

fn answer(order: &Order) -> Option<Report> {
    Some(match order.signal {
        ManagerSignal::PreExit => Report::Faults(order.ranks.clone()),
        ManagerSignal::Stop => Report::Stopped { ready: true },
        ManagerSignal::Faults | ManagerSignal::BackupRuns => Report::Offer(Strategy::ALL.into()),
        ManagerSignal::Use(..) | ManagerSignal::Save | ManagerSignal::Isolate => {
            Report::Status { strategy: None, outcome: Outcome::Succeeded }
        }
        _ => return None,
    })
}

/// A failure, a report that does not fit the order, or silence.
fn wrong_answer(env: &mut Environment, ranks: u32) -> Option<Report> {
    let status = |outcome| Some(Report::Status { strategy: None, outcome });
    let answers = [
        Some(Report::Stopped { ready: env.rng.bool() }),
        Some(Report::Offer(Strategy::ALL[env.rng.usize(..7)..].into())),
        status(Outcome::Recoverable),
        status(Outcome::Failed { code: 406, broken: env.rng.bool() }),
        status(Outcome::Isolate(vec![env.rng.u32(..ranks)])),
        None,
    ];
    env.pick(&answers)
}

/// Recreates a job's missing pods, as Volcano or the Ascend operator would.
pub struct Operator {
    pub roster: Roster,
    /// The pod ranks that have no pod, each with when it gets another.
    missing: Vec<(u32, Time)>,
}

impl Operator {
    pub fn new(env: &mut Environment) -> Operator {
        let count = env.rng.u32(2..=4);
        let roster = Roster { widths: vec![2; count as usize], ..Roster::default() };
        Operator { roster, missing: (0..count).map(|pod| (pod, env.now)).collect() }
    }

    pub fn tick(&mut self, env: &mut Environment, cx: &mut WorkContext<'_>, managed: &mut Managed) {
        let mut gone: Vec<String> = managed.evicted(&self.roster).map(str::to_owned).collect();
        if let Some(member) = env.rng.choice(&self.roster.members)
            && env.happens(Fault::PodFailure)
        {
            let finding = Finding::new(Kind::Exit, Class::User, "failed".into(), Duration::ZERO);
            managed.handle_lost(cx, &self.roster, member, finding);
            gone.push(member.id.clone());
        }
        for member in self.roster.members.extract_if(.., |member| gone.contains(&member.id)) {
            self.missing.push((member.pod, env.within(25_000)));
        }
        for (pod, _) in self.missing.extract_if(.., |(_, at)| *at <= cx.now) {
            self.roster.members.push(Member {
                pod,
                id: env.next_serial().to_string(),
                node: env.nodes[env.rng.usize(..env.nodes.len())].name.clone(),
                devices: Some(vec!["0".into(), "1".into()]),
                running: true,
                ..Member::default()
            });
        }
        managed.advance(cx, &self.roster);
    }
}

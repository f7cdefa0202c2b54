//! One round of recovery up to the manager's offer of strategies, and the round's incident.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::faults::{Fault, Source, hardware_faults};
use super::{
    FaultType, Managed, ManagerSignal, ManagerStrategy, Outcome, Refusal, Report, Roster,
    send_outbox,
};
use crate::budget::Payer;
use crate::diagnosis::Finding;
use crate::model::record::{Action, Incident, RecoveryPhase, Strategy, Try};
use crate::model::time::Span;
use crate::{Time, WorkContext};

/// A device's fault that has not cleared within this time is not going to.
const CLEARING_TIMEOUT: Duration = Duration::from_secs(15);
const PASSING_AGE_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Stopping,
    /// Waiting for faults of devices to clear, so that their pods can stay.
    Clearing,
    Settling,
    Offering,
    /// Waiting for the network to settle before a collective is retried.
    Resting,
    /// Waiting for a new pod, which would spare the job from shrinking.
    Awaiting,
    Using,
    /// Training goes on, with pods missing.
    Shrunk,
    /// Waiting for the manager to read its last order.
    Exiting,
    Restarting,
    /// The last three steps belong to a hot switch. They wait for the backup pod to run, for the ranks to
    /// pause, and for the old pod to go.
    Preparing,
    Pausing,
    Leaving,
}

#[derive(Clone, Debug)]
pub(super) struct Round {
    pub step: Step,
    /// How many steps the round has taken.
    pub steps: u64,
    pub deadline: Option<Time>,
    /// The faults that the round deals with.
    pub faults: Vec<Fault>,
    pub ranks: Vec<(u32, FaultType)>,
    /// By pod rank, the id that each faulty pod had.
    pub pods: BTreeMap<u32, String>,
    /// The faulty pods that may recover in place. `leaving` has those that have been told to exit.
    pub staying: BTreeSet<u32>,
    pub leaving: BTreeSet<u32>,
    /// The pod ranks whose new pod has been lost too. Only the manager knows whether that pod had joined.
    pub relapsed: BTreeSet<u32>,
    pub replaced_by: Option<Time>,
    pub offered: Vec<Strategy>,
    pub tried: Vec<Strategy>,
    pub strategy: Option<ManagerStrategy>,
    /// Whether a new pod has come in time to spare the job from shrinking, once that is known.
    pub was_replaced: Option<bool>,
    pub has_isolated: bool,
    /// The subscription has been ended.
    pub is_closed: bool,
    pub switched: Option<(String, u32)>,
    /// The number of its incident.
    pub incident: u32,
    /// The source of its first cause, and who pays if all pods have to start again.
    pub cause: (Source, Payer),
}

impl Round {
    /// Opens the round's incident, which began at `since`.
    pub fn new(cx: &mut WorkContext<'_>, roster: &Roster, cause: &Fault, since: Time) -> Round {
        let incident = cx.journal.draft(cx.now, cause.finding.clone(), None);
        let gpus = roster.widths.iter().sum();
        let incident =
            cx.journal.open(Incident { action: Action::Resume, at_ms: since, gpus, ..incident });
        let mut round = Round {
            step: Step::Stopping,
            steps: 0,
            deadline: None,
            faults: Vec::new(),
            ranks: Vec::new(),
            pods: BTreeMap::new(),
            staying: BTreeSet::new(),
            leaving: BTreeSet::new(),
            relapsed: BTreeSet::new(),
            replaced_by: None,
            offered: Vec::new(),
            tried: Vec::new(),
            strategy: None,
            was_replaced: None,
            has_isolated: false,
            is_closed: false,
            switched: None,
            incident,
            cause: (cause.source, cause.payer()),
        };
        round.blame(cx, cause);
        cx.journal
            .get(incident)
            .map(Incident::headline)
            .into_iter()
            .for_each(|line| cx.notice(line));
        round
    }

    fn blame(&mut self, cx: &mut WorkContext<'_>, cause: &Fault) {
        let Finding { kind, class, evidence, detail, hint, exit_code, .. } = cause.finding.clone();
        let node = Some(cause.node.clone()).filter(|node| !node.is_empty());
        let nodes = Vec::from_iter(node.clone());
        let rank = Some(cause.rank);
        cx.journal.update(self.incident, |incident| {
            *incident = Incident {
                kind,
                class,
                evidence,
                detail,
                hint,
                exit_code,
                node,
                nodes,
                rank,
                ..incident.clone()
            }
        });
        self.cause = (cause.source, cause.payer());
    }

    /// Returns whether the round already deals with `fault`. If so, `fault` may become its recorded cause.
    pub fn absorb(&mut self, cx: &mut WorkContext<'_>, fault: &Fault) -> bool {
        // A rank that is being retried may yet die, which is a new fault.
        let is_announced =
            |&(rank, kind): &(u32, FaultType)| rank == fault.rank && kind >= fault.kind;
        let (is_old, leaves) =
            (self.pods.get(&fault.pod) == Some(&fault.id), self.leaving.contains(&fault.pod));
        if leaves && !is_old && fault.source == Source::Pod {
            self.relapsed.insert(fault.pod);
        }
        let covers = match fault.source {
            // A replacement pod stays on its hardware whatever this round does, so the fault needs its own
            // round.
            Source::Hardware(level) if !level.passes() && !is_old && self.step != Step::Exiting => {
                false
            }
            _ if self.strategy == Some(ManagerStrategy::Exit) => true,
            Source::Manager if self.relapsed.contains(&fault.pod) => false,
            _ if leaves => true,
            Source::Manager => self.ranks.iter().any(is_announced),
            Source::Hardware(level) => level.passes() && self.ranks.iter().any(is_announced),
            Source::Pod => false,
        };
        if covers && fault.source > self.cause.0 && is_old {
            self.blame(cx, fault);
        }
        covers
    }

    /// Moves the incident on to `phase`, which counts as downtime.
    pub fn enter(&self, cx: &mut WorkContext<'_>, phase: RecoveryPhase) {
        cx.journal.enter_phase(self.incident, phase, cx.now);
    }

    pub fn adopt(&mut self, cx: &mut WorkContext<'_>, strategy: ManagerStrategy) {
        tracing::info!(strategy = %strategy.strategy(), "chose a strategy");
        self.strategy = Some(strategy);
        cx.journal.update(self.incident, |incident| incident.strategy = Some(strategy.strategy()));
    }

    pub fn fall(&mut self, cx: &mut WorkContext<'_>, strategy: Strategy, error: String) {
        self.tried.push(strategy);
        cx.journal.update(self.incident, |incident| incident.tried.push(Try { strategy, error }));
    }

    /// Lists the faulty ranks, counting every rank of a pod that does not stay.
    pub fn widen(&mut self, roster: &Roster) {
        let own = self.faults.iter().filter(|fault| self.staying.contains(&fault.pod));
        let whole = self.pods.keys().filter(|pod| !self.staying.contains(pod));
        let ranks: BTreeSet<u32> =
            own.map(|fault| fault.rank).chain(whole.flat_map(|&pod| roster.ranks(pod))).collect();
        self.ranks = ranks.into_iter().map(|rank| (rank, FaultType::Normal)).collect();
    }

    pub fn is_retryable(&self) -> bool {
        self.ranks.iter().all(|&(_, kind)| kind != FaultType::Normal)
    }

    pub fn is_replaced(&self, roster: &Roster, pod: u32) -> bool {
        let member = roster.holder(pod).filter(|member| member.running);
        member.is_some_and(|member| self.pods.get(&pod) != Some(&member.id))
    }

    pub fn is_whole_again(&self, roster: &Roster) -> bool {
        roster.is_running() && self.leaving.iter().all(|&pod| self.is_replaced(roster, pod))
    }
}

/// Each faulty rank once, with its worst type of fault.
fn ranks_of(faults: &[Fault]) -> Vec<(u32, FaultType)> {
    let worst: BTreeSet<_> = faults.iter().map(|fault| (fault.rank, fault.kind)).collect();
    Vec::from_iter(BTreeMap::from_iter(worst))
}

impl Managed {
    pub(super) fn round(&mut self) -> &mut Round {
        self.round.as_mut().expect("a round is under way")
    }

    pub(super) fn step(
        &mut self,
        cx: &mut WorkContext<'_>,
        step: Step,
        patience: Option<Duration>,
    ) {
        let round = self.round();
        (round.step, round.steps) = (step, round.steps + 1);
        round.deadline = patience.map(|patience| cx.now + patience);
        cx.save();
    }

    /// Gives an order, and waits in `step` for its answer.
    pub(super) fn ask(
        &mut self,
        cx: &mut WorkContext<'_>,
        step: Step,
        signal: ManagerSignal,
        pods: Vec<u32>,
    ) {
        let ranks = self.round().ranks.clone();
        self.order(cx, signal, ranks, pods);
        self.step(cx, step, Some(self.timing.report));
    }

    pub(super) fn begin_round(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        let first =
            self.faults.iter().max_by_key(|fault| (fault.source, std::cmp::Reverse(fault.at)));
        let Some(first) = first.cloned() else { return };
        let mut round = Round::new(cx, roster, &first, first.at);
        cx.journal.enter_phase(round.incident, RecoveryPhase::Detect, first.at);
        // A job that has shrunk has no copy of its state to spare.
        if let Some(shrunk) = self.round.take() {
            (round.pods, round.leaving) = (shrunk.pods, shrunk.leaving);
            round.tried.push(Strategy::ElasticTraining);
            cx.journal.close(shrunk.incident);
        } else {
            self.evicted.retain(|(_, sick)| *sick || roster.is_own || self.terms.reschedules);
        }
        (self.round, self.begin_at, self.outbox.tag) = (Some(round), None, None);
        if self.best() == Strategy::Dump {
            self.gather_faults(cx);
            let round = self.round();
            round.enter(cx, RecoveryPhase::Save);
            round.adopt(cx, ManagerStrategy::Dump);
            round.ranks = ranks_of(&round.faults);
            let pods = round.pods.keys().copied().collect();
            self.ask(cx, Step::Using, ManagerSignal::Save, pods);
        } else {
            self.round().enter(cx, RecoveryPhase::Stop);
            self.order(cx, ManagerSignal::Stop, ranks_of(&self.faults), Vec::new());
            self.step(cx, Step::Stopping, Some(self.timing.report));
        }
    }

    /// Moves the queued faults into the current round.
    pub(super) fn gather_faults(&mut self, cx: &mut WorkContext<'_>) {
        (self.begin_at, self.pre_exit_at) = (None, None);
        for fault in std::mem::take(&mut self.faults) {
            let round = self.round();
            round.pods.entry(fault.pod).or_insert(fault.id.clone());
            if fault.source > round.cause.0 {
                round.blame(cx, &fault);
            }
            round.faults.push(fault);
        }
    }

    /// Takes in the manager's answer. A report that does not answer the last order is early, late or
    /// repeated, and is dropped.
    pub(super) fn take_answer(
        &mut self,
        cx: &mut WorkContext<'_>,
        roster: &Roster,
        report: Report,
        sent: u64,
    ) -> Result<(), Refusal> {
        if let Report::Status { outcome: Outcome::Isolate(ranks), .. } = &report
            && let Some(&rank) = ranks.iter().find(|&&rank| roster.pod_of(rank).is_none())
        {
            return Err(Refusal::NoSuchRank(rank));
        }
        let asked = self.outbox.orders.iter().rfind(|order| order.signal.is_answered());
        let asked = asked.map(|order| order.number);
        let Some(round) = self.round.as_ref().filter(|_| asked.is_none_or(|own| own <= sent))
        else {
            return Ok(());
        };
        let fits = match (&report, round.step) {
            (Report::Stopped { .. }, Step::Stopping) => true,
            (Report::Offer(_), Step::Offering | Step::Pausing) => true,
            (Report::Status { strategy, outcome }, Step::Using) => {
                let own = round.strategy.map(|own| {
                    if own == ManagerStrategy::InPlace { ManagerStrategy::Recover } else { own }
                });
                let is_repeat = round.has_isolated && matches!(outcome, Outcome::Isolate(_));
                (strategy.is_none() || *strategy == own || *strategy == Some(ManagerStrategy::Exit))
                    && !is_repeat
            }
            _ => false,
        };
        if !fits {
            return Ok(());
        }
        let step = round.step;
        self.outbox.answered = asked.unwrap_or(self.outbox.answered);
        self.outbox.orders.retain(|order| !order.signal.is_answered());
        send_outbox(cx);
        match report {
            Report::Stopped { ready: false } => {
                self.kill(cx, "its processes were not ready to stop")
            }
            Report::Stopped { ready: true } => self.weigh_faults(cx, roster),
            Report::Offer(offered) if step == Step::Pausing => {
                self.take_switch_offer(cx, roster, &offered)
            }
            Report::Offer(offered) => {
                self.round().offered = offered;
                self.admit_late_faults(cx, roster);
            }
            Report::Status { strategy: Some(ManagerStrategy::Exit), .. } => {
                self.give_up(cx, Some("its manager has asked to exit".into()))
            }
            Report::Status { outcome, .. } => self.take_status(cx, roster, outcome),
            Report::Faults(_) => {}
        }
        Ok(())
    }

    /// Chooses a strategy for the round's faults and for those that have come in before the offer. MindIO
    /// reports again after it has been told the faulty ranks, and then waits for all that it has reported.
    fn admit_late_faults(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        // A new pod that has failed in its turn needs a round of its own.
        let pods = self.round().pods.clone();
        let is_of_new_pod =
            |fault: &mut Fault| pods.get(&fault.pod).is_some_and(|id| *id != fault.id);
        let later: Vec<Fault> = self.faults.extract_if(.., is_of_new_pod).collect();
        let begin_at = self.begin_at;
        let late: BTreeSet<FaultType> = self.faults.iter().map(|fault| fault.kind).collect();
        let round = self.round();
        if late.is_empty() {
            self.choose(cx, roster);
        } else if !round.is_retryable() {
            self.take_in_faults(cx, roster);
            self.expel(cx, roster);
            self.choose(cx, roster);
        } else if round.ranks.iter().all(|(_, kind)| late == [*kind].into()) {
            self.gather_faults(cx);
            let round = self.round();
            round.ranks = ranks_of(&round.faults);
            self.choose(cx, roster);
        } else {
            // No retry can succeed now, and the manager has to be told so.
            self.weigh_faults(cx, roster);
        }
        if !later.is_empty() {
            self.faults.extend(later);
            self.begin_at = begin_at;
        }
    }

    /// Decides between a retry and a recovery, once the ranks have stopped or a retry has failed.
    pub(super) fn weigh_faults(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        self.gather_faults(cx);
        let retries = self.terms.strategies.contains(&Strategy::Retry);
        let in_place = self.terms.strategies.contains(&Strategy::RecoverInPlace);
        let round = self.round();
        round.ranks = ranks_of(&round.faults);
        let kinds: BTreeSet<FaultType> = round.faults.iter().map(|fault| fault.kind).collect();
        if retries && round.tried.is_empty() && kinds.len() == 1 && round.is_retryable() {
            return self.ask(cx, Step::Offering, ManagerSignal::Faults, Vec::new());
        }
        if in_place && !round.tried.contains(&Strategy::ElasticTraining) {
            round.staying = may_stay(cx.now, roster, &round.faults);
        }
        self.step(cx, Step::Clearing, Some(CLEARING_TIMEOUT));
    }

    /// Tells the manager of the faulty ranks, and has the pods that cannot stay replaced.
    fn announce(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        self.take_in_faults(cx, roster);
        let pods = self.expel(cx, roster);
        self.ask(cx, Step::Offering, ManagerSignal::Faults, pods);
    }

    /// Adds the queued faults to a round that does not retry. Pods stay only if those change nothing for them.
    fn take_in_faults(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        let known = self.round().pods.len();
        let worse: BTreeSet<u32> =
            self.faults.iter().filter(|f| !f.is_reported()).map(|f| f.pod).collect();
        self.gather_faults(cx);
        let round = self.round();
        let is_confined = round.pods.len() == known;
        round.staying.retain(|pod| is_confined && !worse.contains(pod));
        round.widen(roster);
    }

    /// Has the faulty pods that do not stay replaced. Returns those of them that still exist.
    pub(super) fn expel(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) -> Vec<u32> {
        let timeout = self.terms.replacement_timeout;
        let round = self.round();
        round.enter(cx, RecoveryPhase::Start);
        let going = round.pods.iter().filter(|(pod, _)| !round.staying.contains(pod));
        let going: Vec<(u32, String)> = going.map(|(&pod, id)| (pod, id.clone())).collect();
        round.leaving.extend(going.iter().map(|&(pod, _)| pod));
        round.replaced_by = (!going.is_empty()).then(|| cx.now + timeout);
        let going = going.into_iter().filter(|(_, id)| roster.has(id));
        // The manager runs in the master, and may yet have to save.
        going
            .map(|(pod, id)| {
                if pod != 0 {
                    self.evict(id, false);
                }
                pod
            })
            .collect()
    }

    pub(super) fn evict(&mut self, id: String, sick: bool) {
        if self.evicted.iter().all(|(own, _)| *own != id) {
            self.evicted.push((id, sick));
        }
    }

    /// Takes the step that the pods and the time allow.
    pub(super) fn follow_round(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        let Some(round) = &mut self.round else { return };
        let (now, step) = (cx.now, round.step);
        let is_late = round.deadline.is_some_and(|deadline| deadline <= now);
        let is_headless = self.master.as_ref().is_some_and(|master| !roster.has(master));
        if is_headless && self.awaited_until.is_some_and(|at| at <= now) && step != Step::Restarting
        {
            return self.abandon(cx, roster, "its manager has gone with its master pod");
        }
        if round.is_whole_again(roster) {
            round.replaced_by = None;
        }
        match step {
            Step::Clearing => {
                let ailing = hardware_faults(cx, roster).into_iter();
                let ailing =
                    ailing.filter(|f| matches!(f.source, Source::Hardware(l) if l.stops_work()));
                let ailing: BTreeSet<u32> = ailing.map(|fault| fault.pod).collect();
                if is_late || round.staying.is_disjoint(&ailing) {
                    round.staying.retain(|pod| !ailing.contains(pod));
                    self.step(cx, Step::Settling, Some(self.timing.settle));
                }
            }
            Step::Settling if is_late => self.announce(cx, roster),
            Step::Resting if is_late => self.begin_strategy(cx, roster, ManagerStrategy::Retry),
            Step::Awaiting => {
                let was_replaced = round.leaving.iter().any(|&pod| round.is_replaced(roster, pod));
                if was_replaced || is_late {
                    round.was_replaced = Some(was_replaced);
                    self.choose(cx, roster);
                }
            }
            Step::Shrunk if round.is_whole_again(roster) => {
                self.begin_strategy(cx, roster, ManagerStrategy::Grow)
            }
            Step::Using
                if round.strategy == Some(ManagerStrategy::Recover)
                    && round.replaced_by.is_some_and(|at| at <= now) =>
            {
                self.miss_replacement(cx, roster)
            }
            Step::Exiting | Step::Restarting => self.follow_ending(cx, roster, is_late),
            Step::Preparing | Step::Pausing | Step::Leaving => {
                self.follow_switch(cx, roster, is_late)
            }
            Step::Stopping | Step::Offering | Step::Using if is_late => {
                let why =
                    format!("its manager has not reported within {}", Span(self.timing.report));
                match (round.strategy, round.has_isolated) {
                    (Some(ManagerStrategy::Migrate), _) => self.fail_switch(cx, roster, why),
                    (Some(ManagerStrategy::Shrink), false) => self.next_strategy(cx, roster, why),
                    _ => self.give_up(cx, Some(why)),
                }
            }
            _ => {}
        }
    }
}

/// The pods whose processes may be started again where they are.
fn may_stay(now: Time, roster: &Roster, faults: &[Fault]) -> BTreeSet<u32> {
    let reported: BTreeSet<u32> =
        faults.iter().filter(|f| f.is_reported()).map(|f| f.pod).collect();
    let of_hardware = |pod| faults.iter().any(|fault| fault.pod == pod && !fault.is_reported());
    let rules_out = |fault: &&Fault| match fault.source {
        _ if !roster.has(&fault.id) => true,
        Source::Manager => reported.len() > 1 && !of_hardware(fault.pod),
        Source::Pod => true,
        Source::Hardware(level) => !level.passes() || now - fault.at >= PASSING_AGE_MAX,
    };
    let ruled_out: BTreeSet<u32> = faults.iter().filter(rules_out).map(|fault| fault.pod).collect();
    let pods = faults.iter().map(|fault| fault.pod).filter(|pod| !ruled_out.contains(pod));
    pods.filter(|_| !ruled_out.contains(&0)).collect()
}

stored! {
    enum Step {
        "Stopping" => Stopping,
        "Clearing" => Clearing,
        "Settling" => Settling,
        "Offering" => Offering,
        "Resting" => Resting,
        "Awaiting" => Awaiting,
        "Using" => Using,
        "Shrunk" => Shrunk,
        "Exiting" => Exiting,
        "Restarting" => Restarting,
        "Preparing" => Preparing,
        "Pausing" => Pausing,
        "Leaving" => Leaving,
    }
}

stored! {
    struct Round {
        "step" => step: Step,
        "steps" => steps: u64,
        "deadline" => deadline: Option<Time>,
        "faults" => faults: Vec<Fault>,
        "ranks" => ranks: Vec<(u32, FaultType)>,
        "pods" => pods: BTreeMap<u32, String>,
        "staying" => staying: BTreeSet<u32>,
        "leaving" => leaving: BTreeSet<u32>,
        #[serde(default)] "relapsed" => relapsed: BTreeSet<u32>,
        "replaced_by" => replaced_by: Option<Time>,
        "offered" => offered: Vec<Strategy>,
        "tried" => tried: Vec<Strategy>,
        "way" => strategy: Option<ManagerStrategy>,
        "was_replaced" => was_replaced: Option<bool>,
        "has_isolated" => has_isolated: bool,
        "is_closed" => is_closed: bool,
        "switched" => switched: Option<(String, u32)>,
        "incident" => incident: u32,
        "cause" => cause: (Source, Payer),
    }
}

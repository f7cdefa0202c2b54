//! The recovery of a job whose ranks have a *manager* of their own, as MindCluster's have.
//!
//! ```text
//! fault -> Stopping -> [Clearing] -> [Settling] -> Offering -> Using <-> Shrunk -> over
//!                                                                | it fails: the next strategy
//! sick pod -> Preparing -> Pausing -> Leaving -> Using           `-> Exiting -> Restarting
//! ```
//!
//! A gang's round goes by what agents see of each rank. Here only the manager sees them, and speaks
//! for all. The strategy comes from the same ladder, and the ledger and the record are the same.
//!
//! Whoever holds the pods feeds it, stores it, and then makes the
//! pods agree with [`Managed::evicted`] and [`Managed::switched`].

mod endings;
mod faults;
mod round;
mod strategies;
mod switch;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::Duration;

use self::faults::{Fault, Source};
use self::round::{Round, Step};
use crate::budget::Payer;
use crate::diagnosis::Finding;
use crate::model::manager::*;
use crate::model::record::Strategy;
use crate::model::spec::OnSick;
use crate::{Effect, Time, WorkContext};

/// A manager that lives subscribes again within a second, or within ten of finding a new server.
const RETURN_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_CONTACT: Duration = Duration::from_secs(30);
/// The most orders that are kept for a manager that stays away.
const ORDERS_MAX: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
enum Standing {
    #[default]
    Unmet,
    Initialised,
    Registered,
}

#[derive(Clone, Debug)]
pub struct Managed {
    terms: Terms,
    timing: Timing,
    standing: Standing,
    /// The id of the master pod when the manager was last heard from. The manager runs in that pod.
    master: Option<String>,
    outbox: Outbox,
    /// The faults that no round has dealt with yet.
    faults: Vec<Fault>,
    /// When the pods that a hardware fault has hit are told to exit. `begin_at` is when the next round
    /// begins.
    pre_exit_at: Option<Time>,
    begin_at: Option<Time>,
    /// The hardware faults that were last seen, each with its rank.
    seen: BTreeSet<(u32, FaultType, Source)>,
    round: Option<Round>,
    /// The ids of the pods that are to be deleted, each with a flag that is true if the pod is sick.
    evicted: Vec<(String, bool)>,
    /// The pod ranks that have been hot-switched, each with the node that it left.
    switched: Vec<(u32, String)>,
    switching_is_off: bool,
    result: Option<(Strategy, bool)>,
    /// While no manager is subscribed, the time by which a live one should have subscribed again.
    awaited_until: Option<Time>,
    /// The fault for which all of the job's own pods are to run again, and who pays.
    restart: Option<(Finding, Payer)>,
}

impl Managed {
    pub fn new(terms: Terms) -> Managed {
        Managed {
            switching_is_off: !terms.can_switch,
            terms,
            timing: Timing::default(),
            standing: Standing::Unmet,
            master: None,
            outbox: Outbox::default(),
            faults: Vec::new(),
            pre_exit_at: None,
            begin_at: None,
            seen: BTreeSet::new(),
            round: None,
            evicted: Vec::new(),
            switched: Vec::new(),
            result: None,
            awaited_until: Some(Time::default()),
            restart: None,
        }
    }

    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub fn is_registered(&self) -> bool {
        self.standing == Standing::Registered
    }

    /// Whether training is stopped, or `None` if no round is under way.
    pub fn is_recovering(&self) -> Option<bool> {
        self.round.as_ref().map(|round| !matches!(round.step, Step::Shrunk | Step::Preparing))
    }

    /// Whether the end of this pod is part of a recovery, even if it exits 0.
    pub fn expects_end(&self, id: &str) -> bool {
        let is_stopped = self.round.as_ref().is_some_and(|round| {
            !matches!(round.step, Step::Shrunk | Step::Preparing | Step::Restarting)
        });
        is_stopped || self.faults.iter().any(|fault| fault.id == id)
    }

    /// The pod ranks that training goes on without.
    pub fn missing(&self) -> Vec<u32> {
        let shrunk = self.round.iter().filter(|round| round.step == Step::Shrunk);
        shrunk.flat_map(|round| round.leaving.iter().copied()).collect()
    }

    /// The ids of the pods that are to be deleted.
    pub fn evicted<'a>(&'a self, roster: &Roster) -> impl Iterator<Item = &'a str> + use<'a> {
        let replaces = roster.is_own || self.terms.reschedules;
        self.evicted.iter().filter(move |(_, sick)| replaces || *sick).map(|(id, _)| &**id)
    }

    /// Takes the fault for which all of the job's own pods are to run again, and who pays. If the restart
    /// uses a retry, answer with [`Managed::handle_charged`].
    pub(crate) fn take_restart(&mut self) -> Option<(Finding, Payer)> {
        self.restart.take()
    }

    /// When to call [`Managed::advance`], even if nothing happens.
    pub fn poll_timeout(&self, now: Time) -> Option<Time> {
        let round = self.round.iter();
        let times = round.flat_map(|round| [round.deadline, round.replaced_by, self.awaited_until]);
        times.chain([self.pre_exit_at, self.begin_at]).flatten().filter(|&at| at > now).min()
    }

    /// Call this first after the state has been read back from the store.
    pub fn handle_loaded(&mut self, now: Time) {
        self.awaited_until = Some(now + FIRST_CONTACT);
    }

    pub fn handle_call(
        &mut self,
        cx: &mut WorkContext<'_>,
        roster: &Roster,
        call: Call,
    ) -> Result<(), Refusal> {
        match call {
            Call::Init if !(self.terms.recovers || self.terms.on_sick == OnSick::HotSwitch) => {
                return Err(Refusal::Off);
            }
            Call::Init => self.rise(cx, Standing::Initialised),
            Call::Register if self.standing == Standing::Unmet => {
                return Err(Refusal::Uninitialised);
            }
            Call::Register => self.rise(cx, Standing::Registered),
            _ if !self.is_registered() => return Err(Refusal::Unregistered),
            Call::Subscribe(timing) => self.subscribe(cx, roster, timing),
            Call::Unsubscribe => self.awaited_until = Some(cx.now + RETURN_TIMEOUT),
            Call::Read(number) => {
                let is_done = |order: &Order| order.number <= number && !order.signal.is_answered();
                if self.outbox.orders.extract_if(.., |order| is_done(order)).count() > 0 {
                    cx.save();
                }
            }
            Call::Report(Report::Faults(ranks), _) => {
                // It may be the manager of a new master, which has yet to subscribe.
                if self.round.is_none() {
                    self.meet(cx, roster);
                }
                self.take_faults(cx, roster, &ranks)?
            }
            Call::Report(report, sent) => self.take_answer(cx, roster, report, sent)?,
        }
        self.advance(cx, roster);
        Ok(())
    }

    /// Does what the time, the pods and the ledger now allow.
    pub fn advance(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        if !self.is_registered() {
            return;
        }
        self.evicted.retain(|(id, _)| roster.has(id));
        self.review_hardware(cx, roster);
        // One step may allow the next, but none leads back without a report.
        loop {
            let before = self.outbox.last + self.round.as_ref().map_or(0, |round| round.steps);
            self.follow_round(cx, roster);
            self.follow_faults(cx, roster);
            if before == self.outbox.last + self.round.as_ref().map_or(0, |round| round.steps) {
                return self.check_invariants();
            }
        }
    }

    fn check_invariants(&self) {
        let Outbox { orders, last, .. } = &self.outbox;
        debug_assert!(orders.is_sorted_by(|earlier, later| earlier.number < later.number));
        debug_assert!(orders.iter().all(|order| order.number <= *last));
        debug_assert!(orders.iter().filter(|order| order.signal.is_answered()).count() <= 1);
        if let Some(round) = &self.round {
            let may_last = matches!(round.step, Step::Shrunk | Step::Restarting);
            debug_assert!(may_last || round.deadline.is_some(), "{:?} never ends", round.step);
            debug_assert!(round.staying.iter().all(|pod| round.pods.contains_key(pod)));
        }
    }

    pub fn labels(&self) -> JobLabels {
        let round = self.round.as_ref();
        let faults = || self.faults.iter().chain(round.into_iter().flat_map(|round| &round.faults));
        let pod_fault = match faults().any(|fault| fault.kind == FaultType::Normal) {
            true => PodFault::Software,
            false => PodFault::Retryable,
        };
        let sick = self.evicted.iter().filter(|(_, sick)| *sick);
        let mut pod_faults: Vec<_> = sick.map(|(id, _)| (id.clone(), PodFault::Sick)).collect();
        let reported = faults().filter(|fault| fault.is_reported());
        pod_faults.extend(reported.map(|fault| (fault.id.clone(), pod_fault)));
        JobLabels {
            paused: round.is_some_and(|round| round.strategy == Some(ManagerStrategy::Exit)),
            result: self.result,
            pod_faults,
        }
    }

    fn rise(&mut self, cx: &mut WorkContext<'_>, standing: Standing) {
        if self.standing < standing {
            self.standing = standing;
            cx.save();
        }
    }

    fn subscribe(&mut self, cx: &mut WorkContext<'_>, roster: &Roster, timing: Timing) {
        if self.timing != timing {
            cx.save();
        }
        (self.timing, self.awaited_until) = (timing, None);
        self.meet(cx, roster);
        self.outbox.orders.retain(|order| order.signal != ManagerSignal::Close);
        send_outbox(cx);
    }

    /// Notes that a manager has been heard from, which means that it runs in the current master pod.
    fn meet(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        let master = roster.holder(0).map(|member| &member.id);
        let Some(master) = master.filter(|&id| self.master.as_ref() != Some(id)) else { return };
        // Orders that were meant for an earlier master's manager would stop this one.
        if self.master.is_some() {
            if self.round.is_some() {
                self.abandon(cx, roster, "its manager has gone with its master pod");
            }
            self.outbox.orders.clear();
            self.faults.retain(|fault| roster.has(&fault.id));
        }
        self.master = Some(master.clone());
        cx.save();
    }

    /// Queues an order for the manager. It has the round's tag, unless it comes before the round.
    fn order(
        &mut self,
        cx: &mut WorkContext<'_>,
        signal: ManagerSignal,
        ranks: Vec<(u32, FaultType)>,
        pods: Vec<u32>,
    ) {
        let outbox = &mut self.outbox;
        outbox.last += 1;
        let own = Tag { at: cx.now, number: outbox.last };
        let tag =
            if signal == ManagerSignal::PreExit { own } else { *outbox.tag.get_or_insert(own) };
        self.round.iter_mut().for_each(|round| round.is_closed |= signal == ManagerSignal::Close);
        if signal != ManagerSignal::PreExit {
            outbox.orders.retain(|order| !order.signal.is_answered());
        }
        outbox.orders.push(Order { number: outbox.last, tag, signal, ranks, pods });
        outbox.orders.drain(..outbox.orders.len().saturating_sub(ORDERS_MAX));
        cx.save();
        send_outbox(cx);
    }
}

fn send_outbox(cx: &mut WorkContext<'_>) {
    if !cx.effects.contains(&Effect::Orders) {
        cx.emit(Effect::Orders);
    }
}

stored! {
    enum Standing {
        "Unmet" => Unmet,
        "Initialised" => Initialised,
        "Registered" => Registered,
    }
}

stored! {
    struct Managed {
        "terms" => terms: Terms,
        "timing" => timing: Timing,
        "standing" => standing: Standing,
        "master" => master: Option<String>,
        "outbox" => outbox: Outbox,
        "faults" => faults: Vec<Fault>,
        "pre_exit_at" => pre_exit_at: Option<Time>,
        "begin_at" => begin_at: Option<Time>,
        "seen" => seen: BTreeSet<(u32, FaultType, Source)>,
        "round" => round: Option<Round>,
        "evicted" => evicted: Vec<(String, bool)>,
        "switched" => switched: Vec<(u32, String)>,
        "switching_is_off" => switching_is_off: bool,
        "result" => result: Option<(Strategy, bool)>,
    } except { awaited_until, restart }
}

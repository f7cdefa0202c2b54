//! What is known about nodes and devices, shared by all jobs.
//!
//! ```text
//! Healthy -> Suspect -> Held -> Probation -> Healthy
//!                        ^---------/  ^
//!                        \-> Quarantined (until released)
//! ```

mod origin;
pub mod reported;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

pub use self::origin::Origin;
use crate::Time;
use crate::health::reported::{Kept, ReportedFault};

/// Each hold is four times the last: 1, 4 and 16 minutes.
const HOLD_FIRST: Duration = Duration::from_secs(60);
/// A node that has been held this often will not get better by itself, so it is quarantined.
const HOLDS_MAX: u32 = 3;
/// If more than one node in this many looks bad, the cause is more likely the job or the network.
const BREAKER_SHARE: usize = 3;
/// An entry is stored whole in an annotation of its node, so its history must stay short.
const PAST_MAX: usize = 12;
const PAST_REASON_BYTES_MAX: usize = 200;

/// The most nodes, out of `nodes`, that recorded faults may take out of use.
pub fn out_max(nodes: usize) -> usize {
    (nodes / BREAKER_SHARE).max(1)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, schemars::JsonSchema)]
#[schemars(rename_all = "lowercase")]
pub enum State {
    #[default]
    Healthy,
    /// Back in use after a hold or a release. One more fault holds it again.
    Probation,
    /// In use, but chosen after healthy nodes.
    Suspect,
    /// Used only if a job cannot run without it.
    Held,
    Quarantined,
}

impl State {
    pub const ALL: [State; 5] = {
        use State::*;
        [Healthy, Probation, Suspect, Held, Quarantined]
    };
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    /// The fault may be chance, such as one lost connection.
    Weak,
    /// The node works, but badly.
    Sick,
    /// Only the failures of work that ran there point at the node. This can hold it, but never quarantine it.
    Indirect,
    /// The fault points at this node, as a failed probe does.
    Strong,
    /// The hardware itself has reported the fault.
    Proof,
}

/// A state that a node or a device has been put in.
#[derive(Clone, Debug, PartialEq, schemars::JsonSchema)]
pub struct PastState {
    pub state: State,
    pub since_ms: Time,
    pub reason: Option<String>,
}

/// A node, or one of its devices.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub node: String,
    pub device: Option<String>,
}

impl Subject {
    pub fn node(name: &str) -> Subject {
        Subject { node: name.to_owned(), device: None }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.device {
            Some(device) => write!(f, "device {device} of {}", self.node),
            None => f.write_str(&self.node),
        }
    }
}

/// The ledger's entry for one node or device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    state: State,
    pub reason: Option<String>,
    /// What caused this state. Read it through [`Health::origin`], which also handles older entries.
    origin: Option<Origin>,
    pub since_ms: Time,
    pub until_ms: Option<Time>,
    pub holds: u32,
    pub sick: bool,
    /// Whether a user or the resource file quarantined it, rather than a fault.
    by_hand: bool,
    pub(crate) kept: Option<Box<Kept>>,
    /// The most recent earlier states, oldest first.
    past: Vec<PastState>,
}

impl Health {
    pub fn origin(&self) -> Option<Origin> {
        self.origin.clone().or_else(|| self.reason.as_deref().map(Origin::of_format_1))
    }

    pub fn is_released(&self) -> bool {
        self.origin() == Some(Origin::Release)
    }

    pub fn is_absent(&self) -> bool {
        self.origin() == Some(Origin::Absence)
    }

    /// Whether a user has quarantined it, in which case the hardware may well work.
    pub fn is_by_hand(&self) -> bool {
        self.by_hand && !self.is_absent()
    }

    fn counts_as_quarantined(&self) -> bool {
        self.state == State::Quarantined && !self.by_hand
    }

    pub fn is_first_sight(&self) -> bool {
        self.state == State::Healthy && self.reason.is_none()
    }

    pub fn state(&self, now: Time) -> State {
        match self.state {
            State::Held if self.until_ms.is_some_and(|until| until <= now) => State::Probation,
            state => state,
        }
    }

    /// Returns its states, oldest first and ending with the state at `now`.
    pub fn history(&self, now: Time) -> Vec<PastState> {
        let set =
            PastState { state: self.state, since_ms: self.since_ms, reason: self.reason.clone() };
        let lapsed =
            self.until_ms.filter(|_| self.state(now) != self.state).map(|since_ms| PastState {
                state: State::Probation,
                since_ms,
                reason: Some("its hold has run out".into()),
            });
        self.past.iter().cloned().chain([set]).chain(lapsed).collect()
    }

    /// Inherits the history of the entry that this one replaces, unless it already has its own, as an entry
    /// read from a cluster does.
    fn inherit_history(&mut self, before: &Health) {
        if !self.past.is_empty() || before.since_ms > self.since_ms {
            return;
        }
        self.past = before.history(self.since_ms);
        // A fault that is merely repeated must not push the rest of the history out.
        self.past.pop_if(|last| (last.state, &last.reason) == (self.state, &self.reason));
        self.past.drain(..self.past.len().saturating_sub(PAST_MAX));
        for reason in self.past.iter_mut().filter_map(|spell| spell.reason.as_mut()) {
            reason.truncate(reason.floor_char_boundary(PAST_REASON_BYTES_MAX));
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    entries: BTreeMap<Subject, Health>,
    /// `nodes`, `quarantined` and `held` keep the circuit breaker's cost independent of the cluster's size.
    nodes: usize,
    quarantined: usize,
    held: BTreeSet<(Time, String)>,
    changed: BTreeSet<Subject>,
    /// The faults that monitors report, by node and source. Only those copied to an entry's `kept` are
    /// stored.
    pub(crate) reported_faults: BTreeMap<String, BTreeMap<String, Vec<ReportedFault>>>,
}

impl Ledger {
    /// Takes in a stored entry, unless this ledger has a change to it that is not yet stored.
    pub fn load(&mut self, subject: Subject, health: Health) {
        if !self.changed.contains(&subject) {
            self.put(subject, health);
        }
    }

    pub fn changes(&self) -> impl Iterator<Item = (&Subject, &Health)> {
        self.changed.iter().map(|subject| (subject, &self.entries[subject]))
    }

    pub fn mark_stored(&mut self) {
        self.changed.clear();
    }

    pub fn entries(&self) -> impl Iterator<Item = (&Subject, &Health)> {
        self.entries.iter()
    }

    pub fn get(&self, subject: &Subject) -> Option<&Health> {
        self.entries.get(subject)
    }

    /// The devices of `node` that must not be used.
    pub fn bad_devices(&self, node: &str) -> impl Iterator<Item = &String> {
        let bad = self.of_node(node).filter(|(_, health)| health.state == State::Quarantined);
        bad.filter_map(|(subject, _)| subject.device.as_ref())
    }

    /// The node's own entry, and then those of its devices.
    pub fn of_node(&self, node: &str) -> impl Iterator<Item = (&Subject, &Health)> {
        let from = self.entries.range(Subject::node(node)..);
        from.take_while(move |(subject, _)| subject.node == node)
    }

    pub fn register(&mut self, now: Time, node: &str) {
        if self.get(&Subject::node(node)).is_none() {
            self.change(Subject::node(node), Health { since_ms: now, ..Health::default() });
        }
    }

    /// Records a fault, and returns whether it has taken a node out of use. With `lenient`, it never does.
    pub fn record_fault(
        &mut self,
        now: Time,
        subject: Subject,
        evidence: Evidence,
        reason: &str,
        lenient: bool,
    ) -> bool {
        self.record(now, subject, evidence, reason, Origin::Fault(reason.to_owned()), lenient)
    }

    /// Records a bad condition that the cluster has found on a node. Returns whether that takes it out of
    /// use.
    pub fn record_condition(&mut self, now: Time, subject: Subject, condition: &str) -> bool {
        self.record(
            now,
            subject,
            Evidence::Proof,
            condition,
            Origin::Condition(condition.to_owned()),
            false,
        )
    }

    /// Releases the node, if it is out of use for this condition.
    pub fn clear_condition(&mut self, now: Time, subject: Subject, condition: String) {
        if self.get(&subject).and_then(Health::origin) == Some(Origin::Condition(condition)) {
            self.release(now, subject);
        }
    }

    fn record(
        &mut self,
        now: Time,
        subject: Subject,
        evidence: Evidence,
        reason: &str,
        origin: Origin,
        lenient: bool,
    ) -> bool {
        let before = self.get(&subject).cloned().unwrap_or_default();
        let state = before.state(now);
        let wanted = match (evidence, state) {
            // Several jobs may report one fault, which must count once.
            (_, State::Quarantined) => return false,
            (Evidence::Proof, _) => State::Quarantined,
            (_, State::Held) => return false,
            (Evidence::Sick, _) | (Evidence::Weak, State::Healthy) => State::Suspect,
            _ if before.holds >= HOLDS_MAX && evidence != Evidence::Indirect => State::Quarantined,
            _ => State::Held,
        };
        let mut health = Health {
            state: wanted,
            reason: Some(reason.to_owned()),
            origin: Some(origin),
            since_ms: now,
            until_ms: None,
            holds: before.holds,
            sick: evidence == Evidence::Sick,
            ..Health::default()
        };
        let condemns = wanted >= State::Held && state < State::Held && subject.device.is_none();
        let spared = condemns && (lenient || self.breaker_tripped(now));
        if spared {
            health.state = State::Suspect;
            health.reason =
                Some(format!("{reason} (kept in use, as too many nodes are out already)"));
        } else if wanted == State::Held {
            health.until_ms = Some(now + self.next_hold(&subject));
            health.holds = HOLDS_MAX.min(health.holds + 1);
        }
        let (node, device) = (&subject.node, &subject.device);
        tracing::info!(node, device, ?evidence, state = %health.state, spared, "recorded a fault of a node");
        self.change(subject, health);
        condemns && !spared
    }

    pub fn next_hold(&self, subject: &Subject) -> Duration {
        HOLD_FIRST * 4u32.pow(self.get(subject).map_or(0, |own| own.holds).min(HOLDS_MAX - 1))
    }

    /// Records that the node has worked well since `began_at`, which clears earlier suspicion.
    pub fn record_success(&mut self, now: Time, node: &str, began_at: Time) {
        let subject = Subject::node(node);
        let doubted = |health: &&Health| {
            matches!(health.state(now), State::Suspect | State::Probation)
                && health.since_ms <= began_at
        };
        if let Some(holds) =
            self.get(&subject).filter(doubted).map(|health| health.holds.saturating_sub(1))
        {
            self.change(
                subject,
                Health {
                    reason: Some("it has done lasting work".into()),
                    since_ms: now,
                    holds,
                    ..Health::default()
                },
            );
        }
    }

    /// Retracts the fault recorded against the node for `reason`, which has turned out to be the job's own.
    pub fn retract(&mut self, now: Time, node: &str, reason: &str) {
        let subject = Subject::node(node);
        if let Some(health) = self
            .get(&subject)
            .filter(|health| health.origin() == Some(Origin::Fault(reason.to_owned())))
        {
            let holds = health.holds.saturating_sub(health.until_ms.is_some().into());
            self.change(
                subject,
                Health {
                    reason: Some("its error followed the job".into()),
                    since_ms: now,
                    holds,
                    ..Health::default()
                },
            );
        }
    }

    /// Quarantines a node or a device at a user's request. The circuit breaker does not apply.
    pub fn quarantine(&mut self, now: Time, subject: Subject, reason: &str) {
        self.take_out(now, subject, reason, Origin::Person);
    }

    fn take_out(&mut self, now: Time, subject: Subject, reason: &str, origin: Origin) {
        let health = Health {
            origin: Some(origin),
            state: State::Quarantined,
            reason: Some(reason.to_owned()),
            since_ms: now,
            by_hand: true,
            ..Health::default()
        };
        self.change(subject, health);
    }

    /// Takes out of use a node or a device that the resource file no longer lists.
    pub fn mark_absent(&mut self, now: Time, subject: Subject) {
        self.take_out(now, subject, "no longer in the resource file", Origin::Absence);
    }

    pub fn release(&mut self, now: Time, subject: Subject) {
        let state = if subject.device.is_some() { State::Healthy } else { State::Probation };
        self.change(
            subject,
            Health {
                state,
                reason: Some("released".into()),
                origin: Some(Origin::Release),
                since_ms: now,
                ..Health::default()
            },
        );
    }

    /// Releases a node and its devices, or only `device`. Returns whether the ledger knows any of them.
    pub fn release_all(&mut self, now: Time, node: &str, device: Option<&str>) -> bool {
        let named =
            self.of_node(node).filter(|(s, _)| device.is_none() || s.device.as_deref() == device);
        let named: Vec<_> = named.map(|(s, health)| (s.clone(), health.state(now))).collect();
        for (subject, _) in named.iter().filter(|(_, state)| *state > State::Probation) {
            self.release(now, subject.clone());
        }
        !named.is_empty()
    }

    fn breaker_tripped(&mut self, now: Time) -> bool {
        while self.held.first().is_some_and(|(until, _)| *until <= now) {
            self.held.pop_first();
        }
        self.quarantined + self.held.len() >= out_max(self.nodes)
    }

    pub fn change(&mut self, subject: Subject, mut health: Health) {
        self.get(&subject).into_iter().for_each(|before| health.inherit_history(before));
        self.changed.insert(subject.clone());
        self.put(subject, health);
    }

    fn put(&mut self, subject: Subject, health: Health) {
        let before = self.entries.insert(subject.clone(), health.clone());
        if subject.device.is_some() {
            return;
        }
        self.nodes += usize::from(before.is_none());
        let before = before.unwrap_or_default();
        self.quarantined += usize::from(health.counts_as_quarantined());
        self.quarantined -= usize::from(before.counts_as_quarantined());
        if let Some(until) = before.until_ms {
            self.held.remove(&(until, subject.node.clone()));
        }
        self.held.extend(health.until_ms.map(|until| (until, subject.node)));
    }
}

stored! {
    enum State {
        "healthy" => Healthy,
        "probation" => Probation,
        "suspect" => Suspect,
        "held" => Held,
        "quarantined" => Quarantined,
    }
}

stored! {
    struct PastState {
        "state" => state: State,
        "since_ms" => since_ms: Time,
        "reason" => reason: Option<String>,
    }
}

stored! {
    struct Subject {
        "node" => node: String,
        "device" => device: Option<String>,
    }
}

stored! {
    struct Health {
        "state" => state: State,
        "reason" => reason: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "origin" => origin: Option<Origin>,
        "since_ms" => since_ms: Time,
        "until_ms" => until_ms: Option<Time>,
        "holds" => holds: u32,
        "sick" => sick: bool,
        #[serde(default)] "by_hand" => by_hand: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "kept" => kept: Option<Box<Kept>>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        "past" => past: Vec<PastState>,
    }
}

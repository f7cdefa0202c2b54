//! Pods that a cluster takes away, or will not start.

use std::time::Duration;

use super::Lifecycle;
use super::policies::Occasion;
use super::replicas::LivePod;
use crate::diagnosis::Finding;
use crate::manifest::Event;
use crate::placement::Slot;
use crate::planner::Payer;
use crate::pod::{Cause, Departure};
use crate::record::{Class, Kind};
use crate::{Context, Time};

/// Whatever has refused a pod is given time to change its mind, or to show in the next placement.
const REFUSAL_PAUSE: Duration = Duration::from_secs(2);
/// Time for a loss to reach the other pods, and for their kubelets to tell of it.
const AFTERMATH: Duration = Duration::from_secs(30);

/// The last loss of a pod that did not follow from an earlier one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Loss {
    at: Time,
    /// Pods up to this serial existed then.
    serials: u32,
}

impl Loss {
    fn covers(self, now: Time, serial: u32) -> bool {
        serial <= self.serials && now - self.at < AFTERMATH
    }
}

impl Lifecycle {
    /// Whether the end of this pod is put down to the loss of another. A pod that was made after
    /// the loss never is, so a loop of faults still spends its budget.
    pub(super) fn is_aftermath(&self, now: Time, serial: u32) -> bool {
        self.loss.is_some_and(|loss| loss.covers(now, serial))
            || self.replicas.pods().any(|(_, pod)| pod.leaving && !pod.doomed)
    }

    /// Takes note of a lost pod, and returns who pays: of pods that go together, only the first does.
    pub(super) fn note_loss(&mut self, now: Time, serial: u32, payer: Payer) -> Payer {
        if self.loss.is_some_and(|loss| loss.covers(now, serial)) {
            return Payer::Nobody;
        }
        self.loss = Some(Loss { at: now, serials: self.serials });
        payer
    }

    /// `pod` has gone, and not by this job's doing.
    pub(super) fn depart(
        &mut self,
        cx: &mut Context<'_>,
        slot: Slot,
        pod: &LivePod,
        departure: &Departure,
        ago: Duration,
    ) {
        let (kind, class, payer) = match departure.cause {
            Cause::Evicted => (Kind::Preempted, Class::Planned, Payer::Nobody),
            Cause::Lost => (Kind::Node, Class::Node, Payer::Nodes),
            Cause::Refused => (Kind::Node, Class::Transient, Payer::Nodes),
            // Where ranks run from the same template, a spare that does not start is its node's fault.
            Cause::Stuck if self.gang.as_ref().is_some_and(|gang| gang.is_up()) => {
                (Kind::Node, Class::Transient, Payer::Nodes)
            }
            Cause::Stuck => (Kind::Hang, Class::User, Payer::Job),
        };
        // Without a gang, each such pod has a budget of its own.
        let alone = self.gang.is_none() && departure.cause == Cause::Stuck;
        let payer = if alone { payer } else { self.note_loss(cx.now, pod.serial, payer) };
        let finding = Finding::new(kind, class, departure.evidence.clone(), ago);
        let occasion =
            Occasion { payer, ..Occasion::new(Event::PodEvicted, slot, finding.clone()) };
        let essential = slot.index < self.demands()[slot.task as usize].essential;
        let rolled_back = self.replicas.slots(|_, replica| {
            let sibling = replica.sound_pod().is_some_and(|other| other.batch == pod.batch);
            sibling && essential && departure.cause == Cause::Refused
        });
        // It never ran, so it was not evicted, and the policies have nothing to say.
        let unstarted = matches!(departure.cause, Cause::Refused | Cause::Stuck);
        match (self.gang.is_some(), unstarted) {
            (false, true) => self.restart_unstarted(cx, occasion, &rolled_back),
            (true, true) => {}
            (_, false) => self.raise(cx, occasion),
        }
        for slot in rolled_back.into_iter().chain([slot]) {
            self.vacate(slot);
        }
        if self.gang.is_some() {
            let remedy = self.replace(cx, slot, &finding, payer);
            if unstarted {
                self.note_in_gang(cx, slot, finding, &remedy);
            }
        }
        if departure.cause == Cause::Refused && self.ending.is_none() {
            self.back_off(cx.now, REFUSAL_PAUSE);
        }
    }
}

stored! {
    struct Loss {
        "at" => at: Time,
        "serials" => serials: u32,
    }
}

//! Pods that a cluster takes away, or will not start.

use std::time::Duration;

use super::Lifecycle;
use super::policies::Occasion;
use super::replicas::LivePod;
use crate::Context;
use crate::diagnosis::Finding;
use crate::manifest::Event;
use crate::placement::Slot;
use crate::planner::Payer;
use crate::pod::{Cause, Departure};
use crate::record::{Class, Kind};

/// Whatever has refused a pod is given time to change its mind, or to show in the next placement.
const REFUSAL_PAUSE: Duration = Duration::from_secs(2);

impl Lifecycle {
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
            Cause::Stuck => (Kind::Hang, Class::User, Payer::Job),
        };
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
            (true, true) => self.note_in_gang(cx, slot, finding.clone(), payer),
            (_, false) => self.raise(cx, occasion),
        }
        for slot in rolled_back.into_iter().chain([slot]) {
            self.vacate(slot);
        }
        if self.gang.is_some() {
            self.replace(cx, slot, &finding, payer);
        }
        if departure.cause == Cause::Refused && self.ending.is_none() {
            self.back_off(cx.now, REFUSAL_PAUSE);
        }
    }
}

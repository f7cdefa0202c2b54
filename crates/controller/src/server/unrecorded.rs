//! Catches up on what happened without a record: pods that were created while the store could not be written,
//! and jobs that were cancelled while no server answered.

use remuster_core::Effect;
use remuster_core::model::id::PodSerial;
use remuster_core::model::id::Uid;
use remuster_core::model::pod::{PodPhase, PodStatus};
use remuster_store::Principal;

use super::api::Command;
use super::{Backend, Engine};

impl<B: Backend> Engine<B> {
    /// Whether the job may yet ask for this pod, which an earlier server has made for it already.
    pub(super) fn is_ahead(&self, uid: &Uid, serial: PodSerial, status: &PodStatus) -> bool {
        status.name.is_some()
            && self.index.get(uid).is_ok_and(|entry| entry.job.has_yet_to_create(serial))
    }

    /// Gives jobs the results of pods that they ask for and that have already run. This works because a job
    /// that is given the same inputs again orders the same pods. Returns whether there were any.
    pub(super) fn catch_up(&mut self) -> bool {
        let ended = |(uid, action): &(Uid, Effect)| {
            let Effect::Create(order) = action else { return None };
            let status = self.index.pod(uid, order.serial)?;
            let is_awaited = status.name.is_some()
                && status.phase.is_over()
                && self.index.get(uid).ok()?.job.has_pod(order.serial);
            is_awaited.then(|| (uid.clone(), order.serial, status.clone()))
        };
        let all: Vec<_> = self.actions.iter().filter_map(ended).collect();
        all.iter().for_each(|(uid, serial, status)| self.feed_pod(uid, *serial, status));
        !all.is_empty()
    }

    pub(super) fn feed_pod(&mut self, uid: &Uid, serial: PodSerial, status: &PodStatus) {
        self.feed(uid, |entry, cx| {
            let job = &mut entry.job;
            let is_other = |name: &String| {
                let order = job.pod_orders().find(|(order, _)| order.serial == serial);
                order.is_some_and(|(order, _)| job.manifest().pod_name(order.replica_id) != *name)
            };
            // The earlier server may have given this serial to another replica.
            if status.phase.is_over() && status.name.as_ref().is_some_and(is_other) {
                let gone = PodStatus { phase: PodPhase::Gone, ..status.clone() };
                return job.handle_pod(cx, serial, &gone);
            }
            job.handle_pod(cx, serial, status)
        });
    }

    /// Carries out what `remuster cancel` has left in the home.
    pub(super) fn take_cancellations(&mut self) {
        if !self.mode.serves_home {
            return;
        }
        for (uid, user) in self.recorder.database().cancellations() {
            let who = Principal { user, groups: Vec::new(), admin: true };
            // The request is kept until the job's end is stored and the engine has dropped the job.
            if let Ok(false) = self.command(&uid, Command::Cancel, &who) {
                self.recorder.database().drop_cancellation(&uid);
            }
        }
    }
}

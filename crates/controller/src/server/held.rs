//! Holds a job's actions back until its record is stored. On a cluster that takes a while, and one job must not
//! wait for another's write.

use std::time::Duration;

use remuster_core::Effect;
use remuster_core::model::id::PodSerial;
use remuster_core::model::id::Uid;
use remuster_core::model::manager::Outbox;
use remuster_core::model::pod::launcher_id;
use tokio::time::Instant;

use super::api::{Explanation, Refusal};
use super::engine::Entry;
use super::gangs::Hosted;
use super::handle::Reply;
use super::managers::{ManagerAnswer, ManagerReply};
use super::{Backend, Engine};
use crate::Outcome;

/// This is well within the minute for which a client waits for a command.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(20);

/// A command whose answer waits until its effect is stored, so that a later server will know of it.
pub(super) struct Unconfirmed {
    uid: Uid,
    write: u64,
    since: Instant,
    reply: Reply<Option<Explanation>>,
}

#[expect(clippy::large_enum_variant, reason = "most are orders")]
pub(super) enum Held {
    /// An order or a notice.
    ForAgents(Effect),
    /// Tells the agent in the pod with this serial to leave, in case its kubelet cannot.
    Leave(PodSerial),
    /// Gives a service's routers its routes.
    Routes,
    /// Orders for the manager's subscription with this id.
    Orders(u64, Outbox),
    Answer(ManagerReply, ManagerAnswer),
}

impl<B: Backend> Engine<B> {
    /// Carries `held` out once all that is known of the job so far has been recorded.
    pub(super) fn after_record(&mut self, uid: &Uid, held: Held) {
        let Some(writes) = self.backend.cluster().map(|cluster| cluster.writes(uid)) else {
            return self.carry_out(uid, held);
        };
        self.held.entry(uid.to_owned()).or_default().push_back((writes.begun, held));
        self.release_held(uid);
    }

    pub(super) fn release_held(&mut self, uid: &Uid) {
        let writes = self.backend.cluster().map(|cluster| cluster.writes(uid));
        let done = writes.filter(|writes| !writes.overdue).map_or(u64::MAX, |own| own.durable);
        let Some(mut queue) = self.held.remove(uid) else { return };
        while let Some((_, held)) = queue.pop_front_if(|(write, _)| *write <= done) {
            self.carry_out(uid, held);
        }
        if !queue.is_empty() {
            self.held.insert(uid.to_owned(), queue);
        }
    }

    pub(super) fn confirm_later(&mut self, uid: Uid, reply: Reply<Option<Explanation>>) {
        let write = self.backend.cluster().map_or(0, |cluster| cluster.writes(&uid).begun);
        self.unconfirmed.push(Unconfirmed { uid, write, since: Instant::now(), reply });
    }

    pub(super) fn confirm(&mut self) {
        for own in std::mem::take(&mut self.unconfirmed) {
            if self.backend.cluster().is_none_or(|all| own.write <= all.writes(&own.uid).durable) {
                drop(own.reply.send(Ok(self.explain(&own.uid))));
            } else if own.since.elapsed() < CONFIRM_TIMEOUT {
                self.unconfirmed.push(own);
            } else {
                let cause =
                    "the API server has not taken this, so it would be lost with the server";
                let hint = "it is carried out when the API server is back; check that then";
                drop(own.reply.send(Err(Refusal::new(Refusal::UNAVAILABLE, cause, hint))));
            }
        }
    }

    fn carry_out(&mut self, uid: &Uid, held: Held) {
        let held = match held {
            Held::Answer(reply, answer) => return drop(reply.send(answer)),
            Held::Orders(id, outbox) => {
                let link = self.managers.get(uid).filter(|link| link.id == id);
                return link
                    .into_iter()
                    .for_each(|link| drop(link.outbox.send_replace(outbox.clone())));
            }
            held => held,
        };
        let Some(entry) = self.index.get_mut(uid) else { return };
        let Entry { job, hosted: Some(Hosted { agent_links, routers, .. }), .. } = &mut **entry
        else {
            return;
        };
        match (held, job.gang()) {
            (Held::Routes, _) => job.routes().into_iter().for_each(|routes| routers.send(routes)),
            (Held::ForAgents(effect), Some(gang)) => agent_links.deliver([effect], || {
                Outcome::of(job.gang_summary().unwrap_or_default(), gang, job.recent_incidents())
            }),
            (Held::Leave(serial), Some(_)) => agent_links.links.give_notice(&launcher_id(serial)),
            _ => {}
        }
    }
}

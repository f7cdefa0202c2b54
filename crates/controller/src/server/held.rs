//! Record, then act: on a cluster a record takes a while, and one job must not wait for another's.

use remuster_core::Effect as JobEffect;
use remuster_core::lifecycle::launcher_id;

use super::requests::Answer;
use super::{Backend, Engine};

#[expect(clippy::large_enum_variant, reason = "most are orders")]
pub(super) enum Held {
    /// An order or a notice.
    ForAgents(JobEffect),
    /// Tells the agent in the pod with this serial to leave, in case its kubelet cannot.
    Leave(u32),
    Answer(Answer),
}

impl<B: Backend> Engine<B> {
    /// Carries `held` out once all that is known of the job so far has been recorded.
    pub(super) fn after_record(&mut self, uid: &str, held: Held) {
        let Some((begun, _)) = self.backend.cluster().map(|cluster| cluster.writes(uid)) else {
            return self.carry_out(uid, held);
        };
        self.held.entry(uid.to_owned()).or_default().push_back((begun, held));
        self.release_held(uid);
    }

    pub(super) fn release_held(&mut self, uid: &str) {
        let done = self.backend.cluster().map_or(u64::MAX, |cluster| cluster.writes(uid).1);
        let Some(mut queue) = self.held.remove(uid) else { return };
        while let Some((_, held)) = queue.pop_front_if(|(write, _)| *write <= done) {
            self.carry_out(uid, held);
        }
        if !queue.is_empty() {
            self.held.insert(uid.to_owned(), queue);
        }
    }

    fn carry_out(&mut self, uid: &str, held: Held) {
        let agents = self.index.get_mut(uid).and_then(|entry| {
            let super::engine::Entry { job, hosted, .. } = &mut **entry;
            Some((&mut hosted.as_mut()?.crew, job.gang()?))
        });
        match (held, agents) {
            (Held::Answer(answer), _) => self.answer(answer),
            (Held::ForAgents(effect), Some((crew, gang))) => crew.deliver(gang, [effect]),
            (Held::Leave(serial), Some((crew, _))) => crew.links.give_notice(&launcher_id(serial)),
            (_, None) => {}
        }
    }
}

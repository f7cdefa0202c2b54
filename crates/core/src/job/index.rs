//! The jobs that a controller knows, and the latest status of each of their pods.
//!
//! Events about jobs and pods may come in any order, late or twice. Whatever the order, the index ends up the
//! same. Entries are keyed by UID, so a job never inherits the pods of an earlier job of the same name.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::Time;
use crate::model::id::PodSerial;
use crate::model::id::Uid;
use crate::model::pod::{PodId, PodStatus};

/// How long a removal is remembered, so that late events are ignored. No event is delayed nearly this long.
pub const REMEMBER_FOR: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq)]
pub enum Missing {
    Unknown,
    /// There are pods, but their job has not been seen or has been removed.
    OnlyPods,
}

struct Entry<J> {
    /// The job, with the generation of its object.
    job: Option<(u64, J)>,
    pods: BTreeMap<PodSerial, PodStatus>,
}

/// A job's UID, with the serial of a pod unless the job itself is meant.
type Key = (Uid, Option<PodSerial>);

pub struct Index<J> {
    entries: BTreeMap<Uid, Entry<J>>,
    removed: BTreeSet<Key>,
    expiries: VecDeque<(Time, Key)>,
}

impl<J> Default for Index<J> {
    fn default() -> Index<J> {
        Index { entries: BTreeMap::new(), removed: BTreeSet::new(), expiries: VecDeque::new() }
    }
}

impl<J> Index<J> {
    pub fn get(&self, uid: &Uid) -> Result<&J, Missing> {
        let entry = self.entries.get(uid).ok_or(Missing::Unknown)?;
        entry.job.as_ref().map(|(_, job)| job).ok_or(Missing::OnlyPods)
    }

    pub fn get_mut(&mut self, uid: &Uid) -> Option<&mut J> {
        self.entries.get_mut(uid)?.job.as_mut().map(|(_, job)| job)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &J> {
        self.entries.values().filter_map(|entry| entry.job.as_ref()).map(|(_, job)| job)
    }

    pub fn pod(&self, uid: &Uid, serial: PodSerial) -> Option<&PodStatus> {
        self.entries.get(uid)?.pods.get(&serial)
    }

    /// The job's pods, ordered by serial.
    pub fn pods(&self, uid: &Uid) -> impl Iterator<Item = (PodSerial, &PodStatus)> {
        let pods = self.entries.get(uid).into_iter().flat_map(|entry| &entry.pods);
        pods.map(|(&serial, status)| (serial, status))
    }

    /// Adds or updates a job. Returns false if it was removed, or if this or a later generation is known.
    pub fn put_job(&mut self, uid: &Uid, generation: u64, job: J) -> bool {
        if self.removed.contains(&(uid.to_owned(), None)) {
            return false;
        }
        let known = &mut self.entry(uid).job;
        let fresh = known.as_ref().is_none_or(|(known, _)| generation > *known);
        if fresh {
            *known = Some((generation, job));
        }
        fresh
    }

    /// Removes a job. Its pods stay until they are removed too.
    pub fn remove_job(&mut self, now: Time, uid: &Uid) -> Option<J> {
        let job = self.entries.get_mut(uid).and_then(|entry| entry.job.take());
        self.note_removal(now, (uid.to_owned(), None));
        job.map(|(_, job)| job)
    }

    /// Stores a pod's status. Returns false if the status is out of date or the pod was removed.
    pub fn put_pod(&mut self, id: &PodId, status: &PodStatus) -> bool {
        if self.removed.contains(&(id.job.clone(), Some(id.serial))) {
            return false;
        }
        let pods = &mut self.entry(&id.job).pods;
        let fresh = pods.get(&id.serial).is_none_or(|known| status.supersedes(known));
        if fresh {
            pods.insert(id.serial, status.clone());
        }
        fresh
    }

    pub fn remove_pod(&mut self, now: Time, id: &PodId) {
        if let Some(entry) = self.entries.get_mut(&id.job) {
            entry.pods.remove(&id.serial);
        }
        self.note_removal(now, (id.job.clone(), Some(id.serial)));
    }

    pub fn expire(&mut self, now: Time) {
        while let Some((_, key)) = self.expiries.pop_front_if(|(at, _)| *at <= now) {
            self.removed.remove(&key);
        }
    }

    /// Whether it holds nothing at all, not even the memory of a removal.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.removed.is_empty() && self.expiries.is_empty()
    }

    fn entry(&mut self, uid: &Uid) -> &mut Entry<J> {
        self.entries.entry(uid.to_owned()).or_insert(Entry { job: None, pods: BTreeMap::new() })
    }

    fn note_removal(&mut self, now: Time, key: Key) {
        if self.entries.get(&key.0).is_some_and(|e| e.job.is_none() && e.pods.is_empty()) {
            self.entries.remove(&key.0);
        }
        if self.removed.insert(key.clone()) {
            self.expiries.push_back((now + REMEMBER_FOR, key));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::model::pod::PodPhase;

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Event {
        Job { job: u8, generation: u64 },
        JobRemoved { job: u8 },
        Pod { job: u8, serial: PodSerial, sequence: u64 },
        PodRemoved { job: u8, serial: PodSerial },
    }

    const PHASES: [PodPhase; 4] =
        [PodPhase::Pending, PodPhase::Running, PodPhase::Running, PodPhase::Failed];

    fn events() -> impl Strategy<Value = Vec<Event>> {
        let event = (0..8, 0..3u8, (0..3u32).prop_map(PodSerial), 0..4u64).prop_map(
            |(kind, job, serial, n)| match kind {
                0 => Event::JobRemoved { job },
                1 => Event::PodRemoved { job, serial },
                2 | 3 => Event::Job { job, generation: n },
                _ => Event::Pod { job, serial, sequence: n },
            },
        );
        prop::collection::vec(event, 0..40)
    }

    fn apply(index: &mut Index<u64>, event: Event) {
        let id = |job: u8, serial| PodId { job: job.to_string().into(), serial };
        match event {
            Event::Job { job, generation } => {
                index.put_job(&job.to_string().into(), generation, generation);
            }
            Event::JobRemoved { job } => drop(index.remove_job(Time(0), &job.to_string().into())),
            Event::Pod { job, serial, sequence } => {
                let phase = PHASES[sequence as usize];
                let status = PodStatus { sequence, phase, ..PodStatus::default() };
                index.put_pod(&id(job, serial), &status);
            }
            Event::PodRemoved { job, serial } => index.remove_pod(Time(0), &id(job, serial)),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::with_cases(2000)
        })]

        #[test]
        fn any_order_of_events_gives_the_latest_of_what_was_not_removed(events in events()) {
            let mut index = Index::default();
            events.iter().for_each(|&event| apply(&mut index, event));
            for job in 0..3 {
                let generation = (0..4)
                    .rfind(|&generation| events.contains(&Event::Job { job, generation }))
                    .filter(|_| !events.contains(&Event::JobRemoved { job }));
                let latest = |serial| {
                    (0..4).rfind(|&sequence| events.contains(&Event::Pod { job, serial, sequence }))
                };
                let pods: Vec<(PodSerial, u64)> = (0..3).map(PodSerial)
                    .filter(|&serial| !events.contains(&Event::PodRemoved { job, serial }))
                    .filter_map(|serial| Some((serial, latest(serial)?)))
                    .collect();
                let missing = if pods.is_empty() { Missing::Unknown } else { Missing::OnlyPods };
                let uid = Uid::from(job.to_string());
                prop_assert_eq!(index.get(&uid), generation.as_ref().ok_or(missing));
                let held = index.pods(&uid).map(|(serial, status)| (serial, status.sequence));
                prop_assert_eq!(held.collect::<Vec<_>>(), pods);
            }
        }

        #[test]
        fn nothing_is_left_once_all_is_removed(before in events(), late in events()) {
            let mut index = Index::default();
            let pods = (0..9).map(|n| Event::PodRemoved { job: n / 3, serial: PodSerial((n % 3).into()) });
            let removals = (0..3).map(|job| Event::JobRemoved { job }).chain(pods);
            for event in before.into_iter().chain(removals).chain(late) {
                apply(&mut index, event);
            }
            prop_assert!(!index.is_empty());
            index.expire(Time(0) + REMEMBER_FOR);
            prop_assert!(index.is_empty());
        }
    }
}

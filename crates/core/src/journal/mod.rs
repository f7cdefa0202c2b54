//! A job's records: its attempts, its incidents and its downtime.
//!
//! Each kind of work tells the [`Journal`] when a fault began and when it was over. The journal numbers the
//! incidents, times them, and emits each change as a record to store. It holds only what may still change.
//! [`report`] works out goodput and advice from the stored records.

pub mod advice;
pub mod goodput;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use self::goodput::Course;
use crate::diagnosis::Finding;
use crate::effect::Effects;
use crate::model::record::{Action, Attempt, Incident, RecoveryPhase, Report, Summary, Suspension};
use crate::model::time::millis;
use crate::{Effect, Time};

/// A job's closing summary shows this many incidents, so they are kept after they are closed.
const RECENT_MAX: usize = 5;

#[derive(Clone, Debug, Default)]
pub struct Journal {
    created_at: Time,
    ended_at: Option<Time>,
    /// The latest attempt.
    attempt: Option<Attempt>,
    /// The number of the latest incident.
    last_number: u32,
    /// How many incidents have turned out to be part of another.
    merged_count: u32,
    /// The incidents that are open, and the most recent ones.
    entries: BTreeMap<u32, Entry>,
    /// The job's downtime up to `counted_until`. Time in which several faults overlap counts once.
    downtime_ms: u64,
    counted_until: Time,
    /// Since when a service has been unable to answer, with or without an incident to explain it.
    unavailable_since: Option<Time>,
    records: Effects,
}

#[derive(Clone, Debug)]
struct Entry {
    incident: Incident,
    is_open: bool,
    /// Since when the incident has held the job up, while it does.
    down_since: Option<Time>,
    /// The incident's downtime before `down_since`.
    down_ms: u64,
    /// The phase that its recovery is in, and since when.
    phase: Option<(RecoveryPhase, Time)>,
    /// When its recovery was given up, if it was.
    given_up_at: Option<Time>,
}

impl Entry {
    /// Ends the current phase, no earlier than it began. Returns when it ended.
    fn end_phase(&mut self, at: Time) -> Time {
        let Some((phase, since)) = self.phase.take() else { return at };
        *self.incident.phases_ms.entry(phase).or_default() += millis(at - since);
        at.max(since)
    }
}

/// Attempts, and the job as a whole.
impl Journal {
    pub fn new(now: Time) -> Journal {
        Journal { created_at: now, counted_until: now, ..Journal::default() }
    }

    /// Takes up the stored records of a job that has no controller, and ends its last attempt.
    pub fn reopened(now: Time, report: &Report) -> Journal {
        let mut journal = Journal {
            created_at: report.job.created_at_ms,
            attempt: report.attempt_history.last().cloned(),
            last_number: report.job.incident_count,
            downtime_ms: report.job.downtime_ms,
            counted_until: report.job.downtime_until_ms.unwrap_or_default(),
            ..Journal::default()
        };
        journal.end_attempt(now);
        let awaits_allocation = |last: &&Incident| last.allocation.is_some() && last.is_open();
        if let Some(incident) = report.incidents.last().filter(awaits_allocation) {
            journal.insert(incident.clone());
            journal.begin_downtime(incident.number, incident.at_ms);
        }
        journal
    }

    pub fn poll_record(&mut self) -> Option<Effect> {
        self.records.pop_front()
    }

    /// Puts the journal's figures into a summary.
    pub fn summarize(&self, summary: Summary) -> Summary {
        Summary {
            created_at_ms: self.created_at,
            ended_at_ms: self.ended_at,
            attempts: self.attempts(),
            incident_count: self.last_number - self.merged_count,
            downtime_ms: self.downtime_ms,
            downtime_until_ms: self.down_since(),
            ..summary
        }
    }

    pub fn created_at(&self) -> Time {
        self.created_at
    }

    pub fn attempts(&self) -> u32 {
        self.attempt.as_ref().map_or(0, |attempt| attempt.attempt + 1)
    }

    /// The latest attempt, which may have ended.
    pub fn attempt(&self) -> Option<&Attempt> {
        self.attempt.as_ref()
    }

    /// Begins the next attempt, which inherits the checkpoint of the last.
    pub fn begin_attempt(&mut self, now: Time, world_size: u32) {
        let attempt = Attempt {
            attempt: self.attempts(),
            started_at_ms: now,
            world_size,
            checkpoint: self.attempt.take().and_then(|last| last.checkpoint),
            ..Attempt::default()
        };
        self.records.push_back(Effect::Attempt(attempt.clone()));
        self.attempt = Some(attempt);
    }

    /// Changes the latest attempt, and has it stored.
    pub fn update_attempt(&mut self, change: impl FnOnce(&mut Attempt)) {
        if let Some(attempt) = &mut self.attempt {
            change(attempt);
            self.records.push_back(Effect::Attempt(attempt.clone()));
        }
    }

    /// The latest attempt, for changes that are too frequent to store. They are stored with the next update.
    pub fn attempt_mut(&mut self) -> Option<&mut Attempt> {
        self.attempt.as_mut()
    }

    pub fn has_running_attempt(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.ended_at_ms.is_none())
    }

    pub fn end_attempt(&mut self, now: Time) {
        if self.has_running_attempt() {
            self.update_attempt(|attempt| attempt.ended_at_ms = Some(now));
        }
    }

    /// The job is being suspended. The time from now until its next attempt is paused time.
    pub fn suspend(&mut self, now: Time) {
        if self.has_running_attempt() {
            let suspension = Suspension { at_ms: now, steps_lost: None };
            self.update_attempt(|attempt| _ = attempt.suspension.get_or_insert(suspension));
        }
    }

    pub fn end(&mut self, now: Time) {
        self.end_attempt(now);
        self.ended_at = Some(now);
    }

    /// Reopens the journal of a job that had ended and is resumed.
    pub fn resume(&mut self) {
        self.ended_at = None;
    }
}

/// Incidents, which are known by their numbers.
impl Journal {
    /// Drafts the next incident, with no remedy yet. It counts only once it is opened.
    pub fn draft(&self, now: Time, finding: Finding, node: Option<String>) -> Incident {
        let (number, attempt) = (self.last_number + 1, self.attempts().saturating_sub(1));
        // A batch goes on with its other tasks, and how long the lost ones had run is not known.
        let idled = self.attempt.as_ref().filter(|_| finding.task.is_none());
        Incident {
            gpus: idled.map_or(0, |attempt| attempt.gpus),
            step_ms: idled.and_then(Attempt::step_time).map(millis),
            ..finding.into_incident(number, attempt, now, node)
        }
    }

    /// Records an incident that may still change, and returns its number. This can also reopen a recent one.
    pub fn open(&mut self, incident: Incident) -> u32 {
        let number = incident.number;
        // The evidence is left out, since a job's secrets are blanked from it only later.
        tracing::info!(
            number,
            kind = %incident.kind,
            class = %incident.class,
            rank = incident.rank,
            task = incident.task,
            pod = incident.pod,
            node = incident.node,
            "opened an incident"
        );
        self.insert(incident);
        self.publish(number);
        number
    }

    /// Records an incident that is over already.
    pub fn record(&mut self, incident: Incident) {
        let number = self.open(incident);
        self.close(number);
    }

    /// An open or recent incident.
    pub fn get(&self, number: u32) -> Option<&Incident> {
        self.entries.get(&number).map(|entry| &entry.incident)
    }

    pub fn last_number(&self) -> u32 {
        self.last_number
    }

    /// The open and recent incidents that came after the one with this number, oldest first.
    pub fn after(&self, number: u32) -> impl Iterator<Item = &Incident> {
        self.entries.range(number + 1..).map(|(_, entry)| &entry.incident)
    }

    /// The last few incidents, oldest first.
    pub fn recent(&self) -> impl DoubleEndedIterator<Item = &Incident> {
        let older = self.entries.len().saturating_sub(RECENT_MAX);
        self.entries.values().skip(older).map(|entry| &entry.incident)
    }

    /// Changes an incident, and has it stored if it now differs. Returns whether it changed.
    pub fn update(&mut self, number: u32, change: impl FnOnce(&mut Incident)) -> bool {
        let Some(Entry { incident, .. }) = self.entries.get_mut(&number) else { return false };
        let before = incident.clone();
        change(incident);
        let has_changed = *incident != before;
        if has_changed {
            self.publish(number);
        }
        has_changed
    }

    /// Merges an incident into the one numbered `whole`, of which it has turned out to be a part.
    pub fn merge(&mut self, number: u32, whole: u32) {
        self.update(number, |incident| (incident.part_of, incident.charged) = (Some(whole), false));
        self.merged_count += 1;
        self.close(number);
    }

    /// Closes an incident from which the job, or the pod that it hit, has not come back. Its GPUs have been idle
    /// until now, and its downtime so far stays the job's.
    pub fn close_unrecovered(&mut self, number: u32, now: Time) {
        let Some(entry) = self.entries.get_mut(&number) else { return };
        entry.end_phase(now);
        entry.given_up_at = Some(now);
        if entry.down_since.is_some() {
            self.count_until(now);
        }
        self.publish(number);
        self.close(number);
    }

    /// The incident will not change again. Downtime that has not been ended is not counted.
    pub fn close(&mut self, number: u32) {
        let Some(entry) = self.entries.get_mut(&number) else { return };
        (entry.is_open, entry.down_since, entry.phase) = (false, None, None);
        let Incident { action, strategy, charged, downtime_ms, .. } = entry.incident;
        tracing::info!(number, %action, strategy = strategy.map(tracing::field::display), charged, downtime_ms, "closed an incident");
        let oldest_recent = self.entries.keys().nth_back(RECENT_MAX - 1).copied().unwrap_or(0);
        self.entries.retain(|&number, entry| entry.is_open || number >= oldest_recent);
    }

    fn insert(&mut self, incident: Incident) {
        self.last_number = self.last_number.max(incident.number);
        let entry = Entry {
            incident,
            is_open: true,
            down_since: None,
            down_ms: 0,
            phase: None,
            given_up_at: None,
        };
        self.entries.insert(entry.incident.number, entry);
    }

    fn publish(&mut self, number: u32) {
        let Some(Entry { incident, given_up_at, .. }) = self.entries.get_mut(&number) else {
            return;
        };
        let idle_ms = given_up_at.map_or(0, |at| millis(at - incident.at_ms));
        incident.lost_gpu_ms = incident.lost_ms(idle_ms).saturating_mul(incident.gpus.into());
        let incident = incident.clone();
        // The driver needs only the last of several versions in a row.
        self.records.pop_back_if(|last| matches!(last, Effect::Incident(i) if i.number == number));
        self.records.push_back(Effect::Incident(incident));
    }
}

/// Downtime.
impl Journal {
    /// Starts an incident's clock, unless it is running.
    pub fn begin_downtime(&mut self, number: u32, since: Time) {
        if let Some(entry) = self.entries.get_mut(&number) {
            entry.down_since.get_or_insert(since);
        }
    }

    /// An incident's recovery goes on to `phase`. This starts its clock, unless that is running.
    pub fn enter_phase(&mut self, number: u32, phase: RecoveryPhase, at: Time) {
        if let Some(entry) = self.entries.get_mut(&number) {
            let at = entry.end_phase(at);
            entry.phase = Some((phase, at));
            entry.down_since.get_or_insert(at);
        }
    }

    pub fn phase(&self, number: u32) -> Option<RecoveryPhase> {
        self.entries.get(&number)?.phase.map(|(phase, _)| phase)
    }

    /// Moves the start of an incident back to `at`, if that is earlier.
    pub fn backdate(&mut self, number: u32, at: Time) {
        let Some(entry) = self.entries.get_mut(&number).filter(|entry| at < entry.incident.at_ms)
        else {
            return;
        };
        let earlier_by = entry.incident.at_ms - at;
        entry.incident.at_ms = at;
        *entry.incident.phases_ms.entry(RecoveryPhase::Detect).or_default() += millis(earlier_by);
        entry.down_since = entry.down_since.map(|since| since - earlier_by);
        self.publish(number);
    }

    /// Discards an incident's downtime so far, because the job has kept working until now.
    pub fn discard_downtime(&mut self, number: u32) {
        if let Some(entry) = self.entries.get_mut(&number) {
            entry.incident.phases_ms.clear();
            (entry.down_since, entry.phase) = (None, None);
        }
    }

    /// Stops an incident's clock, and adds the time to its downtime and to the job's.
    pub fn end_downtime(&mut self, number: u32, at: Time) {
        let Some(entry) = self.entries.get_mut(&number) else { return };
        let has_phase = entry.phase.is_some();
        let at = entry.end_phase(at);
        if entry.down_since.is_some() {
            self.count_until(at);
        }
        let Some(entry) = self.entries.get_mut(&number) else { return };
        entry.down_ms += entry.down_since.take().map_or(0, |since| millis(at - since));
        if entry.incident.downtime_ms.replace(entry.down_ms) != Some(entry.down_ms) || has_phase {
            self.publish(number);
        }
    }

    /// Ends the downtime between two allocations, now that the job has the next one.
    pub fn end_wait_for_allocation(&mut self, now: Time) {
        let is_waiting = |incident: &&Incident| incident.allocation.is_some() && incident.is_open();
        let number = self.recent().rfind(is_waiting).map(|incident| incident.number);
        if let Some(number) = number {
            self.end_downtime(number, now);
            self.close(number);
        }
    }

    /// Records the end of an allocation. If the job is to have another, it is down until then.
    pub fn end_allocation(&mut self, incident: Incident) {
        self.end_wait_for_allocation(incident.at_ms);
        if incident.action == Action::Restart {
            let since = incident.at_ms;
            let number = self.open(incident);
            self.begin_downtime(number, since);
        } else {
            self.record(incident);
        }
    }

    /// Makes the end of an allocation part of the incident that has led to it, which lasts until the next one.
    pub fn extend_to_next_allocation(&mut self, mut incident: Incident, allocation: u32) {
        let Incident { number, at_ms, .. } = incident;
        self.downtime_ms =
            self.downtime_ms.saturating_sub(incident.downtime_ms.take().unwrap_or(0));
        self.insert(Incident { action: Action::Restart, allocation: Some(allocation), ..incident });
        self.begin_downtime(number, at_ms);
        self.publish(number);
    }

    /// Notes that a service has been unable to answer since `since`.
    pub fn begin_unavailability(&mut self, since: Time) {
        self.unavailable_since.get_or_insert(since);
    }

    pub fn end_unavailability(&mut self, now: Time) {
        if self.unavailable_since.is_some() {
            self.count_until(now);
            self.unavailable_since = None;
        }
    }

    /// If the job is down, returns the start of the downtime that has not been counted yet.
    fn down_since(&self) -> Option<Time> {
        let clocks = self.entries.values().filter_map(|entry| entry.down_since);
        Some(clocks.chain(self.unavailable_since).min()?.max(self.counted_until))
    }

    fn count_until(&mut self, at: Time) {
        self.downtime_ms += self.down_since().map_or(0, |since| millis(at - since));
        self.counted_until = self.counted_until.max(at);
    }
}

/// Puts a job's stored records together, with the goodput and the advice that follow from them.
pub fn report(now: Time, job: Summary, attempts: Vec<Attempt>, incidents: Vec<Incident>) -> Report {
    let mut report =
        Report { job, attempt_history: attempts, incidents, goodput: None, advice: Vec::new() };
    report.goodput = Course::of(&report, now).and_then(|course| course.goodput(&report));
    report.advice = advice::of(&report);
    report
}

stored! {
    struct Journal {
        "created_at" => created_at: Time,
        "ended_at" => ended_at: Option<Time>,
        "attempt" => attempt: Option<Attempt>,
        "last_number" => last_number: u32,
        "merged_count" => merged_count: u32,
        "entries" => entries: BTreeMap<u32, Entry>,
        "downtime_ms" => downtime_ms: u64,
        "counted_until" => counted_until: Time,
        "unavailable_since" => unavailable_since: Option<Time>,
    } except { records }
}

stored! {
    struct Entry {
        "incident" => incident: Incident,
        "is_open" => is_open: bool,
        "down_since" => down_since: Option<Time>,
        "down_ms" => down_ms: u64,
        "phase" => phase: Option<(RecoveryPhase, Time)>,
        "given_up_at" => given_up_at: Option<Time>,
    }
}

//! Polls the database for the events and counts of jobs whose controllers are other processes.

use std::collections::BTreeMap;
use std::sync::Arc;

use remuster_core::model::id::Uid;
use remuster_core::model::record::{Incident, Phase, Report, Summary};
use remuster_store::{Database, Listed, StoreError};
use tokio::sync::broadcast;

use crate::server::Counts;
use crate::server::api::Event;

pub struct StorePoller {
    events: broadcast::Sender<Arc<Event>>,
    log: fn(&str),
    /// The jobs that have not ended, by UID, each with those of its incidents that may still change.
    pub live: BTreeMap<Uid, (Summary, Vec<Incident>)>,
    pub counts: Counts,
    revision: Option<i64>,
}

impl StorePoller {
    pub fn new(events: broadcast::Sender<Arc<Event>>, log: fn(&str)) -> StorePoller {
        StorePoller {
            events,
            log,
            live: BTreeMap::new(),
            counts: Counts::default(),
            revision: None,
        }
    }

    /// Announces a new job, and follows it.
    pub fn follow(&mut self, job: Summary) {
        self.announce(&job);
        self.take_up(job);
    }

    /// Follows a job without announcing its current phase.
    pub fn take_up(&mut self, job: Summary) {
        self.live.extend((!job.phase.has_ended()).then(|| (job.uid.clone(), (job, Vec::new()))));
    }

    fn announce(&self, job: &Summary) {
        let Summary { name, uid, phase, reason, .. } = job.clone();
        (self.log)(&format!(
            "{name} is {phase}{}",
            reason.iter().map(|why| format!(": {why}")).collect::<String>()
        ));
        let _ = self.events.send(Arc::new(Event::Job { name, uid, phase, reason }));
    }

    /// Publishes what has changed since the last call. `list` gives the followed jobs, and may omit ended ones.
    pub fn look(
        &mut self,
        database: &Database,
        list: impl FnOnce(&Database) -> Result<Vec<Listed>, StoreError>,
    ) -> Result<(), StoreError> {
        let revision = Some(database.revision()?);
        if revision == self.revision {
            return Ok(());
        }
        let listed = list(database)?.into_iter().map(|job| (job.summary.uid.clone(), job.summary));
        let now: BTreeMap<Uid, Summary> = listed.collect();
        let outline =
            |job: &Summary| (job.phase, job.incident_count, job.downtime_until_ms.is_some());
        let changed = self.live.iter().filter(|(uid, (job, known))| {
            now.get(*uid).map(outline) != Some(outline(job)) || known.iter().any(Incident::is_open)
        });
        for uid in changed.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
            let (report, known) = (database.report(&uid)?, self.live.remove(&uid));
            if let Some((report, (before, known))) = report.zip(known) {
                self.compare(report, &before, &known);
            }
        }
        self.revision = revision;
        Ok(())
    }

    fn compare(&mut self, report: Report, before: &Summary, known: &[Incident]) {
        let Report { job, mut incidents, .. } = report;
        for incident in &incidents {
            let is_new = incident.number > before.incident_count;
            if is_new || known.iter().any(|own| own.number == incident.number && own != incident) {
                *self.counts.incidents.entry(incident.kind.to_string()).or_default() +=
                    u64::from(is_new);
                let _ = self.events.send(Arc::new(Event::incident(&job.name, &job.uid, incident)));
            }
        }
        if job.phase != before.phase {
            self.announce(&job);
        }
        if job.phase.has_ended() {
            return self.counts.note_end(job.phase);
        }
        incidents.retain(|own| own.is_open() || own.number == job.incident_count);
        self.live.insert(job.uid.clone(), (job, incidents));
    }

    pub fn phases(&self) -> impl Iterator<Item = Phase> {
        self.live.values().map(|(job, _)| job.phase)
    }
}

//! Events and counts. Controllers write only to the database, so these come from looking at that.

use std::collections::BTreeMap;
use std::sync::Arc;

use remuster_controller::server::Counts;
use remuster_controller::server::api::Event;
use remuster_core::record::{Incident, Phase, Summary};
use remuster_store::{Database, StoreError};
use tokio::sync::broadcast;

pub struct News {
    events: broadcast::Sender<Arc<Event>>,
    log: fn(&str),
    /// The jobs that are not over, by UID, each with its last incident.
    pub live: BTreeMap<String, (Summary, Option<Incident>)>,
    pub counts: Counts,
    revision: Option<i64>,
}

impl News {
    pub fn new(events: broadcast::Sender<Arc<Event>>, log: fn(&str)) -> News {
        News { events, log, live: BTreeMap::new(), counts: Counts::default(), revision: None }
    }

    pub fn follow(&mut self, job: Summary) {
        self.announce(&job);
        self.live.insert(job.uid.clone(), (job, None));
    }

    fn announce(&self, job: &Summary) {
        let Summary { name, uid, phase, reason, .. } = job.clone();
        (self.log)(&format!(
            "{name} is {phase}{}",
            reason.iter().map(|why| format!(": {why}")).collect::<String>()
        ));
        let _ = self.events.send(Arc::new(Event::Job { name, uid, phase, reason }));
    }

    pub fn look(&mut self, database: &Database) -> Result<(), StoreError> {
        let revision = Some(database.revision()?);
        if revision == self.revision {
            return Ok(());
        }
        let listed =
            database.dispatched()?.into_iter().map(|job| (job.summary.uid.clone(), job.summary));
        let now: BTreeMap<String, Summary> = listed.collect();
        let outline = |job: &Summary| (job.phase, job.incident_count, job.downtime_ms);
        let changed = self
            .live
            .iter()
            .filter(|(uid, (job, _))| now.get(*uid).map(outline) != Some(outline(job)));
        for uid in changed.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
            let (report, known) = (database.report(&uid)?, self.live.remove(&uid));
            let Some((mut report, (before, last))) = report.zip(known) else { continue };
            let is_news = |own: &&Incident| {
                own.number >= before.incident_count && Some(*own) != last.as_ref()
            };
            for incident in report.incidents.iter().filter(is_news) {
                let count = self.counts.incidents.entry(incident.kind.to_string()).or_default();
                *count += u64::from(incident.number > before.incident_count);
                // Its detail is what the job has printed, which is not for everybody.
                let incident = Box::new(Incident { detail: None, ..incident.clone() });
                let _ = self.events.send(Arc::new(Event::Incident {
                    name: before.name.clone(),
                    uid: uid.clone(),
                    incident,
                }));
            }
            if report.job.phase != before.phase {
                self.announce(&report.job);
            }
            match report.job.phase {
                phase if phase.has_ended() => self.counts.note_end(phase),
                _ => drop(self.live.insert(uid, (report.job, report.incidents.pop()))),
            }
        }
        self.revision = revision;
        Ok(())
    }

    pub fn phases(&self) -> impl Iterator<Item = Phase> {
        self.live.values().map(|(job, _)| job.phase)
    }
}

//! The engine's side of a [`Cluster`](super::Cluster): what it hears, and what it has recorded.

use std::time::Duration;

use remuster_core::Job;
use remuster_core::health::{Evidence, State, Subject};
use remuster_core::job::Command;
use remuster_core::model::record::{Incident, Phase, Summary};
use remuster_core::model::submission::Submission;
use remuster_scheduler::Update;
use remuster_store::{Changes, StoreError};

use super::api::Event;
use super::cluster::{News, Verdict};
use super::submissions::apply_class;
use super::{Backend, Engine, PublicRefusal, scheduling};

/// Waiting jobs are explained again this often, since what they wait for changes with no event of their own.
const EXPLAIN_EVERY: Duration = Duration::from_secs(2);

impl<B: Backend> Engine<B> {
    /// Makes the home's copy agree with the cluster, and returns the jobs that are not over.
    pub(super) fn restore(&mut self) -> Result<Option<Vec<Job>>, StoreError> {
        let now = self.clock.now();
        let Some(restored) = self.backend.cluster().map(|cluster| cluster.restore(now)) else {
            return Ok(None);
        };
        let database = self.recorder.database();
        let mut gone = std::collections::BTreeSet::from_iter(database.mirrored()?);
        restored.history.iter().for_each(|(job, _)| _ = gone.remove(&job.uid));
        database.delete(&Vec::from_iter(gone))?;
        database.mirror(restored.history.iter().map(|(job, changes)| (job.clone(), changes)))?;
        database.forget_health(self.backend.nodes().map(|node| &*node.name))?;
        for (subject, health) in restored.health {
            self.ledger.change(subject, health);
        }
        Ok(Some(restored.live))
    }

    pub(super) fn take_news(&mut self) {
        let Some(cluster) = self.backend.cluster() else { return };
        for news in cluster.poll_news(self.clock.now(), &mut self.scheduler) {
            self.handle_news(news);
        }
    }

    /// Handles one item of news. The home only mirrors the cluster, so a failed write to it is ignored.
    pub(super) fn handle_news(&mut self, news: News) {
        let now = self.clock.now();
        match news {
            News::Job(submission) => self.take_in(*submission),
            News::Untaken(job) => {
                let _ = self.recorder.database().mirror([(*job, &Changes::default())].into_iter());
            }
            News::Update(uid, mut wanted) => {
                apply_class(&self.cluster_classes, &mut wanted.scheduling);
                if let (Err(refusal), Some(cluster)) =
                    (self.update(&uid, wanted), self.backend.cluster())
                {
                    cluster.refuse(&uid, &refusal.cause, &refusal.hint);
                }
            }
            News::Reshaped(uid) => {
                if let Some(entry) = self.index.get(&uid).ok().filter(|entry| entry.admitted) {
                    let shapes = scheduling::shapes(&self.backend, &entry.job);
                    self.scheduler.handle_updates(now, [Update::Shapes((&uid).into(), shapes)]);
                }
            }
            News::Recorded(uid) => self.release_held(&uid),
            News::JobGone(uid) => {
                self.feed(&uid, |entry, cx| {
                    entry.job.handle_command(cx, &Command::Cancel, "its deletion")
                });
            }
            News::Forgotten(uid) => {
                self.feed(&uid, |entry, _| entry.deleted = true);
                let _ = self.recorder.database().delete(&[uid]);
            }
            News::OverQuota(pod) => {
                self.feed(&pod.job, |entry, cx| entry.job.handle_over_quota(cx, pod.serial));
            }
            News::Pod((id, status)) => self.handle_pod(&id, &status),
            News::Node(name) => self.offer_node(&name),
            News::Health(node, verdict) => self.judge(&node, verdict),
            News::Queues(queues) => self.configure(queues),
            News::Classes(classes) => self.cluster_classes = classes,
            News::ReportedFaults(source, node, all) if self.backend.node(&node).is_some() => {
                self.take_reported_faults(vec![(source, node, all)])
            }
            News::ReportedFaults(..) => {}
            News::Public(claims) if claims.all.is_empty() => {}
            News::Public(claims) => {
                if let Err(PublicRefusal::Invalid(why) | PublicRefusal::TooMany(why)) =
                    self.take_claims(claims)
                {
                    (self.mode.log)(&format!(
                        "WARNING: a ConfigMap's public fault is not taken: {why}"
                    ));
                }
            }
            News::Foreign(job, incidents, known) => self.show_foreign(*job, incidents, known),
            News::ForeignGone(uid) => {
                self.managers.remove(&uid);
                self.release_held(&uid);
                let _ = self.recorder.database().delete(&[uid]);
            }
            News::Orders(uid) => self.send_orders(&uid),
        }
    }

    fn show_foreign(&mut self, job: Summary, incidents: Vec<Incident>, mut known: u32) {
        let mut changes = Changes::default();
        for incident in incidents {
            if known < incident.number {
                known = incident.number;
                *self.counts.incidents.entry(incident.kind.to_string()).or_default() += 1;
            }
            changes.incidents.insert(incident.number, incident.clone());
            self.news.push(Event::incident(&job.name, &job.uid, &incident));
        }
        let _ = self.recorder.database().mirror([(job, &changes)].into_iter());
    }

    fn take_in(&mut self, mut submission: Submission) {
        apply_class(&self.cluster_classes, &mut submission.manifest.scheduling);
        let mut job = Job::new(submission);
        match self.scheduler.admit(self.clock.now(), scheduling::application(&self.backend, &job)) {
            Ok(queue) => {
                job.set_queue(queue);
                let _ = self
                    .recorder
                    .database()
                    .mirror([(job.summary(), &Changes::default())].into_iter());
                self.unrecorded.insert(job.uid().to_owned());
                self.begin(job);
            }
            Err(refusal) => {
                let cluster = self.backend.cluster();
                cluster
                    .into_iter()
                    .for_each(|c| c.refuse(job.uid(), &refusal.cause, &refusal.hint));
            }
        }
    }

    fn judge(&mut self, node: &str, verdict: Verdict) {
        let (now, subject) = (self.clock.now(), Subject::node(node));
        match verdict {
            Verdict::Doubted(why) => {
                // The node's agents may have reported the same fault already.
                if self.ledger.get(&subject).is_none_or(|h| h.state(now) == State::Healthy) {
                    self.ledger.record_fault(now, subject, Evidence::Weak, &why, true);
                }
            }
            Verdict::Broken(why) => {
                if self.ledger.record_condition(now, subject, &why) {
                    let jobs = self.index.jobs().filter(|entry| entry.hosted.is_some());
                    for uid in jobs.map(|entry| entry.job.uid().to_owned()).collect::<Vec<_>>() {
                        self.feed(&uid, |entry, cx| {
                            entry.job.handle_gang(cx, |gang, cx| gang.handle_sick(cx, node, &why))
                        });
                    }
                }
            }
            Verdict::Mended(why) => self.ledger.clear_condition(now, subject, why),
            Verdict::Quarantined(why) => self.ledger.quarantine(now, subject, &why),
            Verdict::Released => _ = self.ledger.release_all(now, node, None),
        }
    }

    pub(super) fn record_in_cluster(&mut self) {
        let (now, changed) = (self.clock.now(), std::mem::take(&mut self.unrecorded));
        let mut waiting = Vec::new();
        if self.backend.cluster().is_some() && now - self.explained_at >= EXPLAIN_EVERY {
            self.explained_at = now;
            let jobs = self.index.jobs().map(|entry| &entry.job);
            let jobs = jobs.filter(|job| job.phase() != Phase::Running || !job.asked().is_empty());
            waiting.extend(jobs.map(|job| job.uid().to_owned()));
        }
        for uid in changed.iter().chain(waiting.iter().filter(|uid| !changed.contains(*uid))) {
            if let (Some(wait), Ok(entry), Some(cluster)) =
                (self.explain(uid), self.index.get(uid), self.backend.cluster())
            {
                cluster.record(now, &entry.job, &wait, changed.contains(uid));
            }
        }
    }
}

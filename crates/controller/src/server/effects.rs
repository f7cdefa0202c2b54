//! What becomes of the jobs' effects: records are stored, and only then are orders carried out.

use std::sync::Arc;
use std::time::Duration;

use remuster_core::Effect;
use remuster_core::model::id::Uid;
use remuster_core::model::pod::{PodId, Removal};
use remuster_scheduler::Update;

use super::api::Event;
use super::held::Held;
use super::{Backend, Engine, scheduling};

/// Even with a TTL of 0, a job stays for long enough that `remuster wait` sees how it ended.
const TTL_MIN: Duration = Duration::from_secs(2);
/// Logs are pruned at most this often, since pruning looks at every job that has logs.
const PRUNE_EVERY: Duration = Duration::from_secs(10);

impl<B: Backend> Engine<B> {
    pub(super) fn collect(&mut self, uid: &Uid) {
        let Some(entry) = self.index.get_mut(uid) else { return };
        let (name, mut updates) = (entry.job.manifest().name.clone(), Vec::new());
        let mut changed = false;
        while let Some(effect) = entry.job.poll_effect() {
            let shapes = || scheduling::shapes(&self.backend, &entry.job);
            if let Some(update) = Update::of(uid, &effect, shapes) {
                updates.push(update);
                continue;
            }
            if let Effect::Incident(incident) = &effect {
                if incident.number > entry.incidents_shown {
                    entry.incidents_shown = incident.number;
                    *self.counts.incidents.entry(incident.kind.to_string()).or_default() += 1;
                }
                self.news.push(Event::incident(&name, uid, incident));
            }
            if let Some(cluster) = self.backend.cluster() {
                changed |= matches!(effect, Effect::Save | Effect::Incident(_));
                cluster.note(uid, &effect);
            }
            self.actions
                .extend(self.recorder.note(uid, effect).map(|action| (uid.to_owned(), action)));
        }
        let phase = entry.job.phase();
        let before = entry.phase_shown.replace(phase);
        if before != Some(phase) {
            let reason = entry.job.reason().map(str::to_owned);
            if before.is_some() {
                self.recorder.note(uid, Effect::Save);
                changed |= self.backend.cluster().is_some();
            }
            if phase.has_ended() {
                self.counts.note_end(phase);
            }
            self.news.push(Event::Job { name, uid: uid.to_owned(), phase, reason });
        }
        if let Some((state, reason)) = entry.job.service_state()
            && entry.state_shown.replace(state) != Some(state)
        {
            let (name, reason) = (entry.job.manifest().name.clone(), reason.map(str::to_owned));
            self.news.push(Event::Service { name, uid: uid.to_owned(), state, reason });
        }
        if entry.admitted {
            entry.admitted = !phase.has_ended();
            updates.extend(phase.has_ended().then(|| Update::Remove(uid.into())));
            self.scheduler.handle_updates(self.clock.now(), updates);
        }
        self.unrecorded.extend(changed.then(|| uid.to_owned()));
        self.touched.insert(uid.to_owned());
    }

    /// Ends a turn: schedules, stores the records, carries out the orders, and publishes the events.
    pub(super) fn settle(&mut self) {
        if self.ledger.changes().next().is_some() {
            self.review_nodes();
        }
        self.tend_cluster(false);
        self.schedule();
        while self.catch_up() {
            self.schedule();
        }
        let index = &self.index;
        let find = |uid: &Uid| index.get(uid).ok().map(|entry| &entry.job);
        if self.recorder.flush(find, &mut self.ledger).is_some() {
            (self.mode.log)(&match self.recorder.error() {
                Some(error) => format!(
                    "WARNING: the store cannot be written ({error}); jobs go on, but none is taken"
                ),
                None => "the store is being written again".into(),
            });
        }
        self.record_in_cluster();
        self.act();
        let cluster = self.backend.cluster();
        let is_cluster = cluster.map(|c| c.finish_turn(self.clock.now(), &mut self.scheduler));
        if self.recorder.error().is_none() || is_cluster.is_some() {
            self.tidy();
        }
        for event in std::mem::take(&mut self.news) {
            if let Event::Job { name, phase, reason, .. } = &event
                && self.mode.serves_home
                && *phase != remuster_core::model::record::Phase::Pending
            {
                let reason =
                    reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
                (self.mode.log)(&format!("{name}: {phase}{reason}"));
            }
            // Sending fails only if there is no subscriber.
            let _ = self.events.send(Arc::new(event));
        }
    }

    fn act(&mut self) {
        for (uid, action) in std::mem::take(&mut self.actions) {
            self.host(&uid);
            let Some(entry) = self.index.get_mut(&uid) else { continue };
            match action {
                Effect::Create(order) if entry.job.has_pod(order.serial) => {
                    self.counts.pods_created += 1;
                    self.backend.create(entry.job.submission(), &order);
                }
                Effect::Delete { serial } => {
                    let how = entry.job.removal(serial);
                    self.backend.delete(&PodId { job: uid.clone(), serial }, how);
                    if how == Removal::Stop && self.backend.cluster().is_some() {
                        self.after_record(&uid, Held::Leave(serial));
                    }
                }
                Effect::Orders => self.send_orders(&uid),
                Effect::Routes => self.after_record(&uid, Held::Routes),
                effect @ (Effect::Order { .. } | Effect::Notice(_)) => {
                    // The agents of a foreground job put notices in its log, which is shown.
                    if let Effect::Notice(text) = &effect
                        && (self.mode.serves_home
                            || entry.hosted.is_none()
                            || entry.job.gang().is_none())
                    {
                        (self.mode.log)(&format!("{}: {text}", entry.job.manifest().name));
                    }
                    self.after_record(&uid, Held::ForAgents(effect));
                }
                _ => {}
            }
        }
    }

    /// Tries again to create the pods that the backend has had to put off.
    pub(super) fn create_deferred(&mut self) {
        let deferred = self.backend.take_deferred();
        let was_deferring = std::mem::replace(&mut self.is_deferring, !deferred.is_empty());
        if let Some(cause) = deferred.values().next().filter(|_| !was_deferring) {
            (self.mode.log)(&format!("WARNING: pods wait to be started: {cause}"));
        }
        for entry in deferred.keys().filter_map(|uid| self.index.get(uid).ok()) {
            for (order, _) in entry.job.pod_orders().filter(|(_, has_run)| !has_run) {
                self.backend.create(entry.job.submission(), &order);
            }
        }
    }

    /// Lets go of the pods and jobs whose ends have been stored.
    fn tidy(&mut self) {
        let (now, mut ended) = (self.clock.now(), Vec::new());
        for uid in std::mem::take(&mut self.touched) {
            let over = self.index.pods(&uid).filter(|&(serial, status)| {
                status.phase.is_over() && !self.is_ahead(&uid, serial, status)
            });
            for serial in over.map(|(serial, _)| serial).collect::<Vec<_>>() {
                let id = PodId { job: uid.clone(), serial };
                self.index.remove_pod(now, &id);
                self.backend.forget(&id);
            }
            let Some(entry) = self.index.get_mut(&uid) else { continue };
            if !entry.job.has_pods() && entry.job.started_at().is_some() {
                entry.hosted = None;
                self.backend.vacate(&uid);
            }
            // Nobody can resume the job of a foreground command.
            if entry.job.is_final() || (entry.job.phase().has_ended() && !self.mode.serves_home) {
                let ttl = entry.job.manifest().ttl.filter(|_| self.mode.serves_home);
                ended.push((uid, ttl.map(|ttl| now + ttl.max(TTL_MIN))));
            }
        }
        if ended.is_empty() {
            return;
        }
        let retired: Vec<_> = ended.iter().map(|(uid, expires_at)| (uid, *expires_at)).collect();
        if self.recorder.database().retire(&retired).is_err() {
            return self.touched.extend(ended.into_iter().map(|(uid, _)| uid));
        }
        for (uid, _) in ended {
            let Some(entry) = self.index.remove_job(now, &uid) else { continue };
            self.live -= 1;
            self.managers.remove(&uid);
            if entry.deleted {
                let _ = self.recorder.database().delete(&[uid]);
            }
        }
        self.prune_at.get_or_insert(now + PRUNE_EVERY);
    }
}

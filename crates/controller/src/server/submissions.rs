//! Takes in new jobs. Those that arrive in the same turn share one write to the disk.

use std::collections::BTreeMap;

use remuster_core::Job;
use remuster_core::model::id::Uid;
use remuster_core::model::manifest::{Manifest, Scheduling};
use remuster_core::model::submission::Submission;
use remuster_formats::Problem;
use remuster_formats::queues::PriorityClass;
use remuster_scheduler::Update;
use remuster_store::{ENVIRONMENT_SECRETS, Principal};

use super::api::Refusal;
use super::updates::Resubmission;
use super::{Backend, Engine, NewJobs, scheduling};

/// Bounds the server's memory, and the time that it takes to start.
const LIVE_JOBS_MAX: usize = 100_000;

fn random_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// Applies the job's priority class. Returns whether that is one of `classes`.
pub(super) fn apply_class(
    classes: &BTreeMap<String, PriorityClass>,
    scheduling: &mut Scheduling,
) -> bool {
    let class = scheduling.priority_class.as_ref().and_then(|name| classes.get(name));
    if let Some(class) = class {
        scheduling.priority = class.value;
        scheduling.may_preempt &= class.may_preempt;
        scheduling.preemptable &= class.preemptable;
    }
    class.is_some()
}

impl<B: Backend> Engine<B> {
    /// Returns the UIDs of each set's jobs, or why the whole set was refused.
    pub(super) fn submit(
        &mut self,
        sets: Vec<(NewJobs, Principal)>,
    ) -> Vec<Result<Vec<Uid>, Refusal>> {
        if sets.is_empty() {
            return Vec::new();
        }
        let mut jobs_left = LIVE_JOBS_MAX.saturating_sub(self.live);
        let mut updates = Vec::new();
        let admit = |(mut jobs, who): (NewJobs, Principal)| {
            updates.push_mut(Vec::new()).extend(self.take_resubmissions(&mut jobs, &who)?);
            let full = || Refusal::full(LIVE_JOBS_MAX);
            jobs_left = jobs_left.checked_sub(jobs.count()).ok_or_else(full)?;
            self.admit_all(jobs, &who)
        };
        let admitted: Vec<Result<Vec<Job>, Refusal>> = sets.into_iter().map(admit).collect();
        let to_store: Vec<&[Job]> = admitted.iter().flatten().map(Vec::as_slice).collect();
        let stored = self.recorder.database().submit(&to_store, self.mode.serves_home);
        let mut verdicts = stored.map(Vec::into_iter).map_err(|error| Refusal::unstored(&error));
        let accept = |(jobs, updates): (Result<Vec<Job>, Refusal>, Vec<Resubmission>)| {
            let jobs = jobs?;
            let refusal = match &mut verdicts {
                Ok(verdicts) => {
                    verdicts.next().and_then(Result::err).map(|error| Refusal::unstored(&error))
                }
                Err(refusal) => Some(refusal.clone()),
            };
            if let Some(refusal) = refusal {
                self.withdraw(&jobs);
                return Err(refusal);
            }
            let mut uids: Vec<Uid> = jobs.into_iter().map(|job| self.begin(job)).collect();
            for Resubmission { position, uid, wanted } in updates {
                self.update(&uid, wanted)?;
                uids.insert(position, uid);
            }
            Ok(uids)
        };
        admitted.into_iter().zip(updates).map(accept).collect()
    }

    fn admit_all(&mut self, jobs: NewJobs, who: &Principal) -> Result<Vec<Job>, Refusal> {
        let mut admitted = Vec::new();
        for manifest in jobs.manifests {
            match self.admit(manifest, jobs.directory.clone(), who) {
                Ok(job) => admitted.push(job),
                Err(refusal) => {
                    self.withdraw(&admitted);
                    return Err(refusal);
                }
            }
        }
        Ok(admitted)
    }

    /// Resolves the priority classes that the jobs' own file did not define.
    pub(super) fn apply_classes(&self, jobs: &mut NewJobs) {
        for scheduling in jobs.manifests.iter_mut().map(|manifest| &mut manifest.scheduling) {
            if !apply_class(&self.classes, scheduling)
                && let Some(name) = &scheduling.priority_class
            {
                jobs.warnings.push(Problem {
                    file: jobs.file.clone(),
                    line: None,
                    field: "spec.priorityClassName".into(),
                    cause: format!(
                        "there is no PriorityClass `{name}`, so the priority is {}",
                        scheduling.priority
                    ),
                    hint: "define it in this file, or in the server's queue file".into(),
                });
            }
        }
    }

    fn admit(
        &mut self,
        manifest: Manifest,
        directory: Option<String>,
        who: &Principal,
    ) -> Result<Job, Refusal> {
        let now = self.clock.now();
        let mut job = Job::new(Submission {
            uid: random_id().into(),
            manifest,
            user: who.user.clone(),
            groups: who.groups.clone(),
            queue: String::new(),
            directory,
            key: random_id(),
            at: now,
            inherited_secrets: Vec::new(),
        });
        job.inherit_secrets(&ENVIRONMENT_SECRETS);
        let queue = self
            .scheduler
            .admit(now, scheduling::application(&self.backend, &job))
            .map_err(|refusal| {
                let status =
                    if refusal.forbidden { Refusal::FORBIDDEN } else { Refusal::BAD_INPUT };
                Refusal::new(
                    status,
                    format!("{}: {}", job.manifest().name, refusal.cause),
                    refusal.hint,
                )
            })?;
        job.set_queue(queue);
        Ok(job)
    }

    fn withdraw(&mut self, jobs: &[Job]) {
        let removals = jobs.iter().map(|job| Update::Remove(job.uid().into()));
        self.scheduler.handle_updates(self.clock.now(), removals);
    }

    pub(super) fn begin(&mut self, job: Job) -> Uid {
        let uid = job.uid().to_owned();
        self.counts.submitted += 1;
        self.insert(job, None, 0);
        self.feed(&uid, |entry, cx| entry.job.handle_loaded(cx));
        uid
    }
}

//! Changes to the spec of a job that is running.

use std::path::Path;

use remuster_core::Job;
use remuster_core::job::{self, Command};
use remuster_core::model::id::Uid;
use remuster_core::model::manifest::Manifest;
use remuster_core::model::submission::Submission;
use remuster_scheduler::Update;
use remuster_store::{ENVIRONMENT_SECRETS, Principal};

use super::api::Refusal;
use super::{Backend, Engine, NewJobs};

/// A new version of a running service, with its place among the jobs of its file.
pub(super) struct Resubmission {
    pub position: usize,
    pub uid: Uid,
    pub wanted: Box<Manifest>,
}

impl<B: Backend> Engine<B> {
    /// Takes the services that are already running out of `jobs`, if `who` may update them all.
    pub(super) fn take_resubmissions(
        &mut self,
        jobs: &mut NewJobs,
        who: &Principal,
    ) -> Result<Vec<Resubmission>, Refusal> {
        let mut found = Vec::new();
        for (position, mut wanted) in std::mem::take(&mut jobs.manifests).into_iter().enumerate() {
            let Some(own) = self.running_namesake(&wanted).map(Job::submission).cloned() else {
                jobs.manifests.push(wanted);
                continue;
            };
            let uid = own.uid.clone();
            if !(who.admin
                || who.user == own.user
                || self.scheduler.may_administer(&who.user, &who.groups, &uid))
            {
                return Err(Refusal::not_owner(&wanted.name, &own.user));
            }
            job::Refusal::of_update(&own.manifest, &wanted).map_or(Ok(()), Err)?;
            if let Some(directory) =
                jobs.directory.as_ref().filter(|_| jobs.directory != own.directory)
            {
                move_to(&mut wanted, Path::new(directory));
            }
            let mut draft = Job::new(Submission { manifest: wanted.clone(), ..own });
            draft.inherit_secrets(&ENVIRONMENT_SECRETS);
            let kept = self.recorder.database().keep_secrets(&uid, &draft);
            kept.map_err(|error| Refusal::unstored(&error))?;
            found.push(Resubmission { position, uid, wanted: wanted.into() });
        }
        Ok(found)
    }

    fn running_namesake(&self, wanted: &Manifest) -> Option<&Job> {
        wanted.service.as_ref()?;
        let mut services =
            self.services.iter().filter_map(|uid| Some(&self.index.get(uid).ok()?.job));
        services.find(|job| {
            let Manifest { name, namespace, .. } = job.manifest();
            (name, namespace) == (&wanted.name, &wanted.namespace) && job.takes_updates()
        })
    }

    pub(super) fn update(&mut self, uid: &Uid, wanted: Box<Manifest>) -> Result<(), job::Refusal> {
        let Ok(entry) = self.index.get(uid) else { return Ok(()) };
        let reordered = entry.admitted && entry.job.manifest().scheduling != wanted.scheduling;
        let is_local = self.backend.cluster().is_none();
        let done = self.feed(uid, |entry, cx| {
            entry.job.handle_command(cx, &Command::Update(wanted), "")?;
            if is_local {
                entry.job.inherit_secrets(&ENVIRONMENT_SECRETS);
            }
            Ok(())
        });
        if let Some(entry) = self.index.get(uid).ok().filter(|entry| reordered && entry.admitted) {
            let (now, ask) =
                (self.clock.now(), Update::Ask(uid.into(), entry.job.asked().to_vec()));
            self.scheduler.handle_updates(now, [Update::Remove(uid.into())]);
            self.admit_again(uid);
            self.scheduler.handle_updates(now, [ask]);
        }
        done.unwrap_or(Ok(()))
    }
}

/// Has a service's instances run in `directory`. That makes it part of the version, which can be rolled back.
fn move_to(service: &mut Manifest, directory: &Path) {
    let pods = service.tasks.iter_mut().map(|task| &mut task.pod);
    for container in pods.flat_map(|pod| pod.init_containers.iter_mut().chain(&mut pod.containers))
    {
        let path =
            container.working_dir.iter().fold(directory.to_owned(), |outer, own| outer.join(own));
        container.working_dir = Some(path.display().to_string());
    }
}

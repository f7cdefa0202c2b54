//! Which job a launcher runs, and that job's state machine.

use std::fs::File;
use std::path::Path;

use remuster_agent::redact::Redactor;
use remuster_core::LaunchedJob;
use remuster_core::model::id::Uid;
use remuster_core::model::launch::{LaunchSpec, Work};
use remuster_core::model::record::Report;
use remuster_core::model::secrets::Secrets;
use remuster_core::model::spec::{JobSpec, Nodes, Policy};
use remuster_formats::signatures;
use remuster_slurm::files::Files;
use remuster_store::{Database, Home, tasks, wall_clock};

use crate::error::{Error, Result};
use crate::tasks::{Settings, Source};

/// Which job a command runs.
#[derive(Default)]
pub struct Identity {
    pub uid: Uid,
    pub name: String,
    /// The job's records, if it has run before.
    pub earlier: Option<Report>,
    /// The attempt at which the job was last started or resumed. Failures before it do not count.
    pub since: u32,
    /// A lock that keeps other commands from resuming the job.
    pub claim: Option<File>,
}

pub(crate) fn fresh_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// 244 random bits, in hexadecimal.
pub fn fresh_secret() -> String {
    fresh_id() + &fresh_id()
}

/// Cleans up after jobs whose processes were all killed at once, and removes the secrets that they left.
/// Errors are ignored, since no job depends on this.
pub fn sweep_lost_jobs(home: &Home, database: &Database) {
    let _ = database.abandon_lost(|uid| {
        let files = Files::of(home, uid);
        files.revoke_credential();
        files.blank_spec();
    });
}

impl Identity {
    /// Finds the job to run. A batch may resume an earlier job, and its `tasks` are stored. Any other job is
    /// new.
    pub fn find(spec: &LaunchSpec, home: &Home, tasks: Option<Source>) -> Result<Identity> {
        tasks.map_or_else(|| Ok(Identity::new(spec)), |tasks| tasks.store(spec, home))
    }

    /// The identity of a new job or, in a pod, of the pod's job.
    pub fn new(spec: &LaunchSpec) -> Identity {
        let uid = spec.pod.as_ref().map_or_else(|| fresh_id().into(), |pod| pod.job.clone());
        let name = spec.name.clone().unwrap_or_else(|| default_name(spec, &uid));
        Identity { uid, name, ..Identity::default() }
    }

    pub fn resuming(earlier: Report) -> Identity {
        let (uid, name, since) =
            (earlier.job.uid.clone(), earlier.job.name.clone(), earlier.job.attempts);
        Identity { uid, name, earlier: Some(earlier), since, claim: None }
    }

    pub fn job(
        &self,
        spec: &LaunchSpec,
        home: &Home,
        nodes: Nodes,
        run_id: String,
        ranks: u32,
    ) -> Result<LaunchedJob> {
        let (uid, name, redactor) =
            (self.uid.clone(), self.name.clone(), Redactor::from_environment());
        let stated = spec.manifest.as_ref().map(|manifest| manifest.command());
        let words = stated.unwrap_or_else(|| {
            spec.command.iter().map(|word| word.to_string_lossy().into()).collect()
        });
        let words = Secrets::default().blank_command(&words);
        let command = words.iter().map(|word| redactor.text(word.as_bytes())).collect();
        let policy = policy(spec, home)?;
        let job_spec = JobSpec {
            uid,
            name,
            command,
            run_id,
            key: fresh_id(),
            nodes,
            ranks_per_node: ranks,
            policy,
        };
        let job = match &self.earlier {
            Some(earlier) => {
                let keeps_budget = earlier.job.attempts > self.since;
                LaunchedJob::continuing(job_spec, wall_clock(), earlier, keeps_budget)
            }
            None => LaunchedJob::new(job_spec, wall_clock()),
        };
        if !spec.has_tasks() {
            return Ok(job);
        }
        let keep_going = Settings::read(home, &self.uid)?.keep_going;
        let backlog =
            tasks::plan(&home.task_list(&self.uid), &home.logs(&self.uid), self.since, keep_going);
        Ok(job.with_backlog(backlog.map_err(|error| Error::home(home, error))?))
    }

    /// Deletes the files of a new job that failed before it was recorded.
    pub fn discard_unless_recorded(&self, home: &Home) {
        let report = Database::open_existing(home)
            .and_then(|own| own.map(|own| own.report(&self.uid)).transpose());
        if self.earlier.is_none() && matches!(report, Ok(None | Some(None))) {
            home.discard(&self.uid);
        }
    }
}

fn default_name(spec: &LaunchSpec, uid: &Uid) -> String {
    let script = Path::new(&spec.command[0]);
    let stem = if script == "-" {
        Some("batch".as_ref())
    } else if spec.work == Work::Module {
        script.file_name()
    } else {
        script.file_stem()
    };
    let stem: String = stem
        .unwrap_or("job".as_ref())
        .to_string_lossy()
        .chars()
        .filter(|c| !c.is_control())
        .take(64)
        .collect();
    format!("{stem}-{}", &uid[..6])
}

/// The spec's policy, with the signatures of its file and then those of the home. The first match wins.
pub(crate) fn policy(spec: &LaunchSpec, home: &Home) -> Result<Policy> {
    let hint = "a signature file looks like this:\n\n  signatures:\n    - text: lost the dataset\n      class: transient";
    let mut policy = spec.recovery.policy.clone();
    let stated = spec.recovery.signature_file.clone().map(Into::into);
    for path in stated.into_iter().chain(Some(home.signatures()).filter(|path| path.exists())) {
        policy
            .signatures
            .extend(signatures::read(&path).map_err(|error| Error::input(error, hint))?);
    }
    Ok(policy)
}

//! Turns flags into a job for the controller.

use std::env;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use remuster_agent::redact::Redactor;
use remuster_controller::wall_clock;
use remuster_core::LaunchedJob;
use remuster_core::model::record::{Report, Strategy};
use remuster_core::model::signature::Signature;
use remuster_core::model::spec::{JobSpec, Nodes, OnSick, Policy};
use remuster_formats::{quantity, signatures};
use remuster_store::{Database, Home, tasks};

use super::Flags;
use super::values::Deadline;
use crate::batch::Settings;
use crate::error::{Error, Result};

/// Which job a command runs.
#[derive(Default)]
pub struct Identity {
    pub uid: String,
    pub name: String,
    /// Its records, if it has run before.
    pub earlier: Option<Report>,
    /// What has failed before this attempt is forgiven.
    pub since: u32,
    /// Keeps others from resuming it.
    pub claim: Option<File>,
}

pub fn fresh_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

impl Identity {
    /// That of a new job, or of a pod's.
    pub fn new(flags: &Flags) -> Identity {
        let uid = flags.pod.as_ref().map_or_else(fresh_id, |pod| pod.0.clone());
        let name = flags.name.clone().unwrap_or_else(|| default_name(flags, &uid));
        Identity { uid, name, ..Identity::default() }
    }

    pub fn resuming(earlier: Report) -> Identity {
        let (uid, name, since) =
            (earlier.job.uid.clone(), earlier.job.name.clone(), earlier.job.attempts);
        Identity { uid, name, earlier: Some(earlier), since, claim: None }
    }

    pub fn job(
        &self,
        flags: &Flags,
        home: &Home,
        nodes: Nodes,
        run_id: String,
        ranks: u32,
    ) -> Result<LaunchedJob> {
        let (uid, name, redactor) =
            (self.uid.clone(), self.name.clone(), Redactor::from_environment());
        let stated = flags.manifest.as_ref().map(|manifest| manifest.command());
        let words = stated.unwrap_or_else(|| {
            flags.command.iter().map(|word| word.to_string_lossy().into()).collect()
        });
        let command = words.iter().map(|word| redactor.text(word.as_bytes())).collect();
        let policy = policy(flags, home)?;
        let spec = JobSpec {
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
                let owing = earlier.job.attempts > self.since;
                LaunchedJob::continuing(spec, wall_clock(), earlier, owing)
            }
            None => LaunchedJob::new(spec, wall_clock()),
        };
        if !flags.has_tasks() {
            return Ok(job);
        }
        let keep_going = Settings::read(home, &self.uid)?.keep_going;
        let backlog =
            tasks::plan(&home.task_list(&self.uid), &home.logs(&self.uid), self.since, keep_going);
        Ok(job.with_backlog(backlog.map_err(|error| Error::home(home, error))?))
    }

    /// For a job that could not begin.
    pub fn discard_unless_recorded(&self, home: &Home) {
        let report = Database::open_existing(home)
            .and_then(|own| own.map(|own| own.report(&self.uid)).transpose());
        if self.earlier.is_none() && matches!(report, Ok(None | Some(None))) {
            home.discard(&self.uid);
        }
    }
}

fn default_name(flags: &Flags, uid: &str) -> String {
    let script = Path::new(&flags.command[0]);
    let stem = if script == "-" {
        Some("batch".as_ref())
    } else if flags.module {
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

fn grace(flags: &Flags) -> Result<Duration> {
    const VARIABLE: &str = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";
    match (flags.shutdown_timeout, env::var(VARIABLE)) {
        (Some(grace), _) => Ok(grace),
        (None, Ok(text)) => quantity::duration(&text)
            .map_err(|advice| Error::input(format!("{VARIABLE} is `{text}`"), advice)),
        (None, Err(_)) => Ok(Policy::default().grace),
    }
}

pub fn policy(flags: &Flags, home: &Home) -> Result<Policy> {
    if let Some(recovery) = flags.manifest.as_ref().and_then(|job| job.recovery.as_ref()) {
        let mut policy = recovery.policy.clone();
        policy.signatures.extend(site_signatures(flags, home)?);
        return Ok(Policy { grace: flags.shutdown_timeout.unwrap_or(policy.grace), ..policy });
    }
    if flags.hang_timeout == Some(Deadline::Off) && flags.startup_timeout.is_some() {
        return Err(Error::input(
            "--hang-timeout off also turns off --startup-timeout",
            "leave one of them out",
        ));
    }
    let default = Policy::default();
    let strategies = flags.strategies.as_deref().map_or(default.strategies, <[_]>::to_vec);
    Ok(Policy {
        on_sick: on_sick(flags, &strategies)?,
        strategies,
        recovery_timeout: flags.recovery_timeout.unwrap_or(default.recovery_timeout),
        grace: grace(flags)?,
        restarts_max: flags.max_restarts,
        restart_args: flags.restart_args.as_deref().unwrap_or_default().to_vec(),
        refill_after: flags.refill_after.unwrap_or(default.refill_after),
        hang_timeout: match flags.hang_timeout {
            Some(Deadline::After(timeout)) => Some(timeout),
            _ => None,
        },
        startup_timeout: flags.startup_timeout,
        hang_detection: flags.hang_timeout != Some(Deadline::Off),
        signatures: site_signatures(flags, home)?,
    })
}

fn on_sick(flags: &Flags, strategies: &[Strategy]) -> Result<OnSick> {
    let on_sick = flags.on_sick.unwrap_or(OnSick::HotSwitch);
    let needed = match on_sick {
        OnSick::HotSwitch => Strategy::HotSwitch,
        OnSick::SaveAndExit => Strategy::Dump,
        OnSick::Ignore => return Ok(on_sick),
    };
    match flags.on_sick {
        _ if strategies.contains(&needed) => Ok(on_sick),
        None => Ok(OnSick::Ignore),
        Some(_) => Err(Error::input(
            format!("this --on-sick needs the strategy {needed}, which --strategies leaves out"),
            format!("add {needed} to --strategies"),
        )),
    }
}

/// The rows from the flag come first, and so win over those of the home.
fn site_signatures(flags: &Flags, home: &Home) -> Result<Vec<Signature>> {
    let hint = "a signature file looks like this:\n\n  signatures:\n    - text: lost the dataset\n      class: transient";
    let mut rows = Vec::new();
    for path in
        flags.signatures.iter().chain(Some(home.signatures()).filter(|path| path.exists()).as_ref())
    {
        rows.extend(signatures::read(path).map_err(|error| Error::input(error, hint))?);
    }
    Ok(rows)
}

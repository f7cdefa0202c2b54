//! Jobs that outlive a controller and its machine: those that are resumed, and those on Slurm.

use remuster_core::LaunchedJob;
use remuster_core::model::id::Uid;
use remuster_core::model::record::{Phase, Summary};
use rusqlite::params;

use crate::database::{Changes, Database, Result, secrets, write_changes};
use crate::{Listed, StoreError, host_name, tasks};

/// The kind of process that runs a job to its end.
#[derive(Clone, Copy, PartialEq)]
pub enum Runner {
    /// A foreground command on this host. The job dies with it.
    Command,
    Dispatcher,
    /// The dispatcher in the home's server.
    Server,
}

impl Database {
    /// The newest job of tasks that has exactly this name, and no pods.
    pub fn named(&self, name: &str) -> Result<Option<Listed>> {
        let newest = "WHERE id = (SELECT max(+id) FROM jobs WHERE name = ?1 AND served IN (0, 3)
                      AND summary ->> 'tasks' IS NOT NULL)";
        Ok(self.listed(newest, [name])?.pop())
    }

    /// The jobs on Slurm that a dispatcher runs and that are not over, oldest first.
    pub fn dispatched(&self) -> Result<Vec<Listed>> {
        self.listed("WHERE state IS NOT NULL AND host = '' AND served IN (0, 3) ORDER BY id", [])
    }

    /// Adds jobs, or reopens ended ones, and makes them the newest. Either all are stored or none is.
    pub fn reopen<'a>(
        &mut self,
        jobs: impl IntoIterator<Item = &'a mut LaunchedJob>,
        runner: Runner,
    ) -> Result<()> {
        let transaction = self.begin()?;
        for job in jobs {
            let (summary, mut changes) = (job.summary(), Changes::default());
            let mut namesakes = self.live_named(&summary.name)?.into_iter().map(|job| job.summary);
            if namesakes
                .any(|other| other.uid != summary.uid && other.namespace() == summary.namespace())
            {
                return Err(StoreError::NameTaken(summary.name));
            }
            std::iter::from_fn(|| job.poll_effect()).for_each(|effect| changes.take(effect));
            let statement = "INSERT INTO jobs (uid, name, host, summary, state, served) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                ON CONFLICT (uid) DO UPDATE SET host = ?3, summary = ?4, state = ?5, served = ?6,
                    log_bytes = 0, expires_at = NULL, id = (SELECT max(id) + 1 FROM jobs)";
            // A resumed job's arguments, and so its secrets, may have changed.
            secrets::forget(&self.home, &summary.uid)?;
            secrets::keep(&self.home, &summary.uid, job)?;
            let shown = serde_json::to_string(&summary)?;
            let state = secrets::conceal(&self.home, &summary.uid, job)?;
            let host = if runner == Runner::Command { host_name() } else { String::new() };
            let served = if runner == Runner::Server { 3 } else { 0 };
            transaction.execute(
                statement,
                params![summary.uid.as_str(), summary.name, host, shown, state, served],
            )?;
            write_changes(&transaction, &summary.uid, &changes)?;
        }
        Ok(transaction.commit()?)
    }

    /// Updates the summary and the records of a job that has no controller.
    pub fn amend(&self, summary: &Summary, changes: &Changes) -> Result<()> {
        let (transaction, shown) = (self.begin()?, serde_json::to_string(summary)?);
        transaction.execute(
            "UPDATE jobs SET summary = ?2 WHERE uid = ?1",
            [summary.uid.as_str(), &shown],
        )?;
        write_changes(&transaction, &summary.uid, changes)?;
        Ok(transaction.commit()?)
    }

    /// Records the end of jobs whose processes were all killed, and whose secrets are therefore still stored.
    /// `tidy` gets the UID of each first.
    pub fn abandon_lost(&self, tidy: impl Fn(&Uid)) -> Result<()> {
        let query =
            "SELECT uid FROM jobs INDEXED BY live_jobs WHERE state IS NOT NULL AND served = 0";
        for uid in self.texts(query, [])?.into_iter().map(Uid::from) {
            // The job may be resumed at any moment until it is claimed, so it is checked again afterwards.
            if self.is_over(&uid)?
                && let Some(_claim) = self.home.claim(&uid)?
                && self.is_over(&uid)?
            {
                tidy(&uid);
                self.abandon(&uid)?;
            }
        }
        Ok(())
    }

    /// Records the end of a job whose processes have all gone, unless they recorded it themselves.
    pub fn abandon(&self, uid: &Uid) -> Result<()> {
        let job = self.listed("WHERE uid = ?1 AND state IS NOT NULL", [uid.as_str()])?.pop();
        let Some(Listed { mut summary, .. }) = job else { return Ok(()) };
        if !summary.phase.has_ended() {
            (summary.phase, summary.reason) = (Phase::Aborted, Some(super::reading::LOST.into()));
        }
        // The job has ended even if this tidying fails.
        let _ = tasks::forget_commands(&self.home.task_list(uid));
        let _ = secrets::forget(&self.home, uid);
        let statement = "UPDATE jobs SET summary = ?2, state = NULL WHERE uid = ?1";
        Ok(self
            .connection
            .execute(statement, [uid.as_str(), &serde_json::to_string(&summary)?])
            .map(drop)?)
    }
}

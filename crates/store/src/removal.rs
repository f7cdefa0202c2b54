//! Deletes jobs that have ended.

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::record::Phase;
use rusqlite::params;

use crate::Listed;
use crate::database::{Database, Result};

/// Deleting more at once would hold up the jobs that are alive.
const AT_ONCE_MAX: u32 = 256;

impl Database {
    /// Deletes some of the jobs whose time is up, with their logs.
    pub fn expire(&mut self, now: Time) -> Result<()> {
        let query = "SELECT uid FROM jobs WHERE expires_at <= ?1 LIMIT ?2";
        let expired = self.texts(query, params![now.0.cast_signed(), AT_ONCE_MAX])?;
        self.delete(&Vec::from_iter(expired.into_iter().map(Uid::from)))
    }

    /// Deletes jobs, with their records and logs. What their faults have cost stays.
    pub fn delete(&mut self, uids: &[Uid]) -> Result<()> {
        if uids.is_empty() {
            return Ok(());
        }
        let transaction = self.begin()?;
        for uid in uids {
            self.home.discard(uid);
            for statement in [
                "DELETE FROM attempts WHERE job = ?1",
                "DELETE FROM incidents WHERE job = ?1",
                "DELETE FROM pods WHERE job = ?1",
                "DELETE FROM jobs WHERE uid = ?1",
            ] {
                transaction.prepare_cached(statement)?.execute([uid.as_str()])?;
            }
        }
        Ok(transaction.commit()?)
    }

    /// The jobs that ended before `time` and can be removed, oldest first.
    pub fn ended_before(&self, time: Time) -> Result<Vec<Uid>> {
        let query = format!(
            "SELECT uid FROM jobs WHERE {} AND coalesce(summary ->> 'ended_at_ms', summary ->> 'created_at_ms') < ?1
               AND state IS NULL AND NOT coalesce(summary ->> 'suspended', false)
               AND summary ->> 'phase' IN ('Completed', 'Failed', 'Terminated', iif(served, '', 'Aborted'))
             ORDER BY id",
            self.scope
        );
        Ok(self.texts(&query, [time.0])?.into_iter().map(Uid::from).collect())
    }

    /// Deletes those of these jobs that are over for good and that no command is about to resume, and returns
    /// how many that were.
    pub fn remove(&mut self, uids: &[Uid]) -> Result<usize> {
        let mut count = 0;
        for some in uids.chunks(AT_ONCE_MAX as usize) {
            let (mut claims, mut over) = (Vec::new(), Vec::new());
            for uid in some {
                // Only a job that has files can be resumed.
                if self.home.job(uid).exists() {
                    let Some(claim) = self.home.claim(uid)? else { continue };
                    claims.push(claim);
                }
                let job = self.listed("WHERE uid = ?1", [uid.as_str()])?.pop();
                if job.is_some_and(|job| job.is_removable()) && self.is_over(uid)? {
                    over.push(uid.clone());
                }
            }
            self.delete(&over)?;
            count += over.len();
        }
        Ok(count)
    }
}

impl Listed {
    /// Whether the job has ended, and is not waiting to be resumed.
    pub fn is_removable(&self) -> bool {
        let job = &self.summary;
        job.phase.has_ended() && !(job.suspended || (self.served && job.phase == Phase::Aborted))
    }
}

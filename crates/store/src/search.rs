//! Picks jobs and incidents out of many, without loading the rest.

use std::collections::BTreeMap;

use remuster_core::model::id::Uid;
use remuster_core::model::record::{Incident, Phase};
use rusqlite::named_params;

use crate::Listed;
use crate::database::{Database, Result};

/// SQL for a job's phase as [`Listed`] reports it, given the UIDs of the `:lost` jobs. With `:down_is_failed`, a
/// service that has failed counts as a failed job, although it may yet recover.
const PHASE: &str = "CASE WHEN uid IN (SELECT value FROM json_each(:lost)) THEN 'Aborted'
    WHEN :down_is_failed AND state IS NOT NULL AND summary ->> '$.service.state' = 'failed' THEN 'Failed'
    ELSE summary ->> 'phase' END";
/// SQL for whether a job matches the `:text` of a search.
const HAS_TEXT: &str = "(:text = '' OR instr(uid, lower(:text)) = 1 OR instr(
    lower(concat_ws(char(10), concat_ws('/', summary ->> 'namespace', name), summary ->> 'user', summary ->> 'queue')),
    lower(:text)))";

/// A filter for jobs. A field that is left empty matches all.
#[derive(Default)]
pub struct Search<'a> {
    /// A part of the name, namespace, user or queue, or the start of the UID.
    pub text: &'a str,
    pub phases: &'a [Phase],
    pub down_is_failed: bool,
    pub queue: Option<&'a str>,
    pub only_faulted: bool,
    pub only_services: bool,
    pub oldest_first: bool,
    /// The UID of the last job on the previous page.
    pub after: Option<&'a str>,
    pub limit: u32,
}

/// An incident, with the name and UID of its job.
pub struct JobIncident {
    pub name: String,
    pub uid: Uid,
    pub incident: Incident,
}

impl Database {
    pub fn search(&self, search: &Search<'_>) -> Result<Vec<Listed>> {
        let (beyond, order) = if search.oldest_first { (">", "ASC") } else { ("<", "DESC") };
        let scope = &self.scope;
        let clause = format!(
            "WHERE (:after IS NULL OR id {beyond} (SELECT id FROM jobs WHERE uid = :after))
               AND {scope}
               AND (:phases = '[]' OR {PHASE} IN (SELECT value FROM json_each(:phases)))
               AND (:queue IS NULL OR summary ->> 'queue' = :queue)
               AND (NOT :faulted OR summary ->> 'incident_count' > 0)
               AND (NOT :services OR summary ->> 'service' IS NOT NULL)
               AND {HAS_TEXT}
             ORDER BY id {order} LIMIT :limit"
        );
        let values = named_params! {
            ":after": search.after,
            ":phases": serde_json::to_string(search.phases)?,
            ":lost": self.lost()?,
            ":down_is_failed": search.down_is_failed,
            ":queue": search.queue,
            ":faulted": search.only_faulted,
            ":services": search.only_services,
            ":text": search.text.trim(),
            ":limit": search.limit,
        };
        self.listed(&clause, values)
    }

    /// Counts the jobs that match `text` by the name of their phase. A service that has failed counts as such.
    pub fn count_phases(&self, text: &str) -> Result<BTreeMap<String, u64>> {
        let scope = &self.scope;
        let query =
            format!("SELECT {PHASE}, count(*) FROM jobs WHERE {scope} AND {HAS_TEXT} GROUP BY 1");
        let mut statement = self.connection.prepare_cached(&query)?;
        let values =
            named_params! {":lost": self.lost()?, ":down_is_failed": true, ":text": text.trim()};
        let rows = statement.query_map(values, |row| row.try_into())?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
    }

    /// As a JSON array, the UIDs of the jobs that have ended with no record of it.
    fn lost(&self) -> Result<String> {
        let live =
            self.listed("INDEXED BY live_jobs WHERE state IS NOT NULL AND NOT served", [])?;
        let lost = live.iter().map(|job| &job.summary).filter(|job| job.phase == Phase::Aborted);
        Ok(serde_json::to_string(&lost.map(|job| &job.uid).collect::<Vec<_>>())?)
    }

    /// The incidents that involve `node`, latest first.
    pub fn incidents_on(&self, node: &str, limit: u32) -> Result<Vec<JobIncident>> {
        let query = format!(
            "SELECT name, uid, record FROM losses CROSS JOIN incidents USING (job, number) CROSS JOIN jobs ON uid = job
             WHERE node = ?1 AND {} ORDER BY at DESC LIMIT ?2",
            self.scope
        );
        let mut statement = self.connection.prepare_cached(&query)?;
        let rows = statement.query_and_then((node, limit), |row| {
            let incident = serde_json::from_str(&row.get::<_, String>(2)?)?;
            Ok(JobIncident { name: row.get(0)?, uid: row.get::<_, String>(1)?.into(), incident })
        })?;
        rows.collect()
    }
}

//! Finds jobs and reads their records, whether or not they have a controller.

use remuster_core::model::id::Uid;
use remuster_core::model::record::{Incident, Phase, PodSummary, Report, Summary};
use rusqlite::Params;

use crate::StoreError;
use crate::database::{Database, Result};

pub(crate) const LOST: &str = "remuster's own processes ended before they could record a result";

const NAMESPACE: &str = "coalesce(summary ->> 'namespace', 'default')";
const FINISHED_PODS: &str =
    "(SELECT json_group_array(json(record)) FROM pods WHERE job = jobs.uid)";

pub struct Listed {
    pub summary: Summary,
    /// Whether the job's logs were deleted to keep the home within its limit.
    pub logs_pruned: bool,
    /// Whether the job belongs to the home's server.
    pub served: bool,
    /// Whether the job runs on Kubernetes, and this record is a copy.
    pub mirrored: bool,
}

impl Database {
    /// Lists jobs, newest first. With `before`, it lists only those older than the job with that UID.
    pub fn jobs(&self, limit: Option<u32>, before: Option<&str>) -> Result<Vec<Listed>> {
        let clause = format!(
            "WHERE id < coalesce((SELECT id FROM jobs WHERE uid = ?2), iif(?2 IS NULL, 1e18, 0)) AND {}
             ORDER BY id DESC LIMIT coalesce(?1, -1)",
            self.scope
        );
        self.listed(&clause, (limit, before))
    }

    pub fn namespaces(&self) -> Result<Vec<String>> {
        self.texts(&format!("SELECT DISTINCT {NAMESPACE} FROM jobs"), [])
    }

    /// From now on, lists and finds only the jobs of these namespaces, or with `None` those of all.
    pub fn restrict(&mut self, namespaces: Option<&[String]>) {
        let literal = |name: &String| format!("'{}'", name.replace('\'', "''"));
        let list = namespaces.map(|all| all.iter().map(literal).collect::<Vec<_>>().join(","));
        self.scope = list.map_or("true".into(), |list| format!("{NAMESPACE} IN ({list})"));
    }

    /// Finds a job by its name, `namespace/name`, a prefix of its UID, or its script's name if the job has
    /// the default name. Of several matches, a live job comes first, and then the newest.
    pub fn find(&self, key: &str) -> Result<Option<Listed>> {
        let mut live = self.live_named(key)?;
        if live.len() > 1 {
            return Err(StoreError::Ambiguous(key.to_owned()));
        } else if let Some(job) = live.pop() {
            return Ok(Some(job));
        }
        let clauses = [
            "name = ?1",
            "name = substr(?1, instr(?1, '/') + 1)
             AND coalesce(summary ->> 'namespace', 'default') || '/' || name = ?1",
            "length(?1) >= 6 AND uid >= ?1 AND uid < ?1 || '~'",
            "name > ?1 || '-' AND name < ?1 || '.' AND name = ?1 || '-' || substr(uid, 1, 6)",
        ];
        for clause in clauses {
            let newest =
                format!("WHERE id = (SELECT max(+id) FROM jobs WHERE {clause} AND {})", self.scope);
            if let Some(job) = self.listed(&newest, [key])?.pop() {
                return Ok(Some(job));
            }
        }
        Ok(None)
    }

    /// The live jobs with this name. A suspended job counts, since it can be resumed.
    pub(crate) fn live_named(&self, name: &str) -> Result<Vec<Listed>> {
        let clause = format!(
            "INDEXED BY live_jobs WHERE name = ?1 AND state IS NOT NULL AND {}",
            self.scope
        );
        let mut jobs = self.listed(&clause, [name])?;
        jobs.retain(|job| {
            !job.summary.phase.has_ended() || (job.served && job.summary.phase == Phase::Aborted)
        });
        Ok(jobs)
    }

    /// A job and its records, as they all were at one moment.
    pub fn report(&self, uid: &Uid) -> Result<Option<Report>> {
        let snapshot = self.connection.unchecked_transaction()?;
        let Some((listed, host)) = self.rows("WHERE uid = ?1", [uid.as_str()])?.pop() else {
            return Ok(None);
        };
        let attempt_history = self.records(
            "SELECT record FROM attempts WHERE job = ?1 ORDER BY attempt",
            [uid.as_str()],
        )?;
        let mut incidents: Vec<Incident> = self.records(
            "SELECT record FROM incidents WHERE job = ?1 ORDER BY number",
            [uid.as_str()],
        )?;
        drop(snapshot);
        incidents.retain(|incident| incident.part_of.is_none());
        let job = self.as_of_now(listed, &host)?.summary;
        Ok(Some(remuster_core::journal::report(
            crate::wall_clock(),
            job,
            attempt_history,
            incidents,
        )))
    }

    /// Whether nothing more will be written to a job's logs, unless it is resumed.
    pub fn is_over(&self, uid: &Uid) -> Result<bool> {
        let query = "SELECT host FROM jobs WHERE uid = ?1 AND state IS NOT NULL
                     AND NOT (served AND summary ->> 'phase' = 'Aborted')";
        Ok(self
            .texts(query, [uid.as_str()])?
            .pop()
            .is_none_or(|host| self.home.is_orphaned(uid, &host)))
    }

    pub(crate) fn listed(&self, clause: &str, values: impl Params) -> Result<Vec<Listed>> {
        self.rows(clause, values)?
            .into_iter()
            .map(|(job, host)| self.as_of_now(job, &host))
            .collect()
    }

    /// The jobs that match `clause`, each with its controller's host.
    fn rows(&self, clause: &str, values: impl Params) -> Result<Vec<(Listed, String)>> {
        let query = format!(
            "SELECT summary, logs_pruned, served, host, {FINISHED_PODS} FROM jobs {clause}"
        );
        let mut statement = self.connection.prepare_cached(&query)?;
        let rows = statement.query_and_then(values, |row| {
            let mut summary: Summary = serde_json::from_str(&row.get::<_, String>(0)?)?;
            let finished: Vec<PodSummary> = serde_json::from_str(&row.get::<_, String>(4)?)?;
            if !finished.is_empty() {
                // A cluster's copy of a finished pod may be older than the pod that its summary lists.
                summary.pods.extend(finished);
                summary.pods.sort_by_key(PodSummary::replica_id);
                summary.pods.dedup_by_key(|pod| pod.replica_id());
            }
            let (served, mirrored) = row.get(2).map(|kind: u8| (kind > 0, kind == 2))?;
            Ok((Listed { summary, logs_pruned: row.get(1)?, served, mirrored }, row.get(3)?))
        })?;
        rows.collect()
    }

    /// Updates a stored job to the present. If it is down, its downtime has grown since it was stored. If its
    /// processes were all killed at once, it could not record its own end.
    fn as_of_now(&self, mut job: Listed, host: &str) -> Result<Listed> {
        let summary = &mut job.summary;
        if job.served || summary.phase.has_ended() || !self.home.is_orphaned(&summary.uid, host) {
            summary.count_downtime(crate::wall_clock());
            return Ok(job);
        }
        // The job may have ended properly just after it was read.
        let again = self
            .records::<Summary>("SELECT summary FROM jobs WHERE uid = ?1", [summary.uid.as_str()])?
            .pop();
        let lost = Summary { phase: Phase::Aborted, reason: Some(LOST.into()), ..job.summary };
        Ok(Listed { summary: again.filter(|again| again.phase.has_ended()).unwrap_or(lost), ..job })
    }
}

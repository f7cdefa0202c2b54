//! The copy that a server keeps of the jobs of a cluster, which holds the original.

use remuster_core::model::id::Uid;
use remuster_core::model::record::Summary;
use rusqlite::params;

use crate::database::{Changes, Database, Result, write_changes};

impl Database {
    /// Adds jobs or brings them up to date, the oldest first.
    pub fn mirror<'a>(&mut self, jobs: impl Iterator<Item = (Summary, &'a Changes)>) -> Result<()> {
        let statement = "INSERT INTO jobs (uid, name, host, summary, state, served) VALUES (?1, ?2, '', ?3, ?4, 2)
                         ON CONFLICT (uid) DO UPDATE SET summary = ?3, state = ?4";
        let transaction = self.begin()?;
        for (summary, changes) in jobs {
            // No job resumes from this copy, but a state that is not NULL marks a job as not over.
            let state = (!summary.phase.is_final()).then_some("null");
            let values = params![
                summary.uid.as_str(),
                summary.name,
                serde_json::to_string(&summary)?,
                state
            ];
            transaction.prepare_cached(statement)?.execute(values)?;
            write_changes(&transaction, &summary.uid, changes)?;
        }
        Ok(transaction.commit()?)
    }

    pub fn mirrored(&self) -> Result<Vec<Uid>> {
        Ok(self
            .texts("SELECT uid FROM jobs WHERE served = 2", [])?
            .into_iter()
            .map(Uid::from)
            .collect())
    }

    /// Deletes the stored health of these nodes, so that the cluster's record can replace it.
    pub fn forget_health<'a>(&mut self, nodes: impl Iterator<Item = &'a str>) -> Result<()> {
        let transaction = self.begin()?;
        for node in nodes {
            transaction.prepare_cached("DELETE FROM health WHERE node = ?1")?.execute([node])?;
        }
        Ok(transaction.commit()?)
    }
}

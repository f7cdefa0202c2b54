//! What faults have cost. These records outlive their jobs.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use remuster_core::Time;
use remuster_core::health::{Ledger, State};
use remuster_core::model::cost::{Cost, Costs, NamedCost};
use remuster_core::model::trace::{Fault, Trace};
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use crate::database::{Database, Result};

/// SQL for whether a loss is held against its node. A script's error or a preemption would have happened on any.
const IS_NODES: &str = "class NOT IN ('user', 'planned')";

/// A row of the table `losses`, which describes the fields. It is stored on Kubernetes too, as JSON.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    pub at: u64,
    job: String,
    number: u32,
    node: String,
    is_first: bool,
    queue: String,
    kind: String,
    class: String,
    down_ms: u64,
    pub gpu_ms: u64,
}

/// Incidents, downtime and GPU time.
type Sums = [u64; 3];

fn cost([incidents, down_ms, gpu_ms]: Sums) -> Cost {
    let seconds = |ms| ms as f64 / 1000.0;
    Cost { incidents, down_seconds: seconds(down_ms), lost_gpu_seconds: seconds(gpu_ms) }
}

#[derive(Default)]
struct Tally(HashMap<String, Sums>);

fn add(sums: &mut Sums, more: Sums) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.saturating_add(more));
}

impl Tally {
    fn add(&mut self, name: &str, more: Sums) {
        match self.0.get_mut(name) {
            Some(sums) => add(sums, more),
            None => _ = self.0.insert(name.to_owned(), more),
        }
    }

    fn ranked(self) -> Vec<NamedCost> {
        let mut all = Vec::from_iter(self.0);
        all.sort_by_cached_key(|(name, [incidents, down_ms, gpu_ms])| {
            (std::cmp::Reverse((*gpu_ms, *down_ms, *incidents)), name.clone())
        });
        let named = |(name, sums): (String, Sums)| NamedCost {
            name: Some(name).filter(|name| !name.is_empty()),
            cost: cost(sums),
        };
        all.into_iter().map(named).collect()
    }
}

fn text<'a>(row: &'a Row<'_>, column: usize) -> rusqlite::Result<&'a str> {
    Ok(row.get_ref(column)?.as_str()?)
}

impl Database {
    /// Sums up the incidents that began at or after `since`.
    pub fn costs(&self, since: Time) -> Result<Costs> {
        // One pass that sums here takes a fraction of the time that SQLite needs to sort for three groupings.
        let query = format!(
            "SELECT iif({IS_NODES}, node, ''), queue, kind, is_first, down_ms, gpu_ms
             FROM losses WHERE at >= ?1"
        );
        let mut statement = self.connection.prepare_cached(&query)?;
        let mut rows = statement.query([since.0])?;
        let ([mut nodes, mut queues, mut causes], mut total) = (<[Tally; 3]>::default(), [0; 3]);
        while let Some(row) = rows.next()? {
            let sums @ [first, down_ms, gpu_ms]: Sums = [row.get(3)?, row.get(4)?, row.get(5)?];
            let node = text(row, 0)?;
            nodes.add(node, [if node.is_empty() { first } else { 1 }, down_ms, gpu_ms]);
            queues.add(text(row, 1)?, sums);
            causes.add(text(row, 2)?, sums);
            add(&mut total, sums);
        }
        let [nodes, queues, causes] = [nodes, queues, causes].map(Tally::ranked);
        Ok(Costs { since_ms: since, total: cost(total), nodes, queues, causes })
    }

    /// The losses since a time, oldest first.
    pub fn losses(&self, since: Time) -> Result<Vec<Loss>> {
        let mut statement =
            self.connection.prepare_cached("SELECT * FROM losses WHERE at >= ?1")?;
        let rows = statement.query_map([since.0], |row| {
            let (at, job, number, node, is_first, queue, kind, class, down_ms, gpu_ms) =
                row.try_into()?;
            Ok(Loss { at, job, number, node, is_first, queue, kind, class, down_ms, gpu_ms })
        })?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
    }

    /// Adds the losses of the incidents that this database does not know.
    pub fn add_losses(&mut self, losses: &[Loss]) -> Result<()> {
        let statement =
            "INSERT OR IGNORE INTO losses SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10
                         WHERE NOT EXISTS (SELECT 1 FROM incidents WHERE (job, number) = (?2, ?3))";
        let transaction = self.begin()?;
        for Loss { at, job, number, node, is_first, queue, kind, class, down_ms, gpu_ms } in losses
        {
            transaction.prepare_cached(statement)?.execute(params![
                at, job, number, node, is_first, queue, kind, class, down_ms, gpu_ms
            ])?;
        }
        Ok(transaction.commit()?)
    }

    /// The faults that have interrupted this home's jobs through no fault of their own, from `since` until `now`.
    ///
    /// A process that failed leaves its node usable. A node is repaired when it is released from the quarantine
    /// that followed, or else after `repair`, and at the latest when it has its next fault.
    pub fn trace(&self, since: Time, now: Time, repair: Duration) -> Result<Trace> {
        let mut ledger = Ledger::default();
        self.load_ledger(&mut ledger)?;
        let mut numbers = BTreeMap::<String, u32>::new();
        let mut number_of = |node: &str| {
            let next = numbers.len() as u32;
            *numbers.entry(node.to_owned()).or_insert(next)
        };
        let (mut quarantines, mut from) = (HashMap::<u32, Vec<_>>::new(), now);
        for (subject, health) in ledger.entries() {
            let (node, history) = (number_of(&subject.node), health.history(now));
            from = history.iter().map(|past| past.since_ms).fold(from, Time::min);
            let ends = history.iter().skip(1).map(|next| Some(next.since_ms)).chain([None]);
            let out = history.iter().zip(ends).filter(|(past, _)| past.state == State::Quarantined);
            quarantines
                .entry(node)
                .or_default()
                .extend(out.map(|(past, end)| (past.since_ms, end)));
        }
        let query = "SELECT at, node, class != 'transient' FROM losses
                     WHERE at >= ?1 AND node != '' AND class IN ('transient', 'device', 'node')";
        let mut statement = self.connection.prepare(query)?;
        let rows = statement.query_map([since.0], |row| {
            Ok((Time(row.get(0)?), number_of(text(row, 1)?), row.get(2)?))
        })?;
        let rows: Vec<(Time, u32, bool)> = rows.collect::<rusqlite::Result<_>>()?;
        let from = rows.first().map_or(from, |&(at, ..)| at.min(from)).max(since);
        let (mut faults, mut next_faults) = (Vec::new(), HashMap::new());
        for (at, node, needs_repair) in rows.into_iter().rev() {
            let own = quarantines.get(&node).into_iter().flatten();
            let mut following =
                own.filter(|(start, _)| *start >= at && *start - at < NOTICED_WITHIN);
            let repaired_at = match following.next() {
                _ if !needs_repair => Some(at),
                Some(&(_, released_at)) => released_at,
                None => Some(at + repair),
            };
            let repaired_at = repaired_at.into_iter().chain(next_faults.insert(node, at)).min();
            let repaired_at = repaired_at.filter(|&at| at < now).map(|at| at - from);
            faults.push(Fault { node, at: at - from, repaired_at });
        }
        faults.reverse();
        Ok(Trace { nodes: numbers.len() as u32, span: now - from, faults })
    }
}

/// A quarantine that begins later than this after a fault is not for that fault.
const NOTICED_WITHIN: Duration = Duration::from_secs(3600);

#[cfg(test)]
mod tests;

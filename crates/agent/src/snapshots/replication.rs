//! Makes this node's parts safe: sends each to the replica holder, and then votes for it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use remuster_core::model::address;
use remuster_core::model::training::Endpoint;
use remuster_protocol::secret::Tls;
use tokio::io::BufReader;
use tokio::time::{Instant, sleep, timeout};

use super::Shared;
use super::peers::{
    self, Admission, Connection, Manifest, Request, in_time, receive_line, send_line,
};
use super::store::{Assignment, Entry, Store};

/// A holder that cannot be reached is left alone for this long, or each snapshot would wait for it.
const RETRY_AFTER: Duration = Duration::from_secs(30);
const REDIAL_AFTER: Duration = Duration::from_secs(1);
/// A holder may need this long to take the memory for a large replica.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(300);

/// Fills in the checksums that `entry` lacks, and verifies the others.
pub async fn checksum(mut entry: Entry) -> io::Result<Entry> {
    let sums = entry.pieces.iter().cloned();
    let sums: Vec<_> = sums
        .map(|piece| tokio::task::spawn_blocking(move || piece.buffer.checksum(piece.length)))
        .collect();
    for (piece, sum) in entry.pieces.iter_mut().zip(sums) {
        let sum = sum.await??;
        if *piece.checksum.get_or_insert(sum) != sum {
            return Err(io::Error::other("it does not match its checksum"));
        }
    }
    Ok(entry)
}

pub async fn replicate(shared: &Shared, tls: &Tls, assignment: &Assignment) {
    let mut holder =
        Holder { shared, tls, assignment, connection: None, failed_at: None, failures: 0 };
    // A lost node has taken a replica of the restored snapshot with it.
    let kept = assignment.instructions.kept.first();
    if let Some(entry) = shared.read(|store| store.find(*kept?, &assignment.ranks).cloned()) {
        holder.offer(&entry).await;
    }
    loop {
        let entry = shared.until(|store| store.unreplicated().cloned()).await;
        let id = entry.part.id;
        if let Ok(entry) = checksum(entry).await {
            shared.change(|store| store.set_checksums(&entry));
            holder.offer(&entry).await;
        }
        shared.change(|store| store.set_replicated(id));
    }
}

struct Holder<'a> {
    shared: &'a Shared,
    tls: &'a Tls,
    assignment: &'a Assignment,
    connection: Option<Connection>,
    failed_at: Option<Instant>,
    /// How many offers in a row have failed.
    failures: u32,
}

impl Holder<'_> {
    /// Without a replica, a snapshot still serves for every fault but the loss of this node.
    async fn offer(&mut self, entry: &Entry) {
        let Some(endpoint) = &self.assignment.instructions.replica_holder else { return };
        if self.failures > 2 && self.failed_at.is_some_and(|at| at.elapsed() < RETRY_AFTER) {
            return;
        }
        let Err(error) = self.send(endpoint, entry).await else { return self.failures = 0 };
        (self.failed_at, self.failures) = (Some(Instant::now()), self.failures + 1);
        // A holder that is lost casts no vote, so it causes two failures at most, and has an incident of its own.
        if self.failures == 3 {
            let notice = format!(
                "cannot copy its snapshots to {}: {error}; its loss now goes back to the disk",
                place(endpoint)
            );
            self.shared.change(|store| store.is_open().then(|| store.notice(notice)));
        }
    }

    async fn send(&mut self, endpoint: &Endpoint, entry: &Entry) -> io::Result<()> {
        let mut stream = match self.connection.take() {
            Some(stream) => stream,
            None => peers::connect(self.tls, endpoint).await?,
        };
        let (generation, safe) = (self.assignment.generation, self.shared.read(Store::safe));
        send_line(
            &mut stream,
            &Request::Replicate { generation, safe, manifest: Manifest::of(entry) },
        )
        .await?;
        if timeout(ADMISSION_TIMEOUT, receive_line::<Admission>(&mut stream)).await??
            == Admission::Wanted
        {
            peers::send_pieces(&mut stream, entry).await?;
            in_time(receive_line::<Admission>(&mut stream)).await?;
        }
        self.connection = Some(stream);
        Ok(())
    }
}

/// Sends this node's votes to the first node's agent, and takes in its verdicts.
pub async fn vote(shared: Arc<Shared>, tls: Tls, assignment: Assignment) {
    let Some(coordinator) = &assignment.instructions.coordinator else {
        let mut last = None;
        loop {
            let vote = shared.until(|store| store.vote().filter(|&vote| Some(vote) != last)).await;
            shared.count(assignment.generation, assignment.node_rank, *last.insert(vote));
        }
    };
    shared.until(Store::vote).await;
    let (began_at, mut has_warned) = (Instant::now(), false);
    loop {
        let result = match peers::connect(&tls, coordinator).await {
            Ok(stream) => exchange(stream, &shared, &assignment).await,
            Err(error) => Err(error),
        };
        let is_cut_off = began_at.elapsed() > RETRY_AFTER
            && shared.read(|store| store.is_open() && store.verdict().safe.is_none());
        if let Some(error) =
            result.err().filter(|_| is_cut_off && !std::mem::replace(&mut has_warned, true))
        {
            let notice = format!(
                "cannot reach {}: {error}; the job takes no more snapshots until it can",
                place(coordinator)
            );
            shared.change(|store| store.notice(notice));
        }
        sleep(REDIAL_AFTER).await;
    }
}

async fn exchange(
    mut stream: Connection,
    shared: &Shared,
    assignment: &Assignment,
) -> io::Result<()> {
    let &Assignment { generation, node_rank, .. } = assignment;
    send_line(&mut stream, &Request::Vote { generation, node_rank }).await?;
    let (reader, mut writer) = tokio::io::split(stream);
    let send = async {
        let mut last = None;
        loop {
            let vote = shared.until(|store| store.vote().filter(|&vote| Some(vote) != last)).await;
            send_line(&mut writer, last.insert(vote)).await?;
        }
    };
    let receive = async {
        let mut reader = BufReader::new(reader);
        loop {
            let verdict = receive_line(&mut reader).await?;
            shared.change(|store| store.is_in(generation).then(|| store.take_verdict(verdict)));
        }
    };
    tokio::select! {
        result = send => result,
        result = receive => result,
    }
}

pub fn place(Endpoint { host, port }: &Endpoint) -> String {
    address::join(if host.is_empty() { "localhost" } else { host }, *port)
}

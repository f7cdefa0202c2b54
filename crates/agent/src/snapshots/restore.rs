//! Gets the part that this node's ranks are to restore ready for them, while they start.

use std::io;
use std::sync::Arc;

use remuster_core::model::record::Origin;
use remuster_core::model::snapshot::{PartSource, SnapshotId};
use remuster_protocol::secret::Tls;

use super::Shared;
use super::buffer::Buffer;
use super::peers::{self, Admission, Manifest, Request, in_time, receive_line, send_line};
use super::replication::{checksum, place};
use super::store::{Assignment, Entry, Store};

pub async fn prepare(shared: &Shared, tls: &Tls, assignment: &Assignment) {
    let instructions = &assignment.instructions;
    let found = match instructions.kept.first().filter(|_| instructions.restores) {
        None => Err("there is none".to_owned()),
        Some(&id) => match &instructions.source {
            Some(source) => fetch(shared, tls, id, source).await.map_err(|error| {
                format!("it cannot be fetched from {}: {error}", place(&source.holder))
            }),
            None => verify(shared, id, assignment).await.map_err(|error| error.to_string()),
        },
    };
    shared.change(|store| {
        if store.is_in(assignment.generation) {
            store.restore = Some(found.map(|entry| {
                let origin = if entry.is_replica { Origin::Replica } else { Origin::Memory };
                store.insert(entry.clone());
                (entry, origin)
            }));
        }
    });
}

/// Finds the part that has this node's first rank, or else the nearest before it, as the controller has.
async fn verify(shared: &Shared, id: SnapshotId, assignment: &Assignment) -> io::Result<Entry> {
    let nearest = |store: &Store| {
        let serves = |entry: &&Entry| {
            entry.part.id == id && entry.part.ranks.start <= assignment.ranks.start
        };
        store.entries().filter(serves).max_by_key(|entry| entry.part.ranks.start).cloned()
    };
    checksum(shared.read(nearest).ok_or_else(|| io::Error::other("its node no longer holds it"))?)
        .await
}

async fn fetch(
    shared: &Shared,
    tls: &Tls,
    id: SnapshotId,
    source: &PartSource,
) -> io::Result<Entry> {
    let mut stream = peers::connect(tls, &source.holder).await?;
    send_line(&mut stream, &Request::Fetch { id, ranks: source.ranks.clone() }).await?;
    let manifest: Option<Manifest> = in_time(receive_line(&mut stream)).await?;
    let manifest = manifest.ok_or_else(|| io::Error::other("it no longer holds it"))?;
    let buffers = source
        .ranks
        .clone()
        .map(|_| Buffer::new().map(Arc::new))
        .collect::<io::Result<Vec<_>>>()?;
    manifest.reserve(&buffers, shared.read(Store::caution)).await?;
    send_line(&mut stream, &Admission::Wanted).await?;
    manifest.receive(&mut stream, buffers).await
}

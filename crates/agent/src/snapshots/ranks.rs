//! Answers the ranks' requests, which are lines of JSON. The other end is `python/remuster/_snapshots/agent.py`.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;
use std::time::Duration;

use remuster_core::model::node::Generation;
use remuster_core::model::record::Origin;
use remuster_core::model::snapshot::SnapshotId;
use remuster_protocol::accept::accept_with_retry;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::BufReader;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::Shared;
use super::buffer::Buffer;
use super::peers::{receive_line, send_line};
use super::store::{Commit, Entry, Grant, Store};

/// A rank's first line.
#[derive(Deserialize)]
struct Hello {
    generation: Generation,
    rank: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Request {
    /// Asks for the part that the ranks are to restore.
    Restore {},
    /// The rank has no more use for that part.
    Loaded {},
    /// Asks for this node's part of a snapshot, which stays as it is until the connection closes.
    Borrow {
        id: SnapshotId,
        /// How long the other ranks get to write their pieces.
        patience_ms: u64,
    },
    /// Asks for a buffer.
    Begin {
        id: SnapshotId,
    },
    /// Asks for that buffer to hold at least `bytes`.
    Reserve {
        bytes: u64,
    },
    Commit {
        id: SnapshotId,
        piece: Commit,
    },
    Skip {
        id: SnapshotId,
    },
    /// Waits until the snapshot is safe, or never will be.
    Settle {
        id: SnapshotId,
    },
}

pub fn bind(socket_id: u64) -> io::Result<UnixListener> {
    let address = SocketAddr::from_abstract_name(format!("remuster-snapshots-{socket_id:016x}"))?;
    let listener = UnixListener::bind_addr(&address)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub async fn serve(listener: UnixListener, shared: Arc<Shared>) -> io::Result<()> {
    let listener = tokio::net::UnixListener::from_std(listener)?;
    loop {
        let (stream, _) = accept_with_retry(|| listener.accept()).await;
        // Any user of the machine can connect to an abstract socket.
        if stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) {
            tokio::spawn(converse(stream, shared.clone()));
        }
    }
}

async fn converse(stream: UnixStream, shared: Arc<Shared>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let Hello { generation, rank } = receive_line(&mut stream).await?;
    let local = shared.read(|store| {
        let own = store.assignment().filter(|own| own.generation == generation)?;
        Some((own.ranks.clone().position(|other| other == rank)?, own.ranks.len()))
    });
    let Some((local, local_size)) = local else { return Ok(()) };
    let mut rank = Rank { shared, generation, local, local_size, buffer: None, loan: None };
    loop {
        let request = receive_line(&mut stream).await?;
        let Some(answer) = rank.answer(request).await else { return Ok(()) };
        send_line(&mut stream, &answer).await?;
    }
}

struct Rank {
    shared: Arc<Shared>,
    generation: Generation,
    local: usize,
    local_size: usize,
    /// The buffer that the rank is writing to.
    buffer: Option<Arc<Buffer>>,
    /// Holding the entry keeps its memory, even if the node gives up its snapshots.
    loan: Option<Entry>,
}

impl Drop for Rank {
    fn drop(&mut self) {
        if let Some(entry) = &self.loan {
            self.shared.change(|store| store.end_loan(entry.part.id));
        }
    }
}

/// Each of these returns `None` once the rank's generation is over.
impl Rank {
    fn change<T>(&self, change: impl FnOnce(&mut Store) -> T) -> Option<T> {
        self.shared.change(|store| store.is_in(self.generation).then(|| change(store)))
    }

    async fn until<T>(&self, look: impl Fn(&Store) -> Option<T>) -> Option<T> {
        let found = |store: &Store| {
            if store.is_in(self.generation) { look(store).map(Some) } else { Some(None) }
        };
        self.shared.until(found).await
    }

    async fn answer(&mut self, request: Request) -> Option<Value> {
        match request {
            Request::Restore {} => return self.restore().await,
            Request::Borrow { id, patience_ms } => {
                return self.borrow(id, Duration::from_millis(patience_ms)).await;
            }
            Request::Begin { id } => return self.begin(id).await,
            Request::Reserve { bytes } => return self.reserve(bytes).await,
            Request::Settle { id } => {
                let is_decided = |store: &Store| store.is_off() || store.verdict().has_decided(id);
                let safe = self.until(|store| is_decided(store).then(|| store.safe())).await?;
                return Some(json!({ "is_safe": safe == Some(id) }));
            }
            Request::Loaded {} => self.change(Store::note_loaded)?,
            Request::Commit { id, piece } => {
                let fits =
                    self.buffer.take().is_some_and(|buffer| piece.length <= buffer.capacity());
                self.change(|store| {
                    if fits { store.commit(self.local, id, piece) } else { store.skip(id) }
                })?
            }
            Request::Skip { id } => {
                self.buffer = None;
                self.change(|store| store.skip(id))?
            }
        }
        Some(json!({}))
    }

    async fn restore(&self) -> Option<Value> {
        Some(match self.until(|store| store.restore.clone()).await? {
            Err(error) => json!({ "error": error }),
            Ok((entry, origin)) => describe(&entry, origin),
        })
    }

    async fn borrow(&mut self, id: SnapshotId, patience: Duration) -> Option<Value> {
        let _ = timeout(patience, self.until(|store| (!store.is_awaited(id)).then_some(()))).await;
        self.loan = self.change(|store| store.lend(id))?;
        Some(match &self.loan {
            Some(entry) => describe(entry, Origin::Memory),
            None => json!({ "error": "not every rank has written its piece" }),
        })
    }

    async fn begin(&mut self, id: SnapshotId) -> Option<Value> {
        let local = self.local;
        let (grant, every, shares) = loop {
            self.until(|store| store.may_begin(local, id).then_some(())).await?;
            // The agent's loop may have changed the store in between.
            let begun = self.change(|store| {
                let grant = store.may_begin(local, id).then(|| store.begin(local, id))?;
                let grant = grant.unwrap_or_else(|error| {
                    store.shrink(&format!("no buffer can be made: {error}"));
                    Grant::Skip
                });
                Some((grant, store.every(), !store.ranks_differ))
            });
            if let Some(begun) = begun? {
                break begun;
            }
        };
        Some(match grant {
            Grant::Off => json!({ "is_off": true }),
            Grant::Skip => json!({ "every": every }),
            Grant::Write(buffer) => {
                let buffer = self.buffer.insert(buffer);
                let (path, serial, capacity) = (buffer.path(), buffer.serial, buffer.capacity());
                let buffer = json!({ "path": path, "serial": serial, "capacity": capacity });
                json!({ "every": every, "buffer": buffer, "shares": shares, "place": [local, self.local_size] })
            }
        })
    }

    async fn reserve(&mut self, bytes: u64) -> Option<Value> {
        let buffer = self.buffer.clone()?;
        while !self.shared.read(Store::is_off) {
            let (growing, caution) = (buffer.clone(), self.shared.read(Store::caution));
            match tokio::task::spawn_blocking(move || growing.reserve(bytes, caution)).await.ok()? {
                Ok(()) => return Some(json!({ "capacity": buffer.capacity() })),
                Err(error) => self.change(|store| store.shrink(&error.to_string()))?,
            }
        }
        self.buffer = None;
        Some(json!({ "is_off": true }))
    }
}

fn describe(entry: &Entry, origin: Origin) -> Value {
    let pieces = entry.pieces.iter().map(|piece| json!([piece.buffer.path(), piece.length]));
    json!({ "part": entry.part, "origin": origin, "pieces": pieces.collect::<Vec<_>>() })
}

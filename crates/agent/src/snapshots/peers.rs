//! What agents say to each other: a line of JSON, and then any pieces as they are. All of it goes over TLS with
//! the job's own key, so no one else can read a snapshot or plant one.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use remuster_core::model::node::Generation;
use remuster_core::model::snapshot::{Part, SnapshotId};
use remuster_core::model::training::Endpoint;
use remuster_protocol::accept::accept_with_retry;
use remuster_protocol::secret::Tls;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_rustls::TlsStream;

use super::Shared;
use super::buffer::{Buffer, CHUNK_BYTES, chunks};
use super::store::{Entry, Piece, Store};

const LINE_BYTES_MAX: u64 = 64 << 10;
/// A peer that makes no headway for this long is given up.
const SILENCE_MAX: Duration = Duration::from_secs(10);
/// Bounds the descriptors that strangers can tie up.
const HANDSHAKES_MAX: usize = 16;

pub type Connection = BufReader<TlsStream<TcpStream>>;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Offers a replica. The answer is an [`Admission`], and there is another after the pieces.
    Replicate { generation: Generation, safe: Option<SnapshotId>, manifest: Manifest },
    /// The answer is the part's manifest if it is held, and its pieces once they are admitted.
    Fetch { id: SnapshotId, ranks: Range<u32> },
    /// From here on this node sends its votes, and is sent the verdicts.
    Vote { generation: Generation, node_rank: u32 },
}

#[derive(PartialEq, Serialize, Deserialize)]
pub enum Admission {
    Wanted,
    Held,
    Refused,
}

/// A part, with the length and the checksum of each piece.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub part: Part,
    pieces: Vec<(u64, Option<u32>)>,
}

impl Manifest {
    pub fn of(entry: &Entry) -> Manifest {
        let pieces = entry.pieces.iter().map(|piece| (piece.length, piece.checksum)).collect();
        Manifest { part: entry.part.clone(), pieces }
    }

    /// Takes the memory that the pieces need.
    pub async fn reserve(&self, buffers: &[Arc<Buffer>], caution: u64) -> io::Result<()> {
        for (buffer, &(length, _)) in buffers.iter().cloned().zip(&self.pieces) {
            if buffer.capacity() < length {
                tokio::task::spawn_blocking(move || buffer.reserve(length, caution)).await??;
            }
        }
        Ok(())
    }

    /// Reads the pieces into `buffers`, and verifies them.
    pub async fn receive(
        self,
        stream: &mut Connection,
        buffers: Vec<Arc<Buffer>>,
    ) -> io::Result<Entry> {
        let (mut pieces, mut chunk) = (Vec::new(), vec![0; CHUNK_BYTES]);
        for (buffer, (length, expected)) in buffers.into_iter().zip(self.pieces) {
            let mut hasher = crc32fast::Hasher::new();
            for (offset, size) in chunks(length) {
                in_time(stream.read_exact(&mut chunk[..size])).await?;
                hasher.update(&chunk[..size]);
                buffer.write(&chunk[..size], offset)?;
            }
            let checksum = Some(hasher.finalize());
            if expected.is_some() && checksum != expected {
                return Err(io::Error::other("it does not match its checksum"));
            }
            pieces.push(Piece { buffer, length, checksum });
        }
        Ok(Entry { part: self.part, pieces, is_replica: true })
    }
}

pub async fn send_pieces(stream: &mut Connection, entry: &Entry) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK_BYTES];
    for piece in &entry.pieces {
        for (offset, size) in chunks(piece.length) {
            piece.buffer.read(&mut chunk[..size], offset)?;
            in_time(stream.write_all(&chunk[..size])).await?;
        }
    }
    in_time(stream.flush()).await
}

pub async fn send_line(
    stream: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    stream.write_all(&line).await?;
    stream.flush().await
}

pub async fn receive_line<T: DeserializeOwned>(
    stream: &mut (impl AsyncBufRead + Unpin),
) -> io::Result<T> {
    let mut line = Vec::new();
    match stream.take(LINE_BYTES_MAX).read_until(b'\n', &mut line).await? {
        0 => Err(io::Error::other("the connection was closed")),
        _ => Ok(serde_json::from_slice(&line)?),
    }
}

pub async fn in_time<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(SILENCE_MAX, work)
        .await
        .map_err(|_| io::Error::other("it does not answer"))?
}

pub async fn connect(tls: &Tls, Endpoint { host, port }: &Endpoint) -> io::Result<Connection> {
    let host = if host.is_empty() { "127.0.0.1" } else { host.trim_matches(['[', ']']) };
    let stream = in_time(TcpStream::connect((host, *port))).await?;
    stream.set_nodelay(true)?;
    // The peer is known by its key, so any name will do.
    let name = stream.peer_addr()?.ip().into();
    Ok(BufReader::new(in_time(tls.connector.connect(name, stream)).await?.into()))
}

pub async fn serve(
    listener: std::net::TcpListener,
    tls: Tls,
    shared: Arc<Shared>,
) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let handshakes = Arc::new(Semaphore::new(HANDSHAKES_MAX));
    loop {
        let permit = handshakes.clone().acquire_owned().await;
        let (stream, _) = accept_with_retry(|| listener.accept()).await;
        let (tls, shared) = (tls.clone(), shared.clone());
        tokio::spawn(async move {
            stream.set_nodelay(true)?;
            let stream = in_time(tls.acceptor.accept(stream)).await?;
            drop(permit);
            converse(BufReader::new(stream.into()), &shared).await
        });
    }
}

async fn converse(mut stream: Connection, shared: &Shared) -> io::Result<()> {
    loop {
        match receive_line(&mut stream).await? {
            Request::Replicate { generation, safe, manifest } => {
                reach(shared, generation).await?;
                take_replica(&mut stream, shared, generation, safe, manifest).await?
            }
            Request::Fetch { id, ranks } => {
                let entry = shared.read(|store| store.find(id, &ranks).cloned());
                send_line(&mut stream, &entry.as_ref().map(Manifest::of)).await?;
                if let Some(entry) = entry {
                    // The peer first takes the memory that it needs, which may be a while.
                    receive_line::<Admission>(&mut stream).await?;
                    send_pieces(&mut stream, &entry).await?;
                }
            }
            Request::Vote { generation, node_rank } => {
                reach(shared, generation).await?;
                return count_votes(stream, shared, generation, node_rank).await;
            }
        }
    }
}

/// Waits for this node's own launch order, which may come after a peer's.
async fn reach(shared: &Shared, generation: Generation) -> io::Result<()> {
    let has_come = |store: &Store| {
        store.assignment().map(|own| own.generation).filter(|&own| own >= generation)
    };
    match in_time(async { Ok(shared.until(has_come).await) }).await? == generation {
        true => Ok(()),
        false => Err(io::Error::other("its generation is over")),
    }
}

async fn take_replica(
    stream: &mut Connection,
    shared: &Shared,
    generation: Generation,
    safe: Option<SnapshotId>,
    manifest: Manifest,
) -> io::Result<()> {
    let part = &manifest.part;
    if shared.read(|store| store.find(part.id, &part.ranks).is_some()) {
        return send_line(stream, &Admission::Held).await;
    }
    let admit =
        |store: &mut Store| store.is_in(generation).then(|| store.admit(part, safe)).flatten();
    let Some(buffers) = shared.change(admit) else {
        return send_line(stream, &Admission::Refused).await;
    };
    if let Err(error) = manifest.reserve(&buffers, shared.read(Store::caution)).await {
        shared.change(|store| store.refuse_replicas(&error.to_string()));
        return send_line(stream, &Admission::Refused).await;
    }
    send_line(stream, &Admission::Wanted).await?;
    let entry = manifest.receive(stream, buffers).await?;
    shared.change(|store| store.is_in(generation).then(|| store.insert(entry)));
    send_line(stream, &Admission::Held).await
}

async fn count_votes(
    stream: Connection,
    shared: &Shared,
    generation: Generation,
    node_rank: u32,
) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(stream);
    let count = async {
        let mut reader = BufReader::new(reader);
        loop {
            let vote = receive_line(&mut reader).await?;
            shared.count(generation, node_rank, vote);
        }
    };
    let announce = async {
        let mut verdicts = shared.verdicts.subscribe();
        loop {
            let (of, verdict) = *verdicts.borrow_and_update();
            if of == generation {
                send_line(&mut writer, &verdict).await?;
            }
            verdicts.changed().await.map_err(io::Error::other)?;
        }
    };
    tokio::select! {
        result = count => result,
        result = announce => result,
    }
}

//! The connection to each rank that uses the training API: directions go out and reports come in, as lines of
//! JSON. The other end is `python/remuster/_training/link.py`.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use remuster_core::Signal;
use remuster_core::model::node::Generation;
use remuster_core::model::training::{Briefing, Endpoint, Source, Training, TrainingStage};
use remuster_protocol::accept::accept_with_retry;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::clock::Now;
use crate::redact::Redactor;

const REPORT_BYTES_MAX: u64 = 64 << 10;
/// A rank that has left this many orders unread is frozen, and will be killed for that.
const ORDERS_MAX: usize = 64;

#[derive(Serialize)]
#[serde(tag = "order", rename_all = "lowercase")]
pub enum RankOrder<'a> {
    Join {
        generation: Generation,
        job: &'a str,
        #[serde(flatten)]
        briefing: &'a Briefing,
        own_keeper: Endpoint,
        variables: BTreeMap<&'a str, String>,
    },
    Pause {
        number: u64,
        at: Option<u64>,
        fallback_keeper: &'a Option<Endpoint>,
    },
    Proceed,
    Halt,
    Dump {
        number: u64,
        /// Set only for a rank that is to write the checkpoint alone.
        sources: Option<&'a [Source]>,
    },
    Release,
    Stop {
        signal: Signal,
    },
}

#[derive(Deserialize)]
pub struct Report {
    generation: Generation,
    #[serde(flatten)]
    training: Training,
}

pub struct Event {
    pub pid: u32,
    pub kind: EventKind,
}

pub enum EventKind {
    Connected(Box<Line>),
    Reported(Box<Report>),
    Closed,
}

/// Listens for ranks. Returns the id by which they find the socket, and the events from it.
pub fn listen() -> io::Result<(u64, mpsc::Receiver<Event>)> {
    let id = RandomState::new().hash_one(std::process::id());
    let address = SocketAddr::from_abstract_name(format!("remuster-ranks-{id:016x}"))?;
    let listener = UnixListener::bind_addr(&address)?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    let (events, receiver) = mpsc::channel(64);
    tokio::spawn(async move {
        loop {
            let (stream, _) = accept_with_retry(|| listener.accept()).await;
            tokio::spawn(converse(stream, events.clone()));
        }
    });
    Ok((id, receiver))
}

/// Serves one rank until it closes the socket, or its [`Line`] is dropped.
async fn converse(stream: UnixStream, events: mpsc::Sender<Event>) -> Option<()> {
    let pid = stream.peer_cred().ok()?.pid()?.unsigned_abs();
    let tell = async |kind| events.send(Event { pid, kind }).await.ok();
    let (orders, mut pending) = mpsc::channel::<Vec<u8>>(ORDERS_MAX);
    tell(EventKind::Connected(Box::new(Line::new(orders)))).await?;
    let (reader, mut writer) = stream.into_split();
    let write = async {
        while let Some(order) = pending.recv().await {
            // A failed write is ignored, since what a rank reported before it died must still be read.
            let _ = writer.write_all(&order).await;
        }
    };
    let read = async {
        let mut reader = BufReader::new(reader);
        loop {
            let mut line = Vec::new();
            (&mut reader).take(REPORT_BYTES_MAX).read_until(b'\n', &mut line).await.ok()?;
            tell(EventKind::Reported(serde_json::from_slice(&line).ok()?)).await?;
        }
    };
    tokio::select! {
        () = write => None,
        None::<()> = read => tell(EventKind::Closed).await,
    }
}

/// The connection to one rank, and its latest report. Times are on the awake clock.
pub struct Line {
    orders: mpsc::Sender<Vec<u8>>,
    /// The generation that the rank was last told to join.
    generation: Generation,
    training: Training,
}

impl Line {
    fn new(orders: mpsc::Sender<Vec<u8>>) -> Line {
        Line { orders, generation: Generation::default(), training: Training::default() }
    }

    pub fn send(&mut self, order: &RankOrder<'_>) {
        if let RankOrder::Join { generation, .. } = order {
            let Training { offers, saved, .. } = std::mem::take(&mut self.training);
            (self.generation, self.training) =
                (*generation, Training { offers, saved, ..Training::default() });
        }
        if let Ok(mut line) = serde_json::to_vec(order) {
            line.push(b'\n');
            let _ = self.orders.try_send(line);
        }
    }

    pub fn take_in(
        &mut self,
        Report { generation, mut training }: Report,
        now: Now,
        redactor: &Redactor,
    ) {
        if generation != self.generation {
            return;
        }
        let reached = match training.stage {
            TrainingStage::Forming => 1,
            TrainingStage::Restoring => 2,
            TrainingStage::Training => 3,
            _ => 0,
        };
        training.milestones = std::mem::take(&mut self.training.milestones);
        training.milestones.resize(training.milestones.len().max(reached), now.awake);
        training.error = training.error.map(|error| redactor.text(error.as_bytes()));
        for problem in &mut training.problems {
            problem.evidence = redactor.text(problem.evidence.as_bytes());
        }
        self.training = training;
    }

    pub fn close(&mut self) {
        (self.training.stage, self.training.holds) = (TrainingStage::Left, None);
    }

    pub fn stage(&self) -> TrainingStage {
        self.training.stage
    }

    pub fn has_failed(&self) -> bool {
        self.training.failed
    }

    pub fn can_save(&self) -> bool {
        self.training.takes_snapshots
            || self.training.offers.as_ref().is_some_and(|offers| !offers.is_empty())
    }

    pub fn status(&self, now: Now) -> Training {
        let milestones = self.training.milestones.iter().map(|&at| now.since(at)).collect();
        Training { milestones, ..self.training.clone() }
    }
}

//! Serves the managers of MindCluster jobs, whether the jobs are remuster's or another operator's.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use remuster_core::Context;
use remuster_core::model::id::Uid;
use remuster_core::model::manager::{Call, Outbox, Refusal, Report, Timing};
use tokio::sync::{oneshot, watch};

use super::held::Held;
use super::{Backend, Engine};

pub struct ManagerCall {
    pub job: Uid,
    /// The caller's address, if it is to be checked against the job's pods.
    pub peer: Option<IpAddr>,
    pub ask: Ask,
}

pub enum Ask {
    Init,
    Register,
    Subscribe(Timing),
    Report(Report),
    /// `Read` and `Unsubscribe` start with their subscription's id, since a later one may have replaced it.
    Read(u64, u64),
    Unsubscribe(u64),
}

pub type ManagerAnswer = Result<Option<Subscription>, Refusal>;
pub type ManagerReply = oneshot::Sender<ManagerAnswer>;

pub struct Subscription {
    pub id: u64,
    /// The channel closes when the job is gone, or has a later subscription.
    pub outbox: watch::Receiver<Outbox>,
    /// The number of the last order that may have reached the manager. The subscription's holder raises it.
    pub sent: Arc<AtomicU64>,
}

pub(super) struct Link {
    pub id: u64,
    pub outbox: watch::Sender<Outbox>,
    sent: Arc<AtomicU64>,
}

impl<B: Backend> Engine<B> {
    pub(super) fn handle_manager(&mut self, call: ManagerCall) -> ManagerAnswer {
        let ManagerCall { job, peer, ask } = call;
        // A caller from outside the job gets the same answer as for a job that does not exist.
        let unknown = match ask {
            Ask::Init => Refusal::Unknown,
            Ask::Register => Refusal::Uninitialised,
            _ => Refusal::Unregistered,
        };
        if peer.zip(self.backend.cluster()).is_some_and(|(peer, all)| !all.is_of_job(&job, peer)) {
            return Err(unknown);
        }
        let link = self.managers.get(&job);
        let call = match ask {
            Ask::Init => Call::Init,
            Ask::Register => Call::Register,
            Ask::Subscribe(timing) => Call::Subscribe(timing),
            // With no subscription, the report may answer an order that an earlier server sent.
            Ask::Report(report) => {
                Call::Report(report, link.map_or(u64::MAX, |own| own.sent.load(Ordering::Relaxed)))
            }
            Ask::Read(id, _) | Ask::Unsubscribe(id) if link.is_none_or(|own| own.id != id) => {
                return Ok(None);
            }
            Ask::Read(_, number) => Call::Read(number),
            Ask::Unsubscribe(_) => {
                self.managers.remove(&job);
                Call::Unsubscribe
            }
        };
        let subscribes = matches!(call, Call::Subscribe(_));
        let sent = subscribes.then(|| self.outbox(&job).map_or(0, |outbox| outbox.last));
        let result = match self.index.get(&job) {
            Ok(_) => self.feed(&job, |entry, cx| entry.job.handle_manager(cx, call)),
            Err(_) => {
                let cx = &mut Context { now: self.clock.now(), ledger: &mut self.ledger };
                self.backend.cluster().and_then(|cluster| cluster.handle_manager(cx, &job, call))
            }
        };
        result.unwrap_or(Err(unknown))?;
        Ok(sent.map(|sent| {
            self.subscriptions += 1;
            let ((sender, outbox), id) = (watch::channel(Outbox::default()), self.subscriptions);
            let sent = Arc::new(AtomicU64::new(sent));
            self.managers.insert(job, Link { id, outbox: sender, sent: sent.clone() });
            Subscription { id, outbox, sent }
        }))
    }

    fn outbox(&mut self, job: &Uid) -> Option<&Outbox> {
        match self.index.get(job) {
            Ok(entry) => Some(entry.job.managed()?.outbox()),
            Err(_) => self.backend.cluster()?.outbox(job),
        }
    }

    /// Sends the job's manager its current orders, once they have been stored.
    pub(super) fn send_orders(&mut self, job: &Uid) {
        let id = self.managers.get(job).map(|link| link.id);
        if let Some((id, outbox)) = id.zip(self.outbox(job).cloned()) {
            self.after_record(job, Held::Orders(id, outbox));
        }
    }

    /// Advances the recoveries of the cluster's foreign jobs.
    pub(super) fn tend_cluster(&mut self, all: bool) {
        let cx = &mut Context { now: self.clock.now(), ledger: &mut self.ledger };
        let news = self.backend.cluster().map(|cluster| cluster.tend_managed(cx, all));
        news.into_iter().flatten().for_each(|news| self.handle_news(news));
    }
}

//! Answers what users ask of the server.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use remuster_controller::server::api::{
    Command, Explanation, NodeState, Queues, Refusal, Submitted,
};
use remuster_controller::server::{Handle, Mode, NewJobs, Request, Survey};
use remuster_controller::{Lookout, wall_clock};
use remuster_core::health::{Ledger, Subject};
use remuster_core::model::manifest::Manifest;
use remuster_core::model::record::{Phase, Report, Summary};
use remuster_core::model::spec::Owner;
use remuster_core::{LaunchedJob, job};
use remuster_store::{Bearer, Database, Home, Keeper, StoreError};
use tokio::sync::broadcast;

use super::{Board, Dispatchers};
use crate::dispatch::{self, Dispatcher, Poller, State, Stop};

/// Each is a job in Slurm's queue, and a few files that are read several times a second.
const LIVE_JOBS_MAX: usize = 1000;
const LOOK_EVERY: Duration = Duration::from_millis(250);
const QUEUED_MAX: usize = 1024;

/// Makes a job, and what it asks of Slurm, from a job file, the directory in which it is to run, and
/// its records if it has run before.
pub type Prepare = Box<
    dyn Fn(
        Manifest,
        Option<&str>,
        Option<Report>,
    ) -> Result<(LaunchedJob, dispatch::Request), Refusal>,
>;

pub struct Desk {
    home: Home,
    database: Database,
    prepare: Prepare,
    requests: tokio::sync::mpsc::Receiver<Request>,
    dispatchers: mpsc::Sender<Dispatcher>,
    board: Arc<Mutex<Board>>,
    lookout: Lookout,
}

fn unstored(error: impl Into<StoreError>) -> Refusal {
    Refusal::unstored(&error.into())
}

impl Desk {
    /// Takes up the jobs of an earlier server.
    pub fn open(
        mode: Mode,
        home: &Home,
        database: Database,
        prepare: Prepare,
    ) -> Result<(Desk, Handle), StoreError> {
        let ((to_desk, requests), events) =
            (tokio::sync::mpsc::channel(QUEUED_MAX), broadcast::channel(QUEUED_MAX).0);
        let ((dispatchers, arrivals), board) = (mpsc::channel(), Arc::<Mutex<Board>>::default());
        let (lookout, own, shown) =
            (Lookout::new(events.clone(), mode.log), Database::open(home)?, board.clone());
        std::thread::Builder::new().name("dispatch".into()).spawn(move || {
            let poller = Poller::default();
            Dispatchers { all: Vec::new(), database: own, poller, board: shown, mode }
                .run(&arrivals)
        })?;
        let mut desk =
            Desk { home: home.clone(), database, prepare, requests, dispatchers, board, lookout };
        let jobs = dispatch::unconcluded(home, &desk.database)?.into_iter();
        for (job, _) in jobs.filter(|(_, state)| state.request.served) {
            let dispatcher = Dispatcher::await_claim(home, &job)?;
            desk.lookout.take_up(job);
            let _ = desk.dispatchers.send(dispatcher);
        }
        Ok((desk, Handle { requests: to_desk, events }))
    }

    pub async fn run(mut self, stop: impl Future<Output = ()>) {
        let (mut stop, mut looks) = (std::pin::pin!(stop), tokio::time::interval(LOOK_EVERY));
        loop {
            tokio::select! {
                () = &mut stop => return,
                Some(request) = self.requests.recv() => self.answer(request),
                // It is tried again at the next look.
                _ = looks.tick() => drop(self.lookout.look(&self.database, Database::dispatched)),
            }
        }
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn answer(&mut self, request: Request) {
        match request {
            Request::Submit(jobs, who, reply) => drop(reply.send(self.submit(jobs, &who))),
            Request::Command(uid, command, who, reply) => {
                drop(reply.send(self.command(&uid, &command, &who)))
            }
            Request::Explain(uid, reply) => drop(reply.send(Ok(self.explain(&uid)))),
            Request::MayAdminister(_, _, reply) => drop(reply.send(Ok(false))),
            Request::Configure(_) => {}
            Request::Quarantine(node, device, reason, reply) => {
                drop(reply.send(self.quarantine(Subject { node, device }, reason)))
            }
            Request::Survey(reply) => drop(reply.send(self.survey())),
            // The server takes neither a resource file nor the Recover protocol here.
            Request::Restock(..) | Request::Manager(..) | Request::Public(..) => {}
            Request::Ping(reply) => drop(reply.send(Ok(self.board().store_error.clone()))),
        }
    }

    fn submit(&mut self, new: NewJobs, who: &Bearer) -> Result<Submitted, Refusal> {
        if self.lookout.live.len() + new.count() > LIVE_JOBS_MAX {
            return Err(Refusal::full(LIVE_JOBS_MAX));
        }
        let (mut jobs, mut result) = (Vec::new(), Ok(()));
        for manifest in new.manifests {
            let owner =
                Owner { namespace: Some(manifest.namespace.clone()), user: Some(who.user.clone()) };
            match (self.prepare)(manifest, new.directory.as_deref(), None) {
                Ok((job, request)) => jobs.push((job.with_owner(owner), request)),
                Err(refusal) => result = result.and(Err(refusal)),
            }
        }
        let uids: Vec<String> = jobs.iter().map(|(job, _)| job.uid().to_owned()).collect();
        result
            .and_then(|()| self.begin(jobs))
            .inspect_err(|_| uids.iter().for_each(|uid| self.home.discard(uid)))?;
        self.lookout.counts.submitted += uids.len() as u64;
        Ok(Submitted {
            jobs: uids.iter().filter_map(|uid| self.explain(uid)).collect(),
            warnings: new.warnings,
        })
    }

    fn begin(&mut self, jobs: Vec<(LaunchedJob, dispatch::Request)>) -> Result<(), Refusal> {
        let (mut begun, mut dispatchers) = (Vec::new(), Vec::new());
        for (job, request) in jobs {
            let lock = self.home.claim(job.uid()).map_err(unstored)?;
            let busy = || {
                Refusal::new(
                    Refusal::CONFLICT,
                    "the job is still stopping",
                    "try again in a moment",
                )
            };
            let lock = lock.ok_or_else(busy)?;
            Dispatcher::create(&self.home, &job, request).map_err(unstored)?;
            dispatchers.push(Dispatcher::open(&self.home, &job.summary(), lock).map_err(unstored)?);
            begun.push(job);
        }
        self.database.reopen(&mut begun, Keeper::Server).map_err(unstored)?;
        begun.iter().for_each(|job| self.lookout.follow(job.summary()));
        dispatchers.into_iter().for_each(|dispatcher| _ = self.dispatchers.send(dispatcher));
        Ok(())
    }

    fn command(
        &mut self,
        uid: &str,
        command: &Command,
        who: &Bearer,
    ) -> Result<Option<Explanation>, Refusal> {
        let _ = self.lookout.look(&self.database, Database::dispatched);
        let state =
            State::read(&self.home, uid).map_err(unstored)?.filter(|state| state.request.served);
        let Some((report, state)) = self.database.report(uid).map_err(unstored)?.zip(state) else {
            return Ok(None);
        };
        let (job, owner) = (report.job.clone(), report.job.user.clone().unwrap_or_default());
        if !who.admin && who.user != owner {
            return Err(Refusal::not_owner(&job.name, &owner));
        }
        let conflict = |cause: &str, hint: &str| {
            Err(Refusal::new(Refusal::CONFLICT, format!("{} {cause}", job.name), hint))
        };
        let stop = |phase, passing, verb: &str| {
            let stop = Stop { phase, reason: format!("{verb} by {}", who.user), signal: None };
            stop.ask(&self.home, uid).map_err(unstored)?;
            Ok(Some(Explanation::of(&Summary { phase: passing, ..job.clone() })))
        };
        let is_cancelled =
            Stop::read(&self.home, uid).is_some_and(|stop| stop.phase == Phase::Terminated);
        match (command, job.phase) {
            (_, phase) if phase.is_final() => Ok(None),
            (Command::Scale(_), _) => {
                conflict("runs on Slurm, which cannot resize it", "submit it anew")
            }
            (Command::Cancel, Phase::Aborted) => {
                State::drop_secrets(&self.home, uid).map_err(unstored)?;
                let reason = Some(format!("cancelled by {}", who.user));
                let ended = Summary { phase: Phase::Terminated, reason, ..job };
                self.database.amend(&ended, &Default::default()).map_err(unstored).map(|()| None)
            }
            (Command::Cancel, _) => stop(Phase::Terminated, Phase::Terminating, "cancelled"),
            _ if is_cancelled => Err(job::Refusal::ended(&job.name, Phase::Terminated).into()),
            (Command::Suspend, Phase::Aborted) => Ok(Some(Explanation::of(&job))),
            (Command::Suspend, _) => stop(Phase::Aborted, Phase::Aborting, "suspended"),
            (Command::Resume, Phase::Aborted) => {
                let dispatch::Request { invocation, .. } = state.request;
                let manifest = invocation
                    .manifest
                    .ok_or_else(|| unstored(io::Error::other("it has no job file")))?;
                let prepared =
                    (self.prepare)(manifest, invocation.directory.to_str(), Some(report))?;
                self.begin(vec![prepared]).map(|()| self.explain(uid))
            }
            (Command::Resume, _) => conflict(
                "has not been suspended, or is still stopping",
                "`remuster wait` waits for that",
            ),
        }
    }

    fn explain(&mut self, uid: &str) -> Option<Explanation> {
        let _ = self.lookout.look(&self.database, Database::dispatched);
        let idle = Explanation::of(&self.lookout.live.get(uid)?.0);
        let Some(cause) = self.board().waiting.get(uid).cloned() else { return Some(idle) };
        let remedy = Some("`squeue --start` tells when Slurm expects to run it".into());
        Some(Explanation { waiting: true, reason: Some("slurm".into()), cause, remedy, ..idle })
    }

    fn ledger(&self) -> Result<Ledger, Refusal> {
        let mut ledger = Ledger::default();
        self.database.load_ledger(&mut ledger).map(|()| ledger).map_err(unstored)
    }

    fn quarantine(&mut self, subject: Subject, reason: Option<String>) -> Result<(), Refusal> {
        let (mut ledger, now) = (self.ledger()?, wall_clock());
        match reason {
            Some(reason) => ledger.quarantine(now, subject, &reason),
            None if ledger.release_all(now, &subject.node, subject.device.as_deref()) => {}
            None => return Err(Refusal::unknown_subject(&subject)),
        }
        self.database.save_ledger(&ledger).map_err(unstored)
    }

    fn survey(&self) -> Result<Survey, Refusal> {
        let mut phases = BTreeMap::new();
        self.lookout.phases().for_each(|phase| *phases.entry(phase.to_string()).or_default() += 1);
        Ok(Survey {
            services: Vec::new(),
            queues: Queues { queues: Vec::new(), problems: Vec::new() },
            nodes: NodeState::all(&self.ledger()?, wall_clock()),
            phases,
            counts: self.lookout.counts.clone(),
            store_error: self.board().store_error.clone(),
        })
    }
}

//! Answers what users ask of the server.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use remuster_controller::server::api::{
    Command, Explanation, NodeState, Queues, Refusal, Submitted,
};
use remuster_controller::server::{Handle, Mode, NewJobs, Request, Survey};
use remuster_controller::{StorePoller, wall_clock};
use remuster_core::health::{Ledger, Subject};
use remuster_core::model::id::Uid;
use remuster_core::model::manifest::Manifest;
use remuster_core::model::record::{Phase, Report, Summary};
use remuster_core::model::spec::Owner;
use remuster_core::{LaunchedJob, job};
use remuster_store::{Database, Home, Principal, Runner, StoreError};
use tokio::sync::broadcast;

use super::{Board, Dispatchers};
use crate::error::Error;
use crate::slurm::request;
use crate::{Identity, tasks};
use remuster_core::job::Transition;
use remuster_core::model::allocation::Stop;
use remuster_core::model::launch::LaunchSpec;
use remuster_slurm::dispatch::{self, Dispatcher, Poller, State};
use remuster_slurm::files::Files;

/// Each live job is in Slurm's queue, and has a few files that are read several times a second.
const LIVE_JOBS_MAX: usize = 1000;
const LOOK_EVERY: Duration = Duration::from_millis(250);
const QUEUED_MAX: usize = 1024;
/// A dispatcher shows that its job has ended a moment before it gives up its claim.
const CLAIM_PATIENCE: Duration = Duration::from_secs(5);

pub struct Handler {
    home: Home,
    database: Database,
    /// The spec that all jobs share, apart from their manifest and directory.
    template: LaunchSpec,
    requests: tokio::sync::mpsc::Receiver<Request>,
    dispatchers: mpsc::Sender<Dispatcher>,
    board: Arc<Mutex<Board>>,
    poller: StorePoller,
}

/// A job that has not been recorded yet.
struct Prepared {
    job: LaunchedJob,
    spec: LaunchSpec,
    request: dispatch::Request,
}

fn unstored(error: impl Into<StoreError>) -> Refusal {
    Refusal::unstored(&error.into())
}

impl Handler {
    /// Opens the handler, and takes over the jobs of an earlier server.
    pub fn open(
        mode: Mode,
        home: &Home,
        database: Database,
        template: LaunchSpec,
    ) -> Result<(Handler, Handle), StoreError> {
        let ((to_handler, requests), events) =
            (tokio::sync::mpsc::channel(QUEUED_MAX), broadcast::channel(QUEUED_MAX).0);
        let ((dispatchers, arrivals), board) = (mpsc::channel(), Arc::<Mutex<Board>>::default());
        let (poller, own, shown) =
            (StorePoller::new(events.clone(), mode.log), Database::open(home)?, board.clone());
        std::thread::Builder::new().name("dispatch".into()).spawn(move || {
            let poller = Poller::default();
            Dispatchers { all: Vec::new(), database: own, poller, board: shown, mode }
                .run(&arrivals)
        })?;
        let mut handler = Handler {
            home: home.clone(),
            database,
            template,
            requests,
            dispatchers,
            board,
            poller,
        };
        let jobs = dispatch::unconcluded(home, &handler.database)?.into_iter();
        for (job, _) in jobs.filter(|(_, state)| state.request.served) {
            let dispatcher = Dispatcher::await_claim(home, &job)?;
            handler.poller.take_up(job);
            let _ = handler.dispatchers.send(dispatcher);
        }
        Ok((handler, Handle { requests: to_handler, events }))
    }

    pub async fn run(mut self, stop: impl Future<Output = ()>) {
        let (mut stop, mut looks) = (std::pin::pin!(stop), tokio::time::interval(LOOK_EVERY));
        loop {
            tokio::select! {
                () = &mut stop => return,
                Some(request) = self.requests.recv() => self.answer(request),
                // A failed poll is retried on the next tick.
                _ = looks.tick() => drop(self.poller.look(&self.database, Database::dispatched)),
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
            Request::Question(_, _, reply) => drop(reply.send(Ok(None))),
            Request::MayAdminister(_, _, reply) => drop(reply.send(Ok(false))),
            Request::Configure(_) => {}
            Request::Quarantine(node, device, reason, reply) => {
                drop(reply.send(self.quarantine(Subject { node, device }, reason)))
            }
            Request::Survey(reply) => drop(reply.send(self.survey())),
            // The server takes neither a resource file nor the Recover protocol here.
            Request::ReloadInventory(..) | Request::Manager(..) | Request::Public(..) => {}
            Request::Ping(reply) => drop(reply.send(Ok(self.board().store_error.clone()))),
        }
    }

    fn submit(&mut self, new: NewJobs, who: &Principal) -> Result<Submitted, Refusal> {
        if self.poller.live.len() + new.count() > LIVE_JOBS_MAX {
            return Err(Refusal::full(LIVE_JOBS_MAX));
        }
        let (mut jobs, mut result) = (Vec::new(), Ok(()));
        for manifest in new.manifests {
            let owner =
                Owner { namespace: Some(manifest.namespace.clone()), user: Some(who.user.clone()) };
            match self.prepare(manifest, new.directory.clone().map(Into::into), None) {
                Ok(prepared) => {
                    jobs.push(Prepared { job: prepared.job.with_owner(owner), ..prepared })
                }
                Err(refusal) => result = result.and(Err(refusal)),
            }
        }
        let uids: Vec<Uid> = jobs.iter().map(|prepared| prepared.job.uid().to_owned()).collect();
        result
            .and_then(|()| self.begin(jobs))
            .inspect_err(|_| uids.iter().for_each(|uid| self.home.discard(uid)))?;
        self.poller.counts.submitted += uids.len() as u64;
        Ok(Submitted {
            jobs: uids.iter().filter_map(|uid| self.explain(uid)).collect(),
            warnings: new.warnings,
        })
    }

    /// Prepares a job as `remuster run --backend slurm` would from its file. `earlier` holds its records if
    /// it is being resumed.
    fn prepare(
        &self,
        manifest: Manifest,
        directory: Option<OsString>,
        earlier: Option<Report>,
    ) -> Result<Prepared, Refusal> {
        let mut spec = self.template.clone().with_manifest(manifest);
        spec.directory = directory.unwrap_or(spec.directory);
        if !Path::new(&spec.directory).is_dir() {
            let cause = format!("there is no directory {}", spec.directory.display());
            return Err(Refusal::new(Refusal::BAD_INPUT, cause, "create it, or name another"));
        }
        let identity = earlier.map_or_else(|| Identity::new(&spec), Identity::resuming);
        let prepare = || {
            let tasks = tasks::Source::read(&spec)?;
            tasks.map(|tasks| tasks.store_as(&self.home, &identity.uid)).transpose()?;
            request::prepare(&spec, &self.home, &identity)
        };
        let prepared = prepare().inspect_err(|_| identity.discard_unless_recorded(&self.home));
        let (job, request) = prepared.map_err(Error::into_refusal)?;
        Ok(Prepared { job, spec, request: dispatch::Request { served: true, ..request } })
    }

    fn begin(&mut self, jobs: Vec<Prepared>) -> Result<(), Refusal> {
        let (mut begun, mut dispatchers) = (Vec::new(), Vec::new());
        for Prepared { job, spec, request } in jobs {
            let lock = Dispatcher::claim_within(&self.home, job.uid(), CLAIM_PATIENCE)
                .map_err(unstored)?;
            let busy = || {
                Refusal::new(
                    Refusal::CONFLICT,
                    "the job is still stopping",
                    "try again in a moment",
                )
            };
            let lock = lock.ok_or_else(busy)?;
            Dispatcher::create(&self.home, &job, &spec, request).map_err(unstored)?;
            dispatchers.push(Dispatcher::open(&self.home, &job.summary(), lock).map_err(unstored)?);
            begun.push(job);
        }
        self.database.reopen(&mut begun, Runner::Server).map_err(unstored)?;
        begun.iter().for_each(|job| self.poller.follow(job.summary()));
        dispatchers.into_iter().for_each(|dispatcher| _ = self.dispatchers.send(dispatcher));
        Ok(())
    }

    fn command(
        &mut self,
        uid: &Uid,
        command: &Command,
        who: &Principal,
    ) -> Result<Option<Explanation>, Refusal> {
        let _ = self.poller.look(&self.database, Database::dispatched);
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
        let command = match command {
            _ if job.phase.is_final() => return Ok(None),
            Command::Scale(_) => {
                return conflict("runs on Slurm, which cannot resize it", "submit it anew");
            }
            Command::Cancel => job::Command::Cancel,
            Command::Suspend => job::Command::Suspend,
            Command::Resume => job::Command::Resume,
        };
        let files = Files::of(&self.home, uid);
        let has_ended = job.phase.has_ended();
        let ending = if has_ended { Some(job.phase) } else { files.stop().map(|stop| stop.phase) };
        let shown = |ending: Option<Phase>| {
            let phase = ending.filter(|_| !has_ended).map_or(job.phase, Phase::while_stopping);
            Summary { phase, ..job.clone() }
        };
        match command.transition(&job.name, shown(ending).phase, ending, &who.user)? {
            None => Ok(Some(Explanation::of(&shown(ending)))),
            // A suspended job has no dispatcher to end it.
            Some(Transition::Stop { phase, reason }) if has_ended => {
                state.forget_spec(&self.home, uid).map_err(unstored)?;
                let ended = Summary { phase, reason: Some(reason), ..job };
                self.database.amend(&ended, &Default::default()).map_err(unstored).map(|()| None)
            }
            Some(Transition::Stop { phase, reason }) => {
                files.ask_to_stop(&Stop { phase, reason, signal: None }).map_err(unstored)?;
                Ok(Some(Explanation::of(&shown(Some(phase)))))
            }
            Some(Transition::Resume) if has_ended => {
                let of_spec = files.spec().map_err(unstored)?.and_then(|spec| spec.manifest);
                let manifest = of_spec.or(state.request.command_line.and_then(|old| old.manifest));
                let manifest =
                    manifest.ok_or_else(|| unstored(io::Error::other("it has no job file")))?;
                let prepared =
                    self.prepare(manifest, Some(state.request.directory), Some(report))?;
                self.begin(vec![prepared]).map(|()| self.explain(uid))
            }
            Some(Transition::Resume) => {
                conflict("is still stopping", "`remuster wait` waits for that")
            }
        }
    }

    fn explain(&mut self, uid: &Uid) -> Option<Explanation> {
        let _ = self.poller.look(&self.database, Database::dispatched);
        let idle = Explanation::of(&self.poller.live.get(uid)?.0);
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
        self.poller.phases().for_each(|phase| *phases.entry(phase.to_string()).or_default() += 1);
        Ok(Survey {
            services: Vec::new(),
            queues: Queues { queues: Vec::new(), problems: Vec::new() },
            nodes: NodeState::all(&self.ledger()?, wall_clock()),
            phases,
            counts: self.poller.counts.clone(),
            store_error: self.board().store_error.clone(),
        })
    }
}

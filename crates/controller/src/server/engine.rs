//! The server's event loop. Each turn takes in what has happened, schedules, stores, and then acts.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use remuster_core::Effect;
use remuster_core::Job;
use remuster_core::health::Ledger;
use remuster_core::job::index::Index;
use remuster_core::model::id::Uid;
use remuster_core::model::pod::{PodId, PodPhase, PodStatus, Removal};
use remuster_core::model::record::Phase;
use remuster_core::model::service::State;
use remuster_core::{Context, Time};
use remuster_formats::Problem;
use remuster_formats::queues::{PriorityClass, Queues};
use remuster_scheduler::{Scheduler, Update};
use remuster_store::{Database, StoreError};
use tokio::sync::{broadcast, mpsc};
use tokio::time::{Instant, sleep_until};

use super::api::Event;
use super::gangs::{AgentEvent, Hosted};
use super::handle::{Counts, Request};
use super::held::{Held, Unconfirmed};
use super::inventory::PendingReload;
use super::managers::Link;
use super::reported_faults::PublicFaults;
use super::{Backend, Handle, PodReport};
use crate::clock::Clock;
use crate::recorder::Recorder;
use crate::{BATCH_MAX, TICK};

/// The size of the event buffer. A client that falls further behind is told that it has missed events.
const EVENTS_MAX: usize = 4096;
/// The extra time that agents get to reach a new leader, since their nodes must first route to it.
const FIRST_CONTACT: Duration = Duration::from_secs(20);
/// Agents report every second, so this much silence means that none is being heard.
const AGENTS_QUIET: Duration = Duration::from_secs(2);

pub struct Mode {
    /// The engine is the home's server, rather than a foreground command with jobs of its own.
    pub serves_home: bool,
    /// The disk space that the logs of all ended jobs may take.
    pub log_bytes_max: u64,
    /// Gets a line for each thing that an operator would want to see.
    pub log: fn(&str),
}

#[derive(Debug)]
pub enum StartError {
    Store(StoreError),
    /// A pod is running on a node that the backend no longer has.
    UnknownNode {
        job: String,
        node: String,
    },
}

pub(super) struct Entry {
    pub job: Job,
    /// The scheduler has the job. A job that is suspended or has ended does not count in its queue.
    pub admitted: bool,
    pub wake_at: Option<Time>,
    pub phase_shown: Option<Phase>,
    pub state_shown: Option<State>,
    pub incidents_shown: u32,
    pub hosted: Option<Hosted>,
    /// The job's object has been deleted from the cluster, so its records are to be deleted too.
    pub deleted: bool,
}

pub struct Engine<B> {
    pub(super) mode: Mode,
    pub(super) backend: B,
    pub(super) index: Index<Box<Entry>>,
    pub(super) live: usize,
    /// The UIDs of the jobs that are model services.
    pub(super) services: BTreeSet<Uid>,
    /// The changes to a resource file that await their answers.
    pub(super) pending_reloads: Vec<PendingReload>,
    /// The current subscription of each job's manager.
    pub(super) managers: HashMap<Uid, Link>,
    pub(super) subscriptions: u64,
    pub(super) public_faults: PublicFaults,
    pub(super) scheduler: Scheduler,
    pub(super) classes: BTreeMap<String, PriorityClass>,
    pub(super) cluster_classes: BTreeMap<String, PriorityClass>,
    pub(super) queue_problems: Vec<Problem>,
    pub(super) ledger: Ledger,
    pub(super) recorder: Recorder,
    pub(super) clock: Clock,
    pub(super) timers: BTreeSet<(Time, Uid)>,
    /// `actions`, `news` and `touched` collect during a turn, and are handled after the write to the store.
    pub(super) actions: Vec<(Uid, Effect)>,
    pub(super) news: Vec<Event>,
    /// The jobs that have had any input in this turn.
    pub(super) touched: BTreeSet<Uid>,
    /// The jobs that have changed since they were last recorded in the cluster.
    pub(super) unrecorded: BTreeSet<Uid>,
    pub(super) held: BTreeMap<Uid, VecDeque<(u64, Held)>>,
    pub(super) unconfirmed: Vec<Unconfirmed>,
    pub(super) explained_at: Time,
    /// The backend had pods that it could not start at the last tick.
    pub(super) is_deferring: bool,
    agents_heard_at: Instant,
    pub(super) counts: Counts,
    /// When to prune logs, if a job has ended since that was last done.
    pub(super) prune_at: Option<Time>,
    pub(super) events: broadcast::Sender<Arc<Event>>,
    pub(super) from_agents: mpsc::Sender<AgentEvent>,
    inputs: Option<Inputs>,
}

struct Inputs {
    requests: mpsc::Receiver<Request>,
    reports: mpsc::Receiver<PodReport>,
    agents: mpsc::Receiver<AgentEvent>,
}

impl<B: Backend> Engine<B> {
    /// Takes up the jobs and pods that an earlier server has left. This must be called in a Tokio runtime.
    pub fn start(
        mode: Mode,
        database: Database,
        backend: B,
        queues: Queues,
    ) -> Result<(Engine<B>, Handle), StartError> {
        let (to_engine, requests) = mpsc::channel(BATCH_MAX);
        let (from_pods, reports) = mpsc::channel(BATCH_MAX);
        let (from_agents, agents) = mpsc::channel(BATCH_MAX);
        let handle = Handle { requests: to_engine, events: broadcast::Sender::new(EVENTS_MAX) };
        let mut engine = Engine {
            mode,
            backend,
            index: Index::default(),
            live: 0,
            services: BTreeSet::new(),
            pending_reloads: Vec::new(),
            managers: HashMap::new(),
            subscriptions: 0,
            public_faults: PublicFaults::default(),
            scheduler: Scheduler::new(queues.config),
            classes: queues.priority_classes,
            cluster_classes: BTreeMap::new(),
            queue_problems: Vec::new(),
            ledger: Ledger::default(),
            recorder: Recorder::new(database),
            clock: Clock::start(),
            timers: BTreeSet::new(),
            actions: Vec::new(),
            news: Vec::new(),
            touched: BTreeSet::new(),
            unrecorded: BTreeSet::new(),
            held: BTreeMap::new(),
            unconfirmed: Vec::new(),
            explained_at: Time::default(),
            is_deferring: false,
            agents_heard_at: Instant::now(),
            counts: Counts::default(),
            prune_at: None,
            events: handle.events.clone(),
            from_agents,
            inputs: Some(Inputs { requests, reports, agents }),
        };
        let jobs = match engine.restore().transpose() {
            Some(jobs) => jobs,
            None if engine.mode.serves_home => engine.recorder.database().load_served(),
            None => Ok(Vec::new()),
        };
        let (jobs, pods) = (jobs.map_err(StartError::Store)?, engine.backend.adopt(from_pods));
        engine.recorder.refresh(&mut engine.ledger);
        engine.restore_publics();
        engine.meet_nodes();
        engine.take_up(jobs, pods)?;
        Ok((engine, handle))
    }

    fn take_up(&mut self, jobs: Vec<Job>, mut pods: Vec<PodReport>) -> Result<(), StartError> {
        // A pod that has run and left no trace is reported as gone, so that it is not silently run again.
        let known: BTreeSet<PodId> = pods.iter().map(|(id, _)| id.clone()).collect();
        let (at, phase) = (self.clock.now(), PodPhase::Gone);
        for job in &jobs {
            let ran = job.pod_orders().filter(|(_, ran)| *ran);
            let ids = ran.map(|(order, _)| PodId { job: job.uid().clone(), serial: order.serial });
            let gone = || PodStatus { sequence: u64::MAX, at, phase, ..PodStatus::default() };
            let lost = ids.filter(|id| !known.contains(id) && !self.backend.find_unlisted(id));
            pods.extend(lost.map(|id| (id, gone())));
        }
        let is_cluster = self.backend.cluster().is_some();
        let alive: BTreeSet<&PodId> =
            pods.iter().filter(|(_, s)| !s.phase.is_over()).map(|(id, _)| id).collect();
        let offered: BTreeSet<String> =
            self.backend.nodes().map(|node| node.name.clone()).collect();
        let mut gone = BTreeSet::new();
        for job in &jobs {
            for (_, place) in
                job.placements().into_iter().filter(|(_, place)| !offered.contains(&place.node))
            {
                if !self.backend.nodes_vary() && alive.iter().any(|pod| pod.job == *job.uid()) {
                    return Err(StartError::UnknownNode {
                        job: job.manifest().name.clone(),
                        node: place.node,
                    });
                }
                gone.insert(place.node);
            }
        }
        for job in jobs {
            let (uid, phase) = (job.uid().to_owned(), job.phase());
            let incidents_shown =
                if job.started_at().is_some() { job.summary().incident_count } else { 0 };
            self.insert(job, Some(phase), incidents_shown);
            self.admit_again(&uid);
            self.feed(&uid, |entry, cx| entry.job.handle_loaded(cx));
        }
        self.take_cancellations();
        // The reports are replayed in time order, since the first failure is the cause and decides the remedy.
        pods.sort_by_key(|(_, status)| status.at);
        pods.into_iter().for_each(|(id, status)| self.handle_pod(&id, &status));
        self.scheduler.handle_updates(self.clock.now(), gone.into_iter().map(Update::NodeGone));
        if is_cluster {
            self.pause_gangs(FIRST_CONTACT);
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, job: Job, phase_shown: Option<Phase>, incidents_shown: u32) {
        let uid = job.uid().to_owned();
        let state_shown = phase_shown.and(job.service_state()).map(|(state, _)| state);
        self.services.extend(job.manifest().service.as_ref().map(|_| uid.clone()));
        let entry = Entry {
            job,
            admitted: true,
            wake_at: None,
            phase_shown,
            state_shown,
            incidents_shown,
            hosted: None,
            deleted: false,
        };
        self.live += usize::from(self.index.put_job(&uid, 0, Box::new(entry)));
    }

    /// Runs until `stop` is ready or every handle has been dropped. Pods go on running.
    pub async fn run(mut self, stop: impl Future<Output = ()>) {
        let Some(mut inputs) = self.inputs.take() else { return };
        let (mut requests, mut reports, mut agents) = (Vec::new(), Vec::new(), Vec::new());
        let mut tick_at = Instant::now() + TICK;
        let notify = self.backend.cluster().map(|cluster| cluster.notify()).unwrap_or_default();
        tokio::pin!(stop);
        self.take_news();
        self.services.clone().iter().for_each(|uid| self.host(uid));
        self.review_services();
        self.settle();
        loop {
            let due = self
                .timers
                .first()
                .map(|(at, _)| *at)
                .into_iter()
                .chain(self.scheduler.poll_timeout())
                .min();
            let wake_at = due.map_or(tick_at, |at| {
                tick_at.min(Instant::now() + TICK.min(at - self.clock.now()))
            });
            tokio::select! {
                () = &mut stop => break,
                count = inputs.requests.recv_many(&mut requests, BATCH_MAX) => if count == 0 { break },
                _ = inputs.reports.recv_many(&mut reports, BATCH_MAX) => {}
                _ = inputs.agents.recv_many(&mut agents, BATCH_MAX) => {}
                () = notify.notified() => {}
                () = sleep_until(wake_at) => {}
            }
            // Neither a suspension nor a store that blocks may cost the agents their leases.
            if wake_at.elapsed() > TICK {
                self.pause_gangs(wake_at.elapsed());
            }
            if tick_at <= Instant::now() {
                self.tick();
                tick_at = Instant::now() + TICK;
            }
            self.take_news();
            if !agents.is_empty() {
                self.agents_heard_at = Instant::now();
            }
            agents.drain(..).for_each(|(uid, event)| self.handle_agent(&uid, event));
            reports.drain(..).for_each(|(id, status)| self.handle_pod(&id, &status));
            self.fire_timers();
            let answers = self.take_requests(std::mem::take(&mut requests));
            self.settle();
            answers.into_iter().for_each(|answer| self.answer(answer));
            self.confirm();
            self.answer_reloads();
            // Pods and agents are served by tasks on this thread.
            tokio::task::yield_now().await;
        }
        self.prune_logs_now();
    }

    fn tick(&mut self) {
        let now = self.clock.now();
        self.take_cancellations();
        self.create_deferred();
        self.recorder.refresh(&mut self.ledger);
        self.review_nodes();
        self.expire_publics();
        self.tend_cluster(true);
        // The previous run of a service may have still held the socket, so this tries again.
        self.services.clone().iter().for_each(|uid| self.host(uid));
        // If neither the cluster nor any agent can be heard, it is this process that has been cut off.
        if self.backend.cluster().is_some_and(|cluster| cluster.is_cut_off())
            && self.agents_heard_at.elapsed() > AGENTS_QUIET
        {
            self.pause_gangs(TICK);
        }
        self.index.expire(now);
        if self.mode.serves_home {
            // What is not deleted now is deleted at a later tick.
            let _ = self.recorder.database().expire(now);
        } else {
            self.read_inboxes();
        }
        if self.prune_at.is_some_and(|at| at <= now) {
            self.prune_logs_now();
        }
    }

    fn prune_logs_now(&mut self) {
        if self.prune_at.take().is_some() {
            let _ = self.recorder.database().prune_logs("", self.mode.log_bytes_max);
        }
    }

    pub(super) fn handle_pod(&mut self, id: &PodId, status: &PodStatus) {
        if !self.index.put_pod(id, status) {
            return;
        }
        let wanted = self.index.get(&id.job).is_ok_and(|entry| entry.job.has_pod(id.serial));
        if !wanted && !status.phase.is_over() {
            self.backend.delete(id, Removal::Stop);
        }
        if status.departure.is_some() && !status.phase.is_over() {
            self.after_record(&id.job, Held::Leave(id.serial));
        }
        self.touched.insert(id.job.clone());
        self.feed_pod(&id.job, id.serial, status);
    }

    fn fire_timers(&mut self) {
        let later =
            self.timers.split_off(&(self.clock.now() + Duration::from_millis(1), Uid::default()));
        for (_, uid) in std::mem::replace(&mut self.timers, later) {
            self.host(&uid);
            self.feed(&uid, |entry, cx| {
                entry.wake_at = None;
                entry.job.handle_timeout(cx);
                if let (Some(hosted), Some(gang)) = (&mut entry.hosted, entry.job.gang()) {
                    hosted.agent_links.questions.answer(gang, cx.now);
                }
            });
        }
    }

    /// Gives a job some input, if the engine has that job, and takes in its effects.
    pub(super) fn feed<T>(
        &mut self,
        uid: &Uid,
        input: impl FnOnce(&mut Entry, &mut Context<'_>) -> T,
    ) -> Option<T> {
        let entry = self.index.get_mut(uid)?;
        let _span = tracing::info_span!("job", name = entry.job.manifest().name).entered();
        let result = input(entry, &mut Context { now: self.clock.now(), ledger: &mut self.ledger });
        let wake_at = entry.job.poll_timeout();
        if wake_at != entry.wake_at {
            if let Some(before) = std::mem::replace(&mut entry.wake_at, wake_at) {
                self.timers.remove(&(before, uid.to_owned()));
            }
            self.timers.extend(wake_at.map(|at| (at, uid.to_owned())));
        }
        self.collect(uid);
        Some(result)
    }
}

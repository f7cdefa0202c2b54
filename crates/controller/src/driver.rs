//! The event loop of the controller that `remuster run` starts for one gang.

use std::time::Duration;

use remuster_core::health::Ledger;
use remuster_core::job::succession;
use remuster_core::work::gang::Gang;
use remuster_core::{Context, LaunchedJob, Signal, WorkContext};
use remuster_store::Inbox;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::agents::AgentLinks;
use crate::clock::Clock;
use crate::questions::Asker;
use crate::recorder::Recorder;
use crate::service::Event;
use crate::{BATCH_MAX, Interrupt, Outcome, TICK, Tenure};

/// How long the agents of an ended job have to flush their logs and leave.
const LINGER: Duration = Duration::from_secs(10);

pub struct Driver {
    job: LaunchedJob,
    ledger: Ledger,
    recorder: Recorder,
    agent_links: AgentLinks,
    ended: Option<oneshot::Sender<()>>,
    clock: Clock,
    inbox: Inbox,
    inbox_read_at: Instant,
    tenure: Option<Tenure>,
}

impl Driver {
    pub fn new(
        job: LaunchedJob,
        mut recorder: Recorder,
        tenure: Option<Tenure>,
        ended: oneshot::Sender<()>,
    ) -> Driver {
        let inbox = Inbox::of(recorder.database().home(), job.uid());
        // Whoever has asked during a takeover still waits for the answer.
        if tenure.as_ref().is_none_or(|tenure| tenure.predecessor().is_none()) {
            inbox.clear();
        }
        let mut driver = Driver {
            inbox,
            inbox_read_at: Instant::now(),
            job,
            ledger: Ledger::default(),
            recorder,
            agent_links: AgentLinks::default(),
            ended: Some(ended),
            clock: Clock::start(),
            tenure: None,
        };
        driver.feed(|_, gang, cx| gang.handle_reloaded(cx.now));
        if let Some(tenure) = &tenure
            && let Some((node, silent_for)) = tenure.predecessor()
        {
            driver.feed(|_, gang, cx| gang.handle_takeover(cx, tenure.number(), node, silent_for));
        }
        driver.tenure = tenure;
        driver
    }

    pub async fn run(
        mut self,
        mut events: mpsc::Receiver<Event>,
        interrupts: &mut mpsc::Receiver<Interrupt>,
        log_bytes_max: u64,
    ) -> Option<Outcome> {
        let (mut dismissed, mut leave_at) = (false, None);
        let mut batch = Vec::new();
        self.apply_effects(interrupts).await?;
        while !(dismissed
            && (self.agent_links.links.is_empty()
                || leave_at.is_some_and(|at| at <= Instant::now())))
        {
            let wait =
                self.job.gang().poll_timeout().map_or(TICK, |at| TICK.min(at - self.clock.now()));
            let wake_at = Instant::now() + wait;
            let interrupt = tokio::select! {
                biased;
                interrupt = interrupts.recv(), if !dismissed => {
                    dismissed = interrupt.is_none();
                    interrupt.or(Some(Interrupt::Signal(Signal::KILL)))
                }
                _ = events.recv_many(&mut batch, BATCH_MAX) => None,
                () = sleep_until(wake_at) => None,
            };
            self.keep_term(interrupts).await?;
            self.recorder.refresh(&mut self.ledger);
            if wake_at.elapsed() > TICK {
                self.feed(|_, gang, _| gang.handle_driver_stall(wake_at.elapsed()));
            }
            // A launcher that has died is the loss of its node, and not the user's wish.
            let is_orphaned = dismissed && interrupt.is_some() && self.has_standby();
            if (is_orphaned || matches!(interrupt, Some(Interrupt::Leave(_))))
                && self.job.gang().goes_on()
            {
                return None;
            }
            self.feed(|agent_links, gang, cx| match interrupt {
                Some(Interrupt::Forward(signal)) => agent_links.links.forward(signal),
                Some(Interrupt::Signal(signal) | Interrupt::Leave(signal)) => {
                    gang.handle_interrupt(cx, signal)
                }
                Some(Interrupt::Suspension) => gang.handle_paused(cx),
                Some(Interrupt::Absent { node, why }) => gang.handle_absent(cx, node, why),
                None => {}
            });
            self.feed(|agent_links, gang, cx| {
                gang.handle_together(cx, |gang, cx| {
                    batch.drain(..).for_each(|event| agent_links.handle(gang, cx, event))
                })
            });
            if self.is_isolated() {
                return None;
            }
            self.feed(|_, gang, cx| gang.handle_timeout(cx));
            self.answer_questions();
            let stored_from = Instant::now();
            self.apply_effects(interrupts).await?;
            // A store that blocks must not cost the nodes their leases.
            if stored_from.elapsed() > TICK {
                self.feed(|_, gang, _| gang.handle_driver_stall(stored_from.elapsed()));
            }
            if dismissed && self.ended.is_none() {
                leave_at.get_or_insert(Instant::now() + LINGER);
            }
        }
        self.feed(|_, gang, cx| gang.handle_abandoned(cx));
        self.apply_effects(interrupts).await?;
        Some(Outcome {
            store_error: self.recorder.close(&self.job, &mut self.ledger, log_bytes_max),
            ..Outcome::of_launched(&self.job)
        })
    }

    /// Waits until this controller is sure of its term. Returns `None` if another node has taken over.
    async fn keep_term(&mut self, interrupts: &mpsc::Receiver<Interrupt>) -> Option<()> {
        let Some(tenure) = &self.tenure else { return Some(()) };
        tenure.confirm(|| interrupts.is_closed() || !interrupts.is_empty()).await.then_some(())?;
        self.agent_links.renews_from = Some(tenure.beat_at());
        self.agent_links.links.offer_succession(self.job.gang());
        Some(())
    }

    /// Slurm ends an allocation whose script has died, so no node would be left there to take over.
    fn has_standby(&self) -> bool {
        self.job.gang().spec().nodes.allocated.is_none()
            && self.tenure.as_ref().is_some_and(Tenure::has_standby)
    }

    /// Whether most nodes are alive, and cannot reach this controller.
    fn is_isolated(&self) -> bool {
        let (gang, complaints) =
            (self.job.gang(), self.tenure.as_ref().map_or(0, Tenure::complaints));
        complaints > 0 && !gang.phase().has_ended() && {
            let span = succession::isolation_min(gang.spec().nodes.lease);
            let (nodes, unheard) = gang.count_unheard(self.clock.now(), span);
            succession::must_yield(nodes, unheard, complaints)
        }
    }

    fn answer_questions(&mut self) {
        if self.inbox_read_at.elapsed() >= TICK / 2 {
            self.inbox_read_at = Instant::now();
            for (question, address) in self.inbox.take() {
                self.feed(|links, gang, cx| {
                    links.questions.take(gang, cx, question, Asker::Inbox(address))
                });
            }
        }
        self.agent_links.questions.answer(self.job.gang(), self.clock.now());
    }

    fn feed(&mut self, input: impl FnOnce(&mut AgentLinks, &mut Gang, &mut WorkContext<'_>)) {
        let mut cx = Context { now: self.clock.now(), ledger: &mut self.ledger };
        self.job.handle_gang(&mut cx, |gang, cx| input(&mut self.agent_links, gang, cx));
    }

    /// Stores the job's records, and then delivers its orders.
    async fn apply_effects(&mut self, interrupts: &mpsc::Receiver<Interrupt>) -> Option<()> {
        let mut actions = Vec::new();
        while let Some(effect) = self.job.poll_effect() {
            actions.extend(self.recorder.note(self.job.uid(), effect));
        }
        let news = self.recorder.flush(|_| Some(&self.job), &mut self.ledger);
        self.keep_term(interrupts).await?;
        news.iter().for_each(|news| self.agent_links.links.announce(news));
        self.agent_links.deliver(actions, || Outcome::of_launched(&self.job));
        if let Some(ended) = self.ended.take_if(|_| self.job.gang().phase().has_ended()) {
            let _ = ended.send(());
        }
        Some(())
    }
}

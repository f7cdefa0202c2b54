//! How the agent handles messages from its controller and its launcher, and the loss of either.

use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::node::{Order, Symptom};
use remuster_core::model::time::Span;
use remuster_protocol::Message;
use remuster_protocol::v1::Injection;
use remuster_protocol::v1::injection::Fault;

use super::{Activity, Node, Pending};
use crate::clock::{Now, monotonic};
use crate::config::{Config, Control, Controller, Farewell};
use crate::{heartbeat, link, process};

/// The controller's absence is announced only after this long, so that a quick restart prints nothing.
const NOTICE_AFTER: Duration = Duration::from_secs(3);
/// A controller that has just come back is found within this time.
const REDIAL_TIME: Duration = Duration::from_secs(1);

/// The state of the agent's contact with its controller.
pub(super) struct Contact {
    pub ever: bool,
    /// When contact was lost, on the awake clock, and why.
    pub lost: Option<(Duration, String)>,
    loss_shown: bool,
    pub controller: Controller,
    /// Whether the launcher that runs the controller is this agent's.
    pub is_hosted_here: bool,
    /// What the launcher needs to know to take over the controller.
    pub known: heartbeat::Contact,
}

impl Contact {
    pub fn new(config: &Config) -> Contact {
        Contact {
            ever: false,
            lost: Some((Duration::ZERO, "no answer".into())),
            loss_shown: false,
            controller: config.controller.clone(),
            is_hosted_here: config.job.is_some(),
            known: heartbeat::Contact::default(),
        }
    }

    pub fn for_launcher(&self) -> Option<heartbeat::Contact> {
        Some(self.known.clone()).filter(|known| !known.job.is_empty())
    }

    pub fn redirect(&mut self, controller: Controller, now: Now) {
        (self.controller, self.is_hosted_here) = (controller, false);
        self.lose("it has moved".into(), now);
    }

    fn lose(&mut self, why: String, now: Now) {
        self.lost = Some((self.lost.take().map_or(now.awake, |(at, _)| at), why))
    }
}

impl Node {
    pub(super) fn handle_link(&mut self, event: link::Event) {
        let now = self.clock.now();
        // A connection alone does not count as contact: a controller whose job is over accepts it and hangs
        // up.
        if matches!(event, link::Event::Message(_)) {
            let contact = &mut self.contact;
            (contact.ever, contact.lost, contact.loss_shown) = (true, None, false);
            contact.known.heard_at = monotonic();
        }
        match event {
            link::Event::Dialed => self.reporter.news = true,
            link::Event::Connected { is_local, address } => {
                let address = self.facilities.config.address.clone().unwrap_or(address);
                (self.contact.known.is_local, self.contact.known.address) = (is_local, address);
                self.lease.is_local = is_local;
                self.handle_controller_up();
            }
            link::Event::Refused(at) => self.handle_refusal(at),
            link::Event::Disconnected(why) => self.contact.lose(why, now),
            // Once the agent has joined, another program at the controller's address is no reason to kill
            // ranks.
            link::Event::SecretRefused if self.contact.ever => {}
            link::Event::SecretRefused => self.leave(Farewell::SecretRefused, now),
            link::Event::Message(Message::Order(order)) => self.handle_order(order, now),
            link::Event::Message(Message::Outcome(json)) => {
                self.farewell = Some(Farewell::Outcome(json));
                self.compile_cache.iter().for_each(|cache| cache.finish());
                self.handle_control(Control::Resume);
                self.stop(Signal::TERM, &[], false, now);
            }
            link::Event::Message(Message::Notice(notice)) => {
                self.facilities.output.notice(self.launch.attempt, &notice.text, notice.keep)
            }
            link::Event::Message(Message::Inject(injection)) => self.inject(injection, now),
            link::Event::Message(Message::Preload(imports)) => {
                self.facilities.warm.preload(&imports)
            }
            link::Event::Message(Message::Lease(lease)) => {
                (self.lease.length, self.contact.known.lease) = (lease, lease)
            }
            link::Event::Message(Message::Succession(succession)) => {
                let known = &mut self.contact.known;
                (known.job, known.deputy, known.needs_witness) =
                    (succession.job.into(), succession.deputy, succession.needs_witness);
            }
            link::Event::Message(Message::Forward(signal)) => {
                self.handle_control(Control::Forward(signal))
            }
            link::Event::Message(Message::Renewal(sent_ms)) => {
                self.renew_lease(Duration::from_millis(sent_ms))
            }
        }
    }

    fn handle_order(&mut self, order: Order, now: Now) {
        let latest =
            self.pending.as_ref().map_or(self.generation, |pending| pending.launch.generation);
        match order {
            Order::Launch(launch) if launch.generation > latest => {
                self.pending = Some(Pending { launch, preparing: false })
            }
            Order::Prepare(launch) if launch.generation > latest && !self.has_live_ranks() => {
                self.pending = Some(Pending { launch, preparing: true })
            }
            Order::Wrap(launch) => self.wrap(launch),
            Order::Return if self.facilities.config.nested.is_some() => {
                self.farewell = Some(Farewell::Returned);
                self.compile_cache.iter().for_each(|cache| cache.finish());
            }
            Order::Work(work) => self.work(work, now),
            Order::Direct { generation, number, direction } => {
                self.direct(generation, number, direction, now)
            }
            Order::Probe { generation, id, stacks, workers } if generation == self.generation => {
                self.begin_probe(id, stacks, workers, now)
            }
            Order::Test(test) => self.begin_test(&test, now),
            Order::Stop { generation, signal, hung, check } if generation >= self.generation => {
                // The launch order of the stopped generation may still be pending, or arrive late. It must
                // not run.
                self.pending.take_if(|pending| pending.launch.generation <= generation);
                if generation > self.generation {
                    let idle = !self.has_live_ranks() && matches!(self.activity, Activity::Idle);
                    self.attempt.take_if(|_| idle);
                    (self.generation, self.reporter.news) = (generation, true);
                }
                self.stop(signal, &hung, check, now);
            }
            Order::Dismiss { reason, rejoin } => {
                self.leave(Farewell::Dismissed { reason, rejoin }, now)
            }
            _ => {}
        }
    }

    /// Kills the ranks at once, since others may already be running in their place, and exits.
    pub(super) fn leave(&mut self, farewell: Farewell, now: Now) {
        self.farewell.get_or_insert(farewell);
        self.stop(Signal::KILL, &[], false, now);
        self.handle_control(Control::Resume);
        self.handle_control(Control::Kill);
    }

    fn inject(&mut self, injection: Injection, now: Now) {
        const EVIDENCE: &str = "injected by `remuster inject`";
        self.sample(now);
        let strike = |signal| {
            self.attempt
                .iter()
                .for_each(|attempt| attempt.strike(injection.rank.unwrap_or(0), signal))
        };
        match injection.fault() {
            Fault::Kill => strike(Signal::KILL),
            Fault::Hang => strike(Signal::STOP),
            Fault::NodeLoss => self.leave(
                Farewell::Dismissed { reason: format!("its loss was {EVIDENCE}"), rejoin: false },
                now,
            ),
            Fault::Preempt => self.interrupt(Signal::TERM, false),
            Fault::Sick => {
                self.reporter.news |=
                    self.facilities.hardware.report(Symptom::Sick, None, EVIDENCE.into())
            }
            Fault::Device => {
                let hardware = &mut self.facilities.hardware;
                let in_use =
                    hardware.devices.ids.iter().find(|id| !self.launch.bad_devices.contains(id));
                let device = injection.device.or(in_use.cloned());
                self.reporter.news |= hardware.report(Symptom::Broken, device, EVIDENCE.into());
            }
        }
    }

    pub(super) fn interrupt(&mut self, signal: Signal, aborts: bool) {
        self.handle_control(Control::Resume);
        let now = self.clock.now();
        let (first, aborted) = self.interrupt.unwrap_or((signal, false));
        (self.interrupt, self.idle_since, self.reporter.news) =
            (Some((first, aborted || aborts)), now.awake, true);
        if signal.is_notice() {
            self.noticed_at.get_or_insert(now);
        }
        if !self.may_save(signal) || self.lease.lapsed_at.is_some() {
            self.stop(signal, &[], false, now);
        }
    }

    pub(super) fn handle_control(&mut self, control: Control) {
        let now = self.clock.now();
        match control {
            // If this launcher created the job, the controller exits with it, so the whole job ends.
            Control::Interrupt(signal) => self.interrupt(signal, self.contact.is_hosted_here),
            Control::Leave(signal) => self.interrupt(signal, false),
            Control::Redirect(controller) => {
                self.contact.redirect(controller, now);
                self.lease.is_local = false;
            }
            Control::Kill => {
                if let Activity::Stopping { stopping, .. } = &mut self.activity {
                    stopping.skip_grace(now);
                }
            }
            Control::Forward(signal) => {
                self.sample(now);
                let reached: usize =
                    self.attempt.iter().map(|attempt| attempt.forward(signal)).sum();
                if reached == 0 && self.has_live_ranks() && self.launch.node_rank == 0 {
                    self.notice(&format!(
                        "no rank has a handler for {signal}, so it was not passed on"
                    ));
                }
            }
            Control::Suspend | Control::Resume => {
                self.is_suspended = matches!(control, Control::Suspend);
                self.apply_pause();
            }
            Control::Lapse => {
                self.lapse(now);
                // The launcher's pause must be undone even if the work is over.
                if self.lease.lapsed_at.is_none() && !self.clock.suspended {
                    process::signal_descendants(std::process::id(), Signal::CONT);
                }
            }
        }
    }

    /// Stops or continues the job's processes, as the user and the lease now require.
    pub(super) fn apply_pause(&mut self) {
        let pause = self.is_suspended || self.lease.lapsed_at.is_some();
        if std::mem::replace(&mut self.clock.suspended, pause) != pause {
            self.slots.iter().for_each(|slots| slots.pause(pause));
            let signal = if pause { Signal::STOP } else { Signal::CONT };
            process::signal_descendants(std::process::id(), signal);
        }
    }

    pub(super) fn check_contact(&mut self, now: Now) {
        let config = self.facilities.config.clone();
        // Only a controller can make the ranks save. One that is merely restarting is back within this time.
        let alone = self.contact.lost.as_ref().is_some_and(|(at, _)| now.since(*at) > NOTICE_AFTER);
        if let (Some(at), Some((signal, _))) = (self.noticed_at, self.interrupt)
            && (now.since(at.awake) >= config.grace || (alone && now.since(at.awake) > REDIAL_TIME))
        {
            self.stop(signal, &[], false, now);
        }
        let Some((since, why)) = &self.contact.lost else { return };
        let place = self
            .contact
            .controller
            .remote
            .as_ref()
            .map(|remote| {
                format!(" at {}", remuster_core::model::address::join(&remote.host, remote.port))
            })
            .unwrap_or_default();
        let limit = if self.contact.ever { config.orphan_timeout } else { config.join_timeout };
        // The awake clock stands still while the ranks are paused.
        let paused_for = self.lease.lapsed_at.map_or(Duration::ZERO, |at| monotonic() - at);
        if now.since(*since) + paused_for > limit && self.farewell.is_none() {
            let reason =
                format!("the controller could not be reached{place} for {}: {why}", Span(limit));
            self.farewell = Some(Farewell::Orphaned(reason));
            self.stop(Signal::TERM, &[], false, now);
        } else if now.since(*since) > NOTICE_AFTER
            && !std::mem::replace(&mut self.contact.loss_shown, true)
        {
            self.notice(&format!("waiting for the controller{place}: {why}"));
        }
    }
}

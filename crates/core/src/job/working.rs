//! A job of tasks: its nodes need not start together, and the loss of one stops no other.

use std::time::Duration;

use super::gang::{Member, Seat};
use super::{Context, Effect, Ending, Job, Next, Stage, seating};
use crate::batch::{Backlog, Failure, Pace, Settled, Slots, Work};
use crate::diagnosis::Finding;
use crate::health::{Evidence, State, Subject};
use crate::node::{End, Epoch, NodeId, NodeStage, Order};
use crate::record::{Action, Class, Kind};
use crate::{Signal, Time};

/// The failures of further tasks are only counted, and kept in the log.
const INCIDENTS_MAX: u32 = 1000;
/// A node is held once this many more tasks than it has slots have failed only there.
const DISPROVED_EXTRA: u32 = 2;
const DISPROVED_MAX: u32 = 16;

fn is_held(member: &Member, cx: &Context<'_>) -> bool {
    let health = cx.ledger.get(&Subject::node(member.name()));
    member.held_until > cx.now || health.is_some_and(|health| health.state(cx.now) == State::Held)
}

fn is_usable(member: &Member, cx: &Context<'_>) -> bool {
    member.status.stage != NodeStage::Checking && seating::objection(member, cx).is_none()
}

impl Job {
    /// Makes a new job one of tasks.
    pub fn with_backlog(self, backlog: Backlog) -> Job {
        Job { backlog: Some(Box::new(backlog)), ..self }
    }

    /// Returns whether it has begun.
    pub(super) fn begin_work(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.gang.members.values().any(|member| member.whole && is_usable(member, cx)) {
            return false;
        }
        self.gang.epoch = Epoch(self.gang.epoch.0 + 1);
        self.gang.launches += 1;
        self.gang.departed.clear();
        self.gang.members.values_mut().for_each(|member| (member.seat, member.pace) = (None, None));
        self.gang.formation.world_size = 0;
        self.history.begin_epoch(cx.now, &self.gang);
        (self.stage, self.deadline) = (Stage::Working, None);
        self.effects.push_back(Effect::Save);
        self.deal_to_all(cx);
        true
    }

    pub(super) fn work_order(&self, id: &NodeId, member: &Member) -> Option<Order> {
        let backlog = self.backlog.as_ref()?;
        Some(Order::Work(Work {
            epoch: self.gang.epoch,
            job: self.spec.uid.clone(),
            attempt: self.history.attempts() - 1,
            issued: backlog.issued(),
            tickets: backlog.tickets(id),
            pace: member.pace?,
        }))
    }

    /// Takes in what a node says of its tickets, and gives it more.
    pub(super) fn take_slots(&mut self, cx: &mut Context<'_>, id: &NodeId, slots: Slots) {
        let (Some(backlog), Some(member)) = (&mut self.backlog, self.gang.members.get_mut(id))
        else {
            return;
        };
        (member.wanted, member.unsealed) = (slots.wanted, slots.unsealed);
        let (had_supply, was_failing) = (backlog.has_supply(cx.now), backlog.is_failing());
        let excused = member.unfit.is_some() || member.held_until > cx.now;
        let (name, has_news) = (member.name().to_owned(), !slots.stubs.is_empty());
        let settle = |stub| backlog.settle(cx.now, id, stub, excused);
        let settled: Vec<Settled> = slots.stubs.into_iter().map(settle).collect();
        let concerns_all =
            backlog.is_failing() != was_failing || (backlog.has_supply(cx.now) && !had_supply);
        for one in settled {
            match one {
                Settled::Nothing => {}
                Settled::Succeeded(others) => {
                    others.iter().for_each(|(other, count)| self.disprove(cx, other, *count))
                }
                Settled::Failed { failure, again } => self.note_failure(cx, &name, *failure, again),
            }
        }
        self.effects.extend(has_news.then_some(Effect::Save));
        self.deal(cx, id, has_news);
        if concerns_all {
            self.deal_to_all(cx);
        }
    }

    fn note_failure(&mut self, cx: &Context<'_>, node: &str, failure: Failure, again: bool) {
        let fatal = !again && self.backlog.as_ref().is_some_and(|backlog| backlog.is_failing());
        if self.history.incident_count >= INCIDENTS_MAX && !fatal {
            return;
        }
        let kind = if matches!(failure.end, End::Signal(_)) { Kind::Signal } else { Kind::Exit };
        let class = if failure.temporary { Class::Transient } else { Class::User };
        let finding = Finding {
            task: Some(failure.number),
            detail: Some(failure.detail).filter(|detail| !detail.is_empty()),
            exit_code: Some(failure.end.code()),
            ..Finding::new(kind, class, failure.evidence, Duration::ZERO)
        };
        let action = match (again, fatal) {
            (true, _) => Action::Restart,
            (_, true) => Action::Fail,
            _ => Action::None,
        };
        let headline = self.history.note(cx.now, finding, node.to_owned(), (action, false));
        let plan = if again { "; trying it again" } else { "" };
        self.effects.push_back(Effect::Notice(format!("{headline}{plan}")));
    }

    /// `count` tasks have failed on the node and then succeeded elsewhere, while none succeeded there.
    fn disprove(&mut self, cx: &mut Context<'_>, id: &NodeId, count: u32) {
        let Some(member) = self.gang.members.get_mut(id) else { return };
        let enough = DISPROVED_MAX.min(member.status.profile.ranks + DISPROVED_EXTRA);
        if count < enough || member.held_until > cx.now {
            return;
        }
        let (name, subject) = (member.name().to_owned(), Subject::node(member.name()));
        member.held_until = cx.now + cx.ledger.next_hold(&subject);
        let evidence = format!("{count} tasks in a row failed on {name}, and then ran elsewhere");
        self.accuse(cx, subject, Evidence::Hearsay, &evidence);
        self.backlog.iter_mut().for_each(|backlog| backlog.refund(id));
        let finding = Finding::new(Kind::Node, Class::Node, evidence, Duration::ZERO);
        self.note_with(cx, finding, name, (Action::Restart, false));
        self.deal(cx, id, false);
    }

    /// `member` can run no more tasks. Those that it has come back by their tickets, or by `recall`.
    pub(super) fn note_node_fault(&mut self, cx: &Context<'_>, member: &Member, finding: Finding) {
        match member.seat.is_some() && self.stage == Stage::Working {
            true => self.note_with(cx, finding, member.name().to_owned(), (Action::Restart, false)),
            false => self.effects.push_back(Effect::Notice(finding.evidence)),
        }
    }

    /// The node is no longer among the members. Unless it was `lost`, it has left in good order.
    pub(super) fn recall(&mut self, cx: &mut Context<'_>, member: &Member, lost: bool) {
        let Some(backlog) = &mut self.backlog else { return };
        let profile = &member.status.profile;
        backlog.recall(
            &profile.id(),
            if lost { profile.ranks.saturating_add(member.unsealed) } else { 0 },
        );
        self.gang.departed.clear();
        self.deal_to_all(cx);
    }

    pub(super) fn deal_to_all(&mut self, cx: &mut Context<'_>) {
        if self.stage != Stage::Working {
            return;
        }
        for id in self.gang.members.keys().cloned().collect::<Vec<_>>() {
            self.deal(cx, &id, false);
        }
        // Nodes that are running their probes are given time to pass them.
        let has_node = self.gang.members.values().any(|member| is_usable(member, cx));
        let by = cx.now + self.muster_timeout();
        self.deadline = self.deadline.or(Some(by)).filter(|_| !has_node);
    }

    /// With `anyhow`, the node gets its order even if that is as it was.
    fn deal(&mut self, cx: &Context<'_>, id: &NodeId, anyhow: bool) {
        let members = &self.gang.members;
        let (Some(backlog), Some(member), Stage::Working) =
            (&mut self.backlog, members.get(id), &self.stage)
        else {
            return;
        };
        let is_sound = |other: &Member| is_usable(other, cx) && !is_held(other, cx);
        let is_broken = member.unfit.is_some() || !member.bad_devices.is_empty();
        let pace = match is_usable(member, cx) {
            false if is_broken => Pace::Halt,
            true if backlog.is_failing() => Pace::Drain,
            true if is_sound(member) || !members.values().any(is_sound) => Pace::Go,
            _ => Pace::Drain,
        };
        let has_other = |tried: &[(NodeId, Time)]| {
            let is_new = |id: &NodeId| tried.iter().all(|(other, _)| other != id);
            members.iter().any(|(id, other)| is_new(id) && is_sound(other))
        };
        let wanted =
            if pace == Pace::Go { member.wanted.saturating_add(member.unsealed) } else { 0 };
        let dealt = backlog.deal(cx.now, id, wanted, has_other);
        let Some(member) = self.gang.members.get_mut(id) else { return };
        if pace == Pace::Go {
            self.deadline = None;
        }
        if member.seat.is_none() && backlog.holds(id) > 0 {
            let slots = &mut self.gang.formation.world_size;
            member.seat = Some(Seat { first_rank: *slots, ..Seat::default() });
            *slots += member.status.profile.ranks;
            self.history.resize(*slots);
        }
        if (member.pace.replace(pace) != Some(pace)) | dealt | anyhow {
            self.effects.push_back(Effect::Save);
            self.effects.extend(self.standing_orders(id));
        }
    }

    /// Ends the job if its tasks are through, or goes on to their next level.
    pub(super) fn work(&mut self, cx: &mut Context<'_>) {
        let Some(backlog) = &mut self.backlog else { return };
        let had_fresh = backlog.has_fresh();
        let ending = backlog.advance();
        self.last_call_at = backlog.due_at(cx.now);
        match ending {
            None if backlog.has_fresh() && !had_fresh => self.deal_to_all(cx),
            None => {}
            Some(Ok(())) => {
                self.vouch(cx, false);
                self.stop(cx, Signal::TERM, Vec::new(), Next::End(Ending::Completed));
            }
            Some(Err(reason)) => {
                self.stop(cx, Signal::TERM, Vec::new(), Next::End(Ending::failed(reason)))
            }
        }
    }
}

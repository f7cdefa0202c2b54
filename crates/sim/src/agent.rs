//! An agent and its ranks, reduced to what the controller can see of them.

use std::time::Duration;

use remuster_core::node::{
    End, Epoch, Exit, Launch, NodeFault, NodeStage, NodeStatus, Order, Profile, RankStatus, Symptom,
};
use remuster_core::{Signal, Time};

const PEER_LOST: &str = "Connection closed by peer";

pub struct Agent {
    status: NodeStatus,
    pub launch: Launch,
    started_at: Time,
    stepped_at: Option<(Time, Time)>,
    /// When the stop that is under way will be over.
    stopped_at: Time,
    pub hung: bool,
    pub news: bool,
    /// It has exited, and this says whether its launcher starts another.
    pub exited: Option<bool>,
}

impl Agent {
    pub fn new(profile: Profile, incarnation: u64) -> Agent {
        let status = NodeStatus { profile, incarnation, ..NodeStatus::default() };
        Agent {
            status,
            launch: Launch::default(),
            started_at: Time(0),
            stepped_at: None,
            stopped_at: Time(0),
            hung: false,
            news: true,
            exited: None,
        }
    }

    pub fn profile(&self) -> &Profile {
        &self.status.profile
    }

    pub fn incarnation(&self) -> u64 {
        self.status.incarnation
    }

    /// The epoch of which it has live ranks.
    pub fn live_epoch(&self) -> Option<Epoch> {
        (self.exited.is_none() && self.status.ranks.iter().any(|rank| rank.exit.is_none()))
            .then_some(self.status.epoch)
    }

    /// Whether all its ranks of `epoch` are able to take part in a step.
    pub fn takes_part(&self, epoch: Epoch) -> bool {
        let whole = self.status.stage == NodeStage::Running
            && self.status.ranks.iter().all(|rank| rank.exit.is_none());
        self.exited.is_none() && self.status.epoch == epoch && whole
    }

    pub fn obey(&mut self, now: Time, order: Order, stop_takes: Duration) {
        let idle = self.status.stage == NodeStage::Idle;
        match order {
            Order::Launch(launch)
                if launch.epoch > self.status.epoch && idle && self.status.interrupt.is_none() =>
            {
                let rank = |local| RankStatus {
                    rank: launch.first_rank + local,
                    pid: Some(launch.epoch.0),
                    ..RankStatus::default()
                };
                self.status.ranks = (0..self.status.profile.ranks).map(rank).collect();
                (self.status.epoch, self.status.stage, self.status.job) =
                    (launch.epoch, NodeStage::Running, launch.job.clone());
                (self.launch, self.started_at, self.stepped_at, self.hung) =
                    (launch, now, None, false);
            }
            Order::Probe { epoch, id, .. } if epoch == self.status.epoch => self.status.probe = id,
            Order::Stop { epoch, .. } if epoch > self.status.epoch && idle => {
                (self.status.epoch, self.status.ranks) = (epoch, Vec::new())
            }
            Order::Stop { epoch, .. } if epoch >= self.status.epoch => self.stop(now + stop_takes),
            Order::Dismiss { rejoin, .. } => self.exited = Some(rejoin),
            Order::Finish => self.exited = Some(false),
            _ => return,
        }
        self.news = true;
    }

    fn stop(&mut self, over_at: Time) {
        if self.status.stage == NodeStage::Running {
            (self.status.stage, self.stopped_at) = (NodeStage::Stopping, over_at);
        }
    }

    pub fn leave(&mut self, over_at: Time) {
        (self.status.interrupt, self.news) = (Some(Signal::TERM), true);
        self.stop(over_at);
    }

    pub fn break_down(&mut self, symptom: Symptom, device: Option<String>) {
        let number = self.status.faults.len() as u64 + 1;
        self.status.faults.push(NodeFault {
            number,
            symptom,
            device,
            evidence: "simulated".into(),
        });
        self.news = true;
    }

    pub fn has_stepped(&self) -> bool {
        self.stepped_at.is_some()
    }

    pub fn step(&mut self, now: Time) {
        self.news |= self.stepped_at.is_none();
        self.stepped_at = Some((self.stepped_at.map_or(now, |(first, _)| first), now));
        self.status.ranks.iter_mut().for_each(|rank| rank.progress.steps += 1);
    }

    /// Ends the first `count` live ranks. Returns whether there was one.
    pub fn end_ranks(&mut self, now: Time, count: usize, end: End, stderr: &str) -> bool {
        let asked = self.status.stage != NodeStage::Running;
        let live = self.status.ranks.iter_mut().filter(|rank| rank.exit.is_none()).take(count);
        // `ago` holds the time of the exit until a status is made.
        let ended = live
            .map(|rank| {
                (rank.exit, rank.stderr) =
                    (Some(Exit { end, ago: now - Time(0), asked, oom: None }), stderr.into())
            })
            .count();
        self.news |= ended > 0;
        ended > 0
    }

    pub fn lose_peer(&mut self, now: Time) {
        if self.status.stage == NodeStage::Running && !self.hung {
            self.end_ranks(now, usize::MAX, End::Code(1), PEER_LOST);
        }
    }

    pub fn tick(&mut self, now: Time) {
        if self.status.stage == NodeStage::Stopping && self.stopped_at <= now {
            self.end_ranks(now, usize::MAX, End::Signal(Signal::TERM), "");
            (self.status.stage, self.news) = (NodeStage::Idle, true);
        }
    }

    pub fn status(&mut self, now: Time) -> NodeStatus {
        (self.status.sequence, self.news) = (self.status.sequence + 1, false);
        let mut status = NodeStatus { age: now - self.started_at, ..self.status.clone() };
        for rank in &mut status.ranks {
            rank.progress.first_beat_ago = self.stepped_at.map(|(first, _)| now - first);
            rank.progress.beat_ago = self.stepped_at.map(|(_, last)| now - last);
            rank.progress.work_ago = rank.progress.beat_ago.unwrap_or(status.age);
            rank.frozen_for =
                self.hung.then_some(rank.progress.work_ago).filter(|_| rank.exit.is_none());
            rank.exit.iter_mut().for_each(|exit| exit.ago = now - (Time(0) + exit.ago));
        }
        status
    }
}

//! Builders that keep test tables short.

use std::time::Duration;

use crate::Signal;
use crate::model::inspection::{Call, Group, Habit};
use crate::model::node::{End, Exit, RankStatus};

pub const PEER_LOST: &str = "RuntimeError: [gloo] Connection closed by peer [127.0.0.1]:4242";
pub const IN_COLLECTIVE: &str = "/venv/torch/distributed/distributed_c10d.py";

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn rank(rank: u32) -> RankStatus {
    RankStatus { rank, pid: Some(100 + rank), ..RankStatus::default() }
}

impl RankStatus {
    pub fn ended(mut self, end: End, ago_ms: u64) -> RankStatus {
        self.exit = Some(Exit { end, ago: Duration::from_millis(ago_ms), asked: false, oom: None });
        self
    }

    pub fn killed(self, ago_ms: u64) -> RankStatus {
        self.ended(End::Signal(Signal::KILL), ago_ms)
    }

    pub fn exited(self, code: i32, ago_ms: u64) -> RankStatus {
        self.ended(End::Code(code), ago_ms)
    }

    pub fn wrote(mut self, stderr: &str) -> RankStatus {
        self.stderr += stderr;
        self
    }

    pub fn raised(mut self, message: &str, ago_ms: u64) -> RankStatus {
        self.traceback_ago = Some(Duration::from_millis(ago_ms));
        self.wrote(&format!(
            "Traceback (most recent call last):\n  File \"t.py\", line 1, in <module>\n{message}\n"
        ))
    }

    pub fn at(mut self, file: &str) -> RankStatus {
        self.stack = format!("Stack (most recent call first):\n  File \"{file}\", line 7 in f\n");
        self
    }

    /// Makes the rank's last step and last work `ago_s` seconds old.
    pub fn stepped(mut self, steps: u64, ago_s: u64) -> RankStatus {
        let ago = secs(ago_s);
        self.progress.steps = steps;
        (self.progress.first_beat_ago, self.progress.beat_ago) = (Some(ago + secs(1)), Some(ago));
        (self.progress.work_ago, self.progress.uses_torch) = (ago, true);
        self
    }

    pub fn printed(mut self, ago_s: u64) -> RankStatus {
        self.progress.output_ago = Some(secs(ago_s));
        self
    }

    pub fn worked(mut self, ago_s: u64) -> RankStatus {
        self.progress.work_ago = secs(ago_s);
        self
    }

    pub fn frozen(mut self, for_s: u64) -> RankStatus {
        self.frozen_for = Some(secs(for_s));
        self
    }

    /// Makes the rank spin in `loss.item()`, as under NCCL, and has it do so for `for_s` seconds.
    pub fn spinning(mut self, for_s: u64) -> RankStatus {
        let inspection = self.inspection.get_or_insert_default();
        (inspection.is_still, inspection.is_running, inspection.is_synchronizing) =
            (true, true, true);
        (self.progress.work_ago, self.progress.awaits_peers_for) = (secs(0), Some(secs(for_s)));
        self.at("train.py")
    }

    /// Adds a pending call in the group of `members`, whose first collective has completed. `call` is an
    /// operation, and then a collective's size or the peer of a send or a receive.
    pub fn calling(mut self, members: &[u32], call: (&str, u32), habit: Habit) -> RankStatus {
        let groups = &mut self.inspection.get_or_insert_default().groups;
        let (order, name) =
            (groups.iter().map(|own| own.calls.len() as u64).sum(), format!("{members:?}"));
        let at = groups.iter().position(|own| own.name == name).unwrap_or_else(|| {
            let members = members.iter().map(|&rank| [rank, 1, 1]).collect();
            groups.push(Group { name, members, issued: 1, calls: Vec::new() });
            groups.len() - 1
        });
        let (group, (operation, detail)) = (&mut groups[at], call);
        let peer = ["send", "recv"].contains(&operation).then_some(detail);
        group.issued += u64::from(peer.is_none());
        group.calls.push(Call {
            order,
            number: peer.is_none().then_some(group.issued),
            peer,
            operation: operation.into(),
            size: format!("{detail} float"),
            bytes: 4 * u64::from(detail),
            line: format!("/work/train.py:{}", 10 + detail),
            habit,
            is_pending: true,
        });
        self
    }

    pub fn with(mut self, change: impl FnOnce(&mut RankStatus)) -> RankStatus {
        change(&mut self);
        self
    }
}

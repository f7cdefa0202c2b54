//! Builders that keep test tables short.

use std::time::Duration;

use crate::Signal;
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

    pub fn with(mut self, change: impl FnOnce(&mut RankStatus)) -> RankStatus {
        change(&mut self);
        self
    }
}

//! Ends every process of an attempt: asks first, kills after the grace period, and bounds the wait.

use std::collections::BTreeSet;
use std::time::Duration;

use remuster_core::Signal;

use crate::clock::Now;
use crate::config::Config;
use crate::process;

/// A rank that has hung has shown that it does not respond, and its peers cannot save their work
/// while they are blocked on it.
const HUNG_GRACE: Duration = Duration::from_millis(250);
/// The name that PyTorch gives a DataLoader's workers. If one dies, its rank raises an error
/// wherever it is, even in the middle of saving; so they are spared until their rank has gone.
const LOADER_WORKER: &str = "pt_data_worker";

#[derive(Clone, Copy)]
pub struct Patience {
    pub grace: Duration,
    pub kill_timeout: Duration,
}

impl Config {
    pub(crate) fn patience(&self) -> Patience {
        Patience { grace: self.grace, kill_timeout: self.kill_timeout }
    }
}

pub struct Stopping {
    signal: Signal,
    signalled: BTreeSet<u32>,
    /// The sessions of the hung ranks.
    hung: Vec<u32>,
    began_at: Duration,
    kill_at: Duration,
    kill_timeout: Duration,
}

pub enum Remaining {
    Some,
    None,
    /// These outlived SIGKILL.
    Unreaped(Vec<u32>),
}

impl Stopping {
    pub fn new(signal: Signal, hung: Vec<u32>, patience: Patience, now: Now) -> Stopping {
        let Patience { grace, kill_timeout } = patience;
        let (began_at, kill_at) = (now.awake, now.awake + grace);
        Stopping { signal, signalled: BTreeSet::new(), hung, began_at, kill_at, kill_timeout }
    }

    pub fn hurry(&mut self, hung: Vec<u32>) {
        self.hung.extend(hung);
    }

    pub fn skip_grace(&mut self, now: Now) {
        self.kill_at = self.kill_at.min(now.awake);
    }

    /// `roots` are the agent's children that belong to the attempt: ranks, and orphans of theirs.
    pub fn advance(&mut self, roots: Vec<u32>, now: Now) -> Remaining {
        if roots.is_empty() {
            // A halt may doom more ranks later, and each gets its whole time.
            self.kill_at += now.since(self.began_at);
            self.began_at = now.awake;
            return Remaining::None;
        }
        if now.awake >= self.kill_at {
            let left = process::trees(roots);
            if now.since(self.kill_at) > self.kill_timeout {
                return Remaining::Unreaped(left);
            }
            left.into_iter().for_each(|pid| process::signal(pid, Signal::KILL));
            return Remaining::Some;
        }
        for root in roots {
            // What a rank starts while it handles the signal is left alone until it is orphaned.
            let asking = !self.signalled.contains(&root);
            for pid in process::trees(vec![root]) {
                let Some(stat) = process::stat(pid) else { continue };
                let overdue =
                    self.hung.contains(&stat.session) && now.since(self.began_at) >= HUNG_GRACE;
                if stat.state == 'T' || overdue {
                    process::signal(pid, Signal::KILL);
                } else if asking
                    && (pid == root || stat.name != LOADER_WORKER)
                    && self.signalled.insert(pid)
                {
                    process::signal(pid, self.signal);
                }
            }
        }
        Remaining::Some
    }
}

//! What a queue, or a user or group within one, uses and may use.

use std::collections::BTreeSet;

use remuster_core::model::resources::Resources;

use crate::amounts::Amounts;
use crate::application::AppKey;
use crate::queues::QueueId;

pub type AccountId = usize;

/// Whose use an account counts. Accounts are reserved in this order, and within one kind from the
/// leaf up, so that two gangs never wait for each other.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    User(String),
    Group(String),
    #[default]
    Queue,
}

#[derive(Debug, Default)]
pub struct Account {
    pub queue: QueueId,
    pub subject: Subject,
    pub max: Resources,
    pub applications_max: Option<u64>,
    pub used: Amounts,
    /// The part of `used` that has been preempted and not yet released.
    pub leaving: Amounts,
    pub pending: Amounts,
    /// The applications that hold allocations.
    pub running: BTreeSet<AppKey>,
    /// How many applications ask for capacity and hold none.
    pub waiting: usize,
    pub members: usize,
    /// The applications that have reserved quota in this account.
    pub holders: Vec<AppKey>,
}

impl Account {
    pub fn is_capped(&self) -> bool {
        !self.max.is_empty() || self.applications_max.is_some()
    }

    /// Returns a resource whose max would be exceeded by `need` on top of `used`, and that max.
    pub fn excess(&self, used: &Amounts, need: &Amounts) -> Option<(&str, i128)> {
        self.max.iter().map(|(name, max)| (name, i128::from(max))).find(|&(name, max)| {
            let need = need.get(name);
            need > 0 && used.get(name) + need > max
        })
    }

    /// Whether no further application can start, given that `promised` others are about to.
    pub fn is_full(&self, promised: usize) -> bool {
        self.applications_max.is_some_and(|max| (self.running.len() + promised) as u64 >= max)
    }
}

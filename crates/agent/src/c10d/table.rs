//! The store's keys and queues, and who is waiting for them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;

pub type Bytes = Vec<u8>;

#[derive(Default)]
pub struct Table(Mutex<Contents>);

impl Table {
    pub fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub struct Contents {
    values: HashMap<Bytes, Bytes>,
    queues: HashMap<Bytes, VecDeque<Bytes>>,
    waiters: HashMap<Bytes, Waiters>,
}

/// The clients that wait for a key, by the count that it must reach if they are at a barrier. An arrival there
/// then costs the same however many wait.
type Waiters = BTreeMap<Option<i64>, VecDeque<oneshot::Sender<()>>>;

impl Contents {
    pub fn get(&self, key: &[u8]) -> Option<&Bytes> {
        self.values.get(key)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &Bytes> {
        self.values.keys()
    }

    pub fn has(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    pub fn set(&mut self, key: Bytes, value: Bytes) {
        self.values.insert(key.clone(), value);
        self.wake(&key, usize::MAX);
    }

    pub fn append(&mut self, key: Bytes, more: Bytes) {
        self.values.entry(key.clone()).or_default().extend(more);
        self.wake(&key, usize::MAX);
    }

    /// Returns the key's value afterwards; for a key that stays missing, `expected`.
    pub fn compare_set(&mut self, key: Bytes, expected: Bytes, desired: Bytes) -> Bytes {
        match self.get(&key) {
            Some(current) if *current != expected => current.clone(),
            None if !expected.is_empty() => expected,
            _ => {
                self.set(key, desired.clone());
                desired
            }
        }
    }

    /// Returns the new sum, or `None` if the key holds something other than a number.
    pub fn add(&mut self, key: Bytes, amount: i64) -> Option<i64> {
        let sum = self.count(&key)?.wrapping_add(amount);
        self.set(key, sum.to_string().into_bytes());
        Some(sum)
    }

    fn count(&self, key: &[u8]) -> Option<i64> {
        self.get(key).map_or(Some(0), |value| str::from_utf8(value).ok()?.trim().parse().ok())
    }

    pub fn delete(&mut self, key: &[u8]) -> bool {
        self.values.remove(key).is_some()
    }

    pub fn push(&mut self, key: Bytes, item: Bytes) {
        self.queues.entry(key.clone()).or_default().push_back(item);
        // A client pops as soon as it is woken, and fails if another got there first.
        self.wake(&key, 1);
    }

    pub fn pop(&mut self, key: &[u8]) -> Option<Bytes> {
        let item = self.queues.get_mut(key)?.pop_front();
        if self.queue_length(key) == 0 {
            self.queues.remove(key);
        }
        item
    }

    pub fn queue_length(&self, key: &[u8]) -> usize {
        self.queues.get(key).map_or(0, VecDeque::len)
    }

    /// Returns what to wait on, unless `key` exists and has reached `count`.
    pub fn watch(&mut self, key: &[u8], count: Option<i64>) -> Option<oneshot::Receiver<()>> {
        if self.has(key) && count <= self.count(key) {
            return None;
        }
        let (wake, woken) = oneshot::channel();
        self.waiters.entry(key.to_vec()).or_default().entry(count).or_default().push_back(wake);
        Some(woken)
    }

    #[cfg(test)]
    pub fn waiting(&self) -> usize {
        self.waiters.len()
    }

    /// Forgets the waiters that have given up on `key`.
    pub fn prune(&mut self, key: &[u8]) {
        if let Some(waiters) = self.waiters.get_mut(key) {
            waiters.values_mut().for_each(|alike| alike.retain(|wake| !wake.is_closed()));
            waiters.retain(|_, alike| !alike.is_empty());
        }
        self.wake(key, 0);
    }

    fn wake(&mut self, key: &[u8], mut most: usize) {
        let count = self.count(key);
        let Some(waiters) = self.waiters.get_mut(key) else { return };
        while let Some(mut due) =
            waiters.first_entry().filter(|due| most > 0 && *due.key() <= count)
        {
            most -= due.get_mut().pop_front().map_or(0, |wake| wake.send(()).is_ok().into());
            if due.get().is_empty() {
                due.remove();
            }
        }
        if waiters.is_empty() {
            self.waiters.remove(key);
        }
    }
}

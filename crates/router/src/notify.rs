//! Wakes tasks of one thread. Every request waits on one of these, so it takes no lock.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::{Poll, Waker};

#[derive(Default)]
pub struct Notify(RefCell<Listeners>);

#[derive(Default)]
struct Listeners {
    wakers: Vec<Option<Waker>>,
    vacant: Vec<usize>,
}

struct Registration<'a>(&'a Notify, usize);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let mut listeners = self.0.0.borrow_mut();
        listeners.wakers[self.1] = None;
        listeners.vacant.push(self.1);
    }
}

impl Notify {
    pub fn ring(&self) {
        self.0.borrow().wakers.iter().flatten().for_each(Waker::wake_by_ref);
    }

    /// Waits until `condition` holds. Whatever makes it true must call `ring`. The future must stay in one
    /// task.
    pub async fn until(&self, condition: impl Fn() -> bool) {
        let mut registration = None;
        poll_fn(|cx| {
            if condition() {
                return Poll::Ready(());
            }
            registration.get_or_insert_with(|| {
                let Listeners { wakers, vacant } = &mut *self.0.borrow_mut();
                let position = vacant.pop().unwrap_or(wakers.len());
                wakers.resize(wakers.len().max(position + 1), None);
                wakers[position] = Some(cx.waker().clone());
                Registration(self, position)
            });
            Poll::Pending
        })
        .await
    }
}

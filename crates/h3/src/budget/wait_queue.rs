//! A queue of tasks that wait for a condition.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::Notify;

/// A [`Notify`] that costs one load to signal while no task waits, as is usual.
///
/// A waiter counts itself before it tests its condition, and a waker changes the condition before
/// it reads the count. If both use `SeqCst`, one of them sees the other, and no wake-up is lost.
#[derive(Default)]
pub(super) struct WaitQueue {
    waiters: AtomicUsize,
    notify: Notify,
}

impl WaitQueue {
    /// Waits until `condition` holds, and then wakes the next waiter, for which it may hold too.
    pub(super) async fn wait_until(&self, condition: impl Fn() -> bool) {
        let waiter = Counted::add(&self.waiters, 1);
        loop {
            let notified = self.notify.notified();
            if condition() {
                break;
            }
            notified.await;
        }
        drop(waiter);
        self.wake_one();
    }

    /// Wakes the task that has waited longest.
    pub(super) fn wake_one(&self) {
        if self.waiters.load(SeqCst) > 0 {
            self.notify.notify_one();
        }
    }

    pub(super) fn wake_all(&self) {
        if self.waiters.load(SeqCst) > 0 {
            self.notify.notify_waiters();
        }
    }
}

/// Adds to a counter until it is dropped, so that a cancelled future leaves the counter right.
pub(super) struct Counted<'a> {
    counter: &'a AtomicUsize,
    amount: usize,
    /// The counter's value before the addition.
    pub(super) earlier: usize,
}

impl<'a> Counted<'a> {
    pub(super) fn add(counter: &'a AtomicUsize, amount: usize) -> Self {
        Self { counter, amount, earlier: counter.fetch_add(amount, SeqCst) }
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.counter.fetch_sub(self.amount, SeqCst);
    }
}

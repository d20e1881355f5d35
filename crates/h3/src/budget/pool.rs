//! One resource: how much of it is in use, and which tasks wait for it.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::{
    Ceiling,
    wait_queue::{Counted, WaitQueue},
};

/// The lowest ceiling, in eighths, under which a task may wait.
const LOWEST_CEILING: usize = Ceiling::UNPROVEN.memory;

pub(crate) struct Pool {
    pub(crate) limit: usize,
    used: AtomicUsize,
    /// The tasks in all of the queues. Nearly always there is none, and no queue need be looked at.
    waiters: AtomicUsize,
    /// A queue for each ceiling from [`LOWEST_CEILING`] up. A single queue would put a modest
    /// connection behind every greedy one.
    queues: [WaitQueue; 8 - LOWEST_CEILING + 1],
}

impl Pool {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            used: AtomicUsize::new(0),
            waiters: AtomicUsize::new(0),
            queues: Default::default(),
        }
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// That many eighths of the limit.
    pub(super) fn level(&self, eighths: usize) -> usize {
        self.limit / 8 * eighths
    }

    pub(super) fn is_above(&self, eighths: usize) -> bool {
        self.used() > self.level(eighths)
    }

    /// Takes `amount`, unless that would leave the pool more than `eighths` full.
    pub(super) fn try_take(&self, amount: usize, eighths: usize) -> bool {
        let take = |used: usize| (used + amount <= self.level(eighths)).then_some(used + amount);
        amount == 0 || self.used.fetch_update(SeqCst, SeqCst, take).is_ok()
    }

    /// Waits until [`try_take`](Self::try_take) would succeed.
    pub(super) async fn room_for(&self, amount: usize, eighths: usize) {
        let has_room = || self.used() + amount <= self.level(eighths);
        if amount > 0 {
            let _waiter = Counted::add(&self.waiters, 1);
            self.queues[eighths - LOWEST_CEILING].wait_until(has_room).await;
        }
    }

    pub(super) fn give_back(&self, amount: usize) {
        if amount == 0 {
            return;
        }
        let used = self.used.fetch_sub(amount, SeqCst) - amount;
        if self.waiters.load(SeqCst) == 0 {
            return;
        }
        // Thousands of responses may wait, so only the first of each queue is woken. That task
        // wakes the next if it finds room. The highest ceiling goes first.
        for (index, queue) in self.queues.iter().enumerate().rev() {
            if used >= self.level(LOWEST_CEILING + index) {
                break;
            }
            queue.wake_one();
        }
    }
}

//! Counting each worker's IDs, so that no nonce is used twice.

use std::sync::atomic::{AtomicU64, Ordering};

/// How many IDs each worker has asked for. All endpoints of a worker share its count.
pub(crate) struct Counters {
    counts: [AtomicU64; 256],
}

impl Counters {
    pub(crate) fn new() -> Self {
        Self { counts: [const { AtomicU64::new(0) }; 256] }
    }

    /// Takes `count` numbers, and returns the first.
    pub(crate) fn take(&self, worker: u8, count: u64) -> u64 {
        self.counts[usize::from(worker)].fetch_add(count, Ordering::AcqRel)
    }

    pub(crate) fn highest(&self) -> u64 {
        (0..=u8::MAX).map(|worker| self.taken(worker)).max().unwrap_or(0)
    }

    /// Skips every worker's numbers below `count`.
    pub(crate) fn raise(&self, count: u64) {
        for own in &self.counts {
            own.fetch_max(count, Ordering::AcqRel);
        }
    }

    pub(crate) fn taken(&self, worker: u8) -> u64 {
        self.counts[usize::from(worker)].load(Ordering::Acquire)
    }
}

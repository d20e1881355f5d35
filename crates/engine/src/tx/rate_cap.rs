//! The cap on an interface's sending rate, shared by all workers.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::time::{MILLISECOND, Nanos, SECOND};

/// Unused time that may be made up for, so that a late timer does not lower the rate.
const MAX_CREDIT_TIME: Nanos = 4 * MILLISECOND;
/// One part in this many is kept for the kernel path, which a busy ring would otherwise starve.
const KERNEL_SHARE: u64 = 8;

/// Spreads packets out in time. All shards of an interface share one.
#[derive(Debug)]
pub struct RateCap {
    bits_per_second: u64,
    /// The time at which all that has been sent would have left, at the capped rate.
    paid_until: AtomicU64,
    /// The same for the kernel path's reserved part of the rate.
    kernel_paid_until: AtomicU64,
}

impl RateCap {
    /// The rate counts the bytes of IP packets.
    pub fn new(bits_per_second: u64) -> Self {
        Self {
            bits_per_second,
            paid_until: AtomicU64::new(0),
            kernel_paid_until: AtomicU64::new(0),
        }
    }

    /// When the next packet may leave.
    pub(crate) fn ready_at(&self) -> Nanos {
        self.paid_until.load(Relaxed)
    }

    /// When the next packet may leave through the kernel.
    pub(crate) fn kernel_ready_at(&self) -> Nanos {
        self.ready_at().min(self.kernel_paid_until.load(Relaxed))
    }

    /// About how many full packets the unused time would pay for.
    pub(crate) fn spare_packets(&self, now: Nanos) -> usize {
        (now.saturating_sub(self.ready_at()).min(MAX_CREDIT_TIME) / self.cost(1500)) as usize
    }

    pub(crate) fn charge(&self, bytes: usize, now: Nanos) {
        advance(&self.paid_until, self.cost(bytes), now);
    }

    pub(crate) fn charge_kernel(&self, bytes: usize, now: Nanos) {
        // The reserve is drawn on only while the rate is used up.
        if self.ready_at() > now {
            advance(&self.kernel_paid_until, KERNEL_SHARE * self.cost(bytes), now);
        }
        self.charge(bytes, now);
    }

    fn cost(&self, bytes: usize) -> Nanos {
        (bytes as u64 * 8 * SECOND).div_ceil(self.bits_per_second)
    }
}

fn advance(paid_until: &AtomicU64, cost: Nanos, now: Nanos) {
    let charged = |paid: u64| Some(paid.max(now.saturating_sub(MAX_CREDIT_TIME)) + cost);
    _ = paid_until.fetch_update(Relaxed, Relaxed, charged);
}

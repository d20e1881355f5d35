//! Counters. Every packet that is dropped has one that names the reason.

use std::{
    iter::Sum,
    sync::atomic::{AtomicU64, Ordering},
};

use qxdp_wire::ParseError;

/// One shard's counters, on cache lines of their own. Any thread may read them at any time.
#[derive(Debug, Default)]
#[repr(align(128))]
#[allow(missing_docs, reason = "`qxdp_udp::Stats` has the same fields, and explains them")]
pub struct Counters {
    pub rx_xdp_packets: Counter,
    pub rx_xdp_bytes: Counter,
    pub rx_kernel_packets: Counter,
    pub rx_kernel_bytes: Counter,
    pub tx_xdp_packets: Counter,
    pub tx_xdp_bytes: Counter,
    pub tx_kernel_packets: Counter,
    pub tx_kernel_bytes: Counter,
    pub rx_dropped_malformed: Counter,
    pub rx_dropped_checksum: Counter,
    pub rx_dropped_no_socket: Counter,
    pub rx_dropped_inbox_full: Counter,
    pub rx_dropped_companion: Counter,
    pub rx_dropped_denied: Counter,
    pub rx_dropped_source_rate: Counter,
    pub rx_allowed: Counter,
    pub rx_handed_over: Counter,
    pub rx_wakeups: Counter,
    pub rx_system_calls: Counter,
    pub tx_dropped_device: Counter,
    pub tx_dropped_no_route: Counter,
    pub tx_dropped_too_large: Counter,
    pub tx_dropped_other: Counter,
    pub tx_dropped_blocked: Counter,
    pub tx_blocked: Counter,
    pub tx_stalls: Counter,
    pub tx_system_calls: Counter,
    pub path_lookups: Counter,
    pub path_lookups_deferred: Counter,
}

impl Counters {
    /// Counts a packet that is dropped because it cannot be parsed.
    pub fn count_unreadable(&self, error: ParseError) {
        match error {
            ParseError::Checksum => self.rx_dropped_checksum.add(1),
            _ => self.rx_dropped_malformed.add(1),
        }
    }
}

/// A count that only grows.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds to the count. Adding nothing costs nothing.
    #[inline]
    pub fn add(&self, count: usize) {
        if count != 0 {
            self.0.fetch_add(count as u64, Ordering::Relaxed);
        }
    }

    /// The count so far.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Where the frames of some rings are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameCount {
    /// All of them.
    pub total: usize,
    /// Queued, or with the device for sending.
    pub sending: usize,
    /// Not accounted for, which is a bug.
    pub lost: usize,
}

impl Sum for FrameCount {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |all, one| Self {
            total: all.total + one.total,
            sending: all.sending + one.sending,
            lost: all.lost + one.lost,
        })
    }
}

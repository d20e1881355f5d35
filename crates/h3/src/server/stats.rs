//! What a server counts. Each response is reported to its access log.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

/// The counters of a [`Server`](crate::Server), since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The connections of all endpoints.
    pub quic: ConnectionStats,
    /// The connections of all listeners, with TLS or without.
    pub tcp: ConnectionStats,
    /// The bytes that responses hold now.
    pub response_memory: usize,
    /// The descriptors that responses and TCP connections hold now.
    pub descriptors: usize,
    /// The most descriptors that responses and TCP connections may hold.
    pub descriptor_limit: usize,
    /// Stalled connections that were closed to make room for others.
    pub evictions: u64,
}

/// The connections of one transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionStats {
    /// Connections that are open now, or in their handshake.
    pub open: usize,
    /// TLS handshakes that succeeded.
    pub handshakes_completed: u64,
    /// TLS handshakes that failed or took too long.
    pub handshakes_failed: u64,
    /// Clients that were asked to prove their address.
    pub retries: u64,
    /// Connections that were refused for being over the limit.
    pub refused: u64,
}

#[derive(Default)]
pub(super) struct Counters {
    pub(super) open: Gauge,
    completed: AtomicU64,
    failed: AtomicU64,
    pub(super) retries: AtomicU64,
    pub(super) refused: AtomicU64,
}

impl Counters {
    pub(super) fn count_handshake(&self, completed: bool) {
        let counter = if completed { &self.completed } else { &self.failed };
        counter.fetch_add(1, Relaxed);
    }

    pub(super) fn read(&self) -> ConnectionStats {
        ConnectionStats {
            open: self.open.get(),
            handshakes_completed: self.completed.load(Relaxed),
            handshakes_failed: self.failed.load(Relaxed),
            retries: self.retries.load(Relaxed),
            refused: self.refused.load(Relaxed),
        }
    }
}

/// Counts the [`GaugeGuard`]s that exist.
#[derive(Default)]
pub(super) struct Gauge(Arc<AtomicUsize>);

impl Gauge {
    pub(super) fn enter(&self) -> GaugeGuard {
        self.0.fetch_add(1, Relaxed);
        GaugeGuard(self.0.clone())
    }

    pub(super) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

pub(super) struct GaugeGuard(Arc<AtomicUsize>);

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

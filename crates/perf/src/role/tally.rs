//! The counts that a client's connections share.

use std::{
    fmt::Display,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use hdrhistogram::Histogram;

/// What the connections have done so far.
pub(super) struct Tally {
    pub(super) bytes: Vec<AtomicU64>,
    pub(super) failed: AtomicU64,
    pub(super) nanoseconds: Mutex<Histogram<u64>>,
    pub(super) connections: Mutex<Vec<quinn::Connection>>,
}

impl Tally {
    /// Prints the reason for the first failure only.
    pub(super) fn count_failure(&self, error: &dyn Display) {
        if self.failed.fetch_add(1, Relaxed) == 0 {
            eprintln!("a connection failed: {error:#}");
        }
    }

    pub(super) fn watch(&self, connection: &quinn::Connection) {
        self.connections.lock().expect("never poisoned").push(connection.clone());
    }

    pub(super) fn packets(&self) -> u64 {
        let connections = self.connections.lock().expect("never poisoned");
        connections
            .iter()
            .map(quinn::Connection::stats)
            .map(|stats| stats.udp_rx.datagrams + stats.udp_tx.datagrams)
            .sum()
    }
}

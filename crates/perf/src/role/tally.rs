//! The counts that a client's connections share.

use std::sync::{Mutex, atomic::AtomicU64};

use hdrhistogram::Histogram;

/// What the connections have done so far.
pub(super) struct Tally {
    pub(super) bytes: Vec<AtomicU64>,
    pub(super) nanoseconds: Mutex<Histogram<u64>>,
    pub(super) connections: Mutex<Vec<quinn::Connection>>,
}

impl Tally {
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

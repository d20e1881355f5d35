//! The counts that a client's connections share.

use std::{
    fmt::Display,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use hdrhistogram::Histogram;

/// What the connections have done so far.
pub(super) struct Tally {
    pub(super) bytes: Vec<AtomicU64>,
    pub(super) failed: AtomicU64,
    pub(super) nanoseconds: Mutex<Histogram<u64>>,
    /// Each gives the packets of one connection.
    pub(super) connections: Mutex<Vec<Box<dyn Fn() -> u64 + Send>>>,
}

impl Tally {
    /// Prints the reason for the first failure only.
    pub(super) fn count_failure(&self, error: &dyn Display) {
        if self.failed.fetch_add(1, Relaxed) == 0 {
            eprintln!("a connection failed: {error:#}");
        }
    }

    pub(super) fn time(&self, started: Instant) {
        let nanoseconds = started.elapsed().as_nanos() as u64;
        self.nanoseconds.lock().expect("never poisoned").saturating_record(nanoseconds);
    }

    pub(super) fn watch(&self, connection: &quinn::Connection) {
        let connection = connection.clone();
        self.watch_with(move || {
            let stats = connection.stats();
            stats.udp_rx.datagrams + stats.udp_tx.datagrams
        });
    }

    pub(super) fn watch_with(&self, packets: impl Fn() -> u64 + Send + 'static) {
        self.connections.lock().expect("never poisoned").push(Box::new(packets));
    }

    pub(super) fn packets(&self) -> u64 {
        self.connections.lock().expect("never poisoned").iter().map(|packets| packets()).sum()
    }
}

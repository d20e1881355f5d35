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

use super::{
    outcome::{Latency, Outcome},
    usage::Usage,
};

/// Gives the packets that one connection has sent and received so far.
type PacketCount = Box<dyn Fn() -> u64 + Send>;

/// What the connections have done so far.
pub(super) struct Tally {
    /// The body bytes of each connection.
    bytes: Vec<AtomicU64>,
    failed: AtomicU64,
    nanoseconds: Mutex<Histogram<u64>>,
    packet_counts: Mutex<Vec<PacketCount>>,
}

impl Tally {
    pub(super) fn new(connections: usize) -> Self {
        Self {
            bytes: (0..connections).map(|_| AtomicU64::new(0)).collect(),
            failed: AtomicU64::new(0),
            nanoseconds: Mutex::new(Latency::histogram()),
            packet_counts: Mutex::default(),
        }
    }

    pub(super) fn connections(&self) -> usize {
        self.bytes.len()
    }

    /// The probe's index is past the last connection, so its bytes are not counted.
    pub(super) fn count_bytes(&self, connection: usize, len: usize) {
        if let Some(bytes) = self.bytes.get(connection) {
            bytes.fetch_add(len as u64, Relaxed);
        }
    }

    /// Counts a request that has just ended.
    pub(super) fn count_request(&self, started: Instant) {
        let nanoseconds = started.elapsed().as_nanos() as u64;
        self.nanoseconds.lock().expect("never poisoned").saturating_record(nanoseconds);
    }

    /// Prints the reason for the first failure only.
    pub(super) fn count_failure(&self, error: &dyn Display) {
        if self.failed.fetch_add(1, Relaxed) == 0 {
            eprintln!("a connection failed: {error:#}");
        }
    }

    /// Includes a connection in [`packets`](Self::packets).
    pub(super) fn watch(&self, connection: &quinn::Connection) {
        let connection = connection.clone();
        self.watch_with(move || {
            let stats = connection.stats();
            stats.udp_rx.datagrams + stats.udp_tx.datagrams
        });
    }

    pub(super) fn watch_with(&self, packets: impl Fn() -> u64 + Send + 'static) {
        self.packet_counts.lock().expect("never poisoned").push(Box::new(packets));
    }

    pub(super) fn packets(&self) -> u64 {
        self.packet_counts.lock().expect("never poisoned").iter().map(|packets| packets()).sum()
    }

    /// Forgets the bytes and the requests so far. Failures still count.
    pub(super) fn end_warm_up(&self) {
        for bytes in &self.bytes {
            bytes.store(0, Relaxed);
        }
        self.nanoseconds.lock().expect("never poisoned").reset();
    }

    pub(super) fn outcome(&self, usage: Usage) -> Outcome {
        let nanoseconds = self.nanoseconds.lock().expect("never poisoned");
        Outcome {
            bytes: self.bytes.iter().map(|bytes| bytes.load(Relaxed)).collect(),
            requests: nanoseconds.len(),
            failed: self.failed.load(Relaxed),
            latency: Latency::of(&nanoseconds),
            usage,
            traffic: None,
        }
    }
}

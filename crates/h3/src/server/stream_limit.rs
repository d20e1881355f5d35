//! How many requests a client may have open.
//!
//! quinn tells a client that streams have ended only once more than an eighth of the limit have. A
//! client with seven eighths of its streams in long responses could never use the rest again. So
//! such a client is allowed a seventh more, and the server itself keeps its responses to the limit.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use quinn::{Connection, VarInt};

pub(super) struct StreamLimit {
    /// The most responses at once.
    pub(super) responses: usize,
    /// The streams that quinn lets the client have open.
    open: AtomicU64,
    accepted: AtomicU64,
}

impl StreamLimit {
    pub(super) fn new(streams: u32) -> Self {
        Self { responses: streams as usize, open: u64::from(streams).into(), accepted: 0.into() }
    }

    /// The most streams that the client may ever have open.
    pub(super) fn widest(&self) -> usize {
        self.responses.saturating_add(self.responses / 7)
    }

    pub(super) fn is_widened(&self) -> bool {
        self.open.load(Relaxed) > self.responses as u64
    }

    /// Widens the limit if a client with so many `waiting` requests might need that.
    pub(super) fn widen_for(&self, waiting: usize, quic: &Connection) {
        if waiting >= self.responses - self.responses / 8 && !self.is_widened() {
            let widest = self.widest() as u64;
            self.open.store(widest, Relaxed);
            quic.set_max_concurrent_bi_streams(VarInt::from_u64(widest).unwrap_or(VarInt::MAX));
        }
    }

    pub(super) fn note_accepted(&self, stream: u64) {
        // The two low bits of a stream's ID are its type.
        self.accepted.store(stream / 4 + 1, Relaxed);
    }

    /// The ID of the first stream that has not been accepted.
    pub(super) fn next_stream(&self) -> u64 {
        4 * self.accepted.load(Relaxed)
    }

    /// Whether the client may have been allowed to open `stream`. Only an accepted stream can end,
    /// and each that ends allows one more.
    pub(super) fn may_allow(&self, stream: u64) -> bool {
        stream / 4 < self.accepted.load(Relaxed) + self.open.load(Relaxed)
    }
}
